//! Writing at indices that are data. Elements arrive in row-major order.

use bytemuck::cast_slice_mut;

use super::Error;
use super::gather::Picked;
use super::scan::running_dtype;
use super::strided::Strided;
use crate::array::{Array, BLOCK, Widened, with_compute_type, with_word};
use crate::fault::FaultKind;
use crate::ir::Pick;
use crate::scalar::{Arithmetic, Reducer};

pub fn scatter(
    reducer: Option<Reducer>,
    picks: &[Pick],
    base: &Strided,
    elements: &Strided,
    indices: &[Strided],
) -> Result<Array, Error<FaultKind>> {
    let dtype = base.dtype();
    let count = elements.shape.iter().product::<usize>();
    let base = Strided::from(base.to_array()?);
    let picked = Picked::new(picks, &base, indices)?;
    let positions = (0..count).step_by(BLOCK).map(|start| start..count.min(start + BLOCK));
    let blocks = positions.map(|positions| (picked.offsets(positions.clone()), elements.block(positions)));
    let Some(reducer) = reducer else {
        return Ok(Array::build(dtype, &base.shape, |out| {
            out.copy_from_slice(base.data.as_bytes());
            with_word!(dtype, W => for (offsets, block) in blocks {
                let out = cast_slice_mut::<u8, W>(out);
                offsets.iter().zip(block.words::<W>()).for_each(|(&at, &word)| out[at as usize] = word);
            });
        })?);
    };
    let running = running_dtype(dtype);
    with_compute_type!(running, T => {
        let mut totals = T::load(&base.data.cast(running)?);
        for (offsets, block) in blocks {
            for (at, value) in offsets.into_iter().zip(T::load(&block.cast(running)?)) {
                T::compute(reducer.func(), running, &mut totals[at as usize..][..1], &[value]);
            }
        }
        Ok(Array::build(running, &base.shape, |out| T::store(&totals, running, out))?.cast(dtype)?)
    })
}
