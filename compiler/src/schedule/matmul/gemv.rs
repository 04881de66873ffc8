//! Schedules GEMVs: matmuls of halves with up to 32 rows, whose time is that of reading the matrices on the right.
//!
//! The kernel swaps the operands' roles, so that 16 columns of the right operand are the 16 rows of one `mma.sync`, and a
//! group of 8 rows of the left are its 8 columns. A decoding step's `[1, 4096] @ [4096, 4096]` has 256 such tiles.

use super::gemv_prologue::{PROLOGUE_PADDING, PrologueWork, prologue_bytes};
use super::matrices::MatrixSource;
use super::operand::MatmulOperand;
use super::typical_extents;
use crate::cost::{GEMV_ROWS, MatmulExtents};
use crate::dtype::DType;
use crate::fuse::MatmulProblem;
use crate::lower::Place;
use crate::scalar::{Expr, Variable};
use crate::schedule::{Builder, COLUMN, Instance, Job, Known, PART, ROW, Slot, Task, Template, WARP, parameters};
use crate::size::Size;

const WARPS: u32 = 8;
const THREADS: u32 = WARPS * WARP;
/// The halves in a vector.
const VECTOR_WIDTH: u32 = 8;
/// The columns of the right operands that one instruction multiplies. The matmuls share them.
const LINES: u32 = 16;
/// The terms in a stage.
const TILE_K: u32 = 64 * WARPS;
const STAGE_BYTES: u32 = LINES * TILE_K * 2;
/// The words in which a warp leaves its sums for one row. The padding spreads the rows over the banks.
const PARTIAL_STRIDE: u32 = LINES + 4;
/// The rest of the shared memory that a block needs.
const SPARE_BYTES: u32 = 3 << 10;
/// The groups of 8 rows, over all stages, for which a thread holds its part of the left operand.
const HELD_ROW_GROUPS: u32 = 4;

