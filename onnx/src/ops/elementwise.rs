//! Arithmetic, comparisons, casts and activations.

use std::ops::{Add, BitAnd, BitOr, BitXor, Mul, Sub};

use symfuse_compiler::dtype::DType::{self, *};
use symfuse_compiler::error::{Error, Result};
use symfuse_compiler::graph::Tensor;

use super::{aligned, operators, wide, widely};
use crate::data;
use crate::node::Node;

operators! {
    "Add" Keeps => |n| both(n, Add::add)?;
    "Sub" => |n| both(n, Sub::sub)?;
    "Mul" => |n| both(n, Mul::mul)?;
    "Div" => |n| both(n, |x, y| if x.dtype().is_float() { x / y } else { x.trunc_div(y) })?;
    "Mod" => |n| if n.flag("fmod", false) { both(n, Tensor::fmod)? } else { both(n, |x, y| x % y)? };
    "Pow" => |n| both(n, pow)?;
    "Max" => |n| all(n, Tensor::maximum)?;
    "Min" => |n| all(n, Tensor::minimum)?;
    "Sum" => |n| total(n)?.cast(n.ty(0)?.0);
    "Mean" => |n| (total(n)? / n.inputs() as f64).cast(n.ty(0)?.0);
    "Equal" => |n| both(n, Tensor::eq)?;
    "Greater" => |n| both(n, Tensor::gt)?;
    "GreaterOrEqual" => |n| both(n, Tensor::ge)?;
    "Less" => |n| both(n, Tensor::lt)?;
    "LessOrEqual" => |n| both(n, Tensor::le)?;
    "And" => |n| both(n, BitAnd::bitand)?;
    "Or" => |n| both(n, BitOr::bitor)?;
    "Xor" => |n| both(n, BitXor::bitxor)?;
    "Not" => |n| !n.x(0)?;
    "BitwiseAnd" => |n| both(n, BitAnd::bitand)?;
    "BitwiseOr" => |n| both(n, BitOr::bitor)?;
    "BitwiseXor" => |n| both(n, BitXor::bitxor)?;
    "BitwiseNot" => |n| !n.x(0)?;
    "BitShift" => |n| shift(n)?;
    "Where" => |n| select(aligned(n, n.xs()?));
    "Clip" => |n| clip(n)?;
    "Cast" => |n| cast(n, data::dtype(n.required("to", Node::try_int)?)?)?;
    "CastLike" Like => |n| cast(n, n.ty(1)?.0)?;
    "BitCast" => |n| bitcast(n)?;

    "Abs" => |n| n.x(0)?.abs();
    "Neg" => |n| -n.x(0)?;
    "Sign" => |n| n.x(0)?.sign();
    "Floor" => |n| n.x(0)?.floor();
    "Ceil" => |n| n.x(0)?.ceil();
    "Round" => |n| n.x(0)?.round();
    "Reciprocal" => |n| n.x(0)?.reciprocal();
    "Sqrt" => |n| n.x(0)?.sqrt();
    "Exp" => |n| n.x(0)?.exp();
    "Expm1" => |n| n.x(0)?.expm1();
    "Log" => |n| n.x(0)?.log();
    "Log1p" => |n| n.x(0)?.log1p();
    "Sin" => |n| n.x(0)?.sin();
    "Cos" => |n| n.x(0)?.cos();
    "Tan" => |n| n.x(0)?.tan();
    "Asin" => |n| n.x(0)?.asin();
    "Acos" => |n| n.x(0)?.acos();
    "Atan" => |n| n.x(0)?.atan();
    "Sinh" => |n| n.x(0)?.sinh();
    "Cosh" => |n| n.x(0)?.cosh();
    "Tanh" => |n| n.x(0)?.tanh();
    "Asinh" => |n| n.x(0)?.asinh();
    "Acosh" => |n| n.x(0)?.acosh();
    "Atanh" => |n| n.x(0)?.atanh();
    "Erf" => |n| n.x(0)?.erf();
    "IsNaN" => |n| n.x(0)?.isnan();
    "IsInf" => |n| is_inf(n, n.x(0)?);

    "Relu" Keeps => |n| n.x(0)?.relu();
    "LeakyRelu" => |n| widely(n.x(0)?, |x| x.leaky_relu(n.float("alpha", 0.01)));
    "PRelu" => |n| both(n, Tensor::leaky_relu)?;
    "ThresholdedRelu" => |n| widely(n.x(0)?, |x| x.gt(n.float("alpha", 1.0)).select(x, 0));
    "Elu" => |n| n.x(0)?.elu(n.float("alpha", 1.0));
    "Celu" => |n| n.x(0)?.celu(n.float("alpha", 1.0));
    "Selu" => |n| widely(n.x(0)?, |x| x.elu(n.float("alpha", 1.673_263_2)) * n.float("gamma", 1.050_701));
    "Sigmoid" => |n| n.x(0)?.sigmoid();
    "HardSigmoid" => |n| widely(n.x(0)?, |x| (x * n.float("alpha", 0.2) + n.float("beta", 0.5)).clip(0, 1));
    "HardSwish" => |n| n.x(0)?.hardswish();
    "Softplus" => |n| n.x(0)?.softplus();
    "Softsign" => |n| n.x(0)?.softsign();
    "Mish" => |n| n.x(0)?.mish();
    "Shrink" => |n| widely(n.x(0)?, |x| shrink(n, x));
    "Gelu" => |n| gelu(n, n.x(0)?);
    "GeGLU" => |n| both(n, |gate, x| widely(gate, |gate| gelu(n, gate) * wide(x)))?;
    "Swish" => |n| widely(n.x(0)?, |x| swish(n, x));
    "SwiGLU" => |n| both(n, |gate, x| widely(gate, |gate| swish(n, gate) * wide(x)))?;
    /// `training_mode` must be known. When training, as `RandomNormal`, and `seed` is not used.
    "Dropout" Unfolded => |n| dropout(n)?;
}

