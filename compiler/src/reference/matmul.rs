//! Batched matrix products.

use std::num::Wrapping;

use bytemuck::Pod;
use ndarray::linalg::general_mat_mul;
use ndarray::{ArrayView2, ArrayViewMut2, LinalgScalar, ShapeBuilder};
use rayon::prelude::*;

use super::strided::Strided;
use crate::array::Array;
use crate::dtype::DType;
use crate::error::Result;

/// The rows of a product that one thread takes: enough to pay for packing the right-hand matrix again.
const BAND: usize = 128;

pub fn matmul(a: &Strided, b: &Strided, dtype: DType, shape: &[usize]) -> Result<Array> {
    if a.shape.contains(&0) {
        return Array::build(dtype, shape, |_| {});
    }
    let wide = if a.dtype().is_float() { a.dtype().computed_as() } else { DType::U64 };
    let left = operand(a, wide)?;
    let right = operand(b, wide)?;
    let product = Array::build(wide, shape, |out| match wide {
        DType::F32 => multiply::<f32>(&left, &right, out),
        DType::F64 => multiply::<f64>(&left, &right, out),
        _ => multiply::<Wrapping<u64>>(&left, &right, out),
    });
    product?.cast(dtype)
}

/// `x` as `dtype`, with no stride that runs backwards.
fn operand(x: &Strided, dtype: DType) -> Result<Strided> {
    let x = if x.strides.iter().any(|&stride| stride < 0) { x.to_array()?.into() } else { x.clone() };
    Ok(Strided { data: x.data.cast(dtype)?, ..x })
}

fn multiply<T: LinalgScalar + Pod + Send>(a: &Strided, b: &Strided, out: &mut [u8]) {
    let rank = a.shape.len();
    let m = a.shape[rank - 2];
    let k = a.shape[rank - 1];
    let n = b.shape[rank - 1];
    let bands = bytemuck::cast_slice_mut::<u8, T>(out).par_chunks_mut(m * n).enumerate();
    bands.for_each(|(batch, out)| {
        out.par_chunks_mut(BAND * n).enumerate().for_each(|(band, out)| {
            let rows = out.len() / n;
            let left = matrix(a, (batch * m + band * BAND) * k, rows);
            let right = matrix(b, batch * k * n, k);
            let mut out = ArrayViewMut2::from_shape((rows, n), out).expect("a band is whole rows");
            general_mat_mul(T::one(), &left, &right, T::zero(), &mut out);
        });
    });
}

/// The `rows` rows of `x` that start at `position`.
fn matrix<T: Pod>(x: &Strided, position: usize, rows: usize) -> ArrayView2<'_, T> {
    let rank = x.shape.len();
    let layout = (rows, x.shape[rank - 1]).strides((x.strides[rank - 2] as usize, x.strides[rank - 1] as usize));
    ArrayView2::from_shape(layout, &x.data.words()[x.offset(position) as usize..]).expect("a view stays in its data")
}
