//! Quantising a checkpoint of floats as it loads, by rounding to nearest.

use std::str::FromStr;

use anyhow::{Context, Error, Result, bail, ensure};
use rayon::prelude::*;
use symfuse::files::Tensors;
use symfuse::prelude::*;

use super::store_codes;

/// The lengths of a group of 4-bit codes. A matrix gets the first that divides its rows.
const GROUPS: [usize; 3] = [128, 64, 32];

/// What a matrix of floats is rounded to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Quantisation {
    /// Bytes, with a scale for each row.
    Int8,
    /// Four bits, with a scale and a zero point for each group of 128.
    Int4,
}

impl FromStr for Quantisation {
    type Err = Error;

    fn from_str(text: &str) -> Result<Quantisation> {
        match &*text.to_lowercase() {
            "int8" => Ok(Quantisation::Int8),
            "int4" => Ok(Quantisation::Int4),
            _ => bail!("{text:?} is not a quantisation: use int8 or int4"),
        }
    }
}

impl Quantisation {
    /// Replaces the matrix `name` of `stored` by its quantised parts.
    pub fn apply(self, name: &str, stored: &mut Tensors) -> Result<()> {
        let matrix = stored.get(name).with_context(|| format!("there is no {name:?} to quantise"))?;
        let (&[rows, columns @ (1..)], true) = (matrix.shape(), matrix.dtype().is_float()) else {
            bail!("{name:?} cannot be quantised, since it is not a matrix of floats");
        };
        let group = match self {
            Quantisation::Int8 => Some(columns),
            Quantisation::Int4 => GROUPS.into_iter().find(|group| columns % group == 0),
        };
        let group = group.with_context(|| {
            format!("{name:?} cannot have 4 bits, since its rows of {columns} are no multiple of 32")
        })?;
        let matrix = matrix.cast(F32)?;
        let values = matrix.as_slice::<f32>()?;
        ensure!(
            values.par_iter().all(|value| value.is_finite()),
            "{name:?} cannot be quantised, since it is not finite"
        );

        let mut codes = vec![0; values.len()];
        let groups = values.par_chunks(group).zip(codes.par_chunks_mut(group));
        let (scales, zeros): (Vec<_>, Vec<_>) = groups.map(|(values, codes)| self.round(values, codes)).unzip();
        stored.remove(name);
        stored.insert(format!("{name}.scales"), Array::new([rows, columns / group], scales)?);
        if self == Quantisation::Int4 {
            stored.insert(format!("{name}.zeros"), Array::new([rows, columns / group], zeros)?);
        }
        store_codes(name, &codes, if self == Quantisation::Int4 { 4 } else { 8 }, columns, stored)
    }

    /// Sets the `codes` of one group, and returns its scale and its zero point.
    fn round(self, values: &[f32], codes: &mut [u8]) -> (bf16, u8) {
        let [least, most] = [f32::min, f32::max].map(|extreme| values.iter().copied().fold(0.0, extreme));
        let (step, greatest) = match self {
            Quantisation::Int8 => (most.max(-least) / 127.0, 255.0),
            Quantisation::Int4 => (most / 15.0 - least / 15.0, 15.0),
        };
        // Rounded up, so that no value is out of reach.
        let scale = bf16::from_f32((step * (1.0 + 1.0 / 256.0)).max(f32::MIN_POSITIVE));
        let zero = if self == Quantisation::Int8 { 128.0 } else { (-least / scale.to_f32()).round() };
        for (code, value) in codes.iter_mut().zip(values) {
            *code = ((value / scale.to_f32()).round() + zero).clamp(0.0, greatest) as u8;
        }
        (scale, zero as u8)
    }
}
