//! Norms, losses, convolutions and pools.

use symfuse::prelude::*;

use super::{Family, positive, with};
use crate::generator::maker::Maker;

fn optional<'g>(m: &Maker<'g>, x: Tensor<'g>, size: Dim<'g>) -> Option<Tensor<'g>> {
    m.flag().then(|| m.source(x.dtype(), &[size]))
}

fn rows<'g>(m: &Maker<'g>, x: Tensor<'g>) -> Tensor<'g> {
    m.ranked(m.as_float(x), 2, 4)
}

/// `x` as `[batch, channels, spatial..]`.
fn images<'g>(m: &Maker<'g>, x: Tensor<'g>) -> Tensor<'g> {
    let (x, rank) = (m.as_float(x), m.pick([4, 3, 4, 5]));
    (x.rank()..rank)
        .fold(m.ranked(x, 2, rank), |x, _| if x.rank() < rank { m.ranked(x.unsqueeze(0), 0, rank) } else { x })
}

fn batch_norm<'g>(m: &Maker<'g>, x: Tensor<'g>) -> Tensor<'g> {
    let [mean, var, weight, bias] = [(); 4].map(|()| m.weight(x.dtype(), &[x.dim(1)]));
    x.batch_norm(mean, positive(m, var), weight, bias, 1e-5)
}

fn reduction(m: &Maker<'_>) -> Reduction {
    m.pick([Reduction::None, Reduction::Mean, Reduction::Sum, Reduction::BatchMean])
}

pub const NORMS_AND_LOSSES: Family = &[
    |m, x| with(rows(m, x), |x| x.layer_norm(optional(m, x, x.dim(-1)), optional(m, x, x.dim(-1)), 1e-3)),
    |m, x| with(rows(m, x), |x| x.rms_norm(optional(m, x, x.dim(-1)), 1e-3)),
    |m, x| batch_norm(m, rows(m, x)),
    |m, x| {
        let x = rows(m, x);
        let [mean, var] = [(); 2].map(|()| m.source(x.dtype(), &[x.dim(1)]));
        let [y, mean, var] = x.batch_norm_training(mean, var, optional(m, x, x.dim(1)), None, 0.1, 1e-3);
        m.keep(mean + var);
        y
    },
    |m, x| {
        with(images(m, x), |x| {
            x.group_norm(if x.dim(1) % 2 == 0 { 2 } else { 1 }, None, optional(m, x, x.dim(1)), 1e-3)
        })
    },
    |m, x| with(images(m, x), |x| x.instance_norm(optional(m, x, x.dim(1)), None, 1e-3)),
    |m, x| {
        let x = rows(m, x);
        let (target, reduction) = (m.like(x), reduction(m));
        match m.below(5) {
            0 => x.mse_loss_with(target, reduction),
            1 => x.l1_loss_with(target, reduction),
            2 => x.huber_loss_with(target, reduction, 0.5),
            3 => x.binary_cross_entropy_with_logits(target.sigmoid()),
            _ => x.kl_div_with(target.relu(), reduction),
        }
    },
    |m, x| {
        let x = rows(m, x);
        let labels = m.labels(x.dim(-1), &x.shape()[..x.rank().saturating_sub(1)]);
        let options = ClassLoss::new().reduction(reduction(m)).label_smoothing(m.pick([0.0, 0.125]));
        let options = if m.one_in(3) { options.ignore_index(1) } else { options };
        let options = optional(m, x, x.dim(-1)).map_or(options, |weight| options.weight(positive(m, weight)));
        if m.one_in(3) { x.nll_loss_with(labels, options) } else { x.cross_entropy_with(labels, options) }
    },
];

/// For each spatial axis of `x`, one of `choices`.
fn each(m: &Maker<'_>, x: Tensor<'_>, choices: &[i64]) -> Vec<i64> {
    (2..x.rank()).map(|_| m.pick(choices)).collect()
}

/// A window that fits in `x` when it is dilated by 2 and padded by 1.
fn window(m: &Maker<'_>, x: Tensor<'_>) -> Vec<i64> {
    let fitting = |size: Dim<'_>| m.pick([3, 1, 2, 3]).min(size.as_constant().map_or(3, |size| (size + 3) / 2));
    x.shape().into_iter().skip(2).map(fitting).collect()
}

