//! Matrices that are quantised in blocks. Each is written as its formula, which kernels compute as they load it.

use symfuse_compiler::dtype::DType::{I64, U8};
use symfuse_compiler::error::Result;
use symfuse_compiler::graph::Tensor;

use crate::node::Node;
use crate::ops::{along, axis_of, ensure};
use crate::sub_byte::unpacked;

/// The numbers that the codes of bitsandbytes' two formats stand for. The second half of `FP4` is the first, negated.
const FP4: [f32; 8] = [0.0, 1.0 / 192.0, 2.0 / 3.0, 1.0, 1.0 / 3.0, 0.5, 1.0 / 6.0, 0.25];
#[rustfmt::skip]
const NF4: [f32; 16] = [
    -1.0, -0.696_192_8, -0.525_073_05, -0.394_917_5, -0.284_441_38, -0.184_773_43, -0.091_050_036, 0.0,
    0.079_580_3, 0.160_930_2, 0.246_112_3, 0.337_915_24, 0.440_709_83, 0.562_617, 0.722_956_84, 1.0,
];

/// The width of a code, which the attribute `name` gives.
pub fn bits(n: &Node<'_, '_>, name: &str) -> Result<usize> {
    let bits = n.int(name, 4);
    ensure(matches!(bits, 2 | 4 | 8), format!("codes of {bits} bits are not supported, only those of 2, 4 or 8"))?;
    Ok(bits as usize)
}

/// An attribute that counts something.
fn count(n: &Node<'_, '_>, name: &str) -> Result<i64> {
    let count = n.required(name, Node::try_int)?;
    ensure((1..=i32::MAX.into()).contains(&count), format!("{name} cannot be {count}")).map(|()| count)
}

/// `(codes - zeros) * scales`, where `spread` gives each code the two of its block. Zeros that are `U8` are packed as the
/// codes were, along the last axis. Without any, the zero is in the middle.
pub fn dequantised<'g>(
    codes: Tensor<'g>,
    bits: usize,
    scales: Tensor<'g>,
    zeros: Option<Tensor<'g>>,
    spread: impl Fn(Tensor<'g>) -> Tensor<'g>,
) -> Tensor<'g> {
    let codes = codes.cast(scales.dtype());
    let centred = match zeros {
        Some(zeros) if zeros.dtype() != U8 => codes - spread(zeros.cast(scales.dtype())),
        Some(zeros) => codes - spread(unpacked(zeros, bits).narrow(-1, 0, scales.dim(-1)).cast(scales.dtype())),
        None => codes - (1 << (bits - 1)),
    };
    centred * spread(scales)
}

pub fn matmul_n_bits<'g>(n: &Node<'_, 'g>) -> Result<Tensor<'g>> {
    n.accept(&["accuracy_level"]);
    ensure(
        !n.flag("weight_prepacked", false),
        "weights that are prepacked for one of onnxruntime's kernels cannot be read",
    )?;
    let (inputs, outputs, block) = (count(n, "K")?, count(n, "N")?, count(n, "block_size")?);
    let bits = bits(n, "bits")?;
    let [x, bytes, scales] = n.xs()?;
    ensure(bytes.dtype() == U8, format!("the codes of MatMulNBits must be u8, not {}", bytes.dtype()))?;
    let by_rows = |part: Tensor<'g>| part.reshape((outputs, -1));
    let codes = unpacked(by_rows(bytes), bits).narrow(1, 0, inputs);
    let groups = n.optional(4)?.map(|groups| groups.narrow(0, 0, inputs));
    let spread =
        |part: Tensor<'g>| groups.map_or(part.repeat(1, block).narrow(1, 0, inputs), |groups| part.take(groups, 1));
    let weights = dequantised(codes, bits, by_rows(scales), n.optional(3)?.map(by_rows), spread);
    Ok(x.linear(weights, n.optional(5)?))
}

pub fn matmul_bnb4<'g>(n: &Node<'_, 'g>) -> Result<Tensor<'g>> {
    n.accept(&["training_mode"]);
    let (inputs, outputs, block) = (count(n, "K")?, count(n, "N")?, count(n, "block_size")?);
    let format = n.required("quant_type", Node::try_int)?;
    ensure(matches!(format, 0 | 1), "quant_type must be 0 for FP4 or 1 for NF4")?;
    let [x, bytes, scales] = n.xs()?;
    let table = n.g.constant(if format == 1 { NF4.to_vec() } else { [FP4, FP4.map(|it| -it)].concat() });
    let codes = n.g.stack([bytes >> 4, bytes & 15], -1);
    let matrix = |all: Tensor<'g>| all.flatten().narrow(0, 0, outputs * inputs).reshape([outputs, inputs]);
    let weights = table.cast(x.dtype()).take(matrix(codes), 0) * matrix(scales.flatten().repeat(0, block));
    Ok(if n.flag("transB", true) { x.linear(weights, None) } else { x.matmul(weights) })
}

/// An index that is out of range gives zeros.
pub fn gather<'g>(n: &Node<'_, 'g>) -> Result<Tensor<'g>> {
    let (stored, narrow) = n.codes(0)?;
    let (indices, scales) = (n.x(1)?.cast(I64), n.x(2)?);
    let zeros = n.has(3).then(|| n.codes(3)).transpose()?.map(|(zeros, _)| zeros);
    let axis = axis_of(n.int("gather_axis", 0), stored.rank())?;
    let blocked = axis_of(n.int("quantize_axis", 1), stored.rank())?;
    let (block, bits) = (n.int("block_size", 128), bits(n, "bits")?);

    let is_packed = narrow.is_none() && stored.dtype() == U8;
    let codes = if is_packed { unpacked(stored, bits) } else { stored };
    let spread = |part: Tensor<'g>| match block {
        0 => part,
        _ => part.repeat(blocked, block).narrow(blocked, 0, codes.dim(blocked)),
    };
    let table = if is_packed {
        dequantised(codes, bits, scales, zeros, spread)
    } else {
        let codes = codes.cast(scales.dtype());
        zeros.map_or(codes, |zeros| codes - spread(zeros.cast(scales.dtype()))) * spread(scales)
    };
    let rows = n.g.size_value(I64, table.dim(axis));
    let is_held = indices.ge(-rows) & indices.lt(rows);
    Ok(along(is_held, axis, table.rank()).select(table.take(is_held.select(indices, 0), axis), 0))
}
