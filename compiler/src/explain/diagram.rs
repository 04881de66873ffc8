//! What the HTML page draws: the graph before and after the compiler, and how the parts of its plan map onto it.
//!
//! The body of a loop follows the graph that holds it, in the same list. Every number here is a position in a list.

use std::collections::{BTreeMap, HashMap};

use indexmap::IndexSet;
use serde::Serialize;

use super::boundaries;
use super::fusions::FusionIndex;
use crate::compile::Compiled;
use crate::error::quoted;
use crate::fuse::FusionKind;
use crate::ir::{Core, Kind, NodeId, Origin, OriginId, Role};
use crate::lower::Place;
use crate::plan::{Arg, Buffer, Step, Visit};
use crate::rewrite::Rewrites;

/// What a picture of a plan shows beyond its [`Explanation`](super::Explanation)'s own fields.
#[derive(Clone, Debug, Default)]
pub struct Diagram {
    /// The user's operations and their gradients.
    pub operations: Vec<Operation>,
    /// The graph before any rewriting.
    pub written: Vec<Vertex>,
    /// The graph that was fused.
    pub rewritten: Vec<Vertex>,
    /// Its fusions.
    pub fusions: Vec<FusionNodes>,
    /// For each step of the plan, its nodes in `rewritten`.
    pub steps: Vec<StepNodes>,
    /// The values in the arena.
    pub allocations: Vec<Allocation>,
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

/// A node, as it is drawn.
#[derive(Clone, Debug, Serialize)]
pub struct Vertex {
    /// What it computes, or the name of a source.
    pub label: String,
    /// Which style it is drawn in.
    pub class: VertexClass,
    /// Its dtype and shape, unless it is a tuple.
    pub tensor: String,
    /// Its arguments.
    pub args: Vec<usize>,
    /// The user's operation that it is part of.
    pub operation: usize,
    /// The loop whose body it is in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub within: Option<usize>,
    /// The outputs and updates that it is.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub results: Vec<String>,
    /// Why it passes through memory between kernels, if it does.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub boundary: Option<String>,
    /// What to write instead.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub advice: Option<String>,
}

/// The styles of a [`Vertex`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum VertexClass {
    /// An input.
    Input,
    /// A variable.
    Variable,
    /// A weight.
    Weight,
    /// An argument of a loop's body.
    Argument,
    /// One value everywhere.
    Number,
    /// A view.
    View,
    /// Any other node.
    Computed,
}

/// The nodes that were fused together.
#[derive(Clone, Debug, Serialize)]
pub struct FusionNodes {
    /// The name of the fusion's kind, which picks its colour.
    #[serde(rename = "pattern")]
    pub kind: &'static str,
    /// Its roots and what is inlined into them, in order.
    pub nodes: Vec<usize>,
}

/// The nodes of a step.
#[derive(Clone, Debug)]
pub struct StepNodes {
    /// The fusions that it works for.
    pub fusions: Vec<usize>,
    /// The user's operations that it computes.
    pub operations: Vec<usize>,
    /// For each tensor that it reads, the node, or nothing for scratch that passes between the steps of a fusion.
    pub reads: Vec<Option<usize>>,
    /// The same for each that it writes.
    pub writes: Vec<Option<usize>>,
}

/// Where a value lies in the arena, and for which steps.
#[derive(Clone, Debug, Serialize)]
pub struct Allocation {
    /// Where it starts.
    pub offset: u64,
    /// Its length.
    pub bytes: u64,
    /// The steps that touch it, in order. The first writes it.
    pub steps: Vec<usize>,
    /// Its node, unless it is scratch.
    pub node: Option<usize>,
}

/// The graph or the body of a loop, and where its nodes and fusions start in the diagram's lists.
struct Subgraph<'a> {
    index: FusionIndex<'a>,
    first_node: usize,
    first_fusion: usize,
}

impl Diagram {
    pub(super) fn new(compiled: &Compiled, visits: &[Visit<'_>]) -> Diagram {
        let mut diagram = Diagram::default();
        let mut origins = IndexSet::new();
        compiled.written.iter().for_each(|core| append_tree(&mut diagram.written, core, None, &mut origins));

        // A subgraph is named by the loops that it is in, as in a step's provenance.
        let mut subgraphs = HashMap::new();
        let mut pending = vec![(Vec::new(), None)];
        while let Some((loops, within)) = pending.pop() {
            let fused = compiled.body(&loops);
            let first_node = diagram.rewritten.len();
            let first_fusion = diagram.fusions.len();
            append_vertices(&mut diagram.rewritten, &fused.core, within, &mut origins);
            for (node, report) in boundaries::of(fused, &compiled.fused().core.interface) {
                let vertex = &mut diagram.rewritten[first_node + node.index()];
                (vertex.boundary, vertex.advice) = (Some(report.reason), report.advice);
            }
            let index = FusionIndex::new(fused);
            diagram.fusions.extend(fused.fusions.iter().zip(&index.nodes).map(|(fusion, nodes)| FusionNodes {
                kind: kind_name(&fusion.kind),
                nodes: nodes.iter().map(|node| first_node + node.index()).collect(),
            }));
            for (node, body) in loop_bodies(&fused.core) {
                let vertex = Some(first_node + node.index());
                if !fused.thread_loops.contains_key(&node) {
                    pending.push(([&loops[..], &[node]].concat(), vertex));
                    continue;
                }
                // Its kernel computes all of its body.
                let first_inside = diagram.rewritten.len();
                append_tree(&mut diagram.rewritten, body, vertex, &mut origins);
                let own = diagram.fusions[first_fusion..]
                    .iter_mut()
                    .filter(|it| it.nodes.contains(&(first_node + node.index())));
                own.for_each(|fusion| fusion.nodes.extend(first_inside..diagram.rewritten.len()));
            }
            subgraphs.insert(loops, Subgraph { index, first_node, first_fusion });
        }

        let step_nodes = |&Visit { step, .. }: &Visit<'_>| {
            subgraphs[&step.provenance.loops].step_nodes(step, &compiled.rewrites, &mut origins)
        };
        diagram.steps = visits.iter().map(step_nodes).collect();
        diagram.allocations = allocations(visits, &diagram.steps);
        let interface = &compiled.fused().core.interface;
        diagram.operations =
            origins.iter().map(|&id| Operation { origin: interface.operation(id), written: id.index() }).collect();
        diagram
    }
}

