//! Arrays in bulk: building them a block at a time, and moving blocks in and out of the types that arithmetic is done in.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use bytes::Bytes;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use rayon::prelude::*;

use super::{Array, spares};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::scalar::{Arithmetic, Scalar};

/// The elements in a block: enough to hide the cost of choosing a loop, and few enough to stay in the cache.
pub(crate) const BLOCK: usize = 4096;

/// Evaluates `$body` with `$word` as the unsigned integer that is as wide as `$dtype`, for code that only moves bits.
macro_rules! with_word {
    ($dtype:expr, $word:ident => $body:expr) => {
        $crate::array::with_word!($dtype.bytes(), $word => $body; 1 => u8, 2 => u16, 4 => u32, _ => u64)
    };
    ($key:expr, $name:ident => $body:expr; $($case:pat => $rust:ty),*) => {
        match $key {
            $($case => {
                type $name = $rust;
                $body
            })*
        }
    };
}
pub(crate) use with_word;

/// Evaluates `$body` with `$type` as the [`Arithmetic`] type that `$dtype` is computed in.
macro_rules! with_compute_type {
    ($dtype:expr, $type:ident => $body:expr) => {
        $crate::array::with_word!($dtype.computed_as(), $type => $body;
            $crate::dtype::DType::F32 => f32, $crate::dtype::DType::F64 => f64, _ => i128)
    };
}
pub(crate) use with_compute_type;

/// A compute type that blocks can be moved through.
pub(crate) trait Widened: Arithmetic {
    /// The elements of an array whose dtype is computed in this type.
    fn load(array: &Array) -> Vec<Self>;

    /// Rounds or wraps `values` into `out`, which holds as many elements of `dtype`.
    fn store(values: &[Self], dtype: DType, out: &mut [u8]);
}

impl Widened for f32 {
    fn load(array: &Array) -> Vec<f32> {
        match array.dtype {
            DType::F16 => array.words::<f16>().to_f32_vec(),
            DType::BF16 => array.words::<bf16>().to_f32_vec(),
            _ => array.words().to_vec(),
        }
    }

    fn store(values: &[f32], dtype: DType, out: &mut [u8]) {
        match dtype {
            DType::F16 => cast_slice_mut::<u8, f16>(out).convert_from_f32_slice(values),
            DType::BF16 => cast_slice_mut::<u8, bf16>(out).convert_from_f32_slice(values),
            _ => out.copy_from_slice(cast_slice(values)),
        }
    }
}

impl Widened for f64 {
    fn load(array: &Array) -> Vec<f64> {
        array.words().to_vec()
    }

    fn store(values: &[f64], _: DType, out: &mut [u8]) {
        out.copy_from_slice(cast_slice(values));
    }
}

impl Widened for i128 {
    fn load(array: &Array) -> Vec<i128> {
        let spare = if array.dtype.is_signed() { 128 - array.dtype.bits() } else { 0 };
        with_word!(array.dtype, W => array.words::<W>().iter().map(|&word| i128::from(word) << spare >> spare).collect())
    }

    fn store(values: &[i128], dtype: DType, out: &mut [u8]) {
        with_word!(dtype, W => cast_slice_mut(out).iter_mut().zip(values).for_each(|(out, &value)| *out = value as W));
    }
}

impl Array {
    /// The number of elements in `shape`, if their bytes can be addressed.
    pub(crate) fn count(dtype: DType, shape: &[usize]) -> Result<usize> {
        // The strides must fit too, even where an empty axis leaves no elements.
        let nonempty = Vec::from_iter(shape.iter().map(|&extent| extent.max(1)));
        dtype.tensor_bytes(&nonempty).map(|_| shape.iter().product()).ok_or_else(|| too_large(dtype, shape))
    }

    /// The bytes of an array of `shape`, if they can be addressed.
    pub(super) fn byte_count(dtype: DType, shape: &[usize]) -> Result<usize> {
        dtype.tensor_bytes(&[Array::count(dtype, shape)?]).ok_or_else(|| too_large(dtype, shape))
    }

    /// An array whose bytes `fill` writes. They start as zeros, and it is not called if there are none.
    pub(crate) fn build(dtype: DType, shape: &[usize], fill: impl FnOnce(&mut [u8])) -> Result<Array> {
        let length = Array::byte_count(dtype, shape)?;
        // Only a vector of bytes can be had back for `Array::changed`, so it is aligned by hand.
        let mut bytes = bytemuck::try_zeroed_vec::<u8>(length + 7).map_err(|()| too_large(dtype, shape))?;
        let start = bytes.as_ptr().addr().wrapping_neg() % 8;
        if length > 0 {
            fill(&mut bytes[start..start + length]);
        }
        Ok(Array { dtype, shape: shape.to_vec(), bytes: Bytes::from(bytes).slice(start..start + length) })
    }

