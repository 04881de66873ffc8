//! Graphs that are large in one way: indices, grids, arguments or depth.

use std::sync::{Mutex, PoisonError};

use symfuse::prelude::*;

use crate::case::{Case, Data};
use crate::compare::Closeness::Exact;
use crate::suite::Suite;

/// More elements than an `i32` can count.
const MANY: i64 = (1 << 31) + (1 << 16);

pub fn cases(s: &mut Suite) {
    s.large_trap("indices_beyond_32_bits", &["cpu", "emulated"], |t| {
        t.equals(t.list(I64, [1]).broadcast_to([65536, 32769]).sum(..), [2_147_549_184i64]);
    });
    s.large_trap("offsets_beyond_32_bits_that_are_never_stored", &["cpu"], |t| {
        let grid = t.arange(65536).unsqueeze(1) * t.list(I64, [65537]) + t.arange(65537);
        t.equals(grid.flatten().slice(0, -2..), [65536i64 * 65537 - 2, 65536 * 65537 - 1]);
    });
    s.trap("more_batches_than_a_grid_has_layers", |t| {
        t.equals(t.filled(F32, &[65537, 1, 2], 1).matmul(t.filled(F32, &[65537, 2, 1], 1)), vec![2; 65537]);
    });
    s.large_trap("a_longer_sort_than_shared_memory_holds", &["assemble"], |t| {
        t.equals(t.data(I32, &[100_000], 0..100_000).flip(0).sort(0), 0..100_000);
    });
    s.trap("more_inputs_than_a_kernel_has_parameters", |t| {
        t.equals(t.concat(Vec::from_iter((0..5000).map(|i| t.list(I32, [i]))), 0), 0..5000);
    });
    s.case("a_table_of_constants_is_folded", |t| {
        t.equals(t.concat(Vec::from_iter((0..5000).map(|i| t.constant(Array::from(vec![i])))), 0) + 1, 1..5001);
        t.launches(1);
    });
    s.large_trap("a_long_chain", &["assemble"], |t| {
        let y = t.list(F32, [1]);
        t.equals((0..100_000).fold(t.list(F32, [0]), |x, _| x + y), [100_000]);
    });
    s.trap("a_shared_node_is_walked_once", |t| {
        t.equals((0..100).fold(t.list(F32, [1]), |x, _| x + x), [2f64.powi(100)]);
    });
    beyond_32_bits(s);
    large_arithmetic(s);
}

/// The tensors are small, but the arithmetic that finds a position in them is not.
fn large_arithmetic(s: &mut Suite) {
    s.case("a_long_signal_is_pooled_adaptively", |t| {
        for x in [t.random(F32, [1, 1, 100_003]), t.random(F32, (1, 1, t.size("n")))] {
            let means = x.adaptive_avg_pool(70_001);
            [means, x.adaptive_max_pool(70_001), means.square().sum(..).grad(x)].into_iter().for_each(|y| t.is_right(y));
        }
        [9, 100_003].into_iter().for_each(|n| t.at([("n", n)]));
    });
    s.trap("a_position_is_the_remainder_of_a_large_product", |t| {
        let (x, k) = (t.list(I32, [0, 1, 2, 3, 4, 5, 6]), t.size("k"));
        t.equals(x.roll(0, k * k), [3, 4, 5, 6, 0, 1, 2]);
        t.equals(x.tile([1i64 << 30]).slice_step(0, .., (1 << 31) + 1), [0, 3, 6, 2]);
        t.at([("k", 100_000)]);
    });
    s.trap("steps_and_shifts_may_be_the_greatest_integer", |t| {
        let x = t.data(I32, &[3, 2], 0..6);
        t.equals(x.roll(0, i64::MAX), [4, 5, 0, 1, 2, 3]);
        t.equals(x.slice_step(0, .., i64::MAX), [0, 1]);
        t.equals(x.slice_step(0, .., i64::MIN), [4, 5]);
        t.equals(t.arange_step(2, 9, i64::MAX), [2]);
    });
    s.twins("small_tensors_have_kernels_with_wide_indices", |t| {
        let k = t.size("k");
        let far = |dtype, shape: [usize; 2]| t.random(dtype, shape).roll(1, k * k);
        let (long, short, halves) = (far(I32, [2, 40_001]), far(I32, [5001, 8]), far(F16, [136, 72]));
        let bins = t.zeros(I32, [3]).scatter_add([(long % 3).cast(I64)], long);
        let [greatest, places] = long.top_k(3, 1);
        for y in [long.cumsum(1), long.flatten().cumsum(0), long.sort(1), short.sort(1), greatest, places, bins] {
            t.as_on_cpu(y, Exact);
        }
        [halves.softmax(1), halves.t().exp(), halves.matmul(halves.t())].into_iter().for_each(|y| t.is_right(y));
        t.at([("k", 100_003)]);
    });
    s.case("a_far_end_of_a_slice_is_clamped", |t| {
        let x = t.random(F32, (t.size("n"), 3));
        [x.slice_step(0, (1i64 << 32) + 2.., -1), x.slice(0, 1..i64::MAX)].into_iter().for_each(|y| t.is_right(y));
        t.at([("n", 7)]);
    });
}

