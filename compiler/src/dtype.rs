//! Element types.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::error::Error;

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub enum DType {
    /// `true` or `false`, stored as one byte that is 1 or 0.
    Bool,
    /// An 8-bit signed integer.
    I8,
    /// A 16-bit signed integer.
    I16,
    /// A 32-bit signed integer.
    I32,
    /// A 64-bit signed integer.
    I64,
    /// An 8-bit unsigned integer.
    U8,
    /// A 16-bit unsigned integer.
    U16,
    /// A 32-bit unsigned integer.
    U32,
    /// A 64-bit unsigned integer.
    U64,
    /// IEEE 754 half precision.
    F16,
    /// bfloat16: the range of `F32` with 8 bits of precision.
    BF16,
    /// IEEE 754 single precision.
    F32,
    /// IEEE 754 double precision.
    F64,
    /// A complex number of two `F32`s, the real part first.
    C64,
    /// A complex number of two `F64`s.
    C128,
    /// FP8 with 4 bits of exponent: up to 448, with a NaN and no infinities. It is stored, moved and cast, and takes no arithmetic.
    F8E4M3,
    /// FP8 with 5 bits of exponent: the upper byte of an `F16`.
    F8E5M2,
}

use DType::*;

/// All that is known of a dtype. Every query is answered from this.
struct Properties {
    name: &'static str,
    /// The width of an element in memory.
    bits: u32,
    class: Class,
    /// The type in which arithmetic on it is done.
    compute: DType,
}

#[derive(PartialEq, Eq)]
enum Class {
    Boolean,
    Signed,
    Unsigned,
    Float,
    Fp8,
    Complex,
}

impl DType {
    /// Every dtype.
    pub const ALL: &[DType] =
        &[Bool, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64, C64, C128, F8E4M3, F8E5M2];

    /// Every dtype that takes real arithmetic.
    #[doc(hidden)]
    pub const REAL: &[DType] = DType::ALL.split_at(DType::ALL.len() - 4).0;

    #[inline]
    fn properties(self) -> &'static Properties {
        match self {
            Bool => &Properties { name: "bool", bits: 8, class: Class::Boolean, compute: Bool },
            I8 => &Properties { name: "i8", bits: 8, class: Class::Signed, compute: I8 },
            I16 => &Properties { name: "i16", bits: 16, class: Class::Signed, compute: I16 },
            I32 => &Properties { name: "i32", bits: 32, class: Class::Signed, compute: I32 },
            I64 => &Properties { name: "i64", bits: 64, class: Class::Signed, compute: I64 },
            U8 => &Properties { name: "u8", bits: 8, class: Class::Unsigned, compute: U8 },
            U16 => &Properties { name: "u16", bits: 16, class: Class::Unsigned, compute: U16 },
            U32 => &Properties { name: "u32", bits: 32, class: Class::Unsigned, compute: U32 },
            U64 => &Properties { name: "u64", bits: 64, class: Class::Unsigned, compute: U64 },
            F16 => &Properties { name: "f16", bits: 16, class: Class::Float, compute: F32 },
            BF16 => &Properties { name: "bf16", bits: 16, class: Class::Float, compute: F32 },
            F32 => &Properties { name: "f32", bits: 32, class: Class::Float, compute: F32 },
            F64 => &Properties { name: "f64", bits: 64, class: Class::Float, compute: F64 },
            C64 => &Properties { name: "c64", bits: 64, class: Class::Complex, compute: C64 },
            C128 => &Properties { name: "c128", bits: 128, class: Class::Complex, compute: C128 },
            F8E4M3 => &Properties { name: "f8e4m3", bits: 8, class: Class::Fp8, compute: F8E4M3 },
            F8E5M2 => &Properties { name: "f8e5m2", bits: 8, class: Class::Fp8, compute: F8E5M2 },
        }
    }

    /// The bits that one element takes.
    #[inline]
    pub fn bits(self) -> u32 {
        self.properties().bits
    }

    /// The bytes that one element takes.
    #[inline]
    pub fn bytes(self) -> usize {
        self.bits().div_ceil(8) as usize
    }

    /// The bytes that a dense tensor of `shape` takes, or `None` if that is more than any allocation can hold.
    #[doc(hidden)]
    pub fn tensor_bytes(self, shape: &[usize]) -> Option<usize> {
        let bits = shape.iter().fold(u128::from(self.bits()), |bits, &extent| bits.saturating_mul(extent as u128));
        isize::try_from(bits.div_ceil(8)).ok().map(isize::unsigned_abs)
    }

    /// Whether this is `F8E4M3` or `F8E5M2`.
    #[inline]
    pub fn is_fp8(self) -> bool {
        self.properties().class == Class::Fp8
    }

    /// Whether this is a real floating-point type that takes arithmetic, which FP8 does not.
    #[inline]
    pub fn is_float(self) -> bool {
        self.properties().class == Class::Float
    }

    /// Whether this is `C64` or `C128`.
    #[inline]
    pub fn is_complex(self) -> bool {
        self.properties().class == Class::Complex
    }

    /// The type of each part of a complex number, and otherwise this one.
    #[inline]
    pub fn real(self) -> DType {
        match self {
            C64 => F32,
            C128 => F64,
            real => real,
        }
    }

    /// The complex type whose parts are `F64` if this type's are, and otherwise `F32`.
    pub fn complex(self) -> DType {
        if self.real() == F64 { C128 } else { C64 }
    }

    /// Whether this is `F16` or `BF16`.
    #[inline]
    pub fn is_half(self) -> bool {
        self.is_float() && self.bits() == 16
    }

    /// Whether this is a signed or unsigned integer type. `Bool` is not.
    #[inline]
    pub fn is_integer(self) -> bool {
        matches!(self.properties().class, Class::Signed | Class::Unsigned)
    }

    /// Whether this type has negative values.
    #[inline]
    pub fn is_signed(self) -> bool {
        matches!(self.properties().class, Class::Signed | Class::Float | Class::Fp8 | Class::Complex)
    }

    /// The type in which arithmetic on this one is done: `F32` for the halves, otherwise itself.
    #[doc(hidden)]
    #[inline]
    pub fn computed_as(self) -> DType {
        self.properties().compute
    }

    /// The lower-case name, as in `"bf16"`.
    pub fn name(self) -> &'static str {
        self.properties().name
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(text: &str) -> Result<DType, Error> {
        DType::ALL.iter().copied().find(|dtype| dtype.name().eq_ignore_ascii_case(text)).ok_or_else(|| {
            let names: Vec<_> = DType::ALL.iter().map(|dtype| dtype.name()).collect();
            Error::new(format!("{text:?} is not a dtype")).help(format!("use one of {}", names.join(", ")))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_size_of_a_tensor_never_wraps() {
        assert_eq!(BF16.tensor_bytes(&[3, 5]), Some(30));
        assert_eq!(Bool.tensor_bytes(&[]), Some(1));
        assert_eq!(F64.tensor_bytes(&[usize::MAX, usize::MAX, usize::MAX, 0]), Some(0));
        assert_eq!(U8.tensor_bytes(&[isize::MAX as usize]), Some(isize::MAX as usize));
        assert_eq!(U16.tensor_bytes(&[1 << 31, 1 << 31]), None);
    }
}
