//! Flash attention on the tensor cores. Like the GEMM, the kernel is persistent and warp-specialised.
//!
//! `f32` is multiplied [in pieces](crate::schedule::matmul::bf16x6). The rows whose sums are then not finite are left to a
//! second kernel.

mod config;
mod score_function;
mod tiles;

use config::{BARRIER_BYTES, WARPGROUP_ROWS, family, head_dim};
pub use config::{FlashConfig, candidates};
use score_function::{HeldFragments, HeldLoad, ScoreFunction};
use tiles::{DecodedTile, HeadTile, Supply, TileSet};

use super::block_mask::BlockMask;
use super::output::{Ending, Output, Softmax, SplitPartials};
use super::simt;
use crate::dtype::DType;
use crate::fuse::AttentionProblem;
use crate::ir::Type;
use crate::lower::Place;
use crate::schedule::matmul::bf16x6::{Product, Scales, products};
use crate::schedule::matmul::matrices::{CHUNK, MatrixRequest, TILE_ALIGNMENT};
use crate::schedule::matmul::warpgroup::{RegisterSplit, WARPGROUP, WgmmaShape};
use crate::schedule::{Builder, Instance, SharedMemory, Slot, Stored, Task, Template, Tensor, WARP, parameters};
use crate::size::Size;
use crate::target::InstructionFamily;

/// The adjacent results that a thread finishes at once.
const VECTOR_WIDTH: u32 = 8;
/// The threads that decode keys and values. So many have a whole tile's loads in flight.
const DECODING_PRODUCERS: u32 = 256;

parameters! {
    /// The variables of `attention/tensor_core`, which both families extend.
    struct TensorCoreFlash => {
        batch: Size,
        /// The queries and the keys.
        m: Size,
        n: Size,
        head_dim: u32,
        /// In whole chunks.
        padded_head_dim: u32,
        dtype: DType,
        tile_m: u32,
        tile_n: u32,
        /// Whether the last tile of keys may reach past their end.
        has_partial_tile: bool,
        warpgroups: u32,
        resident: u32,
        stages: u32,
        splits: u32,
        shared: FlashSharedMemory,
        /// The arrivals that fill the stationary tiles and a stage, and those with which one warpgroup releases either.
        producer_arrivals: u32,
        stage_arrivals: u32,
        warpgroup_arrivals: u32,
        stationary: Vec<HeadTile>,
        streamed: Vec<HeadTile>,
        scores: Vec<ScoreMatmul>,
        /// For each end, the products of a piece of its probabilities with the values at an offset in a stage.
        values: Vec<Vec<Product>>,
        pieces: u32,
        bf16x6: Option<Bf16x6>,
        mask: BlockMask,
        masked: Slot,
        unmasked: Slot,
        factor: Option<Slot>,
        by_row: Vec<HeldLoad>,
        by_key: Vec<HeldLoad>,
        by_block: Vec<HeldLoad>,
        fragments: Vec<HeldFragments>,
        softmax: Option<Softmax>,
        output: Option<Output>,
        partials: Option<SplitPartials>,
    }

    struct MmaSyncFlash for Template::new("attention/mma_sync").on_tensor_cores() => {
        /// The streamed operands that are decoded, and the producers that do so.
        decoded: Vec<DecodedTile>,
        producers: u32,
    }

    struct WgmmaFlash for Template::new("attention/wgmma").on_tensor_cores() => {
        wgmmas: Vec<WgmmaShape>,
        ping_pong: bool,
        registers: Option<RegisterSplit>,
    }

    /// Offsets in the shared memory, which starts with each warpgroup's stationary operands.
    struct FlashSharedMemory => {
        stationary_bytes: u32,
        ring: u32,
        stage_bytes: u32,
        stationary_full: u32,
        stationary_empty: u32,
        full: u32,
        empty: u32,
    }

    struct Bf16x6 => {
        scales: Scales,
        /// For each row, whether it is left to the second kernel.
        failed_rows: Tensor,
    }

    struct ScoreMatmul => {
        /// The offsets of its stationary operand and of its streamed one, or of each pair of their pieces.
        products: Vec<Product>,
        /// The runs of 16 terms in a head.
        steps: u32,
    }
}

