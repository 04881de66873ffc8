//! GGML's types. A quantised row is a run of blocks, each with its scales and its codes.

use anyhow::{Result, bail};
use rayon::prelude::*;
use symfuse::files::Tensors;
use symfuse::prelude::*;

use crate::quantised::store_codes;

/// How a tensor is stored.
pub enum Kind {
    Plain(DType),
    Blocks(&'static Format),
}

pub struct Format {
    /// The elements in a block, and its bytes.
    pub elements: usize,
    pub bytes: usize,
    bits: usize,
    /// The code of an element of a block.
    code: fn(&[u8], usize) -> u8,
    /// The other [parts](crate::quantised) of the matrix.
    parts: &'static [Part],
}

struct Part {
    name: &'static str,
    dtype: DType,
    /// Its bytes for one block.
    of: fn(&[u8]) -> Vec<u8>,
}

const SCALE: Part = Part { name: "scales", dtype: F16, of: |block| block[..2].to_vec() };
const OFFSET: Part = Part { name: "offsets", dtype: F16, of: |block| block[2..4].to_vec() };
/// The K-quants subtract their minima, so the sign is turned.
const K_PARTS: &[Part] = &[
    SCALE,
    Part { name: "offsets", dtype: F16, of: |block| vec![block[2], block[3] ^ 0x80] },
    Part { name: "subscales", dtype: U8, of: |block| six_bit_factors(&block[4..], 0) },
    Part { name: "suboffsets", dtype: U8, of: |block| six_bit_factors(&block[4..], 1) },
];

const Q4_0: Format =
    Format { elements: 32, bytes: 18, bits: 4, code: |block, at| nibble(&block[2..], 16, at), parts: &[SCALE] };
const Q4_1: Format =
    Format { bytes: 20, code: |block, at| nibble(&block[4..], 16, at), parts: &[SCALE, OFFSET], ..Q4_0 };
const Q5_0: Format = Format { bytes: 22, bits: 5, code: |block, at| five_bits(&block[2..], at), ..Q4_0 };
const Q5_1: Format = Format { bytes: 24, bits: 5, code: |block, at| five_bits(&block[4..], at), ..Q4_1 };
const Q8_0: Format = Format { bytes: 34, bits: 8, code: |block, at| block[2 + at] ^ 0x80, ..Q4_0 };
const Q4_K: Format =
    Format { elements: 256, bytes: 144, bits: 4, code: |block, at| nibble(&block[16..], 32, at), parts: K_PARTS };
const Q5_K: Format = Format {
    bytes: 176,
    bits: 5,
    code: |block, at| nibble(&block[48..], 32, at) | (block[16 + at % 32] >> (at / 32) & 1) << 4,
    ..Q4_K
};
const Q6_K: Format = Format {
    elements: 256,
    bytes: 210,
    bits: 6,
    code: |block, at| nibble(block, 64, at) | (block[128 + at / 128 * 32 + at % 32] >> (at % 128 / 32 * 2) & 3) << 4,
    parts: &[
        Part { name: "scales", dtype: F16, of: |block| block[208..].to_vec() },
        Part { name: "subscales", dtype: I8, of: |block| block[192..208].to_vec() },
    ],
};

/// Element `at`, where each `run` of bytes has that many elements in its low nibbles, and then as many in its high ones.
fn nibble(bytes: &[u8], run: usize, at: usize) -> u8 {
    bytes[at / (2 * run) * run + at % run] >> (at / run % 2 * 4) & 15
}

/// Element `at`, where a word of the fifth bits comes before the nibbles.
fn five_bits(bytes: &[u8], at: usize) -> u8 {
    nibble(&bytes[4..], 16, at) | (bytes[at / 8] >> (at % 8) & 1) << 4
}

/// The eight scales of 12 bytes, or with `which` as 1 the eight minima. The last four have their top bits above the first four.
fn six_bit_factors(bytes: &[u8], which: usize) -> Vec<u8> {
    let own = &bytes[4 * which..][..4];
    let later = own.iter().zip(&bytes[8..]).map(|(top, low)| (low >> (4 * which) & 15) | (top >> 6) << 4);
    own.iter().map(|byte| byte & 63).chain(later).collect()
}

impl Kind {
    /// The type that GGML gives this `number`.
    pub fn of(number: u32) -> Result<Kind> {
        let unsupported = match number {
            0 => return Ok(Kind::Plain(F32)),
            1 => return Ok(Kind::Plain(F16)),
            30 => return Ok(Kind::Plain(BF16)),
            2 => return Ok(Kind::Blocks(&Q4_0)),
            3 => return Ok(Kind::Blocks(&Q4_1)),
            6 => return Ok(Kind::Blocks(&Q5_0)),
            7 => return Ok(Kind::Blocks(&Q5_1)),
            8 => return Ok(Kind::Blocks(&Q8_0)),
            12 => return Ok(Kind::Blocks(&Q4_K)),
            13 => return Ok(Kind::Blocks(&Q5_K)),
            14 => return Ok(Kind::Blocks(&Q6_K)),
            10 => "Q2_K",
            11 => "Q3_K",
            16..=23 => {
                ["IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S", "IQ4_NL", "IQ3_S", "IQ2_S", "IQ4_XS"][number as usize - 16]
            }
            29 => "IQ1_M",
            34 => "TQ1_0",
            35 => "TQ2_0",
            39 => "MXFP4",
            _ => &format!("number {number}"),
        };
        bail!("the type {unsupported} is not supported: use Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q4_K, Q5_K, Q6_K or floats")
    }

    /// The bytes of a row of so many `columns`, if those are whole blocks.
    pub fn row_bytes(&self, columns: usize) -> Option<usize> {
        match self {
            Kind::Plain(dtype) => columns.checked_mul(dtype.bytes()),
            Kind::Blocks(format) => (columns / format.elements)
                .checked_mul(format.bytes)
                .filter(|_| columns.is_multiple_of(format.elements)),
        }
    }
}

impl Format {
    /// Stores the matrix `name`, whose `rows` are `bytes`.
    pub fn store(&self, name: &str, bytes: &[u8], rows: usize, stored: &mut Tensors) -> Result<()> {
        let blocks = || bytes.par_chunks(self.bytes);
        let codes: Vec<_> =
            blocks().flat_map_iter(|block| (0..self.elements).map(|at| (self.code)(block, at))).collect();
        store_codes(name, &codes, self.bits, codes.len() / rows, stored)?;
        for part in self.parts {
            let bytes: Vec<_> = blocks().flat_map_iter(part.of).collect();
            let shape = [rows, bytes.len() / part.dtype.bytes() / rows];
            stored.insert(format!("{name}.{}", part.name), Array::from_bytes(part.dtype, shape, bytes)?);
        }
        Ok(())
    }
}