/// Adds a case that needs gigabytes of a GPU, and so runs beside no other such.
fn huge(s: &mut Suite, name: &str, build: fn(&Case<'_>)) {
    static TURN: Mutex<()> = Mutex::new(());
    let body = move |runner: &_| {
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        Case::run(runner, Data::Inputs, &build)
    };
    s.add(format!("{name}_beyond_32_bits"), body).too_large_for(&["cpu", "emulated"]);
}

/// The numbers from 0 to `MANY`, which only the run knows.
fn positions<'t>(t: &'t Case<'_>) -> Tensor<'t> {
    t.arange(MANY) + t.list(I64, [0])
}

/// Each result is compared on the device, in full. 251 does not divide a power of two, so an index that wraps shows.
fn beyond_32_bits(s: &mut Suite) {
    huge(s, "scans", |t| {
        let (at, rows) = (positions(t), [MANY >> 12, 1 << 12]);
        let running = (at % 251).eq(0).cast(U8).cumsum(0);
        t.equals(running.eq((at.floor_div(251) + 1).cast(U8)).all(..), [true]);
        let by_row = (at.floor_div(1 << 12) % 251).cast(U8).reshape(rows);
        t.equals(by_row.cumsum(1).eq(by_row * (t.arange(1 << 12) + 1).cast(U8)).all(..), [true]);
    });
    huge(s, "scattered_values", |t| {
        let at = positions(t);
        let counts = t.zeros(I32, [3]).scatter_add([at.floor_div(1 << 30)], (at % 251).eq(0).cast(I32));
        let below = |end: i64| (end + 250) / 251;
        t.equals(counts, [below(1 << 30), below(1 << 31) - below(1 << 30), below(MANY) - below(1 << 31)]);
    });
    huge(s, "scattered_places", |t| {
        let (at, places) = (positions(t), t.list(I64, [5, MANY - 9, -9]));
        let added = t.zeros(I32, [MANY]).scatter_add([places], t.list(I32, [1, 2, 4]));
        t.equals((added.cast(I64) * at).sum(0), [5 + 6 * (MANY - 9)]);
        let written = t.zeros(U8, [MANY]).write_slice(0, t.data(I64, &[], [MANY - 7]), t.list(U8, [1, 2]));
        t.equals((written.cast(I64) * at).sum(0), [3 * (MANY - 7) + 2]);
    });
    huge(s, "sorted_rows", |t| {
        let lowest = (t.arange(MANY / 8) % 241 + t.list(I64, [0])).cast(U8).unsqueeze(1);
        let sorted = (lowest + t.list(U8, [3, 0, 6, 1, 7, 4, 2, 5])).sort(1);
        t.equals(sorted.eq(lowest + t.arange(8).cast(U8)).all(..), [true]);
    });
    huge(s, "the_greatest", |t| {
        let at = positions(t);
        let x = (at % 251).cast(U8).maximum((at.eq(MANY - 3) | at.eq(77)).cast(U8) * 255);
        t.equals(x.top_k(3, 0)[1], [77, MANY - 3, 250]);
    });
}
