//! The order in which values lie in memory.
//!
//! Every value is row-major, so another order is a node with its axes permuted, behind a view that puts them back. Such
//! views cancel against their neighbours' or become strides.

use std::collections::{BTreeMap, BTreeSet};

use super::Chain;
use crate::cost::Costs;
use crate::error::Result;
use crate::ir::{Core, Kind, NodeId, Type, View};
use crate::scalar::Func;
use crate::size::Var;

/// `core` with the maps and reductions after a product computed in the order of its result, where a view has moved its
/// columns. So the channels of a convolution stay last, through activations and pooling, for the next one to read.
pub fn with_channels_last(core: &Core, costs: Costs<'_>) -> Result<Core> {
    let results: BTreeSet<_> = core.results().collect();
    // The nodes of the new graph whose last axis is a product's columns.
    let mut products = BTreeSet::new();
    let laid_out = core.transform_by_id(|new, id, args| {
        let (node, is_result) = (&core[id], results.contains(&id));
        let order = args.iter().filter(|_| !is_result).find_map(|&arg| memory_order(new, arg, &products, costs));
        let (kind, kept): (_, Vec<usize>) = match (&node.kind, &order) {
            (Kind::Map(_), Some(order)) => (node.kind.clone(), order.clone()),
            (Kind::Reduce(reducer, axes), Some(order)) => {
                let reduced = (0..order.len()).filter(|&at| axes.contains(&order[at])).collect();
                (Kind::Reduce(*reducer, reduced), order.iter().copied().filter(|axis| !axes.contains(axis)).collect())
            }
            _ => {
                let id = new.add(node.kind.clone(), args, node.origin)?;
                let follows = matches!(node.kind, Kind::Map(_)) && args.iter().any(|arg| products.contains(arg));
                products.extend((node.kind == Kind::Matmul || follows).then_some(id));
                return Ok(id);
            }
        };
        let order = order.unwrap_or_default();
        let turn = |&arg: &NodeId| new.add(Kind::View(View::permute(&new[arg].ty.shape, &order)), &[arg], node.origin);
        let args = args.iter().map(turn).collect::<Result<Vec<_>>>()?;
        let turned = new.add(kind, &args, node.origin)?;
        products.insert(turned);
        new.add(Kind::View(View::permute(&new[turned].ty.shape, &inverse(&kept))), &[turned], node.origin)
    })?;
    laid_out.pruned()
}

/// The positions that sort `order`.
fn inverse(order: &[usize]) -> Vec<usize> {
    let mut back: Vec<_> = (0..order.len()).collect();
    back.sort_by_key(|&axis| order[axis]);
    back
}

/// The axes of `id` from the slowest in memory to the fastest, if it is a view of one of `products` that has the columns
/// as its second axis of several, where channels are.
fn memory_order(core: &Core, id: NodeId, products: &BTreeSet<NodeId>, costs: Costs<'_>) -> Option<Vec<usize>> {
    let (Kind::View(view), &[of]) = (&core[id].kind, &core[id].args[..]) else { return None };
    let rank = view.shape.len();
    if rank < 3 || !products.contains(&of) {
        return None;
    }
    let (_, strides) = core[of].ty.shape.flatten(&view.index).as_strided(rank)?;
    let is_whole = (0..rank).all(|axis| strides[axis] != 0 || view.shape[axis] == 1);
    let has_pixels = view.shape[2..].iter().any(|size| costs.count(size) > 1.0);
    (strides[1] == 1 && is_whole && has_pixels).then(|| [0].into_iter().chain(2..rank).chain([1]).collect())
}

