//! The loop over the rows of a scatter in their own order, which the direct and the privatised strategies share.
//!
//! A *team* of adjacent threads takes a row, with a vector for each thread. A row that is wider than a team is cut into
//! *strips*, and the rows are dealt out to several *parts*. A block has one strip of one part.

use super::problem::{OutOfRange, ScatterProblem};
use crate::dtype::DType;
use crate::scalar::Variable;
use crate::schedule::opaque::Vectorisation;
use crate::schedule::{Builder, Job, Slot, WARP, parameters};
use crate::size::Size;

parameters! {
    /// The variables of `scatter/row_loop`, which other templates extend.
    pub struct RowLoop => {
        /// The dtype that updates have in registers.
        dtype: DType,
        rows: Size,
        /// The vectors in a row.
        columns: Size,
        vector_width: u32,
        /// The threads that share a row.
        team: u32,
        parts: Size,
        /// The rows that a thread has in flight.
        items: u32,
        /// Sets `bins[item]` to the bin of `row`, or to -1.
        find_bin: Slot,
        /// Reports the index of `row` that is out of range.
        report_fault: Slot,
        /// Sets `updates[item]` to the vector at `row` and `column`.
        read: Slot,
    }
}

/// How threads are laid over a row.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RowTiling {
    pub vectors: Vectorisation,
    /// The threads that share a row.
    pub team: u32,
}

impl RowTiling {
    pub fn new(job: Job<'_>, problem: &ScatterProblem<'_>, max_vector_width: u32) -> RowTiling {
        let vectors = Vectorisation::dividing(job, &problem.width(), max_vector_width);
        let columns = job.costs.count(&problem.width()) / f64::from(vectors.width);
        RowTiling { vectors, team: (columns.min(WARP.into()) as u32).next_power_of_two() }
    }

    pub fn strips(&self, problem: &ScatterProblem<'_>) -> Size {
        problem.width().ceil_div(&(self.team * self.vectors.width).into())
    }

    /// The number of parts at which each thread has `items` rows, in blocks of `threads`.
    pub fn parts(&self, problem: &ScatterProblem<'_>, threads: u32, items: u32) -> Size {
        problem.rows().ceil_div(&(threads / self.team * items).into())
    }

    /// The most parts that make no more than `blocks`, but at least one.
    pub fn max_parts(&self, problem: &ScatterProblem<'_>, blocks: u32) -> Size {
        Size::from(blocks).floor_div(&self.strips(problem).maximum(&Size::ONE)).maximum(&Size::ONE)
    }

    pub fn row_loop(
        &self,
        builder: &mut Builder<'_>,
        problem: &ScatterProblem<'_>,
        parts: &Size,
        items: u32,
    ) -> RowLoop {
        RowLoop {
            dtype: problem.ty.dtype.computed_as(),
            rows: problem.rows(),
            columns: problem.columns(builder, &self.vectors),
            vector_width: self.vectors.width,
            team: self.team,
            parts: parts.clone(),
            items,
            find_bin: problem.find_bin(builder, Variable::new("bins").at("item"), OutOfRange::Ignore),
            report_fault: problem.find_bin(builder, Variable::new("bad_bin"), OutOfRange::Report),
            read: problem.read_updates(builder, &self.vectors),
        }
    }
}
