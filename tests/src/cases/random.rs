//! Random numbers. The table of operations has their exact values.

use anyhow::ensure;
use symfuse::prelude::*;

use crate::case::Case;
use crate::compare::Closeness::Exact;
use crate::suite::Suite;

const DRAWS: usize = 200_000;

/// Expects the mean of `x` to be within five standard errors of `mean`, given the deviation of one element.
#[track_caller]
fn averages<'g>(t: &Case<'g>, x: Tensor<'g>, mean: f64, deviation: f64) {
    t.equals((x.cast(F64).mean(..) - mean).abs().lt(5.0 * deviation / (DRAWS as f64).sqrt()), [true]);
}

pub fn cases(s: &mut Suite) {
    s.case("two_draws_are_never_merged", |t| {
        let [a, b] = [(); 2].map(|()| t.uniform(F32, [DRAWS], 0, 1));
        averages(t, a.lt(b), 0.5, 0.5);
        averages(t, a.lt(a.roll(0, 1)), 0.5, 0.5);
    });
    s.case("an_attention_drops_its_probabilities_independently", |t| {
        let is_dropped = t.attention_dropout(F32, [2, 400, 250], 0.5, None).eq(0);
        averages(t, t.attention_dropout(F32, [2, 400, 250], 0.1, None), 1.0, 1.0 / 3.0);
        // Without the hash, the four corners of a rectangle would always have an even number dropped.
        let in_row = is_dropped ^ is_dropped.roll(2, 1);
        let neighbours = [0, 1].map(|axis| is_dropped ^ is_dropped.roll(axis, 1));
        let corners = in_row ^ in_row.roll(1, 1);
        neighbours.into_iter().chain([in_row, corners]).for_each(|parity| averages(t, parity, 0.5, 0.75));
    });
    s.case("have_their_distributions", |t| {
        for dtype in [F32, F64] {
            let normal = (t.normal(dtype, [DRAWS], 3, 2) - 3) / 2;
            averages(t, normal, 0.0, 1.0);
            averages(t, normal.square(), 1.0, 2f64.sqrt());
            averages(t, normal.abs().lt(1), 0.682_689, 0.47);
        }
        let half = t.uniform(BF16, [DRAWS], -1, 1);
        t.equals((half.ge(-1) & half.lt(1)).all(..), [true]);
        averages(t, t.integers(U8, [DRAWS], 250, 256).eq(255), 1.0 / 6.0, 0.38);
        averages(t, t.ones(F16, [DRAWS]).dropout(0.75), 1.0, 3f64.sqrt());
    });
    s.case("classes_and_gamma_draws_have_their_distributions", |t| {
        let classes = t.list(F32, [1.0, 0.0, 3.0]).log().broadcast_to([DRAWS, 3]).categorical();
        averages(t, classes.eq(2), 0.75, 0.44);
        t.equals(classes.eq(1).any(..), [false]);
        let shapes = [0.3, 1.0, 7.5];
        let concentrations = t.list(F32, shapes).broadcast_to([DRAWS / 10, 3]);
        let drawn = concentrations.gamma();
        // The mean is the concentration, so its slope is 1.
        let slopes = drawn.sum(..).grad(concentrations);
        for (at, shape) in shapes.into_iter().enumerate() {
            let fewer = 10f64.sqrt();
            averages(t, drawn.at(1, at), shape, shape.sqrt() * fewer);
            averages(t, (drawn.at(1, at) - shape).square(), shape, (2.0 * shape * shape + 6.0 * shape).sqrt() * fewer);
            averages(t, slopes.at(1, at), 1.0, 1.5 * fewer);
        }
    });
    s.case("every_device_draws_the_same", |t| {
        t.seed(-5);
        let shape = (t.size("rows"), t.size("columns"));
        t.as_on_cpu(t.uniform(F32, shape, 0, 1).t(), Exact);
        t.as_on_cpu(t.uniform(F64, shape, 0, 1), Exact);
        t.as_on_cpu(t.integers(I64, shape, -(1i64 << 61), 1i64 << 61), Exact);
        [(3, 8), (5, 7), (0, 1)].into_iter().for_each(|(rows, columns)| t.at([("rows", rows), ("columns", columns)]));
    });
    s.case("dropout_at_its_extremes", |t| {
        let x = t.list(F32, [1, 2, 3]);
        t.equals(x.dropout(1), [0, 0, 0]);
        t.equals(x.dropout(t.data(F32, &[], [1])), [0, 0, 0]);
        t.equals(x.dropout(t.data(F32, &[], [0])), [1, 2, 3]);
    });
    s.case("each_iteration_draws_anew", |t| {
        let [draws] = t.repeat(2, |outer| {
            let [draws] = t.repeat(3, |inner| [inner.collect(t.integers(I64, [2], 0, i64::MAX), 0)]);
            [outer.collect(draws, 0)]
        });
        t.equals(draws.reshape([-1, 1]).eq(draws.flatten()).sum(..), [12]);
        t.as_on_cpu(draws, Exact);
    });
    s.case("a_gradient_sees_the_same_draw", |t| {
        let x = t.filled(F32, &[64], 1);
        let [looped] = t.repeat(Loop::times(9).recompute(true), |step| {
            let h = step.carry(x);
            step.next(h, h.dropout(0.5) + h);
            [step.last(h)]
        });
        for y in [x.dropout(0.5), x.dropout(0.5).recomputed_from([x]), looped] {
            t.equals(y.sum(..).grad(x).eq(y).all(..) & y.ne(y.roll(0, 1)).any(..), [true]);
        }
    });
    s.program(
        "each_run_draws_anew_until_its_state_is_set_back",
        |g| g.output("y", g.uniform(F32, [8], 0, 1)),
        |device, g| {
            let mut program = device.compile(g)?;
            let first = program.run(NO_INPUTS)?.take("y")?;
            let state = program.get(Graph::RANDOM_STATE)?;
            let second = program.run(NO_INPUTS)?.take("y")?;
            program.set(Graph::RANDOM_STATE, &state)?;
            ensure!(first != second && program.run(NO_INPUTS)?["y"] == second);
            Ok(())
        },
    );
}
