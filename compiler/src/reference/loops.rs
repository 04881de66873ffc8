//! Loops: the body evaluated once for each iteration.

use super::{Error, evaluate};
use crate::array::Array;
use crate::ir::Loop;
use crate::size::Sizes;

/// The parts of `it`.
pub fn repeat(it: &Loop, args: &[Array], sizes: &Sizes) -> Result<Vec<Array>, Error> {
    let trips = super::extents(&[&it.trips].into_iter().collect(), sizes)?[0];
    let mut sources = args.to_vec();
    let mut slices = vec![Vec::with_capacity(trips); it.body.outputs.len() - it.carried];
    for step in 0..trips {
        let at = if it.reverse { trips - 1 - step } else { step };
        for (source, whole) in sources.iter_mut().zip(args).skip(it.carried).take(it.sliced) {
            let length = whole.len() / trips;
            *source = whole.block(at * length..(at + 1) * length).reshape(&whole.shape()[1..])?;
        }
        let mut outputs = evaluate(&it.body, sizes, &sources)?.outputs;
        slices.iter_mut().zip(outputs.split_off(it.carried)).for_each(|(all, slice)| all.push(slice));
        sources.splice(..it.carried, outputs);
    }
    sources.truncate(it.carried);
    for (ty, mut slices) in it.element_types().skip(it.carried).zip(slices) {
        if it.reverse {
            slices.reverse();
        }
        let bytes = slices.iter().map(Array::as_bytes).collect::<Vec<_>>().concat();
        sources.push(Array::from_bytes(ty.dtype, super::extents(&ty.shape, sizes)?, bytes)?);
    }
    Ok(sources)
}
