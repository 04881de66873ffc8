//! Reductions, running totals and sorts, and the naive formulas that have stable forms.

use symfuse::prelude::*;

use super::views::part_of;
use super::{Family, along, positive, tame, with};
use crate::generator::maker::Maker;

/// `x` reduced by `reduce`, which keeps the axes. They are then dropped, or kept, or the result meets `x` again.
fn reduced<'g>(m: &Maker<'g>, x: Tensor<'g>, reduce: impl Fn(Tensor<'g>, Vec<usize>) -> Tensor<'g>) -> Tensor<'g> {
    let x = with(m.pick([2, 1]), |least| m.ranked(x, least, 5));
    let axes = m.axes(x);
    let y = reduce(x, axes.clone());
    match m.below(4) {
        2 => y,
        3 => with(m.as_number(y), |y| x.cast(y.dtype()) - y),
        _ => y.squeeze(axes),
    }
}

/// Numbers whose long products stay finite.
fn factors<'g>(m: &Maker<'g>, x: Tensor<'g>) -> Tensor<'g> {
    if x.dtype().is_float() { (x.sin() * 0.0625).exp() } else { m.as_integer(x) | 1 }
}

pub const REDUCTIONS: Family = &[
    |m, x| reduced(m, x, Tensor::sum_keepdims),
    |m, x| reduced(m, x, Tensor::sum_keepdims),
    |m, x| reduced(m, x, Tensor::max_keepdims),
    |m, x| reduced(m, x, |x, axes| m.pick([x.min_keepdims(&axes[..]), x.min_with(axes, true, 1)])),
    |m, x| reduced(m, factors(m, x), Tensor::prod_keepdims),
    |m, x| reduced(m, m.as_float(x), Tensor::mean_keepdims),
    |m, x| reduced(m, m.as_float(x), |x, axes| if m.flag() { x.var_keepdims(axes) } else { x.std_keepdims(axes) }),
    |m, x| reduced(m, x, |x, axes| if m.flag() { x.argmax_keepdims(axes) } else { x.argmin_keepdims(axes) }),
    |m, x| reduced(m, x, |x, axes| if m.flag() { x.gt(1).any_keepdims(axes) } else { x.all_keepdims(axes) }),
    |m, x| reduced(m, m.as_float(x), Tensor::logsumexp_keepdims),
    |m, x| reduced(m, m.as_float(x), |x, axes| x.norm_with(axes, true, m.pick([2.0, 1.0, 3.0, f64::INFINITY]))),
    |m, x| m.ranked(m.as_number(x), 2, 5).trace(),
    |m, x| with(along(m, m.as_float(x)), |(x, axis)| if m.flag() { x.log_softmax(axis) } else { x.softmax(axis) }),
    // Rows and columns of the same data.
    |m, x| {
        let x = m.ranked(m.as_number(x), 2, 2);
        m.keep((x * m.operand(x)).sum(0));
        m.pick([x.sum(1), x - x.max_with(1, true, 0)])
    },
    // Each of one list against each of another.
    |m, x| {
        let x = m.ranked(m.as_number(x), 1, 2);
        let y = m.source(x.dtype(), &[&[m.extent_beside(m.elements(x) / 4)], &x.shape()[1..]].concat());
        let gaps = x.unsqueeze(1) - y;
        let squares = if x.rank() == 2 { gaps.square().sum_keepdims(2) } else { gaps.square() };
        (gaps * squares.minimum(3)).sum(m.below(2))
    },
];

pub const ORDERS: Family = &[
    |m, x| with(along(m, x), |(x, axis)| x.cumsum_with(axis, m.flag(), m.flag())),
    |m, x| with(along(m, factors(m, x)), |(x, axis)| x.cumprod_with(axis, m.flag(), m.flag())),
    |m, x| with(along(m, x), |(x, axis)| if m.flag() { x.cummin(axis) } else { x.cummax(axis) }),
    |m, x| m.ranked(x, 1, 1).cumsum(0),
    |m, x| with(along(m, x), |(x, axis)| if m.flag() { x.sort_descending(axis) } else { x.sort(axis) }),
    |m, x| with(along(m, x), |(x, axis)| if m.flag() { x.argsort_descending(axis) } else { x.argsort(axis) }),
    |m, x| m.ranked(x, 1, 1).sort(0),
    |m, x| {
        let (x, axis) = along(m, if m.flag() { x.flatten() } else { x });
        let k = part_of(m, x.dim(axis));
        let [values, positions] = if m.flag() { x.bottom_k(k, axis) } else { x.top_k(k, axis) };
        m.keep(positions);
        values
    },
];

pub fn naive_softmax(x: Tensor<'_>, axis: usize) -> Tensor<'_> {
    x.exp() / x.exp().sum_keepdims(axis)
}

pub const NAIVE_FORMS: Family = &[
    |m, x| with(along(m, tame(m, x)), |(x, axis)| naive_softmax(x, axis)),
    |m, x| with(along(m, tame(m, x)), |(x, axis)| m.step_of(super::views::VIEWS, naive_softmax(x, axis)).log()),
    |m, x| with(along(m, tame(m, x)), |(x, axis)| x.softmax(axis).log()),
    |m, x| with(along(m, tame(m, x)).0, |x| x.exp() * (1.0 / x.exp().sum_keepdims(m.axes(x)))),
    // What is divided and what is summed need not be lined up.
    |m, x| with(along(m, tame(m, x).exp()).0, |e| m.beside(e).abs() / m.step_of(super::SAME_SHAPE, e).sum(..)),
    |m, x| with(along(m, tame(m, x).exp()), |(e, axis)| m.step_of(super::SAME_SHAPE, e) / e.sum_keepdims(axis)),
    |m, x| with(along(m, tame(m, x)).0, |x| x.exp().sum(m.axes(x)).log()),
    |m, x| with(along(m, factors(m, m.as_float(x))), |(x, axis)| x.prod(axis).abs().log()),
    |m, x| (1.0 + positive(m, x)).log(),
    |m, x| (m.step_of(super::views::VIEWS, tame(m, x).exp()) + 1.0).log(),
    |m, x| with(tame(m, x).exp(), |e| m.pick([e - 1.0, 1.0 - e])),
];
