//! The tiles that a tensor-core GEMM can have, what each takes of a multiprocessor, and the choice among them.

use super::loads::{LoadMethod, OperandLoad};
use crate::cost::{Costs, MatmulExtents, TiledMatmul};
use crate::patterns::{RUN, SCALE_BLOCK};
use crate::schedule::matmul::bf16x6;
use crate::schedule::matmul::matrices::{CHUNK, LINE_BYTES, TILE_ALIGNMENT};
use crate::schedule::matmul::tensor_core::DType;
use crate::schedule::matmul::warpgroup::WARPGROUP;
use crate::schedule::{SharedMemory, parameters};
use crate::target::{InstructionFamily, Target};

use Schedule::{Cooperative, PingPong, SideBySide};

const MMA_SYNC_TILES: &[Tile] = &[
    Tile::new([128, 256], 2, SideBySide),
    Tile::new([256, 128], 2, Cooperative),
    Tile::new([128, 128], 2, Cooperative),
    Tile::new([128, 128], 1, Cooperative),
    Tile::new([128, 64], 1, Cooperative),
    Tile::new([64, 128], 1, Cooperative),
    Tile::new([64, 64], 1, Cooperative),
    Tile::new([64, 32], 1, Cooperative),
    Tile::new([64, 192], 1, Cooperative),
    Tile::new([64, 256], 1, Cooperative),
];
const WGMMA_TILES: &[Tile] = &[
    Tile::new([128, 256], 2, Cooperative),
    Tile::new([128, 128], 2, Cooperative),
    Tile::new([128, 128], 2, PingPong),
    Tile::new([128, 64], 2, PingPong),
    Tile::new([64, 256], 2, PingPong),
    Tile::new([64, 128], 2, PingPong),
    Tile::new([64, 64], 2, PingPong),
    Tile::new([64, 64], 1, Cooperative),
    Tile::new([64, 32], 1, Cooperative),
    Tile::new([128, 192], 2, Cooperative),
    Tile::new([128, 224], 2, Cooperative),
    Tile::new([64, 192], 2, PingPong),
    Tile::new([128, 96], 2, Cooperative),
    Tile::new([128, 160], 2, PingPong),
    Tile::new([192, 192], 3, Cooperative),
    Tile::new([192, 128], 3, Cooperative),
    Tile::new([128, 128], 4, PingPong),
    Tile::new([128, 96], 4, PingPong),
    Tile::new([128, 64], 4, PingPong),
    Tile::new([256, 64], 4, PingPong),
    Tile::new([256, 32], 4, PingPong),
    Tile::new([128, 32], 4, PingPong),
    Tile::new([256, 128], 4, Cooperative),
];
/// For either family. A thread has registers for one strip of its sums, a stage's partial sums and the pieces of its rows.
const BF16X6_TILES: &[Tile] = &[
    Tile::new([128, 128], 2, Cooperative),
    Tile::new([128, 96], 2, Cooperative),
    Tile::new([128, 64], 2, Cooperative),
    Tile::new([128, 32], 2, Cooperative),
    Tile::new([192, 64], 3, Cooperative),
    Tile::new([192, 32], 3, Cooperative),
    Tile::new([64, 64], 1, Cooperative),
    Tile::new([64, 32], 1, Cooperative),
];

/// For either family. A thread has registers for its totals, and for a stage's sums of one strip.
const SCALED_TILES: &[Tile] = &[
    Tile::new([256, 128], 2, Cooperative),
    Tile::new([128, 128], 2, Cooperative),
    Tile::new([192, 128], 3, Cooperative),
    Tile::new([128, 192], 2, Cooperative),
    Tile::new([128, 64], 2, Cooperative),
    Tile::new([64, 64], 1, Cooperative),
    Tile::new([64, 32], 1, Cooperative),
];
/// What `wgmma` has beside the others where the right operand is decoded, which a tall tile does the least often.
const DECODING_TILE: Tile = Tile::new([256, 128], 2, Cooperative);

