//! The tiles that a direct convolution can have, and the choice among them.

use crate::dtype::DType;
use crate::patterns::{DirectConvolution, MIN_STRIP, VECTOR_BYTES, half_of, vector_width};
use crate::schedule::{Job, WARP};
use crate::size::Size;

const MAX_THREADS: u32 = 256;
/// What a block may have of shared memory, so that several can overlap their loads and their arithmetic.
const SHARED_BYTES: u32 = 56 << 10;
/// The bytes that the banks of shared memory hold side by side.
const BANK_BYTES: u32 = 128;
/// The words after each term's filters in shared memory, which spread the terms over the banks.
const FILTER_PADDING: u32 = 4;
/// The best few are kept, for tuning to time.
const CANDIDATES: usize = 4;

/// Roughly the instructions that stage one element of the image or of the filters, and that finish one result.
const IMAGE_INSTRUCTIONS: f64 = 5.0;
const FILTER_INSTRUCTIONS: f64 = 12.0;
const EPILOGUE_INSTRUCTIONS: f64 = 8.0;
/// Those that a multiprocessor could have run while a block starts and waits for memory.
const BLOCK_INSTRUCTIONS: f64 = 20_000.0;

/// The results that a block owns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ConvolutionTile {
    pub rows: u32,
    /// The adjacent pixels that a thread has, and the number of those strips in a row.
    pub strip: u32,
    pub strips: u32,
    pub channels: u32,
}

/// A tile, with all that follows from it for one convolution.
pub struct Tiled<'a> {
    pub convolution: &'a DirectConvolution,
    pub tile: ConvolutionTile,
    /// The type in which the image is staged.
    pub dtype: DType,
}

/// The greatest power of two, up to `most`, that divides `count`.
fn widest(count: u32, most: u32) -> u32 {
    1 << (count | most).trailing_zeros()
}

impl<'a> Tiled<'a> {
    pub fn new(job: Job<'_>, convolution: &'a DirectConvolution, tile: ConvolutionTile) -> Tiled<'a> {
        Tiled { convolution, tile, dtype: half_of(&job.fused.core, convolution.windows).unwrap_or(DType::F32) }
    }

    /// The adjacent channels that a thread computes.
    pub fn vector_width(&self) -> u32 {
        widest(self.convolution.channels(), 4)
    }

    /// The adjacent channels of the image that it multiplies at once.
    pub fn input_width(&self) -> u32 {
        if self.convolution.is_grouped() { widest(self.convolution.inputs.count, 4) } else { self.vector_width() }
    }

    /// The channels of the whole image.
    pub fn image_channels(&self) -> u32 {
        self.convolution.groups.count * self.convolution.inputs.count
    }

    /// Those that a block stages.
    pub fn staged_channels(&self) -> u32 {
        self.tile.channels / self.convolution.outputs.count * self.convolution.inputs.count
    }

    /// Those that a thread stages at once.
    pub fn load_width(&self) -> u32 {
        widest(self.image_channels() | self.staged_channels(), vector_width(self.dtype))
    }

    pub fn columns(&self) -> u32 {
        self.tile.strip * self.tile.strips
    }

    /// The rows and the columns of the image that a block stages.
    pub fn halo(&self) -> [u32; 2] {
        let [down, along] = &self.convolution.slides;
        [down.span(self.tile.rows), along.span(self.columns())]
    }

    /// The distance between staged rows. Adjacent threads that are a row apart then carry on in the next banks.
    pub fn pitch(&self) -> u32 {
        let row = self.halo()[1] * self.staged_channels();
        let banks = BANK_BYTES / self.dtype.bytes() as u32;
        let mut pitches = (row..row + banks).step_by(self.load_width().max(self.input_width()) as usize);
        pitches
            .find(|pitch| pitch * self.convolution.slides[0].stride % banks == self.staged_channels() % banks)
            .unwrap_or(row)
    }

    pub fn filter_pitch(&self) -> u32 {
        self.tile.channels + FILTER_PADDING
    }

    /// Where the filters start in shared memory, after the image.
    pub fn filter_offset(&self) -> u32 {
        (self.halo()[0] * self.pitch() * self.dtype.bytes() as u32).next_multiple_of(VECTOR_BYTES)
    }

    pub fn shared_bytes(&self) -> u32 {
        self.filter_offset() + 4 * self.convolution.terms() * self.filter_pitch()
    }

    pub fn threads(&self) -> u32 {
        (self.tile.channels / self.vector_width() * self.tile.rows * self.tile.strips).next_multiple_of(WARP)
    }

    /// The blocks for one image.
    pub fn blocks(&self) -> Size {
        let [down, along] = &self.convolution.slides;
        down.windows.ceil_div(&self.tile.rows.into())
            * along.windows.ceil_div(&self.columns().into())
            * self.convolution.channels().div_ceil(self.tile.channels)
    }

    /// Roughly the instructions of one block, over all its threads.
    fn instructions(&self) -> f64 {
        let [down, along] = &self.convolution.slides;
        let [rows, columns] = self.halo();
        let terms = f64::from(self.convolution.terms());
        let strip = f64::from(self.tile.strip);
        let results = f64::from(self.threads() * self.vector_width()) * strip;
        // Each pixel of a strip is read and widened once for every row of taps, and each filter once for the strip.
        let sharing = if self.convolution.is_grouped() { f64::from(self.vector_width()) } else { 1.0 };
        let reads = 1.5 * f64::from(down.taps * self.convolution.inputs.count * along.span(self.tile.strip)) / sharing;
        // Short runs of channels waste part of each cache line.
        let run_bytes = f64::from(self.staged_channels() * self.dtype.bytes() as u32);
        let staged = f64::from(rows * columns * self.staged_channels()) * (1.0 + 32.0 / run_bytes);
        BLOCK_INSTRUCTIONS
            + IMAGE_INSTRUCTIONS * staged
            + FILTER_INSTRUCTIONS * terms * f64::from(self.tile.channels)
            + results * (terms + (reads + 0.5 * terms) / strip + EPILOGUE_INSTRUCTIONS)
    }
}

/// The likeliest first. They are chosen at the sizes' hints, so that every size shares one kernel.
pub fn candidates(job: Job<'_>, convolution: &DirectConvolution) -> Vec<ConvolutionTile> {
    let core = &job.fused.core;
    let hints = core.interface.hints();
    let hinted = |size: &Size| size.eval(&hints).unwrap_or(i64::MAX).max(1) as f64;
    let images = hinted(&core[convolution.windows].ty.shape.select(&convolution.batch_axes).elements());
    let unit = if convolution.is_grouped() { convolution.outputs.count } else { 8 };
    let most_rows = hinted(&convolution.slides[0].windows).min(16.0) as u32;

    let mut ranked = Vec::new();
    for channels in (unit..=unit.max(64)).step_by(unit as usize) {
        for (strip, strips) in [MIN_STRIP, 7, 8].into_iter().flat_map(|strip| [1, 2, 4, 8, 16].map(|it| (strip, it))) {
            for rows in 1..=most_rows {
                let tiled = Tiled::new(job, convolution, ConvolutionTile { rows, strip, strips, channels });
                if tiled.threads() <= MAX_THREADS && tiled.shared_bytes() <= SHARED_BYTES {
                    let waves = (images * hinted(&tiled.blocks()) / f64::from(job.per_multiprocessor(1))).ceil();
                    ranked.push((waves * tiled.instructions(), tiled.tile));
                }
            }
        }
    }
    ranked.sort_by(|(first, _), (second, _)| first.total_cmp(second));
    ranked.into_iter().take(CANDIDATES).map(|(_, tile)| tile).collect()
}
