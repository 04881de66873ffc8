//! What the table of operations cannot say: awkward values and sizes, faults, and what a plan costs.

use anyhow::ensure;
use symfuse::Target;
use symfuse::prelude::*;

use super::{INF, NAN};
use crate::compare::Closeness::Exact;
use crate::suite::Suite;

pub fn cases(s: &mut Suite) {
    scatters(s);
    interpolation(s);
    s.trap("sorts_put_nan_last_and_keep_ties_in_order", |t| {
        let x = t.list(F32, [1.0, NAN, 5.0, NAN]);
        t.equals(x.sort(0), [1.0, 5.0, NAN, NAN]);
        t.equals(x.top_k(3, 0)[1], [1, 3, 2]);
        t.equals(t.list(I32, [2, 1, 2, 1]).argsort(0), [1, 3, 0, 2]);
        t.equals(x.cummax(0), [1.0, NAN, NAN, NAN]);
    });
    s.trap("activations_do_not_overflow", |t| {
        let x = t.list(F32, [-200.0, 200.0, NAN]);
        t.equals(x.elu(1.0), [-1.0, 200.0, NAN]);
        t.equals(x.celu(0.5), [-0.5, 200.0, NAN]);
        t.equals(x.mish().abs(), [0.0, 200.0, NAN]);
        t.equals(x.log_sigmoid() + 0.0, [-200.0, 0.0, NAN]);
        t.equals(x.hardsigmoid(), [0.0, 1.0, NAN]);
        t.near(t.list(F32, [3e30, 3e-30]).hypot(t.list(F32, [4e30, -4e-30])), [5e30, 5e-30]);
    });
    s.trap("masks_select_rather_than_multiply", |t| {
        t.equals(t.list(F32, [INF, NAN]).diag(), [INF, 0.0, 0.0, NAN]);
        t.equals(t.filled(F16, &[2, 2], NAN).triu(1), [0.0, NAN, 0.0, 0.0]);
        t.equals(t.list(I8, [1, -1, 2]).one_hot(2, U8), [0, 1, 0, 0, 0, 0]);
    });
    s.case("views_at_every_small_size", |t| {
        let [n, k] = ["n", "k"].map(|name| t.size(name));
        let x = t.random(F32, (n, 3));
        let longer = x.pad(0, 1, 0);
        let repeated = [x.roll(0, k - 2), x.tile([k, k]), x.repeat(0, k), x.diagonal_with(k - 2, 0, 1), x.tril(k - 2)];
        t.is_right(x.trace_with(k - 2, 1, 0));
        let padded = [longer.pad_edge(0, k, 2), longer.pad_reflect(0, k, 2), longer.pad_wrap(0, 2, k)];
        repeated.into_iter().chain(padded).for_each(|view| t.as_on_cpu(view, Exact));
        [(0, 0), (0, 3), (1, 0), (1, 1), (2, 7), (5, 1)].into_iter().for_each(|(n, k)| t.at([("n", n), ("k", k)]));
    });
    s.add("einsum_multiplies_in_the_cheapest_order", |_| {
        let g = Graph::new();
        let n = g.size("n").hint(500);
        let [a, b, c] = ["a", "b", "c"].map(|name| g.input(name, F32, [n, n]));
        g.output("y", g.einsum("ij,jk,kl,l->i", [a, b, c, g.input("v", F32, [n])]));
        let mut options = Options::default();
        options.rewrite = false;
        let plan = symfuse::explain(&g, &options, &Target::typical(90)?, &Sizes::new())?;
        ensure!(plan.flops as f64 <= 3.0 * 2.0 * 500.0 * 500.0 * 1.01, "{plan}");
        Ok(())
    })
    .too_large_for(&["emulated", "cuda", "assemble"]);
}

