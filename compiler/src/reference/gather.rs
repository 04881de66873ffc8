//! Reading at indices that are data.

use std::ops::Range;

use super::Error;
use super::strided::{Strided, coordinates, pick};
use crate::array::Array;
use crate::fault::FaultKind;
use crate::ir::Pick;

pub fn gather(picks: &[Pick], table: &Strided, indices: &[Strided]) -> Result<Array, Error<FaultKind>> {
    let picked = Picked::new(picks, table, indices)?;
    let copy = |positions, out: &mut [u8]| pick(&table.data, &picked.offsets(positions), out);
    Ok(Array::from_blocks(table.dtype(), &indices[0].shape, &copy)?)
}

/// Indices into a table, all of which are in range.
pub struct Picked<'a> {
    picks: &'a [Pick],
    table: &'a Strided,
    /// Each index, after the axis of the table that it is for.
    indices: Vec<(usize, &'a Strided)>,
}

impl<'a> Picked<'a> {
    pub fn new(picks: &'a [Pick], table: &'a Strided, indices: &'a [Strided]) -> Result<Self, Error<FaultKind>> {
        let indexed = (0..picks.len()).filter(|&axis| picks[axis] == Pick::Index);
        let indices: Vec<_> = indexed.zip(indices).collect();
        indices.iter().try_for_each(|&(axis, index)| check_range(index, table.shape[axis]))?;
        Ok(Picked { picks, table, indices })
    }

    /// Where in the table's data the indices at `positions` point.
    pub fn offsets(&self, positions: Range<usize>) -> Vec<i64> {
        let Picked { picks, table, indices } = self;
        let mut offsets = vec![table.start; positions.len()];
        let mut advance = |axis: usize, along: &[i64]| {
            let size = table.shape[axis] as i64;
            let stride = table.strides[axis];
            offsets
                .iter_mut()
                .zip(along)
                .for_each(|(offset, &at)| *offset += if at < 0 { at + size } else { at } * stride);
        };
        indices.iter().for_each(|(axis, index)| advance(*axis, index.block(positions.clone()).words()));
        for (axis, pick) in picks.iter().enumerate() {
            if let Pick::Axis(of_result) = *pick {
                advance(axis, &coordinates(&indices[0].1.shape, of_result, positions.clone()));
            }
        }
        offsets
    }
}

/// Reports the first of `indices` that is not in `-size..size`.
fn check_range(indices: &Strided, size: usize) -> Result<(), Error<FaultKind>> {
    let once = |(&extent, &stride): (&usize, &i64)| if stride == 0 { extent.min(1) } else { extent };
    let distinct = Strided { shape: indices.shape.iter().zip(&indices.strides).map(once).collect(), ..indices.clone() };
    let size = size as i64;
    match distinct.to_array()?.words::<i64>().iter().find(|index| !(-size..size).contains(index)) {
        Some(&index) => Err(Error::Fault(FaultKind::IndexOutOfRange { index, size })),
        None => Ok(()),
    }
}
