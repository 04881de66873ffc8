//! Functions of corresponding elements.

use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::graph::expand::map;
use crate::graph::op::operations;
use crate::graph::{Operand, Tensor};
use crate::ir::Kind;
use crate::scalar::Func;

operations! {
    impl Tensor {
        /// The absolute value.
        Abs: pub fn abs(x: Tensor<'g>) { map(Func::Abs, [x]) }

        /// -1, 0 or 1, and NaN for NaN.
        Sign: pub fn sign(x: Tensor<'g>) { map(Func::Sign, [x]) }

        /// The square root.
        Sqrt: pub fn sqrt(x: Tensor<'g>) { map(Func::Sqrt, [x]) }

        /// `1 / sqrt(x)`.
        Rsqrt: pub fn rsqrt(x: Tensor<'g>) { map(Func::Rsqrt, [x]) }

        /// e to the power `x`.
        Exp: pub fn exp(x: Tensor<'g>) { map(Func::Exp, [x]) }

        /// 2 to the power `x`.
        Exp2: pub fn exp2(x: Tensor<'g>) { map(Func::Exp2, [x]) }

        /// `exp(x) - 1`, accurate near 0.
        Expm1: pub fn expm1(x: Tensor<'g>) { map(Func::Expm1, [x]) }

        /// The natural logarithm.
        Log: pub fn log(x: Tensor<'g>) { map(Func::Log, [x]) }

        /// The logarithm to base 2.
        Log2: pub fn log2(x: Tensor<'g>) { map(Func::Log2, [x]) }

        /// The logarithm to base 10.
        Log10: pub fn log10(x: Tensor<'g>) { map(Func::Log10, [x]) }

        /// `log(1 + x)`, accurate near 0.
        Log1p: pub fn log1p(x: Tensor<'g>) { map(Func::Log1p, [x]) }

        /// The sine.
        Sin: pub fn sin(x: Tensor<'g>) { map(Func::Sin, [x]) }

        /// The cosine.
        Cos: pub fn cos(x: Tensor<'g>) { map(Func::Cos, [x]) }

        /// The tangent.
        Tan: pub fn tan(x: Tensor<'g>) { map(Func::Tan, [x]) }

        /// The inverse sine.
        Asin: pub fn asin(x: Tensor<'g>) { map(Func::Asin, [x]) }

        /// The inverse cosine.
        Acos: pub fn acos(x: Tensor<'g>) { map(Func::Acos, [x]) }

        /// The inverse tangent.
        Atan: pub fn atan(x: Tensor<'g>) { map(Func::Atan, [x]) }

        /// The hyperbolic sine.
        Sinh: pub fn sinh(x: Tensor<'g>) { map(Func::Sinh, [x]) }

        /// The hyperbolic cosine.
        Cosh: pub fn cosh(x: Tensor<'g>) { map(Func::Cosh, [x]) }

        /// The hyperbolic tangent.
        Tanh: pub fn tanh(x: Tensor<'g>) { map(Func::Tanh, [x]) }

        /// The inverse hyperbolic sine.
        Asinh: pub fn asinh(x: Tensor<'g>) { map(Func::Asinh, [x]) }

        /// The inverse hyperbolic cosine.
        Acosh: pub fn acosh(x: Tensor<'g>) { map(Func::Acosh, [x]) }

        /// The inverse hyperbolic tangent.
        Atanh: pub fn atanh(x: Tensor<'g>) { map(Func::Atanh, [x]) }

        /// The error function.
        Erf: pub fn erf(x: Tensor<'g>) { map(Func::Erf, [x]) }

        /// `1 - erf(x)`, accurate for large `x`.
        Erfc: pub fn erfc(x: Tensor<'g>) { map(Func::Erfc, [x]) }

        /// Rounds down.
        Floor: pub fn floor(x: Tensor<'g>) { rounded(Func::Floor, x) }

        /// Rounds up.
        Ceil: pub fn ceil(x: Tensor<'g>) { rounded(Func::Ceil, x) }

        /// Rounds to the nearest integer, ties to even.
        Round: pub fn round(x: Tensor<'g>) { rounded(Func::Round, x) }

        /// Rounds towards 0.
        Trunc: pub fn trunc(x: Tensor<'g>) { rounded(Func::Trunc, x) }

        /// `x` to the power `y`. An integer to a negative power is 0, unless it is 1 or -1.
        Pow: pub fn pow(x: Operand<'g>, y: Operand<'g>) { map(Func::Pow, [x, y]) }

        /// The quotient, rounded down. An integer divided by 0 gives 0.
        FloorDiv: pub fn floor_div(x: Operand<'g>, y: Operand<'g>) { map(Func::FloorDiv, [x, y]) }

        /// The remainder with the sign of `x`, as in C.
        Fmod: pub fn fmod(x: Operand<'g>, y: Operand<'g>) { map(Func::Fmod, [x, y]) }

        /// The angle whose tangent is `x / y`, in the quadrant of their signs.
        Atan2: pub fn atan2(x: Operand<'g>, y: Operand<'g>) { map(Func::Atan2, [x, y]) }

        /// The lesser, or NaN if either is.
        Minimum: pub fn minimum(x: Operand<'g>, y: Operand<'g>) { map(Func::Min, [x, y]) }

        /// The greater, or NaN if either is.
        Maximum: pub fn maximum(x: Operand<'g>, y: Operand<'g>) { map(Func::Max, [x, y]) }

        /// Whether `x == y`.
        Eq: pub fn eq(x: Operand<'g>, y: Operand<'g>) { map(Func::Eq, [x, y]) }

        /// Whether `x != y`.
        Ne: pub fn ne(x: Operand<'g>, y: Operand<'g>) { map(Func::Ne, [x, y]) }

        /// Whether `x < y`.
        Lt: pub fn lt(x: Operand<'g>, y: Operand<'g>) { map(Func::Lt, [x, y]) }

        /// Whether `x <= y`.
        Le: pub fn le(x: Operand<'g>, y: Operand<'g>) { map(Func::Le, [x, y]) }

        /// Whether `x > y`.
        Gt: pub fn gt(x: Operand<'g>, y: Operand<'g>) { map(Func::Lt, [y, x]) }

        /// Whether `x >= y`.
        Ge: pub fn ge(x: Operand<'g>, y: Operand<'g>) { map(Func::Le, [y, x]) }

        /// The quotient, rounded towards 0 as in C. An integer divided by 0 gives 0.
        TruncDiv: pub fn trunc_div(x: Operand<'g>, y: Operand<'g>) {
            let quotient = map(Func::Div, [x, y])?;
            if !quotient.dtype().is_half() {
                return rounded(Func::Trunc, quotient);
            }
            // Rounded to a half, a quotient that is just short of a whole number would reach it.
            let [x, y] = quotient.graph.unify([x, y])?;
            of_two_floats("trunc_div", x, y.into(), |x, y| (x / y).trunc())
        }

        /// `x * x`.
        Square: pub fn square(x: Tensor<'g>) { map(Func::Mul, [x, x]) }

        /// `1 / x`.
        Reciprocal: pub fn reciprocal(x: Tensor<'g>) { Ok(1.0 / x) }

        /// `log(exp(x) + exp(y))`, without overflow.
        Logaddexp: pub fn logaddexp(x: Tensor<'g>, y: Operand<'g>) {
            of_two_floats("logaddexp", x, y, |x, y| {
                // `maximum` and `abs` would lose the curvature at a tie. The difference of equal infinities is NaN.
                let high = x.gt(y).select(x, y);
                let low = x.gt(y).select(y, x);
                high + (x.eq(y) & x.isinf()).select(0, low - high).exp().log1p()
            })
        }

        /// `sqrt(x * x + y * y)`, without overflow or underflow.
        Hypot: pub fn hypot(x: Tensor<'g>, y: Operand<'g>) {
            of_two_floats("hypot", x, y, |x, y| {
                let leads = x.abs().gt(y.abs());
                let long = leads.select(x, y).abs();
                let short = leads.select(y, x);
                let length = long * ((short / long.eq(0).select(1, long)).square() + 1).sqrt();
                (x.isinf() | y.isinf()).select(f64::INFINITY, length)
            })
        }

        /// Whether the sign bit is set, as it is in -0.
        Signbit: pub fn signbit(x: Tensor<'g>) {
            Ok(match x.dtype() {
                DType::F16 | DType::BF16 => x.bitcast(DType::I16).lt(0),
                DType::F32 => x.bitcast(DType::I32).lt(0),
                DType::F64 => x.bitcast(DType::I64).lt(0),
                _ => x.lt(0),
            })
        }

        /// `x` with the sign of `y`.
        Copysign: pub fn copysign(x: Tensor<'g>, y: Operand<'g>) {
            of_two_floats("copysign", x, y, |x, y| x.signbit().eq(y.signbit()).select(x, -x))
        }

        /// Whether `x` is NaN.
        Isnan: pub fn isnan(x: Tensor<'g>) { Ok(x.ne(x)) }

        /// Whether `x` is infinite, of either sign.
        Isinf: pub fn isinf(x: Tensor<'g>) {
            Ok(match x.dtype() {
                dtype if dtype.is_complex() => x.real().isinf() | x.imag().isinf(),
                dtype if dtype.is_float() => x.abs().eq(f64::INFINITY),
                _ => x.graph.zeros(DType::Bool, x.extents()),
            })
        }

        /// Whether `x` is neither infinite nor NaN.
        Isfinite: pub fn isfinite(x: Tensor<'g>) {
            Ok(match x.dtype() {
                dtype if dtype.is_complex() => x.real().isfinite() & x.imag().isfinite(),
                dtype if dtype.is_float() => x.abs().lt(f64::INFINITY),
                _ => x.graph.ones(DType::Bool, x.extents()),
            })
        }

        /// `x` where the condition is true and `y` elsewhere: NumPy's `where`. Two numbers give `F32`, `I64` or `Bool`.
        Where: pub fn select(condition: Tensor<'g>, x: Operand<'g>, y: Operand<'g>) {
            if condition.dtype() != DType::Bool {
                let error = Error::new(format!("a condition must be bool, but this is {condition:?}"));
                return Err(error.help("compare it with 0, or `cast` it to Bool"));
            }
            let g = condition.graph;
            let [x, y] = g.unify([x, y])?;
            let shape = g.common_shape(&[condition, x])?;
            Ok(g.node(Kind::Map(Func::Select), &[condition, x, y].map(|operand| operand.stretch(&shape))))
        }

        /// `x` held between `min` and `max`. NaN stays NaN.
        Clip: pub fn clip(x: Tensor<'g>, min: Operand<'g>, max: Operand<'g>) { Ok(x.maximum(min).minimum(max)) }

        /// Converts to `dtype`. Floats round to nearest. A float becomes an integer by truncation, saturating, with NaN
        /// giving 0. Integers wrap. Anything but 0 is `true`. A complex number never becomes a real one. FP8 saturates
        /// at its greatest finite value, and like an integer passes no gradient on.
        Cast: pub fn cast(x: Tensor<'g>, dtype: DType) {
            match x.dtype() {
                own if own == dtype => Ok(x),
                own if dtype.is_complex() && !own.is_complex() => Ok(x.graph.complex(x.cast(dtype.real()), 0)),
                _ => map(Func::Cast(dtype), [x]),
            }
        }

        /// Reads the same bits as another dtype of the same width.
        Bitcast: pub fn bitcast(x: Tensor<'g>, dtype: DType) {
            if Func::Bitcast(dtype).result(&[x.dtype()]).is_none() {
                let error = Error::new(format!("cannot read the bits of {x:?} as {dtype}"));
                return Err(error.help("both dtypes must be numbers of the same width; `cast` converts values"));
            }
            if x.dtype() == dtype { Ok(x) } else { map(Func::Bitcast(dtype), [x]) }
        }
    }
}

/// A compound function of two floats, computed as [`Tensor::widely`] does.
fn of_two_floats<'g>(
    function: &str,
    x: Tensor<'g>,
    y: Operand<'g>,
    compute: impl FnOnce(Tensor<'g>, Tensor<'g>) -> Tensor<'g>,
) -> Result<Tensor<'g>> {
    let [x, y] = x.graph.unify([x.into(), y])?;
    x.widely(function, |x| compute(x, y.cast(x.dtype())))
}

/// Rounding leaves integers as they are.
fn rounded(func: Func, x: Tensor<'_>) -> Result<Tensor<'_>> {
    if x.dtype().is_integer() { Ok(x) } else { map(func, [x]) }
}
