//! How an operand gets into shared memory.

use crate::fuse::MatmulProblem;
use crate::ir::Core;
use crate::lower::{Lowering, PlainLoad};
use crate::patterns::{RUN, vector_start, vector_width};
use crate::scalar::{ValueId, Variable};
use crate::schedule::SharedMemory;
use crate::schedule::matmul::decode::{RunCost, RunDecoder};
use crate::schedule::matmul::is_bf16x6;
use crate::schedule::matmul::matrices::{AlignedMatrices, CHUNK, LINE_BYTES, MatrixSource};
use crate::schedule::matmul::operand::MatmulOperand;
use crate::schedule::matmul::tensor_core::{DType, InstructionFamily};
use crate::schedule::{Builder, COLUMN, ELEMENT, Job, Slot, Tensor, TensorMap, parameters};
use crate::size::Size;

/// From the quickest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum LoadMethod {
    /// TMA copies whole boxes.
    Tma,
    /// The producers start a `cp.async` for each vector, wherever it is. A convolution's windows come this way.
    CpAsync,
    /// They fetch what runs of elements are decoded from, and store the decoded runs.
    Decoding,
    /// They compute each element, and store it from registers.
    Registers,
}

parameters! {
    /// An operand's part of a stage.
    pub struct StageTile => {
        /// Where in the stage it is.
        offset: u32,
        lines: u32,
        /// The runs of 128 bytes in a line.
        chunks: u32,
        /// The type of the elements, and how many are in 16 bytes.
        dtype: DType,
        vector_width: u32,
        /// The template's variables that say where in the operand it starts.
        first_line: Variable,
        first_element: Variable,
        is_right: bool,
        /// Whether its lines run across the inner axis.
        is_transposed: bool,
    }

    pub struct TmaLoad => {
        tile: StageTile,
        source: MatrixSource,
        /// If the blocks of a cluster share it, the lines that each loads for all.
        multicast_lines: Option<u32>,
    }

    pub struct ThreadLoad => {
        tile: StageTile,
        /// Those of the whole operand.
        lines: Size,
        length: Size,
        /// What `cp.async` reads. Without it the elements go through registers.
        tensor: Option<Tensor>,
        /// For vector `column` of line `row`, sets `offset` and perhaps `inside`, or else `elements`.
        work: Slot,
    }

    pub struct DecodingLoad => {
        tile: StageTile,
        /// Those of the whole operand.
        lines: Size,
        length: Size,
        /// The runs that a producer has in a stage.
        items: u32,
        /// What is fetched for each, and where that starts among a producer's records.
        record_bytes: u32,
        first_record: u32,
        decoder: RunDecoder,
    }
}

#[derive(Clone)]
pub struct OperandLoad<'a> {
    pub operand: MatmulOperand<'a>,
    pub method: LoadMethod,
    /// What decoding takes, if that is the method.
    pub run: Option<RunCost>,
    /// What is loaded in its place: a piece of it in BF16x6, or an aligned copy of its codes.
    piece: Option<AlignedMatrices>,
}

