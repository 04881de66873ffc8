//! Dividing a row into vectors of adjacent elements, with none left over.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::dtype::DType;
use crate::patterns::vector_width;
use crate::scalar::Variable;
use crate::schedule::{Builder, COLUMN, Job, vector_element};
use crate::size::Size;

/// The widths that are tried, in elements.
const WIDTHS: [u32; 3] = [8, 4, 2];

/// How many adjacent elements of a row a thread takes together.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Vectorisation {
    pub width: u32,
    /// The symbols that must be multiples of the width for it to divide the row.
    multiples: BTreeSet<Arc<str>>,
}

impl Vectorisation {
    /// The most elements of `dtype` that a vector can have.
    pub fn max_width(dtype: DType) -> u32 {
        vector_width(dtype).min(WIDTHS[0])
    }

    /// The widest vectors of at most `max_width` elements that divide `length` at the job's sizes.
    pub fn dividing(job: Job<'_>, length: &Size, max_width: u32) -> Vectorisation {
        let attempt = |width: u32| {
            let is_multiple = |name: &Arc<str>| job.costs.count(&Size::symbol(name)) % f64::from(width) == 0.0;
            let multiples = match length.exact_div(&width.into()) {
                Some(_) => BTreeSet::new(),
                None => length.symbols().into_iter().filter(is_multiple).collect(),
            };
            let mut lowering = job.fused.lowering(job.fusion);
            lowering.assume_multiples(&multiples, width);
            lowering.size(length).exact_div(&width.into()).map(|_| Vectorisation { width, multiples })
        };
        let widest = WIDTHS.into_iter().filter(|&width| width <= max_width).find_map(attempt);
        widest.unwrap_or(Vectorisation { width: 1, multiples: BTreeSet::new() })
    }

    /// Tells `builder` which symbols are multiples of the width, so that it can prove accesses aligned.
    pub fn assumed_by<'a>(&self, mut builder: Builder<'a>) -> Builder<'a> {
        builder.lowering.assume_multiples(&self.multiples, self.width);
        builder
    }

    /// The number of vectors in a row of `length` elements, which is the extent of [`COLUMN`].
    pub fn columns(&self, length: &Size) -> Size {
        length.floor_div(&self.width.into())
    }

    /// The position in such a row of an arbitrary [`ELEMENT`] of an arbitrary [`COLUMN`].
    pub fn position(&self, length: &Size) -> Size {
        vector_element(COLUMN, &self.columns(length), self.width)
    }

    /// The current element of `vector`, which the template declares as an array even where the width is 1.
    pub fn element_of(&self, vector: Variable) -> Variable {
        if self.width > 1 { vector.at_element() } else { vector.index(0) }
    }
}
