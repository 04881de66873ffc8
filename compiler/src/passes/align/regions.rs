//! Finds the regions whose rows are worth padding.
//!
//! A *region* is a connected set of matmuls, maps and views that share an unaligned last axis. It is padded as a whole or
//! not at all: its matmuls gain, and whatever enters or leaves it pays.

use std::collections::{BTreeMap, BTreeSet};

use petgraph::unionfind::UnionFind;

use super::copy_seconds;
use super::matmul::AlignableMatmul;
use super::operand::{ViewedOperand, ends_along};
use crate::cost::{Alignment, Costs, ELEMENT_FLOPS, Work};
use crate::ir::{Core, Kind, NodeId};
use crate::passes::Graph;
use crate::size::Var;

/// The halves in a vector.
pub const VECTOR_WIDTH: i64 = 8;
/// Shorter rows would grow by too large a share.
const MIN_LENGTH: i64 = 32;
/// The share of a copy's time that a kernel loses on a tensor which it has to pad as it reads.
const ENTRY_SHARE: f64 = 0.5;

pub struct Regions<'a> {
    pub core: &'a Core,
    /// All the alignable matmuls, in a region or not.
    pub matmuls: BTreeMap<NodeId, AlignableMatmul>,
    /// For each node in a region, a number that all of that region has.
    pub region_of: BTreeMap<NodeId, usize>,
}

/// The length of the rows of `id`, if it is known, unaligned and worth padding.
pub fn unaligned_length(core: &Core, id: NodeId) -> Option<i64> {
    core[id].ty.shape.last()?.as_constant().filter(|&length| length >= MIN_LENGTH && length % VECTOR_WIDTH != 0)
}

/// Whether the rows of `id` follow a rule that longer ones can follow too.
pub fn is_extensible(core: &Core, id: NodeId) -> bool {
    match &core[id].kind {
        Kind::View(view) => !view.index.iter().chain(&view.mask).any(|size| size.uses(Var::new(view.shape.len() - 1))),
        kind => matches!(kind, Kind::Fill(..) | Kind::Iota(..)),
    }
}

