//! `while`, `cond`, `vmap` and associative scans, and loops that the device repeats.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use symfuse::prelude::*;
use symfuse::{Error, FaultKind, Target};

use crate::case::Case;
use crate::compare::Closeness::Exact;
use crate::suite::{Runner, Suite, assemble};

pub fn cases(s: &mut Suite) {
    // Without fusion no loop runs inside a kernel, so the device decides between launches.
    for (suffix, fuse) in [("", true), ("_launched", false)] {
        let mut case = |name: &str, build: fn(&Case<'_>)| {
            s.case(format!("{name}{suffix}"), move |t| {
                t.options(|options| options.fuse = fuse);
                build(t);
            });
        };
        case("while_counts_collatz_steps", |t| {
            t.equals(collatz_steps(t, t.data(I64, &[], [27])), [111]);
            t.equals(collatz_steps(t, t.data(I64, &[], [1])), [0]);
        });
        case("under_vmap_each_element_stops_by_itself", |t| {
            let [steps] = t.vmap([t.list(I64, [1, 2, 3, 6, 27])], |[n]| [collatz_steps(t, n)]);
            t.equals(steps, [0, 1, 7, 8, 111]);
        });
        case("a_bounded_while_leaves_zeros", |t| {
            let [last, all] = t.repeat(Loop::over_slices(), |step| {
                let total = step.carry(t.zeros(I32, ()));
                step.only_while(total.lt(6));
                let next = total + step.each(t.list(I32, [1, 2, 3, 4, 5]), 0);
                step.next(total, next);
                [step.last(total), step.collect(next, 0)]
            });
            t.equals(last, [6]);
            t.equals(all, [1, 3, 6, 0, 0]);
        });
        case("the_gradient_of_while", |t| {
            // 1.5 is squared three times, and 3 once.
            let x = t.list(F32, [1.5, 3.0, 9.0]);
            let [y] = t.vmap([x], |[x]| t.while_loop(5, [x], |[x]| x.lt(8), |[x]| [x * x]));
            t.near(y, [1.5f64.powi(8), 9.0, 9.0]);
            t.near(y.sum(..).grad(x), [8.0 * 1.5f64.powi(7), 6.0, 1.0]);
        });
        case("only_the_taken_branch_faults", |t| {
            let table = t.list(F32, [10, 20, 30]);
            for (id, expected) in [(1, 20), (7, 60)] {
                let id = t.data(I64, &[], [id]);
                let [found] = t.cond(id.lt(3), || [table.take(id, 0)], || [table.sum(0)]);
                t.equals(found, [expected]);
            }
            let ids = t.list(I64, [2, 9, 0]);
            let [found] = t.vmap([ids], |[id]| t.cond(id.lt(3), || [table.take(id, 0)], || [table.sum(0)]));
            t.equals(found, [30, 60, 10]);
        });
        case("a_fault_in_the_taken_branch", |t| {
            let (table, id) = (t.list(F32, [10, 20, 30]), t.data(I64, &[], [7]));
            let [found] = t.cond(id.gt(0), || [table.take(id, 0)], || [table.sum(0)]);
            t.faults(found, 7, 3);
        });
        case("the_gradient_of_cond_sees_no_nan_of_the_other_branch", |t| {
            let x = t.list(F32, [4, -3]);
            let [y] = t.vmap([x], |[x]| t.cond(x.gt(0), || [x.sqrt()], || [x * x]));
            t.near(y.sum(..).grad(x), [0.25, -6.0]);
        });
        case("branches_and_whiles_in_a_loop", |t| {
            let n = t.size("n");
            let (xs, w) = (t.random(F32, (n, 3, 70)), t.random(F32, [70, 70]));
            let ([last], [all]) = t.scan([t.ones(F32, [3, 70])], [xs], |[h], [x]| {
                let [h] = t.cond(x.sum(..).gt(0), || [h.matmul(w).tanh()], || [h + x]);
                let [h] = t.while_loop(8, [h * 3.0], |[h]| h.abs().max(..).gt(1), |[h]| [h * 0.5]);
                ([h], [h.sum(0)])
            });
            [last, all, last.sum(..).grad(w)].into_iter().for_each(|result| t.is_right(result));
            [0, 1, 4].into_iter().for_each(|n| t.at([("n", n)]));
        });
        case("a_long_loop_with_slices_and_a_ring", |t| {
            let n = t.size("n");
            let [sum, before, all] = t.repeat(Loop::over_slices().reverse(true), |step| {
                let [a, b] = [(); 2].map(|()| step.carry(t.random(I32, [3])));
                let next = a + b * 3 + step.each(t.random(I32, (n, 3)), 0);
                step.next(a, b);
                step.next(b, next);
                [step.last(b), step.last(a), step.collect(next, 0)]
            });
            [sum, before, all].into_iter().for_each(|result| t.as_on_cpu(result, Exact));
            [1, 1500, 1501].into_iter().for_each(|n| t.at([("n", n)]));
        });
    }
    s.case("per_sample_gradients", |t| {
        let n = t.size("n");
        let (xs, w) = (t.random(F32, (n, 6)), t.random(F32, [6, 5]));
        let [each] = t.vmap([xs], |[x]| [x.matmul(w).tanh().square().sum(..).grad(w)]);
        t.is_right(each);
        t.is_right(each.sum(0) - xs.matmul(w).tanh().square().sum(..).grad(w) + 1.0);
        [0, 1, 7].into_iter().for_each(|n| t.at([("n", n)]));
    });
    s.trap("vmap_of_sorts_scatters_and_solves", |t| {
        let rows = t.data(F32, &[2, 3], [3, 1, 2, 5, 6, 4]);
        let matrices = t.data(F32, &[2, 2, 2], [2, 0, 0, 4, 0, 1, 1, 0]);
        let [sorted, sums, solved] = t.vmap([rows, matrices, rows], |[row, a, _]| {
            [row.sort(0), row.cumsum(0), a.solve(row.slice(0, ..2).unsqueeze(1))]
        });
        t.equals(sorted, [1, 2, 3, 4, 5, 6]);
        t.equals(sums, [3, 4, 6, 5, 11, 15]);
        t.near(solved, [1.5, 0.25, 6.0, 5.0]);
    });
    s.case("an_associative_scan_is_its_loop", |t| {
        let n = t.size("n");
        let [a, b] = [(); 2].map(|()| t.random(I32, (n, 3)));
        let [_, scanned] = t.associative_scan([a, b], 0, |[a, b], [c, d]| [a * c, b * c + d]);
        let (_, [looped]) = t.scan([t.zeros(I32, [3])], [a, b], |[h], [a, b]| ([h * a + b], [h * a + b]));
        t.equals(scanned.ne(looped).cast(I32).sum(..), [0]);
        [0, 1, 16, 17, 300, 1031].into_iter().for_each(|n| t.at([("n", n)]));
    });
    s.case("trips_need_not_be_provably_positive", |t| {
        let n = t.size("n");
        let [sums] = t.associative_scan([t.ones(I32, [(n + 1).min(4)])], 0, |[a], [b]| [a + b]);
        t.equals(sums.sum(..), [10]);
        let [iterations] = t.repeat(n - 2, |step| [step.collect(step.iteration(), 0)]);
        t.equals(iterations.sum(..), [6]);
        t.at([("n", 6)]);
    });
    s.case("the_gradient_of_an_associative_scan", |t| {
        let [a, b] = [(); 2].map(|()| t.random(F32, [2, 40]).sin());
        let [_, h] = t.associative_scan([a, b], 1, |[a, b], [c, d]| [a * c, b * c + d]);
        h.square().sum(..).grads([a, b]).into_iter().for_each(|gradient| t.is_right(gradient));
    });
    s.add("an_endless_loop_can_be_interrupted", |runner| [true, false].into_iter().try_for_each(|fuse| interrupt(runner, fuse))).alone();
    s.add("a_plan_does_not_grow_with_the_trips", |_| {
        let steps = |trips: usize| -> Result<usize> {
            let g = Graph::new();
            let [last] = g.repeat(trips, |step| {
                let x = step.carry(g.input("x", F32, [4096]));
                step.next(x, x.softmax(0) + x.flip(0));
                [step.last(x)]
            });
            g.output("last", last);
            Ok(symfuse::explain(&g, &Options::default(), &Target::typical(90)?, &Sizes::new())?.steps.len())
        };
        ensure!(steps(1_000_000_000)? == steps(10)?);
        Ok(())
    })
    .too_large_for(&["emulated", "cuda", "assemble"]);
}

