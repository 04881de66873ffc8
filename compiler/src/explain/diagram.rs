//! What the HTML page draws: the graph before and after the compiler, and how the parts of its plan map onto it.
//!
//! The body of a loop follows the graph that holds it, in the same list. Every number here is a position in a list.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use indexmap::IndexSet;
use serde::Serialize;

use super::fusions::FusionIndex;
use crate::compile::Compiled;
use crate::fuse::FusionKind;
use crate::ir::{Core, Kind, NodeId, Origin, OriginId, Role};
use crate::lower::Place;
use crate::plan::{Arg, Buffer, Plan, Step};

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
    /// For each step of the plan, its nodes in `rewritten`. The iterations of a loop share theirs.
    pub steps: Vec<Arc<StepNodes>>,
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
    /// The outputs and updates that it is.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub results: Vec<String>,
    /// Why it passes through memory between kernels, if it does.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub boundary: Option<String>,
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
    pub(super) fn new(compiled: &Compiled, plan: &Plan) -> Diagram {
        let mut diagram = Diagram::default();
        let mut origins = IndexSet::new();
        let mut pending = Vec::from_iter(&compiled.written);
        while let Some(core) = pending.pop() {
            let is_body = !diagram.written.is_empty();
            append_vertices(&mut diagram.written, core, is_body, &mut origins);
            pending.extend(loop_bodies(core).map(|(_, body)| body));
        }

        // A subgraph is named by the loops that it is in, as in a step's provenance.
        let mut subgraphs = HashMap::new();
        let mut pending = vec![Vec::new()];
        while let Some(loops) = pending.pop() {
            let fused = compiled.body(&loops);
            let first_node = diagram.rewritten.len();
            let first_fusion = diagram.fusions.len();
            append_vertices(&mut diagram.rewritten, &fused.core, !loops.is_empty(), &mut origins);
            for (node, reason) in &fused.boundaries {
                diagram.rewritten[first_node + node.index()].boundary = Some(reason.to_string());
            }
            let index = FusionIndex::new(fused);
            diagram.fusions.extend(fused.fusions.iter().zip(&index.nodes).map(|(fusion, nodes)| FusionNodes {
                kind: kind_name(&fusion.kind),
                nodes: nodes.iter().map(|node| first_node + node.index()).collect(),
            }));
            pending.extend(loop_bodies(&fused.core).map(|(node, _)| [&loops[..], &[node]].concat()));
            subgraphs.insert(loops, Subgraph { index, first_node, first_fusion });
        }

        let mut by_provenance = HashMap::new();
        for step in &plan.steps {
            let find = || Arc::new(subgraphs[&step.provenance.loops].step_nodes(step, &mut origins));
            diagram.steps.push(by_provenance.entry(Arc::as_ptr(&step.provenance)).or_insert_with(find).clone());
        }
        diagram.allocations = allocations(plan, &diagram.steps);
        let interface = &compiled.fused().core.interface;
        diagram.operations =
            origins.iter().map(|&id| Operation { origin: interface.operation(id), written: id.index() }).collect();
        diagram
    }
}

impl Subgraph<'_> {
    fn step_nodes(&self, step: &Step, origins: &mut IndexSet<OriginId>) -> StepNodes {
        let node = |place: &Place| if let Place::Node(id) = place { Some(self.first_node + id.index()) } else { None };
        StepNodes {
            fusions: self.index.of_step(step).into_iter().map(|fusion| self.first_fusion + fusion).collect(),
            operations: self.index.operations(step).into_iter().map(|origin| origins.insert_full(origin).0).collect(),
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

/// Adds the nodes of `core` to `vertices`, and their operations to `origins`.
fn append_vertices(vertices: &mut Vec<Vertex>, core: &Core, is_body: bool, origins: &mut IndexSet<OriginId>) {
    let first = vertices.len();
    vertices.extend(core.nodes().iter().map(|node| Vertex {
        label: match &node.kind {
            Kind::Source(source, _) if is_body => format!("loop argument {source}"),
            Kind::Source(source, _) => format!("{:?}", core.interface[*source].name),
            Kind::Loop(node) => format!("loop {} times", node.trips),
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
        results: Vec::new(),
        boundary: None,
    }));
    for (position, (output, node)) in core.outputs.iter().enumerate() {
        let result = if is_body { format!("loop result {position}") } else { output.to_string() };
        vertices[first + node.index()].results.push(result);
    }
    for (variable, node) in &core.updates {
        vertices[first + node.index()].results.push(format!("update {:?}", core.interface[*variable].name));
    }
}

/// The values in the arena. A step may name only a slice of one, so each spans all the ranges that are named for it.
fn allocations(plan: &Plan, step_nodes: &[Arc<StepNodes>]) -> Vec<Allocation> {
    let mut by_value = BTreeMap::new();
    for (index, (step, nodes)) in plan.steps.iter().zip(step_nodes).enumerate() {
        let mut written_nodes = nodes.writes.iter().copied();
        for arg in step.action.args() {
            let node = if matches!(arg, Arg::Write(_)) { written_nodes.next().flatten() } else { None };
            let Some(range) = arg.range().filter(|range| range.buffer == Buffer::Arena && range.bytes > 0) else {
                continue;
            };
            let new = Allocation { offset: range.offset, bytes: range.bytes, steps: Vec::new(), node };
            let allocation = by_value.entry(range.value).or_insert(new);
            let end = (allocation.offset + allocation.bytes).max(range.offset + range.bytes);
            allocation.offset = allocation.offset.min(range.offset);
            allocation.bytes = end - allocation.offset;
            if allocation.steps.last() != Some(&index) {
                allocation.steps.push(index);
            }
        }
    }
    by_value.into_values().collect()
}