impl<'a> OperandLoad<'a> {
    /// The quickest ways to load the left operand and then the right ones, which must all be transposed alike. The tensor
    /// cores cannot transpose TF32.
    pub fn all(job: Job<'_>, problem: &'a MatmulProblem) -> Vec<OperandLoad<'a>> {
        let operands = MatmulOperand::all(problem, &job.fused.core);
        let core = &job.fused.core;
        if problem.scaled.is_some() {
            let method =
                if has_tma(job, operands[0].undecoded(core).dtype) { LoadMethod::Tma } else { LoadMethod::CpAsync };
            let of_codes = |operand: &MatmulOperand<'a>| OperandLoad {
                operand: operand.undecoded(core),
                method,
                run: None,
                piece: None,
            };
            return operands.iter().map(of_codes).collect();
        }
        let slowest =
            |loads: &[OperandLoad<'_>]| loads.iter().map(|load| (load.method, load.line_cycles() as u32)).max();
        let best = |operands: &[MatmulOperand<'a>]| {
            let plain: Vec<_> = operands.iter().map(|&operand| OperandLoad::new(job, problem, operand)).collect();
            let halves = operands.iter().filter(|operand| operand.dtype.is_half() || job.costs.allows_bf16x6());
            let transposed: Vec<_> =
                halves.map(|operand| OperandLoad::new(job, problem, operand.transposed())).collect();
            if !transposed.is_empty() && slowest(&transposed) < slowest(&plain) { transposed } else { plain }
        };
        let mut loads = [best(&[operands[0].undecoded(core)]), best(&operands[1..])].concat();
        if is_bf16x6(job, problem) {
            // The pieces lie as the operand does, but in aligned rows.
            loads[1].method = if has_tma(job, DType::BF16) { LoadMethod::Tma } else { LoadMethod::CpAsync };
            loads[1].operand.is_transposed &= problem.extents.n.as_constant().is_none_or(|n| n >= CHUNK.into());
        }
        loads
    }

    fn new(job: Job<'_>, problem: &MatmulProblem, operand: MatmulOperand<'a>) -> OperandLoad<'a> {
        let request = operand.request(&job.fused.core);
        let mut run = None;
        let method = if has_tma(job, operand.dtype) && request.find_gathered(job, 0).is_some() {
            LoadMethod::Tma
        } else if whole_vector(job, &mut job.fused.lowering(job.fusion), operand).is_some() {
            LoadMethod::CpAsync
        } else {
            run = (problem.has_decoder && operand.is_right).then(|| request.run_cost(job)).flatten();
            if run.is_some() { LoadMethod::Decoding } else { LoadMethod::Registers }
        };
        OperandLoad { operand, method, run, piece: None }
    }

    /// The cycles that a block's producers take for a stage's part of one line.
    pub fn line_cycles(&self) -> f64 {
        match self.method {
            LoadMethod::Tma => 0.0,
            LoadMethod::CpAsync => 3.8,
            LoadMethod::Decoding => self.run.map_or(0.0, |run| 2.0 + 0.06 * run.instructions),
            LoadMethod::Registers => 40.0,
        }
    }

    /// The load of a decoded copy in its place, if it is decoded.
    pub fn expanded(&self, job: Job<'_>) -> OperandLoad<'a> {
        let method = if has_tma(job, self.operand.dtype) { LoadMethod::Tma } else { LoadMethod::CpAsync };
        if self.run.is_some() { OperandLoad { method, run: None, ..self.clone() } } else { self.clone() }
    }

    /// The load of `matrices` in place of the operand.
    pub fn of_copy(&self, matrices: AlignedMatrices, dtype: DType) -> OperandLoad<'a> {
        let mut load = OperandLoad { piece: Some(matrices), ..self.clone() };
        load.operand.dtype = dtype;
        load
    }

    /// Its part of a stage of `tile_k` terms, placed in `stage`, if a tile has `side` of its rows or columns.
    pub fn stage_tile(&self, side: u32, tile_k: u32, stage: &mut SharedMemory) -> StageTile {
        let MatmulOperand { dtype, is_right, is_transposed, .. } = self.operand;
        let mut axes = [(side, if is_right { "first_column" } else { "first_row" }), (tile_k, "first_term")];
        axes.rotate_left(is_transposed.into());
        let [(lines, first_line), (length, first_element)] = axes;
        let chunks = length * dtype.bytes() as u32 / LINE_BYTES;
        StageTile {
            offset: stage.allocate(lines * chunks * LINE_BYTES),
            lines,
            chunks,
            dtype,
            vector_width: vector_width(dtype),
            is_right,
            is_transposed,
            first_line: Variable::new(first_line),
            first_element: Variable::new(first_element),
        }
    }

    /// Its load by TMA, if it has one. `sharing` blocks of a cluster each load a part for all.
    pub fn by_tma(
        &self,
        builder: &mut Builder<'_>,
        tile: StageTile,
        sharing: u32,
        maps: &mut Vec<TensorMap<Size>>,
    ) -> Option<TmaLoad> {
        let box_rows = tile.lines / sharing;
        let own = || self.operand.request(builder.core()).find_gathered(builder.job, 0);
        let source = self.piece.clone().or_else(own)?.tma_source(builder, box_rows, maps);
        Some(TmaLoad { tile, source, multicast_lines: (sharing > 1).then_some(box_rows) })
    }

    /// Its load by so many `producers` that decode it. What each fetches for a stage is placed in `records`.
    pub fn by_decoding(
        &self,
        builder: &mut Builder<'_>,
        tile: StageTile,
        producers: u32,
        records: &mut SharedMemory,
    ) -> DecodingLoad {
        let mut record = SharedMemory::default();
        let decoder = self.operand.request(builder.core()).run_decoder(builder, Some(&mut record));
        let items = (tile.lines * tile.chunks * CHUNK / RUN).div_ceil(producers);
        DecodingLoad {
            tile,
            lines: self.operand.lines().clone(),
            length: self.operand.length().clone(),
            items,
            record_bytes: record.bytes(),
            first_record: records.allocate(items * record.bytes()),
            decoder,
        }
    }

    /// Its load by the producers' own threads.
    pub fn by_threads(&self, builder: &mut Builder<'_>, tile: StageTile) -> ThreadLoad {
        let operand = self.operand;
        let vector = match &self.piece {
            Some(piece) => piece.clone().vector(),
            None if self.method == LoadMethod::CpAsync => whole_vector(builder.job, &mut builder.lowering, operand),
            None => None,
        };
        let work = match &vector {
            Some(vector) => {
                let located = Slot::new(1).locate(Variable::new("offset"), vector.offset.clone());
                vector.guard.into_iter().fold(located, |slot, guard| slot.assign(Variable::new("inside"), guard))
            }
            None => {
                let value = builder.lowering.read(operand.node, &element_index(builder.core(), operand));
                Slot::new(vector_width(operand.dtype)).assign(Variable::new("elements").at_element(), value)
            }
        };
        let tensor = vector.map(|vector| builder.reads(vector.place, &vector.ty));
        ThreadLoad { tile, lines: operand.lines().clone(), length: operand.length().clone(), tensor, work }
    }
}

