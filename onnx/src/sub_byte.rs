//! Elements of fewer than 8 bits. They stay packed in memory, and kernels unpack them as they load them.

use symfuse_compiler::dtype::DType::{F16, F32, I8, U8};
use symfuse_compiler::graph::Tensor;

/// The magnitudes of the 4-bit floats, whose highest bit is the sign.
const E2M1: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

#[derive(Clone, Copy, PartialEq)]
pub enum SubByte {
    /// Integers of so many bits.
    Unsigned(usize),
    Signed(usize),
    /// E2M1.
    Float4,
}

impl SubByte {
    /// The one that has the number `code` among ONNX's data types.
    pub fn of(code: i64) -> Option<SubByte> {
        match code {
            21 => Some(SubByte::Unsigned(4)),
            22 => Some(SubByte::Signed(4)),
            23 => Some(SubByte::Float4),
            25 => Some(SubByte::Unsigned(2)),
            26 => Some(SubByte::Signed(2)),
            _ => None,
        }
    }

    pub fn bits(self) -> usize {
        match self {
            SubByte::Unsigned(bits) | SubByte::Signed(bits) => bits,
            SubByte::Float4 => 4,
        }
    }

    /// The numbers that the `U8` `codes` stand for.
    pub fn decoded(self, codes: Tensor<'_>) -> Tensor<'_> {
        match self {
            SubByte::Unsigned(_) => codes,
            SubByte::Signed(bits) => (codes ^ (1 << (bits - 1))).cast(I8) - (1 << (bits - 1)),
            SubByte::Float4 => codes.graph().constant([E2M1, E2M1.map(|it| -it)].concat()).cast(F16).take(codes, 0),
        }
    }

    /// The nearest of its numbers to the float `x`, in the dtype of [`decoded`](Self::decoded). A tie goes to the even code.
    pub fn nearest(self, x: Tensor<'_>) -> Tensor<'_> {
        match self {
            SubByte::Unsigned(bits) => x.round().clip(0, (1 << bits) - 1).cast(U8),
            SubByte::Signed(bits) => x.round().clip(-(1 << (bits - 1)), (1 << (bits - 1)) - 1).cast(I8),
            SubByte::Float4 => {
                let held = x.isnan().select(0, x.cast(F32).clip(-6, 6));
                let spacing = held.abs().lt(2).select(0.5, held.abs().lt(4).cast(F32) * -1 + 2);
                ((held / spacing).round() * spacing).cast(F16)
            }
        }
    }
}

/// The `U8` codes of so many `bits` in each of the unsigned `words`, from its low end, along the last axis.
pub fn unpacked(words: Tensor<'_>, bits: usize) -> Tensor<'_> {
    let shifts = (words.graph().arange(8 * words.dtype().bytes() / bits) * bits).cast(words.dtype());
    ((words.unsqueeze(-1) >> shifts) & ((1 << bits) - 1)).flatten_axes(-2, -1).cast(U8)
}