/// `core` with what `chains` give to the tensor cores copied along its heads, where it lies otherwise. The copy takes in
/// whatever computes the operand, so keys that are transposed and then scaled are never stored transposed.
pub fn with_heads_last(core: &Core, chains: &BTreeMap<NodeId, Chain>) -> Result<Core> {
    // For each product and argument: the half, and which of the last two axes runs along a head.
    let mut wanted = BTreeMap::new();
    for (&id, chain, half) in chains.iter().filter_map(|(id, chain)| Some((id, chain, chain.half?))) {
        let scores = chain.scores.iter().flat_map(|&(score, _)| [((score, 0), 1), ((score, 1), 0)]);
        wanted.extend(scores.chain([((id, 1), 1)]).map(|(site, axis)| (site, (half, axis))));
    }
    let laid_out = core.transform_by_id(|new, id, args| {
        let (node, mut args) = (&core[id], args.to_vec());
        for (at, arg) in args.iter_mut().enumerate() {
            let Some(&(half, axis)) = wanted.get(&(id, at)) else { continue };
            let Type { dtype, shape } = new[*arg].ty.clone();
            if !is_adjacent(new, *arg, shape.len() - 2 + axis) {
                let turn = |new: &mut Core, x| if axis == 0 { new.add_transposed(x, node.origin) } else { Ok(x) };
                let turned = turn(new, *arg)?;
                let copy = new.add(Kind::Map(Func::Cast(half)), &[turned], node.origin)?;
                *arg = turn(new, copy)?;
                if dtype != half {
                    *arg = new.add(Kind::Map(Func::Cast(dtype)), &[*arg], node.origin)?;
                }
            }
        }
        new.add(node.kind.clone(), &args, node.origin)
    })?;
    laid_out.pruned()
}

/// Whether the elements along `axis` of `id` are adjacent in the half that it views or widens.
fn is_adjacent(core: &Core, mut id: NodeId, axis: usize) -> bool {
    let mut index = core[id].ty.shape.indices();
    loop {
        match &core[id].kind {
            Kind::View(view) => index = view.index.iter().map(|at| at.at(&index)).collect(),
            _ if core[id].ty.dtype.is_half() => break,
            _ => {}
        }
        id = core[id].args[0];
    }
    core[id].ty.shape.flatten(&index).split_off(Var::new(axis)).is_some_and(|(_, step)| step == 1)
}

/// `core` with a transposed copy between each attention and a product that could not otherwise use strides, as when
/// heads are joined again. The copy can be the attention's epilogue.
pub fn with_joined_heads(core: &Core) -> Result<Core> {
    let mut orders = std::collections::HashMap::new();
    for operand in core.nodes().iter().filter(|node| node.kind == Kind::Matmul).flat_map(|node| &node.args) {
        if let (Kind::View(view), &[part]) = (&core[*operand].kind, &core[*operand].args[..])
            && let Kind::TupleElement(0, _) = core[part].kind
            && let Kind::Attention(_) = core[core[part].args[0]].kind
        {
            orders.extend(strided_order(core, part, view).map(|order| (core[part].args[0], order)));
        }
    }
    let laid_out = core.transform(|new, node, args| {
        let id = new.add(node.kind.clone(), args, node.origin)?;
        let (Kind::TupleElement(0, ty), Some(order)) =
            (&node.kind, node.args.first().and_then(|whole| orders.get(whole)))
        else {
            return Ok(id);
        };
        let turned = new.add(Kind::View(View::permute(&ty.shape, order)), &[id], node.origin)?;
        let copy = new.add(Kind::Map(Func::Cast(ty.dtype)), &[turned], node.origin)?;
        new.add(Kind::View(View::permute(&ty.shape.select(order), &inverse(order))), &[copy], node.origin)
    })?;
    laid_out.pruned()
}

/// An order of the axes of `part` in which `view` of it has strides, unless it has them already. The rows move outwards.
fn strided_order(core: &Core, part: NodeId, view: &View) -> Option<Vec<usize>> {
    let shape = &core[part].ty.shape;
    let rows = shape.len() - 2;
    let has_strides = |order: &Vec<usize>| {
        let index: Vec<_> = order.iter().map(|&axis| view.index[axis].clone()).collect();
        shape.select(order).flatten(&index).as_strided(view.shape.len()).is_some()
    };
    let order = |at: usize| (0..at).chain([rows]).chain(at..rows).chain([rows + 1]).collect();
    (0..=rows).rev().map(order).find(has_strides).filter(|order| !order.is_sorted())
}