fn scatters(s: &mut Suite) {
    s.trap("duplicate_indices", |t| {
        let (zeros, at, values) = (t.filled(F32, &[2], 0), t.list(I64, [0, 1, -1]), t.list(F32, [1, 2, 3]));
        t.equals(zeros.scatter_add([at], values), [1, 5]);
        t.equals(zeros.scatter_assign([at], values), [1, 3]);
        let (x, twice) = (t.list(F32, [1, 2]), t.list(I64, [0, 0]));
        t.equals(x.scatter_assign([twice], x.take(twice, 0) * 2), [2, 2]);
        t.equals(x.scatter_min([twice], t.list(F32, [NAN, 0.0])), [NAN, 2.0]);
    });
    s.case("halves_are_added_in_f32", |t| {
        t.equals(t.filled(F16, &[1], 0).scatter_add([t.filled(I32, &[4096], 0)], 1), [4096]);
    });
    s.trap("a_scatter_past_the_end", |t| t.faults(t.list(F32, [1, 2]).scatter_assign([t.list(I64, [0, 2])], 0), 2, 2));
    s.case("a_slice_is_never_clamped", |t| {
        t.faults(t.list(F32, [1, 2, 3]).read_slice(0, t.data(I64, &[], [2]), 2), 3, 3);
    });
    s.case("a_slice_never_wraps_round", |t| {
        t.faults(t.list(F32, [1, 2, 3]).write_slice(0, t.data(I32, &[], [-1]), t.list(F32, [8, 9])), 3, 3);
    });
    s.case("a_slice_before_the_start", |t| {
        t.faults(t.list(F32, [1, 2, 3]).read_slice(0, t.data(I64, &[], [-4]), 2), -4, 3);
    });
    s.add("a_cache_is_written_in_place", |_| {
        let g = Graph::new();
        let cache = g.variable("cache", BF16, [2, 3, 500, 16]);
        g.update(cache, cache.write_slice(2, g.input("at", I64, ()), g.input("new", BF16, [2, 3, 1, 16])));
        let plan = symfuse::explain(&g, &Options::default(), &Target::typical(90)?, &Sizes::new())?;
        ensure!((plan.launches, plan.arena_bytes) == (1, 0), "{plan}");
        Ok(())
    })
    .too_large_for(&["emulated", "cuda", "assemble"]);
}

fn interpolation(s: &mut Suite) {
    s.trap("interpolation_is_exact_on_its_points", |t| {
        let table = t.data(F32, &[42], (0..42).map(|k| 0.1 * f64::from(k * k)));
        let (points, expected) = (t.data(F32, &[42], 0..42), (0..42).map(|k| 0.1 * f64::from(k * k)));
        for between in [Between::Linear, Between::Left] {
            t.equals(table.interpolate_with([points], [(0.0, 41.0)], between, Outside::Zero), expected.clone());
            let at = t.list(F32, [0.1, 0.7, -INF, INF, NAN]);
            let last = 0.1 * 41.0 * 41.0;
            t.equals(table.interpolate_with([at], [(0.1, 0.7)], between, Outside::Edge), [0.0, last, 0.0, last, NAN]);
            t.equals(table.interpolate_with([at], [(0.1, 0.7)], between, Outside::Zero), [0.0, last, 0.0, 0.0, NAN]);
        }
    });
    s.case("clipped_indices", |t| {
        let (x, at) = (t.random(F32, [t.size("n").hint(5)]), t.list(I64, [i64::MIN, -2, 0, 3, i64::MAX]));
        t.as_on_cpu(x.take(at.clip(0, t.size_value(I64, x.dim(0) - 1)), 0), Exact);
        let clipped = |low: i64, high: i64| t.list(F32, [1, 2, 3]).take(at.clip(low, high), 0);
        t.equals(clipped(0, 2), [1, 1, 1, 3, 3]);
        t.equals(clipped(-3, 1), [1, 2, 1, 2, 2]);
        t.equals(clipped(0, -1), [3; 5]);
    });
    s.case("clipped_too_high", |t| t.faults(t.list(F32, [1, 2]).take(t.list(I64, [5]).clip(0, 2), 0), 2, 2));
    s.case("clipped_to_an_empty_axis", |t| {
        let x = t.random(F32, [t.size("n").hint(0)]);
        t.faults(x.take(t.list(I64, [5]).clip(0, t.size_value(I64, x.dim(0) - 1)), 0), -1, 0);
    });
    s.case("interpolation_is_one_kernel", |t| {
        let table = t.random(F32, (t.size("depth").hint(7), 6, 5));
        let at = t.random(F32, (t.size("points").hint(5000), 3));
        t.is_right(table.interpolate([0, 1, 2].map(|axis| at.at(1, axis)), [(-1.0, 1.0); 3]));
        t.launches(1);
    });
}
