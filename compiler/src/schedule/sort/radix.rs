//! Sorts long rows a byte at a time, from the lowest. A pass counts the digits in each part of a row, scans the counts
//! to find where each part's run of each digit goes, and moves the pairs there.

use super::{Problem, Sorter};
use crate::dtype::DType;
use crate::ir::Type;
use crate::scalar::Reducer;
use crate::schedule::lines::{Lines, THREADS};
use crate::schedule::{Builder, Instance, Job, fills, scan};
use crate::size::{Shape, Size};

/// The values of a digit, each of which has a thread.
const DIGITS: u32 = THREADS;
/// The columns that a thread unpacks, which make a sector of the narrowest floats.
const UNPACKED: u32 = 16;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    /// The pairs that a thread holds.
    items: u32,
    scan: scan::Variant,
    /// Whether the rows are longer than what is kept of them.
    trimmed: bool,
}

/// The number of parts in a row, and the shape of their counts.
fn table(problem: &Problem, columns: &Size, items: u32) -> (Size, Shape) {
    let parts = columns.ceil_div(&(THREADS * items).into());
    (parts.clone(), Shape::from_iter([problem.lines.rows(), parts * DIGITS]))
}

pub fn choose(job: Job<'_>, problem: &Problem, columns: &Size, position: DType) -> Variant {
    let items = if problem.dtype.bytes() + position.bytes() <= 8 { 16 } else { 8 };
    let scan = scan::Variant::new(job, &Lines { shape: table(problem, columns, items).1, axis: 1 }, position);
    Variant { items, scan, trimmed: job.costs.count(columns) > job.costs.count(&problem.keep) }
}

impl Sorter<'_, '_> {
    pub(super) fn radix(&mut self, variant: &Variant) {
        // Runs of the last pass would be scattered over interleaved rows, so those are transposed afterwards.
        let unpacks = variant.trimmed || self.variant.strided;
        for byte in 0..self.problem.bytes {
            self.pass(variant, 8 * byte, byte + 1 == self.problem.bytes && !unpacks);
        }
        if unpacks {
            let (Problem { lines, keep, .. }, (mut builder, mut fills)) = (self.problem, self.kernel(true));
            fills.extend(self.conclude(&mut builder));
            fills.extend(fills! { keep, items: UNPACKED });
            let blocks = (lines.rows() * keep.ceil_div(&UNPACKED.into())).ceil_div(&THREADS.into());
            self.steps.launch(builder, Instance::new("sort/unpack", fills), blocks, THREADS);
        }
    }

    fn pass(&mut self, &Variant { items, ref scan, .. }: &Variant, shift: u32, concludes: bool) {
        let ((parts, shape), dtype) = (table(self.problem, &self.columns(), items), self.variant.position);
        let blocks = self.problem.lines.rows() * &parts;
        let [counts, ends] = [(); 2].map(|()| self.steps.scratch(dtype, shape.elements()).0);
        let ty = Type { dtype, shape };
        let tiling =
            |builder: &mut Builder<'_>| fills! { items, parts: &parts, shift: builder.parameter("shift", shift) };

        let (mut builder, mut fills) = self.kernel(false);
        fills.extend(tiling(&mut builder));
        fills.extend(fills! { counts: builder.writes(counts, &ty) });
        self.steps.launch(builder, Instance::new("sort/count", fills), blocks.clone(), THREADS);

        let count = |builder: &mut Builder<'_>, index: &[Size]| {
            builder.lowering.load(counts, &ty, ty.shape.flatten(index), None)
        };
        scan.build(self.steps, (Reducer::Sum, 1), count, &(ends, ty.clone()));

        let (mut builder, mut fills) = self.kernel(true);
        fills.extend(tiling(&mut builder));
        fills.extend(fills! { ends: builder.reads(ends, &ty) });
        fills.extend(if concludes { self.conclude(&mut builder) } else { self.pass_on(&mut builder, self.columns()) });
        self.steps.launch(builder, Instance::new("sort/move", fills), blocks, THREADS);
    }
}
