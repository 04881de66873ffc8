//! GGML's quantised formats, each as a formula of a block's bytes.

use std::ops::Range;

use symfuse_compiler::dtype::DType::{self, F8E4M3, F16, F32, I8, U8, U16, U32};
use symfuse_compiler::graph::Tensor;

use crate::sub_byte::SubByte;

/// The numbers that the 4-bit codes of `iq4_nl` and `iq4_xs` stand for.
const NONLINEAR: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

pub struct Format {
    /// The elements in a block, and its bytes.
    pub elements: i64,
    pub bytes: i64,
    /// Gives `F32`, with a row for each block.
    pub decode: for<'g> fn(Blocks<'g>) -> Tensor<'g>,
}

pub fn format(name: &str) -> Option<Format> {
    let format = |elements, bytes, decode| Some(Format { elements, bytes, decode });
    match name {
        "q1_0" => format(128, 18, |b| (b.codes(2..18, 1, 1).cast(F32) * 2 - 1) * b.half(0)),
        "q2_0" => format(64, 18, |b| (b.codes(2..18, 2, 1).cast(F32) - 1) * b.half(0)),
        "q4_0" => format(32, 18, |b| (b.codes(2..18, 4, 16).cast(F32) - 8) * b.half(0)),
        "q4_1" => format(32, 20, |b| b.codes(4..20, 4, 16).cast(F32) * b.half(0) + b.half(2)),
        "q5_0" => format(32, 22, |b| (b.five_bits(2) - 16) * b.half(0)),
        "q5_1" => format(32, 24, |b| b.five_bits(4) * b.half(0) + b.half(2)),
        "q8_0" => format(32, 34, |b| b.signed(2..34) * b.half(0)),
        "q8_1" => format(32, 36, |b| b.signed(4..36) * b.half(0)),
        "q2_k" => format(256, 84, |b| {
            let factors = b.bytes(0..16);
            let [scales, minima] = [(80, factors & 15), (82, factors >> 4)].map(|(at, it)| b.half(at) * it.cast(F32));
            b.codes(16..80, 2, 32).cast(F32) * scales.repeat(1, 16) - minima.repeat(1, 16)
        }),
        "q3_k" => format(256, 110, |b| {
            let scales = (b.codes(96..104, 4, 8) | (b.codes(104..108, 2, 4) << 4)).cast(F32) - 32;
            let codes = b.codes(32..96, 2, 32) | (b.codes(0..32, 1, 32) << 2);
            (codes.cast(F32) - 4) * (scales * b.half(108)).repeat(1, 16)
        }),
        "q4_k" => format(256, 144, |b| b.less_minima(b.codes(16..144, 4, 32))),
        "q5_k" => format(256, 176, |b| b.less_minima(b.codes(48..176, 4, 32) | (b.codes(16..48, 1, 32) << 4))),
        "q6_k" => format(256, 210, |b| {
            let codes = b.codes(0..128, 4, 64) | (b.codes(128..192, 2, 32) << 4);
            (codes.cast(F32) - 32) * (b.signed(192..208) * b.half(208)).repeat(1, 16)
        }),
        "q8_k" => format(256, 292, |b| b.signed(4..260) * b.word(0, U32).bitcast(F32)),
        "iq4_nl" => format(32, 18, |b| nonlinear(b.codes(2..18, 4, 16)) * b.half(0)),
        "iq4_xs" => format(256, 136, |b| {
            let scales = (b.codes(4..8, 4, 1) | (b.codes(2..4, 2, 1) << 4)).cast(F32) - 32;
            nonlinear(b.codes(8..136, 4, 16)) * (scales * b.half(0)).repeat(1, 32)
        }),
        "tq1_0" => format(256, 54, |b| {
            let parts = [(0..32, 5), (32..48, 5), (48..52, 4)].map(|(range, digits)| b.trits(range, digits));
            (b.0.graph().concat(parts, 1) - 1) * b.half(52)
        }),
        "tq2_0" => format(256, 66, |b| (b.codes(0..64, 2, 32).cast(F32) - 1) * b.half(64)),
        // The scale is halved and the codes are doubled, so that the greatest exponent is finite.
        "mxfp4" => format(32, 17, |b| {
            let exponent = b.bytes(0..1).cast(U32);
            let half_scale = exponent.lt(2).select((exponent + 1) << 21, (exponent - 1) << 23).bitcast(F32);
            float4(b.codes(1..17, 4, 16)) * 2 * half_scale
        }),
        "nvfp4" => format(64, 36, |b| {
            let bytes = b.bytes(0..4);
            let scales = (bytes & 127).eq(127).select(480, (bytes & 127).bitcast(F8E4M3).cast(F32));
            float4(b.codes(4..36, 4, 8)) * bytes.eq(127).select(0, scales).repeat(1, 16)
        }),
        _ => None,
    }
}