impl Subgraph<'_> {
    fn step_nodes(&self, step: &Step, rewrites: &Rewrites, origins: &mut IndexSet<OriginId>) -> StepNodes {
        let node = |place: &Place| if let Place::Node(id) = place { Some(self.first_node + id.index()) } else { None };
        StepNodes {
            fusions: self.index.of_step(step).into_iter().map(|fusion| self.first_fusion + fusion).collect(),
            operations: self
                .index
                .operations(step, rewrites)
                .into_iter()
                .map(|origin| origins.insert_full(origin).0)
                .collect(),
            reads: step.provenance.reads.iter().map(node).collect(),
            writes: step.provenance.writes.iter().map(node).collect(),
        }
    }
}

fn loop_bodies(core: &Core) -> impl Iterator<Item = (NodeId, &Core)> {
    core.ids().filter_map(|id| if let Kind::Loop(node) = &core[id].kind { Some((id, &node.body)) } else { None })
}

fn kind_name(kind: &FusionKind) -> &'static str {
    match kind {
        FusionKind::Elementwise => "elementwise",
        FusionKind::Stencil => "stencil",
        FusionKind::Reduction => "reduction",
        FusionKind::Matmul(_) | FusionKind::Convolution(_) => "matmul",
        FusionKind::Attention(_) => "attention",
        FusionKind::Opaque => "other",
    }
}

/// As [`append_vertices`], followed by the bodies of the loops.
fn append_tree(vertices: &mut Vec<Vertex>, core: &Core, within: Option<usize>, origins: &mut IndexSet<OriginId>) {
    let first = vertices.len();
    append_vertices(vertices, core, within, origins);
    loop_bodies(core).for_each(|(node, body)| append_tree(vertices, body, Some(first + node.index()), origins));
}

/// Adds the nodes of `core`, which may be the body of the vertex `within`, to `vertices`, and their operations to `origins`.
fn append_vertices(vertices: &mut Vec<Vertex>, core: &Core, within: Option<usize>, origins: &mut IndexSet<OriginId>) {
    let first = vertices.len();
    let is_body = within.is_some();
    vertices.extend(core.nodes().iter().map(|node| Vertex {
        label: match &node.kind {
            Kind::Source(source, _) if is_body => format!("loop argument {source}"),
            Kind::Source(source, _) => quoted(&core.interface[*source].name),
            Kind::Loop(node) => node.title(),
            kind => kind.to_string(),
        },
        class: match &node.kind {
            Kind::Source(..) if is_body => VertexClass::Argument,
            Kind::Source(source, _) => match core.interface[*source].role {
                Role::Input => VertexClass::Input,
                Role::Variable => VertexClass::Variable,
                Role::Weight => VertexClass::Weight,
            },
            Kind::Fill(..) => VertexClass::Number,
            Kind::View(_) => VertexClass::View,
            _ => VertexClass::Computed,
        },
        tensor: if node.kind.is_tuple() { String::new() } else { node.ty.to_string() },
        args: node.args.iter().map(|arg| first + arg.index()).collect(),
        operation: origins.insert_full(node.origin).0,
        within,
        results: Vec::new(),
        boundary: None,
        advice: None,
    }));
    for (position, (output, node)) in core.outputs.iter().enumerate() {
        let result = if is_body { format!("loop result {position}") } else { output.to_string() };
        vertices[first + node.index()].results.push(result);
    }
    for (variable, node) in &core.updates {
        vertices[first + node.index()].results.push(format!("update {}", quoted(&core.interface[*variable].name)));
    }
}

/// The values in the arena. A loop holds its own, and its workspace, until the end of its body.
fn allocations(visits: &[Visit<'_>], step_nodes: &[StepNodes]) -> Vec<Allocation> {
    let mut by_value = BTreeMap::new();
    for (index, (visit, nodes)) in
        visits.iter().zip(step_nodes).enumerate().filter(|(_, (visit, _))| visit.parent.is_none())
    {
        let mut written_nodes = nodes.writes.iter().copied();
        for arg in visit.step.action.args() {
            let node = if matches!(arg, Arg::Write(_)) { written_nodes.next().flatten() } else { None };
            let Some(range) = arg.range().filter(|range| range.buffer == Buffer::Arena && range.bytes > 0) else {
                continue;
            };
            let new = Allocation { offset: range.offset, bytes: range.bytes, steps: Vec::new(), node };
            let steps = &mut by_value.entry(range.value).or_insert(new).steps;
            if steps.last() < Some(&index) {
                steps.extend(index..visit.end);
            }
        }
    }
    by_value.into_values().collect()
}
