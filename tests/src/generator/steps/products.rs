//! Products, attention and systems of equations, in the spellings that the rewriter rearranges.

use symfuse::prelude::*;

use super::reductions::naive_softmax;
use super::{Family, positive, tame, with};
use crate::generator::maker::Maker;

/// `x` as matrices of numbers.
fn matrices<'g>(m: &Maker<'g>, x: Tensor<'g>) -> Tensor<'g> {
    m.ranked(m.as_number(x), 2, 4)
}

/// The axes of `x` before its last two.
fn batch(x: Tensor<'_>) -> Vec<Dim<'_>> {
    x.shape()[..x.rank().saturating_sub(2)].to_vec()
}

/// Matrices that can multiply those of `x`, with its batch or without.
fn matrix<'g>(m: &Maker<'g>, x: Tensor<'g>, rows: Dim<'g>, columns: Dim<'g>) -> Tensor<'g> {
    let is_batched = m.flag() && m.count(&[rows, columns]) * m.count(&batch(x)) <= 4 * m.elements(x);
    m.tensor(x.dtype(), &[if is_batched { batch(x) } else { Vec::new() }, vec![rows, columns]].concat())
}

fn width<'g>(m: &Maker<'g>, x: Tensor<'g>) -> Dim<'g> {
    m.extent_for(x, x.rank().saturating_sub(1))
}

fn times<'g>(m: &Maker<'g>, x: Tensor<'g>) -> Tensor<'g> {
    with(matrices(m, x), |x| x.matmul(matrix(m, x, x.dim(-1), width(m, x))))
}

fn times_from_the_left<'g>(m: &Maker<'g>, x: Tensor<'g>) -> Tensor<'g> {
    with(matrices(m, x), |x| matrix(m, x, width(m, x.t()), x.dim(-2)).matmul(x))
}

fn layer<'g>(m: &Maker<'g>, x: Tensor<'g>, units: Dim<'g>) -> Tensor<'g> {
    x.linear(m.weight(x.dtype(), &[units, x.dim(-1)]), m.flag().then(|| m.weight(x.dtype(), &[units])))
}

/// Leaves `x` as it is, and now and then adds a product of its own that is large enough for the tensor cores, in f32
/// too. Its left operand may be scaled and activated, for the kernel to do as it loads.
fn large_product<'g>(m: &Maker<'g>, x: Tensor<'g>) -> Tensor<'g> {
    if m.one_in(3) {
        let dtype = m.pick([F32, F32, F16, BF16]);
        let [rows, inner, columns] =
            [384..=600, 160..=200, 88..=140].map(|it| m.g.dim(m.between(*it.start(), *it.end())));
        let left = m.source(dtype, &[rows, inner]);
        let left = if m.flag() { (left * m.weight(dtype, &[inner]) + m.weight(dtype, &[inner])).relu() } else { left };
        m.keep(layer(m, left, columns).slice(0, ..40));
    }
    x
}