/// The stages for which producers that decode have made their fetches.
pub const FETCHED_STAGES: u32 = 3;

/// The best few are kept, for tuning to time.
const CANDIDATES: usize = 6;
/// A second kernel for symbolic rows is compiled only if it takes less than this share of the first's time.
const CLEAR_WIN: f64 = 0.96;
/// See [`GemmConfig::is_long`].
const LONG_FLOPS: f64 = 1.5e10;
/// From this many terms, as the gradient of a weight has, any split-K up to the next is tried.
const LONG_SUM: f64 = 4096.0;
const MAX_SPLIT_K: u32 = 132;
const MAX_STAGES: u32 = 12;
/// The shared memory in which a warp exchanges its results for vectors: 8 rows of 32, padded to spread them over the banks.
const STAGING_STRIDE: u32 = 40;
const STAGING_BYTES: u32 = 8 * STAGING_STRIDE * 4;
/// Room for a full and an empty barrier for each stage.
const BARRIER_BYTES: u32 = 256;
/// The registers of a consumer thread that hold no data.
const ADDRESS_REGISTERS: u32 = 30;

/// The results that a block has at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tile {
    pub m: u32,
    /// In a gated GEMM, of all the matmuls together.
    pub n: u32,
    /// The consumers.
    pub warpgroups: u32,
    pub schedule: Schedule,
    /// Whether a stage holds the left operand in `f32`, and the right one in three pieces.
    pub is_bf16x6: bool,
    /// The shared memory for what the producers fetch, to decode it.
    pub fetched_bytes: u32,
}

/// How the warpgroups share the work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Schedule {
    /// Each has its share of the rows of every tile.
    Cooperative,
    /// Each has its share of the columns. That makes a warp's part square, so that it loads the fewest fragments.
    SideBySide,
    /// Two teams have every other tile, so that one multiplies while the other does its epilogue.
    PingPong,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GemmConfig {
    pub tile: Tile,
    /// The blocks of a cluster, which have the same columns and multicast their loads of them.
    pub cluster: u32,
    /// The parts of the inner axis that different blocks sum.
    pub split_k: u32,
    /// The steps of a tile, if the right operand is *stationary*: each block keeps to its columns, and each stage to its
    /// step, so that the first lap of the ring loads all that a block needs of it.
    pub kept_steps: Option<u32>,
    /// Whether a kernel before it decodes the right operand, once for all the tiles.
    pub expands_right: bool,
    /// Whether it runs long enough to repay code that takes longer to compile.
    pub is_long: bool,
}

impl GemmConfig {
    pub fn stages(&self, target: &Target) -> u32 {
        let steps = self.kept_steps.unwrap_or(1);
        self.tile.stages(target) / steps * steps
    }
}

parameters! {
    /// Offsets in the shared memory, which starts with the ring of stages.
    pub struct GemmSharedMemory => {
        stage_bytes: u32,
        /// That of the right operands within a stage.
        right: u32,
        fetched: u32,
        staging: u32,
        /// What each warp has of that, and the words in one of its rows.
        staging_bytes: u32,
        staging_stride: u32,
        full: u32,
        empty: u32,
    }
}

impl Tile {
    const fn new([m, n]: [u32; 2], warpgroups: u32, schedule: Schedule) -> Tile {
        Tile { m, n, warpgroups, schedule, is_bf16x6: false, fetched_bytes: 0 }
    }

    fn left_bytes(&self) -> u32 {
        self.m * LINE_BYTES * if self.is_bf16x6 { 2 } else { 1 }
    }

    fn stage_bytes(&self) -> u32 {
        self.left_bytes() + self.n * LINE_BYTES * self.pieces()
    }

    /// Those of each operand.
    pub fn pieces(&self) -> u32 {
        if self.is_bf16x6 { bf16x6::PIECES } else { 1 }
    }

    /// The terms of `dtype` in a stage.
    pub fn k(&self, dtype: DType) -> u32 {
        self.left_bytes() / self.m / dtype.bytes() as u32
    }

