//! Attention as exporters write it: with scales on the queries and the keys, and masks that are data.

use symfuse::prelude::*;

use super::INF;
use crate::case::Case;
use crate::suite::Suite;

fn heads<'g>(t: &Case<'g>, dtype: DType, rows: impl Into<Dim<'g>> + Copy) -> [Tensor<'g>; 3] {
    [(); 3].map(|()| t.random(dtype, [t.dim(2), t.dim(3), rows.into(), t.dim(32)]))
}

pub fn cases(s: &mut Suite) {
    s.twins("scales_take_no_kernel", |t| {
        let [q, k, v] = heads(t, F16, t.dim(70));
        t.is_right((q * 0.4).matmul(k.t() * 0.4).softmax(-1).matmul(v));
        t.launches(1);
    });
    s.twins("a_mask_is_computed_once_for_all_layers", |t| {
        let [q, k, v] = heads(t, F16, t.dim(77));
        // The first rows of the second sample see no key at all, and so attend by their scores as far as `f16` keeps those.
        let real = t.data(Bool, &[2, 1, 1, 77], (0..154).map(|at| !(77..80).contains(&at)));
        let causal = t.data(Bool, &[77, 77], (0..77 * 77).map(|at| at % 77 <= at / 77));
        let bias = (causal & real).select(t.zeros(F16, ()), -1000.0);
        let attend = |q| (Tensor::matmul(q, k.t()) * 0.125 + bias).softmax(-1).matmul(v);
        t.is_right(attend(attend(q)));
        t.launches(3);
    });
    s.twins("biases_and_masks_at_named_sizes", |t| {
        let length = t.size("length").hint(128);
        let [q, k, v] = heads(t, BF16, length);
        let bias = t.random(F32, (3, length, length));
        let shown = t.random(F32, (length, length)).gt(-0.5) | t.eye(Bool, length);
        t.is_right((q.cast(F32).matmul(k.t().cast(F32)) * 0.125 + bias).softmax(-1).cast(BF16).matmul(v));
        t.is_right(q.attention_with(k, v, Attention::new().mask(t.random(F32, (2, 1, length, length)).gt(-1.5))));
        t.is_right(k.attention_with(q, v, Attention::new().mask(shown)));
        [150, 16, 1].into_iter().for_each(|length| t.at([("length", length)]));
    });
    for (dtype, hidden) in [(F16, -65504.0), (BF16, -1e30), (F32, -INF)] {
        s.twins(format!("a_bias_of_{dtype}_hides_tiles_in_the_middle"), move |t| {
            let [q, k] = [150, 600].map(|rows| t.random(dtype, [2, 8, rows, 32]));
            let shows = |at: usize| at % 600 < 128 || (384..400 + at / 600).contains(&(at % 600));
            let bias = t.data(Bool, &[2, 1, 150, 600], (0..2 * 150 * 600).map(shows)).select(t.zeros(dtype, ()), hidden);
            t.is_right((q.matmul(k.t()) * 0.125 + bias).softmax(-1).matmul(t.random(dtype, [2, 8, 600, 32])));
        });
    }
    s.twins("a_backward_pass_of_its_own_skips_hidden_tiles", |t| {
        let [q, k, dy] = [(); 3].map(|()| t.random(BF16, [1, 8, 300, 32]));
        let bias = t.data(Bool, &[300, 300], (0..300 * 300).map(|at| at % 300 <= at / 300)).select(t.zeros(F32, ()), -1e30);
        let logits = q.cast(F32).matmul(k.cast(F32).t()) * 0.125 + bias;
        let probabilities = (logits - t.random(F32, [1, 8, 300, 1])).exp().cast(BF16);
        [probabilities.t().matmul(dy), probabilities.matmul(k)].into_iter().for_each(|y| t.is_right(y));
    });
    s.twins("the_gradient_of_the_values_from_a_saved_logsumexp", |t| {
        let [q, k, dy] = heads(t, BF16, t.size("length").hint(256));
        let logsumexp = t.random(F32, (2, 3, t.size("length"), 1));
        let probabilities = (q.cast(F32).matmul(k.cast(F32).t()) * 0.125 - logsumexp).exp();
        t.is_right(probabilities.cast(BF16).t().matmul(dy));
        t.launches(1);
        [150, 1].into_iter().for_each(|length| t.at([("length", length)]));
    });
    s.twins("a_scale_of_the_queries_in_f32_needs_no_kernel", |t| {
        let [q, k, v] = heads(t, F16, t.size("length").hint(128));
        t.is_right((q.cast(F32) * 0.17).cast(F16).matmul(k.t()).softmax(-1).matmul(v));
        t.launches(1);
    });
    s.case("hidden_tiles_are_never_read", |t| {
        t.options(|options| options.architecture = Some(80));
        let [q, k] = [70, 512].map(|rows| t.random(F16, [8, rows, 32]));
        let is_shown = |key: usize| !(128..384).contains(&key);
        let v = t.data(F16, &[512, 32], (0..512 * 32).map(|at| if is_shown(at / 32) { 1.0 } else { f64::NAN }));
        let v = v * t.filled(F16, &[8, 1, 1], 1.0);
        let bias = t.data(F16, &[512], (0..512).map(|key| if is_shown(key) { 0.0 } else { -65504.0 }));
        t.near((q.matmul(k.t()) * 0.125 + bias).softmax(-1).matmul(v), vec![1.0; 8 * 70 * 32]);
    })
    .only_rewritten();
    s.twins("a_row_that_a_finite_bias_hides_in_full_reads_every_key", |t| {
        let [q, k, v] = [(); 3].map(|()| t.random(BF16, (2, 8, t.size("length").hint(512), 32)));
        // The first queries of a sample that is padded on the left see no key through both masks.
        let real = t.arange(t.size("length")).ge(t.list(I64, [0, 200]).reshape([2, 1, 1, 1]));
        let causal = t.ones(Bool, (t.size("length"), t.size("length"))).tril(0);
        let scores = causal.select(q.cast(F32).matmul(k.t().cast(F32)) * 0.125, -INF) + real.select(t.zeros(F32, ()), -1e30);
        t.is_right(scores.softmax(-1).cast(BF16).matmul(v));
        let loss = q.attention_with(k, v, Attention::new().mask(real | t.eye(Bool, t.size("length")))).cast(F32).sin().sum(..);
        loss.grads(vec![q, k, v]).into_iter().for_each(|gradient| t.is_right(gradient));
        [300, 3].into_iter().for_each(|length| t.at([("length", length)]));
    });
    for dtype in [BF16, F32] {
        s.twins(format!("scores_of_{dtype}_without_a_softmax_are_not_stored"), move |t| {
            let [q, k, v] = heads(t, dtype, t.size("length").hint(8192));
            t.is_right(q.matmul(k.t()).sigmoid().matmul(v));
            t.is_right(k.matmul(v.t()).relu().square().tril(0).matmul(q));
            t.launches(2);
            [150, 1].into_iter().for_each(|length| t.at([("length", length)]));
        });
    }
    s.case("integers_have_no_attention", |t| {
        let [q, k, v] = [(); 3].map(|()| t.random(I8, (6, t.size("length").hint(8192), 4)));
        t.is_right((q.matmul(k.t()) ^ 5).matmul(v));
        t.at([("length", 70)]);
    });
    s.twins("gradients_through_a_shared_bias", |t| {
        let [q, k, v] = heads(t, BF16, t.dim(45));
        let bias = t.random(BF16, [45, 45]);
        let loss = q.attention_with(k, v, Attention::new().mask(bias)).cast(F32).sin().sum(..);
        loss.grads(vec![q, k, v]).into_iter().for_each(|gradient| t.is_right(gradient));
    });
    s.case("a_tangent_keeps_the_differences_between_like_keys", |t| {
        let q = t.list(F32, [1.0]).reshape([1, 1]);
        let k = t.list(F32, [1.5, 1.5 + 2f64.powi(-20), 1.5 - 2f64.powi(-21)]).reshape([3, 1]);
        let v = t.list(F32, [1.7, 1.9, 1.3]).reshape([3, 1]);
        t.is_right(t.jvp([q.matmul(k.t()).softmax(-1).matmul(v)], [q], [q])[0]);
    });
}