fn both<'g>(n: &Node<'_, 'g>, combine: impl Fn(Tensor<'g>, Tensor<'g>) -> Tensor<'g>) -> Result<Tensor<'g>> {
    let [x, y] = aligned(n, n.xs()?);
    Ok(combine(x, y))
}

/// All the inputs, combined from the left.
fn all<'g>(n: &Node<'_, 'g>, combine: impl Fn(Tensor<'g>, Tensor<'g>) -> Tensor<'g>) -> Result<Tensor<'g>> {
    let first = n.x(0)?;
    Ok(n.rest(1)?.into_iter().fold(first, |x, y| {
        let [x, y] = aligned(n, [x, y]);
        combine(x, y)
    }))
}

/// The sum of all the inputs, in the dtype that they are computed in.
fn total<'g>(n: &Node<'_, 'g>) -> Result<Tensor<'g>> {
    all(n, |sum, x| wide(sum) + wide(x))
}

fn select([condition, x, y]: [Tensor<'_>; 3]) -> Tensor<'_> {
    condition.select(x, y)
}

/// The exponent may have another dtype than the base, which the result has.
fn pow<'g>(x: Tensor<'g>, y: Tensor<'g>) -> Tensor<'g> {
    match (x.dtype(), y.dtype()) {
        (base, exponent) if base == exponent || !(base.is_float() || exponent.is_float()) => x.pow(y.cast(base)),
        _ => widely(x, |x| x.pow(y.cast(x.dtype()))),
    }
}

fn shift<'g>(n: &Node<'_, 'g>) -> Result<Tensor<'g>> {
    match n.required("direction", Node::text)? {
        "LEFT" => both(n, |x, y| x << y),
        "RIGHT" => both(n, |x, y| x >> y),
        other => Err(Error::new(format!("{other:?} is not a direction"))),
    }
}

fn clip<'g>(n: &Node<'_, 'g>) -> Result<Tensor<'g>> {
    let mut x = n.x(0)?;
    // An old file spells a missing bound as the greatest `F32`, which is infinity to a half.
    let g = n.g;
    let dtype = x.dtype();
    let bound =
        |name, at| Ok::<_, Error>(n.optional(at)?.or(n.try_float(name).map(|it| g.full(F32, (), it).cast(dtype))));
    if let Some(min) = bound("min", 1)? {
        x = x.maximum(min);
    }
    Ok(bound("max", 2)?.map_or(x, |max| x.minimum(max)))
}

/// The two attributes concern only 8-bit floats.
fn cast<'g>(n: &Node<'_, 'g>, to: DType) -> Result<Tensor<'g>> {
    n.accept(&["saturate", "round_mode"]);
    Ok(converted(n, n.codes(0)?.0, to))
}

/// `x` as `to`. An 8-bit float saturates unless the node says not to, and then overflows to E4M3's NaN or E5M2's infinity.
pub fn converted<'g>(n: &Node<'_, 'g>, x: Tensor<'g>, to: DType) -> Tensor<'g> {
    if !matches!(to, F8E4M3 | F8E5M2) || n.flag("saturate", true) {
        return x.cast(to);
    }
    // The code that follows the greatest is what it overflows to. A tie goes to the even one.
    let magnitude = x.cast(F32).abs();
    let overflows = if to == F8E4M3 { magnitude.gt(464) } else { magnitude.ge(61440) };
    (x.cast(to).bitcast(U8) + overflows.cast(U8)).bitcast(to)
}