    /// As [`Array::build`], for a `fill` that overwrites every byte.
    pub(crate) fn overwrite(dtype: DType, shape: &[usize], fill: impl FnOnce(&mut [u8])) -> Result<Array> {
        let Some(mut bytes) = spares::take(Array::byte_count(dtype, shape)?) else {
            return Array::build(dtype, shape, fill);
        };
        fill(&mut bytes);
        Ok(Array { dtype, shape: shape.to_vec(), bytes: bytes.freeze() })
    }

    /// The array after `change` has been given each block's positions and bytes. It is copied first only if another
    /// array shares its elements.
    pub(crate) fn changed(self, change: &(dyn Fn(Range<usize>, &mut [u8]) + Sync)) -> Result<Array> {
        let Array { dtype, shape, bytes } = self;
        match bytes.try_into_mut() {
            Ok(mut own) => {
                in_blocks(dtype, &mut own, change);
                Ok(Array { dtype, shape, bytes: own.freeze() })
            }
            Err(shared) => Array::from_blocks(dtype, &shape, &|positions, out| {
                out.copy_from_slice(&shared[positions.start * dtype.bytes()..][..out.len()]);
                change(positions, out);
            }),
        }
    }

    /// An array built in parallel. `fill` is given a block's positions, and writes its bytes, which start as zeros.
    pub(crate) fn from_blocks(
        dtype: DType,
        shape: &[usize],
        fill: &(dyn Fn(Range<usize>, &mut [u8]) + Sync),
    ) -> Result<Array> {
        Array::overwrite(dtype, shape, |bytes| {
            in_blocks(dtype, bytes, &|positions, out| {
                out.fill(0);
                fill(positions, out);
            });
        })
    }

    /// The elements at `positions`, along one axis. Nothing is copied.
    pub(crate) fn block(&self, positions: Range<usize>) -> Array {
        let bytes = self.bytes.slice(positions.start * self.dtype.bytes()..positions.end * self.dtype.bytes());
        Array { dtype: self.dtype, shape: vec![positions.len()], bytes }
    }

    /// The elements' bits, as any type of their width.
    pub(crate) fn words<W: bytemuck::Pod>(&self) -> &[W] {
        if self.is_empty() { &[] } else { cast_slice(&self.bytes) }
    }

    /// The elements converted to `dtype`, as a graph's `cast` converts them.
    ///
    /// Floats round to nearest. A float becomes an integer by truncation, saturating, with NaN giving 0. Integers wrap.
    /// It fails if the result does not fit in memory, or would lose imaginary parts.
    pub fn cast(&self, dtype: DType) -> Result<Array> {
        if dtype == self.dtype {
            return Ok(self.clone());
        }
        if dtype.is_complex() || self.dtype.is_complex() {
            return self.cast_complex(dtype);
        }
        Array::from_blocks(dtype, &self.shape, &|positions, out| self.block(positions).cast_into(dtype, out))
    }

    pub(crate) fn cast_into(&self, dtype: DType, out: &mut [u8]) {
        match (self.dtype.computed_as(), dtype.computed_as()) {
            (DType::F32, DType::F32) => f32::store(&f32::load(self), dtype, out),
            (DType::F32, DType::F64) => {
                f64::store(&f32::load(self).into_iter().map(f64::from).collect::<Vec<_>>(), dtype, out)
            }
            _ if dtype == self.dtype => out.copy_from_slice(&self.bytes),
            // Images come so.
            (_, DType::F32) if self.dtype == DType::U8 => {
                f32::store(&self.words::<u8>().iter().copied().map(f32::from).collect::<Vec<_>>(), dtype, out)
            }
            _ => store_scalars(dtype, &mut self.scalars().map(|scalar| scalar.cast(dtype)), out),
        }
    }
}

fn in_blocks(dtype: DType, bytes: &mut [u8], work: &(dyn Fn(Range<usize>, &mut [u8]) + Sync)) {
    bytes.par_chunks_mut(BLOCK * dtype.bytes()).enumerate().for_each(|(block, out)| {
        work(block * BLOCK..block * BLOCK + out.len() / dtype.bytes(), out);
    });
}

/// Writes `scalars`, which are of `dtype`, into `out`.
pub(crate) fn store_scalars(dtype: DType, scalars: &mut dyn Iterator<Item = Scalar>, out: &mut [u8]) {
    with_word!(dtype, W => cast_slice_mut(out).iter_mut().zip(scalars).for_each(|(out, x)| *out = x.bits() as W));
}

fn too_large(dtype: DType, shape: &[usize]) -> Error {
    Error::new(format!("a tensor of {dtype}{shape:?} does not fit in the host's memory")).help("use smaller sizes")
}
