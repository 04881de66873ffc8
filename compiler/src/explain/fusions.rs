//! Leads from a step of a plan back to its fusions, and to the nodes and operations that those compute.

use std::collections::{BTreeSet, HashMap};

use indexmap::IndexSet;

use crate::fuse::{FusedGraph, Fusion};
use crate::ir::{Core, Kind, NodeId, OriginId};
use crate::lower::Place;
use crate::plan::Step;
use crate::rewrite::Rewrites;
use crate::scalar::Func;

/// An index into a fused graph. A fusion is named by its position there.
pub struct FusionIndex<'a> {
    pub fused: &'a FusedGraph,
    /// For each fusion, its roots and the nodes that are inlined into them.
    pub nodes: Vec<BTreeSet<NodeId>>,
    /// For each node, the fusion that it is a root of.
    fusion_of_root: Vec<Option<usize>>,
    /// For each fusion, the most prominent node of each of its operations.
    prominence: Vec<HashMap<OriginId, Prominence>>,
}

/// How much a node says about the kernel that it is in, from the most to the least.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Prominence {
    Matmul,
    /// A reduction, a gather, a sort or the like.
    Structured,
    Elementwise,
    /// A view, a cast or a constant.
    Free,
}

impl<'a> FusionIndex<'a> {
    pub fn new(fused: &'a FusedGraph) -> FusionIndex<'a> {
        let mut fusion_of_root = vec![None; fused.core.nodes().len()];
        for (position, fusion) in fused.fusions.iter().enumerate() {
            fusion.members.iter().for_each(|member| fusion_of_root[member.node.index()] = Some(position));
        }
        let mut index = FusionIndex { fused, nodes: Vec::new(), fusion_of_root, prominence: Vec::new() };
        index.nodes = fused.fusions.iter().map(|fusion| index.with_inlined(fusion)).collect();
        index.prominence = index.nodes.iter().map(|nodes| prominence(&fused.core, nodes)).collect();
        index
    }

    /// The fusions that `step` works for. There are several after horizontal fusion.
    pub fn of_step(&self, step: &Step) -> BTreeSet<usize> {
        let fusion = |&(Place::Node(node) | Place::Scratch(node, _)): &Place| self.fusion_of_root[node.index()];
        step.provenance.writes.iter().filter_map(fusion).collect()
    }

    /// Whether `node` is recomputed wherever it is read, rather than having a value of its own.
    pub fn is_inlined(&self, node: NodeId) -> bool {
        self.fusion_of_root[node.index()].is_none()
            && !matches!(self.fused.core[node].kind, Kind::Source(..) | Kind::Constant(_))
    }

    /// The user's operations in `step`, with the most prominent first. Those that `rewrites` merged into one follow it.
    pub fn operations(&self, step: &Step, rewrites: &Rewrites) -> Vec<OriginId> {
        let fusions = self.of_step(step);
        let mut origins = step.origins.clone();
        origins.sort_by_cached_key(|origin| {
            let best = fusions.iter().filter_map(|&fusion| self.prominence[fusion].get(origin)).min();
            (best.is_none(), best)
        });
        let absorbed =
            |origin: OriginId| rewrites.values().filter_map(move |benefit| benefit.absorbed.get(&origin)).flatten();
        let all = origins.iter().flat_map(|origin| [origin].into_iter().chain(absorbed(*origin)));
        IndexSet::<OriginId>::from_iter(all.copied()).into_iter().collect()
    }

    fn with_inlined(&self, fusion: &Fusion) -> BTreeSet<NodeId> {
        let mut nodes = BTreeSet::new();
        let mut pending = Vec::from_iter(fusion.members.iter().map(|member| member.node));
        while let Some(node) = pending.pop() {
            if nodes.insert(node) {
                pending.extend(self.fused.core[node].args.iter().filter(|&&arg| self.is_inlined(arg)));
            }
        }
        nodes
    }
}

fn prominence(core: &Core, nodes: &BTreeSet<NodeId>) -> HashMap<OriginId, Prominence> {
    let mut by_operation = HashMap::new();
    for node in nodes.iter().map(|&id| &core[id]) {
        let own = match node.kind {
            Kind::Matmul(_) | Kind::Attention(_) => Prominence::Matmul,
            Kind::View(_) | Kind::Fill(..) | Kind::Iota(..) | Kind::Map(Func::Cast(_) | Func::Copy) => Prominence::Free,
            Kind::Map(_) => Prominence::Elementwise,
            _ => Prominence::Structured,
        };
        by_operation.entry(node.origin).and_modify(|best| *best = own.min(*best)).or_insert(own);
    }
    by_operation
}
