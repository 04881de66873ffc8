//! One value of one dtype.

use std::fmt;

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};

use crate::dtype::DType;

/// A number that has no dtype yet, such as a literal in the user's program. It holds any element exactly.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Number {
    /// A truth value.
    Bool(bool),
    /// An integer.
    Int(i128),
    /// A float.
    Float(f64),
}

impl Number {
    /// The nearest `f64`.
    pub fn to_f64(self) -> f64 {
        match self {
            Number::Bool(value) => f64::from(value),
            Number::Int(value) => value as f64,
            Number::Float(value) => value,
        }
    }

    fn to_f32(self) -> f32 {
        if let Number::Int(value) = self { value as f32 } else { self.to_f64() as f32 }
    }

    /// The value cut to an `f32` whose last bit is set if anything was lost, so that rounding it again to a half
    /// gives what rounding once would.
    fn to_odd_f32(self) -> f32 {
        let near = self.to_f32();
        let order = match self {
            Number::Int(value) => (near.abs() as u128).partial_cmp(&value.unsigned_abs()),
            _ => f64::from(near.abs()).partial_cmp(&self.to_f64().abs()),
        };
        match order {
            Some(std::cmp::Ordering::Greater) => f32::from_bits((near.to_bits() - 1) | 1),
            Some(std::cmp::Ordering::Less) => f32::from_bits(near.to_bits() | 1),
            _ => near,
        }
    }
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Number::Bool(value) => write!(f, "{value}"),
            Number::Int(value) => write!(f, "{value}"),
            Number::Float(value) => write!(f, "{value:?}"),
        }
    }
}

macro_rules! number_from {
    ($variant:ident($wide:ty): $($narrow:ty),*) => {$(
        impl From<$narrow> for Number {
            fn from(value: $narrow) -> Number {
                Number::$variant(<$wide>::from(value))
            }
        }
    )*};
}
number_from!(Bool(bool): bool);
number_from!(Int(i128): i8, i16, i32, i64, u8, u16, u32, u64);
number_from!(Float(f64): f16, bf16, f32, f64);

impl From<usize> for Number {
    fn from(value: usize) -> Number {
        Number::from(value as u64)
    }
}

/// A real value with its dtype, compared by its bits: `0.0` and `-0.0` differ, and a NaN equals itself.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Scalar {
    dtype: DType,
    bits: u64,
}

impl Scalar {
    /// Converts `number` as [`Func::Cast`](super::Func::Cast) does. A complex dtype stands for that of its parts.
    pub fn new(dtype: DType, number: impl Into<Number>) -> Scalar {
        let (dtype, number) = (dtype.real(), number.into());
        let width = dtype.bits();
        let bits = match (dtype, number) {
            (DType::Bool, _) => u64::from(number.to_f64() != 0.0),
            (DType::F16, _) => f16::from_f32(number.to_odd_f32()).to_bits().into(),
            (DType::BF16, _) => bf16::from_f32(number.to_odd_f32()).to_bits().into(),
            (DType::F8E4M3, _) => F8E4M3::from_f32(number.to_odd_f32()).to_bits().into(),
            (DType::F8E5M2, _) => F8E5M2::from_f32(number.to_odd_f32()).to_bits().into(),
            (DType::F32, _) => number.to_f32().to_bits().into(),
            (DType::F64, _) => number.to_f64().to_bits(),
            (_, Number::Bool(value)) => value.into(),
            (_, Number::Int(value)) => value as u64,
            (_, Number::Float(value)) => {
                let least = if dtype.is_signed() { -1i128 << (width - 1) } else { 0 };
                (value as i128).clamp(least, least + (1 << width) - 1) as u64
            }
        };
        Scalar::from_bits(dtype, bits)
    }

    /// The value whose representation is the low bits of `bits`.
    pub fn from_bits(dtype: DType, bits: u64) -> Scalar {
        Scalar { dtype, bits: bits & (u64::MAX >> (64 - dtype.bits())) }
    }

    /// The dtype.
    pub fn dtype(self) -> DType {
        self.dtype
    }

    /// The representation, padded with zeros.
    pub fn bits(self) -> u64 {
        self.bits
    }

    /// The exact value.
    pub fn number(self) -> Number {
        let spare = 64 - self.dtype.bits();
        match self.dtype {
            DType::Bool => Number::Bool(self.bits != 0),
            DType::F16 => f16::from_bits(self.bits as u16).into(),
            DType::BF16 => bf16::from_bits(self.bits as u16).into(),
            DType::F8E4M3 => F8E4M3::from_bits(self.bits as u8).to_f32().into(),
            DType::F8E5M2 => f16::from_bits((self.bits as u16) << 8).into(),
            DType::F32 => f32::from_bits(self.bits as u32).into(),
            DType::F64 => f64::from_bits(self.bits).into(),
            dtype if dtype.is_signed() => ((self.bits << spare) as i64 >> spare).into(),
            _ => self.bits.into(),
        }
    }

    /// The value converted to `dtype`.
    pub fn cast(self, dtype: DType) -> Scalar {
        Scalar::new(dtype, self.number())
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.dtype.computed_as() {
            DType::F32 => write!(f, "{:?}", self.number().to_f32()),
            _ => self.number().fmt(f),
        }
    }
}

impl fmt::Debug for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}({self})", self.dtype)
    }
}
