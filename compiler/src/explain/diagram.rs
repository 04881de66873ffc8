//! A graph before and after the compiler, and how the parts of its plan map onto it: what a picture is drawn from.
//!
//! The body of a loop follows the graph that holds it, in the same list. Every number here is a position in a list.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use indexmap::IndexSet;
use serde::Serialize;

use super::work::Groups;
use crate::compile::Compiled;
use crate::fuse::FusionKind;
use crate::ir::{Core, Kind, NodeId, Origin, OriginId, Role};
use crate::lower::Place;
use crate::plan::{Action, Arg, Buffer, Plan, Provenance, Range, Step};

/// What a picture of a plan shows beyond its [`Explanation`](super::Explanation)'s own fields.
#[derive(Clone, Debug, Default)]
pub struct Anatomy {
    /// The user's operations and their gradients.
    pub operations: Vec<Operation>,
    /// The graph before any rewriting.
    pub written: Vec<Vertex>,
    /// The graph that was fused.
    pub rewritten: Vec<Vertex>,
    /// Its groups.
    pub groups: Vec<Cluster>,
    /// For each step of the plan, what it is in `rewritten`. The iterations of a loop share theirs.
    pub steps: Vec<Arc<Links>>,
    /// The values in the arena.
    pub tenants: Vec<Tenant>,
}

/// An operation of the user's, or its gradient.
#[derive(Clone, Debug, Serialize)]
pub struct Operation {
    /// What and where it is.
    #[serde(flatten)]
    pub origin: Origin,
    /// Its position among those that the user wrote, which its gradient shares.
    pub written: usize,
}

/// A node.
#[derive(Clone, Debug, Serialize)]
pub struct Vertex {
    /// What it computes, or the name of a source.
    pub label: String,
    /// `input`, `variable`, `weight`, `argument` of a body, `number`, `view` or `computed`.
    pub class: &'static str,
    /// Its dtype and shape, unless it has several parts.
    pub tensor: String,
    /// Its arguments.
    pub args: Vec<usize>,
    /// The user's operation that it is part of.
    pub operation: usize,
    /// The outputs and updates that it is.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub results: Vec<String>,
    /// Why it passes through memory between kernels, if it does.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub boundary: Option<String>,
}

/// The nodes that were fused together.
#[derive(Clone, Debug, Serialize)]
pub struct Cluster {
    /// The family of its skeleton.
    pub pattern: &'static str,
    /// Its roots and what is inlined into them, in order.
    pub nodes: Vec<usize>,
}

/// The nodes of a step.
#[derive(Clone, Debug)]
pub struct Links {
    /// The groups that it works for.
    pub groups: Vec<usize>,
    /// The user's operations that it computes.
    pub operations: Vec<usize>,
    /// For each tensor that it reads, the node, or nothing for scratch that passes between the steps of a group.
    pub reads: Vec<Option<usize>>,
    /// The same for each that it writes.
    pub writes: Vec<Option<usize>>,
}

/// A value's stay in the arena.
#[derive(Clone, Debug, Serialize)]
pub struct Tenant {
    /// Where it starts.
    pub offset: u64,
    /// Its length.
    pub bytes: u64,
    /// The steps that touch it, in order. The first writes it.
    pub steps: Vec<usize>,
    /// Its node, unless it is scratch.
    pub node: Option<usize>,
}

/// A graph or a body, and the positions of its first node and its first group.
struct Level<'a> {
    groups: Groups<'a>,
    first_node: usize,
    first_group: usize,
}

impl Anatomy {
    pub(super) fn new(compiled: &Compiled, plan: &Plan) -> Anatomy {
        let (mut it, mut origins) = (Anatomy::default(), IndexSet::new());
        let mut cores = Vec::from_iter(compiled.written.iter().map(|core| (core, false)));
        while let Some((core, is_body)) = cores.pop() {
            append(&mut it.written, core, is_body, &mut origins);
            cores.extend(bodies(core).map(|(_, body)| (body, true)));
        }

        let (mut levels, mut pending) = (HashMap::new(), vec![Vec::new()]);
        while let Some(loops) = pending.pop() {
            let (fused, first_node, first_group) = (compiled.body(&loops), it.rewritten.len(), it.groups.len());
            append(&mut it.rewritten, &fused.core, !loops.is_empty(), &mut origins);
            for (node, reason) in &fused.boundaries {
                it.rewritten[first_node + node.index()].boundary = Some(reason.to_string());
            }
            let groups = Groups::new(fused);
            it.groups.extend(fused.fusions.iter().enumerate().map(|(at, group)| Cluster {
                pattern: family(group.kind),
                nodes: groups.computed[at].iter().map(|node| first_node + node.index()).collect(),
            }));
            pending.extend(bodies(&fused.core).map(|(node, _)| [&loops[..], &[node]].concat()));
            levels.insert(loops, Level { groups, first_node, first_group });
        }

        let mut link = |step: &Step| {
            let Provenance { loops, reads, writes } = &*step.provenance;
            let Level { groups, first_node, first_group } = &levels[loops];
            let node =
                |place: &Place| if let Place::Node(node) = place { Some(first_node + node.index()) } else { None };
            Links {
                groups: groups.writing(writes).into_iter().map(|at| first_group + at).collect(),
                operations: groups.operations(step).into_iter().map(|origin| origins.insert_full(origin).0).collect(),
                reads: reads.iter().map(node).collect(),
                writes: writes.iter().map(node).collect(),
            }
        };
        let mut known = HashMap::new();
        let shared =
            |step: &Step| known.entry(Arc::as_ptr(&step.provenance)).or_insert_with(|| Arc::new(link(step))).clone();
        it.steps = plan.steps.iter().map(shared).collect();
        it.tenants = tenants(plan, &it.steps);
        let interface = &compiled.fused().core.interface;
        it.operations =
            origins.iter().map(|&id| Operation { origin: interface.operation(id), written: id.index() }).collect();
        it
    }
}