parameters! {
    struct Gemv for Template::new("matmul/gemv").on_tensor_cores() => {
        batch: Size,
        m: Size,
        n: Size,
        k: Size,
        dtype: DType,
        warps: u32,
        /// The columns that each matmul has in a tile.
        tile_n: u32,
        tile_k: u32,
        stages: u32,
        row_groups: u32,
        /// The main loops, of which the kernel takes the first that has rows enough.
        branches: Vec<Branch>,
        /// The left operand, unless there is a prologue.
        left: Option<MatrixSource>,
        prologue: Option<PrologueWork>,
        /// The distance between its rows, wherever they are.
        left_stride: Size,
        rights: Vec<MatrixSource>,
        /// Whether those are all weights.
        is_frozen: bool,
        partial_stride: u32,
        /// The results that a thread finishes in each tile.
        passes: u32,
        /// The type of each load of the epilogue's that is made before the main loop.
        preloaded: Vec<DType>,
        /// Makes those loads.
        preloads: Slot,
        /// Does the rest of the fusion with `results`, at `row` and `column`.
        epilogue: Slot,
    }

    struct Branch => {
        row_groups: u32,
        unroll: u32,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GemvConfig {
    /// The rows, in groups of 8.
    row_groups: u32,
    /// The most stages for which the left operand is loaded at once.
    unroll: u32,
    /// The stages that are in shared memory or on their way.
    stages: u32,
    /// The blocks that share a multiprocessor.
    resident: u32,
}

fn tile_n(problem: &MatmulProblem) -> u32 {
    LINES / (problem.nodes.len() as u32).next_power_of_two()
}

fn has_aligned_operands(job: Job<'_>, problem: &MatmulProblem) -> bool {
    problem.tensor_core_dtype.is_some_and(DType::is_half)
        && problem.extents.k.exact_div(&VECTOR_WIDTH.into()).is_some()
        && MatmulOperand::all(problem, &job.fused.core).iter().all(|operand| operand.aligned(job).is_some())
}

/// The first leaves room for the blocks of the next kernel, which load their weights while they wait.
pub fn candidates(job: Job<'_>, problem: &MatmulProblem) -> Vec<GemvConfig> {
    let MatmulExtents { batch, m, n, k } = typical_extents(problem, job.costs);
    if m > GEMV_ROWS || problem.has_decoder || (problem.prologue.is_none() && !has_aligned_operands(job, problem)) {
        return Vec::new();
    }
    let target = job.costs.target;
    let row_groups = (m as u32).div_ceil(8).next_power_of_two();
    let steps = (k / f64::from(TILE_K)).ceil().max(1.0);
    let tiles = batch * (n / f64::from(tile_n(problem))).ceil();
    let waves = (tiles / f64::from(target.multiprocessors)).ceil().max(1.0);
    let static_bytes = prologue_bytes(problem) + WARPS * row_groups * 8 * PARTIAL_STRIDE * 4 + SPARE_BYTES;
    let config = |stages: u32, resident: u32| {
        let room = (target.shared_bytes / resident).saturating_sub(static_bytes) / STAGE_BYTES;
        let needed = (steps * (waves / f64::from(resident)).ceil()) as u32;
        let stages = stages.min(needed).min(room).max(1);
        GemvConfig { row_groups, unroll: HELD_ROW_GROUPS.min(steps as u32), stages, resident }
    };
    let resident = if waves >= 2.0 || row_groups > 1 { 2 } else { 1 };
    vec![config(4, resident), config(4, 3 - resident), config(6, 1), config(2, 2)]
}

pub fn build(mut builder: Builder<'_>, problem: &MatmulProblem, config: &GemvConfig) -> Vec<Task> {
    let job = builder.job;
    let core = builder.core();
    let MatmulExtents { batch, m, n, k } = problem.extents.clone();
    let operands = MatmulOperand::all(problem, core);
    let mut tasks = Vec::new();
    let mut aligned =
        |at: usize| operands[at].request(core).find_or_copy(&builder, Place::Scratch(problem.nodes[0], at), &mut tasks);
    let left = problem.prologue.is_none().then(|| aligned(0));
    let rights: Vec<_> = (1..operands.len()).map(aligned).collect();

    let prologue =
        problem.prologue.as_ref().map(|prologue| PrologueWork::new(&mut builder, problem, prologue, THREADS));
    let left_stride = left.as_ref().map_or_else(|| &k + PROLOGUE_PADDING, |left| left.row_stride.clone());
    let left = left.map(|left| left.source(&mut builder));
    let is_frozen = rights.iter().all(|right| right.is_frozen(core));
    let rights = rights.iter().map(|right| right.source(&mut builder)).collect();
    builder.share_reads();

    let before_epilogue = builder.lowering.body.iter().count();
    let result = |at| builder.variable(Variable::new("results").index(at), DType::F32);
    builder.accumulators = (0..problem.nodes.len()).map(result).collect();
    let position = (Size::index(PART, &batch) * &m + Size::index(ROW, &m)) * &n + Size::index(COLUMN, &n);
    let mut epilogue = Slot::new(1).store(builder.stores_at(&position));

    // The epilogue's loads that need no result are made before the main loop.
    let body = &builder.lowering.body;
    let needs_result =
        body.fold(|value, operands| operands.fold(matches!(value.expr, Expr::Variable(_)), |any, next| any || next));
    let mut preloads = Slot::new(1);
    let mut preloaded = Vec::new();
    for (id, value) in body.iter().skip(before_epilogue) {
        if matches!(value.expr, Expr::Load(_)) && !needs_result[id.index()] {
            let variable = Variable::new("preloaded").numbered(preloaded.len()).at("pass");
            preloaded.push(value.dtype.computed_as());
            preloads = preloads.assign(variable.clone(), id);
            epilogue.known.push((id, Known::Variable(variable)));
        }
    }

    // If the rows are symbolic, the kernel branches on how many there are: fewer can be loaded further ahead.
    let fewest = if m.as_constant().is_some() { config.row_groups } else { 1 };
    let branch = |row_groups| Branch { row_groups, unroll: config.unroll.min(HELD_ROW_GROUPS / row_groups) };
    let tile_n = tile_n(problem);
    let blocks = (&batch * n.ceil_div(&tile_n.into())).minimum(&job.per_multiprocessor(config.resident).into());
    let parameters = Gemv {
        batch,
        m,
        n,
        k,
        dtype: operands[0].dtype,
        warps: WARPS,
        tile_n,
        tile_k: TILE_K,
        stages: config.stages,
        row_groups: config.row_groups,
        branches: (fewest..=config.row_groups).filter(|groups| groups.is_power_of_two()).map(branch).collect(),
        left,
        prologue,
        left_stride,
        rights,
        is_frozen,
        partial_stride: PARTIAL_STRIDE,
        passes: (8 * config.row_groups * tile_n).div_ceil(THREADS),
        preloaded,
        preloads,
        epilogue,
    };
    let instance = Instance { pointwise: true, shared_bytes: config.stages * STAGE_BYTES, ..Instance::of(parameters) };
    builder.flops = problem.flops();
    tasks.push(builder.finish(instance, blocks, THREADS, &job.fusion.domain.rows));
    tasks
}
