//! Elementwise functions.

use std::cmp::{Ordering, Reverse};

use bytemuck::{Pod, cast_slice_mut};

use super::strided::Strided;
use crate::array::{Array, BLOCK, Widened, with_compute_type, with_word};
use crate::dtype::DType;
use crate::error::Result;
use crate::scalar::{Arithmetic, Func};

/// Arithmetic on a dtype that is its own compute type, with any second operand. A chain of these is done block by block, while
/// each block is in the cache.
pub type Step = (Func, Option<Strided>);

pub fn is_step(func: Func, dtype: DType) -> bool {
    matches!(dtype, DType::F32 | DType::F64) && !func.moves_or_converts()
}

pub fn map(func: Func, mut args: Vec<Strided>, dtype: DType) -> Result<Strided> {
    if is_step(func, dtype) {
        let first = args.remove(0);
        return chain(first, &[(func, args.pop())]);
    }
    let order = memory_order(&args[0], &args[1..]);
    let args = Vec::from_iter(args.iter().map(|arg| arg.permuted(&order)));
    Ok(Strided::from(copying(func, &args, dtype)?).in_order_of(&order))
}

/// `first` after each of `steps`. If this is its last use, the result takes its memory.
pub fn chain(first: Strided, steps: &[Step]) -> Result<Strided> {
    let order = memory_order(&first, steps.iter().flat_map(|(_, second)| second));
    let array = { first }.permuted(&order).to_array()?;
    let steps =
        Vec::from_iter(steps.iter().map(|(func, second)| (*func, second.as_ref().map(|it| it.permuted(&order)))));
    let result =
        if array.dtype() == DType::F32 { in_place::<f32>(array, &steps) } else { in_place::<f64>(array, &steps) };
    Ok(Strided::from(result?).in_order_of(&order))
}

/// A result lies in memory as its first widest whole operand does.
fn memory_order<'a>(first: &'a Strided, others: impl IntoIterator<Item = &'a Strided>) -> Vec<usize> {
    let whole = [first].into_iter().chain(others).filter(|operand| !operand.is_broadcast());
    let widest = whole.min_by_key(|operand| Reverse(operand.dtype().bytes()));
    widest.map_or_else(|| (0..first.shape.len()).collect(), Strided::memory_order)
}

fn in_place<T: Arithmetic + Pod>(first: Array, steps: &[Step]) -> Result<Array> {
    let dtype = first.dtype();
    // One block of a number does for all.
    let of_number = |second: &Strided| {
        second.strides.iter().all(|&stride| stride == 0).then(|| second.block(0..first.len().min(BLOCK)))
    };
    let numbers = Vec::from_iter(steps.iter().map(|(_, second)| second.as_ref().and_then(of_number)));
    first.changed(&|positions, out| {
        for ((func, second), number) in steps.iter().zip(&numbers) {
            let block = second.as_ref().filter(|_| number.is_none()).map(|second| second.block(positions.clone()));
            T::compute(*func, dtype, cast_slice_mut(out), block.as_ref().or(number.as_ref()).map_or(&[], Array::words));
        }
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
        let [less, equal, greater] =
            [Ordering::Less, Ordering::Equal, Ordering::Greater].map(|order| func.holds(Some(order)));
        for (slot, (a, b)) in out.iter_mut().zip(a.iter().zip(&b)) {
            // An unordered pair is as a greater one.
            *slot = ((less & (a < b)) | (equal & (a == b)) | (greater & !((a < b) | (a == b)))).into();
        }
    } else {
        T::compute(func, first.dtype(), &mut a, &b);
        T::store(&a, first.dtype(), out);
    }
}

fn select(condition: &[u8], then: &Array, otherwise: &Array, out: &mut [u8]) {
    with_word!(then.dtype(), W => {
        let then = then.words::<W>();
        let otherwise = otherwise.words::<W>();
        let choices = condition.iter().zip(then.iter().zip(otherwise));
        for (slot, (&holds, (&then, &otherwise))) in cast_slice_mut(out).iter_mut().zip(choices) {
            *slot = std::hint::select_unpredictable(holds != 0, then, otherwise);
        }
    });
}
