//! Formulas that are right as they are written, and that a cheaper grouping in their own dtype would spoil.

use symfuse::Conv;
use symfuse::prelude::*;

use crate::case::Case;
use crate::suite::Suite;

pub fn cases(s: &mut Suite) {
    range(s);
    cancellation(s);
    scales(s);
    stable_forms(s);
}

fn weight<'g>(t: &'g Case<'g>, name: &str, dtype: DType, shape: &[usize], value: f64) -> Tensor<'g> {
    t.weight(name, dtype, shape).init(Init::Full(value))
}

#[track_caller]
fn matrix<'g>(t: &'g Case<'g>, dtype: DType, [rows, columns]: [usize; 2], at: impl Fn(usize, usize) -> f64) -> Tensor<'g> {
    t.data(dtype, &[rows, columns], (0..rows * columns).map(|position| at(position / columns, position % columns)))
}

/// The matrix that takes each of `count` rows from the next.
fn differences<'g>(t: &'g Case<'g>, dtype: DType, count: usize) -> Tensor<'g> {
    matrix(t, dtype, [count - 1, count], |row, column| f64::from(column == row + 1) - f64::from(column == row))
}

/// A whole number below 8 that looks random.
fn ripple(row: usize, column: usize) -> f64 {
    ((row * row * 31 + row * column * 7 + column * 13) % 251 % 8) as f64
}

/// Every value of the written formula fits its dtype.
fn range(s: &mut Suite) {
    s.case("a_sum_of_a_projection_does_not_overflow", |t| {
        let projected = t.filled(F16, &[1024, 64], 100).matmul(weight(t, "w", F16, &[64, 128], 0.001));
        t.near(projected.sum(0), [6556; 128]);
        // The range of `bf16` is that of `f32`.
        for dtype in [BF16, F32] {
            let large = t.filled(dtype, &[1024, 64], 2f64.powi(120));
            t.equals(large.matmul(t.filled(dtype, &[64, 128], 2f64.powi(-120))).sum(0), [65536; 128]);
        }
        let large = t.filled(F64, &[1024, 64], 2f64.powi(1020));
        t.equals(large.matmul(t.filled(F64, &[64, 128], 2f64.powi(-1020))).sum(0), [65536; 128]);
    });
    s.case("a_sum_of_two_projections_does_not_overflow", |t| {
        let a = t.filled(F16, &[128, 256], 2f64.powi(-10));
        let [x, y] = [(); 2].map(|()| t.filled(F16, &[256, 96], 40000));
        t.equals(a.matmul(x) + a.matmul(y), vec![20000; 128 * 96]);
    });
    s.case("the_normal_equations_do_not_overflow", |t| {
        let x = t.filled(F16, &[16384, 8], 3);
        let residual = x.matmul(t.filled(F16, &[8, 128], 0.25)) - t.filled(F16, &[16384, 128], 6);
        t.equals(x.t().matmul(residual), [0; 8 * 128]);
    });
    s.case("scalars_and_diagonals_keep_their_places", |t| {
        let [a, b] = [(); 2].map(|()| t.filled(F16, &[256, 256], 2f64.powi(-8)));
        let scales = t.filled(F16, &[256], 1024);
        let x = t.filled(F16, &[256], 128);
        t.equals((a.matmul(b) * 256.0).matmul(x), [32768; 256]);
        t.equals((a * 2f64.powi(-4)).matmul(scales.diag()).matmul(x), [8192; 256]);
    });
    s.case("a_slice_does_not_sum_a_broadcast_operand_first", |t| {
        let rows = t.filled(F16, &[256, 1], 2f64.powi(-10)).broadcast_to([256, 512]);
        t.equals(rows.matmul(t.filled(F16, &[512, 256], 1024)).slice(0, ..2), [512; 512]);
    });
    s.case("an_einsum_of_halves_does_not_overflow_on_the_way", |t| {
        let x = t.filled(F16, &[1024, 64], 128);
        let w = t.filled(F16, &[64, 32], 2f64.powi(-10));
        t.equals(t.einsum("ij,jk->k", [x, w]), [8192; 32]);
        t.equals(t.einsum("ik,ij,jl->kl", [x, x, w * 2f64.powi(-6)]), [16384; 64 * 32]);
    });
    s.case("the_gradient_of_a_widened_matmul_does_not_underflow", |t| {
        let x = t.filled(F16, &[8, 64], 1);
        let product = x.cast(F32).matmul(t.filled(F16, &[64, 256], 4096).cast(F32));
        t.equals((product * t.filled(F32, &[8, 256], 2f64.powi(-30))).sum(..).grad(x), [2f64.powi(-10); 512]);
    });
}

