//! The least-significant-digit radix sort, for rows that are too long for shared memory.
//!
//! A *digit* is one byte of a key. Each pass sorts stably by one digit, in three kernels. The first makes a histogram
//! of the digits in each *part* of a row. A scan of the histograms, digit by digit, tells each part where its pairs of
//! each digit belong. The third kernel scatters them there.
//!
//! ```text
//! digits of two parts    [1 0 1]  [0 0 1]
//! histograms             digit 0: 1 2    digit 1: 2 1
//! inclusive scan                  1 3             5 6     so part 1 puts its zeros at 1..3, and its one at 5..6
//! ```

use super::SortProblem;
use super::sorter::{SortInput, SortOutput, Sorter};
use crate::dtype::DType;
use crate::scalar::Reducer;
use crate::schedule::opaque::{Rows, THREADS};
use crate::schedule::scan::ScanTiling;
use crate::schedule::{Builder, Instance, Job, Template, Tensor, parameters};
use crate::size::{Shape, Size};

/// The values of a digit. A block has one thread for each.
const RADIX: u32 = 256;
const _: () = assert!(RADIX == THREADS);
/// The adjacent pairs that a thread unpacks, which make a whole sector of even the narrowest floats.
const UNPACK_ITEMS: u32 = 16;

parameters! {
    struct RadixHistogram for Template::new("sort/radix_histogram") => {
        input: SortInput,
        parts: Size,
        items: u32,
        /// The lowest bit of this pass's digit.
        shift: Size,
        /// `[rows, RADIX, parts]`.
        histograms: Tensor,
    }

    struct RadixScatter for Template::new("sort/radix_scatter") => {
        input: SortInput,
        parts: Size,
        items: u32,
        shift: Size,
        /// The inclusive scan of each row's histograms.
        run_ends: Tensor,
        output: SortOutput,
    }

    struct UnpackPairs for Template::new("sort/unpack") => {
        input: SortInput,
        output: SortOutput,
        keep: Size,
        items: u32,
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RadixSort {
    /// The pairs that a thread holds.
    items: u32,
    scan: ScanTiling,
    /// Whether the rows are longer than what is kept of them.
    is_truncated: bool,
}

/// The number of parts in a row of `length`, each of which is the work of one block.
fn parts(length: &Size, items: u32) -> Size {
    length.ceil_div(&(THREADS * items).into())
}

/// The shape of the histograms, as the scan sees it.
fn histogram_shape(problem: &SortProblem, parts: &Size) -> [Size; 2] {
    [problem.rows.count(), parts * RADIX]
}

impl RadixSort {
    pub fn new(job: Job<'_>, problem: &SortProblem, length: &Size, position_dtype: DType) -> RadixSort {
        // A block's pairs must fit in its static shared memory.
        let items = if problem.dtype.bytes() + position_dtype.bytes() <= 8 { 16 } else { 8 };
        let histograms = Rows { shape: Shape::from_iter(histogram_shape(problem, &parts(length, items))), axis: 1 };
        RadixSort {
            items,
            scan: ScanTiling::new(job, &histograms, position_dtype),
            is_truncated: job.costs.count(length) > job.costs.count(&problem.keep),
        }
    }

    pub fn build(&self, sorter: &mut Sorter<'_, '_>) {
        // The last pass can write the results only if they are whole rows of adjacent elements. In interleaved rows its
        // runs would not coalesce.
        let needs_unpacking = self.is_truncated || sorter.strategy.is_interleaved;
        let digits = sorter.problem.key_bytes;
        for digit in 0..digits {
            let writes_results = digit + 1 == digits && !needs_unpacking;
            self.pass(sorter, digit * RADIX.ilog2(), writes_results);
        }
        if needs_unpacking {
            unpack(sorter);
        }
    }

    fn pass(&self, sorter: &mut Sorter<'_, '_>, shift: u32, writes_results: bool) {
        let length = sorter.length();
        let parts = parts(&length, self.items);
        let blocks = sorter.problem.rows.count() * &parts;
        let shape = histogram_shape(sorter.problem, &parts);
        let histograms = sorter.sequence.scratch(sorter.strategy.position_dtype, shape.clone());
        let run_ends = sorter.sequence.scratch(sorter.strategy.position_dtype, shape);

        let mut builder = sorter.sequence.builder();
        let parameters = RadixHistogram {
            input: sorter.read_keys(&mut builder),
            parts: parts.clone(),
            items: self.items,
            shift: builder.parameter("shift", shift),
            histograms: histograms.written_by(&mut builder),
        };
        sorter.sequence.launch(builder, Instance::of(parameters), blocks.clone(), THREADS);

        let read_count = |builder: &mut Builder<'_>, index: &[Size]| {
            builder.lowering.load(histograms.place, &histograms.ty, histograms.ty.shape.flatten(index), None)
        };
        self.scan.build(sorter.sequence, Reducer::Sum, 1, read_count, &run_ends);

        let mut builder = sorter.sequence.builder();
        let parameters = RadixScatter {
            input: sorter.read_pairs(&mut builder),
            parts,
            items: self.items,
            shift: builder.parameter("shift", shift),
            run_ends: run_ends.read_by(&mut builder),
            output: if writes_results {
                sorter.write_results(&mut builder)
            } else {
                sorter.write_pairs(&mut builder, length)
            },
        };
        sorter.sequence.launch(builder, Instance::of(parameters), blocks, THREADS);
    }
}

/// Adds the kernel that writes the results from the sorted pairs.
fn unpack(sorter: &mut Sorter<'_, '_>) {
    let SortProblem { rows, keep, .. } = sorter.problem;
    let mut builder = sorter.sequence.builder();
    let parameters = UnpackPairs {
        input: sorter.read_pairs(&mut builder),
        output: sorter.write_results(&mut builder),
        keep: keep.clone(),
        items: UNPACK_ITEMS,
    };
    sorter.sequence.launch_for_each(builder, parameters, &(rows.count() * keep.ceil_div(&UNPACK_ITEMS.into())));
}
