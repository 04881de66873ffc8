//! Reductions and running totals.

use symfuse_compiler::dtype::DType::{Bool, I64};
use symfuse_compiler::error::Result;
use symfuse_compiler::graph::{Loop, Tensor};
use symfuse_compiler::scalar::Reducer;
use symfuse_compiler::size::Size;

use super::{axes_of, elements, operators, wide, widely};
use crate::node::Node;

operators! {
    /// The axes must be known, as for every reduction.
    "ReduceSum" => |n| reduce(n, |x, axes| x.sum_keepdims(axes))?;
    "ReduceProd" => |n| reduce(n, |x, axes| x.prod_keepdims(axes))?;
    "ReduceMean" => |n| reduce(n, mean)?;
    "ReduceMax" => |n| reduce(n, |x, axes| extreme(x, axes, Reducer::Max))?;
    "ReduceMin" => |n| reduce(n, |x, axes| extreme(x, axes, Reducer::Min))?;
    "ReduceL1" => |n| reduce(n, |x, axes| x.abs().sum_keepdims(axes))?;
    "ReduceL2" => |n| reduce(n, |x, axes| widely(x, |x| x.norm_keepdims(axes)))?;
    "ReduceSumSquare" => |n| reduce(n, |x, axes| wide(x).square().sum_keepdims(axes).cast(x.dtype()))?;
    "ReduceLogSum" => |n| reduce(n, |x, axes| widely(x, |x| x.sum_keepdims(axes).log()))?;
    "ReduceLogSumExp" => |n| reduce(n, |x, axes| widely(x, |x| x.logsumexp_keepdims(axes)))?;
    "ArgMax" => |n| position(n, |x, axis| x.argmax_keepdims(axis))?;
    "ArgMin" => |n| position(n, |x, axis| x.argmin_keepdims(axis))?;
    /// The axis must be known.
    "CumSum" => |n| n.x(0)?.cumsum_with(n.integer(1)?, n.flag("exclusive", false), n.flag("reverse", false));
    /// The axis must be known.
    "CumProd" => |n| n.x(0)?.cumprod_with(n.integer(1)?, n.flag("exclusive", false), n.flag("reverse", false));
    /// A loop along the axis.
    "LogCumSumExp" => |n| widely(n.x(0)?, |x| log_cum_sum_exp(x, n.int("axis", 0)));
}

/// `reduction` keeps the axes.
fn reduce<'g>(n: &Node<'_, 'g>, reduction: impl FnOnce(Tensor<'g>, &[usize]) -> Tensor<'g>) -> Result<Tensor<'g>> {
    let x = n.x(0)?;
    let given = n.moved("axes", 1)?.unwrap_or_default();
    let none_means_none = n.flag("noop_with_empty_axes", false);
    let axes = axes_of(Some(given).filter(|given| none_means_none || !given.is_empty()), x.rank())?;
    let reduced = reduction(x, &axes);
    Ok(if n.flag("keepdims", true) { reduced } else { reduced.squeeze(axes) })
}

fn mean<'g>(x: Tensor<'g>, axes: &[usize]) -> Tensor<'g> {
    if x.dtype().is_float() {
        return x.mean_keepdims(axes);
    }
    let count = elements(x, &axes.iter().map(|&axis| x.dim(axis)).collect::<Vec<_>>());
    x.sum_keepdims(axes).trunc_div(x.graph().size_value(x.dtype(), count))
}

/// Of no elements it is the dtype's far end.
fn extreme<'g>(x: Tensor<'g>, axes: &[usize], reducer: Reducer) -> Tensor<'g> {
    let occupied = axes.iter().all(|&axis| Size::ONE.at_most(&x.dim(axis).into()));
    let initial = reducer.identity(x.dtype()).number();
    match (reducer == Reducer::Max, x.dtype() == Bool, occupied) {
        (true, true, _) => x.any_keepdims(axes),
        (true, _, true) => x.max_keepdims(axes),
        (true, _, false) => x.max_with(axes, true, initial),
        (false, true, _) => x.all_keepdims(axes),
        (false, _, true) => x.min_keepdims(axes),
        (false, _, false) => x.min_with(axes, true, initial),
    }
}

/// `first` keeps the axis.
fn position<'g>(n: &Node<'_, 'g>, first: impl FnOnce(Tensor<'g>, i64) -> Tensor<'g>) -> Result<Tensor<'g>> {
    let x = n.x(0)?;
    let axis = n.int("axis", 0);
    let found = match n.flag("select_last_index", false) {
        true => n.g.size_value(I64, x.dim(axis) - 1) - first(x.flip(axis), axis),
        false => first(x, axis),
    };
    Ok(if n.flag("keepdims", true) { found } else { found.squeeze(axis) })
}

fn log_cum_sum_exp(x: Tensor<'_>, axis: i64) -> Tensor<'_> {
    let [totals] = x.graph().repeat(Loop::over_slices(), |step| {
        let next = step.each(x, axis);
        let before = step.carry(x.graph().full(x.dtype(), next.shape(), f64::NEG_INFINITY));
        let total = before.logaddexp(next);
        step.next(before, total);
        [step.collect(total, axis)]
    });
    totals
}
