//! The scalar functions that every tensor operation comes down to.

use std::fmt;

use super::{Number, Scalar};
use crate::dtype::DType;

/// The dtypes that a function takes.
#[derive(Clone, Copy)]
enum Takes {
    Any,
    Numbers,
    Floats,
    Integers,
    /// Integers and `Bool`.
    Bits,
    /// `U64` alone.
    Words,
}

/// Declares [`Func`] from rows of `Variant = name, arity, operands, cost in additions`.
macro_rules! functions {
    ($($(#[$doc:meta])* $variant:ident = $name:literal, $arity:literal, $takes:ident, $cost:literal;)*) => {
        /// An elementwise function. Its operands share one dtype, apart from the condition of [`Func::Select`].
        ///
        /// Floats follow IEEE 754 and NumPy. Integers wrap in their own width.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum Func {
            $($(#[$doc])* #[doc = concat!("\n\nSpelled `", $name, "`.")] $variant,)*
            /// Converts the value. Floats round to nearest, ties to even, in one step. A float becomes an integer by
            /// truncation, saturating, with NaN giving 0. Integers wrap. Anything but 0 is `true`.
            Cast(DType),
            /// Reads the same bits as another type of the same width. Neither is `Bool`.
            Bitcast(DType),
            /// The value itself. Passes put it after a view to have that stored in its own order, and no rule removes it.
            Copy,
        }

        impl Func {
            /// Every function that has no parameter.
            pub const PLAIN: &[Func] = &[$(Func::$variant),*];

            fn row(self) -> (&'static str, usize, Takes, u32) {
                match self {
                    $(Func::$variant => ($name, $arity, Takes::$takes, $cost),)*
                    Func::Cast(_) => ("cast", 1, Takes::Any, 1),
                    Func::Bitcast(_) => ("bitcast", 1, Takes::Numbers, 1),
                    Func::Copy => ("copy", 1, Takes::Any, 1),
                }
            }
        }
    };
}

functions! {
    Neg = "neg", 1, Numbers, 1;
    Abs = "abs", 1, Numbers, 1;
    /// -1, 0 or 1, and NaN for NaN. Both zeros give +0.
    Sign = "sign", 1, Numbers, 2;
    Not = "not", 1, Bits, 1;
    Sqrt = "sqrt", 1, Floats, 8;
    Rsqrt = "rsqrt", 1, Floats, 6;
    Exp = "exp", 1, Floats, 10;
    Exp2 = "exp2", 1, Floats, 6;
    Expm1 = "expm1", 1, Floats, 20;
    Log = "log", 1, Floats, 20;
    Log2 = "log2", 1, Floats, 20;
    Log10 = "log10", 1, Floats, 20;
    Log1p = "log1p", 1, Floats, 20;
    Sin = "sin", 1, Floats, 30;
    Cos = "cos", 1, Floats, 30;
    Tan = "tan", 1, Floats, 40;
    Asin = "asin", 1, Floats, 25;
    Acos = "acos", 1, Floats, 25;
    Atan = "atan", 1, Floats, 25;
    Sinh = "sinh", 1, Floats, 25;
    Cosh = "cosh", 1, Floats, 20;
    Tanh = "tanh", 1, Floats, 18;
    Asinh = "asinh", 1, Floats, 40;
    Acosh = "acosh", 1, Floats, 40;
    Atanh = "atanh", 1, Floats, 35;
    Erf = "erf", 1, Floats, 22;
    Erfc = "erfc", 1, Floats, 40;
    /// The logarithm of the absolute value of the gamma function.
    Lgamma = "lgamma", 1, Floats, 80;
    /// The Bessel functions of the first and second kinds.
    J0 = "j0", 1, Floats, 60;
    J1 = "j1", 1, Floats, 60;
    Y0 = "y0", 1, Floats, 80;
    Y1 = "y1", 1, Floats, 80;
    Floor = "floor", 1, Floats, 2;
    Ceil = "ceil", 1, Floats, 2;
    /// To the nearest integer, ties to even.
    Round = "round", 1, Floats, 2;
    Trunc = "trunc", 1, Floats, 2;
    Add = "add", 2, Numbers, 1;
    Sub = "sub", 2, Numbers, 1;
    Mul = "mul", 2, Numbers, 1;
    /// On integers this truncates, and dividing by 0 gives 0.
    Div = "div", 2, Numbers, 8;
    /// NumPy's `floor_divide`. An integer divided by 0 gives 0.
    FloorDiv = "floor_div", 2, Numbers, 25;
    /// NumPy's `remainder`, with the divisor's sign. An integer divisor of 0 gives 0.
    Rem = "rem", 2, Numbers, 25;
    /// C's remainder, with the dividend's sign. An integer divisor of 0 gives 0.
    Fmod = "fmod", 2, Numbers, 20;
    /// An integer to a negative power is 0, unless the base is 1 or -1.
    Pow = "pow", 2, Numbers, 60;
    Atan2 = "atan2", 2, Floats, 40;
    /// `log(exp(x) + exp(y))`, without overflow.
    LogAddExp = "logaddexp", 2, Floats, 35;
    /// NaN if either is. -0 is less than +0.
    Min = "min", 2, Any, 1;
    /// NaN if either is. -0 is less than +0.
    Max = "max", 2, Any, 1;
    And = "and", 2, Bits, 1;
    Or = "or", 2, Bits, 1;
    Xor = "xor", 2, Bits, 1;
    /// A count that is negative or at least the width gives 0.
    Shl = "shl", 2, Integers, 1;
    /// Keeps the sign of a signed type. A count that is negative or at least the width gives 0 or -1.
    Shr = "shr", 2, Integers, 1;
    /// The 64 random bits at a position, the first operand, in the stream of a key: Philox4x32-10.
    Philox = "philox", 2, Words, 16;
    Eq = "eq", 2, Any, 1;
    Ne = "ne", 2, Any, 1;
    Lt = "lt", 2, Any, 1;
    Le = "le", 2, Any, 1;
    /// The second operand where the first is true, and otherwise the third.
    Select = "select", 3, Any, 1;
}

impl Func {
    /// The name in rules and reports.
    pub fn name(self) -> &'static str {
        self.row().0
    }

    /// The number of operands.
    pub fn arity(self) -> usize {
        self.row().1
    }

    /// Roughly how many additions could be done in the same time.
    pub fn cost(self) -> u32 {
        self.row().3
    }

    /// Whether the result is `Bool` whatever the operands are.
    pub fn is_comparison(self) -> bool {
        matches!(self, Func::Eq | Func::Ne | Func::Lt | Func::Le)
    }

    /// Whether it does no arithmetic, and so takes FP8.
    pub fn moves_or_converts(self) -> bool {
        matches!(self, Func::Cast(_) | Func::Bitcast(_) | Func::Copy | Func::Select)
    }

    /// The result's dtype, or `None` if the function does not take these operands.
    pub fn result(self, operands: &[DType]) -> Option<DType> {
        let values = match (self, operands) {
            _ if operands.len() != self.arity() => return None,
            (Func::Select, [DType::Bool, values @ ..]) => values,
            (Func::Select, _) => return None,
            _ => operands,
        };
        let dtype = values[0];
        let accepted = match self.row().2 {
            Takes::Any => true,
            Takes::Numbers => dtype != DType::Bool,
            Takes::Floats => dtype.is_float(),
            Takes::Integers => dtype.is_integer(),
            Takes::Bits => dtype.is_integer() || dtype == DType::Bool,
            Takes::Words => dtype == DType::U64,
        };
        match self {
            _ if dtype.is_complex() && self != Func::Select => None,
            _ if dtype.is_fp8() && !self.moves_or_converts() => None,
            Func::Cast(to) | Func::Bitcast(to) if to.is_complex() => None,
            _ if !accepted || values.iter().any(|other| *other != dtype) => None,
            Func::Cast(to) => Some(to),
            Func::Bitcast(to) => (to.bits() == dtype.bits() && to != DType::Bool).then_some(to),
            _ if self.is_comparison() => Some(DType::Bool),
            _ => Some(dtype),
        }
    }
}

impl fmt::Display for Func {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Func::Cast(to) | Func::Bitcast(to) => write!(f, "{}<{to}>", self.name()),
            _ => f.write_str(self.name()),
        }
    }
}

