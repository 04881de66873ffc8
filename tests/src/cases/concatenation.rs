//! Concats whose pieces are written in place.

use symfuse::prelude::*;

use crate::suite::Suite;

pub fn cases(s: &mut Suite) {
    s.twins("branches_write_their_own_slices", |t| {
        let rows = t.size("rows").hint(70);
        let [x, y] = [(); 2].map(|()| t.random(BF16, (rows, 32)));
        let branches = [x.matmul(t.random(BF16, [32, 24])).relu(), y.matmul(t.random(BF16, [32, 40])).tanh()];
        t.is_right(t.concat(branches, 1));
        t.launches(2);
        t.at([("rows", 70)]);
        t.at([("rows", 1)]);
    });
    s.case("slices_without_rows", |t| {
        let x = t.random(BF16, (t.size("rows").hint(70), 32));
        t.is_right(t.concat([x.matmul(t.random(BF16, [32, 24])).relu(), x.softmax(-1)], 1));
        t.at([("rows", 0)]);
    });
    s.twins("a_dense_block_copies_only_its_input", |t| {
        let mut layers = vec![t.random(F16, [50, 16])];
        for layer in 0..6 {
            layers.push(t.concat(layers.clone(), 1).matmul(t.random(F16, [16 + 40 * layer, 40]) * 0.125).tanh());
        }
        t.is_right(t.concat(layers, 1));
    });
    s.case("pieces_that_are_repeated_or_wanted_elsewhere", |t| {
        let x = t.random(F32, [9, 33]);
        let [a, b, c] = [5, 7, 3].map(|columns| x.matmul(t.random(F32, [33, columns])).sin());
        let short = t.concat([a, b], 1).matmul(t.random(F32, [12, 2]));
        t.is_right(t.concat([a, b, a, short, a.exp(), c, x], 1));
        t.is_right(t.concat([b, c, b, b, b], 1).sum(0));
        t.is_right(c);
    });
    s.case("in_a_variable_and_under_a_gradient", |t| {
        let (x, w) = (t.random(F32, [6, 40]), t.random(F32, [40, 4]));
        let joined = t.concat([x.matmul(w).tanh(), x.square().matmul(w).sin()], 0);
        t.is_right(joined.matmul(w.t()).sin().sum(..).grad(w));
        let state = t.variable("state", F32, [12, 4]).init(Init::Ones);
        t.update(state, t.concat([state.slice(0, 6..).matmul(w.slice(0, ..4)).tanh(), x.matmul(w)], 0));
    });
}