fn bitcast<'g>(n: &Node<'_, 'g>) -> Result<Tensor<'g>> {
    let x = n.x(0)?;
    let to = data::dtype(n.required("to", Node::try_int)?)?;
    let byte = |dtype| if dtype == Bool { U8 } else { dtype };
    Ok(x.cast(byte(x.dtype())).bitcast(byte(to)).cast(to))
}

fn is_inf<'g>(n: &Node<'_, 'g>, x: Tensor<'g>) -> Tensor<'g> {
    match (n.flag("detect_negative", true), n.flag("detect_positive", true)) {
        (true, true) => x.isinf(),
        (true, false) => x.eq(f64::NEG_INFINITY),
        (false, true) => x.eq(f64::INFINITY),
        (false, false) => n.g.zeros(Bool, x.shape()),
    }
}

fn shrink<'g>(n: &Node<'_, 'g>, x: Tensor<'g>) -> Tensor<'g> {
    x.abs().gt(n.float("lambd", 0.5)).select(x - x.sign() * n.float("bias", 0.0), 0)
}

fn gelu<'g>(n: &Node<'_, 'g>, x: Tensor<'g>) -> Tensor<'g> {
    if n.choice("approximate", &["none", "tanh"]) == "tanh" { x.gelu_tanh() } else { x.gelu() }
}

fn swish<'g>(n: &Node<'_, 'g>, x: Tensor<'g>) -> Tensor<'g> {
    let alpha = n.float("alpha", 1.0);
    if alpha == 1.0 { x.silu() } else { x * (x * alpha).sigmoid() }
}

fn dropout<'g>(n: &Node<'_, 'g>) -> Result<Vec<Tensor<'g>>> {
    n.accept(&["ratio", "seed"]);
    let x = n.x(0)?;
    let ratio = n.optional(1)?;
    if !n.has(2) || n.number(2)?.to_f64() == 0.0 {
        return Ok(vec![x, n.g.ones(if n.opset() < 10 { x.dtype() } else { Bool }, x.shape())]);
    }
    let kept = 1.0 - ratio.map_or(n.g.full(F32, (), 0.5), |ratio| ratio.cast(F32));
    let mask = n.g.bernoulli(x.shape(), kept);
    Ok(vec![widely(x, |x| mask.select(x / kept.cast(x.dtype()), 0)), mask])
}