pub fn build(mut builder: Builder<'_>, problem: &AttentionProblem, config: &FlashConfig) -> Vec<Task> {
    let FlashConfig { tile, stages, splits, decodes } = *config;
    let job = builder.job;
    let core = builder.core();
    let family = family(job, problem, decodes);
    let dtype = problem.tensor_core_dtype();
    let pieces = problem.pieces();

    // The operands. One that does not lie in aligned rows is copied first.
    let mut tasks = Vec::new();
    let mut found = Vec::<(MatrixRequest, Vec<Supply>)>::new();
    let mut find = |request: MatrixRequest, is_streamed: bool| {
        if let Some((_, known)) = found.iter().find(|(known, _)| *known == request) {
            return known.clone();
        }
        let scratch = 2 + found.len() * pieces as usize;
        let in_place = || request.find_gathered(job, tile.n).filter(|_| is_streamed && problem.has_decoder);
        let matrices = match pieces {
            1 if let Some(matrices) = in_place() => vec![Supply::Copied(matrices)],
            1 if is_streamed && decodes && request.run_cost(job).is_some() => vec![Supply::Decoded(request.clone())],
            1 => {
                vec![Supply::Copied(request.find_or_copy(&builder, Place::Scratch(problem.lead, scratch), &mut tasks))]
            }
            _ => request.split(&builder, problem.lead, scratch, &mut tasks).into_iter().map(Supply::Copied).collect(),
        };
        found.push((request, matrices.clone()));
        matrices
    };
    let mut stationary = TileSet::new(WARPGROUP_ROWS);
    let mut streamed = TileSet::new(tile.n);
    let scores = problem.score_operands(core).into_iter().map(|operands| {
        let steps = head_dim(&operands.stationary.columns).div_ceil(16);
        let lefts = stationary.place_all(find(operands.stationary, false));
        let rights = streamed.place_all(find(operands.streamed, true));
        // A score has the same bits whichever of its operands is stationary.
        let placed = |Product { left, right }| {
            let [left, right] = if operands.is_transposed { [right, left] } else { [left, right] };
            Product { left: lefts[left as usize], right: rights[right as usize] }
        };
        ScoreMatmul { products: products(pieces).into_iter().map(placed).collect(), steps }
    });
    let scores = scores.collect();
    let values = problem.ends.iter().map(|&end| {
        let offsets = streamed.place_all(find(problem.values(core, end), true));
        products(pieces).into_iter().map(|it| Product { right: offsets[it.right as usize], ..it }).collect()
    });
    let values = values.collect();
    let mut tensor_maps = Vec::new();
    let stationary_loads = stationary.copies(&mut builder, family.has_tma().then_some(&mut tensor_maps));
    let streamed_loads = streamed.copies(&mut builder, family.has_tma().then_some(&mut tensor_maps));
    let decoded = streamed.decoded(&mut builder);
    let producers = if decodes { DECODING_PRODUCERS } else { family.producer_threads() };
    let producer_arrivals = if family.has_tma() { 1 } else { WARP };

    let mut memory = SharedMemory::default();
    memory.allocate(tile.warpgroups * stationary.memory.bytes());
    let ring = memory.allocate(stages * streamed.memory.bytes());
    let barriers = memory.allocate(BARRIER_BYTES);
    let shared = FlashSharedMemory {
        stationary_bytes: stationary.memory.bytes(),
        ring,
        stage_bytes: streamed.memory.bytes(),
        stationary_full: barriers,
        stationary_empty: barriers + 16,
        full: barriers + 32,
        empty: barriers + 32 + 8 * stages,
    };

    let spare_registers = tile.spare_registers(problem).unwrap_or(0);
    let ScoreFunction { scale, mask, masked, unmasked, factor, by_row, by_key, by_block, fragments } =
        ScoreFunction::new(&mut builder, problem, tile.n, spare_registers);
    let Ending { output, partials, combine } = problem.ending(&mut builder, splits, VECTOR_WIDTH, scale);
    let flags = Type { dtype: DType::Bool, shape: [&problem.batch * &problem.queries].into() };
    let failed_rows = Stored { place: Place::Scratch(problem.lead, 1), ty: flags };
    let fallback = (pieces > 1).then(|| simt::build_fallback(builder.restarted(), problem, &failed_rows));

    let tile_m = tile.warpgroups * WARPGROUP_ROWS;
    let padded_head_dim = problem.head_dim.next_multiple_of(CHUNK);
    let flash = TensorCoreFlash {
        batch: problem.batch.clone(),
        m: problem.queries.clone(),
        n: problem.keys.clone(),
        head_dim: problem.head_dim,
        padded_head_dim,
        dtype,
        tile_m,
        tile_n: tile.n,
        has_partial_tile: problem.keys.exact_div(&tile.n.into()).is_none(),
        warpgroups: tile.warpgroups,
        resident: tile.resident,
        stages,
        splits,
        shared,
        producer_arrivals,
        stage_arrivals: producer_arrivals + if decoded.is_empty() { 0 } else { producers },
        warpgroup_arrivals: family.warpgroup_arrivals(),
        stationary: stationary_loads,
        streamed: streamed_loads,
        scores,
        values,
        pieces,
        bf16x6: (pieces > 1)
            .then(|| Bf16x6 { scales: Scales::new(), failed_rows: failed_rows.written_by(&mut builder) }),
        mask,
        masked,
        unmasked,
        factor,
        by_row,
        by_key,
        by_block,
        fragments,
        softmax: problem.scaled_softmax(scale),
        output,
        partials,
    };
    let instance = match family {
        InstructionFamily::MmaSync => Instance::extending(flash, MmaSyncFlash { decoded, producers }),
        InstructionFamily::Wgmma => {
            let wgmmas = vec![WgmmaShape::new(tile.n, dtype, false), WgmmaShape::new(padded_head_dim, dtype, true)];
            let registers = match tile {
                _ if tile.warpgroups > 1 => Some(RegisterSplit::new(tile.warpgroups, false)),
                _ => (tile.resident > 1).then_some(RegisterSplit::TWO_BLOCKS),
            };
            Instance::extending(flash, WgmmaFlash { wgmmas, ping_pong: tile.ping_pong, registers })
        }
    };
    let instance = Instance { shared_bytes: memory.bytes() + TILE_ALIGNMENT, tensor_maps, ..instance };
    let items = &problem.batch * problem.queries.ceil_div(&tile_m.into()) * splits;
    let blocks = items.minimum(&job.per_multiprocessor(tile.resident).into());
    tasks.push(problem.task(builder, instance, blocks, tile.warpgroups * WARPGROUP + producers));
    tasks.extend(combine.or(fallback));
    tasks
}
