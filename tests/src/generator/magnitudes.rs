//! How large the elements of a random tensor are. Rewrites that are harmless near 1 overflow and cancel elsewhere.

use symfuse::prelude::*;

use super::maker::Maker;

/// The distribution of a new float tensor. A third are standard normal. The others have a magnitude of their own, and
/// half of those lie close around an offset of that size, so that their differences cancel.
pub fn distribution(m: &Maker<'_>, dtype: DType) -> Init {
    // The greatest exponent, which leaves room for five deviations, and the most digits that an offset takes.
    let (reach, digits) = match dtype {
        F16 => (m.pick([13, 13, 6]), 7),
        BF16 => (m.pick([13, 6, 40]), 5),
        F32 => (m.pick([13, 6, 40]), 18),
        _ => (m.pick([13, 6, 100]), 44),
    };
    let exponent = m.pick([m.between(0, reach), m.between(0, reach), reach]) as i32 * m.pick([1, -1]);
    let (mean, std) = match m.below(3) {
        0 => (0.0, 1.0),
        1 => (0.0, 2f64.powi(exponent)),
        _ => (m.pick([1.5, -1.5]) * 2f64.powi(exponent), 2f64.powi(exponent - m.between(1, digits) as i32)),
    };
    Init::Normal { mean, std, seed: 0 }
}
