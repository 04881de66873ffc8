//! Schedules GEMMs of halves, of TF32 and of [`f32` in pieces](super::bf16x6) on the tensor cores, with any views of their operands and any epilogue.
//!
//! The kernel is persistent and warp-specialised. Producer warps fill a ring of stages in shared memory, and consumer
//! warpgroups multiply from it and then do the epilogue. `relu(x @ w + b)` at 4096 cubed on an H100 gets tiles of 128 by
//! 256, loaded by TMA in clusters of two, with the bias and the ReLU applied to the accumulators.

mod config;
mod epilogue;
mod fragments;
mod loads;
mod operand_sum;
mod scaled;

use super::is_bf16x6;
use crate::schedule::SharedMemory;
pub use config::GemmConfig;
use config::{FETCHED_STAGES, GemmSharedMemory, Schedule, TileSearch};
use fragments::{Bf16x6, LeftFragments};
use loads::{DecodingLoad, LoadMethod, OperandLoad, ThreadLoad, TmaLoad};
use operand_sum::{OperandSum, OperandSumWork};
use scaled::{Scaled, total_dtype};

use super::split_k::Partials;
use super::warpgroup::{RegisterSplit, WARPGROUP, WgmmaShape};
use super::{likely_rows, typical_extents};
use crate::cost::MatmulExtents;
use crate::dtype::DType;
use crate::fuse::MatmulProblem;
use crate::lower::Place;
use crate::schedule::{Builder, Instance, Job, Slot, Task, Template, Tensor, parameters};
use crate::size::Size;
use crate::target::InstructionFamily;

/// The rows of tiles in one band of the order in which blocks take them.
const BAND_TILES: u32 = 16;

/// Decoding the right operand for each tile costs about 40% of a matmul, and expanding it once as much as 270 rows do.
const MIN_ROWS_TO_EXPAND: f64 = 1024.0;
/// An epilogue of up to so many patches is quicker unrolled, since the accumulators' registers come free as it goes.
const MAX_UNROLLED_PATCHES: u32 = 4;

parameters! {
    /// The variables of `matmul/tensor_core`, which both families extend.
    struct TensorCoreGemm => {
        batch: Size,
        m: Size,
        n: Size,
        k: Size,
        /// The type that the tensor cores multiply.
        dtype: DType,
        /// How the consumers get the left operand, if it passes through their registers.
        left: Option<LeftFragments>,
        bf16x6: Option<Bf16x6>,
        scaled: Option<Scaled>,
        /// Those that share the left operand.
        matmuls: u32,
        tile_m: u32,
        /// The columns that each matmul has in a tile.
        tile_n: u32,
        tile_k: u32,
        /// The quarters of a stage that hold any terms. Each is one instruction deep.
        inners: u32,
        band_tiles: u32,
        cluster: u32,
        split_k: u32,
        resident: u32,
        stages: u32,
        /// Whether the right operand is loaded only in the first lap of the ring.
        keeps_right: bool,
        shared: GemmSharedMemory,
        /// The threads that load, and the warps that multiply.
        producers: u32,
        consumer_warps: u32,
        /// The warpgroups that share a tile. Each has so many runs of 64 rows, and of each matmul so many columns.
        team: u32,
        strips: u32,
        own_columns: u32,
        /// The arrivals that fill a stage, and those that release it.
        full_arrivals: u32,
        empty_arrivals: u32,
        thread_loads: Vec<ThreadLoad>,
        decoding: Option<Decoding>,
        uses_cp_async: bool,
        uses_registers: bool,
        /// 1 for an operand whose lines run across the inner axis, and otherwise 0.
        transposed_a: u32,
        transposed_b: u32,
        patches: u32,
        /// How many of those have code of their own.
        unrolled_patches: u32,
        spans: u32,
        has_partial_vectors: bool,
        prefetches: Slot,
        epilogue: Slot,
        /// For each warp's rows and each column, the sum of one of the epilogue's `terms`.
        warp_sums: Vec<Tensor>,
        operand_sum: Option<OperandSumWork>,
    }

    /// The variables of `matmul/decoding_producer`.
    struct Decoding => {
        loads: Vec<DecodingLoad>,
        /// The stages that are fetched at a time, and what a producer has in each.
        stages: u32,
        records_bytes: u32,
    }

    struct MmaSyncGemm for Template::new("matmul/mma_sync").on_tensor_cores() => {}

    struct WgmmaGemm for Template::new("matmul/wgmma").on_tensor_cores() => {
        wgmmas: Vec<WgmmaShape>,
        ping_pong: bool,
        registers: Option<RegisterSplit>,
        tma_loads: Vec<TmaLoad>,
        /// What those bring to a stage, of the left operand and of the right ones.
        tma_bytes: Vec<u32>,
    }
}

