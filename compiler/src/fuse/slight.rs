//! Products and reductions with too little in them for their own skeletons.

use std::borrow::Cow;

use super::chain::chains;
use crate::cost::Costs;
use crate::error::Result;
use crate::ir::{Core, Kind, Node, NodeId, OriginId, Type, View};
use crate::scalar::{Func, Reducer, Scalar};
use crate::size::{Shape, Size};

/// The most results in a matrix that would leave nearly all of a product's tile idle.
const MAX_RESULTS: i64 = 64;

/// `core` with sums of elementwise products in the place of its tall stacks of tiny matrix products.
pub fn without_tiny_products(core: Core, costs: Costs<'_>) -> Result<Core> {
    let is_tiny = |node: &Node| {
        let (Kind::Matmul, [batch @ .., m, n]) = (&node.kind, &node.ty.shape[..]) else { return false };
        let matrices = batch.iter().product::<Size>().as_constant();
        matrices.is_none_or(|count| count > (8 * costs.target.multiprocessors).into())
            && (m * n).as_constant().is_some_and(|results| results <= MAX_RESULTS)
    };
    if !core.nodes().iter().any(is_tiny) {
        return Ok(core);
    }
    let chains = chains(&core, costs);
    let is_linked = |id: NodeId| chains.iter().any(|(end, chain)| *end == id || chain.between.contains(&id));
    core.transform_by_id(|new, id, args| match &core[id] {
        node if is_tiny(node) && !is_linked(id) => add_sum_of_products(new, [args[0], args[1]], &node.ty, node.origin),
        node => new.add(node.kind.clone(), args, node.origin),
    })
}

fn add_sum_of_products(core: &mut Core, [left, right]: [NodeId; 2], ty: &Type, origin: OriginId) -> Result<NodeId> {
    let (rank, wide) = (ty.shape.len(), ty.dtype.computed_as());
    let terms: Shape = ty.shape.iter().chain(core[left].ty.shape.last()).collect();
    let cast = |core: &mut Core, x, to| {
        if wide == ty.dtype { Ok(x) } else { core.add(Kind::Map(Func::Cast(to)), &[x], origin) }
    };
    let mut spread = |operand: NodeId, axes: [usize; 2]| {
        let view =
            View::new(terms.clone(), |index| (0..rank - 2).chain(axes).map(|axis| index[axis].clone()).collect());
        core.add(Kind::View(view), &[operand], origin).and_then(|x| cast(core, x, wide))
    };
    let factors = [spread(left, [rank - 2, rank])?, spread(right, [rank, rank - 1])?];
    let products = core.add(Kind::Map(Func::Mul), &factors, origin)?;
    let sum = core.add(Kind::Reduce(Reducer::Sum, vec![rank]), &[products], origin)?;
    cast(core, sum, ty.dtype)
}

/// `core` with fills for the terms of the reductions and products that are known to have none. An index into those would
/// be the constant 0, so a kernel would load the element before the loop that never runs.
pub fn without_empty_terms(core: &Core) -> Result<Cow<'_, Core>> {
    let is_empty = |node: &Node| {
        matches!(node.kind, Kind::Reduce(..) | Kind::Matmul)
            && core[node.args[0]].ty.shape.iter().any(|size| *size == 0)
    };
    if !core.nodes().iter().any(is_empty) {
        return Ok(Cow::Borrowed(core));
    }
    let filled = core.transform(|new, node, args| {
        let mut args = args.to_vec();
        for arg in args.iter_mut().filter(|_| is_empty(node)) {
            let Type { dtype, shape } = new[*arg].ty.clone();
            *arg = new.add(Kind::Fill(Scalar::new(dtype, 0), shape), &[], node.origin)?;
        }
        new.add(node.kind.clone(), &args, node.origin)
    })?;
    filled.pruned().map(Cow::Owned)
}
