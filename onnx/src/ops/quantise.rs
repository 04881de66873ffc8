//! Codes that stand for floats: `(code - zero) * scale`.

use symfuse_compiler::dtype::DType::{self, F8E4M3, F8E5M2, F32, I32, U8};
use symfuse_compiler::error::Result;
use symfuse_compiler::graph::Tensor;

use super::{along, axis_of, elementwise, ensure, matmul as matmuls, operators, wide, window};
use crate::node::Node;
use crate::sub_byte::SubByte;
use crate::value::{Form, Value};

operators! {
    "QuantizeLinear" => |n| quantise(n)?;
    "DequantizeLinear" => |n| dequantise(n)?;
    "DynamicQuantizeLinear" => |n| quantise_dynamically(n.x(0)?);
    /// Computed in `I32`, without tensor cores, as are the next three.
    "MatMulInteger" => |n| matmul(n, [0, 2], [1, 3])?;
    "ConvInteger" => |n| conv(n, [0, 2], [1, 3], None)?;
    "QLinearMatMul" => |n| requantise(n, matmul(n, [0, 2], [3, 5])?, per_row(n.x(1)?), n.x(4)?)?;
    "QLinearConv" => |n| linear_conv(n)?;
}

/// A scale or a zero point, ready to broadcast with `x`. It is one for all, for each slice, or for each block.
fn spread<'g>(n: &Node<'_, 'g>, parameter: Tensor<'g>, x: Tensor<'g>) -> Result<Tensor<'g>> {
    let axis = n.int("axis", 1);
    let block = n.int("block_size", 0);
    if parameter.shape().iter().all(|size| *size == 1) {
        return Ok(parameter.reshape(()));
    }
    let axis = axis_of(axis, x.rank())?;
    Ok(if block > 0 {
        parameter.repeat(axis, block).narrow(axis, 0, x.dim(axis))
    } else {
        along(parameter, axis, x.rank())
    })
}

/// `x` rounded and moved by `zero`. The cast saturates.
fn rounded<'g>(x: Tensor<'g>, zero: Option<Tensor<'g>>, dtype: DType) -> Tensor<'g> {
    let x = x.round().cast(F32);
    zero.map_or(x, |zero| x + zero.cast(F32)).cast(dtype)
}

fn quantise<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    n.accept(&["saturate"]);
    let [x, scale] = n.xs()?;
    let (zero, narrow) = n.has(2).then(|| n.codes(2)).transpose()?.unzip();
    let zero = zero.map(|zero| spread(n, zero, x)).transpose()?;
    let precision = n.dtype("precision")?.unwrap_or(if scale.dtype().is_float() { scale.dtype() } else { F32 });
    let scaled = x.cast(precision) / spread(n, scale, x)?.cast(precision);
    let moved = |x: Tensor<'g>| zero.map_or(x.cast(F32), |zero| x.cast(F32) + zero.cast(F32));
    if let Some(narrow) = SubByte::of(n.int("output_dtype", 0)).or(narrow.flatten()) {
        let near = if narrow == SubByte::Float4 { scaled } else { scaled.round() };
        return Ok(Form::SubByte(narrow.nearest(moved(near)), narrow).into());
    }
    let dtype = n.dtype("output_dtype")?.or(zero.map(Tensor::dtype)).unwrap_or(U8);
    if matches!(dtype, F8E4M3 | F8E5M2) {
        return Ok(elementwise::converted(n, moved(scaled), dtype).into());
    }
    ensure(dtype.is_integer(), format!("cannot quantise to {dtype}"))?;
    Ok(rounded(scaled, zero, dtype).into())
}

fn dequantise<'g>(n: &Node<'_, 'g>) -> Result<Tensor<'g>> {
    let (x, scale) = (n.codes(0)?.0, n.x(1)?);
    let exact = if x.dtype().is_integer() { I32 } else { F32 };
    let zero = n.has(2).then(|| spread(n, n.codes(2)?.0.cast(exact), x)).transpose()?;
    let centred = zero.map_or(x.cast(exact), |zero| x.cast(exact) - zero);
    Ok((centred.cast(F32) * spread(n, scale, x)?.cast(F32)).cast(n.dtype("output_dtype")?.unwrap_or(scale.dtype())))
}

fn quantise_dynamically(x: Tensor<'_>) -> Vec<Tensor<'_>> {
    let low = x.min_with(.., false, 0.0);
    let high = x.max_with(.., false, 0.0);
    let scale = high.eq(low).select(1, (high - low) / 255.0);
    let zero = rounded(-low / scale, None, U8);
    vec![rounded(x / scale, Some(zero), U8), scale, zero]
}

/// An input less its zero point, as `I32`. `inputs` are their positions.
fn centred<'g>(
    n: &Node<'_, 'g>,
    inputs: [usize; 2],
    fit: impl FnOnce(Tensor<'g>) -> Result<Tensor<'g>>,
) -> Result<Tensor<'g>> {
    let x = n.x(inputs[0])?.cast(I32);
    Ok(n.optional(inputs[1])?.map(fit).transpose()?.map_or(x, |zero| x - zero.cast(I32)))
}

fn per_row(parameter: Tensor<'_>) -> Tensor<'_> {
    if parameter.rank() == 1 { parameter.unsqueeze(1) } else { parameter }
}

fn matmul<'g>(n: &Node<'_, 'g>, a: [usize; 2], b: [usize; 2]) -> Result<Tensor<'g>> {
    Ok(matmuls::matmul(n, centred(n, a, |zero| Ok(per_row(zero)))?, centred(n, b, Ok)?))
}

fn conv<'g>(n: &Node<'_, 'g>, x: [usize; 2], weight: [usize; 2], bias: Option<Tensor<'g>>) -> Result<Tensor<'g>> {
    let x = centred(n, x, Ok)?;
    window::conv(n, x, centred(n, weight, |zero| Ok(along(zero, 0, x.rank())))?, bias)
}

fn linear_conv<'g>(n: &Node<'_, 'g>) -> Result<Tensor<'g>> {
    let sums = conv(n, [0, 2], [3, 5], n.optional(8)?)?;
    requantise(n, sums, n.x(1)?, along(n.x(4)?, 1, sums.rank()))
}

/// The `I32` `sums` of products of two scales, in the scale and zero point that are inputs 6 and 7.
fn requantise<'g>(n: &Node<'_, 'g>, sums: Tensor<'g>, a: Tensor<'g>, b: Tensor<'g>) -> Result<Tensor<'g>> {
    let factor = wide(a) * wide(b) / wide(n.x(6)?);
    let zero = n.x(7)?;
    Ok(rounded(sums.cast(F32) * factor.cast(F32), Some(zero), zero.dtype()))
}
