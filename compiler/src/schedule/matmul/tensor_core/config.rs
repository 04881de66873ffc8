//! The tiles that a tensor-core GEMM can have, what each takes of a multiprocessor, and the choice among them.

use super::loads::{LoadMethod, OperandLoad};
use crate::cost::{Costs, MatmulExtents, TiledMatmul};
use crate::schedule::matmul::matrices::{CHUNK, LINE_BYTES, TILE_ALIGNMENT};
use crate::schedule::matmul::warpgroup::{RegisterSplit, WARPGROUP};
use crate::schedule::{SharedMemory, parameters};
use crate::target::{InstructionFamily, Target};

use Schedule::{Cooperative, PingPong};

const MMA_SYNC_TILES: &[Tile] = &[
    Tile { m: 128, n: 128, warpgroups: 1, schedule: Cooperative },
    Tile { m: 128, n: 64, warpgroups: 1, schedule: Cooperative },
    Tile { m: 64, n: 128, warpgroups: 1, schedule: Cooperative },
    Tile { m: 64, n: 64, warpgroups: 1, schedule: Cooperative },
    Tile { m: 64, n: 32, warpgroups: 1, schedule: Cooperative },
    Tile { m: 64, n: 192, warpgroups: 1, schedule: Cooperative },
    Tile { m: 64, n: 256, warpgroups: 1, schedule: Cooperative },
];

const WGMMA_TILES: &[Tile] = &[
    Tile { m: 128, n: 256, warpgroups: 2, schedule: Cooperative },
    Tile { m: 128, n: 128, warpgroups: 2, schedule: Cooperative },
    Tile { m: 128, n: 128, warpgroups: 2, schedule: PingPong },
    Tile { m: 128, n: 64, warpgroups: 2, schedule: PingPong },
    Tile { m: 64, n: 256, warpgroups: 2, schedule: PingPong },
    Tile { m: 64, n: 128, warpgroups: 2, schedule: PingPong },
    Tile { m: 64, n: 64, warpgroups: 2, schedule: PingPong },
    Tile { m: 64, n: 64, warpgroups: 1, schedule: Cooperative },
    Tile { m: 64, n: 32, warpgroups: 1, schedule: Cooperative },
    Tile { m: 128, n: 192, warpgroups: 2, schedule: Cooperative },
];

/// The best few are kept, for tuning to time.
const CANDIDATES: usize = 6;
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
}

/// How two warpgroups share the work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Schedule {
    /// Each has half the rows of every tile.
    Cooperative,
    /// Each has every other tile, so that one multiplies while the other does its epilogue.
    PingPong,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GemmConfig {
    pub tile: Tile,
    /// The blocks of a cluster, which have the same columns and multicast their loads of them.
    pub cluster: u32,
    /// The parts of the inner axis that different blocks sum.
    pub split_k: u32,
}

parameters! {
    /// Offsets in the shared memory, which starts with the ring of stages.
    pub struct GemmSharedMemory => {
        stage_bytes: u32,
        /// That of the right operands within a stage.
        right: u32,
        staging: u32,
        /// What each warp has of that, and the words in one of its rows.
        staging_bytes: u32,
        staging_stride: u32,
        full: u32,
        empty: u32,
    }
}

impl Tile {
    fn stage_bytes(&self) -> u32 {
        (self.m + self.n) * LINE_BYTES
    }

    fn staging_bytes(&self) -> u32 {
        4 * self.warpgroups * STAGING_BYTES
    }

    /// The rows that one warpgroup has.
    pub fn warpgroup_rows(&self) -> u32 {
        if self.schedule == PingPong { self.m } else { self.m / self.warpgroups }
    }

    /// The blocks that share a multiprocessor.
    pub fn resident(&self, target: &Target) -> u32 {
        let two_fit = target.shared_bytes / 2 > 2 * (self.stage_bytes() + self.staging_bytes());
        if self.warpgroups == 1 && two_fit { 2 } else { 1 }
    }

