mod accuracy;
mod spellings;
mod table;

use std::collections::BTreeSet;
use std::ops::Mul;

use symfuse_compiler::Explanation;
use symfuse_compiler::dtype::DType::*;
use symfuse_compiler::graph::{Conv, Graph, Tensor};
use symfuse_compiler::rewrite::rule_names;

use crate::{explain, explain_with, graph};

fn rules(report: &Explanation) -> Vec<&str> {
    report.rewrites.iter().map(|used| used.rule).collect()
}

#[test]
fn a_chain_of_products_takes_its_cheapest_order_unless_strict() {
    let g = graph(|g| {
        let [a, b] = ["a", "b"].map(|name| g.input(name, F32, [2048, 2048]));
        [a.matmul(b).matmul(g.input("x", F32, [2048, 8]))]
    });
    let cheapest = 2 * 2 * 2048 * 2048 * 8;
    assert_eq!(explain_with(&g, |options| options.reassociate = true).flops, cheapest);
    // By default there are conversions to `f64` too.
    assert!(explain_with(&g, |_| ()).flops < cheapest + 3 * 2048 * 2048);
    for reassociate in [false, true] {
        let report = explain_with(&g, |options| (options.strict, options.reassociate) = (true, reassociate));
        assert_eq!(report.flops, 2 * 2048 * 2048 * (2048 + 8));
    }
}

#[test]
fn a_product_that_is_needed_anyway_is_counted_once() {
    let report = explain(|g| {
        let ab = g.input("a", F32, [2048, 2048]).matmul(g.input("b", F32, [2048, 2048]));
        [ab, ab.matmul(g.input("x", F32, [2048, 8]))]
    });
    assert_eq!(report.flops, 2 * 2048 * 2048 * (2048 + 8));
}

#[test]
fn users_of_a_costly_product_leave_it_together() {
    let g = graph(|g| {
        let ab = g.input("a", F32, [2048, 2048]).matmul(g.input("b", F32, [2048, 2048]));
        ["x", "y"].map(|name| ab.matmul(g.input(name, F32, [2048, 8])))
    });
    assert_eq!(explain_with(&g, |options| options.reassociate = true).flops, 4 * 2 * 2048 * 2048 * 8);
    assert!(explain_with(&g, |_| ()).flops < 5 * 2 * 2048 * 2048 * 8);
}

#[test]
fn siblings_merge_with_their_biases_when_the_rows_are_symbolic() {
    let report = explain(|g| {
        let x = g.input("x", F16, (g.size("batch").hint(64), g.size("length").hint(128), 256));
        let [q, k, v] =
            ["q", "k", "v"].map(|it| x.linear(g.weight(it, F16, [64, 256]), g.weight(format!("{it}_bias"), F16, [64])));
        [q.attention(k, v)]
    });
    assert_eq!(report.launches, 2, "{report}");
}

#[test]
fn a_depthwise_convolution_stays_a_sum_over_its_taps() {
    for (dtype, side) in [(F32, 7), (F16, 3)] {
        let report = explain(|g| {
            let (x, taps) = (
                g.input("x", dtype, [32, 56, 56, 96]).permute([0, 3, 1, 2]),
                g.weight("taps", dtype, [96, 1, side, side]),
            );
            [x.conv(taps, None, Conv::new().padding(side / 2).groups(96)).permute([0, 2, 3, 1])]
        });
        assert_eq!((report.launches, report.arena_bytes), (1, 0));
    }
}

#[test]
fn identities_fire_in_either_order_and_only_where_they_are_exact() {
    let report = explain(|g| [(1.0 * g.input("x", F32, [100])).exp()]);
    assert_eq!((rules(&report), report.flops), (vec!["mul-one"], 100));
    let report = explain(|g| [(g.input("x", F32, [100]) + 0.0) * 0.0]);
    assert_eq!((rules(&report), report.flops), (vec![], 200));
    assert_eq!(explain(|g| [(g.input("x", I32, [100]) + 0).mul(0)]).flops, 0);
}

#[test]
fn a_stable_form_replaces_the_naive_one() {
    assert_eq!(rules(&explain(|g| [(g.input("x", F32, [100]) + 1.0).log()])), ["log1p"]);
}

#[test]
fn a_deep_residual_network_is_not_overpriced() {
    let report = explain(|g| [(0..200).fold(g.input("x", F32, [8]), |x, _| x + x.sin() * 1.0)]);
    assert_eq!(report.flops, 200 * 2 * 8);
}

#[test]
fn a_rule_reports_what_it_saved() {
    let report = explain(|g| [g.input("a", F32, [2048, 2048]).matmul(g.input("b", F32, [2048, 2048])).trace()]);
    let [used] = &report.rewrites[..] else { panic!("{report}") };
    // The product alone takes 2 * 2048^3 flops at 67 TFLOP/s.
    assert!((200.0..300.0).contains(&used.saved_microseconds), "{report}");
}

#[test]
fn siblings_and_their_biases_become_one_product_whose_weights_are_joined_once() {
    let report = explain(|g| {
        let x = g.input("x", BF16, [2, 4, 64]);
        let layer = |name: &str| x.linear(g.weight(name, BF16, [64, 64]), g.weight(format!("{name}.b"), BF16, [64]));
        ["q", "k", "v"].map(|name| layer(name).max(1))
    });
    let products = report.steps.iter().filter(|step| step.flops >= 2 * 8 * 64 * 64);
    assert_eq!((products.count(), report.folded_bytes), (1, 3 * 2 * (64 * 64 + 64)), "{report}");
}

#[test]
fn weights_are_not_folded_where_that_is_free_or_would_grow_them() {
    let folded = |operand: for<'g> fn(Tensor<'g>) -> Tensor<'g>, dtype| {
        let g = Graph::new();
        let w = operand(g.weight("w", dtype, [1024, 1024]));
        g.output("y", g.input("x", w.dtype(), [8, 1024]).matmul(w));
        explain_with(&g, |_| ()).folded_bytes >> 20
    };
    assert_eq!(folded(|w| w.t(), F32), 0);
    assert_eq!(folded(|w| w.cast(F32), BF16), 0);
    // Codes are stored again along the inner axis, and no wider.
    assert_eq!(folded(|w| w.cast(F16).abs(), I8), 1);
    assert_eq!(folded(|w| w.cast(BF16), F32), 2);
    assert_eq!(folded(|w| w.matmul(w).t(), F32), 4);
}

#[test]
fn the_docs_list_the_rules_that_strict_turns_off() {
    let page = include_str!("../../../../docs/rewrites.md");
    let section = page.split("\n## ").find(|section| section.starts_with("Rules that `strict` turns off")).unwrap();
    let cells = section.lines().filter_map(|line| line.strip_prefix("| `")?.split(" |").next());
    let listed: BTreeSet<_> = cells.flat_map(|cell| cell.split(", ")).map(|name| name.trim_matches('`')).collect();
    assert_eq!(listed, rule_names().filter(|(_, is_exact)| !is_exact).map(|(name, _)| name).collect());
}
