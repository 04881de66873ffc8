//! Schedules stable sorts and top-k.
//!
//! Each element becomes a *pair*: an unsigned key that sorts as the element does, and its position in its row. If only
//! the first few of a row are kept, rounds of [`radix_select`] shorten the rows first. Rows that then fit in shared
//! memory go through a [`bitonic`] sort, and longer ones through a [`radix_sort`].
//!
//! So the top 10 of a row of a million `f32` take two rounds of selection, which leave 1230 pairs and then 10, and a
//! bitonic sort of those. The first kernel makes the pairs as it loads, and the last turns them back into elements.

mod bitonic;
mod radix_select;
mod radix_sort;
mod sorter;

use self::bitonic::Bitonic;
use self::radix_select::RadixSelect;
use self::radix_sort::RadixSort;
pub use self::sorter::Pairs;
use self::sorter::{ReadElement, SortResults, Sorter};
use super::opaque::{Rows, TaskSequence};
use super::{Builder, Job, NARROW_LIMIT, Stored, Task};
use crate::dtype::DType;
use crate::ir::{Kind, Sort};
use crate::lower::Place;
use crate::size::Size;

/// What is to be sorted.
pub struct SortProblem {
    pub rows: Rows,
    pub dtype: DType,
    pub descending: bool,
    /// How many elements are wanted from the start of each sorted row.
    pub keep: Size,
    /// How many of the keys' low bytes decide their order.
    pub key_bytes: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SortStrategy {
    /// Whether adjacent elements in memory belong to different rows, in the argument and in the results.
    is_interleaved: bool,
    /// The dtype of a pair's position.
    position_dtype: DType,
    selections: Vec<RadixSelect>,
    algorithm: Algorithm,
}

/// How to sort what the selections leave.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Algorithm {
    Bitonic(Bitonic),
    Radix(RadixSort),
}

impl SortProblem {
    fn of(job: Job<'_>) -> SortProblem {
        let sort = sort_of(job);
        let ty = &job.fused.core[job.head().1.args[0]].ty;
        SortProblem {
            rows: Rows { shape: ty.shape.clone(), axis: sort.axis },
            dtype: ty.dtype,
            descending: sort.descending,
            keep: sort.keep.clone(),
            key_bytes: ty.dtype.bytes() as u32,
        }
    }

    /// The narrowest unsigned integer that has `bytes`.
    pub fn key_dtype(bytes: usize) -> DType {
        [DType::U8, DType::U16, DType::U32].into_iter().find(|dtype| dtype.bytes() >= bytes).unwrap_or(DType::U64)
    }

    pub fn choose(&self, job: Job<'_>) -> SortStrategy {
        let mut length = self.rows.length().clone();
        let position_dtype = if job.costs.count(&length) < NARROW_LIMIT { DType::I32 } else { DType::I64 };
        let mut selections = Vec::new();
        while let Some(selection) = RadixSelect::choose(job, self, &length) {
            length = selection.parts(self, &length) * &self.keep;
            selections.push(selection);
        }
        let is_interleaved = job.costs.count(&self.rows.stride()) > 1.0;
        let algorithm = match Bitonic::choose(job, self, &length, is_interleaved) {
            Some(bitonic) => Algorithm::Bitonic(bitonic),
            None => Algorithm::Radix(RadixSort::new(job, self, &length, position_dtype)),
        };
        SortStrategy { is_interleaved, position_dtype, selections, algorithm }
    }

    /// Adds the tasks that sort what `read` gives, and leaves the result as pairs for another algorithm to use.
    pub fn sort_pairs(&self, sequence: &mut TaskSequence<'_>, strategy: &SortStrategy, read: ReadElement<'_>) -> Pairs {
        self.sort(sequence, strategy, read, None).expect("a sort without results ends in pairs")
    }

    fn sort(
        &self,
        sequence: &mut TaskSequence<'_>,
        strategy: &SortStrategy,
        read: ReadElement<'_>,
        results: Option<SortResults>,
    ) -> Option<Pairs> {
        let mut sorter = Sorter { sequence, problem: self, strategy, read, results, pairs: None };
        for selection in &strategy.selections {
            selection.build(&mut sorter);
        }
        match &strategy.algorithm {
            Algorithm::Bitonic(bitonic) => bitonic.build(&mut sorter),
            Algorithm::Radix(radix) => radix.build(&mut sorter),
        }
        sorter.pairs
    }
}

fn sort_of(job: Job<'_>) -> &Sort {
    let Kind::Sort(sort) = &job.head().1.kind else { unreachable!("the fusion is a sort's") };
    sort
}

pub fn choose(job: Job<'_>) -> SortStrategy {
    SortProblem::of(job).choose(job)
}

pub fn build(builder: Builder<'_>, strategy: &SortStrategy) -> Vec<Task> {
    let job = builder.job;
    let argument = job.head().1.args[0];
    let types = &job.head().1.element_types;
    let if_used = |at: usize| match job.tuple_element(at) {
        place @ Place::Node(_) => Some(Stored { place, ty: types[at].clone() }),
        Place::Scratch(..) => None,
    };
    let results = SortResults { values: if_used(0), positions: if_used(1) };
    let read = |builder: &mut Builder<'_>, index: &[Size]| builder.lowering.read(argument, index);
    let mut sequence = TaskSequence::new(builder);
    SortProblem::of(job).sort(&mut sequence, strategy, &read, Some(results));
    sequence.tasks
}
