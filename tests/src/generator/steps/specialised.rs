//! Quantised weights, experts, paged caches, long rows and the gradients of particular layers.
//!
//! Their kernels need sizes that a graph's own extents seldom are. So each step adds a result of its own, and leaves `x` as it is.

use symfuse::prelude::*;

use super::Family;
use crate::generator::maker::Maker;

fn dims<'g>(m: &Maker<'g>, shape: impl AsRef<[usize]>) -> Vec<Dim<'g>> {
    shape.as_ref().iter().map(|&size| m.g.dim(size)).collect()
}

/// Positive numbers of about `size`.
fn scales<'g>(m: &Maker<'g>, dtype: DType, shape: impl AsRef<[usize]>, size: f64) -> Tensor<'g> {
    m.uniform(dtype, &dims(m, shape), size / 2.0, 2.0 * size)
}

/// `[n, k]` unsigned codes of so many `bits`, which are packed along either axis, in turn or in runs.
fn codes<'g>(m: &Maker<'g>, bits: usize, [n, k]: [usize; 2]) -> Tensor<'g> {
    let word = m.pick([U8, U8, U16, U32]);
    let count = word.bits() as usize / bits;
    let shape = [n, k / count];
    let stored = |shape: [usize; 2]| m.uniform(word, &dims(m, shape), 0.0, 2f64.powi(word.bits() as i32));
    let words = if m.one_in(3) { stored([shape[1], n]).t() } else { stored(shape) };
    let mask = (1i64 << bits) - 1;
    let field = |at: usize| (words >> (at * bits) as i64) & mask;
    match m.below(3) {
        0 => (words.unsqueeze(-1) >> (m.g.arange(count) * bits as i64).cast(word)) & mask,
        1 => m.g.stack(m.shuffled((0..count).map(field)), -1),
        _ => m.g.stack(Vec::from_iter((0..count).map(|at| field(at).reshape([n, k / 32, 32 / count]))), -2),
    }
    .reshape([n, k])
}

/// `[n, k]` weights of `dtype` in some format. `k` is a multiple of 32.
fn quantised<'g>(m: &Maker<'g>, dtype: DType, [n, k]: [usize; 2]) -> Tensor<'g> {
    let (bits, wide, group) = (m.pick([4, 4, 8, 2]), m.pick([dtype, dtype, F32]), m.pick([32, 16, k]));
    let levels = 1i64 << bits;
    let grouped = |x: Tensor<'g>| x.reshape([n, k / group, group]);
    let each_group = [n, k / group, 1];
    let values = match m.below(6) {
        0 => grouped(codes(m, bits, [n, k])).cast(wide) - levels / 2,
        1 => (grouped(codes(m, bits, [n, k])).cast(I32) - m.uniform(I32, &dims(m, each_group), 0.0, levels as f64))
            .cast(wide),
        2 => grouped(codes(m, bits, [n, k])).cast(wide) - scales(m, wide, each_group, levels as f64 / 2.0),
        3 => m.uniform(wide, &[m.g.dim(levels)], -8.0, 8.0).take(grouped(codes(m, bits, [n, k])), 0),
        4 => grouped(m.uniform(I8, &dims(m, [n, k]), -128.0, 128.0)).cast(wide),
        _ => grouped(m.uniform(m.pick([F8E4M3, F8E5M2]), &dims(m, [n, k]), -8.0, 8.0)).cast(wide),
    };
    (values * scales(m, wide, each_group, 0.02)).cast(dtype).reshape([n, k])
}

fn half(m: &Maker<'_>) -> DType {
    m.pick([BF16, BF16, F16, F32])
}

fn rows<'g>(m: &Maker<'g>) -> Dim<'g> {
    if m.one_in(3) { m.extent(140) } else { m.g.dim(m.pick([1, 2, 8, 9, 16, 17, 33, 70, 130])) }
}

fn linear<'g>(m: &Maker<'g>) -> Tensor<'g> {
    let (dtype, n, k) = (half(m), m.pick([16, 8, 43, 64, 136]), 32 * m.pick([4, 1, 3, 8, 21]));
    let x = m.source(dtype, &[rows(m), m.g.dim(k)]);
    let x = if m.one_in(4) { x.rms_norm(None, 1e-3) } else { x };
    let project = || x.linear(quantised(m, dtype, [n, k]), m.flag().then(|| m.weight(dtype, &dims(m, [n]))));
    if m.one_in(3) { project().tanh() * project() } else { project() }
}

