//! Linear interpolation as a texture does it, whose weights for `f32` have 8 bits.

use super::strided::Strided;
use crate::array::Array;
use crate::dtype::DType;
use crate::error::Result;

/// A [`Sample`](crate::ir::Kind::Sample) of `table` at `positions`.
pub fn sample(table: &Strided, positions: &[Strided], shape: &[usize]) -> Result<Array> {
    let floats = |arg: &Strided| arg.to_array()?.cast(DType::F64)?.to_vec::<f64>();
    let values = floats(table)?;
    let positions = positions.iter().map(floats).collect::<Result<Vec<_>>>()?;
    let blend = |at: usize| {
        let corner = |corner: usize| {
            let axes = table.shape.iter().zip(&positions).enumerate();
            let (offset, weight) = axes.fold((0, 1.0), |(offset, weight), (axis, (&points, positions))| {
                let whole = positions[at].floor();
                let mut fraction = positions[at].fract();
                if table.dtype() == DType::F32 {
                    fraction = (fraction * 256.0).round() / 256.0;
                }
                let above = corner >> axis & 1;
                let share = if above == 1 { fraction } else { 1.0 - fraction };
                (offset * points + (whole as usize + above).min(points - 1), weight * share)
            });
            if weight == 0.0 { 0.0 } else { weight * values[offset] }
        };
        (0..1 << positions.len()).map(corner).sum::<f64>()
    };
    Array::from_numbers(table.dtype(), shape, (0..positions[0].len()).map(blend))
}
