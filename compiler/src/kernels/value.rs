//! The values that a thread computes, and their arithmetic.

use std::marker::PhantomData;
use std::ops;

use half::{bf16, f16};

use super::Builder;
use super::builder::Name;
use crate::array::Element;
use crate::dtype::DType;
use crate::emit::syntax;
use crate::error::Error;
use crate::scalar::{Func, Scalar};

/// A number that each thread computes. It never changes: a [`Local`](super::Local) can.
///
/// Its operators and functions are those of tensors, but `/` and `%` are Rust's. Integers wrap, dividing one by 0 gives
/// 0, and halves are held in `f32` until they are stored or cast. Dtypes do not mix without a [`cast`](Val::cast).
#[derive(Clone, Copy, Debug)]
pub struct Val<'k, T> {
    name: Name<'k>,
    dtype: PhantomData<T>,
}

/// A [`Val`] or a Rust number of any type.
pub trait Argument {
    #[doc(hidden)]
    #[track_caller]
    fn spelled(&self, builder: &Builder) -> String;
}

/// A [`Val`] or a Rust number of the type `T`.
pub trait Operand<T>: Argument {}

impl<T: Element> Argument for T {
    fn spelled(&self, _: &Builder) -> String {
        syntax::literal(Scalar::new(T::DTYPE, *self))
    }
}

impl<T: Element> Argument for Val<'_, T> {
    fn spelled(&self, builder: &Builder) -> String {
        builder.spell(self.name)
    }
}

impl<T: Element> Operand<T> for T {}
impl<T: Element> Operand<T> for Val<'_, T> {}

/// `func` of `args`, the last of which has `dtype`.
#[track_caller]
fn apply<'k, R: Element>(builder: &'k Builder, func: Func, dtype: DType, args: &[&dyn Argument]) -> Val<'k, R> {
    if func != Func::Select && func.result(&vec![dtype; args.len()]).is_none() {
        builder.fail(Error::new(format!("`{func}` does not take {dtype}")).help("`cast` it first"));
    }
    let mut spelled = Vec::new();
    for arg in args {
        spelled.push(arg.spelled(builder));
    }
    builder.value(&syntax::apply(func, dtype, &spelled))
}

macro_rules! methods {
    ($($method:ident($($other:ident)?) -> $result:ty = $func:ident, $doc:literal;)*) => {$(
        #[doc = $doc]
        #[track_caller]
        pub fn $method(self $(, $other: impl Operand<T>)?) -> Val<'k, $result> {
            apply(self.name.builder, Func::$func, T::DTYPE, &[&self $(, &$other)?])
        }
    )*};
}

impl<'k, T: Element> Val<'k, T> {
    pub(super) fn new(name: Name<'k>) -> Self {
        Val { name, dtype: PhantomData }
    }

