//! Products of halves whose rows are not whole vectors, large enough for those rows to be padded.

use symfuse::prelude::*;

use super::{INF, NAN};
use crate::case::Case;
use crate::compare::Closeness::Exact;
use crate::suite::Suite;

/// Adds a case at a scale of 1, at which padding pays on `emulated`, and at one at which it does on a large GPU.
fn at_both_scales(s: &mut Suite, name: &str, build: fn(&Case<'_>, usize)) {
    s.twins(name, move |t| build(t, 1));
    s.large_twins(format!("{name}_at_scale"), move |t| build(t, 5));
}

pub fn cases(s: &mut Suite) {
    at_both_scales(s, "inputs_are_copied", |t, scale| {
        let (m, n, k) = (259 * scale, 261 * scale, 331 * scale);
        t.is_right(t.random(F16, [m, k]).matmul(t.random(F16, [n, k]).t()));
        t.is_right(t.random(F16, [k, m]).t().matmul(t.random(F16, [k, n])));
    });
    at_both_scales(s, "weights_are_copied", |t, scale| {
        let (x, y) = (t.random(BF16, [130 * scale, 72]), t.random(BF16, [3, 1001 * scale]));
        t.is_right(x.matmul(t.random_weight("w", [72, 203 * scale])));
        t.is_right(x.matmul(t.random_weight("scaled", [72, 40]) * 3.0));
        t.is_right(y.linear(t.random_weight("folded", [200, 1001 * scale]).abs(), None));
    });
    at_both_scales(s, "logits_and_their_gradient_are_longer", |t, scale| {
        let (rows, classes) = (264 * scale, 1001 * scale);
        let (x, w, b) = (t.random(BF16, [rows, 40]), t.random(F32, [classes, 40]), t.random(F32, [classes]));
        let labels = t.data(I64, &[rows], (0..rows).map(|row| (classes - 1 - 3 * row) as i64));
        let loss = x.linear(w.cast(BF16), b.cast(BF16)).cast(F32).cross_entropy(labels);
        loss.grads(vec![x, w, b]).into_iter().chain([loss]).for_each(|y| t.is_right(y));
    });
    at_both_scales(s, "a_hidden_layer_is_longer", |t, scale| {
        let (x, width) = (t.random(BF16, (t.size("rows"), 40)), 1003 * scale);
        let hidden = x.linear(t.random_weight("gate", [width, 40]), None).sigmoid() * x.matmul(t.random_weight("up", [40, width])).exp();
        t.is_right(hidden.layer_norm(t.random_weight("g", [width]), t.random_weight("bias_", [width]), 1e-5).matmul(t.random_weight("downward", [width, 24])));
        t.options(|options| _ = options.pinned.insert("rows".into(), 300 * scale as u64));
        t.at([("rows", 300 * scale as u64)]);
    });
    at_both_scales(s, "reductions_skip_the_padding", |t, scale| {
        let (rows, width) = (300 * scale, 1001 * scale);
        let x = t.data(F16, &[rows, 40], (0..rows * 40).map(|i| (1 + i % 7) as f64));
        let w = t.data(F16, &[width, 40], (0..width * 40).map(|i| (1 + i % 11 % 3) as f64));
        let y = x.linear(w, None);
        [y.min(1), (-y).max(1), y.argmin(1), y.cast(F32).sum(0), (y.cast(F32) + 1.0).sum(1)].into_iter().for_each(|y| t.as_on_cpu(y, Exact));
    });
    at_both_scales(s, "padding_meets_no_infinity", |t, scale| {
        let (rows, width) = (300 * scale, 1001 * scale);
        // The padding of the reciprocals is infinite, and that of the first product's second row is NaN.
        let x = t.data(F16, &[rows, 64], (0..rows * 64).map(|i| if i == 64 { INF } else if i == 128 { NAN } else { 1.0 }));
        let reciprocals = 64.0 / x.linear(t.filled(F16, &[width, 64], 1.0), None);
        let picks = t.data(F16, &[width, 8], (0..width * 8).map(|i| i / 8 + 3 >= width));
        t.equals(reciprocals.matmul(picks), (0..rows * 8).map(|i| [3.0, 0.0, NAN].get(i / 8).copied().unwrap_or(3.0)));
    });
    at_both_scales(s, "windows_are_copied_in_runs", |t, scale| {
        let image = |channels: usize, side: usize| t.random(BF16, [2 * scale * scale, channels, side, side + 1]);
        t.is_right(image(3, 61).conv(t.random_weight("stem", [24, 3, 7, 7]), None, Conv::new().stride(2).padding(3)));
        t.is_right(image(16, 31).conv(t.random_weight("wide_", [16, 16, 3, 3]), None, Conv::new().padding([1, 0])));
        t.is_right(image(14, 29).conv(t.random_weight("groups", [32, 7, 3, 3]), None, Conv::new().groups(2).dilation(2).padding(2)));
    });
    at_both_scales(s, "gradients_of_filters_copy_their_windows_too", |t, scale| {
        for (channels, taps, options) in [(3, 7, Conv::new().stride(2).padding(3)), (16, 3, Conv::new().padding([1, 0]))] {
            let w = t.random(BF16, [24, channels, taps, taps]);
            let y = t.random(BF16, [2 * scale * scale, channels, 41, 42]).conv(w, None, options).permute([0, 2, 3, 1]);
            t.is_right(y.vjp([w], t.random(BF16, y.shape()))[0]);
        }
    });
    s.twins("a_turned_slice_is_fetched_in_vectors", |t| {
        let [a, b] = [[70, 48], [70, 80]].map(|shape| t.random(F16, shape));
        t.is_right(a.slice(1, ..43).t().matmul(b.slice(1, 8..77)));
    });
}
