//! Cumulative sums and their like.

use rayon::prelude::*;

use super::strided::Strided;
use crate::array::{Array, Widened, with_compute_type};
use crate::dtype::DType;
use crate::error::Result;
use crate::scalar::{Arithmetic, Reducer};

/// The dtype of a total that takes elements one by one, whose error would otherwise grow with their number.
pub fn running_dtype(dtype: DType) -> DType {
    if dtype.is_float() { DType::F64 } else { dtype }
}

pub fn scan(reducer: Reducer, axis: usize, x: &Strided) -> Result<Array> {
    let running = running_dtype(x.dtype());
    let width = x.shape[axis + 1..].iter().product::<usize>();
    let elements = x.to_array()?.cast(running)?;
    let slab = x.shape[axis] * width;
    let totals = Array::build(running, &x.shape, |out| {
        out.par_chunks_mut(slab * running.bytes()).enumerate().for_each(|(outer, out)| {
            with_compute_type!(running, T => {
                let mut values = T::load(&elements.block(outer * slab..(outer + 1) * slab));
                for start in (width..slab).step_by(width) {
                    let (before, rest) = values.split_at_mut(start);
                    T::compute(reducer.func(), running, &mut rest[..width], &before[start - width..]);
                }
                T::store(&values, running, out);
            });
        });
    })?;
    totals.cast(x.dtype())
}
