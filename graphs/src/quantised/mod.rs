//! Quantised matrices. Whatever format a checkpoint has, its codes are moved to one layout as it is read, and stay that small.
//!
//! The matrix `NAME` is then a few tensors called `NAME.PART`, and is `(code - zero) * scale + offset`:
//!
//! | Part | Holds |
//! | --- | --- |
//! | `bits4`, `bits2`, `bits1` | planes of the codes, from the lowest bits up, in `U32`s. A word has the even codes in its low half. |
//! | `bytes` | or else the codes themselves: `I8`, `U8` or FP8 |
//! | `scales`, times any `subscales` | one for each block of the matrix, whose size follows from their shape |
//! | `offsets`, times any `suboffsets` | the same, if there are any |
//! | `zeros` | the same. Without these or offsets, unsigned codes have their zero in the middle. |
//! | `order` | if the columns have been sorted, which input each takes |

mod rounding;
mod schemes;

use anyhow::Result;
use rayon::prelude::*;
use symfuse::files::Tensors;
use symfuse::prelude::*;

pub use rounding::Quantisation;
pub use schemes::Scheme;

const PLANES: [usize; 3] = [4, 2, 1];

/// Whether `stored` has the matrix `name` quantised.
pub fn is_stored(name: &str, stored: &Tensors) -> bool {
    stored.contains_key(&format!("{name}.scales"))
}

/// Declares the part of the matrix `name`, as `stored` has it.
fn part<'g>(g: &'g Graph, name: &str, part: &str, stored: &Tensors) -> Option<Tensor<'g>> {
    let name = format!("{name}.{part}");
    stored.get(&name).map(|array| g.weight(name, array.dtype(), array.shape()))
}

/// The matrix `name` in `dtype`, if `stored` has it quantised. It stays that small, and is decoded in each run.
pub fn decoded<'g>(g: &'g Graph, name: &str, stored: &Tensors, dtype: DType) -> Option<Tensor<'g>> {
    let part = |which: &str| part(g, name, which, stored);
    let wide = if dtype == F64 { F64 } else { F32 };
    let by_blocks = |which: &str| {
        let whole = part(which)?.cast(wide);
        Some(part(&format!("sub{which}")).map_or(whole, |fine| spread(whole, fine) * fine.cast(wide)).cast(dtype))
    };
    let scales = by_blocks("scales")?;
    let offsets = by_blocks("offsets");

    let mut codes = part("bytes");
    let mut bits = if codes.is_some_and(|bytes| bytes.dtype() == U8) { 8 } else { 0 };
    for width in PLANES {
        let Some(words) = part(&format!("bits{width}")) else { continue };
        let shifts = (g.arange(16 / width).unsqueeze(1) * width + g.arange(2) * 16).cast(U32);
        let plane = ((words.unsqueeze(-1).unsqueeze(-1) >> shifts) & ((1 << width) - 1)).flatten_axes(1, 3);
        codes = Some(codes.map_or(plane, |lower| lower | (plane << bits)));
        bits += width;
    }
    let codes = codes.map(|codes| if codes.dtype() == U32 { codes.cast(U8) } else { codes })?.cast(dtype);

    let centred = match part("zeros") {
        // The mask changes none, and shows the compiler that they are small.
        Some(zeros) if (1..8).contains(&bits) => codes - spread((zeros & 127).cast(dtype), codes),
        Some(zeros) => codes - spread(zeros.cast(dtype), codes),
        None if offsets.is_none() && bits > 0 => codes - (1 << (bits - 1)),
        None => codes,
    };
    let scaled = centred * spread(scales, codes);
    Some(offsets.map_or(scaled, |offsets| scaled + spread(offsets, codes)))
}

/// The matrix `coarse`, with each element repeated over its block of `fine`.
fn spread<'g>(coarse: Tensor<'g>, fine: Tensor<'g>) -> Tensor<'g> {
    (0..2).fold(coarse, |spread, axis| spread.repeat(axis, fine.dim(axis) / coarse.dim(axis)))
}

/// `x`, with its last axis in the order of the columns of the matrix `name`.
pub fn in_order<'g>(x: Tensor<'g>, name: &str, stored: &Tensors) -> Tensor<'g> {
    part(x.graph(), name, "order", stored).map_or(x, |order| x.take(order, -1))
}

/// Stores the unsigned `codes` of the matrix `name`, which have `bits` bits and `columns` to a row, in whole words.
pub(crate) fn store_codes(name: &str, codes: &[u8], bits: usize, columns: usize, stored: &mut Tensors) -> Result<()> {
    let rows = codes.len() / columns.max(1);
    if bits == 8 {
        stored.insert(format!("{name}.bytes"), Array::new([rows, columns], codes)?);
    }
    for width in PLANES.into_iter().filter(|width| bits & width != 0) {
        let below = bits & !(2 * width - 1);
        let placed = |(at, &code): (usize, &u8)| {
            u32::from((code >> below) & ((1 << width) - 1)) << (at % 2 * 16 + at / 2 * width)
        };
        let words: Vec<u32> =
            codes.par_chunks(32 / width).map(|codes| codes.iter().enumerate().map(placed).sum()).collect();
        stored.insert(format!("{name}.bits{width}"), Array::new([rows, columns * width / 32], words)?);
    }
    Ok(())
}