/// The written formula subtracts large numbers exactly.
fn cancellation(s: &mut Suite) {
    for (dtype, offset) in [(BF16, 240.0), (F16, 2000.0), (F32, 1.6e7), (F64, 9e15)] {
        s.case(format!("differences_are_taken_first_in_{dtype}"), move |t| {
            let readings = matrix(t, dtype, [256, 256], |row, column| offset + ripple(row, column));
            let slopes = differences(t, dtype, 256).matmul(readings);
            let w = matrix(t, dtype, [256, 1], |row, _| ripple(row, 3));
            let trend = |row| (0..256).map(|at| (ripple(row + 1, at) - ripple(row, at)) * ripple(at, 3)).sum::<f64>();
            t.equals(slopes.matmul(w), (0..255).map(trend));
        });
        s.case(format!("a_gradient_takes_differences_first_in_{dtype}"), move |t| {
            let readings = matrix(t, dtype, [256, 256], |row, column| offset + ripple(row, column));
            let w = t.filled(dtype, &[256, 1], 0);
            let slopes = differences(t, dtype, 256).matmul(readings);
            let weighed = slopes.matmul(w) * matrix(t, dtype, [255, 1], |row, _| ripple(row, 3));
            let slope = |at| (0..255).map(|row| (ripple(row + 1, at) - ripple(row, at)) * ripple(row, 3)).sum::<f64>();
            t.equals(weighed.sum(..).grad(w), (0..256).map(slope));
        });
    }
    s.case("a_ripple_survives_a_base_of_any_size", |t| {
        let d = differences(t, F32, 256);
        let slope = d.matmul(t.filled(F32, &[256, 64], 1e30)) + d.matmul(matrix(t, F32, [256, 64], ripple));
        t.equals(slope, (0..255 * 64).map(|at| ripple(at / 64 + 1, at % 64) - ripple(at / 64, at % 64)));
    });
    s.case("a_residual_is_taken_before_it_is_projected", |t| {
        let feature = |row, column| 1000.0 + ripple(row, column);
        let x = matrix(t, F32, [4096, 8], feature);
        let fitted = |row, column| (0..8).map(|at| feature(row, at) * ripple(at, column)).sum::<f64>();
        let target = matrix(t, F32, [4096, 64], |row, column| fitted(row, column) - f64::from(row == column));
        let residual = x.matmul(matrix(t, F32, [8, 64], ripple)) - target;
        t.equals(x.t().matmul(residual), (0..8 * 64).map(|at| feature(at % 64, at / 64)));
    });
    s.case("a_solution_is_found_before_it_is_multiplied", |t| {
        let sums = matrix(t, F32, [128, 128], |row, column| f64::from(column <= row));
        let readings = matrix(t, F32, [128, 512], |row, column| 2f64.powi(22) + ripple(row, column));
        let slopes = sums.solve_lower(readings).matmul(t.filled(F32, &[512, 1], 1));
        let slope = |row| (0..512).map(|at| ripple(row, at) - ripple(row - 1, at)).sum::<f64>();
        t.equals((slopes + 0.0).relu().slice(0, 1..), (1..128).map(|row| slope(row).max(0.0)));
    });
    s.case("integers_wrap_alike_in_any_order", |t| {
        let [a, b] = [(); 2].map(|()| t.random(I32, [192, 192]).range(-1e6, 1e6));
        let x = t.random(I32, [192, 2]).range(-1e6, 1e6);
        t.is_right(a.matmul(b).matmul(x));
        t.is_right(b.matmul(a) - b.matmul(b));
    });
}

/// What follows a matmul stays out of its weights.
fn scales(s: &mut Suite) {
    s.case("a_wide_scale_is_not_rounded_into_half_weights", |t| {
        let product = t.filled(F16, &[512, 256], 2f64.powi(-8)).matmul(weight(t, "w", F16, &[256, 96], 2.0));
        t.equals(product.cast(F32) * weight(t, "unit", F32, &[96], 200000.0), vec![400000; 512 * 96]);
        let product = t.filled(F16, &[512, 256], 1).matmul(weight(t, "v", F16, &[256, 96], 2f64.powi(-6)));
        t.equals(product.cast(F32) * weight(t, "scale", F32, &[96], 1e-6), vec![4e-6; 512 * 96]);
    });
    s.case("an_exact_quotient_stays_exact", |t| {
        let sums = t.filled(F32, &[4096, 25], 255).matmul(weight(t, "w", F32, &[25, 32], 1.0));
        t.equals((sums / weight(t, "count", F32, &[32], 25.0)).cast(U8), vec![255; 4096 * 32]);
    });
    s.case("a_batch_norm_centres_first_in_the_kernel_of_its_convolution", |t| {
        let sums = t.filled(F32, &[2, 8, 10, 10], 100001).conv(weight(t, "w", F32, &[16, 8, 3, 3], 1.0), None, Conv::new());
        let mean = weight(t, "mean", F32, &[16], 7.2e6);
        let variance = weight(t, "variance", F32, &[16], 9.0);
        let gain = weight(t, "gain", F32, &[16], 0.1);
        t.near(sums.batch_norm(mean, variance, gain, None, 0.0).relu(), vec![2.4; 2 * 16 * 8 * 8]);
        t.launches(1);
    });
}

/// A stable form gives way where the written one is the better.
fn stable_forms(s: &mut Suite) {
    s.case("kahans_formulas_keep_their_rounding", |t| {
        let x = t.list(F32, [1.5e-7]);
        let u = x + 1.0;
        t.near(u.log() * x / (u - 1.0), [1.5e-7]);
        let u = x.exp();
        t.near((u - 1.0) * x / u.log(), [1.5e-7]);
    });
    s.case("logarithms_of_factors_do_not_cancel", |t| {
        let excess = 2f64.powi(-12);
        for dtype in [F32, F64] {
            t.near(t.list(dtype, [2f64.powi(100), 2f64.powi(-100), 1.0 + excess]).prod(0).log(), [excess.ln_1p()]);
        }
    });
}
