//! Identities of the elementwise functions.

use crate::dtype::DType;
use crate::ir::Kind;
use crate::rewrite::rule::{Form, Rule, Site, function, rule};
use crate::scalar::{Func, Scalar};

pub fn rules() -> Vec<Rule> {
    vec![
        // For a float, only -0 is the identity of addition: -0 + 0 is 0.
        rule("add-zero", "(add ?x ?-0)", "?x"),
        rule("sub-zero", "(sub ?x ?0)", "?x"),
        rule("mul-one", "(mul ?x ?1)", "?x"),
        rule("div-one", "(div ?x ?1)", "?x"),
        rule("mul-zero", "(mul ?x ?0)", "?0").on(DType::is_integer),
        rule("sub-self", "(sub ?x ?x)", "?0").on(DType::is_integer),
        rule("neg-neg", "(neg (neg ?x))", "?x"),
        rule("not-not", "(not (not ?x))", "?x"),
        rule("add-neg", "(add ?x (neg ?y))", "(sub ?x ?y)"),
        rule("sub-neg", "(sub ?x (neg ?y))", "(add ?x ?y)"),
        rule("and-true", "(and ?x ?1)", "?x").on(|dtype| dtype == DType::Bool),
        rule("or-false", "(or ?x ?0)", "?x"),
        rule("max-self", "(max ?x ?x)", "?x"),
        rule("min-self", "(min ?x ?x)", "?x"),
        rule("pow-zero", "(pow ?x ?0)", "?1"),
        rule("pow-one", "(pow ?x ?1)", "?x"),
        rule("pow-two", "(pow ?x ?2)", "(mul ?x ?x)"),
        rule("pow-three", "(pow ?x ?3)", "(mul (mul ?x ?x) ?x)"),
        rule("pow-four", "(pow ?x ?4)", "(mul (mul ?x ?x) (mul ?x ?x))"),
        rule("pow-minus-one", "(pow ?x ?-1)", "(div ?1 ?x)").on(DType::is_float),
        rule("pow-half", "(pow ?x ?0.5)", "(sqrt ?x)").inexact(),
        rule("pow-minus-half", "(pow ?x ?-0.5)", "(rsqrt ?x)").inexact(),
        rule("pow-three-halves", "(pow ?x ?1.5)", "(mul ?x (sqrt ?x))").inexact(),
        rule("pow-minus-three-halves", "(pow ?x ?-1.5)", "(mul (mul (rsqrt ?x) (rsqrt ?x)) (rsqrt ?x))").inexact(),
        rule("rsqrt", "(div ?1 (sqrt ?x))", "(rsqrt ?x)"),
        rule("select-true", "(select ?1 ?x ?y)", "?x"),
        rule("select-false", "(select ?0 ?x ?y)", "?y"),
        rule("select-same", "(select ?c ?x ?x)", "?x"),
        rule("select-not", "(select (not ?c) ?x ?y)", "(select ?c ?y ?x)"),
        function("div-power-of-two", div_power_of_two),
        function("cast-to-same", cast_to_same),
        function("cast-through-wider", cast_through_wider),
    ]
}

/// `x / c` is `x * (1 / c)` only if the reciprocal is exact.
fn div_power_of_two(site: Site<'_>) -> Option<Form> {
    let Kind::Map(Func::Div) = site.kind else { return None };
    let divisor = site.arg(1).fill?.number().to_f64();
    let reciprocal = Scalar::new(site.ty.dtype, 1.0 / divisor);
    let is_power_of_two = divisor.is_normal() && divisor.to_bits() << 12 == 0;
    (site.ty.dtype.is_float() && is_power_of_two && reciprocal.number().to_f64() * divisor == 1.0)
        .then(|| Form::node(Kind::Map(Func::Mul), [site.args[0].into(), Form::fill(reciprocal, site.ty)]))
}

fn cast_to_same(site: Site<'_>) -> Option<Form> {
    (matches!(site.kind, Kind::Map(Func::Cast(_))) && site.arg(0).ty == *site.ty).then(|| site.args[0].into())
}

/// A float that was widened on the way can be cast directly.
fn cast_through_wider(site: Site<'_>) -> Option<Form> {
    let Kind::Map(Func::Cast(_)) = site.kind else { return None };
    site.find(0, |kind, args| {
        let Kind::Map(Func::Cast(wide)) = kind else { return None };
        let narrow = site.egraph[args[0]].data.ty.dtype;
        let is_lossless = narrow.is_float() && wide.is_float() && narrow.bytes() < wide.bytes();
        is_lossless.then(|| Form::node(site.kind.clone(), [args[0]]))
    })
}