fn convolution<'g>(m: &Maker<'g>, x: Tensor<'g>) -> Tensor<'g> {
    let x = images(m, x);
    let x = if m.value(x.dim(1)) > 40 { x.narrow(1, 0, 16) } else { x };
    let groups = if x.dim(1) % 2 == 0 && m.one_in(3) { m.pick([m.g.dim(2), x.dim(1).max(1)]) } else { m.g.dim(1) };
    let outputs = m.extent_for(x, 1).min(40).div_ceil(groups);
    let options = Conv::new().stride(each(m, x, &[1, 1, 2, 3])).dilation(each(m, x, &[1, 1, 2])).groups(groups);
    let weight = |channels: [Dim<'g>; 2]| {
        m.weight(x.dtype(), &Vec::from_iter(channels.into_iter().chain(window(m, x).into_iter().map(|it| m.g.dim(it)))))
    };
    let bias = optional(m, x, outputs * groups);
    match m.one_in(4) {
        false => {
            x.conv(weight([outputs * groups, x.dim(1) / groups]), bias, options.padding(each(m, x, &[1, 1, 2, 0])))
        }
        true => x.conv_transpose(weight([x.dim(1), outputs]), bias, options.padding(each(m, x, &[0, 0, 1]))),
    }
}

/// A convolution to `channels`, after which those are last in memory.
fn stem<'g>(m: &Maker<'g>, x: Tensor<'g>, channels: usize) -> Tensor<'g> {
    let x = images(m, x).slice(1, ..8);
    let shape = [m.g.dim(channels), x.dim(1)].into_iter().chain((2..x.rank()).map(|_| m.g.dim(1)));
    x.conv(m.weight(x.dtype(), &Vec::from_iter(shape)), optional(m, x, m.g.dim(channels)), Conv::new())
}

/// A depthwise convolution, or one with narrow groups.
fn separable<'g>(m: &Maker<'g>, x: Tensor<'g>) -> Tensor<'g> {
    let (groups, inputs, outputs) = m.pick([(8, 1, 1), (4, 4, 4), (9, 1, 1), (12, 1, 2), (5, 2, 8), (72, 1, 1)]);
    let x = stem(m, x, groups * inputs);
    let taps = each(m, x, &[3, 1, 2, 5]);
    let shape = [groups * outputs, inputs].into_iter().chain(taps.iter().map(|&taps| taps as usize));
    let weight = m.source(x.dtype(), &Vec::from_iter(shape.map(|size| m.g.dim(size))));
    let options = Conv::new().groups(groups).padding(Vec::from_iter(taps.iter().map(|taps| taps - 1)));
    let options = if m.flag() { options.stride(each(m, x, &[1, 2])) } else { options.dilation(each(m, x, &[1, 2])) };
    x.conv(weight, optional(m, x, m.g.dim(groups * outputs)), options)
}

/// A convolution from many channels to very few.
fn head<'g>(m: &Maker<'g>, x: Tensor<'g>) -> Tensor<'g> {
    let x = stem(m, x, 64);
    let shape = [m.g.dim(m.between(1, 4)), x.dim(1)].into_iter().chain((2..x.rank()).map(|_| m.g.dim(3)));
    x.conv(m.weight(x.dtype(), &Vec::from_iter(shape)), None, Conv::new().padding(each(m, x, &[1, 2])))
}

/// Layers that each read the concat of all those before.
fn dense_block<'g>(m: &Maker<'g>, x: Tensor<'g>) -> Tensor<'g> {
    let mut layers = vec![images(m, x)];
    for _ in 0..m.between(2, 6) {
        let all = m.g.concat(layers.clone(), 1);
        let layer = stem(m, if m.flag() { all.tanh() } else { all.flip(1) }, m.pick([8, 3, 16]));
        layers.push(if m.one_in(4) { layers[m.below(layers.len())] } else { layer });
    }
    m.g.concat(layers, 1)
}

fn pool<'g>(m: &Maker<'g>, x: Tensor<'g>) -> Pool {
    let window = window(m, x);
    let padding: Vec<_> = window.iter().map(|size| size / 2).collect();
    Pool::new(window).padding(padding).stride(each(m, x, &[2, 1, 3])).ceil_mode(m.flag())
}

pub const WINDOWS: Family = &[
    convolution,
    convolution,
    |m, x| convolution(m, convolution(m, x).relu()),
    |m, x| batch_norm(m, convolution(m, x)),
    separable,
    head,
    dense_block,
    |m, x| stem(m, x, 8).group_norm(m.pick([2, 4, 8]), None, None, 1e-3).tanh(),
    |m, x| with(images(m, x), |x| x.max_pool(pool(m, x))),
    |m, x| with(images(m, x), |x| x.avg_pool(pool(m, x).count_include_pad(m.flag()))),
    |m, x| with(images(m, x), |x| x.adaptive_avg_pool(each(m, x, &[1, 2, 3, 7]))),
    |m, x| with(images(m, x), |x| x.adaptive_max_pool(each(m, x, &[1, 2, 3, 7]))),
];
