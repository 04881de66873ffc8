//! The time of a tensor-core GEMM with a given tile, from the cycles of a stage, of an epilogue and of the waves of tiles.
//!
//! A stage takes as long as the slowest of the tensor cores, shared memory, L2, the producers and the consumers' own work
//! on their fragments. The constants are a least-squares fit to the times that `bench-tiles` gives on an H100 and an H200.

use super::Costs;
use super::matmul::{BF16X6_PRODUCTS, MatmulExtents};
use crate::target::InstructionFamily;

/// The cycles for each line of 128 bytes that shared memory moves, and that L2 supplies when every multiprocessor asks.
const SHARED_LINE: f64 = 1.04;
const L2_LINE: f64 = 0.75;
/// Those of a stage for every 32 results: with `wgmma`, and with `mma.sync`.
const WGMMA: f64 = 0.77;
const MMA_SYNC: f64 = 1.79;
/// Those that a warpgroup takes to split a strip of a stage into pieces, and to decode it.
const SPLIT: f64 = 500.0;
const DECODE: f64 = 500.0;
/// The latency of an epilogue: fixed, for each result of a thread, and for each of that result's instructions.
const EPILOGUE_LATENCY: [f64; 3] = [915.0, 20.4, 2.1];
/// The least that it takes with any number of warps: for every 128 results, and for each of their instructions.
const EPILOGUE_THROUGHPUT: [f64; 2] = [23.2, 0.75];
/// What a cluster adds to a launch.
const CLUSTER: f64 = 1625.0;
/// The shares of the peak bandwidth that the operands and results reach, and that their repeated loads from L2 cost.
const MEMORY_SHARE: f64 = 0.76;
const RELOAD_SHARE: f64 = 0.16;

/// A tensor-core kernel, as far as its time depends on it.
pub struct TiledMatmul {
    /// The sizes of each matmul.
    pub extents: MatmulExtents<f64>,
    /// The matmuls that share the left operand, and so the columns of a tile.
    pub matmuls: f64,
    /// The rows and the columns of a tile, and the terms in a stage.
    pub tile: [f64; 3],
    /// Its instructions.
    pub family: InstructionFamily,
    /// Whether the operands are `f32`, multiplied in pieces.
    pub is_bf16x6: bool,
    /// Whether the consumers decode the left operand.
    pub is_decoded: bool,
    /// Whether a block loads its part of the right operand only once.
    pub keeps_right: bool,
    /// The warpgroups that share a tile, and the rows for which one loads each fragment of the right operand.
    pub team: f64,
    /// See [`TiledMatmul::team`].
    pub fragment_rows: f64,
    /// The blocks that share each load of the right operand.
    pub cluster: f64,
    /// The blocks that share each sum.
    pub split_k: f64,
    /// The blocks on a multiprocessor.
    pub resident: f64,
    /// Whether one tile's epilogue runs during another's main loop.
    pub overlaps_epilogue: bool,
    /// The cycles that the producers take for a line of the left operand, and for one of the right.
    pub line_cycles: [f64; 2],
    /// The instructions that the epilogue has for each result.
    pub epilogue_instructions: f64,
    /// The traffic that any tile has.
    pub bytes: f64,
}

/// The time of several things that go on at once. They overlap, but less well the more alike their times are.
fn overlapped<const N: usize>(times: [f64; N]) -> f64 {
    times.iter().map(|time| time.powi(4)).sum::<f64>().sqrt().sqrt()
}

impl Costs<'_> {
    /// The seconds of a tensor-core kernel.
    pub fn tiled_matmul_seconds(&self, kernel: &TiledMatmul) -> f64 {
        let TiledMatmul { extents, matmuls, tile: [tile_m, tile_n, tile_k], team, cluster, split_k, .. } = *kernel;
        let MatmulExtents { batch, m, n, k } = extents;
        let multiprocessors = f64::from(self.target.multiprocessors);
        let tiles = batch * (m / tile_m / cluster).ceil() * cluster * (n * matmuls / tile_n).ceil() * split_k;
        let waves = (tiles / multiprocessors).ceil().max(1.0);
        let blocks = kernel.resident.min(waves);
        let steps = (k / split_k / tile_k).ceil();

        let [left, right, products] =
            if kernel.is_bf16x6 { [2.0 * tile_m, 3.0 * tile_n, BF16X6_PRODUCTS] } else { [tile_m, tile_n, 1.0] };
        let right = if kernel.keeps_right { right * blocks / waves } else { right };
        let instruction = if kernel.family == InstructionFamily::Wgmma { WGMMA } else { MMA_SYNC };
        let multiply = instruction * products * tile_m * tile_n / 32.0;
        let shared = SHARED_LINE * (2.0 * left + right + products * tile_m * tile_n / kernel.fragment_rows);
        let from_l2 = left + right / cluster;
        // With `mma.sync` the lines are mostly a stride apart, and so take few instructions.
        let haste = if kernel.family == InstructionFamily::Wgmma { 1.0 } else { 0.4 };
        let produce = haste * (left * kernel.line_cycles[0] + right * kernel.line_cycles[1]) / blocks;
        let per_strip = SPLIT * f64::from(kernel.is_bf16x6) + DECODE * f64::from(kernel.is_decoded);
        let consume = if per_strip > 0.0 { (per_strip * tile_m / 64.0 + multiply) / team / blocks } else { 0.0 };
        let l2 = L2_LINE * from_l2 * (tiles / multiprocessors).min(1.0);
        let main_loop = steps * overlapped([multiply, shared, l2, produce, consume]);

        let instructions = if split_k > 1.0 { 0.0 } else { kernel.epilogue_instructions / matmuls };
        let results = tile_m * tile_n / 128.0;
        let latency = EPILOGUE_LATENCY[0] + results / team * (EPILOGUE_LATENCY[1] + EPILOGUE_LATENCY[2] * instructions);
        let throughput = results * (EPILOGUE_THROUGHPUT[0] + EPILOGUE_THROUGHPUT[1] * instructions);
        let first_wave = main_loop + overlapped([latency, throughput]);
        let later_wave =
            if kernel.overlaps_epilogue { overlapped([main_loop, throughput, first_wave / 2.0]) } else { first_wave };
        let cycles = first_wave + (waves - 1.0) * later_wave + (cluster - 1.0) * CLUSTER;

        let memory =
            (kernel.bytes / MEMORY_SHARE + RELOAD_SHARE * 128.0 * from_l2 * steps * tiles) / self.target.bandwidth;
        // Each partial sum of a split-K is written, and read by a second kernel.
        let reduction = 2.5 * self.launch() + 8.0 * split_k * batch * m * n * matmuls / self.target.bandwidth;
        let clock = self.target.architecture().calibration.clock;
        2.0 * self.launch() + overlapped([cycles / clock, memory]) + if split_k > 1.0 { reduction } else { 0.0 }
    }
}
