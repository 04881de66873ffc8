//! Schedules GEMMs of halves and of TF32 on the tensor cores, with any views of their operands and any epilogue.
//!
//! The kernel is persistent and warp-specialised. Producer warps fill a ring of stages in shared memory, and consumer
//! warpgroups multiply from it and then do the epilogue. `relu(x @ w + b)` at 4096 cubed on an H100 gets tiles of 128 by
//! 256, loaded by TMA in clusters of two, with the bias and the ReLU applied to the accumulators.

mod config;
mod epilogue;
mod loads;

pub use config::GemmConfig;
use config::{GemmSharedMemory, Schedule, TileSearch};
use loads::{LoadMethod, OperandLoad, ThreadLoad, TmaLoad};

use super::matrices::LINE_BYTES;
use super::split_k::Partials;
use super::warpgroup::{RegisterSplit, WARPGROUP, WgmmaShape};
use super::{likely_rows, typical_extents};
use crate::cost::MatmulExtents;
use crate::dtype::DType;
use crate::fuse::MatmulProblem;
use crate::patterns::vector_width;
use crate::schedule::{Builder, Instance, Job, Slot, Task, Template, parameters};
use crate::size::Size;
use crate::target::InstructionFamily;

/// The rows of tiles in one band of the order in which blocks take them.
const BAND_TILES: u32 = 16;

parameters! {
    /// The variables of `matmul/tensor_core`, which both families extend.
    struct TensorCoreGemm => {
        batch: Size,
        m: Size,
        n: Size,
        k: Size,
        /// The type of the operands, and their elements in 16 bytes.
        dtype: DType,
        vector_width: u32,
        /// Those that share the left operand.
        matmuls: u32,
        tile_m: u32,
        /// The columns that each matmul has in a tile.
        tile_n: u32,
        tile_k: u32,
        band_tiles: u32,
        cluster: u32,
        split_k: u32,
        resident: u32,
        stages: u32,
        shared: GemmSharedMemory,
        /// The threads that load, and the warps that multiply.
        producers: u32,
        consumer_warps: u32,
        /// The runs of 64 rows that a warpgroup has, and how many rows after the first's those of the second start.
        strips: u32,
        warpgroup_stride: u32,
        /// The arrivals that fill a stage, and those that release it.
        full_arrivals: u32,
        empty_arrivals: u32,
        thread_loads: Vec<ThreadLoad>,
        uses_cp_async: bool,
        uses_registers: bool,
        /// 1 for an operand whose lines run across the inner axis, and otherwise 0.
        transposed_a: u32,
        transposed_b: u32,
        patches: u32,
        spans: u32,
        has_partial_vectors: bool,
        prefetches: Slot,
        epilogue: Slot,
    }

    struct MmaSyncGemm for Template::new("matmul/mma_sync").on_tensor_cores() => {}

    struct WgmmaGemm for Template::new("matmul/wgmma").on_tensor_cores() => {
        wgmmas: Vec<WgmmaShape>,
        ping_pong: bool,
        registers: Option<RegisterSplit>,
        tma_loads: Vec<TmaLoad>,
        /// What those bring to a stage.
        tma_bytes: u32,
    }
}

pub struct GemmCandidates {
    pub configs: Vec<GemmConfig>,
    /// The likely time of the first. There is none if threads would have to compute an operand's elements one by one.
    pub seconds: Option<f64>,
}

fn family(job: Job<'_>, loads: &[OperandLoad<'_>]) -> InstructionFamily {
    job.costs.instruction_family(loads[0].operand.dtype).expect("only what the tensor cores take is scheduled on them")
}

pub fn candidates(job: Job<'_>, problem: &MatmulProblem) -> GemmCandidates {
    let loads = OperandLoad::all(job, problem);
    let search = TileSearch {
        costs: job.costs,
        family: family(job, &loads),
        extents: typical_extents(problem, job.costs),
        loads: &loads,
        epilogue_instructions: job.analysis.instructions,
    };
    let configs = search.best(&likely_rows(problem, job.costs));
    let is_quick = loads.iter().all(|load| load.method != LoadMethod::Registers);
    let seconds = configs.first().filter(|_| is_quick).map(|best| search.seconds(best, search.extents.m));
    GemmCandidates { configs, seconds }
}