/// Both operands have codes of one byte, with scales by tensor, row or block.
fn scaled<'g>(m: &Maker<'g>) -> Tensor<'g> {
    let (k, is_fp8) = (128 * m.pick([1, 2, 3]), m.flag());
    let operand = |rows: usize| {
        let codes = if is_fp8 { m.pick([F8E4M3, F8E5M2]) } else { m.pick([I8, U8]) };
        let values = m.uniform(codes, &dims(m, [rows, k / 128, 128]), if codes == U8 { 0.0 } else { -9.0 }, 9.0);
        let factors = scales(m, F32, [m.pick([1, rows]), m.pick([1, k / 128]), 1], 0.1);
        (values.cast(F32) * factors).cast(BF16).reshape([rows, k])
    };
    operand(m.pick([70, 33, 128])).linear(operand(m.pick([64, 40, 150])), None)
}

fn experts<'g>(m: &Maker<'g>) -> Tensor<'g> {
    let (dtype, count, tokens) = (half(m), m.pick([4, 1, 3, 9]), rows(m));
    let choices = m.indices(m.g.dim(count), &[tokens, m.g.dim(m.pick([2, 1, 3]))]);
    let chosen = |[n, k]: [usize; 2]| {
        let table = match m.below(3) {
            0 => m.weight(dtype, &dims(m, [count, n, k])),
            1 => m.weight(dtype, &dims(m, [count, k, n])).t(),
            _ => quantised(m, dtype, [count * n, k]).reshape([count, n, k]),
        };
        table.take(choices, 0)
    };
    let [width, hidden] = [(); 2].map(|()| m.pick([64, 32, 96]));
    let up = m.g.einsum("td,tkfd->tkf", [m.source(dtype, &[tokens, m.g.dim(width)]), chosen([hidden, width])]);
    if m.flag() { m.g.einsum("tkf,tkdf->tkd", [up.tanh(), chosen([width, hidden])]).sum(1) } else { up }
}

fn paged<'g>(m: &Maker<'g>) -> Tensor<'g> {
    let (dtype, page, width) = (half(m), m.pick([16, 1, 8, 24, 64]), m.pick([64, 32, 128]));
    let (sequences, heads, count, used) =
        (m.pick([2, 1, 3]), m.pick([2, 1]), 11, m.pick([70usize, 20, 200]).div_ceil(page));
    let (stored, pages) = (m.pick([dtype, dtype, F8E4M3]), m.indices(m.g.dim(count), &dims(m, [sequences, used])));
    let has_heads_first = m.flag();
    let [k, v] = [(); 2].map(|()| {
        let cache = |shape| m.uniform(stored, &dims(m, shape), -1.0, 1.0).cast(dtype).take(pages, 0);
        match has_heads_first {
            true => cache([count, heads, page, width]).transpose(1, 2).flatten_axes(2, 3),
            false => cache([count, page, heads, width]).flatten_axes(1, 2).transpose(1, 2),
        }
    });
    let q = m.uniform(dtype, &dims(m, [sequences, heads * m.pick([1, 4]), m.pick([1, 1, 3, 20]), width]), -1.0, 1.0);
    let seen = m.g.arange(used * page).le(m.labels(k.dim(2), &dims(m, [sequences, 1, 1, 1])));
    q.attention_with(k, v, Attention::new().mask(seen).grouped())
}

/// The gradients of a convolution that is depthwise or has narrow groups, with its channels last.
fn filter_gradient<'g>(m: &Maker<'g>) -> Tensor<'g> {
    let (dtype, taps) = (half(m), m.pick([3, 5, 2, 7]));
    let (groups, inputs, outputs) = m.pick([(16, 1, 1), (8, 4, 4), (24, 1, 1), (8, 1, 2), (4, 8, 8)]);
    let image = m.uniform(
        dtype,
        &dims(m, [m.pick([2, 1, 5]), m.pick([9, 14, 8]), m.pick([12, 7, 17]), groups * inputs]),
        -1.0,
        1.0,
    );
    let filter = m.uniform(dtype, &dims(m, [groups * outputs, inputs, taps, taps]), -1.0, 1.0);
    let options = Conv::new().groups(groups).stride(m.pick([1, 1, 2, 3])).padding(m.pick([taps / 2, 0]) as i64);
    let y = image.permute([0, 3, 1, 2]).conv(filter, None, options).permute([0, 2, 3, 1]);
    let loss = (y * m.uniform(dtype, &y.shape(), -1.0, 1.0)).cast(F32).sum(..);
    loss.grad(m.pick([filter, filter, image]))
}

/// So few queries that blocks share their keys.
fn long_attention<'g>(m: &Maker<'g>) -> Tensor<'g> {
    let (dtype, keys, width) = (half(m), m.pick([1100, 2048, 700]), m.pick([64, 32, 40]));
    let [q, k, v] = [m.pick([1, 3, 40]), keys, keys].map(|rows| m.uniform(dtype, &dims(m, [rows, width]), -1.0, 1.0));
    q.attention(k, v)
}

