//! Chains, factorings, expansions and scalings, at sizes whose hints make regrouping them pay.

use symfuse::prelude::*;

use super::{Family, with};
use crate::generator::maker::Maker;

/// A tall, thin matrix: new, or made from a corner of `x`.
fn thin<'g>(m: &Maker<'g>, x: Tensor<'g>) -> Tensor<'g> {
    if m.is_outermost() && !m.one_in(3) {
        m.keep(x);
        return m.source(m.pick([m.float, F32, F16, F16, BF16, m.integer]), &[m.large(), m.g.dim(m.between(1, 4))]);
    }
    let corner = m.ranked(m.as_number(x), 2, 2).slice(0, ..3).slice(1, ..3);
    m.source(corner.dtype(), &[m.large(), corner.dim(0)]).matmul(corner)
}

fn square<'g>(m: &Maker<'g>, dtype: DType) -> Tensor<'g> {
    m.source(dtype, &[m.large(), m.large()])
}

/// A square matrix, which may take differences of rows. Those are exact, and cancel the other factor's offset.
fn left_factor<'g>(m: &Maker<'g>, dtype: DType) -> Tensor<'g> {
    let rows = || m.labels(m.large(), &[m.large()]).one_hot(m.large(), dtype);
    if m.flag() { rows() - rows() } else { square(m, dtype) }
}

/// The matmul of a layer with a square matrix of weights, in its own dtype or in `F32`.
fn layer<'g>(m: &Maker<'g>, x: Tensor<'g>) -> Tensor<'g> {
    let v = m.as_float(thin(m, x));
    let rows = if m.flag() { v.t() } else { square(m, v.dtype()) };
    with(rows.matmul(m.weight(v.dtype(), &[m.large(), m.large()])), |y| m.pick([y, y.cast(F32)]))
}

pub const REGROUPINGS: Family = &[
    |m, x| with(thin(m, x), |v| left_factor(m, v.dtype()).matmul(square(m, v.dtype())).matmul(v)),
    |m, x| with(thin(m, x), |v| v.t().matmul(square(m, v.dtype()).t().matmul(left_factor(m, v.dtype()).t()))),
    |m, x| with(thin(m, x), |v| v.matmul(m.like(v).t()).matmul(square(m, v.dtype()))),
    |m, x| {
        let v = thin(m, x);
        let y = left_factor(m, v.dtype()).matmul(m.pick([square(m, v.dtype()), v]));
        with(m.pick([y, y + m.like(y)]), |y| y.sum(m.axes(y)))
    },
    // A common factor.
    |m, x| {
        let v = thin(m, x);
        let (a, right) = (left_factor(m, v.dtype()), m.pick([v, square(m, v.dtype())]));
        let [first, second] = [right, m.source(v.dtype(), &right.shape())].map(|it| a.matmul(it));
        m.pick([first + second, first * m.pick([2, 64]) - second])
    },
    // An update of low rank.
    |m, x| with(thin(m, x), |v| m.like(v).t().matmul(square(m, v.dtype()) + v.matmul(m.like(v).t()))),
    // The gradient of least squares.
    |m, x| {
        let v = thin(m, x);
        let fitted = v.matmul(m.source(v.dtype(), &[v.dim(1), m.large()]));
        v.t().matmul(fitted - square(m, v.dtype()))
    },
    // Scaled and shifted channels.
    |m, x| with(layer(m, x), |y| y * m.weight(y.dtype(), &[m.large()])),
    |m, x| {
        let y = layer(m, x);
        let [mean, deviation, bias] = [(); 3].map(|()| m.weight(y.dtype(), &[m.large()]));
        (y - mean) / (deviation.abs() + 0.5) + bias
    },
    // Means of whole numbers, which are often whole themselves.
    |m, x| {
        let counts = m.as_integer(thin(m, x)).cast(I32).t() % 256;
        let [weights, divisors] = [vec![m.large(); 2], vec![m.large()]].map(|it| m.weight(U8, &it) % 50 + 1);
        (counts.cast(F32).matmul(weights.cast(F32)) / divisors.cast(F32)).cast(I32)
    },
];