pub fn build(mut builder: Builder<'_>, problem: &MatmulProblem, config: &GemmConfig) -> Vec<Task> {
    let job = builder.job;
    let GemmConfig { tile, cluster, split_k } = *config;
    let loads = OperandLoad::all(job, problem);
    let family = family(job, &loads);
    let dtype = loads[0].operand.dtype;
    let matmuls = problem.nodes.len() as u32;
    let tile_n = tile.n / matmuls;

    // The producers' part.
    let mut tensor_maps = Vec::new();
    let mut tma_loads = Vec::new();
    let mut thread_loads = Vec::new();
    let mut tma_bytes = 0;
    let mut offset = 0;
    for load in &loads {
        let side = if load.operand.is_right { tile_n } else { tile.m };
        let stage_tile = load.stage_tile(side, offset);
        offset += side * LINE_BYTES;
        if load.method == LoadMethod::Tma {
            let sharing = if load.operand.is_right { cluster } else { 1 };
            tma_loads.extend(load.by_tma(&mut builder, stage_tile, sharing, &mut tensor_maps));
            tma_bytes += side * LINE_BYTES;
        } else {
            thread_loads.push(load.by_threads(&mut builder, stage_tile));
        }
    }
    builder.share_reads();
    let uses = |method| loads.iter().any(|load| load.method == method);
    let split = if thread_loads.is_empty() { RegisterSplit::WITH_TMA } else { RegisterSplit::WITH_THREAD_LOADS };
    let registers = (tile.warpgroups > 1).then_some(split);
    let producers = family.producer_threads();

    // The consumers' part.
    let ping_pong = tile.schedule == Schedule::PingPong;
    let stored = job.fusion.members.iter().filter(|member| job.fused.is_stored(member.node)).count();
    let epilogue_tensors = job.fusion.inputs().len().saturating_sub(loads.len()) + stored;
    let spans = tile.epilogue_spans(matmuls, epilogue_tensors as u32, registers);
    let strips = tile.warpgroup_rows() / 64;
    let partials = Partials::new(problem, DType::F32, split_k);
    let epilogue = epilogue::work(&mut builder, problem, spans, partials.as_ref());

    let target = job.costs.target;
    let (shared, shared_bytes) = tile.shared_memory(target);
    let MatmulExtents { batch, m, n, k } = problem.extents.clone();
    let tiles = &batch * m.ceil_div(&(tile.m * cluster).into()) * n.ceil_div(&tile_n.into()) * split_k;
    let blocks = tiles.minimum(&(job.per_multiprocessor(tile.resident(target)) / cluster).into()) * cluster;
    let gemm = TensorCoreGemm {
        batch,
        m,
        n,
        k,
        dtype,
        vector_width: vector_width(dtype),
        matmuls,
        tile_m: tile.m,
        tile_n,
        tile_k: loads[0].tile_k(),
        band_tiles: BAND_TILES / cluster,
        cluster,
        split_k,
        resident: tile.resident(target),
        stages: tile.stages(target),
        shared,
        producers,
        consumer_warps: 4 * tile.warpgroups,
        strips,
        warpgroup_stride: if ping_pong { 0 } else { tile.warpgroup_rows() },
        full_arrivals: u32::from(uses(LoadMethod::Tma))
            + producers * (u32::from(uses(LoadMethod::CpAsync)) + u32::from(uses(LoadMethod::Registers))),
        empty_arrivals: family.warpgroup_arrivals() * cluster * if ping_pong { 1 } else { tile.warpgroups },
        thread_loads,
        uses_cp_async: uses(LoadMethod::CpAsync),
        uses_registers: uses(LoadMethod::Registers),
        transposed_a: loads[0].operand.is_transposed.into(),
        transposed_b: loads[1].operand.is_transposed.into(),
        patches: strips * tile_n / (32 * spans),
        spans,
        has_partial_vectors: epilogue::has_partial_vectors(problem),
        prefetches: epilogue::prefetches(&mut builder),
        epilogue,
    };
    let instance = match family {
        InstructionFamily::MmaSync => Instance::extending(gemm, MmaSyncGemm {}),
        InstructionFamily::Wgmma => {
            let wgmmas = vec![WgmmaShape::new(tile.n, dtype, false)];
            Instance::extending(gemm, WgmmaGemm { wgmmas, ping_pong, registers, tma_loads, tma_bytes })
        }
    };
    let instance = Instance { shared_bytes, tensor_maps, pointwise: split_k == 1, ..instance };

    let reduction = partials.map(|partials| partials.reduction(builder.restarted()));
    builder.lowering.computed.extend(&problem.nodes);
    builder.flops = problem.flops();
    let task = builder.finish(instance, blocks, tile.warpgroups * WARPGROUP + producers, &job.fusion.domain.rows);
    [task].into_iter().chain(reduction).collect()
}