    pub fn stages(&self, target: &Target) -> u32 {
        // The driver keeps about as much again as the alignment and the barriers take.
        let spare = 2 * (TILE_ALIGNMENT + BARRIER_BYTES);
        let room = target.shared_bytes / self.resident(target) - spare - self.staging_bytes();
        (room / self.stage_bytes()).min(MAX_STAGES)
    }

    /// The layout of the shared memory, and its bytes.
    pub fn shared_memory(&self, target: &Target) -> (GemmSharedMemory, u32) {
        let stages = self.stages(target);
        let mut shared = SharedMemory::default();
        shared.allocate(stages * self.stage_bytes());
        let staging = shared.allocate(self.staging_bytes());
        let barriers = shared.allocate(BARRIER_BYTES);
        let layout = GemmSharedMemory {
            stage_bytes: self.stage_bytes(),
            right: self.m * LINE_BYTES,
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
    pub fn epilogue_spans(&self, matmuls: u32, tensors: u32, registers: Option<RegisterSplit>) -> u32 {
        let accumulators = self.warpgroup_rows() * self.n / WARPGROUP;
        let room = registers.unwrap_or(RegisterSplit::WITH_TMA).consumer;
        let fits = accumulators + 32 * matmuls + 13 * tensors + ADDRESS_REGISTERS <= room;
        if fits && (self.n / matmuls).is_multiple_of(64) { 2 } else { 1 }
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
            tile_m: tile.m.into(),
            tile_n: tile.n.into(),
            tile_k: self.loads[0].tile_k().into(),
            cluster: config.cluster.into(),
            split_k: config.split_k.into(),
            resident: tile.resident(self.costs.target).into(),
            overlaps_epilogue: tile.schedule == PingPong || tile.warpgroups == 1,
            line_cycles: [self.loads[0].method.line_cycles(), self.loads[1].method.line_cycles()],
            epilogue_instructions: self.epilogue_instructions,
        })
    }

    /// The best few, by how far each is likely to fall behind the quickest, on average over `likely_rows`.
    pub fn best(&self, likely_rows: &[f64]) -> Vec<GemmConfig> {
        let mut ranked: Vec<_> = self.legal().into_iter().map(|config| (0.0, config)).collect();
        for &m in likely_rows {
            let seconds: Vec<_> = ranked.iter().map(|(_, config)| self.seconds(config, m)).collect();
            let least = seconds.iter().copied().fold(f64::INFINITY, f64::min);
            ranked.iter_mut().zip(seconds).for_each(|((lag, _), seconds)| *lag += seconds / least);
        }
        ranked.sort_by(|(first, _), (second, _)| f64::total_cmp(first, second));
        ranked.into_iter().take(CANDIDATES).map(|(_, config)| config).collect()
    }

    fn legal(&self) -> Vec<GemmConfig> {
        let tiles = match self.family {
            InstructionFamily::MmaSync => MMA_SYNC_TILES,
            InstructionFamily::Wgmma => WGMMA_TILES,
        };
        let least_n = self.matmuls() * if self.loads[1].operand.is_transposed { CHUNK } else { CHUNK / 2 };
        let is_all_tma = self.loads.iter().all(|load| load.method == LoadMethod::Tma);
        let most_splits = self.extents.k / f64::from(4 * self.loads[0].tile_k());
        let mut legal = Vec::new();
        for &tile in tiles.iter().filter(|tile| tile.n % least_n == 0 && tile.stages(self.costs.target) >= 2) {
            let splits = [1, 2, 4, 8, 16, 32, 64].into_iter().filter(|&it| it == 1 || f64::from(it) <= most_splits);
            legal.extend(splits.map(|split_k| GemmConfig { tile, cluster: 1, split_k }));
            if is_all_tma && tile.warpgroups == 2 && self.extents.m > f64::from(tile.m) {
                legal.push(GemmConfig { tile, cluster: 2, split_k: 1 });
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
                assert_eq!(tile.n / matmuls % (32 * tile.epilogue_spans(matmuls, 1, None)), 0, "{matmuls} in {tile:?}");
            }
        }
    }
}