/// How a reduction combines its elements, in any order. Halves accumulate in `F32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Reducer {
    /// The sum.
    Sum,
    /// The product.
    Prod,
    /// The least, or NaN if there is one. On `Bool` this is "all".
    Min,
    /// The greatest, or NaN if there is one. On `Bool` this is "any".
    Max,
    /// The logarithm of the sum of the exponentials. Only the passes make one.
    LogSumExp,
}

impl Reducer {
    /// The function that combines two elements.
    pub fn func(self) -> Func {
        match self {
            Reducer::Sum => Func::Add,
            Reducer::Prod => Func::Mul,
            Reducer::Min => Func::Min,
            Reducer::Max => Func::Max,
            Reducer::LogSumExp => Func::LogAddExp,
        }
    }

    /// The result of reducing no elements.
    pub fn identity(self, dtype: DType) -> Scalar {
        let value = match self {
            Reducer::Sum => 0.0,
            Reducer::Prod => 1.0,
            Reducer::Min => f64::INFINITY,
            Reducer::Max if dtype == DType::Bool => 0.0,
            Reducer::Max | Reducer::LogSumExp => f64::NEG_INFINITY,
        };
        Scalar::new(dtype, Number::Float(value))
    }

    /// The name in rules and reports.
    pub fn name(self) -> &'static str {
        match self {
            Reducer::Sum => "sum",
            Reducer::Prod => "prod",
            Reducer::Min => "amin",
            Reducer::Max => "amax",
            Reducer::LogSumExp => "logsumexp",
        }
    }
}
