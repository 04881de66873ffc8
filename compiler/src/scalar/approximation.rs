//! The approximate intrinsics: quicker forms of a few `f32` functions. `docs/numerics.md` has their errors.

/// A function that the hardware approximates. Lowering chooses one only where its error is lost in later rounding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Approximation {
    /// `exp(x)`, by `ex2.approx`.
    Exp,
    /// `x / y`, by `rcp.approx`.
    Div,
    /// `tanh(x)`, by `tanh.approx`.
    Tanh,
    /// `erf(x)` with a small absolute error, for a result that is added to 1.
    OffsetErf,
    /// `x / y` where `x` is 1 or -1 and `y` is positive and not subnormal.
    NormalReciprocal,
    /// `rsqrt(x)` where `x` is positive and not subnormal.
    NormalRsqrt,
}

impl Approximation {
    /// Roughly the instructions that it takes.
    pub fn cost(self) -> u32 {
        match self {
            Approximation::OffsetErf => 11,
            _ => 3,
        }
    }
}