fn has_tma(job: Job<'_>, dtype: DType) -> bool {
    super::family_for(job, dtype).is_some_and(InstructionFamily::has_tma)
}

/// The index of `operand` at `ELEMENT` of vector `COLUMN` of line `ROW`. Past the end, it is that of the last element.
fn element_index(core: &Core, operand: MatmulOperand<'_>) -> Vec<Size> {
    let width = Size::from(vector_width(operand.dtype));
    let length = operand.length();
    let position = Size::index(COLUMN, &length.ceil_div(&width)) * &width + Size::index(ELEMENT, &width);
    operand.index(core, if length.exact_div(&width).is_some() { position } else { position.minimum(&(length - 1)) })
}

/// The load of the first element of vector `COLUMN` of line `ROW`, if that vector is contiguous, aligned and masked as one.
fn whole_vector(job: Job<'_>, lowering: &mut Lowering<'_>, operand: MatmulOperand<'_>) -> Option<PlainLoad> {
    let width = vector_width(operand.dtype);
    // What lies past the end of a transposed line reaches only results that are never stored.
    if operand.is_transposed && operand.length().exact_div(&width.into()).is_none() {
        return operand.aligned(job)?.vector();
    }
    let load = lowering.plain_load(operand.node, &element_index(&job.fused.core, operand), operand.dtype)?;
    let start = vector_start(&load.offset, ELEMENT, width)?;
    let varies = lowering.body.fold(|value, operands| {
        operands.fold(value.expr.sizes().iter().any(|size| size.uses(ELEMENT)), |any, next| any || next)
    });
    let mut data = start.vars().into_iter().filter_map(ValueId::from_var).chain(load.guard);
    data.all(|value| !varies[value.index()]).then_some(PlainLoad { offset: start, ..load })
}