pub const PRODUCTS: Family = &[
    large_product,
    times,
    times,
    times_from_the_left,
    |m, x| times(m, times(m, x)),
    |m, x| with(matrices(m, x), |x| x.matmul(m.tensor(x.dtype(), &[x.dim(-1)]))),
    |m, x| with(m.squarable(matrices(m, x)), |x| if m.flag() { x.t().matmul(x) } else { x.matmul(x.t()) }),
    |m, x| with(times(m, x), |y| m.pick([y.sum(m.axes(y)), y.diagonal(), y.trace(), y.slice(m.axis(y), ..2)])),
    |m, x| {
        let x = matrices(m, x);
        let columns = width(m, x);
        let [a, b] = [(); 2].map(|()| x.matmul(matrix(m, x, x.dim(-1), columns)));
        a * m.operand(a) - b
    },
    |m, x| {
        let x = matrices(m, x);
        let ([rows, columns], thin) = ([x.dim(-2), x.dim(-1)], m.extent(8));
        times(m, x + matrix(m, x, rows, thin).matmul(matrix(m, x, thin, columns)))
    },
    |m, x| with(m.squarable(matrices(m, x)), |x| x.matmul(m.tensor(x.dtype(), &[x.dim(-1)]).diag())),
    |m, x| {
        with(m.squarable(matrices(m, x)), |x| {
            m.g.eye_with(x.dtype(), x.dim(-2), x.dim(-2), m.pick([0, 0, 1])).matmul(x)
        })
    },
    |m, x| with(matrices(m, x), |x| m.indices(x.dim(-2), &[width(m, x.t())]).one_hot(x.dim(-2), x.dtype()).matmul(x)),
    |m, x| with(matrices(m, x), |x| (x.unsqueeze(-1) * m.tensor(x.dtype(), &[x.dim(-1), width(m, x).min(40)])).sum(-2)),
    |m, x| {
        let x = m.ranked(m.as_number(x), 3, 3);
        let ([_, j, k], l) = (x.dims(), width(m, x));
        let (equation, matrix, vector) = m.pick([
            ("ijk,kl,l->ji", [k, l], l),
            ("ijk,jk,k->i", [j, k], k),
            ("ijk,lk,j->lij", [l, k], j),
            ("ijk,jl,k->", [j, l], k),
        ]);
        m.g.einsum(equation, [x, m.tensor(x.dtype(), &matrix), m.tensor(x.dtype(), &[vector])])
    },
    // Weights: scaled, as siblings, and as the gates of a cell.
    |m, x| with(matrices(m, m.as_float(x)), |x| with(width(m, x), |n| layer(m, x, n) * m.weight(x.dtype(), &[n]))),
    |m, x| {
        let x = matrices(m, x);
        (0..m.between(1, 2)).for_each(|_| m.keep(layer(m, x, width(m, x))));
        layer(m, x, width(m, x))
    },
    |m, x| with(matrices(m, m.as_float(x)), |x| with(width(m, x), |n| layer(m, x, n).silu() * layer(m, x, n))),
    |m, x| {
        let x = matrices(m, m.as_float(x));
        let [a, b, c] = layer(m, x, width(m, x) * 3).chunk(-1);
        a.sigmoid() * b + c.tanh()
    },
];

/// Queries, keys and values. Their heads are often of a width that tensor cores take.
fn heads<'g>(m: &Maker<'g>, x: Tensor<'g>) -> [Tensor<'g>; 3] {
    let q = matrices(m, tame(m, x));
    let q = if m.flag() { q } else { q.slice(-1, ..8).pad(-1, 0, 8).narrow(-1, 0, 8).tile([m.pick([1, 2, 5])]) };
    let keys = width(m, q);
    let widths = [q.dim(-1), m.pick([q.dim(-1), width(m, q)])];
    let [k, v] = widths.map(|width| m.tensor(q.dtype(), &[batch(q), vec![keys, width]].concat()));
    [q, k, v]
}

fn mask<'g>(m: &Maker<'g>, q: Tensor<'g>, k: Tensor<'g>) -> Tensor<'g> {
    let behind = m.g.arange(q.dim(-2)).unsqueeze(1) - m.g.arange(k.dim(-2));
    match m.below(4) {
        0 => behind.ge(m.between(-3, 0)),
        1 => behind.abs().lt(m.pick([3, 20, 70])) | m.g.arange(k.dim(-2)).eq(0),
        2 => m.source(Bool, &[q.dim(-2), k.dim(-2)]) | behind.eq(0),
        _ => m.g.arange(k.dim(-2)).le(m.labels(k.dim(-2), &[])),
    }
}

fn scores<'g>(m: &Maker<'g>, q: Tensor<'g>, k: Tensor<'g>) -> Tensor<'g> {
    let scores = q.matmul(k.t()) * 0.125;
    match m.below(4) {
        0 => scores,
        1 => scores.tanh() * 2.0,
        2 => scores + m.beside(scores),
        _ => mask(m, q, k).select(scores, f64::NEG_INFINITY),
    }
}

