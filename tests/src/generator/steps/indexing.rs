//! Reading and writing at positions that are data, and index formulas.

use symfuse::prelude::*;

use super::views::part_of;
use super::{Family, along, with};
use crate::generator::maker::Maker;

/// `x` with an axis that is not empty, and that axis.
fn table<'g>(m: &Maker<'g>, x: Tensor<'g>) -> (Tensor<'g>, usize) {
    let (x, axis) = along(m, if m.one_in(5) { x.flatten() } else { x });
    (if m.value(x.dim(axis)) == 0 { x.pad(axis, 1, 0) } else { x }, axis)
}

/// Indices for `axis` of `x`, as `take` wants them.
fn list<'g>(m: &Maker<'g>, x: Tensor<'g>, axis: usize) -> Tensor<'g> {
    let count = m.pick([m.extent_for(x, axis), m.extent_for(x, axis), x.dim(axis), x.dim(axis) * 3]);
    match m.below(6) {
        3 => m.indices(x.dim(axis), &[m.g.dim(2), count]),
        4 => m.indices(x.dim(axis), &[]),
        5 => m.g.arange(count) * 7 % m.g.size_value(I64, x.dim(axis)),
        _ => m.indices(x.dim(axis), &[count]),
    }
}

/// Indices for `axis` of `x`, as `take_along_axis` wants them.
fn places<'g>(m: &Maker<'g>, x: Tensor<'g>, axis: usize) -> Tensor<'g> {
    let mut shape = x.shape();
    shape[axis] = m.pick([m.g.dim(1), m.extent_for(x, axis), x.dim(axis)]);
    if m.one_in(5) { x.argmax_keepdims(axis) } else { m.indices(x.dim(axis), &shape) }
}

/// The start and the length of a slice along `axis` of `x`.
fn run<'g>(m: &Maker<'g>, x: Tensor<'g>, axis: usize) -> (Tensor<'g>, Dim<'g>) {
    let length = part_of(m, x.dim(axis));
    (m.labels(x.dim(axis) - length + 1, &x.shape()[..m.below(axis + 1)]), length)
}

/// Indices for the first two axes of `x`.
fn pairs<'g>(m: &Maker<'g>, x: Tensor<'g>) -> (Tensor<'g>, [Tensor<'g>; 2]) {
    let x = m.ranked(x, 2, 4);
    let count = m.extent_for(x, 0);
    (x, [0, 1].map(|axis| m.indices(x.dim(axis), &[count]).cast(I64)))
}

pub const GATHERS: Family = &[
    |m, x| with(table(m, x), |(x, axis)| x.take(list(m, x, axis), axis)),
    |m, x| with(table(m, x), |(x, axis)| x.take_along_axis(places(m, x, axis), axis)),
    |m, x| with(pairs(m, x), |(x, indices)| x.gather(indices, 0)),
    |m, x| with(m.ranked(x, 2, 2), |x| x.embedding(list(m, x, 0))),
    |m, x| with(table(m, x), |(x, axis)| with(run(m, x, axis), |(start, length)| x.read_slice(axis, start, length))),
    |m, x| m.as_integer(x).one_hot(m.extent_beside(m.elements(x)), m.float),
    // The tensor is the index, of a table that may be larger than the cache.
    |m, x| {
        let length = if m.elements(x) > 5000 { 50_000 } else { m.pick([7, 300]) };
        let (table, at) = (m.source(m.integer, &[m.g.dim(length + 8)]), m.as_integer(x).cast(I64) * 7919 % length);
        (1..m.pick([1, 2, 8])).fold(table.take(at, 0), |sum, step| sum + table.take(at + step, 0))
    },
    |m, x| {
        let at = m.as_float(x);
        let table = m.source(at.dtype(), &[m.extent(40).max(2), m.extent(8).max(2)]);
        let (between, outside) = (m.pick([Between::Linear, Between::Left]), m.pick([Outside::Edge, Outside::Zero]));
        // A texture's coarse weights can be judged only over many elements.
        if at.dtype() == F32 && m.elements(at) > 200 && m.is_outermost() && m.flag() {
            let points = [(); 2].map(|()| m.source(F32, &at.shape()).sin() * 2.0);
            m.output(table.interpolate_by_texture(points, [(-1.0, 1.5), (-2.0, 2.0)], outside));
        }
        table.interpolate_with([at, m.beside(at)], [(-1.0, 1.5), (-2.0, 2.0)], between, outside)
    },
];

/// How to combine, and values to put where `read` is read from. Products of them stay finite.
fn values<'g>(m: &Maker<'g>, read: Tensor<'g>) -> (Combine, Tensor<'g>) {
    let all = [Combine::Add, Combine::Assign, Combine::Add, Combine::Max, Combine::Min, Combine::Mul];
    match (if read.dtype() == Bool { Combine::Assign } else { m.pick(all) }, m.beside(read)) {
        (Combine::Mul, values) if read.dtype().is_float() => (Combine::Mul, values.sin()),
        other => other,
    }
}

pub const SCATTERS: Family = &[
    |m, x| {
        let (x, axis) = table(m, x);
        let indices = list(m, x, axis);
        with(values(m, x.take(indices, axis)), |(combine, values)| x.scatter([indices], values, axis, combine))
    },
    |m, x| {
        let (x, axis) = table(m, x);
        let at = places(m, x, axis);
        with(values(m, x.take_along_axis(at, axis)), |(combine, values)| {
            x.scatter_along_axis(at, values, axis, combine)
        })
    },
    |m, x| with(pairs(m, x), |(x, at)| with(values(m, x.gather(at, 0)), |(how, values)| x.scatter(at, values, 0, how))),
    // The tensor is the values, which go to a few bins or to many.
    |m, x| {
        let (x, bins) = (m.ranked(m.as_number(x), 1, m.pick([2, 1])), m.pick([m.extent(128), m.extent(600)]).max(1));
        let base = m.g.zeros(x.dtype(), [&[bins], &x.shape()[1..]].concat());
        base.scatter([m.indices(bins, &[x.dim(0)])], x, 0, m.pick([Combine::Add, Combine::Max, Combine::Assign]))
    },
    |m, x| {
        let (x, axis) = table(m, x);
        let (start, length) = run(m, x, axis);
        x.write_slice(axis, start, m.like(x.read_slice(axis, start, length)))
    },
];

pub const FORMULAS: Family = &[|m, x| {
    let x = m.squarable(m.ranked(m.as_float(x), 2, 2));
    let text = m.pick([
        "r[i, j] = x[i, j] * y[i, j] + i - 2 * j",
        "r[i, j] = exp(-sum(d, (x[i, d] - y[j, d])^2) / 16)",
        "r[i, j] = if(i > 0 and j + 1 < size(x, 1), x[i - 1, j + 1], y[i, j])",
        "r[i, j < size(x, 1)] = sum(k <= j, x[i, k] * y[i, j - k])",
        "r[i < size(x, 0), j] = max(k < 3, x[(i + k) % size(x, 0), j]) - y[i // 2, j]",
        "r[i, j] = x[i, j] / (1 + sum(k, abs(y[k, j]))) + delta(i, j)",
        "r[j] = sum(i, if(x[i, j] > 0, sqrt(x[i, j]), 0) * min(k, y[i, k]))",
    ]);
    m.g.formula(text, [("x", x), ("y", m.like(x))])
}];
