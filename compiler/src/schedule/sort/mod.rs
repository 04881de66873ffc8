//! Schedules sorts.
//!
//! Elements become unsigned keys in the same order. If few are to be kept, rounds of selection shorten the rows first.
//! Rows that then fit in shared memory go through a sorting network, and longer ones through a radix sort.

mod network;
mod radix;
mod select;

use super::lines::{Lines, Steps, Stored};
use super::{Arguments, Builder, COLUMN, Job, NARROW_LIMIT, Slot, Task, fills};
use crate::dtype::DType;
use crate::ir::{Kind, Sort};
use crate::lower::Place;
use crate::scalar::ValueId;
use crate::size::Size;

/// What is to be sorted.
pub struct Problem {
    pub lines: Lines,
    pub dtype: DType,
    pub descending: bool,
    pub keep: Size,
    /// How many of the keys' low bytes decide their order.
    pub bytes: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    /// Whether adjacent elements belong to different rows.
    strided: bool,
    /// The dtype of a position in a row, until it is a result.
    pub position: DType,
    selections: Vec<select::Variant>,
    ordering: Ordering,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Ordering {
    Network(network::Variant),
    Radix(radix::Variant),
}

/// Rows of keys, and the positions that they came from.
#[derive(Clone)]
pub struct Pairs {
    pub keys: Stored,
    pub positions: Stored,
    columns: Size,
}

/// Lowers the element at an index of the tensor that is sorted.
pub type Read<'r> = &'r dyn Fn(&mut Builder<'_>, &[Size]) -> ValueId;

/// Builds the kernels of one sort, each of which takes the rows as the one before left them.
struct Sorter<'s, 'a> {
    steps: &'s mut Steps<'a>,
    problem: &'s Problem,
    variant: &'s Variant,
    read: Read<'s>,
    /// Where the elements and the positions are wanted. With neither, the sort ends in pairs.
    results: [Option<Stored>; 2],
    /// The rows so far, unless they are still the elements themselves.
    pairs: Option<Pairs>,
}

impl Problem {
    fn of(job: Job<'_>) -> Problem {
        let (sort, ty) = (head(job), &job.fused.core[job.head().1.args[0]].ty);
        let (lines, bytes) = (Lines { shape: ty.shape.clone(), axis: sort.axis }, ty.dtype.bytes() as u32);
        Problem { lines, dtype: ty.dtype, descending: sort.descending, keep: sort.keep.clone(), bytes }
    }

    fn key(&self) -> DType {
        match self.dtype.bytes() {
            1 => DType::U8,
            2 => DType::U16,
            4 => DType::U32,
            _ => DType::U64,
        }
    }

    pub fn choose(&self, job: Job<'_>) -> Variant {
        let (mut columns, mut selections) = (self.lines.length().clone(), Vec::new());
        let position = if job.costs.count(&columns) < NARROW_LIMIT { DType::I32 } else { DType::I64 };
        while let Some(selection) = select::choose(job, self, &columns) {
            columns = selection.parts(self, &columns) * &self.keep;
            selections.push(selection);
        }
        let strided = job.costs.count(&self.lines.stride()) > 1.0;
        let ordering = match network::choose(job, self, &columns, strided) {
            Some(network) => Ordering::Network(network),
            None => Ordering::Radix(radix::choose(job, self, &columns, position)),
        };
        Variant { strided, position, selections, ordering }
    }

    /// Adds the tasks that sort what `read` gives into `results`. If there are none, returns the sorted pairs.
    pub fn build(
        &self,
        steps: &mut Steps<'_>,
        variant: &Variant,
        read: Read<'_>,
        results: [Option<Stored>; 2],
    ) -> Option<Pairs> {
        let mut sorter = Sorter { steps, problem: self, variant, read, results, pairs: None };
        variant.selections.iter().for_each(|selection| sorter.select(selection));
        match &variant.ordering {
            Ordering::Network(network) => sorter.network(network),
            Ordering::Radix(radix) => sorter.radix(radix),
        }
        sorter.pairs
    }
}

impl<'a> Sorter<'_, 'a> {
    /// The length of the rows so far.
    fn columns(&self) -> Size {
        self.pairs.as_ref().map_or(self.problem.lines.length(), |pairs| &pairs.columns).clone()
    }

    fn has_results(&self) -> bool {
        self.results.iter().any(Option::is_some)
    }

    /// Starts a kernel that reads the keys so far, and perhaps their positions.
    fn kernel(&self, with_positions: bool) -> (Builder<'a>, Arguments) {
        let (problem, mut builder) = (self.problem, self.steps.builder());
        let (dtype, width) = (problem.dtype, 8 * problem.dtype.bytes());
        let sign = u64::from(dtype.is_integer() && dtype.is_signed()) << (width - 1);
        let flip = sign ^ if problem.descending { u64::MAX >> (64 - width) } else { 0 };
        let mut fills = fills! {
            dtype,
            value: dtype.computed_as(),
            is_float: dtype.is_float(),
            key: problem.key(),
            position: self.variant.position,
            flip: format!("{flip:#x}u"),
            rows: problem.lines.rows(),
            strided: self.variant.strided && self.pairs.is_none(),
        };
        match &self.pairs {
            Some(Pairs { keys, positions, columns }) => {
                let mut from = fills! { keys: builder.reads(keys.0, &keys.1) };
                if with_positions {
                    from.extend(fills! { positions: builder.reads(positions.0, &positions.1) });
                }
                fills.extend(fills! { from, columns: builder.parameter("columns", columns) });
            }
            None => fills.extend(fills! { element_at: self.element_at(&mut builder), columns: self.columns() }),
        }
        (builder, fills)
    }

    fn element_at(&self, builder: &mut Builder<'_>) -> Slot {
        let lines = &self.problem.lines;
        Slot::new(1).assign("element", (self.read)(builder, &lines.index(Size::index(COLUMN, lines.length()))))
    }

    /// Has a kernel leave rows of `columns` pairs for the next.
    fn pass_on(&mut self, builder: &mut Builder<'_>, columns: Size) -> Arguments {
        let count = self.problem.lines.rows() * &columns;
        let [keys, positions] =
            [self.problem.key(), self.variant.position].map(|dtype| self.steps.scratch(dtype, count.clone()));
        let to = fills! {
            keys: builder.writes(keys.0, &keys.1),
            positions: builder.writes(positions.0, &positions.1),
            columns: builder.parameter("kept", &columns),
        };
        self.pairs = Some(Pairs { keys, positions, columns });
        fills! { to }
    }

    /// Has the last kernel leave what is wanted.
    fn conclude(&mut self, builder: &mut Builder<'_>) -> Arguments {
        let Problem { lines, keep, dtype, .. } = self.problem;
        if !self.has_results() {
            return self.pass_on(builder, keep.clone());
        }
        let (index, mut work) = (lines.index(Size::index(COLUMN, keep)), Slot::new(1));
        for (result, name) in self.results.iter().zip(["element", "position"]) {
            if let Some((place, ty)) = result {
                let value = builder.given(name, ty.dtype);
                work = work.store([builder.store(*place, ty, ty.shape.flatten(&index), value)]);
            }
        }
        let elements = self.results[0].is_some();
        let mut fills = fills! { result: fills! { work, elements } };
        // A key does not say which zero or which NaN it was made from, so those are read again.
        if self.pairs.take().is_some() && elements && dtype.is_float() {
            fills.extend(fills! { element_at: self.element_at(builder) });
        }
        fills
    }
}

fn head(job: Job<'_>) -> &Sort {
    let Kind::Sort(sort) = &job.head().1.kind else { unreachable!("the fusion is a sort's") };
    sort
}

pub fn choose(job: Job<'_>) -> Variant {
    Problem::of(job).choose(job)
}

pub fn build(builder: Builder<'_>, variant: &Variant) -> Vec<Task> {
    let (job, mut steps) = (builder.job, Steps::new(builder));
    let x = job.head().1.args[0];
    let types = head(job).element_types(&job.fused.core[x].ty);
    let results = [0, 1].map(|at| Some((job.part(at), types[at].clone())).filter(|it| matches!(it.0, Place::Node(_))));
    Problem::of(job).build(&mut steps, variant, &|builder, index| builder.lowering.read(x, index), results);
    steps.tasks
}
