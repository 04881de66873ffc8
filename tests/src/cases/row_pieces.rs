//! Chains of row-wise work whose intermediates are too large to hold whole. These are large for `emulated`'s cache.

use anyhow::ensure;
use symfuse::prelude::*;
use symfuse::{Shape, Sizes, Target};

use crate::case::Case;
use crate::suite::Suite;

const CLASSES: usize = 1003;

/// The loss of a linear layer on `rows`, and its gradients.
fn classify<'g>(t: &Case<'g>, dtype: DType, rows: Shape, loss: ClassLoss<'g>) {
    let x = t.random(dtype, Shape::from_iter(rows.iter().cloned().chain([8.into()])));
    let (w, b) = (t.random(F32, [CLASSES, 8]), t.random(F32, [CLASSES]));
    let labels = t.random(I64, rows).range(0, CLASSES as f64);
    let loss = x.linear(w.cast(dtype), b.cast(dtype)).cast(F32).cross_entropy_with(labels, loss).sum(..);
    loss.grads(vec![x, w, b]).into_iter().chain([loss]).for_each(|y| t.is_right(y));
}

pub fn cases(s: &mut Suite) {
    s.case("a_classifier_and_its_gradients", |t| classify(t, F32, [601].into(), ClassLoss::new()));
    s.case("sequences_in_halves", |t| {
        classify(t, BF16, [3, 201].into(), ClassLoss::new().ignore_index(7).label_smoothing(0.1));
    });
    s.case("fewer_rows_than_pieces", |t| {
        let rows = t.size("rows").hint(600);
        classify(t, F32, [rows].into(), ClassLoss::new().reduction(Reduction::None));
        [0, 1, 300].into_iter().for_each(|rows| t.at([("rows", rows)]));
    });
    s.case("a_gated_hidden_layer", |t| {
        let x = t.random(F32, [400, 80]);
        let [gate, up] = [(); 2].map(|()| x.matmul(t.random(F32, [80, 632])));
        t.is_right((gate.silu() * up).matmul(t.random(F32, [632, 80])));
    });
    s.case("rows_that_need_all_the_others", |t| {
        let scores = t.random(F32, [520, 40]).matmul(t.random(F32, [40, 600]) * 0.1);
        t.is_right((scores - scores.mean_keepdims(0)).square().sum(1));
        t.is_right((scores.exp().sum(1) / scores.sum(1).max(..)).unsqueeze(1) * scores.narrow(1, 0, 2));
    });
    s.case("a_thin_matmul_that_is_never_stored_stays_whole", |t| {
        let points = t.random(F32, (t.size("n").hint(1 << 22), 16));
        t.is_right(points.matmul(t.random(F32, [16, 64])).max(1));
        t.launches(1);
        t.at([("n", 70)]);
    });
    s.add("a_language_model_never_holds_its_logits", |_| {
        let g = Graph::new();
        let (x, w) = (g.input("x", BF16, [16, 1024, 768]), g.input("w", BF16, [50_304, 768]));
        let loss = x.linear(w, None).cast(F32).cross_entropy(g.input("labels", I64, [16, 1024]));
        loss.grads(vec![x, w]).into_iter().chain([loss]).enumerate().for_each(|(at, y)| g.output(format!("y{at}"), y));
        let plan = symfuse::explain(&g, &Options::default(), &Target::typical(90)?, &Sizes::new())?;
        ensure!(plan.arena_bytes < 16 * 1024 * 50_304, "{plan}");
        Ok(())
    })
    .too_large_for(&["cpu", "emulated", "cuda"]);
    s.add("no_piece_is_cut_again", |_| {
        let launches = |points: usize| {
            let g = Graph::new();
            let x = g.input("x", BF16, [points, 256]);
            g.output("y", x.matmul(g.input("centres", BF16, [256, points])).tanh().sum(1));
            symfuse::explain(&g, &Options::default(), &Target::typical(90)?, &Sizes::new()).map(|plan| plan.launches)
        };
        let counts = [launches(1 << 17)?, launches(1 << 21)?];
        ensure!(counts[0] >= 64 && counts[1] <= counts[0], "{counts:?} launches");
        Ok(())
    })
    .too_large_for(&["cpu", "emulated", "cuda"]);
}