fn nonlinear(codes: Tensor<'_>) -> Tensor<'_> {
    codes.graph().constant(NONLINEAR.to_vec()).cast(F32).take(codes, 0)
}

fn float4(codes: Tensor<'_>) -> Tensor<'_> {
    SubByte::Float4.decoded(codes).cast(F32)
}

/// Bytes, with a row for each block.
#[derive(Clone, Copy)]
pub struct Blocks<'g>(pub Tensor<'g>);

impl<'g> Blocks<'g> {
    fn bytes(self, range: Range<usize>) -> Tensor<'g> {
        self.0.narrow(1, range.start, range.len())
    }

    fn signed(self, range: Range<usize>) -> Tensor<'g> {
        self.bytes(range).bitcast(I8).cast(F32)
    }

    /// The little-endian integer that begins at byte `at`.
    fn word(self, at: usize, dtype: DType) -> Tensor<'g> {
        let byte = |place: usize| self.bytes(at + place..at + place + 1).cast(dtype) << (8 * place);
        (1..dtype.bytes()).fold(byte(0), |word, place| word | byte(place))
    }

    fn half(self, at: usize) -> Tensor<'g> {
        self.word(at, U16).bitcast(F16).cast(F32)
    }

    /// Each `run` of bytes has that many codes in its lowest `bits`, as many in its next, and so on.
    fn codes(self, range: Range<usize>, bits: usize, run: usize) -> Tensor<'g> {
        let shifts = (self.0.graph().arange(8 / bits) * bits).cast(U8).unsqueeze(1);
        let runs = self.bytes(range.clone()).reshape((self.0.dim(0), range.len() / run, 1, run));
        ((runs >> shifts) & ((1 << bits) - 1)).flatten_axes(1, 3)
    }

    /// From byte `at`: a word of fifth bits, and then the nibbles.
    fn five_bits(self, at: usize) -> Tensor<'g> {
        (self.codes(at + 4..at + 20, 4, 16) | (self.codes(at..at + 4, 1, 1) << 4)).cast(F32)
    }

    /// Each byte is a fraction of 256 with so many ternary `digits`. All the first digits come first.
    fn trits(self, range: Range<usize>, digits: u32) -> Tensor<'g> {
        let powers = self.0.graph().constant(Vec::from_iter((0..digits).map(|place| 3u8.pow(place))));
        let fractions = self.bytes(range).unsqueeze(1) * powers.unsqueeze(1);
        ((fractions.cast(U16) * 3) >> 8).flatten_axes(1, 2).cast(F32)
    }

    /// `codes * scale - minimum`, with 6 bits for each of the two in each run of 32. The last four have their top bits
    /// above the first four.
    fn less_minima(self, codes: Tensor<'g>) -> Tensor<'g> {
        let [scales, minima] = [0, 1].map(|which| {
            let own = self.bytes(4 + 4 * which..8 + 4 * which);
            let later = ((self.bytes(12..16) >> (4 * which)) & 15) | ((own >> 6) << 4);
            (self.0.graph().concat([own & 63, later], 1).cast(F32) * self.half(2 * which)).repeat(1, 32)
        });
        codes.cast(F32) * scales - minima
    }
}
