//! Steps that move elements.

use symfuse::prelude::*;

use super::{Family, along, with};
use crate::generator::maker::Maker;

/// A length from 0 to `size`, which may be symbolic.
pub fn part_of<'g>(m: &Maker<'g>, size: Dim<'g>) -> Dim<'g> {
    match m.below(5) {
        0 | 1 => m.g.dim(m.between(m.value(size).min(1), m.value(size))),
        2 => size / 2,
        3 => (size - 1).max(0),
        _ => size.min(m.pick([1, 4, 8])),
    }
}

/// A factor of `size`.
fn factor<'g>(m: &Maker<'g>, size: Dim<'g>) -> i64 {
    let factors: Vec<_> = (1..=16).rev().filter(|&factor| size % factor == 0).collect();
    m.pick(factors)
}

fn split_axis<'g>(m: &Maker<'g>, x: Tensor<'g>) -> Tensor<'g> {
    let (x, axis) = along(m, x);
    let (mut shape, factor) = (x.shape(), factor(m, x.dim(axis)));
    shape[axis] = x.dim(axis) / factor;
    shape.insert(axis + m.below(2), m.g.dim(factor));
    x.reshape(shape)
}

fn padded<'g>(m: &Maker<'g>, x: Tensor<'g>) -> Tensor<'g> {
    let ((x, axis), [before, after]) = (along(m, x), [(); 2].map(|()| m.pick([1, 0, 2, 4, 8])));
    match m.below(8) {
        3 => x.pad_with(axis, before, after, 1),
        4 => x.pad_edge(axis, before, after),
        5 => x.pad_reflect(axis, before, after),
        6 => x.pad_symmetric(axis, before, after),
        7 => x.pad_wrap(axis, before, after),
        _ => x.pad(axis, before, after),
    }
}

fn two_axes<'g>(m: &Maker<'g>, x: Tensor<'g>) -> (Tensor<'g>, usize, usize) {
    let x = m.ranked(x, 2, 5);
    let axes = m.shuffled(0..x.rank().max(2));
    (x, axes[0], axes[1])
}

pub const VIEWS: Family = &[
    |m, x| with(two_axes(m, x), |(x, first, second)| x.transpose(first, second)),
    |m, x| x.permute(m.shuffled(0..x.rank())),
    |m, x| x.reshape(m.shuffled(x.shape())),
    split_axis,
    |m, x| with(split_axis(m, x), |x| x.permute(m.shuffled(0..x.rank())).flatten_axes(-2, -1)),
    |m, x| with(two_axes(m, x), |(x, first, second)| x.flatten_axes(first.min(second), first.max(second))),
    |m, x| with(along(m, x).0, |x| x.flip(m.axes(x))),
    |m, x| {
        let (x, axis) = along(m, x);
        let length = part_of(m, x.dim(axis));
        x.narrow(axis, part_of(m, x.dim(axis) - length), length)
    },
    |m, x| with(along(m, x), |(x, axis)| x.slice_step(axis, .., m.pick([2, -1, 3, -2]))),
    |m, x| with(along(m, x), |(x, axis)| x.slice_step(axis, m.between(-3, 4)..m.pick([-1, 9, 100]), m.pick([1, 2]))),
    |m, x| with(along(m, x), |(x, axis)| x.at(axis, m.pick([0, -1, m.value(x.dim(axis)) / 2]))),
    padded,
    padded,
    |m, x| {
        let (axis, mut shape) = (m.below(x.rank() + 1), x.shape());
        shape.insert(axis, m.extent_beside(m.elements(x)));
        x.unsqueeze(axis).broadcast_to(shape)
    },
    |m, x| x.expect_shape(x.shape(), "it").unsqueeze(m.below(x.rank() + 1)).squeeze(..),
    |m, x| x.tile([m.pick([1, 2]), m.pick([2, 3, 1])]),
    |m, x| with(along(m, x), |(x, axis)| x.repeat(axis, m.pick([2, 3, 4]))),
    |m, x| with(two_axes(m, x), |(x, first, second)| x.diagonal_with(m.pick([0, 1, -2]), first, second)),
    |m, x| m.squarable(m.ranked(x, 1, 1)).diag_embed(m.pick([0, 1, -2])),
    |m, x| m.squarable(m.ranked(x, 1, 2)).diag(),
];