/// Leaves `x` as it is, and now and then adds an attention of its own whose heads share a mask that hides whole tiles.
fn padded_attention<'g>(m: &Maker<'g>, x: Tensor<'g>) -> Tensor<'g> {
    if m.one_in(3) {
        let dtype = m.pick([F16, BF16, F32]);
        let [heads, queries, keys, width] = [8, m.between(20, 70), m.between(256, 330), 16].map(|size| m.g.dim(size));
        let [q, k, v] = [queries, keys, keys].map(|rows| tame(m, m.source(dtype, &[heads, rows, width])));
        let is_seen = m.g.arange(keys).le(m.labels(keys, &[])).select(m.source(Bool, &[queries, keys]), false);
        let hidden = m.pick([f64::NEG_INFINITY, -65000.0]);
        let bias = is_seen.select(m.source(dtype, &[keys]), hidden);
        m.keep((q.matmul(k.t()) * 0.125 + bias).softmax(-1).matmul(v));
    }
    x
}

pub const ATTENTION: Family = &[
    padded_attention,
    |m, x| {
        let [q, k, v] = heads(m, x);
        let options = match m.below(4) {
            0 => Attention::new().scale(0.25),
            1 => Attention::new().causal(),
            2 => Attention::new().mask(mask(m, q, k)),
            _ => Attention::new().mask(m.source(q.dtype(), &[k.dim(-2)])),
        };
        q.attention_with(k, v, options)
    },
    |m, x| {
        with(heads(m, m.ranked(x, 3, 3)), |[q, k, v]| {
            m.g.concat([q, -q], 0).attention_with(k, v, Attention::new().grouped())
        })
    },
    |m, x| with(heads(m, x), |[q, k, v]| scores(m, q, k).softmax(-1).matmul(v)),
    |m, x| {
        let [q, k, v] = heads(m, x);
        with(scores(m, q * 0.75, (k.t() * 0.75).t()).softmax(-1), |p| p.isnan().select(0, p).matmul(v))
    },
    |m, x| with(heads(m, x), |[q, k, v]| v.t().matmul(scores(m, q, k).t().softmax(-2))),
    |m, x| with(heads(m, x), |[q, k, v]| with(scores(m, q, k), |s| naive_softmax(s, m.axis(s)).matmul(v))),
    |m, x| with(heads(m, x), |[q, k, v]| with(scores(m, q, k).exp(), |e| e.matmul(v) / e.sum_keepdims(-1))),
];

/// Square matrices that are far from singular, and right-hand sides for them.
fn system<'g>(m: &Maker<'g>, x: Tensor<'g>) -> [Tensor<'g>; 2] {
    let x = m.squarable(m.ranked(m.as_float(x), 2, 3));
    let (b, n) = (x.cast(x.dtype().computed_as()), x.dim(-2).min(140));
    let b = b.narrow(-2, 0, n);
    let spread = matrix(m, b, n, n).sin() / (m.value(n).max(1) as f64).sqrt() * 0.5;
    [spread + m.g.eye(b.dtype(), n) * positive(m, b.sum_keepdims(-1).sin()) * 2.0, b]
}

/// The same matrices, which now need their rows exchanged.
fn pivoting<'g>(m: &Maker<'g>, x: Tensor<'g>) -> [Tensor<'g>; 2] {
    with(system(m, x), |[a, b]| [m.pick([a, a.flip(-2), a.roll(-2, 1)]), b])
}

pub const SYSTEMS: Family = &[
    |m, x| with(pivoting(m, x), |[a, b]| a.solve(b)),
    |m, x| with(pivoting(m, x), |[a, b]| m.pick([a.inverse().matmul(b), b.t().matmul(a.inverse()), a.inverse()])),
    |m, x| with(system(m, x), |[a, b]| a.solve_triangular(b, m.flag(), m.flag())),
    |m, x| with(system(m, x), |[a, b]| with(a.matmul(a.t()).cholesky(), |l| m.pick([l, l.cholesky_solve(b)]))),
    |m, x| with(pivoting(m, x), |[a, _]| m.pick(a.lu())),
    |m, x| with(pivoting(m, x), |[a, _]| m.pick([a.det(), a.det().abs().log(), m.pick(a.slogdet())])),
    |m, x| with(system(m, x), |[a, _]| a.logdet()),
];
