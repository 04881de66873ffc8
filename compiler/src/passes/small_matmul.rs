//! Small-matmul decomposition: a large batch of tiny matmuls becomes a sum of elementwise products.
//!
//! A million matmuls of 3 by 3 would each leave nearly all of a tile idle. As `sum(a[:, i, k] * b[:, k, j], k)` they get a
//! thread for each result, and fuse with their neighbours.

use super::Graph;
use crate::error::Result;
use crate::ir::{Core, Kind, Node, NodeId, View};
use crate::scalar::{Func, Reducer};
use crate::size::{Shape, Size};

/// The most results in a matrix that counts as tiny.
const MAX_RESULTS: i64 = 64;
/// A batch is large if it has more matrices than this for each multiprocessor.
const MATRICES_PER_MULTIPROCESSOR: u32 = 8;

pub fn run(graph: &Graph<'_>) -> Result<Option<Core>> {
    let core = &graph.core;
    let large_batch = i64::from(MATRICES_PER_MULTIPROCESSOR * graph.costs.target.multiprocessors);
    let is_small = |node: &Node| {
        let (Kind::Matmul(_), [batch @ .., m, n]) = (&node.kind, &node.ty.shape[..]) else { return false };
        batch.iter().product::<Size>().as_constant().is_none_or(|matrices| matrices > large_batch)
            && (m * n).as_constant().is_some_and(|results| results <= MAX_RESULTS)
    };
    if !core.nodes().iter().any(is_small) {
        return Ok(None);
    }
    let in_attention = graph.flash_attentions().matched();
    let decomposed = core.transform_by_id(|new, id, args| match &core[id] {
        node if is_small(node) && !in_attention.contains(&id) => add_sum_of_products(new, node, args),
        node => new.add(node.kind.clone(), args, node.origin),
    });
    decomposed.map(Some)
}

/// Adds what `matmul` computes of `operands`. Its terms have the shape `[batch.., m, n, k]`.
fn add_sum_of_products(core: &mut Core, matmul: &Node, operands: &[NodeId]) -> Result<NodeId> {
    let Node { ty, origin, .. } = matmul;
    let k = ty.shape.len();
    let terms: Shape = ty.shape.iter().chain(core[operands[0]].ty.shape.last()).collect();
    let mut broadcast = |operand: NodeId, matrix_axes: [usize; 2]| {
        let axes = (0..k - 2).chain(matrix_axes);
        let view = View::new(terms.clone(), |index| axes.map(|axis| index[axis].clone()).collect());
        let viewed = core.add(Kind::View(view), &[operand], *origin)?;
        core.builder(*origin).cast(viewed, ty.dtype.computed_as())
    };
    let factors = [broadcast(operands[0], [k - 2, k])?, broadcast(operands[1], [k, k - 1])?];
    let products = core.add(Kind::Map(Func::Mul), &factors, *origin)?;
    let sum = core.add(Kind::Reduce(Reducer::Sum, vec![k]), &[products], *origin)?;
    core.builder(*origin).cast(sum, ty.dtype)
}
