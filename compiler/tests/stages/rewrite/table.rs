//! Puts every spelling to two tests: its counts at full size, and its values against the reference at small ones.

use std::cell::Cell;
use std::collections::BTreeSet;

use symfuse_compiler::Explanation;
use symfuse_compiler::array::Array;
use symfuse_compiler::cost::Costs;
use symfuse_compiler::differentiate::differentiate;
use symfuse_compiler::dtype::DType::{self, *};
use symfuse_compiler::graph::Graph;
use symfuse_compiler::ir::{Core, Init, Source};
use symfuse_compiler::options::Options;
use symfuse_compiler::passes::{self, Prepacked};
use symfuse_compiler::reference::evaluate;
use symfuse_compiler::rewrite::{Rewrites, rewrite, rule_names};
use symfuse_compiler::size::{Size, Sizes};
use symfuse_compiler::target::Target;

use super::rules;
use super::spellings::{CHEAPER, Form, IDENTITIES, LEFT_ALONE, Maker, RECOGNISED, RECOGNISED_IN_FLOATS};
use crate::explain_with;

const AWKWARD: [f64; 12] =
    [0.0, -0.0, 1.0, -1.0, 0.3, -7.5, 1e-30, 3e4, -1e38, f64::INFINITY, -f64::INFINITY, f64::NAN];

/// The graph of `form`, at the given long and short sizes or else at symbolic ones.
pub fn built(form: Form, dtype: DType, sizes: Option<[u64; 2]>) -> Graph {
    let g = Graph::new();
    let symbols = || [g.size("n").hint(2048).into(), g.size("r").hint(8).into()];
    let [n, r]: [Size; 2] = sizes.map_or_else(symbols, |sizes| sizes.map(Size::from));
    g.output("y", form(&Maker { g: &g, n, r, dtype, made: Cell::new(0) }));
    g
}

/// The plan with every rule at its freest, or with none.
fn report(form: Form, dtype: DType, rewrite: bool) -> Explanation {
    explain_with(&built(form, dtype, Some([2048, 8])), |options| {
        (options.rewrite, options.reassociate) = (rewrite, true)
    })
}

pub fn assert_none(failures: impl Iterator<Item = String>) {
    let failures: Vec<_> = failures.collect();
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
}

#[test]
fn each_costs_what_the_form_by_hand_does() {
    assert_none(CHEAPER.iter().enumerate().filter_map(|(row, &(written, by_hand))| {
        let (got, wanted) = (report(written, F32, true), report(by_hand, F32, false));
        let counts = |it: &Explanation| [it.flops, it.launches as u64, it.arena_bytes];
        let is_near = counts(&got).iter().zip(counts(&wanted)).all(|(got, wanted)| 4 * got <= 5 * wanted);
        (!is_near).then(|| format!("row {row} by hand: {}\n{got}", wanted.summary()))
    }));
}

#[test]
fn only_factoring_needs_the_option_to_save_arithmetic() {
    assert_none(CHEAPER.iter().enumerate().filter_map(|(row, &(written, _))| {
        let wanted = report(written, F32, true);
        let got = explain_with(&built(written, F32, Some([2048, 8])), |_| ());
        let is_factored = rules(&wanted).contains(&"factor-product");
        assert!(!rules(&got).contains(&"factor-product"), "{got}");
        // Converting a matrix to `f64` is a flop for each element.
        let allowed = 2 * wanted.flops + 4 * 2048 * 2048;
        (got.flops > allowed && !is_factored).then(|| format!("row {row}: {}\n{got}", wanted.summary()))
    }));
}

#[test]
fn halves_save_as_much_arithmetic() {
    assert_none(CHEAPER.iter().enumerate().filter_map(|(row, &(written, by_hand))| {
        built(written, BF16, None).check().ok()?;
        let (got, wanted) = (report(written, BF16, true), report(by_hand, BF16, false));
        (got.flops > 4 * wanted.flops).then(|| format!("row {row} by hand: {}\n{got}", wanted.summary()))
    }));
}

#[test]
fn symbolic_sizes_save_as_much_arithmetic() {
    assert_none(CHEAPER.iter().enumerate().filter_map(|(row, &(written, _))| {
        let (got, wanted) = (
            explain_with(&built(written, F32, None), |options| options.reassociate = true),
            report(written, F32, true),
        );
        // A gather in the place of one-hot rows needs a table that is known not to be empty.
        let is_one_hot = got.steps.iter().flat_map(|step| &step.operations).any(|origin| origin.op == "one_hot");
        (4 * got.flops > 5 * wanted.flops && !is_one_hot).then(|| format!("row {row}: {}\n{got}", wanted.summary()))
    }));
}

#[test]
fn patterns_are_recognised_through_views_and_casts() {
    let rows = RECOGNISED.iter().enumerate().flat_map(|row| [(row, F32), (row, BF16)]);
    let rows = rows.chain(RECOGNISED_IN_FLOATS.iter().enumerate().map(|row| (row, F32)));
    assert_none(rows.filter_map(|((row, &(written, rule)), dtype)| {
        let got = report(written, dtype, true);
        (!rules(&got).contains(&rule)).then(|| format!("row {row} in {dtype} lacks {rule}:\n{got}"))
    }));
}

#[test]
fn lookalikes_are_left_alone() {
    let is_wide =
        |rule: &&str| !["fold-fill", "div-power-of-two", "map-before-broadcast", "view-of-iota"].contains(rule);
    assert_none(LEFT_ALONE.iter().enumerate().filter_map(|(row, &written)| {
        let got = report(written, F32, true);
        rules(&got).iter().any(is_wide).then(|| format!("row {row}:\n{got}"))
    }));
}

