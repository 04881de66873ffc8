//! How a report describes calls to cuBLASLt and cuDNN.

use crate::plan::{Axis, Gemm, Geometry};

pub fn matmul(Gemm { batch, m, n, k, epilogue, .. }: &Gemm) -> String {
    let parts = [
        (epilogue.scale() != 1.0, " * scale"),
        (epilogue.bias.is_some(), " + bias"),
        (epilogue.residual.is_some(), " + residual"),
        (epilogue.gelu, ", gelu_tanh"),
    ];
    let after: String = parts.into_iter().filter_map(|(is_used, text)| is_used.then_some(text)).collect();
    format!("{batch} x [{m}, {k}] @ [{k}, {n}]{after}")
}

pub fn convolution(geometry: &Geometry<u64>) -> String {
    let [image, filters, _] = geometry.shapes();
    let spacing = |name: &str, usual: u64, of: fn(&Axis<u64>) -> u64| {
        let all: Vec<_> = geometry.axes.iter().map(of).collect();
        if all.iter().all(|&it| it == usual) { String::new() } else { format!(", {name} {all:?}") }
    };
    format!(
        "{image:?} * {filters:?}{}{}{}, channels {}",
        spacing("stride", 1, |axis| axis.stride),
        spacing("padding", 0, |axis| axis.padding),
        spacing("dilation", 1, |axis| axis.dilation),
        if geometry.channels_last { "last" } else { "first" },
    )
}
