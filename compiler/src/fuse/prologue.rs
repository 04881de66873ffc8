//! Prologues: a norm of a few rows, which every block of the GEMVs after it computes for itself.
//!
//! In decoding, `rms_norm(x) @ w` has a few kilobytes of norm between matmuls of many megabytes. As a kernel it would cost
//! far more than its arithmetic does a hundred times over.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::cost::Costs;
use crate::dtype::DType;
use crate::ir::{Core, Kind, NodeId};
use crate::patterns::{Decoder, FlashAttentions, INNER, MatrixLayout, ROW, RUN};
use crate::scalar::Reducer;
use crate::size::{Size, Var};

const MAX_ROWS: i64 = 16;
const MIN_LENGTH: i64 = 64;
/// What a block can keep in shared memory.
const MAX_ELEMENTS: i64 = 16 << 10;
const MAX_SUMS: usize = 2;
const MAX_NODES: usize = 48;

/// How some GEMVs get their left operand.
#[derive(Debug, PartialEq)]
pub struct Prologue {
    /// The sums along its rows that it is a function of, each after those that it needs.
    pub sums: Vec<NodeId>,
    /// Those, and all the other nodes that only the operand needs.
    pub nodes: BTreeSet<NodeId>,
}

/// The prologues of `core`, by the operand that each computes.
pub fn find(
    core: &Core,
    flash_attentions: &FlashAttentions,
    decoders: &BTreeMap<NodeId, Decoder>,
    costs: Costs<'_>,
) -> BTreeMap<NodeId, Arc<Prologue>> {
    if !costs.options.fuse || !costs.target.has_tensor_cores() {
        return BTreeMap::new();
    }
    let interior = flash_attentions.interior();
    let is_free = |id: &NodeId| !interior.contains(id) && !flash_attentions.0.contains_key(id);
    let hosts: BTreeSet<_> =
        core.ids().filter(|id| is_gemv(core, *id, decoders.contains_key(id)) && is_free(id)).collect();
    if hosts.is_empty() {
        return BTreeMap::new();
    }
    let operands: BTreeSet<_> = hosts.iter().map(|&host| core[host].args[0]).collect();
    let users = core.users();
    let prologue = |&operand: &NodeId| {
        let is_host = |user: &NodeId| hosts.contains(user) && core[*user].args[1] != operand;
        if users.is_result(operand) || !users.of(operand).iter().all(is_host) {
            return None;
        }
        // Walk back from the operand, taking each node whose uses have all been met.
        let mut nodes = BTreeSet::new();
        let mut met = BTreeMap::from([(operand, users.count(operand))]);
        while let Some((id, uses)) = met.pop_last().filter(|_| nodes.len() <= MAX_NODES) {
            let is_own = uses == users.count(id) && (id == operand || !operands.contains(&id));
            if is_own && matches!(core[id].kind, Kind::Map(_) | Kind::View(_) | Kind::Reduce(..)) {
                nodes.insert(id);
                core[id].args.iter().for_each(|&arg| *met.entry(arg).or_default() += 1);
            }
        }
        let sums: Vec<_> = nodes.iter().copied().filter(|&id| matches!(core[id].kind, Kind::Reduce(..))).collect();
        let fits =
            nodes.len() <= MAX_NODES && (1..=MAX_SUMS).contains(&sums.len()) && keeps_to_its_row(core, operand, &nodes);
        fits.then(|| (operand, Arc::new(Prologue { sums, nodes })))
    };
    operands.iter().filter_map(prologue).collect()
}

/// Whether `id` multiplies a few rows of halves by an operand that `is_decoded`, or is a source with contiguous columns.
fn is_gemv(core: &Core, id: NodeId, is_decoded: bool) -> bool {
    let (Kind::Matmul(_), &[left, right]) = (&core[id].kind, &core[id].args[..]) else { return false };
    let [m, k] = &core[left].ty.shape[..] else { return false };
    let Some((rows, length)) = m.as_constant().zip(k.as_constant()) else { return false };
    core[left].ty.dtype.is_half()
        && (1..=MAX_ROWS).contains(&rows)
        && (MIN_LENGTH..=MAX_ELEMENTS / rows).contains(&length)
        && if is_decoded {
            length % i64::from(RUN) == 0
        } else {
            length % 8 == 0 && has_contiguous_columns(core, right)
        }
}

fn has_contiguous_columns(core: &Core, matrix: NodeId) -> bool {
    let Kind::View(view) = &core[matrix].kind else { return false };
    let source = &core[core[matrix].args[0]];
    let axis = |axis: usize| (Var::new(axis), &view.shape[axis]);
    let layout = || MatrixLayout::of(&source.ty.shape.flatten(&view.index), axis(0), axis(1));
    matches!(source.kind, Kind::Source(..))
        && view.mask.is_empty()
        && layout().is_some_and(|layout| layout.rows.stride == 1 && layout.start.vars().is_empty())
}

/// Whether each sum among the `nodes` of `operand` is along a whole row, and is needed for that row alone.
fn keeps_to_its_row(core: &Core, operand: NodeId, nodes: &BTreeSet<NodeId>) -> bool {
    let [m, k] = &core[operand].ty.shape[..] else { return false };
    let row = Size::index(ROW, m);
    let position = &row * k + Size::index(INNER, k);
    let mut pending = BTreeSet::from([(operand, vec![row.clone(), Size::index(INNER, k)])]);
    while let Some((id, index)) = pending.pop_last() {
        let node = &core[id];
        let shape = &core[node.args[0]].ty.shape;
        let index = match &node.kind {
            Kind::Map(_) => index,
            Kind::View(view) if view.mask.is_empty() => view.index.iter().map(|at| at.at(&index)).collect(),
            Kind::Reduce(Reducer::Sum, axes)
                if node.ty.dtype == DType::F32
                    && *axes == [shape.len() - 1]
                    && shape.last() == Some(k)
                    && shape.elements() == m * k
                    && node.ty.shape.flatten(&index) == row =>
            {
                shape.unflatten(&position)
            }
            _ => return false,
        };
        pending.extend(node.args.iter().filter(|arg| nodes.contains(arg)).map(|&arg| (arg, index.clone())));
    }
    true
}
