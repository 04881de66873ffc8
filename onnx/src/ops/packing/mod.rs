//! Codes of any width that are packed into words, and GGML's blocks of them.

mod ggml;

use symfuse_compiler::dtype::DType::{F32, I64, U8, U32, U64};
use symfuse_compiler::error::{Error, Result};
use symfuse_compiler::graph::{Dim, Tensor};

use super::{axis_of, elements, ensure, move_axis, operators};
use crate::node::Node;
use crate::sub_byte::unpacked;

operators! {
    "Pack" => |n| along_axis(n, |codes| pack(n, codes))?;
    "Unpack" => |n| along_axis(n, |words| unpack(n, words))?;
    /// Not the formats that have a codebook: `iq1`, `iq2` and `iq3`.
    "DequantizePacked" => |n| dequantise(n)?;
}

/// The digits that are packed as one number.
struct Group {
    /// The value of each place.
    places: Vec<i64>,
    radix: i64,
    /// The bits that the number takes.
    width: usize,
}

impl Group {
    fn of(n: &Node<'_, '_>) -> Result<Group> {
        let (radix, digits) = match ["bits", "radix", "group_size"].map(|name| n.try_int(name)) {
            [Some(bits @ 1..=8), None, None] => (1 << bits, 1),
            [None, Some(radix @ 2..=256), Some(digits @ 1..=62)] => (radix, digits as u32),
            _ => return Err(Error::new("give either bits, from 1 to 8, or a radix from 2 to 256 and a group_size")),
        };
        let count = radix.checked_pow(digits).ok_or_else(|| Error::new("a group must fit in 63 bits"))?;
        let places = (0..digits).map(|place| radix.pow(place)).collect();
        Ok(Group { places, radix, width: (count - 1).ilog2() as usize + 1 })
    }
}

/// `convert` works along the last axis, and this along the node's.
fn along_axis<'g>(n: &Node<'_, 'g>, convert: impl FnOnce(Tensor<'g>) -> Result<Tensor<'g>>) -> Result<Tensor<'g>> {
    let x = n.x(0)?;
    let axis = axis_of(n.int("axis", -1), x.rank())?;
    Ok(move_axis(convert(move_axis(x, axis, x.rank() - 1))?, x.rank() - 1, axis))
}

/// `x` with its last axis cut into `count` runs of `length`. What is missing is zeros, and what is over is dropped.
fn runs<'g>(x: Tensor<'g>, count: Dim<'g>, length: usize) -> Tensor<'g> {
    let fitted = x.pad(-1, 0, (count * length - x.dim(-1)).max(0)).narrow(-1, 0, count * length);
    fitted.reshape([&x.shape()[..x.rank() - 1], &[count, x.graph().dim(length)]].concat())
}

/// The low `width` bits of each number along the last axis, cut anew into `count` numbers of `new_width`, as `U64`.
fn recut<'g>(numbers: Tensor<'g>, width: usize, count: Dim<'g>, new_width: usize) -> Tensor<'g> {
    let shifts = |width: usize| numbers.graph().arange(width).cast(U64);
    let bits = ((numbers.cast(U64).unsqueeze(-1) >> shifts(width)) & 1).flatten_axes(-2, -1);
    (runs(bits, count, new_width) << shifts(new_width)).sum(-1)
}

fn pack<'g>(n: &Node<'_, 'g>, codes: Tensor<'g>) -> Result<Tensor<'g>> {
    let Group { places, width, .. } = Group::of(n)?;
    let word = n.dtype("output_type")?.unwrap_or(U8);
    ensure(matches!(word, U8 | U32), format!("codes are packed into u8 or u32, not {word}"))?;
    let (groups, word_bits) = ((codes.dim(-1) + places.len() - 1) / places.len(), 8 * word.bytes());
    let numbers = (runs(codes.cast(I64), groups, places.len()) * n.g.constant(places)).sum(-1);
    Ok(recut(numbers, width, (groups * width + word_bits - 1) / word_bits, word_bits).cast(word))
}

fn unpack<'g>(n: &Node<'_, 'g>, words: Tensor<'g>) -> Result<Tensor<'g>> {
    let Group { places, radix, width } = Group::of(n)?;
    ensure(matches!(words.dtype(), U8 | U32), format!("codes are unpacked from u8 or u32, not {}", words.dtype()))?;
    let (count, word_bits) = (n.size(1)?, 8 * words.dtype().bytes());
    let groups = (count + places.len() - 1) / places.len();
    let needed = (groups * width + word_bits - 1) / word_bits;
    let words = words.reshape([&words.shape()[..words.rank() - 1], &[needed]].concat());
    let numbers = match width {
        1 | 2 | 4 | 8 => unpacked(words, width),
        _ => recut(words, word_bits, groups, width),
    };
    let digits = match places.len() {
        1 => numbers,
        _ => (numbers.cast(I64).unsqueeze(-1).floor_div(n.g.constant(places)) % radix).flatten_axes(-2, -1),
    };
    Ok(digits.narrow(-1, 0, count).cast(U8))
}

fn dequantise<'g>(n: &Node<'_, 'g>) -> Result<Tensor<'g>> {
    let name = n.required("format", Node::text)?;
    let unknown = || Error::new(format!("the format {name:?} of DequantizePacked is not supported"));
    let format = name.strip_prefix("gguf:").and_then(ggml::format).ok_or_else(unknown)?;
    let (bytes, shape) = (n.x(0)?, n.required("shape", Node::dims)?);
    ensure(bytes.dtype() == U8, format!("DequantizePacked reads u8, not {}", bytes.dtype()))?;
    let row = shape.last().and_then(|row| row.as_constant());
    ensure(row.is_some_and(|row| row % format.elements == 0), format!("a row must be whole blocks of {name}"))?;
    let blocks = bytes.reshape([elements(bytes, &shape) / format.elements, n.g.dim(format.bytes)]);
    Ok((format.decode)(ggml::Blocks(blocks)).reshape(shape).cast(n.dtype("output_dtype")?.unwrap_or(F32)))
}