    methods! {
        abs() -> T = Abs, "The magnitude.";
        sign() -> T = Sign, "-1, 0 or 1, and NaN for NaN.";
        sqrt() -> T = Sqrt, "The square root.";
        rsqrt() -> T = Rsqrt, "1 over the square root.";
        exp() -> T = Exp, "e to this power.";
        exp2() -> T = Exp2, "2 to this power.";
        expm1() -> T = Expm1, "`exp(x) - 1`, accurately near 0.";
        log() -> T = Log, "The natural logarithm.";
        log2() -> T = Log2, "The logarithm to base 2.";
        log10() -> T = Log10, "The logarithm to base 10.";
        log1p() -> T = Log1p, "`log(1 + x)`, accurately near 0.";
        sin() -> T = Sin, "The sine.";
        cos() -> T = Cos, "The cosine.";
        tan() -> T = Tan, "The tangent.";
        asin() -> T = Asin, "The inverse sine.";
        acos() -> T = Acos, "The inverse cosine.";
        atan() -> T = Atan, "The inverse tangent.";
        sinh() -> T = Sinh, "The hyperbolic sine.";
        cosh() -> T = Cosh, "The hyperbolic cosine.";
        tanh() -> T = Tanh, "The hyperbolic tangent.";
        asinh() -> T = Asinh, "The inverse hyperbolic sine.";
        acosh() -> T = Acosh, "The inverse hyperbolic cosine.";
        atanh() -> T = Atanh, "The inverse hyperbolic tangent.";
        erf() -> T = Erf, "The error function.";
        erfc() -> T = Erfc, "`1 - erf(x)`, accurately for large `x`.";
        floor() -> T = Floor, "The nearest whole number at or below.";
        ceil() -> T = Ceil, "The nearest whole number at or above.";
        round() -> T = Round, "The nearest whole number, ties to even.";
        trunc() -> T = Trunc, "The nearest whole number towards 0.";
        pow(power) -> T = Pow, "This to the `power`. An integer to a negative power is 0, unless it is 1 or -1.";
        atan2(x) -> T = Atan2, "The angle of the point at `x` and this.";
        floor_div(divisor) -> T = FloorDiv, "The quotient, rounded down.";
        floor_rem(divisor) -> T = Rem, "The remainder, with the sign of `divisor`.";
        min(other) -> T = Min, "The lesser, or NaN if either is.";
        max(other) -> T = Max, "The greater, or NaN if either is.";
        eq(other) -> bool = Eq, "Whether this equals `other`.";
        ne(other) -> bool = Ne, "Whether this differs from `other`.";
        lt(other) -> bool = Lt, "Whether this is less than `other`.";
        le(other) -> bool = Le, "Whether this is at most `other`.";
    }

    /// Whether this is greater than `other`.
    #[track_caller]
    pub fn gt(self, other: impl Operand<T>) -> Val<'k, bool> {
        apply(self.name.builder, Func::Lt, T::DTYPE, &[&other, &self])
    }

    /// Whether this is at least `other`.
    #[track_caller]
    pub fn ge(self, other: impl Operand<T>) -> Val<'k, bool> {
        apply(self.name.builder, Func::Le, T::DTYPE, &[&other, &self])
    }

    /// This to a whole power, by multiplying. An integer to a negative power is as for [`Val::pow`].
    #[track_caller]
    pub fn powi(self, power: i32) -> Self {
        let builder = self.name.builder;
        let one: Self = builder.value(&syntax::literal(Scalar::new(T::DTYPE, 1)));
        let mut result = one;
        let mut square = self;
        let mut rest = power.unsigned_abs();
        if power < 0 && !T::DTYPE.is_float() {
            square = one / self;
        }
        while rest > 0 {
            result = if rest % 2 == 1 { result * square } else { result };
            rest /= 2;
            square = if rest > 0 { square * square } else { square };
        }
        if power < 0 && T::DTYPE.is_float() { one / result } else { result }
    }

    /// The value as a `U`. A float becomes an integer as by Rust's `as`, and anything but 0 is `true`.
    #[track_caller]
    pub fn cast<U: Element>(self) -> Val<'k, U> {
        apply(self.name.builder, Func::Cast(U::DTYPE), T::DTYPE, &[&self])
    }

    /// The same bits as a `U`, which is as wide.
    #[track_caller]
    pub fn bitcast<U: Element>(self) -> Val<'k, U> {
        apply(self.name.builder, Func::Bitcast(U::DTYPE), T::DTYPE, &[&self])
    }

    /// What this is in the thread `lane` of the warp. All 32 threads of the warp must make the same shuffle.
    #[track_caller]
    pub fn shuffle<I: Element>(self, lane: impl Operand<I>) -> Self {
        self.shuffled("", lane)
    }

    /// What this is in the thread whose lane is this one's with the bits of `mask` flipped.
    #[track_caller]
    pub fn shuffle_xor<I: Element>(self, mask: impl Operand<I>) -> Self {
        self.shuffled("_xor", mask)
    }

    /// What this is `delta` lanes lower, or in this thread if the warp has no such lane.
    #[track_caller]
    pub fn shuffle_up<I: Element>(self, delta: impl Operand<I>) -> Self {
        self.shuffled("_up", delta)
    }

    /// What this is `delta` lanes higher, or in this thread if the warp has no such lane.
    #[track_caller]
    pub fn shuffle_down<I: Element>(self, delta: impl Operand<I>) -> Self {
        self.shuffled("_down", delta)
    }

    #[track_caller]
    fn shuffled<I: Element>(self, how: &str, lane: impl Operand<I>) -> Self {
        let builder = self.name.builder;
        let held = T::DTYPE.computed_as();
        let moved = if held.bytes() < 4 { DType::I32 } else { held };
        builder.value(&format!("__shfl{how}_sync(~0u, ({moved}){}, {})", self.spelled(builder), index(builder, lane)))
    }
}

