//! Sorting along an axis.

use std::cmp::Ordering;

use rayon::prelude::*;

use super::strided::{Strided, pick};
use crate::array::{Array, Widened, with_compute_type};
use crate::error::Result;
use crate::ir::Sort;

/// The first `keep` elements in order, and the positions that they came from.
pub fn sort(sort: &Sort, keep: usize, x: &Strided) -> Result<[Array; 2]> {
    let axis = sort.axis;
    let last = x.shape.len() - 1;
    let mut order = (0..=last).collect::<Vec<_>>();
    let length = x.shape[axis];
    order.swap(axis, last);
    let rows = x.permuted(&order).to_array()?;
    let shape = [&rows.shape()[..last], &[keep]].concat();

    let mut positions = vec![0; shape.iter().product()];
    positions.par_chunks_mut(keep.max(1)).enumerate().for_each(|(row, out)| {
        let row = rows.block(row * length..(row + 1) * length);
        with_compute_type!(row.dtype(), T => first_positions(&T::load(&row), sort.descending, out));
    });
    let elements = Array::from_blocks(x.dtype(), &shape, &|range, out| {
        pick(&rows, &range.map(|at| (at / keep * length) as i64 + positions[at]).collect::<Vec<_>>(), out);
    })?;
    let restored = |part: Array| Strided::from(part).permuted(&order).to_array();
    Ok([restored(elements)?, restored(Array::new(shape, positions)?)?])
}

fn first_positions<T: Widened>(row: &[T], descending: bool, out: &mut [i64]) {
    let is_nan = |x: T| x.partial_cmp(&x).is_none();
    let compare = |a: &usize, b: &usize| -> Ordering {
        let (x, y) = if descending { (row[*b], row[*a]) } else { (row[*a], row[*b]) };
        x.partial_cmp(&y).unwrap_or_else(|| is_nan(x).cmp(&is_nan(y))).then(a.cmp(b))
    };
    let mut positions: Vec<_> = (0..row.len()).collect();
    if out.len() < row.len() {
        positions.select_nth_unstable_by(out.len(), compare);
    }
    positions[..out.len()].sort_unstable_by(compare);
    out.iter_mut().zip(positions).for_each(|(out, position)| *out = position as i64);
}
