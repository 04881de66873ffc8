//! How a flash-attention kernel finishes its rows: with the epilogue, or with partial results for split-KV.
//!
//! A few queries with many keys, as in decoding from a cache, would leave most of the GPU idle. Then several blocks share
//! a row's keys. Each writes its sums with its own maximum, and a second kernel rescales them to the greatest of those.

use std::f64::consts::LOG2_E;

use crate::dtype::DType;
use crate::fuse::AttentionProblem;
use crate::ir::{Kind, MaskedRow, Type};
use crate::lower::Place;
use crate::scalar::{Scalar, Variable};
use crate::schedule::{Builder, COLUMN, ELEMENT, Instance, Job, PART, ROW, Slot, Task, Template, Tensor, parameters};
use crate::size::Size;

/// The fewest keys that are worth a block of their own.
const MIN_SHARE: f64 = 64.0;
/// The fewest that are worth a second kernel.
const MIN_SPLIT_KEYS: f64 = 512.0;
const COMBINE_THREADS: u32 = 128;

parameters! {
    #[derive(Clone)]
    pub struct Softmax => {
        /// What the logits have yet to be multiplied by.
        scale: Scalar,
        /// The same for an exponential in base 2.
        log2_scale: Scalar,
        /// Whether a fully masked row gives zeros, and not NaN.
        zeros_masked_rows: bool,
    }

    pub struct Output => {
        /// Does the rest of the fusion with the vector `resultsN` of each end, at `row` and `column`.
        epilogue: Slot,
        /// Stores the statistics of `row` from `saved`, if a gradient needs them.
        statistics: Slot,
    }

    /// For each row and split: its sums, its maximum, and the sum of its exponentials.
    pub struct SplitPartials => {
        tensor: Tensor,
        stride: u32,
    }

    struct Combine for Template::new("attention/combine") => {
        batch: Size,
        m: Size,
        head_dim: u32,
        splits: u32,
        softmax: Option<Softmax>,
        partials: SplitPartials,
        output: Output,
    }
}

/// Where a kernel's sums go: to `output`, or else to `partials`, which the task `combine` reads.
pub struct Ending {
    pub output: Option<Output>,
    pub partials: Option<SplitPartials>,
    pub combine: Option<Task>,
}

impl AttentionProblem {
    /// The numbers of blocks that may share the keys of a tile of `tile_m` rows, from the greatest.
    pub(super) fn kv_splits(&self, job: Job<'_>, tile_m: u32) -> impl Iterator<Item = u32> {
        let keys = job.costs.count(&self.keys);
        let blocks = job.costs.count(&self.batch) * (job.costs.count(&self.queries) / f64::from(tile_m)).ceil();
        let most = (f64::from(job.costs.target.multiprocessors) / blocks).min(keys / MIN_SHARE);
        let may_split = self.softmax.is_some() && keys >= MIN_SPLIT_KEYS;
        [16, 8, 4].into_iter().filter(move |&splits| may_split && f64::from(splits) <= most)
    }

    /// The softmax, if there is one, of logits that have yet to be multiplied by `scale`.
    pub(super) fn scaled_softmax(&self, scale: f64) -> Option<Softmax> {
        self.softmax.map(|masked_row| Softmax {
            scale: Scalar::new(DType::F32, scale),
            log2_scale: Scalar::new(DType::F32, scale * LOG2_E),
            zeros_masked_rows: masked_row == MaskedRow::Zero,
        })
    }

    /// The ending of a kernel that has `vector_width` adjacent results at a time, and `splits` blocks for each row.
    pub(super) fn ending(&self, builder: &mut Builder<'_>, splits: u32, vector_width: u32, scale: f64) -> Ending {
        if splits == 1 {
            return Ending { output: Some(self.output(builder, vector_width)), partials: None, combine: None };
        }
        let stride = self.head_dim + 2;
        let ty = Type { dtype: DType::F32, shape: [&self.batch * &self.queries * (splits * stride)].into() };
        let place = Place::Scratch(self.lead, 0);

        let mut combiner = builder.restarted();
        let parameters = Combine {
            batch: self.batch.clone(),
            m: self.queries.clone(),
            head_dim: self.head_dim,
            splits,
            softmax: self.scaled_softmax(scale),
            partials: SplitPartials { tensor: combiner.reads(place, &ty), stride },
            output: self.output(&mut combiner, 2),
        };
        let results = &self.batch * &self.queries * self.head_dim;
        let blocks = results.ceil_div(&(2 * COMBINE_THREADS).into());
        let combine = combiner.finish(Instance::of(parameters), blocks, COMBINE_THREADS, &results);

        builder.lowering.computed.insert(self.lead);
        let partials = SplitPartials { tensor: builder.writes(place, &ty), stride };
        Ending { output: None, partials: Some(partials), combine: Some(combine) }
    }

    fn output(&self, builder: &mut Builder<'_>, vector_width: u32) -> Output {
        let core = builder.core();
        let dtype = self.accumulator(core);
        let result = |end| builder.variable(Variable::new("results").numbered(end).at_element(), dtype);
        builder.accumulators = (0..self.ends.len()).map(result).collect();
        let vector = Size::index(COLUMN, &(self.head_dim / vector_width).into());
        let row = Size::index(PART, &self.batch) * &self.queries + Size::index(ROW, &self.queries);
        let position = &row * self.head_dim + vector * vector_width + Size::index(ELEMENT, &vector_width.into());

        let mut output = Output { epilogue: Slot::new(vector_width), statistics: Slot::new(1) };
        for member in &builder.job.fusion.members {
            match core[member.node].kind {
                Kind::Attention(_) => drop(builder.lowering.computed.insert(member.node)),
                Kind::TupleElement(position @ 1.., _) => {
                    let value = builder.variable(Variable::new("saved").index(position - 1), dtype);
                    output.statistics.stores.extend(builder.define(member.node, value, row.clone()));
                }
                _ => output.epilogue.stores.extend(builder.member(member, &position, &Size::ZERO)),
            }
        }
        output
    }
}
