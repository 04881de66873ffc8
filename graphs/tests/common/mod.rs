//! The answers in `references.json`, and the tensors that they are for.
#![allow(dead_code)]

use serde_json::Value;
use symfuse::files::Tensors;
use symfuse::prelude::*;

pub fn references(kind: &str) -> Vec<Value> {
    let all: Value = serde_json::from_str(include_str!("../references.json")).unwrap();
    all[kind].as_array().unwrap().clone()
}

pub fn decoder(family: &str) -> Value {
    references("decoders").into_iter().find(|case| case["family"] == family).unwrap()
}

/// Whole numbers below 251, as `references.py` has them.
pub fn noise(name: &str, count: usize) -> impl Iterator<Item = usize> + use<> {
    let (low, high) = name.bytes().fold((1, 0), |(low, high), byte| {
        let low = (low + usize::from(byte)) % 65521;
        (low, (high + low) % 65521)
    });
    let first = (high << 16 | low) % 65521;
    (first..first + count).map(|place| place * place % 65521 % 251)
}

pub fn seeded(case: &Value) -> Tensors {
    let tensor = |(name, shape): (&String, &Value)| {
        let shape: Vec<usize> = serde_json::from_value(shape.clone()).unwrap();
        let values = Vec::from_iter(noise(name, shape.iter().product()).map(|value| value as f32 / 256.0 - 0.5));
        (name.clone(), Array::new(shape, values).unwrap())
    };
    case["shapes"].as_object().unwrap().iter().map(tensor).collect()
}

pub fn floats(array: &Array) -> Vec<f64> {
    array.cast(F64).unwrap().to_vec().unwrap()
}

#[track_caller]
pub fn assert_near(got: &[f64], expected: &[f64], tolerance: f64) {
    let is_near = got.len() == expected.len() && got.iter().zip(expected).all(|(a, b)| (a - b).abs() <= tolerance);
    assert!(is_near, "{got:?}\nis not\n{expected:?}");
}
