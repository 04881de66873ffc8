//! Converting a user's tensor to the dtype that a graph declares, without changing a value.

use rayon::prelude::*;
use symfuse_compiler::scalar::Scalar;

use crate::files::check_unchanged;
use crate::{Array, DType, Number, Refusal, Result};

/// Refuses to convert the tensor `name` to `dtype` if a value would change. If `may_round`, only overflowing counts as a
/// change. It holds no converted copy, and reads no element if every value of the one dtype fits in the other.
pub(crate) fn check(name: &str, array: &Array, dtype: DType, may_round: bool) -> Result<(), Refusal> {
    if array.dtype().is_complex() && !dtype.is_complex() {
        return Err(Refusal::new(format!("{name:?} holds {dtype}, which has no room for imaginary parts")));
    }
    let [from, dtype] = [array.dtype(), dtype].map(DType::real);
    if always_fits(from, dtype) {
        return Ok(());
    }
    let is_changed = |old: &Scalar| match (old.number(), old.cast(dtype).number()) {
        (old, new) if may_round => old.to_f64().is_finite() != new.to_f64().is_finite(),
        (Number::Int(old), Number::Int(new)) => old != new,
        (Number::Int(int), Number::Float(float)) | (Number::Float(float), Number::Int(int)) => {
            float != int as f64 || float as i128 != int
        }
        (old, new) => old.to_f64() != new.to_f64(),
    };
    let scalar = |element: &[u8]| {
        let mut bits = [0; 8];
        bits[..element.len()].copy_from_slice(element);
        Scalar::from_bits(from, u64::from_le_bytes(bits))
    };
    let blocks = array.as_bytes().par_chunks(1 << 16);
    match blocks.find_map_first(|block| block.chunks_exact(from.bytes()).map(scalar).find(is_changed)) {
        None => Ok(()),
        Some(old) => Err(Refusal::new(format!(
            "{name:?} holds {dtype}, in which the value {old} would become {}",
            old.cast(dtype)
        ))),
    }
}

/// `array` as `dtype`, for a conversion that has been checked.
pub(crate) fn convert(array: &Array, dtype: DType) -> Result<Array> {
    let converted = array.cast(dtype)?;
    check_unchanged(array.as_bytes()).map(|()| converted)
}

fn always_fits(from: DType, to: DType) -> bool {
    let is_wider = to.bytes() > from.bytes();
    match (from, to) {
        _ if from == to => true,
        (DType::Bool, _) => true,
        _ if from.is_float() || from.is_fp8() => is_wider && to.is_float(),
        // A float's significand has at least half of its bits.
        _ => is_wider && (to.is_float() || to.is_signed() || !from.is_signed()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_not_looked_at_survives() {
        for (&from, &to) in DType::REAL.iter().flat_map(|from| DType::REAL.iter().map(move |to| (from, to))) {
            let extremes = Array::from(vec![f64::MIN, -1.0, 0.0, 65504.0, f64::MAX]).cast(from).unwrap();
            let survives = extremes.cast(to).unwrap().cast(from).unwrap() == extremes;
            assert!(survives || !always_fits(from, to), "{from} to {to}");
        }
        assert!(always_fits(DType::U8, DType::F32) && always_fits(DType::U8, DType::BF16));
        assert!(check("x", &vec![-1i8].into(), DType::U16, false).is_err());
        assert!(check("x", &vec![(1 << 24) + 1].into(), DType::F32, false).is_err());
    }
}