impl<'a> Regions<'a> {
    /// The regions of `graph` that gain by longer rows. Flash attention has its own ways with unaligned lengths.
    pub fn worth_padding(graph: &'a Graph<'_>) -> Regions<'a> {
        let mut regions = Regions::all(&graph.core, &graph.flash_attentions().matched(), graph.costs);
        let mut savings = BTreeMap::new();
        let changes =
            regions.matmul_gains(graph.costs, graph.prepacks).into_iter().chain(regions.border_gains(graph.costs));
        for (node, seconds) in changes {
            if let Some(&region) = regions.region_of.get(&node) {
                *savings.entry(region).or_insert(0.0) += seconds;
            }
        }
        regions.region_of.retain(|_, region| savings.get(region).is_some_and(|&saving| saving > graph.costs.launch()));
        regions
    }

    fn all(core: &'a Core, excluded: &BTreeSet<NodeId>, costs: Costs<'_>) -> Regions<'a> {
        let free = || core.ids().filter(|id| !excluded.contains(id));
        let matmuls: BTreeMap<_, _> =
            free().filter_map(|id| Some((id, AlignableMatmul::of(core, id, costs)?))).collect();
        let results: BTreeSet<_> = core.results().collect();
        let mut members = BTreeSet::new();
        let mut sets = UnionFind::new(core.nodes().len());
        for id in free().filter(|&id| unaligned_length(core, id).is_some() && !results.contains(&id)) {
            let args = &core[id].args[..];
            let joined = match &core[id].kind {
                Kind::Map(_) => args,
                Kind::View(view)
                    if members.contains(&args[0])
                        && ends_along(view, &core[args[0]].ty.shape, view.shape.len() - 1) =>
                {
                    args
                }
                Kind::Matmul(_) if matmuls.contains_key(&id) => &[],
                _ => continue,
            };
            for arg in joined.iter().filter(|arg| members.contains(*arg)) {
                sets.union(id.index(), arg.index());
            }
            members.insert(id);
        }
        Regions { core, matmuls, region_of: members.into_iter().map(|id| (id, sets.find(id.index()))).collect() }
    }

    pub fn contains(&self, id: NodeId) -> bool {
        self.region_of.contains_key(&id)
    }

    /// Whether `axis` of `operand` runs along the rows of a region.
    pub fn is_along(&self, operand: &ViewedOperand, axis: usize) -> bool {
        self.contains(operand.base) && operand.ends_along(axis)
    }

    /// The seconds that matmuls save if the region of a node is padded.
    fn matmul_gains(&self, costs: Costs<'_>, prepacks: bool) -> Vec<(NodeId, f64)> {
        let core = self.core;
        let padding = |operand: &ViewedOperand, axis: usize| match self.is_along(operand, axis) {
            true => 0.0,
            false => copy_seconds(&operand.stored, prepacks && core.is_weight(operand.base), costs),
        };
        let mut gains = Vec::new();
        for (&id, matmul) in &self.matmuls {
            // A matmul in a region stores whole vectors, but needs a wider right operand.
            let right = &matmul.operands[1];
            let result = &core[id].ty.shape;
            if result.last().is_some_and(|length| length.exact_div(&right.vector_width().into()).is_none()) {
                let stores = Work { flops: ELEMENT_FLOPS * costs.count(&result.elements()), ..Work::default() };
                gains.push((id, costs.seconds(stores)));
            }
            gains.push((id, -padding(right, right.outer())));

            // One that reads a region loads whole vectors, but along the inner axis needs zeros in its other operand.
            let alignments = matmul.alignments(costs);
            for (side, operand) in matmul.operands.iter().enumerate() {
                let is_along_inner = self.is_along(operand, operand.inner());
                if !is_along_inner && !self.is_along(operand, operand.outer()) {
                    continue;
                }
                let lost = match alignments[side] {
                    Alignment::Elements => {
                        matmul.seconds(alignments, costs) - matmul.seconds([Alignment::Rows; 2], costs)
                    }
                    _ => 0.0,
                };
                let other = &matmul.operands[1 - side];
                let zeros = if is_along_inner { padding(other, other.inner()) } else { 0.0 };
                // The operand could be copied instead.
                gains.push((operand.base, (lost - zeros).min(copy_seconds(&core[operand.base].ty, false, costs))));
            }
        }
        gains
    }

    /// The same, always negative, for the values that enter and leave.
    fn border_gains(&self, costs: Costs<'_>) -> Vec<(NodeId, f64)> {
        let core = self.core;
        let copy = |id: NodeId| copy_seconds(&core[id].ty, false, costs);
        let viewed = |id: NodeId| if matches!(core[id].kind, Kind::View(_)) { core[id].args[0] } else { id };
        let mut gains = Vec::new();
        let mut entering = BTreeSet::new();
        let mut leaving = BTreeSet::from_iter(core.results().map(viewed));
        for id in core.ids() {
            let args = core[id].args.iter().copied();
            match &core[id].kind {
                Kind::Map(_) if self.contains(id) => {
                    let outside = args.filter(|&arg| !self.contains(arg) && !is_extensible(core, arg));
                    for arg in outside.filter(|&arg| entering.insert(arg)).map(viewed) {
                        gains.push((id, -ENTRY_SHARE * (copy(arg).min(copy(id)) - 2.0 * costs.launch())));
                        leaving.insert(arg);
                    }
                }
                Kind::View(_) | Kind::Matmul(_) | Kind::Gather(_) => {}
                Kind::Reduce(..) => leaving.extend(args.filter(|&arg| !self.contains(arg)).map(viewed)),
                _ => leaving.extend(args.map(viewed)),
            }
        }
        // A kernel that walks the short rows cannot be one with the kernel that makes the long ones.
        gains.extend(leaving.into_iter().map(|id| (id, -copy(id))));
        gains
    }
}
