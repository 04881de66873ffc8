//! Gradients at awkward points, and backward passes on the devices.

use symfuse::prelude::*;

use super::{INF, NAN};
use crate::suite::Suite;

/// The gradient of the sum of `f(x)`.
fn slope<'g>(x: Tensor<'g>, f: impl FnOnce(Tensor<'g>) -> Tensor<'g>) -> Tensor<'g> {
    f(x).sum(..).grad(x)
}

/// Smooth functions whose stable forms take a maximum, an absolute value or a branch.
const SMOOTH: &[for<'g> fn(Tensor<'g>) -> Tensor<'g>] = &[
    |x| (x.exp() + 1.0).log(),
    |x| x.softplus() + x.log_sigmoid() * 2.0 + x.mish(),
    |x| x.silu() + x.gelu() + x.gelu_tanh(),
    |x| x.logaddexp(x.flip(0) * 2.0),
    |x| x.hypot(1.0) + (x + 1.0).hypot(1.0),
    |x| x.logsumexp(0),
    |x| x.exp().sum(0).log(),
    |x| x.log_softmax(0).square(),
    |x| (x.exp() / x.exp().sum(0)).log().square(),
    |x| x.softmax(0).square(),
    |x| x.binary_cross_entropy_with_logits(x.sigmoid()),
    |x| x.huber_loss(x * -0.5),
    |x| x.pow(2.0) + x.pow(3.0) + (x + 1.0).pow(x),
    |x| (x * x.graph().constant(vec![1f64, 0.0, 1.0]) + 1.0).prod(0).log(),
    |x| (x + x.graph().constant(vec![0f64, 2.0, 0.0])).prod(0),
    |x| (x + x.graph().constant(vec![0f64, 2.0, 0.0])).cumprod(0),
    |x| (x + 1.0).norm(0) + x.var(0),
];