/// `x` moved along an axis, with zeros or its edge moving in.
fn shifted<'g>(m: &Maker<'g>, x: Tensor<'g>, axis: usize) -> Tensor<'g> {
    let reach = m.pick([1, 1, 2, 4]);
    let padded = if m.one_in(6) { x.pad_edge(axis, reach, reach) } else { x.pad(axis, reach, reach) };
    padded.narrow(axis, m.pick([0, 2 * reach]), x.dim(axis))
}

/// Some steps in which each element looks at its neighbours.
pub fn stencil<'g>(m: &Maker<'g>, x: Tensor<'g>) -> Tensor<'g> {
    let join = |a: Tensor<'g>, b| if x.dtype() == Bool { a ^ b } else { a - b };
    (0..m.between(1, 3)).fold(x, |x, _| {
        let near =
            || (x.rank().saturating_sub(2)..x.rank()).fold(x, |y, axis| if m.flag() { y } else { shifted(m, y, axis) });
        (0..m.between(1, 3)).fold(x, |sum, _| join(near(), sum))
    })
}

/// These keep the dtype and the shape, even of a scalar.
pub const SAME_SHAPE: Family = &[
    |m, x| x.flip(m.axes(x)),
    |m, x| if x.rank() == 0 { x } else { x.roll(m.axis(x), m.pick([1, -1, 4, 37])) },
    |m, x| x.permute(m.shuffled(0..x.rank())).reshape(x.shape()),
    |m, x| x.max_with(m.axes(x), true, 0).broadcast_to(x.shape()),
    |m, x| x.sum_keepdims(m.axes(x)).cast(x.dtype()).broadcast_to(x.shape()),
    |m, x| if x.rank() < 2 { x } else { m.pick([x.triu(m.between(-1, 2)), x.tril(m.between(-1, 2))]) },
    stencil,
    stencil,
];

fn concat<'g>(m: &Maker<'g>, x: Tensor<'g>) -> Tensor<'g> {
    let (x, axis) = along(m, x);
    let other = |_| {
        let mut shape = x.shape();
        shape[axis] = m.extent_for(x, axis);
        if m.flag() { m.beside(x).broadcast_to(x.shape()) } else { m.tensor(x.dtype(), &shape) }
    };
    m.g.concat(m.shuffled((0..m.pick([1, 1, 2, 3])).map(other).chain([x])), axis)
}

pub const JOINS: Family = &[
    concat,
    concat,
    |m, x| m.g.stack(m.shuffled([x, m.like(x)]), m.below(x.rank() + 1)),
    |m, x| {
        let (x, axis) = along(m, m.as_number(x));
        let first = part_of(m, x.dim(axis));
        let parts = x.split(axis, [first, x.dim(axis) - first]);
        m.g.concat(Vec::from_iter(parts.into_iter().rev().map(|part| part * m.operand(part))), axis)
    },
    |m, x| {
        let (x, axis) = along(m, m.as_number(x));
        let [a, b] = x.narrow(axis, 0, x.dim(axis) / 2 * 2).chunk(axis);
        m.pick([a * b, m.g.concat([a - b, a + b], axis), m.g.stack([-b, a], axis + 1).flatten_axes(axis, axis + 1)])
    },
    // Many small maps with the same arithmetic.
    |m, x| {
        let x = m.as_number(x);
        for _ in 0..m.between(4, 7) {
            let y = m.source(x.dtype(), &[m.g.dim(m.between(1, 300))]);
            m.keep(y * y + 1);
        }
        x
    },
];
