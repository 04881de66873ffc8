//! The tiles that flash attention can have on the tensor cores, and the choice among them.

use crate::fuse::AttentionProblem;
use crate::schedule::Job;
use crate::schedule::attention::DType;
use crate::schedule::matmul::bf16x6::PIECES;
use crate::schedule::matmul::matrices::{CHUNK, MatrixRequest, TILE_ALIGNMENT};
use crate::size::Size;
use crate::target::InstructionFamily;

/// The rows that a warpgroup owns.
pub const WARPGROUP_ROWS: u32 = 64;
/// Room for a full and an empty barrier for each stage, and for each warpgroup's stationary operands.
pub const BARRIER_BYTES: u32 = 128;
/// The registers that a thread has for data.
const REGISTERS: u32 = 200;
/// The longest head for which a consumer has registers beside producers that decode.
const MAX_DECODED_HEAD_DIM: u32 = 128;

const WGMMA_TILES: &[FlashTile] = &[
    FlashTile { warpgroups: 2, n: 128, resident: 1, ping_pong: true },
    FlashTile { warpgroups: 2, n: 128, resident: 1, ping_pong: false },
    FlashTile { warpgroups: 2, n: 64, resident: 1, ping_pong: true },
    FlashTile { warpgroups: 1, n: 128, resident: 2, ping_pong: false },
    FlashTile { warpgroups: 1, n: 64, resident: 2, ping_pong: false },
];
const MMA_SYNC_TILES: &[FlashTile] = &[FlashTile { warpgroups: 1, n: 64, resident: 2, ping_pong: false }];
/// What `wgmma` has beside those for long heads in pieces.
const BF16X6_TILE: FlashTile = FlashTile { warpgroups: 2, n: 32, resident: 1, ping_pong: true };
/// For either family, where the heads are too long for those.
const SMALL_TILES: &[FlashTile] = &[
    FlashTile { warpgroups: 1, n: 64, resident: 1, ping_pong: false },
    FlashTile { warpgroups: 1, n: 32, resident: 1, ping_pong: false },
    FlashTile { warpgroups: 1, n: 16, resident: 1, ping_pong: false },
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FlashTile {
    /// The consumers.
    pub warpgroups: u32,
    /// The keys.
    pub n: u32,
    /// The blocks that share a multiprocessor.
    pub resident: u32,
    /// Whether two warpgroups take turns at the tensor cores.
    pub ping_pong: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FlashConfig {
    pub tile: FlashTile,
    /// The tiles of keys that are in shared memory at once.
    pub stages: u32,
    /// The blocks that share the keys of one row.
    pub splits: u32,
    /// Whether its producers decode the keys and the values.
    pub decodes: bool,
}

/// Producers that decode are too many to leave `wgmma` its registers.
pub fn family(job: Job<'_>, problem: &AttentionProblem, decodes: bool) -> InstructionFamily {
    let family = job.costs.instruction_family(problem.tensor_core_dtype());
    if decodes {
        InstructionFamily::MmaSync
    } else {
        family.expect("only what the tensor cores take is scheduled on them")
    }
}

/// Whether the keys or the values have to be decoded, and there are too few queries to repay a copy.
fn should_decode(job: Job<'_>, problem: &AttentionProblem) -> bool {
    let core = &job.fused.core;
    let keys = problem.score_operands(core).into_iter().map(|operands| operands.streamed);
    let is_encoded =
        |request: MatrixRequest| request.find_gathered(job, 1).is_none() && request.run_cost(job).is_some();
    problem.has_decoder
        && problem.head_dim <= MAX_DECODED_HEAD_DIM
        && job.costs.count(&problem.queries) <= f64::from(2 * WARPGROUP_ROWS)
        && keys.chain([problem.values(core, problem.lead)]).any(is_encoded)
}

/// The length of a head, which on the tensor cores is a constant.
pub fn head_dim(columns: &Size) -> u32 {
    columns.as_constant().unwrap_or(0) as u32
}

/// The bytes of `rows` heads in shared memory.
pub fn tile_bytes(head_dim: u32, rows: u32) -> u32 {
    head_dim.next_multiple_of(CHUNK) * rows * 2
}

impl AttentionProblem {
    pub(super) fn tensor_core_dtype(&self) -> DType {
        self.flash.half.unwrap_or(DType::BF16)
    }

    /// Those of each operand.
    pub(super) fn pieces(&self) -> u32 {
        if self.flash.half.is_some() { 1 } else { PIECES }
    }
}

impl FlashTile {
    /// The registers that a thread has left beside its scores, probabilities and sums, if those fit.
    pub fn spare_registers(&self, problem: &AttentionProblem) -> Option<u32> {
        // BF16x6 has each tile's partial sums beside the totals.
        let per_end =
            problem.head_dim.next_multiple_of(CHUNK) * problem.pieces().min(2) + self.n / 2 * problem.pieces();
        REGISTERS.checked_sub((problem.ends.len() as u32 * per_end + problem.flash.scores.len() as u32 * self.n) / 2)
    }
}

pub fn candidates(job: Job<'_>, problem: &AttentionProblem) -> Vec<FlashConfig> {
    let target = job.costs.target;
    let decodes = should_decode(job, problem);
    let operands = problem.score_operands(&job.fused.core);
    let tile_bytes = |head_dim, rows| problem.pieces() * tile_bytes(head_dim, rows);
    let score_bytes = |rows| operands.iter().map(|it| tile_bytes(head_dim(&it.stationary.columns), rows)).sum::<u32>();
    let config = |tile: &FlashTile| {
        tile.spare_registers(problem)?;
        // The driver keeps about as much again as the alignment and the barriers take.
        let fixed = score_bytes(tile.warpgroups * WARPGROUP_ROWS) + 2 * (TILE_ALIGNMENT + BARRIER_BYTES);
        let room = (target.shared_bytes / tile.resident).checked_sub(fixed)?;
        let stage_bytes = score_bytes(tile.n) + problem.ends.len() as u32 * tile_bytes(problem.head_dim, tile.n);
        let stages = (room / stage_bytes).min(if tile.n > 64 { 4 } else { 6 });
        (stages >= 2).then_some(FlashConfig { tile: *tile, stages, splits: 1, decodes })
    };

    let mut tiles = match family(job, problem, decodes) {
        _ if decodes => Vec::new(),
        InstructionFamily::MmaSync => MMA_SYNC_TILES.to_vec(),
        InstructionFamily::Wgmma => {
            WGMMA_TILES.iter().copied().chain((problem.pieces() > 1).then_some(BF16X6_TILE)).collect()
        }
    };
    // Two warpgroups pay only if their larger tiles still fill the GPU. A fused dK/dV has no softmax to hide behind the
    // other's matmuls, and gains more from two blocks that overlap.
    let queries = job.costs.count(&problem.queries);
    let large_tiles = job.costs.count(&problem.batch) * (queries / f64::from(2 * WARPGROUP_ROWS)).ceil();
    if queries <= f64::from(WARPGROUP_ROWS) || large_tiles < f64::from(target.multiprocessors) || problem.ends.len() > 1
    {
        tiles.sort_by_key(|tile| tile.warpgroups);
    }
    let whole: Vec<_> = tiles.iter().chain(SMALL_TILES).filter_map(config).collect();
    let split =
        problem.kv_splits(job, WARPGROUP_ROWS).filter_map(|splits| Some(FlashConfig { splits, ..*whole.first()? }));
    split.chain(whole.iter().copied()).collect()
}
