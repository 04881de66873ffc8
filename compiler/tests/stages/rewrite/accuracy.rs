//! By default a rewritten graph is as accurate as the written one, and pays the true price of that.

use symfuse_compiler::array::Array;
use symfuse_compiler::compile;
use symfuse_compiler::cost::Costs;
use symfuse_compiler::differentiate::differentiate;
use symfuse_compiler::dtype::DType::{self, *};
use symfuse_compiler::graph::Conv;
use symfuse_compiler::ir::{Core, Init, Source};
use symfuse_compiler::options::Options;
use symfuse_compiler::reference::evaluate;
use symfuse_compiler::rewrite::{Rewrites, rewrite};
use symfuse_compiler::size::Sizes;
use symfuse_compiler::target::Target;

use super::rules;
use super::spellings::{CHEAPER, Form};
use super::table::{assert_none, built, slow_target};
use crate::{explain, explain_with, graph};

fn rewritten(core: &Core, reassociate: bool) -> Core {
    let mut options = Options::default();
    options.reassociate = reassociate;
    let costs = Costs { target: &slow_target(), sizes: &Sizes::new(), options: &options };
    let simplify = |core: &Core| rewrite(core, costs, &mut Rewrites::new()).unwrap();
    simplify(&differentiate(&simplify(core)).unwrap())
}

fn values(core: &Core, sources: &[Array]) -> Option<Vec<f64>> {
    let result = evaluate(core, &Sizes::new(), sources).ok()?.outputs.remove(0);
    Some(result.scalars().map(|it| it.number().to_f64()).collect())
}

fn distance(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f64>().sqrt()
}

/// How often, over data of several magnitudes, rewriting makes `form` more than three times less accurate.
fn losses(form: Form, dtype: DType, reassociate: bool) -> usize {
    let [Ok(written), Ok(exact)] = [dtype, F64].map(|dtype| built(form, dtype, Some([24, 2])).core()) else { return 0 };
    let changed = rewritten(&written, reassociate);
    let [written, exact] = [written, exact].map(|core| differentiate(&core).unwrap());
    let large: f64 = if dtype == F16 { 1e3 } else { 1e25 };
    let loses = |&seed: &u64| {
        // Each tensor is tiny, huge or near 1, and may be offset by many times its spread.
        let draw = |(nth, source): (usize, &Source)| {
            let choice = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(5 * nth as u32 + 5);
            let (scale, offset) = match source.ty.dtype.is_float() {
                true => (large.powi((choice % 3) as i32 - 1), if choice % 5 < 2 { 30.0 } else { 0.0 }),
                false => (3.0, 0.0),
            };
            let init = Init::Uniform { low: (offset - 1.0) * scale, high: (offset + 1.0) * scale, seed };
            init.generate(&source.name, source.ty.dtype, &source.ty.shape.eval(&Sizes::new()).unwrap()).unwrap()
        };
        let sources: Vec<_> = written.interface.sources.iter().enumerate().map(draw).collect();
        let widen = |array: &Array| if array.dtype().is_float() { array.cast(F64).unwrap() } else { array.clone() };
        let wide: Vec<_> = sources.iter().map(widen).collect();
        let (Some(truth), Some(before)) = (values(&exact, &wide), values(&written, &sources)) else { return false };
        let allowed = 3.0 * distance(&before, &truth) + 1e-5 * distance(&truth, &vec![0.0; truth.len()]);
        let error = distance(&values(&changed, &sources).unwrap(), &truth);
        allowed.is_finite() && (error.is_nan() || error > allowed)
    };
    (1..=8).filter(loses).count()
}

#[test]
fn no_regrouping_loses_accuracy_unless_it_is_asked_for() {
    let rows =
        CHEAPER.iter().enumerate().flat_map(|(row, &(form, _))| [F16, BF16, F32].map(|dtype| (row, form, dtype)));
    assert!(rows.clone().any(|(_, form, dtype)| losses(form, dtype, true) > 0), "the data is too tame");
    assert_none(
        rows.filter(|&(_, form, dtype)| losses(form, dtype, false) > 0)
            .map(|(row, _, dtype)| format!("row {row} in {dtype}")),
    );
}

#[test]
fn what_makes_no_new_values_is_done_in_any_dtype() {
    for dtype in [F16, F64] {
        let report = explain(|g| {
            let [a, b, c] = ["a", "b", "c"].map(|name| g.input(name, dtype, [2048, 2048]));
            let scaled = g.input("d", dtype, [2048]).diag().matmul(a);
            let picked = g.input("ids", I64, [2048]).one_hot(2048, dtype).matmul(a);
            [a.matmul(b).trace(), (a.matmul(c) * g.eye(dtype, 2048)).sum(..), b.matmul(c).at(0, 3), scaled, picked]
        });
        assert!(report.flops < 32 * 2048 * 2048, "{report}");
    }
}

#[test]
fn f64_keeps_its_order_but_integers_and_einsums_have_none() {
    let flops = |dtype, is_einsum| {
        let report = explain(|g| {
            let [a, b] = ["a", "b"].map(|name| g.input(name, dtype, [2048, 2048]));
            let x = g.input("x", dtype, [2048, 8]);
            [if is_einsum { g.einsum("ij,jk,kl->il", [a, b, x]) } else { a.matmul(b).matmul(x) }]
        });
        report.flops / (2 * 2048 * 2048)
    };
    assert_eq!(flops(F64, false), 2048 + 8);
    assert_eq!([flops(I32, false), flops(F64, true), flops(F32, true), flops(BF16, true)], [16; 4]);
}

#[test]
fn a_regrouping_is_taken_only_where_f64_is_quick_enough() {
    let is_regrouped = |dtype, arch| {
        let g = graph(|g| {
            let [a, b] = ["a", "b"].map(|name| g.input(name, dtype, [4096, 4096]));
            [a.matmul(b).matmul(g.input("x", dtype, [4096, 512]))]
        });
        let compiled = compile(&g.core().unwrap(), &Options::default(), &Target::typical(arch).unwrap()).unwrap();
        rules(&compiled.explain(&Sizes::new()).unwrap()).contains(&"reorder-products")
    };
    assert_eq!([is_regrouped(F32, 90), is_regrouped(F32, 89), is_regrouped(BF16, 90)], [true, false, false]);
}

#[test]
fn a_batch_norm_is_the_epilogue_of_its_convolution() {
    for dtype in [F16, BF16, F32] {
        let g = graph(|g| {
            let [mean, var, gain, bias] = ["mean", "var", "gain", "bias"].map(|name| g.weight(name, F32, [64]));
            let maps =
                g.input("x", dtype, [2, 32, 28, 28]).conv(g.weight("w", dtype, [64, 32, 3, 3]), None, Conv::new());
            [maps.batch_norm(mean, var, gain, bias, 1e-5).relu()]
        });
        let [kept, folded] = [false, true].map(|on| explain_with(&g, |options| options.reassociate = on));
        assert!(rules(&folded).contains(&"scale-weights") && !rules(&kept).contains(&"scale-weights"));
        assert_eq!((kept.launches, kept.arena_bytes), (folded.launches, folded.arena_bytes), "{kept}");
    }
}
