//! Keeps the channels of a convolution last in memory (NHWC), through the activations and the pooling after it.
//!
//! Every value is row-major, so another order is a node with its axes permuted, behind a view that puts them back. A
//! convolution is a matmul whose result is `[pixels, channels]`, viewed as NCHW. This pass sinks that view:
//!
//! ```text
//! relu(to_nchw(matmul))   becomes   to_nchw(relu(matmul))
//! ```
//!
//! It then merges with the next convolution's windows, whose vectors run along the channels.

use std::collections::BTreeSet;

use super::Graph;
use crate::cost::Costs;
use crate::error::Result;
use crate::ir::{Core, Kind, Node, NodeId};

pub fn run(graph: &Graph<'_>) -> Result<Option<Core>> {
    let core = &graph.core;
    let results: BTreeSet<_> = core.results().collect();
    // The nodes of the new graph whose last axis is a matmul's columns.
    let mut columns_last = BTreeSet::new();
    let laid_out = core.transform_by_id(|new, id, args| {
        let node = &core[id];
        if matches!(node.kind, Kind::Map(_) | Kind::Reduce(..))
            && !results.contains(&id)
            && let Some(order) = args.iter().find_map(|&arg| memory_order(new, arg, &columns_last, graph.costs))
        {
            return add_in_order(new, node, args, &order, &mut columns_last);
        }
        let added = new.add(node.kind.clone(), args, node.origin)?;
        let follows = matches!(node.kind, Kind::Map(_)) && args.iter().any(|arg| columns_last.contains(arg));
        if node.kind.is_matmul() || follows {
            columns_last.insert(added);
        }
        Ok(added)
    });
    laid_out.map(Some)
}

/// Adds the map or reduction `node` of `args`, computed with their axes in `order`, and the view that puts those back.
fn add_in_order(
    core: &mut Core,
    node: &Node,
    args: &[NodeId],
    order: &[usize],
    columns_last: &mut BTreeSet<NodeId>,
) -> Result<NodeId> {
    let mut kind = node.kind.clone();
    let mut kept = order.to_vec();
    if let Kind::Reduce(_, axes) = &mut kind {
        kept.retain(|axis| !axes.contains(axis));
        *axes = (0..order.len()).filter(|&at| axes.contains(&order[at])).collect();
    }
    let args = args.iter().map(|&arg| core.builder(node.origin).permute(arg, order)).collect::<Result<Vec<_>>>()?;
    let permuted = core.add(kind, &args, node.origin)?;
    columns_last.insert(permuted);
    core.builder(node.origin).permute(permuted, &argsort(&kept))
}

/// The positions that sort `order`: for a permutation, its inverse.
pub fn argsort(order: &[usize]) -> Vec<usize> {
    let mut positions: Vec<_> = (0..order.len()).collect();
    positions.sort_by_key(|&at| order[at]);
    positions
}

/// The axes of `id` from the slowest in memory to the fastest, if it is an image whose channels are a matmul's columns.
fn memory_order(core: &Core, id: NodeId, columns_last: &BTreeSet<NodeId>, costs: Costs<'_>) -> Option<Vec<usize>> {
    let (Kind::View(view), &[viewed]) = (&core[id].kind, &core[id].args[..]) else { return None };
    let rank = view.shape.len();
    if rank < 3 || !columns_last.contains(&viewed) {
        return None;
    }
    let (_, strides) = core[viewed].ty.shape.flatten(&view.index).as_strided(rank)?;
    let is_broadcast = (0..rank).any(|axis| strides[axis] == 0 && view.shape[axis] != 1);
    let has_pixels = view.shape[2..].iter().any(|size| costs.count(size) > 1.0);
    (strides[1] == 1 && !is_broadcast && has_pixels).then(|| [0].into_iter().chain(2..rank).chain([1]).collect())
}