fn bodies(core: &Core) -> impl Iterator<Item = (NodeId, &Core)> {
    core.ids().filter_map(|id| if let Kind::Loop(it) = &core[id].kind { Some((id, &it.body)) } else { None })
}

fn family(pattern: FusionKind) -> &'static str {
    match pattern {
        FusionKind::Elementwise => "map",
        FusionKind::Stencil => "stencil",
        FusionKind::Reduction => "reduction",
        FusionKind::Matmul => "product",
        FusionKind::Opaque => "other",
    }
}

/// Adds the nodes of `core` to `vertices`, and their operations to `origins`.
fn append(vertices: &mut Vec<Vertex>, core: &Core, is_body: bool, origins: &mut IndexSet<OriginId>) {
    let first = vertices.len();
    vertices.extend(core.nodes().iter().map(|node| {
        let (class, label) = match &node.kind {
            Kind::Source(source, _) if is_body => ("argument", format!("loop argument {source}")),
            Kind::Source(source, _) => {
                let class = match core.interface[*source].role {
                    Role::Input => "input",
                    Role::Variable => "variable",
                    Role::Weight => "weight",
                };
                (class, format!("{:?}", core.interface[*source].name))
            }
            Kind::Fill(..) => ("number", node.kind.to_string()),
            Kind::View(_) => ("view", node.kind.to_string()),
            Kind::Loop(it) => ("computed", format!("loop {} times", it.trips)),
            kind => ("computed", kind.to_string()),
        };
        Vertex {
            label,
            class,
            tensor: if node.kind.is_tuple() { String::new() } else { node.ty.to_string() },
            args: node.args.iter().map(|arg| first + arg.index()).collect(),
            operation: origins.insert_full(node.origin).0,
            results: Vec::new(),
            boundary: None,
        }
    }));
    for (at, (name, node)) in core.outputs.iter().enumerate() {
        let result = if is_body { format!("loop result {at}") } else { format!("output {name:?}") };
        vertices[first + node.index()].results.push(result);
    }
    for (variable, node) in &core.updates {
        vertices[first + node.index()].results.push(format!("update {:?}", core.interface[*variable].name));
    }
}

fn tenants(plan: &Plan, links: &[Arc<Links>]) -> Vec<Tenant> {
    let mut tenants = BTreeMap::new();
    for (at, (step, links)) in plan.steps.iter().zip(links).enumerate() {
        let (mut action, written) = (step.action.clone(), written(&step.action));
        for range in action.ranges_mut() {
            let node = written.iter().zip(&links.writes).find(|(it, _)| *it == range).and_then(|(_, node)| *node);
            if range.buffer == Buffer::Arena && range.bytes > 0 {
                let fresh = Tenant { offset: range.offset, bytes: range.bytes, steps: Vec::new(), node };
                let tenant: &mut Tenant = tenants.entry(range.value).or_insert(fresh);
                let end = (tenant.offset + tenant.bytes).max(range.offset + range.bytes);
                tenant.offset = tenant.offset.min(range.offset);
                tenant.bytes = end - tenant.offset;
                tenant.steps.extend(Some(at).filter(|at| tenant.steps.last() != Some(at)));
            }
        }
    }
    tenants.into_values().collect()
}

/// The ranges that `action` writes, in the order of its provenance.
fn written(action: &Action) -> Vec<Range> {
    match action {
        Action::Launch(it) => {
            it.args.iter().filter_map(|arg| if let Arg::Write(range) = arg { Some(*range) } else { None }).collect()
        }
        Action::Gemm(it) => vec![it.c.range],
        Action::Convolution(it) => vec![it.result],
        Action::Solver(it) => it.writes.clone(),
        Action::Copy { to, .. } => vec![*to],
    }
}