pub fn cases(s: &mut Suite) {
    s.case("second_derivatives_hold_at_zeros_and_ties", |t| {
        let (x, along) = (t.list(F64, [0; 3]), t.list(F64, [1.0, -0.5, 2.0]));
        for function in SMOOTH {
            let slope = |x| slope(x, function);
            let measured = (slope(x + along * 1e-5) - slope(x - along * 1e-5)) / 2e-5;
            let curvature = slope(x).vjp([x], along)[0];
            t.equals(((curvature - measured) * 1e4).round().abs(), [0; 3]);
        }
    });
    s.trap("ties_and_kinks", |t| {
        t.equals(slope(t.list(F32, [3, 1, 3]), |x| x.max(..)), [0.5, 0.0, 0.5]);
        let (a, b) = (t.list(F32, [2, 1]), t.list(F32, [2, 5]));
        let both = a.maximum(b).sum(..).grads([a, b]);
        t.equals(t.concat(both, 0), [0.5, 0.0, 0.5, 1.0]);
        let x = t.list(F32, [0, 0]);
        let kinks = x.relu() + x.abs() + x.abs().sqrt() + x.norm(..) + x.std(..) + x.pow(2.0) + x.pow(0.0);
        t.equals(kinks.sum(..).grad(x).abs(), [0, 0]);
        t.equals(slope(t.list(F32, [0, 2, 3]), |x| x.prod(..)), [6, 0, 0]);
    });
    s.trap("untaken_branches", |t| {
        let x = t.list(F32, [-1, 4]);
        t.equals(slope(x, |x| x.gt(0).select(x.sqrt(), 0)), [0.0, 0.25]);
        t.near(slope(x, |x| x.gt(0).select(x.log().sigmoid() * x.sqrt(), 0)), [0.0, 0.28]);
        t.equals(slope(x, |x| (x.sqrt() * x).slice(0, 1..)), [0, 3]);
        t.equals(slope(t.list(F32, [0.0, NAN]), |x| x.sqrt() * t.list(F32, [0, 1])), [0.0, NAN]);
        let rows = t.data(F32, &[2, 2], [-INF, -INF, 0.0, 0.0]);
        let picked = t.data(Bool, &[2, 2], [false, false, true, false]);
        t.equals(slope(rows, |x| picked.select(x.softmax(1), 0)), [0.0, 0.0, 0.25, -0.25]);
    });
    s.trap("saturation", |t| {
        let x = t.list(F32, [-200, 200]);
        t.equals(slope(x, |x| x.sigmoid()), [0, 0]);
        t.equals(slope(x, |x| 1.0 / ((-x).exp() + 1.0)).abs(), [0, 0]);
        t.equals(slope(x, |x| x.softplus() + x.silu() + (x * 1e20).gelu_tanh() * 0.0).abs(), [0, 2]);
        t.equals(slope(x, |x| slope(x, |x| x.sigmoid())).abs(), [0, 0]);
    });
    s.trap("by_any_tensor", |t| {
        let x = t.list(F32, [1, 2]);
        let (a, twin) = (x * 3.0, x * 3.0);
        t.equals((a * twin).sum(..).grad(a), [3, 6]);
        let (zero, other) = (t.zeros(F32, [2]), t.zeros(F32, [2]));
        t.equals((zero.flip(0) * x + other).sum(..).grad(zero), [2, 1]);
        let (column, alias) = (x.reshape([2, 1]), x.cast(F32));
        t.equals((column.t() * x * alias).sum(..).grad(column), [1, 4]);
        t.equals((x * x * alias).sum(..).grad(alias), [1, 4]);
        t.equals(x.sum(..).grad(a), [0, 0]);
        t.equals(slope(x, |x| x * x.stop_gradient()), [1, 2]);
        t.equals(slope(x, |x| x.with_gradient([x], |dy| [dy.clip(0.0, 3.0)]).square()), [2, 3]);
        t.equals(x.with_gradient([x], |dy| [dy.clip(0.0, 0.5)]).tile([2]).jacobian(x), [0.5, 0.0, 0.0, 0.5].repeat(2));
        t.equals((x * x.flip(0).square()).jacobian(x), [4, 4, 4, 1]);
    });
    s.case("one_draw", |t| {
        let x = t.filled(F32, &[64], 1);
        let y = x.dropout(0.5).recomputed_from([x]);
        t.equals((y.sum(..).grad(x) - y).abs().max(..), [0]);
    });
    s.twins("of_weights_that_are_cast_leave_their_matmuls_wide", |t| {
        let (x, weights) = (t.random(BF16, [200, 64]), [(); 4].map(|()| t.random(F32, [64, 64])));
        let y = weights.iter().fold(x, |h, w| h.linear(w.cast(BF16), None).tanh());
        y.vjp([&[x], &weights[..]].concat(), t.random(BF16, [200, 64])).into_iter().for_each(|it| t.is_right(it));
    });
    s.case("resizes", |t| {
        let x = t.random(F32, (t.size("n"), 3, 7, 12));
        for filter in [Resampling::Nearest, Resampling::Linear, Resampling::Cubic(-0.75)] {
            for (sizes, align_corners) in [([14, 30], false), ([5, 4], false), ([23, 13], true)] {
                let y = x.resize_with(sizes, filter, align_corners, false);
                t.is_right(y.vjp([x], t.random(F32, y.shape()))[0]);
            }
        }
    });
    s.case("an_infinite_cotangent_of_a_resize_stays_with_its_pixel", |t| {
        let x = t.random(F32, [3]);
        let dy = t.list(F32, [1.0, 2.0, 3.0, f64::INFINITY, 5.0, 6.0, 7.0]);
        t.equals(x.resize([7], Resampling::Nearest).vjp([x], dy)[0], [3.0, f64::INFINITY, 13.0]);
        t.launches(1);
    });
    s.case("label_out_of_range", |t| {
        t.faults(slope(t.random(F32, [2, 3]), |x| x.cross_entropy(t.list(I64, [1, 3]))), 3, 3);
    });
    s.case("layer_norm", |t| {
        let (x, w, b) = (t.random(BF16, (t.size("n"), 256)), t.random(BF16, [256]), t.random(BF16, [256]));
        x.layer_norm(w, b, 1e-5).vjp([x, w, b], t.random(BF16, x.shape())).into_iter().for_each(|it| t.is_right(it));
    });
    s.case("cross_entropy", |t| {
        let logits = t.random(F32, (t.size("n"), 300));
        t.is_right(logits.cross_entropy(t.random(I64, [t.size("n")]).range(0, 300)).grad(logits));
        t.launches(1);
    });
    s.case("transformer", |t| {
        let (table, qkv) = (t.random(F32, [11, 8]), t.random(F32, [24, 8]));
        let ids = t.random(I64, [2, 5]).range(0, 11);
        let h = table.embedding(ids).layer_norm(None, None, 1e-5);
        let [q, k, v] = h.linear(qkv * 0.3, None).chunk(-1).map(|part| part.reshape([2, 5, 2, 4]).transpose(1, 2));
        let mixed = q.attention_with(k, v, Attention::new().causal()).transpose(1, 2).reshape([2, 5, 8]);
        let loss = (h + mixed.gelu_tanh()).linear(table, None).cross_entropy(ids);
        loss.grads([table, qkv]).into_iter().for_each(|it| t.is_right(it));
    });
    s.case("one_for_each_example", |t| {
        let (xs, w) = (t.data(F32, &[3, 2], [1, 2, 3, 4, 5, 6]), t.data(F32, &[2, 1], [1, -2]));
        let [each] = t.repeat(Loop::over_slices(), |step| {
            [step.collect(step.each(xs, 0).matmul(w).square().sum(..).grad(w), 0)]
        });
        t.equals(each, [-6, -12, -30, -40, -70, -84]);
    });
    s.case("recomputed_loop", |t| {
        let (xs, w) = (t.random(F32, (t.size("n"), 4)), t.random(F32, [4]));
        let [all] = t.repeat(Loop::over_slices().recompute(true), |step| {
            let h = step.carry(w);
            step.next(h, (h * w + step.each(xs, 0)).tanh());
            [step.collect(h, 0)]
        });
        all.square().sum(..).grads([xs, w]).into_iter().for_each(|it| t.is_right(it));
        [0, 1, 23].into_iter().for_each(|n| t.at([("n", n)]));
    });
}
