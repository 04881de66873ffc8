//! Prologues: a norm of a few rows, which every block of the products after it computes for itself.
//!
//! In decoding, such a norm is a few kilobytes between products of many megabytes. As a kernel it would cost far more than
//! its arithmetic does a hundred times over.

use std::collections::{BTreeMap, BTreeSet};

use super::{INNER, ROW};
use crate::dtype::DType;
use crate::ir::{Core, Kind, NodeId};
use crate::scalar::Reducer;
use crate::size::Size;
use crate::target::Target;

const MAX_ROWS: i64 = 16;
const MIN_LENGTH: i64 = 64;
/// What a block can keep in shared memory.
const MAX_ELEMENTS: i64 = 16 << 10;
const MAX_SUMS: usize = 2;
const MAX_NODES: usize = 48;

/// How some products get their left operand.
#[derive(Clone, Debug)]
pub struct Prologue {
    /// The sums along its rows that it is a function of, each after those that it needs.
    pub sums: Vec<NodeId>,
    /// Those, and all the other nodes that only the operand wants.
    pub nodes: BTreeSet<NodeId>,
}

/// The prologues of `core`, by the operand that each computes. The products that are `taken` have kernels of another kind.
pub fn prologues(core: &Core, target: &Target, taken: &BTreeSet<NodeId>) -> BTreeMap<NodeId, Prologue> {
    let can_host = |id: NodeId| target.has_tensor_cores() && !taken.contains(&id) && is_skinny(core, id);
    let operands: BTreeSet<_> = core.ids().filter(|&id| can_host(id)).map(|id| core[id].args[0]).collect();
    if operands.is_empty() {
        return BTreeMap::new();
    }
    // For each node, its uses other than as the left operand of such a product.
    let mut uses = vec![0; core.nodes().len()];
    let args = core.ids().flat_map(|id| core[id].args.iter().skip(can_host(id).into()).copied());
    args.chain(core.results()).for_each(|arg| uses[arg.index()] += 1);
    let prologue = |&operand: &NodeId| {
        let nodes = only_for(core, operand, &uses, &operands)?;
        let sums: Vec<_> = nodes.iter().copied().filter(|&id| matches!(core[id].kind, Kind::Reduce(..))).collect();
        let prologue = Prologue { sums, nodes };
        let fits = (1..=MAX_SUMS).contains(&prologue.sums.len()) && prologue.keeps_to_its_row(core, operand);
        fits.then_some((operand, prologue))
    };
    operands.iter().filter(|operand| uses[operand.index()] == 0).filter_map(prologue).collect()
}

/// Whether `id` multiplies a few rows of halves by a source whose elements are adjacent along the inner axis.
fn is_skinny(core: &Core, id: NodeId) -> bool {
    let (Kind::Matmul, &[left, right]) = (&core[id].kind, &core[id].args[..]) else { return false };
    let (Kind::View(view), [m, k]) = (&core[right].kind, &core[left].ty.shape[..]) else { return false };
    let (Some(m), Some(k), source) = (m.as_constant(), k.as_constant(), &core[core[right].args[0]]) else {
        return false;
    };
    let is_small = (1..=MAX_ROWS).contains(&m) && (MIN_LENGTH..=MAX_ELEMENTS / m).contains(&k) && k % 8 == 0;
    let is_adjacent = || source.ty.shape.flatten(&view.index).as_strided(2).is_some_and(|(_, strides)| strides[0] == 1);
    core[id].ty.dtype.is_half()
        && is_small
        && matches!(source.kind, Kind::Source(..))
        && view.mask.is_empty()
        && is_adjacent()
}

/// The maps, views and reductions that nothing but `operand` wants, unless they are too many.
fn only_for(core: &Core, operand: NodeId, uses: &[usize], operands: &BTreeSet<NodeId>) -> Option<BTreeSet<NodeId>> {
    let (mut nodes, mut met) = (BTreeSet::new(), BTreeMap::from([(operand, 0)]));
    while let Some((id, count)) = met.pop_last() {
        let is_own = count == uses[id.index()] && (id == operand || !operands.contains(&id));
        if is_own && matches!(core[id].kind, Kind::Map(_) | Kind::View(_) | Kind::Reduce(..)) {
            nodes.insert(id);
            core[id].args.iter().for_each(|&arg| *met.entry(arg).or_default() += 1);
        }
        (nodes.len() <= MAX_NODES).then_some(())?;
    }
    Some(nodes)
}

impl Prologue {
    /// Whether each of the sums is along a whole row, and is wanted for that row alone.
    fn keeps_to_its_row(&self, core: &Core, operand: NodeId) -> bool {
        let [m, k] = &core[operand].ty.shape[..] else { return false };
        let (row, inner) = (Size::index(ROW, m), Size::index(INNER, k));
        let (position, mut pending) = (&row * k + &inner, BTreeSet::from([(operand, vec![row.clone(), inner])]));
        while let Some((id, index)) = pending.pop_last() {
            let (node, shape) = (&core[id], &core[core[id].args[0]].ty.shape);
            let index = match &node.kind {
                Kind::Map(_) => index,
                Kind::View(view) if view.mask.is_empty() => view.index.iter().map(|at| at.at(&index)).collect(),
                Kind::Reduce(Reducer::Sum, axes)
                    if node.ty.dtype == DType::F32
                        && (&axes[..], shape.last(), shape.elements()) == (&[shape.len() - 1], Some(k), m * k)
                        && node.ty.shape.flatten(&index) == row =>
                {
                    shape.unflatten(&position)
                }
                _ => return false,
            };
            pending.extend(node.args.iter().filter(|arg| self.nodes.contains(arg)).map(|&arg| (arg, index.clone())));
        }
        true
    }
}
