//! Schedules GEMVs whose right operand is [decoded](super::decode) as it is loaded.
//!
//! With codes of 4 bits, 16 rows of the left operand are four times the bytes of 16 columns of the right. So a block takes several
//! tiles of columns together, and its threads keep their part of the left operand for them all.

use super::decode::{RunDecoder, reads_only_weights};
use super::gemv_prologue::{PROLOGUE_PADDING, PrologueWork, prologue_bytes};
use super::matrices::MatrixSource;
use super::operand::MatmulOperand;
use crate::cost::{GEMV_ROWS, MatmulExtents};
use crate::dtype::DType;
use crate::fuse::MatmulProblem;
use crate::lower::Place;
use crate::patterns::RUN;
use crate::scalar::Variable;
use crate::schedule::{
    Builder, COLUMN, Instance, Job, PART, ROW, SharedMemory, Slot, Task, Template, WARP, parameters,
};
use crate::size::Size;

/// The columns of the right operands that one instruction multiplies. The matmuls share them.
const LINES: u32 = 16;
/// The terms that a warp has at a time.
const WARP_TERMS: u32 = 4 * RUN;
const MAX_TILES: u32 = 8;
/// The tiles of a block, where the batch is symbolic.
const USUAL_TILES: u32 = 4;
/// The most tiles times groups of 8 rows, for which a thread has sums.
const MAX_SUMS: u32 = 16;
/// What should be on its way to a multiprocessor, to hide the latency of memory.
const BYTES_IN_FLIGHT: u32 = 80 << 10;
const MAX_STAGES: u32 = 8;
/// The rest of the shared memory that a block needs.
const SPARE_BYTES: u32 = 4 << 10;

