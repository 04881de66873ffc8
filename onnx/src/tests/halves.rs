//! Operators whose intermediates would overflow or underflow in a half, where their results do not.

use symfuse_compiler::dtype::DType::{F16, U8};
use symfuse_compiler::options::Options;
use symfuse_compiler::target::Target;

use super::*;

fn filled(dtype: DType, shape: &[usize], value: f64) -> Array {
    Array::from_numbers(dtype, shape, vec![value; shape.iter().product()]).unwrap()
}

fn float(name: &str, float: f32) -> Attribute {
    Attribute { float, ..attribute(name, Holds::Float) }
}

/// The result of one node, whose operands are all initialisers.
fn result(node: proto::Node, stored: &[(&str, Array)]) -> Array {
    run(&import(&model(&[], stored, vec![node]), &[]).unwrap(), &[]).unwrap()
}

#[test]
fn sums_are_rounded_once() {
    let stored = [("a", filled(F16, &[2], 60000.0)), ("b", filled(F16, &[2], -60000.0))];
    assert_eq!(result(node("y = Mean a a a", []), &stored), stored[0].1);
    assert_eq!(result(node("y = Sum a a b", []), &stored), stored[0].1);
}

#[test]
fn a_product_is_scaled_and_offset_before_it_is_rounded() {
    // Each sum of products is 80,000.
    let stored = [
        ("a", filled(F16, &[1, 2], 200.0)),
        ("b", filled(F16, &[2, 2], 200.0)),
        ("c", filled(F16, &[2], -60000.0)),
        ("experts", filled(F16, &[1, 2, 2], 200.0)),
        ("chosen", filled(DType::I64, &[1, 1], 0.0)),
        ("biases", filled(F16, &[1, 2], -60000.0)),
    ];
    for (node, expected) in [
        (node("y = Gemm a b", [float("alpha", 0.25)]), 20000.0),
        (node("y = Gemm a b c", []), 20000.0),
        (node("y = Gemm a b biases", [float("beta", 1.25)]), 5000.0),
        (node("y = GroupedMatMul a experts chosen biases", []), 20000.0),
    ] {
        assert_eq!(result(node, &stored).reshape([2]), Ok(filled(F16, &[2], expected)));
    }
}

#[test]
fn a_scaled_product_is_one_kernel_on_the_tensor_cores() {
    let inputs = ["a", "b", "c"].map(|name| (name, F16, "1024 1024"));
    let gemm = node("y = Gemm a b c", [float("alpha", 0.25), float("beta", 2.0)]);
    let core = import(&model(&inputs, &[], vec![gemm]), &[]).unwrap().graph.core().unwrap();
    let compiled = symfuse_compiler::compile(&core, &Options::default(), &Target::typical(80).unwrap()).unwrap();
    let plan = compiled.explain(&Default::default()).unwrap();
    assert!(plan.launches == 1 && plan.sources[0].text.contains("mma"), "{plan}");
}

#[test]
fn the_scales_of_integers_are_multiplied_in_f32() {
    let stored = [
        ("a", filled(U8, &[1, 1], 128.0)),
        ("scale", filled(F16, &[], 0.5f64.powi(13))),
        ("zero", filled(U8, &[], 0.0)),
    ];
    let product = node("y = QLinearMatMul a scale zero a scale zero scale zero", []);
    assert_eq!(result(product, &stored), filled(U8, &[1, 1], 2.0));
}