/// Columns that are too long to sort in shared memory.
fn long_sort<'g>(m: &Maker<'g>) -> Tensor<'g> {
    m.source(m.pick([F32, I32, F16]), &dims(m, [m.pick([20_000, 33_001]), m.pick([2, 3])])).sort(0)
}

/// Neighbours at random places in a table that is about as large as the cache of `emulated`.
fn random_neighbours<'g>(m: &Maker<'g>) -> Tensor<'g> {
    let length = m.pick([15_000, 20_001]);
    let table = m.uniform(F32, &dims(m, [length + 3]), -1.0, 1.0);
    let places = m.labels(m.g.dim(length), &dims(m, [m.pick([30_000, 25_001])]));
    (0..4).map(|step| table.take(places + step, 0)).sum()
}

/// The gradients of a norm, which sum along its rows and down its columns.
fn norm_gradients<'g>(m: &Maker<'g>) -> Tensor<'g> {
    let (dtype, shape) = (half(m), dims(m, [m.pick([300, 1030]), m.pick([256, 136])]));
    let [x, dy] = [(); 2].map(|()| m.uniform(dtype, &shape, -1.0, 1.0));
    let weight = m.uniform(dtype, &shape[1..], -1.0, 1.0);
    let gradients = x.layer_norm(weight, None, 1e-3).vjp([x, weight], dy);
    m.keep(gradients[1]);
    gradients[0]
}

fn resize_gradient<'g>(m: &Maker<'g>) -> Tensor<'g> {
    let side = || 1 + m.below(24);
    let x = m.uniform(half(m), &[m.extent(6), m.g.dim(side()), m.g.dim(side())], -1.0, 1.0);
    let filter = m.pick([Resampling::Linear, Resampling::Nearest, Resampling::Cubic(-0.75)]);
    let y = x.resize_with([side(), side()], filter, m.flag(), false);
    y.vjp([x], m.uniform(x.dtype(), &y.shape(), -1.0, 1.0))[0]
}

/// The gradient of one projection to queries, keys and values.
fn joined_gradients<'g>(m: &Maker<'g>) -> Tensor<'g> {
    let (dtype, length, heads, width) = (half(m), m.pick([70, 33, 128]), m.pick([2, 1, 3]), m.pick([32, 16]));
    let joined = m.uniform(dtype, &dims(m, [m.pick([1, 2]), length, 3 * heads * width]), -1.0, 1.0);
    let [q, k, v] = joined.chunk(-1).map(|part| part.reshape((joined.dim(0), length, heads, width)).transpose(1, 2));
    let y = q.attention_with(k, v, if m.flag() { Attention::new().causal() } else { Attention::new() });
    y.vjp([joined], m.uniform(dtype, &y.shape(), -1.0, 1.0))[0]
}

/// A layer whose result is so large that `emulated` takes it in pieces, and what some step makes of its rows.
fn wide_layer<'g>(m: &Maker<'g>) -> Tensor<'g> {
    let (rows, classes) = (m.pick([&[520usize][..], &[3, 171], &[1, 600]]), m.pick([520, 601]));
    let x = m.uniform(F32, &dims(m, [rows, &[8]].concat()), -1.0, 1.0);
    let weight = m.uniform(F32, &dims(m, [classes, 8]), -1.0, 1.0);
    let scores = x.linear(weight, None);
    let loss = match m.below(4) {
        0 => scores.cross_entropy(m.labels(m.g.dim(classes), &dims(m, rows))),
        1 => scores.softmax(m.axis(scores)).square().sum(..),
        2 => (scores * m.beside(scores).sin()).tanh().mean(m.axis(scores)).square().sum(..),
        _ => scores.transpose(0, -1).logsumexp(0).mean(..),
    };
    m.keep(loss);
    loss.grad(m.pick([weight, x]))
}

fn beside<'g>(m: &Maker<'g>, x: Tensor<'g>, own: Tensor<'g>) -> Tensor<'g> {
    m.keep(own);
    x
}

pub const SPECIALISED: Family = &[
    |m, x| beside(m, x, linear(m)),
    |m, x| beside(m, x, linear(m)),
    |m, x| beside(m, x, scaled(m)),
    |m, x| beside(m, x, experts(m)),
    |m, x| beside(m, x, paged(m)),
    |m, x| beside(m, x, filter_gradient(m)),
    |m, x| beside(m, x, long_attention(m)),
    |m, x| beside(m, x, long_sort(m)),
    |m, x| beside(m, x, random_neighbours(m)),
    |m, x| beside(m, x, norm_gradients(m)),
    |m, x| beside(m, x, resize_gradient(m)),
    |m, x| beside(m, x, joined_gradients(m)),
    |m, x| beside(m, x, wide_layer(m)),
];