    /// The warpgroups that share a tile.
    pub fn team(&self) -> u32 {
        if self.schedule == PingPong { self.warpgroups / 2 } else { self.warpgroups }
    }

    fn staging_bytes(&self) -> u32 {
        4 * self.warpgroups * STAGING_BYTES
    }

    /// The rows and the columns that one warpgroup has.
    pub fn share(&self) -> [u32; 2] {
        if self.schedule == SideBySide { [self.m, self.n / self.team()] } else { [self.m / self.team(), self.n] }
    }

    /// The blocks that share a multiprocessor.
    pub fn resident(&self, target: &Target) -> u32 {
        let two_fit = target.shared_bytes / 2 > 2 * (self.stage_bytes() + self.staging_bytes()) + self.fetched_bytes;
        if self.warpgroups == 1 && two_fit && !self.is_bf16x6 { 2 } else { 1 }
    }

    pub fn stages(&self, target: &Target) -> u32 {
        // The driver keeps about as much again as the alignment and the barriers take.
        let spare = 2 * (TILE_ALIGNMENT + BARRIER_BYTES);
        let room = target.shared_bytes / self.resident(target) - spare - self.staging_bytes();
        (room.saturating_sub(self.fetched_bytes) / self.stage_bytes()).min(MAX_STAGES)
    }

    /// The layout of the shared memory, and its bytes.
    pub fn shared_memory(&self, stages: u32) -> (GemmSharedMemory, u32) {
        let mut shared = SharedMemory::default();
        shared.allocate(stages * self.stage_bytes());
        let fetched = shared.allocate(self.fetched_bytes);
        let staging = shared.allocate(self.staging_bytes());
        let barriers = shared.allocate(BARRIER_BYTES);
        let layout = GemmSharedMemory {
            stage_bytes: self.stage_bytes(),
            right: self.left_bytes(),
            fetched,
            staging,
            staging_bytes: STAGING_BYTES,
            staging_stride: STAGING_STRIDE,
            full: barriers,
            empty: barriers + 8 * stages,
        };
        (layout, shared.bytes() + TILE_ALIGNMENT)
    }

    /// The runs of 32 columns that an epilogue which reads and writes `tensors` has at once: two, if registers allow
    /// and they come in pairs.
    pub fn epilogue_spans(&self, matmuls: u32, tensors: u32, registers: u32) -> u32 {
        let [rows, columns] = self.share();
        let fits = rows * columns / WARPGROUP + 32 * matmuls + 13 * tensors + ADDRESS_REGISTERS <= registers;
        if fits && (columns / matmuls).is_multiple_of(64) { 2 } else { 1 }
    }
}

/// What the choice of a tile depends on.
pub struct TileSearch<'a> {
    pub costs: Costs<'a>,
    pub family: InstructionFamily,
    /// At the typical number of rows.
    pub extents: MatmulExtents<f64>,
    /// Those of the left operand, and then of each right one.
    pub loads: &'a [OperandLoad<'a>],
    pub epilogue_instructions: f64,
    pub is_bf16x6: bool,
    /// Whether the operands are codes of one byte.
    pub is_scaled: bool,
    /// Whether their columns have a new factor in each stage, which blocks of them share.
    pub has_column_blocks: bool,
    /// Whether the left operand is decoded, and so passes through the consumers' registers.
    pub is_decoded: bool,
    /// Whether the epilogue reads a tensor as large as the result.
    pub streams_in_epilogue: bool,
    /// The traffic at the typical number of rows.
    pub bytes: f64,
    /// The rows and the columns of the right operand, if there is one for the whole batch and they are constants.
    pub right_shape: Option<[u32; 2]>,
}

