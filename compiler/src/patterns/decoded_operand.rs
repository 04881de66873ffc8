//! Recognises a matmul's left operand as a cheap elementwise function of one tensor, which the kernel applies as it loads.
//!
//! In `relu(x * scale + shift) @ w` the tiles of `x` go to shared memory as they are. Each thread then *decodes* its own
//! fragments in registers, and the activated tensor is never stored. Everything but `x` is broadcast, and so is small.

use std::collections::{BTreeMap, BTreeSet};

use super::{tensor_core_dtype, unrolled_length, vector_start, vector_width};
use crate::cost::{Costs, GEMV_ROWS, MatmulExtents};
use crate::ir::{Core, Element, Kind, NodeId, Users};
use crate::scalar::Func;
use crate::size::{Size, Var};

/// The most arithmetic for each element, in additions.
const MAX_FLOPS: u32 = 8;
/// Each column of tiles decodes the operand again. With halves, more columns than this make that dearer than storing it.
const MAX_COLUMNS: f64 = 320.0;
/// With fewer rows than this for each multiprocessor, too few warps are at work to hide the latency of decoding.
const MIN_ROWS: f64 = 96.0;
/// A tensor counts as broadcast if each of its elements is read this often.
const MIN_REPEATS: f64 = 16.0;

/// How a kernel computes its left operand.
#[derive(Debug, PartialEq)]
pub struct DecodedOperand {
    /// What is loaded, for an arbitrary element of the operand.
    pub source: Element,
    /// The maps and views from there to the operand. None of them is ever stored.
    pub nodes: BTreeSet<NodeId>,
}

impl DecodedOperand {
    /// That of `matmul`, if it has one.
    pub fn of(core: &Core, users: &Users, matmul: NodeId, costs: Costs<'_>) -> Option<DecodedOperand> {
        let (Kind::Matmul(_), &[left, _]) = (&core[matmul].kind, &core[matmul].args[..]) else { return None };
        let dtype = tensor_core_dtype(core, matmul, costs)?;
        let extents = MatmulExtents::of(core, matmul).map(|size| costs.count(size));
        let rows = extents.batch * extents.m;
        let pays = if dtype.is_half() {
            extents.n <= MAX_COLUMNS && rows >= MIN_ROWS * f64::from(costs.target.multiprocessors)
        } else {
            costs.suits_bf16x6(&extents)
        };
        (costs.options.fuse && pays && extents.m > GEMV_ROWS && unrolled_length(core, matmul).is_none())
            .then_some(())?;

        let elements = |node: NodeId| costs.count(&core[node].ty.shape.elements());
        let is_broadcast = |node: NodeId| match core[node].kind {
            Kind::View(_) => {
                // The statistics of a row come from a kernel that can finish the whole operand as well.
                let distinct = elements(core[node].args[0]);
                MIN_REPEATS * distinct <= elements(node) && distinct != rows
            }
            ref kind => matches!(kind, Kind::Fill(..)),
        };
        // Walk back from the operand, taking each node whose uses have all been met, until one tensor is left.
        let mut pending = BTreeSet::from([core.element(left)]);
        let mut met = BTreeMap::from([(left, 1)]);
        let mut nodes = BTreeSet::new();
        let mut flops = 0;
        let (source, is_shared) = loop {
            let at = pending.pop_last()?;
            let node = &core[at.node];
            let is_own = met.get(&at.node) == Some(&users.count(at.node));
            let whole = || node.args.iter().copied().filter(|&arg| !is_broadcast(arg));
            match &node.kind {
                Kind::View(view) if view.mask.is_empty() && elements(node.args[0]) == elements(left) => {
                    let index = view.index.iter().map(|index| index.at(&at.index)).collect();
                    pending.insert(Element { node: node.args[0], index });
                }
                Kind::Map(func) if *func != Func::Copy && is_own => {
                    flops += func.cost();
                    pending.extend(whole().map(|arg| at.of(arg)));
                }
                _ => break pending.is_empty().then_some((at, !is_own))?,
            }
            if is_own {
                nodes.insert(at.node);
                whole().for_each(|arg| *met.entry(arg).or_default() += 1);
            }
        };
        // What only this operand needs is better computed by the kernel that makes the source.
        let is_kept =
            is_shared || core[source.node].args.is_empty() || matches!(core[source.node].kind, Kind::Concat(_));
        let is_legal = is_kept
            && (1..=MAX_FLOPS).contains(&flops)
            && core[source.node].ty.dtype == dtype
            && has_vectors(core, &source, left);
        is_legal.then_some(DecodedOperand { source, nodes })
    }
}

/// Whether `source` lies in whole vectors along the inner axis of `operand`.
fn has_vectors(core: &Core, source: &Element, operand: NodeId) -> bool {
    let shape = &core[operand].ty.shape;
    let width = vector_width(core[source.node].ty.dtype);
    let inner = shape.len() - 1;
    let Some(vectors) = shape[inner].exact_div(&width.into()) else { return false };
    let element = Var::new(shape.len());
    let mut index = shape.indices();
    index[inner] = Size::index(Var::new(inner), &vectors) * width + Size::index(element, &width.into());
    vector_start(&core[source.node].ty.shape.flatten(&source.index).at(&index), element, width).is_some()
}