pub struct GemmCandidates {
    pub configs: Vec<GemmConfig>,
    /// The likely time of the first. There is none if threads would have to compute an operand's elements one by one.
    pub seconds: Option<f64>,
    /// Whether they sum an operand on their way. That spares more than a library could gain.
    pub sums_operand: bool,
}

fn family(job: Job<'_>, loads: &[OperandLoad<'_>]) -> InstructionFamily {
    family_for(job, loads[0].operand.dtype).expect("only what the tensor cores take is scheduled on them")
}

fn family_for(job: Job<'_>, operands: DType) -> Option<InstructionFamily> {
    job.costs.instruction_family(operands).or_else(|| job.costs.target.byte_instruction_family(operands))
}

pub fn candidates(job: Job<'_>, problem: &MatmulProblem) -> GemmCandidates {
    let loads = OperandLoad::all(job, problem);
    let core = &job.fused.core;
    let stored = job.fusion.members.iter().map(|member| member.node).filter(|&node| job.fused.is_stored(node));
    let tensors = stored.chain(job.fusion.inputs()).map(|node| &core[node].ty);
    let extents = typical_extents(problem, job.costs);
    let bytes: f64 = tensors.map(|ty| job.costs.bytes(ty.dtype, &ty.shape.elements())).sum();
    let constant =
        |size: &Size| u32::try_from(size.as_constant()?).ok().filter(|&it| it < 1 << 20 && problem.extents.batch == 1);
    let mut search = TileSearch {
        bytes: bytes * extents.m / job.costs.count(&problem.extents.m).max(1.0),
        right_shape: constant(&problem.extents.k).zip(constant(&problem.extents.n)).map(Into::into),
        costs: job.costs,
        family: family(job, &loads),
        extents,
        loads: &loads,
        epilogue_instructions: job.analysis.instructions,
        is_bf16x6: is_bf16x6(job, problem),
        is_scaled: problem.scaled.is_some(),
        has_column_blocks: problem
            .scaled
            .iter()
            .map(|it| &it.sides[1])
            .any(|it| it.varies_by_block && it.is_shared_by_lines),
        is_decoded: problem.decoded.is_some(),
        streams_in_epilogue: job
            .analysis
            .loads
            .iter()
            .any(|load| load.bytes >= job.costs.count(&job.fusion.domain.rows)),
    };
    let best =
        |search: &TileSearch<'_>| search.best(&likely_rows(problem, job.costs), job.costs.count(&problem.extents.m));
    let mut configs = best(&search);
    let expanded = Vec::from_iter(loads.iter().map(|load| load.expanded(job)));
    if loads.iter().any(|load| load.run.is_some()) && problem.extents.batch == 1 && extents.m >= MIN_ROWS_TO_EXPAND {
        search.loads = &expanded;
        configs.splice(..0, best(&search).into_iter().map(|config| GemmConfig { expands_right: true, ..config }));
    }
    let is_quick = loads.iter().all(|load| load.method != LoadMethod::Registers);
    let seconds = configs.first().filter(|_| is_quick).map(|best| search.seconds(best, search.extents.m));
    GemmCandidates { configs, seconds, sums_operand: OperandSum::of(job, problem, &loads).is_some() }
}

