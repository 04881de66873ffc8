//! An operand that is decoded as it is loaded. A thread takes a *run* of 32 adjacent elements of one line at a time.
//!
//! Each element of the run is lowered by itself, so all that depends on the position within it is a constant: which word holds the
//! code, and how far it is shifted. For 4-bit codes with a scale, a run is a fetch of 16 bytes and one of 4, and about 60
//! instructions.

mod fetches;
mod pairs;

use pairs::Pairer;

use super::matrices::MatrixRequest;
use crate::dtype::DType;
use crate::lower::{Lowering, Place};
use crate::patterns::RUN;
use crate::scalar::{Expr, ValueId, Variable};
use crate::schedule::{Builder, COLUMN, Job, Known, SharedMemory, Slot, Tensor, parameters};
use crate::size::{Atom, Size};

/// The instructions that a load which is not fetched ahead is as slow as.
const LATE_LOAD: f64 = 6.0;

parameters! {
    /// The variables of `common/fetch_run` and `common/decode_run`, which work on run `column` of line `row`.
    pub struct RunDecoder => {
        fetches: Vec<Fetch>,
        /// Sets the `offsets` of the fetches, and whether each is `wanted`.
        locate: Slot,
        /// Sets the 16 `words`, from the arrays `fetchedN`.
        work: Slot,
    }

    struct Fetch => {
        tensor: Tensor,
        dtype: DType,
        /// The type in which its elements are computed with.
        widened: DType,
        elements: u32,
        /// Where it starts in the record of a run, and what it takes there.
        offset: u32,
        bytes: u32,
        /// Whether its bytes are read in pairs, as the array `spreadN`.
        is_spread: bool,
        /// Whether it fills a sector with the next, and whether with the one before.
        begins_sector: bool,
        ends_sector: bool,
    }
}

/// What decoding a run takes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RunCost {
    /// The bytes of its record in shared memory.
    pub bytes: u32,
    pub instructions: f64,
    /// Whether most of its elements have a load of their own, from a place that the run decides.
    pub is_scattered: bool,
}

impl MatrixRequest {
    /// What a run of its rows takes, if they are whole runs of halves.
    pub fn run_cost(&self, job: Job<'_>) -> Option<RunCost> {
        self.columns.exact_div(&RUN.into()).filter(|_| self.dtype.is_half())?;
        let mut lowering = job.fused.lowering(job.fusion);
        let words = self.words(&mut lowering);
        let mut chunks = fetches::chunks(&lowering, &words);
        let is_scattered = chunks.len() >= RUN as usize / 2;
        fetches::keep_fetchable(&lowering, &mut chunks);
        let is_fetched = |id: ValueId| chunks.iter().any(|chunk| chunk.served.iter().any(|(served, _)| *served == id));
        let instructions = |id: ValueId| match &lowering.body[id].expr {
            Expr::Const(_) | Expr::Index(_) => 0.0,
            Expr::Load(_) if !is_fetched(id) => LATE_LOAD,
            Expr::Apply(func, _) => f64::from(func.cost()),
            _ => 1.0,
        };
        Some(RunCost {
            bytes: chunks.iter().map(|chunk| chunk.bytes).sum(),
            instructions: fetches::needed(&lowering, &words).into_iter().map(instructions).sum(),
            is_scattered,
        })
    }

    /// The decoder of its runs. What that fetches is placed in `record`, and without one it fetches nothing ahead.
    pub fn run_decoder(&self, builder: &mut Builder<'_>, record: Option<&mut SharedMemory>) -> RunDecoder {
        let words = self.words(&mut builder.lowering);
        let assigned = words.iter().enumerate().map(|(at, &word)| (Variable::new("words").index(at), word));
        let mut decoder = RunDecoder {
            fetches: Vec::new(),
            locate: Slot::new(1),
            work: Slot { values: assigned.collect(), ..Slot::new(1) },
        };
        let Some(record) = record else { return decoder };

        let mut chunks = fetches::chunks(&builder.lowering, &words);
        fetches::keep_fetchable(&builder.lowering, &mut chunks);
        let continues = Vec::from_iter(chunks.windows(2).map(|pair| pair[0].is_continued_by(&pair[1])));
        for (number, chunk) in chunks.into_iter().enumerate() {
            let ends_sector = decoder.fetches.last().is_some_and(|last| last.begins_sector);
            let pairs = chunk.spread_pairs(&builder.lowering.body);
            let is_spread = !pairs.is_empty();
            let spread = |(id, at)| (id, Known::Variable(Variable::new("spread").numbered(number).index(at)));
            decoder.work.known.extend(pairs.into_iter().map(spread));
            let fetched = |(id, at)| (id, Known::Variable(Variable::new("fetched").numbered(number).index(at)));
            decoder.work.known.extend(chunk.served.into_iter().map(fetched));
            decoder.locate.indices.push((Variable::new("offsets").index(number), chunk.first.offset));
            decoder.locate.values.extend(chunk.first.guard.map(|guard| (Variable::new("wanted").index(number), guard)));
            let dtype = builder.lowering.reads[chunk.first.slot].dtype;
            decoder.fetches.push(Fetch {
                tensor: Tensor::Read(chunk.first.slot),
                dtype,
                widened: dtype.computed_as(),
                elements: chunk.elements,
                offset: record.allocate(chunk.bytes),
                bytes: chunk.bytes,
                is_spread,
                begins_sector: !ends_sector && continues.get(number) == Some(&true),
                ends_sector,
            });
        }
        decoder
    }

    /// The pairs of halves in run `COLUMN` of line `ROW`.
    fn words(&self, lowering: &mut Lowering<'_>) -> Vec<ValueId> {
        let start = Size::index(COLUMN, &self.columns.floor_div(&RUN.into())) * RUN;
        let mut element = |position: u32| {
            let in_run = |leaf: &Atom| matches!(leaf, Atom::Index(COLUMN, _)).then(|| &start + position);
            lowering.read(self.node, &Vec::from_iter(self.index.iter().map(|at| at.substitute(&in_run))))
        };
        let values = Vec::from_iter((0..RUN).map(&mut element));
        let mut pairer = Pairer::new(&mut lowering.body, self.dtype);
        values.chunks(2).map(|pair| pairer.pair([pair[0], pair[1]])).collect()
    }
}

/// Whether the kernel of `builder` has so far read only what no run ever writes, and so may do so before its predecessors finish.
pub fn reads_only_weights(builder: &Builder<'_>) -> bool {
    let is_weight = |place: &Place| matches!(*place, Place::Node(node) if builder.core().is_weight(node));
    builder.lowering.reads.keys().all(is_weight) && builder.lowering.blamed.is_empty()
}
