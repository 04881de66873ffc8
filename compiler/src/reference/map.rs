//! Elementwise functions.

use bytemuck::{Pod, cast_slice_mut};

use super::strided::Strided;
use crate::array::{Array, Widened, with_compute_type, with_word};
use crate::dtype::DType;
use crate::error::Result;
use crate::scalar::{Arithmetic, Func};

pub fn map(func: Func, args: Vec<Strided>, dtype: DType) -> Result<Array> {
    match (func, dtype) {
        (Func::Cast(_) | Func::Bitcast(_) | Func::Copy | Func::Select, _) => copying(func, &args, dtype),
        (_, DType::F32) => in_place::<f32>(func, args),
        (_, DType::F64) => in_place::<f64>(func, args),
        _ => copying(func, &args, dtype),
    }
}

/// Arithmetic on a dtype that is its own compute type. At the first argument's last use, the result takes its memory.
fn in_place<T: Arithmetic + Pod>(func: Func, mut args: Vec<Strided>) -> Result<Array> {
    let first = args.remove(0).to_array()?;
    let dtype = first.dtype();
    first.changed(&|positions, out| {
        let second = args.first().map(|second| second.block(positions));
        T::compute(func, dtype, cast_slice_mut(out), second.as_ref().map_or(&[], Array::words));
    })
}

fn copying(func: Func, args: &[Strided], dtype: DType) -> Result<Array> {
    Array::from_blocks(dtype, &args[0].shape, &|positions, out| {
        let block = |arg: usize| args[arg].block(positions.clone());
        match func {
            Func::Cast(_) | Func::Copy => block(0).cast_into(dtype, out),
            Func::Bitcast(_) => args[0].copy(positions, out),
            Func::Select => select(block(0).as_bytes(), &block(1), &block(2), out),
            _ => {
                with_compute_type!(args[0].dtype(), T => arithmetic::<T>(func, &block(0), args.get(1).map(|_| block(1)), out))
            }
        }
    })
}

fn arithmetic<T: Widened>(func: Func, first: &Array, second: Option<Array>, out: &mut [u8]) {
    let mut a = T::load(first);
    let b = second.as_ref().map(T::load).unwrap_or_default();
    if func.is_comparison() {
        (0..out.len()).for_each(|i| out[i] = func.holds(a[i].partial_cmp(&b[i])).into());
    } else {
        T::compute(func, first.dtype(), &mut a, &b);
        T::store(&a, first.dtype(), out);
    }
}

fn select(condition: &[u8], then: &Array, otherwise: &Array, out: &mut [u8]) {
    with_word!(then.dtype(), W => {
        let then = then.words::<W>();
        let otherwise = otherwise.words::<W>();
        let out = cast_slice_mut(out);
        (0..out.len()).for_each(|i| out[i] = if condition[i] != 0 { then[i] } else { otherwise[i] });
    });
}