pub fn build(mut builder: Builder<'_>, problem: &MatmulProblem, config: &GemmConfig) -> Vec<Task> {
    let job = builder.job;
    let GemmConfig { tile, cluster, split_k, kept_steps, expands_right, is_long } = *config;
    let mut loads = OperandLoad::all(job, problem);
    let family = family(job, &loads);
    let mut tasks = Vec::new();
    if tile.is_bf16x6 {
        let right = loads.remove(1);
        let pieces = right.operand.request(builder.core()).split(&builder, problem.nodes[0], 1, &mut tasks);
        loads.extend(pieces.into_iter().map(|piece| right.of_copy(piece, DType::BF16)));
    }
    for (side, load) in loads.iter_mut().enumerate() {
        if problem.scaled.is_none() && !(expands_right && load.run.is_some()) {
            continue;
        }
        let scratch = Place::Scratch(problem.nodes[0], 1 + side);
        *load = load.expanded(job).of_copy(
            load.operand.request(builder.core()).find_or_copy(&builder, scratch, &mut tasks),
            load.operand.dtype,
        );
    }
    let dtype = loads[1].operand.dtype;
    let tile_k = tile.k(loads[0].operand.dtype);
    let matmuls = problem.nodes.len() as u32;
    let tile_n = tile.n / matmuls;

    // The producers' part.
    let mut tensor_maps = Vec::new();
    let mut tma_loads = Vec::new();
    let mut thread_loads = Vec::new();
    let mut tma_bytes = vec![0; 2];
    let mut stage = SharedMemory::default();
    let mut decoding_loads = Vec::new();
    let mut records = SharedMemory::default();
    let producers = family.gemm_producer_threads(tile.warpgroups);
    for load in &loads {
        let side = if load.operand.is_right { tile_n } else { tile.m };
        let stage_tile = load.stage_tile(side, tile_k, &mut stage);
        if load.method == LoadMethod::Tma {
            let sharing = if load.operand.is_right { cluster } else { 1 };
            tma_loads.extend(load.by_tma(&mut builder, stage_tile, sharing, &mut tensor_maps));
            tma_bytes[usize::from(load.operand.is_right)] += side * tile_k * load.operand.dtype.bytes() as u32;
        } else if load.method == LoadMethod::Decoding {
            decoding_loads.push(load.by_decoding(&mut builder, stage_tile, producers, &mut records));
        } else {
            thread_loads.push(load.by_threads(&mut builder, stage_tile));
        }
    }
    let bf16x6 = tile.is_bf16x6.then(|| Bf16x6::new(&mut builder, problem));
    let left = LeftFragments::of(&mut builder, problem, tile);
    let is_wgmma = family == InstructionFamily::Wgmma;
    let scaled = problem.scaled.as_ref().map(|scaled| Scaled::new(&mut builder, problem, scaled, tile_n, is_wgmma));
    builder.share_reads();
    let uses = |method| loads.iter().any(|load| load.method == method);
    let uses_registers = uses(LoadMethod::Registers) || uses(LoadMethod::Decoding);
    let has_busy_producers = uses_registers || uses(LoadMethod::CpAsync);
    let registers = (tile.warpgroups > 1).then(|| RegisterSplit::new(tile.warpgroups, has_busy_producers));

    // The consumers' part.
    let ping_pong = tile.schedule == Schedule::PingPong;
    let stored = job.fusion.members.iter().filter(|member| job.fused.is_stored(member.node)).count();
    let operand_tensors = if problem.has_decoder { builder.lowering.reads.len() } else { 1 + problem.nodes.len() };
    let warp_sums = if split_k == 1 { epilogue::warp_sums(&builder, problem) } else { Vec::new() };
    let epilogue_tensors = job.fusion.inputs().len().saturating_sub(operand_tensors) + stored + warp_sums.len();
    let spans = tile.epilogue_spans(
        matmuls,
        epilogue_tensors as u32,
        family.consumer_registers(tile.warpgroups, has_busy_producers),
    );
    let [own_rows, own_columns] = tile.share();
    let strips = own_rows / 64;
    let patches = strips * own_columns / matmuls / (32 * spans);
    // With `mma.sync` and 128 sums, a thread has too few registers left otherwise.
    let is_unrolled = if is_wgmma { is_long && patches <= MAX_UNROLLED_PATCHES } else { strips * own_columns >= 256 };
    let partials = Partials::new(problem, total_dtype(&builder, problem), split_k);
    let epilogue = epilogue::work(&mut builder, problem, spans, partials.as_ref(), &warp_sums);

    let sum = OperandSum::of(job, problem, &loads);
    let summed = sum.map(|sum| sum.build(&mut builder, problem, [tile.m, tile_n], 4 * tile.team(), split_k));
    let (operand_sum, total) = summed.unzip();

    let target = job.costs.target;
    let (shared, shared_bytes) = tile.shared_memory(config.stages(target));
    let MatmulExtents { batch, m, n, k } = problem.extents.clone();
    let tiles = &batch * m.ceil_div(&(tile.m * cluster).into()) * n.ceil_div(&tile_n.into()) * split_k;
    let blocks = tiles.minimum(&(job.per_multiprocessor(tile.resident(target)) / cluster).into()) * cluster;
    let inners = k.as_constant().map_or(4, |k| (k.clamp(1, tile_k.into()) as u32).div_ceil(tile_k / 4));
    let gemm = TensorCoreGemm {
        inners,
        batch,
        m,
        n,
        k,
        dtype,
        left,
        bf16x6,
        scaled,
        matmuls,
        tile_m: tile.m,
        tile_n,
        tile_k,
        band_tiles: if kept_steps.is_some() { 1 } else { BAND_TILES / cluster },
        cluster,
        split_k,
        resident: tile.resident(target),
        stages: config.stages(target),
        keeps_right: kept_steps.is_some(),
        shared,
        producers,
        consumer_warps: 4 * tile.warpgroups,
        strips,
        team: tile.team(),
        own_columns: own_columns / matmuls,
        full_arrivals: u32::from(uses(LoadMethod::Tma))
            + producers * (u32::from(uses(LoadMethod::CpAsync)) + u32::from(uses_registers)),
        empty_arrivals: family.warpgroup_arrivals() * cluster * tile.team(),
        thread_loads,
        decoding: uses(LoadMethod::Decoding).then(|| Decoding {
            loads: decoding_loads,
            stages: FETCHED_STAGES,
            records_bytes: records.bytes(),
        }),
        uses_cp_async: uses(LoadMethod::CpAsync),
        uses_registers,
        transposed_a: loads[0].operand.is_transposed.into(),
        transposed_b: loads[1].operand.is_transposed.into(),
        patches,
        unrolled_patches: if is_unrolled { patches } else { 1 },
        spans,
        has_partial_vectors: epilogue::has_partial_vectors(problem),
        prefetches: epilogue::prefetches(&mut builder),
        epilogue,
        operand_sum,
        warp_sums: epilogue::warp_sum_tensors(&mut builder, &warp_sums),
    };
    let instance = match family {
        InstructionFamily::MmaSync => Instance::extending(gemm, MmaSyncGemm {}),
        InstructionFamily::Wgmma => {
            let wgmmas =
                Vec::from_iter(gemm.scaled.is_none().then(|| WgmmaShape::new(tile.n, dtype, gemm.left.is_some())));
            Instance::extending(gemm, WgmmaGemm { wgmmas, ping_pong, registers, tma_loads, tma_bytes })
        }
    };
    let instance = Instance { shared_bytes, tensor_maps, pointwise: split_k == 1, ..instance };

    let reduction = partials.map(|partials| partials.reduction(builder.restarted()));
    builder.lowering.computed.extend(&problem.nodes);
    builder.flops = problem.flops();
    let task = builder.finish(instance, blocks, tile.warpgroups * WARPGROUP + producers, &job.fusion.domain.rows);
    tasks.into_iter().chain([task]).chain(reduction).chain(total).collect()
}
