//! Sizes stay small, however long the chain of operations that computes them.

use super::*;
use crate::dtype::DType::F32;
use crate::graph::Conv;
use crate::size::Size;

#[test]
fn a_slice_of_one_broadcasts_back_to_its_axis() {
    let g = Graph::new();
    let x = g.input("x", F32, [g.size("batch"), g.size("n")]);
    let parts = [x.slice(1, ..1), x.slice(1, -1..), x.slice(0, ..1).slice(1, ..1), x.slice(1, ..512)];
    for part in parts {
        assert_eq!([(x - part).shape(), (part * x).shape()], [x.shape(), x.shape()], "{part:?}");
    }
    assert_eq!((x.slice(1, 1..) - parts[0]).dim(1).to_string(), "max(0, n - 1)");
}

#[test]
fn cropped_residuals_keep_a_plain_length() {
    let g = Graph::new();
    let mut x = g.input("x", F32, (1, 2, g.size("t")));
    let w = g.weight("w", F32, [2, 2, 2]);
    for layer in 0..60 {
        let dilation = 1 << (layer % 6);
        x = x.slice(2, dilation..) + x.conv(w, None, Conv::new().dilation(dilation)).tanh();
    }
    g.output("y", x);
    assert_eq!(x.dim(2).to_string(), "t - 630");
    let constraints = reloaded(&g).core().unwrap().interface.constraints.len();
    assert!(constraints <= 60 * 20, "{constraints}");
}

#[test]
fn chains_of_slices_keep_a_short_length() {
    // Each gives the ends of its `k`th slice.
    let chains: [fn(i64) -> [i64; 2]; 4] =
        [|_| [1, i64::MAX], |_| [0, -1], |k| [k - 900, i64::MAX], |k| [1, 2000 - 3 * k]];
    for (ends, left) in chains.into_iter().zip([570, 570, 471, 570]) {
        let g = Graph::new();
        let x = (0..430).map(ends).fold(g.input("x", F32, [g.size("n")]), |x, [start, stop]| match stop {
            i64::MAX => x.slice(0, start..),
            _ => x.slice(0, start..stop),
        });
        let length = Size::from(x.dim(0));
        assert!(g.check().is_ok() && length.weight() <= 5, "{length}");
        assert_eq!([0, 1000].map(|n| length.eval(&[("n".into(), n)].into())), [Some(0), Some(left)]);
    }
}

/// Solving afresh for each of them would take cubic time.
#[test]
fn the_most_named_sizes_get_their_hints_in_one_pass() {
    let g = Graph::new();
    let sizes: Vec<_> = (0..4096).map(|at| g.size(format!("n{at:04}")).hint(3)).collect();
    g.output("y", g.input("x", F32, [sizes[0] + sizes[1]]));
    let interface = g.core().unwrap().interface;
    let shapes = [(SourceId::new(0), &[10][..])];
    let hints = interface.needed_hints(&Sizes::new(), &shapes).unwrap();
    assert_eq!((hints.len(), interface.bind(&hints, &shapes).unwrap()["n0001"]), (4095, 7));
}