impl TileSearch<'_> {
    fn matmuls(&self) -> u32 {
        self.loads.len() as u32 - 1
    }

    /// The seconds that `config` is likely to take for `m` rows.
    pub fn seconds(&self, config: &GemmConfig, m: f64) -> f64 {
        let tile = config.tile;
        self.costs.tiled_matmul_seconds(&TiledMatmul {
            extents: MatmulExtents { m, ..self.extents },
            matmuls: self.matmuls().into(),
            tile: [tile.m, tile.n, tile.k(self.loads[0].operand.dtype)].map(f64::from),
            family: self.family,
            is_bf16x6: tile.is_bf16x6,
            is_decoded: self.is_decoded,
            keeps_right: config.kept_steps.is_some(),
            team: tile.team().into(),
            fragment_rows: if self.family == InstructionFamily::Wgmma { 64.0 } else { f64::from(tile.share()[0] / 4) },
            bytes: self.bytes * m / self.extents.m.max(1.0),
            cluster: config.cluster.into(),
            split_k: config.split_k.into(),
            resident: tile.resident(self.costs.target).into(),
            overlaps_epilogue: tile.schedule == PingPong || tile.resident(self.costs.target) > 1,
            line_cycles: [self.loads[0].line_cycles(), self.loads[1].line_cycles()],
            epilogue_instructions: self.epilogue_instructions,
        })
    }

    /// The best few, by how far each is likely to fall behind the quickest, on average over `likely_rows`.
    ///
    /// Any one tile fills its last wave badly at some numbers of rows. So the one that best makes up for the first at
    /// those is kept beside it, and leads if it is clearly the quicker at `m` rows.
    pub fn best(&self, likely_rows: &[f64], m: f64) -> Vec<GemmConfig> {
        let seconds =
            |config: GemmConfig| (config, Vec::from_iter(likely_rows.iter().map(|&m| self.seconds(&config, m))));
        let mut ranked: Vec<_> = self.legal().into_iter().map(seconds).collect();
        let least = |at: usize| ranked.iter().map(|(_, seconds)| seconds[at]).fold(f64::INFINITY, f64::min);
        let least: Vec<_> = (0..likely_rows.len()).map(least).collect();
        let lag =
            |ours: &[f64], theirs: &[f64]| (0..least.len()).map(|at| ours[at].min(theirs[at]) / least[at]).sum::<f64>();
        ranked.sort_by(|(_, a), (_, b)| lag(a, a).total_cmp(&lag(b, b)));
        if let [(first, theirs), others @ ..] = &mut ranked[..] {
            others.sort_by(|(_, a), (_, b)| lag(a, theirs).total_cmp(&lag(b, theirs)));
            if others.first().is_some_and(|(second, _)| self.seconds(second, m) < CLEAR_WIN * self.seconds(first, m)) {
                ranked.swap(0, 1);
            }
        }
        ranked.into_iter().take(CANDIDATES).map(|(config, _)| config).collect()
    }

    /// See [`GemmConfig::kept_steps`]. A ring that had to be much shorter for it would hide less of the left operand's latency.
    fn kept_steps(&self, tile: Tile) -> Option<u32> {
        let [k, n] = self.right_shape.filter(|_| !self.decodes_right())?;
        let steps = k.div_ceil(tile.k(self.loads[0].operand.dtype)).max(1);
        let stages = tile.stages(self.costs.target);
        let tiles_n = (n * self.matmuls()).div_ceil(tile.n);
        (3 * (stages / steps * steps) >= 2 * stages && self.costs.target.multiprocessors.is_multiple_of(tiles_n))
            .then_some(steps)
    }

    /// The split-K that gives every block one tile, if the inner axis is long and that is no power of two.
    fn filling_split(&self, tile: Tile) -> Option<u32> {
        let MatmulExtents { batch, m, n, k } = self.extents;
        let tiles = batch * (m / f64::from(tile.m)).ceil() * (n * f64::from(self.matmuls()) / f64::from(tile.n)).ceil();
        let target = self.costs.target;
        let split = ((f64::from(target.multiprocessors * tile.resident(target)) / tiles) as u32).min(MAX_SPLIT_K);
        (k >= LONG_SUM && split > 2 && !split.is_power_of_two()).then_some(split)
    }

    fn decodes_right(&self) -> bool {
        self.loads.iter().any(|load| load.run.is_some())
    }

    /// `tile`, as this matmul has it.
    fn adapted(&self, tile: Tile) -> Tile {
        let producers = self.family.gemm_producer_threads(tile.warpgroups);
        let runs = (tile.n / self.matmuls() * CHUNK / RUN).next_multiple_of(producers);
        let record_bytes: u32 = self.loads.iter().filter_map(|load| Some(load.run?.bytes)).sum();
        Tile { is_bf16x6: self.is_bf16x6, fetched_bytes: FETCHED_STAGES * runs * record_bytes, ..tile }
    }

    fn legal(&self) -> Vec<GemmConfig> {
        let tiles = match self.family {
            _ if self.is_bf16x6 => BF16X6_TILES,
            _ if self.is_scaled => SCALED_TILES,
            InstructionFamily::MmaSync => MMA_SYNC_TILES,
            InstructionFamily::Wgmma => WGMMA_TILES,
        };
        let least_n = self.matmuls() * if self.loads[1].operand.is_transposed { CHUNK } else { CHUNK / 2 };
        let is_all_tma = self.loads.iter().all(|load| load.method == LoadMethod::Tma);
        let fits = |tile: &Tile| {
            let [rows, columns] = tile.share();
            let accumulators = rows * columns / WARPGROUP;
            let in_main_loop = match self.family {
                InstructionFamily::Wgmma if self.is_bf16x6 => accumulators + 48,
                _ if self.is_bf16x6 => 72,
                InstructionFamily::Wgmma if self.is_scaled => columns / 2 + 16 * u32::from(self.has_column_blocks),
                _ if self.is_scaled => rows / 2 + 16,
                _ if self.is_decoded => rows / 4 + 16,
                _ => 0,
            };
            // Many warpgroups leave a thread few registers, for a producer's addresses or for an epilogue's loads.
            let is_crowded = tile.warpgroups == 4
                && (self.decodes_right()
                    || (self.streams_in_epilogue && accumulators >= 64)
                    || (tile.m > 128 && self.loads[0].method != LoadMethod::Tma));
            columns % least_n == 0
                && !is_crowded
                && (!self.has_column_blocks || SCALE_BLOCK.is_multiple_of(tile.n))
                && (tile.schedule != SideBySide || self.matmuls() == 1)
                && tile.stages(self.costs.target) >= 2
                && accumulators + in_main_loop + ADDRESS_REGISTERS
                    <= self.family.consumer_registers(tile.warpgroups, !is_all_tma)
        };
        let is_long = !self.is_bf16x6 && self.extents.flops() >= LONG_FLOPS;
        let mut legal = Vec::new();
        let tall = (self.decodes_right() && self.family == InstructionFamily::Wgmma).then_some(&DECODING_TILE);
        for tile in tiles.iter().chain(tall).map(|&tile| self.adapted(tile)).filter(fits) {
            let most_splits = self.extents.k / f64::from(4 * tile.k(self.loads[0].operand.dtype));
            let splits = [2, 4, 8, 16, 32, 64]
                .into_iter()
                .chain(self.filling_split(tile))
                .filter(|&it| f64::from(it) <= most_splits);
            let plain = GemmConfig { tile, cluster: 1, split_k: 1, kept_steps: None, expands_right: false, is_long };
            legal.push(GemmConfig { kept_steps: self.kept_steps(tile), ..plain });
            legal.extend(splits.map(|split_k| GemmConfig { split_k, ..plain }));
            if is_all_tma && tile.warpgroups > 1 && self.extents.m > f64::from(tile.m) {
                legal.push(GemmConfig { cluster: 2, ..plain });
            }
        }
        legal
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_patches_of_an_epilogue_cover_every_tile() {
        for tile in MMA_SYNC_TILES.iter().chain(WGMMA_TILES) {
            for matmuls in (1..=4).filter(|matmuls| tile.n % (32 * matmuls) == 0) {
                assert_eq!(tile.n / matmuls % (32 * tile.epilogue_spans(matmuls, 1, 232)), 0, "{matmuls} in {tile:?}");
            }
        }
    }
}