fn collatz_steps<'g>(g: &'g Graph, n: Tensor<'g>) -> Tensor<'g> {
    let next = |[n, steps]: [Tensor<'g>; 2]| [(n % 2).eq(0).select(n.floor_div(2), n * 3 + 1), steps + 1];
    g.while_loop(Loop::unbounded(), [n, g.zeros(I32, ())], |[n, _]| n.gt(1), next)[1]
}

/// Counts down in twos to 0, which an odd number never reaches. The same program must then run as usual.
fn interrupt(runner: &Runner, fuse: bool) -> Result<()> {
    let g = Graph::new();
    let [end] = g.while_loop(Loop::unbounded(), [g.input("n", I64, ())], |[n]| n.ne(0), |[n]| [n - 2]);
    g.output("end", end);
    let mut options = Options::default();
    options.fuse = fuse;
    let Runner::Device(device) = runner else { return assemble(&g, &options, &Sizes::new()) };
    let program = device.compile_with(&g, &options)?;
    let run = |n: i64| program.run([("n", &Array::from_numbers(I64, [], [n])?)]);
    run(4)?;

    let has_ended = AtomicBool::new(false);
    let outcome = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !has_ended.load(Ordering::Relaxed) {
                std::thread::sleep(Duration::from_millis(50));
                device.interrupt().expect("the device can be interrupted");
            }
        });
        let outcome = run(5);
        has_ended.store(true, Ordering::Relaxed);
        outcome
    });
    match outcome {
        Err(Error::Fault(fault)) if fault.kind == FaultKind::Interrupted => Ok(run(10_000).map(drop)?),
        other => bail!("expected an interruption, but got {other:?}"),
    }
}
