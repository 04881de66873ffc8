//! Schedules the matmul without tensor cores, which takes any dtype, any views of its operands and any epilogue.
//!
//! A large matmul gets tiles of 64 by 64, with 4 by 4 results to a thread. A smaller one has to find its parallelism in
//! the inner axis: first among the warps of a block (sliced-K), and then among blocks (split-K).

use super::split_k::Partials;
use crate::cost::MatmulExtents;
use crate::dtype::DType;
use crate::fuse::MatmulProblem;
use crate::patterns::matrix_index;
use crate::scalar::Variable;
use crate::schedule::analysis::runs_along;
use crate::schedule::{Builder, COLUMN, INNER, Instance, Job, PART, ROW, Slot, Task, Template, parameters};
use crate::size::Size;

/// The terms that are in shared memory at once. Warps that share them have half as many each.
const TILE_K: u32 = 16;
/// The fewest terms that are worth a block of their own.
const MIN_SHARE: f64 = 128.0;
/// Below this many flops a matmul's time is mostly latency.
const SMALL_FLOPS: f64 = 2.5e8;

parameters! {
    struct SimtGemm for Template::new("matmul/simt") => {
        m: Size,
        n: Size,
        k: Size,
        /// The type of the sums.
        dtype: DType,
        tile_m: u32,
        tile_n: u32,
        tile_k: u32,
        square: u32,
        slices: u32,
        split_k: u32,
        /// The left one and the right one.
        operands: Vec<SimtOperand>,
        /// Does the rest of the fusion with `result`, at `row` and `column`.
        epilogue: Slot,
    }

    struct SimtOperand => {
        /// Its array in shared memory.
        tile: Variable,
        /// Its rows or its columns in a tile.
        side: u32,
        /// Whether adjacent threads should load along the inner axis.
        is_along_inner: bool,
        /// Sets `value` to its element at `inner`, and `row` or `column`.
        work: Slot,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SimtConfig {
    /// The side of the square of results that a thread computes.
    square: u32,
    /// The warps that share the inner axis of a small tile, or 1 if a square of threads has a large one.
    slices: u32,
    /// The blocks that share it.
    split_k: u32,
}

impl SimtConfig {
    const fn new(square: u32, slices: u32) -> SimtConfig {
        SimtConfig { square, slices, split_k: 1 }
    }

    fn tile_m(&self) -> u32 {
        self.square * if self.slices > 1 { 8 } else { 16 }
    }

    fn tile_n(&self) -> u32 {
        self.square * if self.slices > 1 { 4 } else { 16 }
    }

    fn threads(&self) -> u32 {
        self.tile_m() * self.tile_n() / self.square.pow(2) * self.slices
    }

    fn blocks(&self, problem: &MatmulProblem) -> Size {
        let MatmulExtents { batch, m, n, .. } = &problem.extents;
        batch * m.ceil_div(&self.tile_m().into()) * n.ceil_div(&self.tile_n().into()) * self.split_k
    }
}

/// Whether this kernel is likely to be quicker than a library's and an epilogue after it.
pub fn is_small(job: Job<'_>, problem: &MatmulProblem) -> bool {
    job.fused.core[problem.nodes[0]].ty.dtype == DType::F32
        && job.costs.count(&problem.flops()) < SMALL_FLOPS
        && job.costs.count(&SimtConfig::new(4, 16).blocks(problem)) <= f64::from(job.costs.target.multiprocessors)
}

/// A larger tile reuses more of what it loads, but may idle the GPU.
pub fn candidates(job: Job<'_>, problem: &MatmulProblem) -> Vec<SimtConfig> {
    // Every warp's sums must fit in shared memory.
    let slices = if job.fused.core[problem.nodes[0]].ty.dtype.bytes() > 4 { 8 } else { 16 };
    let large = SimtConfig::new(4, 1);
    let medium = SimtConfig::new(2, 1);
    let sliced = SimtConfig::new(4, slices);
    let half_sliced = SimtConfig::new(4, slices / 2);

    let multiprocessors = f64::from(job.costs.target.multiprocessors);
    let blocks = |config: SimtConfig| job.costs.count(&config.blocks(problem));
    let k = job.costs.count(&problem.extents.k);
    let unsplit = match () {
        _ if blocks(large) >= multiprocessors && blocks(medium) > blocks(large) => [large, medium, half_sliced],
        _ if k < f64::from(4 * TILE_K) => [medium, large, half_sliced],
        _ if blocks(sliced) <= 2.0 * multiprocessors => [sliced, half_sliced, medium],
        _ => [half_sliced, medium, large],
    };
    let pays = |&splits: &u32| (blocks(sliced) / multiprocessors / 2.0).max(MIN_SHARE / k) * f64::from(splits) <= 1.0;
    let split_k = [64, 16, 4].into_iter().find(pays).filter(|_| k >= 8.0 * MIN_SHARE);
    split_k.map(|split_k| SimtConfig { split_k, ..sliced }).into_iter().chain(unsplit).collect()
}

pub fn build(mut builder: Builder<'_>, problem: &MatmulProblem, config: &SimtConfig) -> Vec<Task> {
    let job = builder.job;
    let core = builder.core();
    let matmul = problem.nodes[0];
    let hints = core.interface.hints();
    let mut operand = |position: usize, [row, column]: [_; 2], tile, side| {
        let node = core[matmul].args[position];
        let value = builder.lowering.read(node, &matrix_index(&core[node].ty.shape, row, column));
        let is_along_inner = runs_along(&builder.lowering.body[value].expr, INNER, &hints);
        let work = Slot::new(1).assign(Variable::new("value"), value);
        SimtOperand { tile: Variable::new(tile), side, is_along_inner, work }
    };
    let operands =
        vec![operand(0, [ROW, INNER], "a", config.tile_m()), operand(1, [INNER, COLUMN], "b", config.tile_n())];

    let MatmulExtents { batch, m, n, k } = problem.extents.clone();
    let dtype = core[matmul].ty.dtype.computed_as();
    let position = (Size::index(PART, &batch) * &m + Size::index(ROW, &m)) * &n + Size::index(COLUMN, &n);
    let partials = Partials::new(problem, dtype, config.split_k);
    let stores = match &partials {
        None => {
            builder.accumulators = vec![builder.variable(Variable::new("result"), core[matmul].ty.dtype)];
            builder.stores_at(&position)
        }
        Some(partials) => {
            let sum = builder.variable(Variable::new("result"), dtype);
            builder.lowering.computed.insert(matmul);
            vec![partials.store(&mut builder, matmul, &position, sum)]
        }
    };
    let parameters = SimtGemm {
        m,
        n,
        k,
        dtype,
        tile_m: config.tile_m(),
        tile_n: config.tile_n(),
        tile_k: TILE_K.max(TILE_K / 2 * config.slices),
        square: config.square,
        slices: config.slices,
        split_k: config.split_k,
        operands,
        epilogue: Slot::new(1).store(stores),
    };
    let instance = Instance { pointwise: partials.is_none(), ..Instance::of(parameters) };
    let reduction = partials.map(|partials| partials.reduction(builder.restarted()));
    builder.flops = problem.flops();
    let task = builder.finish(instance, config.blocks(problem), config.threads(), &job.fusion.domain.rows);
    [task].into_iter().chain(reduction).collect()
}
