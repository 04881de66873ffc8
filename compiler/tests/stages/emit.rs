//! Snapshots of one kernel of each skeleton, so that a change in the CUDA shows in review.

use symfuse_compiler::Explanation;
use symfuse_compiler::dtype::DType::*;

use crate::explain;

/// The kernels, without the hashes in their names, which would only repeat that the text has changed.
fn cuda(report: Explanation) -> String {
    let unhashed = |name: &str| name.rsplit_once('_').unwrap().0.to_string();
    report.sources.iter().map(|it| it.text.replace(&it.name, &unhashed(&it.name))).collect::<Vec<_>>().join("\n")
}

#[test]
fn map() {
    let source = cuda(explain(|g| {
        let x = g.input("x", BF16, (g.size("rows"), 8192));
        [(x + g.weight("b", BF16, [8192])).gelu_tanh() + g.input("r", BF16, x.shape())]
    }));
    insta::assert_snapshot!(source);
}

#[test]
fn map_over_a_concat() {
    let source = cuda(explain(|g| {
        let [cos, sin] = ["cos", "sin"].map(|name| g.input(name, F32, [4096, 64]));
        let [a, b] = g.input("q", BF16, [8, 4096, 32, 128]).transpose(1, 2).cast(F32).chunk(-1);
        [g.concat([a * cos - b * sin, b * cos + a * sin], -1).cast(BF16)]
    }));
    insta::assert_snapshot!(source);
}

#[test]
fn maps_side_by_side() {
    let mut report = explain(|g| [g.input("a", F32, [48, 64]).exp().matmul(g.input("b", F32, [64, 40]).sin())]);
    report.sources.truncate(1);
    insta::assert_snapshot!(cuda(report));
}

#[test]
fn row_reduction() {
    let source = cuda(explain(|g| {
        let h = g.input("x", BF16, [32768, 4096]) + g.input("r", BF16, [32768, 4096]);
        [h, h.rms_norm(g.weight("w", BF16, [4096]), 1e-5)]
    }));
    insta::assert_snapshot!(source);
}

#[test]
fn split_column_reduction() {
    let source = cuda(explain(|g| [g.input("x", F32, [65536, 256]).mean(0)]));
    insta::assert_snapshot!(source);
}

#[test]
fn matmul() {
    let source = cuda(explain(|g| {
        [g.input("x", F32, (g.size("batch"), 96)).linear(g.weight("w", F32, [10, 96]), g.weight("b", F32, [10])).relu()]
    }));
    insta::assert_snapshot!(source);
}

#[test]
fn names_never_reach_the_source() {
    let name = "*/\"\n{{ evil";
    let source = cuda(explain(|g| [g.input(name, F32, [g.size("größe")]).exp().named(name)]));
    assert!(source.is_ascii() && !source.contains("evil"), "{source}");
}
