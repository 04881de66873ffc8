//! Flash attention without the tensor cores, in any float, with heads of any length and any views of its operands.

use super::block_mask::{BlockMask, MaskAnalysis};
use super::output::{Ending, Output, Softmax, SplitPartials};
use crate::dtype::DType;
use crate::fuse::AttentionProblem;
use crate::scalar::Variable;
use crate::schedule::analysis::runs_along;
use crate::schedule::matmul::matrices::MatrixRequest;
use crate::schedule::{Builder, COLUMN, Instance, Job, Slot, Stored, Task, Template, Tensor, parameters};
use crate::size::Size;

/// The side of the square of threads in a block, and the terms of a matmul that are in shared memory at once.
const SIDE: u32 = 16;
/// The keys in a tile.
const TILE_N: u32 = 64;
/// The registers that a thread may fill with its rows, if two blocks are to share a multiprocessor.
const REGISTERS: u32 = 88;

parameters! {
    struct SimtFlash for Template::new("attention/simt") => {
        /// The queries and the keys.
        m: Size,
        n: Size,
        head_dim: u32,
        dtype: DType,
        is_double: bool,
        tile_m: u32,
        tile_n: u32,
        own_rows: u32,
        /// A thread has `runs` runs of `run` adjacent results in a row, and finishes `vector_width` at a time.
        run: u32,
        runs: u32,
        vector_width: u32,
        splits: u32,
        /// For each row, whether to compute it, if a kernel on the tensor cores has done the others.
        failed_rows: Option<Tensor>,
        mask: BlockMask,
        scores: Vec<SimtScore>,
        /// Replaces `scores0[at]` by the logit or the probability at `row` and `inner`.
        score_function: Slot,
        softmax: Option<Softmax>,
        /// Sets `factor`, which multiplies that probability after the softmax.
        factor: Option<Slot>,
        values: HeadOperand,
        output: Option<Output>,
        partials: Option<SplitPartials>,
    }

    struct SimtScore => {
        head_dim: Size,
        stationary: HeadOperand,
        streamed: HeadOperand,
    }

    struct HeadOperand => {
        /// Whether adjacent threads should load along a head.
        is_along_head: bool,
        /// Sets `value` to its element at `row` and `column`.
        work: Slot,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SimtFlashConfig {
    /// The rows that a thread owns.
    own_rows: u32,
    /// The blocks that share the keys of one row.
    splits: u32,
}

/// How a thread owns the results of a row.
struct Columns {
    vector_width: u32,
    run: u32,
    runs: u32,
}

impl Columns {
    fn of(head_dim: u32) -> Columns {
        let vector_width = 2 - head_dim % 2;
        let run = head_dim.div_ceil(SIDE).next_power_of_two().clamp(vector_width, 4);
        Columns { vector_width, run, runs: head_dim.div_ceil(SIDE * run) }
    }
}

/// A thread with more rows reuses more of what it loads, but they must fit its registers and leave work for the whole GPU.
pub fn candidates(job: Job<'_>, problem: &AttentionProblem) -> Vec<SimtFlashConfig> {
    let dtype = problem.accumulator(&job.fused.core);
    let columns = Columns::of(problem.head_dim);
    let values_per_row = problem.flash.scores.len() as u32 * TILE_N / SIDE + columns.run * columns.runs + 3;
    let fits = |own_rows: &u32| own_rows * values_per_row * dtype.bytes() as u32 / 4 <= REGISTERS;
    let mut own_rows: Vec<u32> = [8, 4, 2, 1].into_iter().filter(fits).collect();

    let queries = job.costs.count(&problem.queries);
    let fills_the_gpu = |&own_rows: &u32| {
        let tile_m = f64::from(SIDE * own_rows);
        let tiles = (queries / tile_m).ceil();
        let blocks = job.costs.count(&problem.batch) * tiles;
        tiles * tile_m < 1.5 * queries && blocks >= f64::from(job.costs.target.multiprocessors)
    };
    let first = own_rows.iter().position(fills_the_gpu).unwrap_or(own_rows.len() - 1);
    own_rows[..=first].rotate_right(1);

    let can_combine = dtype == DType::F32 && columns.vector_width == 2;
    let splits = problem.kv_splits(job, SIDE * own_rows[0]).filter(|_| can_combine);
    let split = splits.map(|splits| SimtFlashConfig { own_rows: own_rows[0], splits });
    split.chain(own_rows.iter().map(|&own_rows| SimtFlashConfig { own_rows, splits: 1 })).collect()
}

/// The task that computes the `failed_rows` which BF16x6 has left. It seldom has anything to do.
pub fn build_fallback(builder: Builder<'_>, problem: &AttentionProblem, failed_rows: &Stored) -> Task {
    let config = SimtFlashConfig { own_rows: 2, splits: 1 };
    Task { flops: Size::ZERO, ..build(builder, problem, &config, Some(failed_rows)).remove(0) }
}

pub fn build(
    mut builder: Builder<'_>,
    problem: &AttentionProblem,
    config: &SimtFlashConfig,
    failed_rows: Option<&Stored>,
) -> Vec<Task> {
    let SimtFlashConfig { own_rows, splits } = *config;
    let core = builder.core();
    // The mask is read off the body while that holds nothing but the score function.
    let modified = problem.lower_score_function(&mut builder)[0];
    let mask = MaskAnalysis::of(&builder.lowering.body).block_mask(&[modified], problem.softmax.is_some());

    let factor = problem.lower_factor(&mut builder).map(|factor| Slot::new(1).assign(Variable::new("factor"), factor));
    let hints = core.interface.hints();
    let mut load = |operand: &MatrixRequest| {
        let value = builder.lowering.read(operand.node, &operand.index);
        let is_along_head = runs_along(&builder.lowering.body[value].expr, COLUMN, &hints);
        HeadOperand { is_along_head, work: Slot::new(1).assign(Variable::new("value"), value) }
    };
    let scores = problem.score_operands(core).into_iter().map(|operands| SimtScore {
        stationary: load(&operands.stationary),
        streamed: load(&operands.streamed),
        head_dim: operands.stationary.columns,
    });
    let scores = scores.collect();
    let values = load(&problem.values(core, problem.lead));

    let Columns { vector_width, run, runs } = Columns::of(problem.head_dim);
    let Ending { output, partials, combine } = problem.ending(&mut builder, splits, vector_width, 1.0);
    let tile_m = SIDE * own_rows;
    let parameters = SimtFlash {
        m: problem.queries.clone(),
        n: problem.keys.clone(),
        head_dim: problem.head_dim,
        dtype: problem.accumulator(core),
        is_double: problem.accumulator(core) == DType::F64,
        tile_m,
        tile_n: TILE_N,
        own_rows,
        run,
        runs,
        vector_width,
        splits,
        failed_rows: failed_rows.map(|rows| rows.read_by(&mut builder)),
        mask,
        scores,
        score_function: Slot::new(1).assign(Variable::new("scores").numbered(0).at("at"), modified),
        softmax: problem.scaled_softmax(1.0),
        factor,
        values,
        output,
        partials,
    };
    let blocks = &problem.batch * problem.queries.ceil_div(&tile_m.into()) * splits;
    [problem.task(builder, Instance::of(parameters), blocks, SIDE * SIDE)].into_iter().chain(combine).collect()
}