/// An operand that must be an integer.
#[track_caller]
pub(super) fn index<I: Element>(builder: &Builder, index: impl Operand<I>) -> String {
    if !I::DTYPE.is_integer() {
        builder.fail(Error::new(format!("an index must be an integer, not {}", I::DTYPE)).help("`cast` it to i64"));
    }
    index.spelled(builder)
}

impl<'k> Val<'k, bool> {
    /// `then` where this is true, and elsewhere `otherwise`. Both have been computed by now.
    #[track_caller]
    pub fn select<T: Element>(self, then: impl Operand<T>, otherwise: impl Operand<T>) -> Val<'k, T> {
        apply(self.name.builder, Func::Select, T::DTYPE, &[&self, &then, &otherwise])
    }
}

macro_rules! operators {
    ($($trait:ident::$method:ident = $func:ident for $($number:ty),*;)*) => {$(
        impl<'k, T: Element, O: Operand<T>> ops::$trait<O> for Val<'k, T> {
            type Output = Self;

            #[track_caller]
            fn $method(self, other: O) -> Self {
                apply(self.name.builder, Func::$func, T::DTYPE, &[&self, &other])
            }
        }

        $(impl<'k> ops::$trait<Val<'k, $number>> for $number {
            type Output = Val<'k, $number>;

            #[track_caller]
            fn $method(self, other: Self::Output) -> Self::Output {
                apply(other.name.builder, Func::$func, <$number>::DTYPE, &[&self, &other])
            }
        })*
    )*};
}

operators! {
    Add::add = Add for i8, i16, i32, i64, u8, u16, u32, u64, f16, bf16, f32, f64;
    Sub::sub = Sub for i8, i16, i32, i64, u8, u16, u32, u64, f16, bf16, f32, f64;
    Mul::mul = Mul for i8, i16, i32, i64, u8, u16, u32, u64, f16, bf16, f32, f64;
    Div::div = Div for i8, i16, i32, i64, u8, u16, u32, u64, f16, bf16, f32, f64;
    Rem::rem = Fmod for i8, i16, i32, i64, u8, u16, u32, u64, f16, bf16, f32, f64;
    BitAnd::bitand = And for;
    BitOr::bitor = Or for;
    BitXor::bitxor = Xor for;
    Shl::shl = Shl for i8, i16, i32, i64, u8, u16, u32, u64;
    Shr::shr = Shr for i8, i16, i32, i64, u8, u16, u32, u64;
}

impl<T: Element> ops::Neg for Val<'_, T> {
    type Output = Self;

    #[track_caller]
    fn neg(self) -> Self {
        apply(self.name.builder, Func::Neg, T::DTYPE, &[&self])
    }
}

impl<T: Element> ops::Not for Val<'_, T> {
    type Output = Self;

    #[track_caller]
    fn not(self) -> Self {
        apply(self.name.builder, Func::Not, T::DTYPE, &[&self])
    }
}
