//! The precision in which a formula may be regrouped.
//!
//! Turning `(D @ X) @ w` into `D @ (X @ w)` makes a value, `X @ w`, that the formula never had. It may overflow where
//! `D @ X` does not. And if `D` takes differences of rows near 1e6, which is exact, the rounding of `X @ w` swamps them.
//!
//! So new values are held in `f64`. Differences of `p`-bit numbers cancel at most `p` bits, which leaves a full `p` only
//! if there were `2p` and a few more for the length of the sum. That is why `f32`, with 24, will not do for `f16`, with
//! 11. Nor will it for `bf16`, whose range is no smaller than its own.

use crate::dtype::DType;
use crate::options::Options;

/// What a rule must do to use associativity or distributivity.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Regrouping {
    /// Hold its new values in `f64`, and round only the result.
    Widened,
    /// Nothing: floats are treated as real numbers.
    Free,
}

impl Regrouping {
    pub fn of(options: &Options) -> Regrouping {
        if options.reassociate && !options.strict { Regrouping::Free } else { Regrouping::Widened }
    }

    /// Whether a formula may be regrouped in its own dtype. Integers wrap, so every order gives them the same result.
    pub fn is_free(self, written: DType) -> bool {
        self == Regrouping::Free || !written.is_float()
    }

    /// The dtype of the new values of a formula in `written`, or `None` if it must keep its order.
    pub fn dtype(self, written: DType) -> Option<DType> {
        match written {
            _ if self.is_free(written) => Some(written),
            DType::F64 => None,
            _ => Some(DType::F64),
        }
    }
}
