//! How an operand lies in memory, read off the polynomial that gives each element's offset.
//!
//! The transpose of a `[4, 96]` matrix has the offset `96 * column + row`. So it has strides of 1 and 96, its columns
//! are contiguous, and for halves they are aligned, since 96 is whole vectors of 8. Weight prepacking, alignment, TMA,
//! `cp.async` and the libraries all ask their questions of this one analysis.

use crate::dtype::DType;
use crate::size::{Atom, Size, Sizes, Var};

/// The widest access that a thread can make, and the alignment that the tensor cores' copies need.
pub const VECTOR_BYTES: u32 = 16;
/// The least that is read from memory or written to it.
pub const SECTOR_BYTES: f64 = 32.0;

/// The elements of `dtype` in the widest vector.
pub fn vector_width(dtype: DType) -> u32 {
    VECTOR_BYTES * 8 / dtype.bits()
}

/// Where a vector starts, if its `width` elements, which `element` runs over in `offset`, are contiguous and aligned.
pub fn vector_start(offset: &Size, element: Var, width: u32) -> Option<Size> {
    let (start, stride) = offset.split_off(element)?;
    (stride == 1 && start.exact_div(&width.into()).is_some()).then_some(start)
}

/// How far `offset` moves when `var` goes from 0 to `steps`.
pub fn distance(offset: &Size, var: Var, steps: i32, sizes: &Sizes) -> Option<i64> {
    let at = |value: i32| {
        let point = |leaf: &Atom| match leaf {
            Atom::Index(other, _) => Some(Size::from(if *other == var { value } else { 0 })),
            _ => None,
        };
        offset.substitute(&point).eval(sizes)
    };
    at(steps)?.checked_sub(at(0)?)
}

/// How far `offset` moves when `var` goes from 0 to 1.
pub fn stride(offset: &Size, var: Var, sizes: &Sizes) -> Option<i64> {
    distance(offset, var, 1, sizes)
}

/// One of the two axes of a matrix.
#[derive(Clone, Debug, PartialEq)]
pub struct MatrixAxis {
    /// Its length.
    pub extent: Size,
    /// The distance between neighbours along it, in elements.
    pub stride: Size,
}

impl MatrixAxis {
    /// Whether its elements follow each other in memory.
    pub fn is_contiguous(&self) -> bool {
        self.stride == 1 || self.extent == 1
    }
}

/// A batch of matrices in which each axis has one stride.
#[derive(Clone, Debug, PartialEq)]
pub struct MatrixLayout {
    /// The offset of a matrix's first element, which may depend on the variables of the batch.
    pub start: Size,
    /// The axis that counts the rows.
    pub rows: MatrixAxis,
    /// The axis that counts the columns.
    pub columns: MatrixAxis,
}

impl MatrixLayout {
    /// The layout in which an element is at `offset`, given the variable and the extent of the rows and of the columns.
    /// A convolution's windows have none.
    pub fn of(offset: &Size, rows: (Var, &Size), columns: (Var, &Size)) -> Option<MatrixLayout> {
        let (rest, column_stride) = offset.split_off(columns.0)?;
        let (start, row_stride) = rest.split_off(rows.0)?;
        let is_strided = row_stride.vars().is_empty() && column_stride.vars().is_empty();
        is_strided.then(|| MatrixLayout {
            start,
            rows: MatrixAxis { extent: rows.1.clone(), stride: row_stride },
            columns: MatrixAxis { extent: columns.1.clone(), stride: column_stride },
        })
    }

    /// The same memory, with rows and columns swapped.
    pub fn transposed(self) -> MatrixLayout {
        MatrixLayout { start: self.start, rows: self.columns, columns: self.rows }
    }

    /// What BLAS calls the leading dimension, if the matrices are row-major: each row is contiguous, and none overlap.
    pub fn leading_dimension(&self) -> Option<&Size> {
        let leading = if self.rows.extent == 1 { &self.columns.extent } else { &self.rows.stride };
        (self.columns.is_contiguous() && self.columns.extent.at_most(leading)).then_some(leading)
    }

    /// Whether rows that are `leading` apart all start on a vector of `width` elements.
    pub fn has_aligned_rows(&self, leading: &Size, width: u32) -> bool {
        let is_aligned = |offset: &Size| offset.exact_div(&width.into()).is_some();
        self.columns.stride == 1 && is_aligned(&self.start) && is_aligned(leading)
    }
}