parameters! {
    struct DecodingGemv for Template::new("matmul/decoding_gemv").on_tensor_cores() => {
        m: Size,
        n: Size,
        k: Size,
        dtype: DType,
        warps: u32,
        resident: u32,
        /// The blocks among which the tiles of one matrix are divided, and the most that each gets.
        shares: Size,
        tiles: u32,
        /// The columns that each matmul has in a tile.
        tile_n: u32,
        row_groups: u32,
        stages: u32,
        /// What a thread has in a stage.
        record_bytes: u32,
        /// That of each of a thread's two columns.
        decoders: Vec<RunDecoder>,
        /// Whether those read only weights.
        is_frozen: bool,
        /// The left operand, unless there is a prologue.
        left: Option<MatrixSource>,
        prologue: Option<PrologueWork>,
        left_stride: Size,
        /// The rows that each warp leaves its sums in, and the words from one to the next.
        held_rows: u32,
        partial_stride: u32,
        /// Does the rest of the fusion with `results`, at `row` and `column`.
        epilogue: Slot,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DecodingGemvConfig {
    /// The rows, in groups of 8.
    row_groups: u32,
    warps: u32,
    /// The blocks that share a multiprocessor.
    resident: u32,
    tiles: u32,
    stages: u32,
}

impl DecodingGemvConfig {
    fn held_rows(&self, problem: &MatmulProblem) -> u32 {
        problem.extents.m.as_constant().map_or(8 * self.row_groups, |rows| rows as u32)
    }

    /// The padding spreads the rows over the banks.
    fn partial_stride(&self) -> u32 {
        self.tiles * LINES + 4
    }

    fn partial_bytes(&self, problem: &MatmulProblem) -> u32 {
        4 * self.warps * self.held_rows(problem) * self.partial_stride()
    }
}

fn tile_n(problem: &MatmulProblem) -> u32 {
    LINES / problem.nodes.len() as u32
}

pub fn candidates(job: Job<'_>, problem: &MatmulProblem) -> Vec<DecodingGemvConfig> {
    let core = &job.fused.core;
    let MatmulExtents { batch, m, n, k } = problem.extents.map(|size| job.costs.count(size));
    if m > GEMV_ROWS || problem.nodes.len() > 2 || !problem.tensor_core_dtype.is_some_and(DType::is_half) {
        return Vec::new();
    }
    let cost = |right: &MatmulOperand<'_>| right.request(core).run_cost(job);
    let Some(costs) = MatmulOperand::all(problem, core)[1..].iter().map(cost).collect::<Option<Vec<_>>>() else {
        return Vec::new();
    };
    // The runs of a matrix that lies across the inner axis are better taken along its rows, by the tiled kernel.
    if problem.prologue.is_none() && costs.iter().any(|cost| cost.is_scattered) {
        return Vec::new();
    }
    let record_bytes = costs.iter().cycle().take(2).map(|cost| cost.bytes).sum::<u32>().max(1);

    let row_groups = (m as u32).div_ceil(8).next_power_of_two();
    let all_tiles = batch * (n / f64::from(tile_n(problem))).ceil();
    let config = |most_warps: u32, resident: u32| {
        let warps = ((k as u32).div_ceil(WARP_TERMS).next_power_of_two()).clamp(4, most_warps);
        let even_share = (all_tiles / f64::from(job.per_multiprocessor(resident))).ceil().max(1.0) as u32;
        let is_fixed = problem.extents.batch.symbols().is_empty() && problem.extents.n.symbols().is_empty();
        let tiles = if is_fixed { even_share } else { USUAL_TILES }.min(MAX_TILES).min(MAX_SUMS / row_groups);

        let room = (job.costs.target.shared_bytes / resident).checked_sub(prologue_bytes(problem) + SPARE_BYTES)?;
        let stage_bytes = record_bytes * warps * WARP;
        let needed = tiles * (k as u32).div_ceil(warps * WARP_TERMS).max(1);
        let stages =
            BYTES_IN_FLIGHT.div_ceil(resident * stage_bytes).clamp(2, MAX_STAGES).min(needed).min(room / stage_bytes);
        let mut fewer_tiles =
            (1..=tiles).rev().map(|tiles| DecodingGemvConfig { row_groups, warps, resident, tiles, stages });
        fewer_tiles.find(|config| stages > 0 && config.partial_bytes(problem) <= room)
    };
    // Two blocks that share a multiprocessor each load the whole left operand, which a single tile does not repay.
    let has_many_tiles = all_tiles > f64::from(job.per_multiprocessor(2));
    let shapes = if row_groups == 1 && has_many_tiles {
        [(8, 2), (16, 1), (8, 1), (4, 4)]
    } else {
        [(16, 1), (8, 2), (8, 1), (4, 2)]
    };
    let fits_registers = |&(warps, resident): &(u32, u32)| row_groups < 4 || warps * resident <= 8;
    shapes
        .into_iter()
        .chain([(4, 1)])
        .filter(fits_registers)
        .filter_map(|(warps, resident)| config(warps, resident))
        .collect()
}

pub fn build(mut builder: Builder<'_>, problem: &MatmulProblem, config: &DecodingGemvConfig) -> Vec<Task> {
    let job = builder.job;
    let core = builder.core();
    let MatmulExtents { batch, m, n, k } = problem.extents.clone();
    let operands = MatmulOperand::all(problem, core);
    let threads = config.warps * WARP;

    let mut record = SharedMemory::default();
    let decoder = |right: &MatmulOperand<'_>| right.request(core).run_decoder(&mut builder, Some(&mut record));
    let decoders = operands[1..].iter().cycle().take(2).map(decoder).collect();
    let is_frozen = reads_only_weights(&builder);

    let mut tasks = Vec::new();
    let scratch = Place::Scratch(problem.nodes[0], 0);
    let left =
        problem.prologue.is_none().then(|| operands[0].request(core).find_or_copy(&builder, scratch, &mut tasks));
    let prologue =
        problem.prologue.as_ref().map(|prologue| PrologueWork::new(&mut builder, problem, prologue, threads));
    let left_stride = left.as_ref().map_or_else(|| &k + PROLOGUE_PADDING, |left| left.row_stride.clone());
    let left = left.map(|left| left.source(&mut builder));
    builder.share_reads();

    let result = |at| builder.variable(Variable::new("results").index(at), DType::F32);
    builder.accumulators = (0..problem.nodes.len()).map(result).collect();
    let position = (Size::index(PART, &batch) * &m + Size::index(ROW, &m)) * &n + Size::index(COLUMN, &n);
    let epilogue = Slot::new(1).store(builder.stores_at(&position));

    let all_tiles = n.ceil_div(&tile_n(problem).into());
    let filling = Size::from(job.per_multiprocessor(config.resident)).floor_div(&batch.maximum(&Size::ONE));
    let shares = all_tiles.ceil_div(&config.tiles.into()).maximum(&filling.minimum(&all_tiles));
    let blocks = &batch * &shares;
    let parameters = DecodingGemv {
        m,
        n,
        k,
        dtype: operands[0].dtype,
        warps: config.warps,
        resident: config.resident,
        shares,
        tiles: config.tiles,
        tile_n: tile_n(problem),
        row_groups: config.row_groups,
        stages: config.stages,
        record_bytes: record.bytes(),
        decoders,
        is_frozen,
        left,
        prologue,
        left_stride,
        held_rows: config.held_rows(problem),
        partial_stride: config.partial_stride(),
        epilogue,
    };
    let shared_bytes = (config.stages * record.bytes() * threads).max(config.partial_bytes(problem));
    let instance = Instance { pointwise: true, shared_bytes, ..Instance::of(parameters) };
    builder.flops = problem.flops();
    tasks.push(builder.finish(instance, blocks, threads, &job.fusion.domain.rows));
    tasks
}
