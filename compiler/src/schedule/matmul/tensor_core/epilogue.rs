//! The epilogue of a tensor-core GEMM, which takes a tile in patches. In each, a thread has one or two vectors in two rows.

use super::scaled::total_dtype;
use crate::cost::MatmulExtents;
use crate::dtype::DType;
use crate::fuse::{ByProduct, MatmulProblem};
use crate::ir::NodeId;
use crate::lower::Place;
use crate::scalar::{Expr, Func, ValueId, Variable};
use crate::schedule::matmul::split_k::Partials;
use crate::schedule::{Builder, Condition, ELEMENT, PART, Slot, Tensor};
use crate::size::Size;

/// The adjacent results that a thread has.
const VECTOR_WIDTH: u32 = 8;

/// Whether the last vector of a row may reach past its end.
pub fn has_partial_vectors(problem: &MatmulProblem) -> bool {
    problem.extents.n.exact_div(&VECTOR_WIDTH.into()).is_none()
}

/// The by-products that an epilogue of whole sums adds up over each warp's rows.
pub fn warp_sums(builder: &Builder<'_>, problem: &MatmulProblem) -> Vec<NodeId> {
    let offered = builder.job.fused.by_products(builder.job.fusion);
    offered.filter(|&(_, kind)| kind == ByProduct::WarpSum && !has_partial_vectors(problem)).map(|it| it.0).collect()
}

/// The kernel's parameters for those `sums`. They come after the results of its own fusion.
pub fn warp_sum_tensors(builder: &mut Builder<'_>, sums: &[NodeId]) -> Vec<Tensor> {
    builder.lowering.computed.extend(sums);
    sums.iter().map(|&sum| builder.writes(Place::Node(sum), &builder.core()[sum].ty)).collect()
}

/// The work on a thread's `results` in one patch, which has `spans` vectors in each row. It sets the `terms` of `warp_sums`.
///
/// It is one slot so that all its loads go first. They are made whether or not the vector is inside the result, at the
/// nearest place that is.
pub fn work(
    builder: &mut Builder<'_>,
    problem: &MatmulProblem,
    spans: u32,
    partials: Option<&Partials<'_>>,
    warp_sums: &[NodeId],
) -> Slot {
    let MatmulExtents { batch, m, n, .. } = &problem.extents;
    let width = Size::from(VECTOR_WIDTH);
    let is_partial = has_partial_vectors(problem);
    let mut slot = Slot { during_loads: Some(Variable::new("exchange_pairs")), ..Slot::new(VECTOR_WIDTH) };
    for (side, span) in (0..2).flat_map(|side| (0..spans as usize).map(move |span| (side, span))) {
        let row = Size::index(row(builder, side).as_var(), m);
        let vector = builder.variable(Variable::new("vectors").index(span), DType::I64);
        let column = Size::index(vector.as_var(), &n.ceil_div(&width)) * &width + Size::index(ELEMENT, &width);
        let column = if is_partial { column.minimum(&(n - 1)) } else { column };
        let position = (Size::index(PART, batch) * m + row) * n + column;

        let result = |matmul| Variable::new("results").index(matmul).index(side).index(span).at_element();
        builder.accumulators =
            (0..problem.nodes.len()).map(|matmul| accumulator(builder, problem, result(matmul))).collect();
        match partials {
            None => slot.stores.extend(builder.stores_at(&position)),
            Some(partials) => {
                let sums = problem.nodes.iter().zip(builder.accumulators.clone());
                slot.stores.extend(sums.map(|(&matmul, sum)| partials.store(builder, matmul, &position, sum)));
            }
        }

        for (number, &sum) in warp_sums.iter().enumerate() {
            let terms = builder.core()[sum].args[0];
            let term = builder.lowering.read(terms, &builder.lowering.shape(terms).unflatten(&position));
            slot = slot.assign(Variable::new("terms").index(number).index(side).index(span).at_element(), term);
        }
        let holds = |variable: Variable| Condition::Is(variable, true);
        let mut is_inside =
            holds(Variable::new("has_row").index(side)).and(holds(Variable::new("has_vector").index(span)));
        if is_partial {
            is_inside = is_inside.and(holds(Variable::new("has_column").index(span).at_element()));
        }
        slot.predicates.resize(slot.stores.len(), is_inside);
    }
    slot
}

/// Prefetches of the loads of [`work`] that differ from row to row, and so are unlikely to be in the cache.
pub fn prefetches(builder: &mut Builder<'_>) -> Slot {
    let rows = [row(builder, 0), row(builder, 1)];
    let body = &builder.lowering.body;
    let is_position = |id: &ValueId| matches!(body[*id].expr, Expr::Variable(_)) && body[*id].dtype == DType::I64;
    let is_streamed = |expr: &Expr| {
        let operands = expr.operands();
        matches!(expr, Expr::Load(_)) && operands.iter().all(is_position) && operands.iter().any(|id| rows.contains(id))
    };
    let prefetches = body.iter().filter(|(_, value)| is_streamed(&value.expr)).map(|(id, _)| id).collect();
    Slot { prefetches, ..Slot::new(VECTOR_WIDTH) }
}

fn row(builder: &mut Builder<'_>, side: usize) -> ValueId {
    builder.variable(Variable::new("rows").index(side), DType::I64)
}

/// The template's `variable`, which is an `f32` even where it holds the bits of an integer.
fn accumulator(builder: &mut Builder<'_>, problem: &MatmulProblem, variable: Variable) -> ValueId {
    let held = builder.variable(variable, DType::F32);
    match total_dtype(builder, problem) {
        DType::F32 => held,
        integer => builder.lowering.body.add(Expr::Apply(Func::Bitcast(integer), vec![held]), integer),
    }
}