/// On so slow a GPU launches count for nothing, and small tensors are rewritten as large ones are.
pub fn slow_target() -> Target {
    let mut target = Target::typical(90).unwrap();
    target.bandwidth /= 1e7;
    target.flops /= 1e7;
    target
}

/// Evaluates graphs before and after rewriting, and keeps the names of the rules that it has seen at work.
#[derive(Default)]
struct Judge {
    rewrites: Rewrites,
    failures: Vec<String>,
}

impl Judge {
    fn compare(
        &mut self,
        label: &str,
        g: &Graph,
        strict: bool,
        runs: &[Sizes],
        data: impl Fn(&Source, &[usize]) -> Array,
    ) {
        let (core, target) = (g.core().unwrap(), slow_target());
        let mut options = Options::default();
        (options.strict, options.reassociate) = (strict, true);
        let costs = Costs { target: &target, sizes: &core.interface.hints(), options: &options };
        let mut simplify = |core: &Core| rewrite(core, costs, &mut self.rewrites).unwrap();
        let rewritten = simplify(&core);
        let whole = simplify(&differentiate(&rewritten).unwrap());
        let Prepacked { run, once } = passes::run(whole, costs).unwrap();
        let core = differentiate(&core).unwrap();
        for sizes in runs {
            let outputs = |core: &Core, sources: &[Array]| evaluate(core, sizes, sources).unwrap().outputs;
            let mut sources: Vec<_> =
                core.interface.sources.iter().map(|it| data(it, &it.ty.shape.eval(sizes).unwrap())).collect();
            // Only a factorisation fails, and only on data that is spoilt.
            let Ok(wanted) = evaluate(&core, sizes, &sources).map(|mut it| it.outputs.remove(0)) else {
                assert!(strict, "{label}");
                continue;
            };
            sources.extend(once.iter().flat_map(|once| outputs(once, &sources)).collect::<Vec<_>>());
            let got = outputs(&run, &sources).remove(0);
            let pairs = got.scalars().zip(wanted.scalars()).map(|(a, b)| (a.number().to_f64(), b.number().to_f64()));
            let largest = wanted.scalars().map(|it| it.number().to_f64().abs()).fold(0.0, f64::max);
            let differs =
                |&(a, b): &(f64, f64)| match (a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan()), strict) {
                    (true, _) => false,
                    (false, true) => !(b.is_normal() && (a / b - 1.0).abs() < 1e-6),
                    (false, false) => (a - b).is_nan() || (a - b).abs() > 1e-9 * largest.max(1e-3),
                };
            let wrong = pairs.into_iter().find(differs);
            self.failures.extend(wrong.map(|pair| format!("{label} at {sizes:?} gives {pair:?}:\n{core}\n{run}")));
        }
    }
}

fn random(source: &Source, shape: &[usize]) -> Array {
    let (low, high) = if source.ty.dtype.is_float() { (-1.0, 1.0) } else { (-3.0, 3.0) };
    Init::Uniform { low, high, seed: 1 }.generate(&source.name, source.ty.dtype, shape).unwrap()
}

/// Random data in which one element is an infinity or a NaN.
fn spoilt(source: &Source, shape: &[usize]) -> Array {
    let (clean, nth) = (random(source, shape), source.name.parse::<usize>().unwrap());
    let is_spoilt = |at: usize| source.ty.dtype.is_float() && at == 5 * nth + 3;
    let values = clean
        .scalars()
        .enumerate()
        .map(|(at, it)| if is_spoilt(at) { AWKWARD[9 + nth % 3].into() } else { it.number() });
    Array::from_numbers(source.ty.dtype, shape, values).unwrap()
}

#[test]
fn every_rule_agrees_with_the_reference() {
    let mut judge = Judge::default();
    let forms = CHEAPER
        .iter()
        .map(|row| row.0)
        .chain(RECOGNISED.iter().chain(RECOGNISED_IN_FLOATS).map(|row| row.0))
        .chain(LEFT_ALONE.iter().copied());
    for (row, form) in forms.enumerate() {
        let (label, [n, r]) = (format!("form {row}"), [13 + row as u64 * 7 % 11, 1 + row as u64 % 3]);
        let runs = [[n - 8, r + 1], [3, 1], [4, 7]].map(|[n, r]| Sizes::from([("n".into(), n), ("r".into(), r)]));
        judge.compare(&label, &built(form, F64, None), false, &runs, random);
        judge.compare(&label, &built(form, F64, Some([n, r])), false, &[Sizes::new()], random);
        judge.compare(&label, &built(form, F64, Some([n, r])), true, &[Sizes::new()], spoilt);
    }
    for (row, identity) in IDENTITIES.iter().enumerate() {
        let awkward = |source: &Source, shape: &[usize]| Array::from_numbers(source.ty.dtype, shape, AWKWARD).unwrap();
        let [wide, narrow] = [F64, F32].map(|dtype| crate::graph(|g| [identity(g.input("x", dtype, [AWKWARD.len()]))]));
        judge.compare(&format!("identity {row}"), &narrow, true, &[Sizes::new()], awkward);
        judge.compare(&format!("identity {row}"), &wide, false, &[Sizes::new()], random);
    }
    let unused: BTreeSet<_> =
        rule_names().map(|(name, _)| name).filter(|name| !judge.rewrites.contains_key(name)).collect();
    assert_none(judge.failures.into_iter().chain(unused.iter().map(|name| format!("no spelling uses {name}"))));
}
