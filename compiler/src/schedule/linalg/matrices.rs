//! Strided views of a batch of matrices, through which one kernel serves any corner, transpose or reversal of them.

use crate::schedule::{Builder, COLUMN, PART, ROW, Stored, Strided, Tensor, parameters};
use crate::size::{Atom, Size};

parameters! {
    /// A view as a template sees it.
    pub struct MatrixAccess => {
        tensor: Tensor,
        /// The position of the element at `row` and `column` of the matrix `part`.
        offset: Size,
    }
}

/// Whether the kernels that use a view may write to its tensor.
#[derive(Clone, Copy)]
pub enum Access {
    ReadOnly,
    ReadWrite,
}

#[derive(Clone)]
pub struct Matrices {
    pub tensor: Stored,
    access: Access,
    start: Size,
    batch_stride: Size,
    row_stride: Size,
    column_stride: Size,
}

impl Matrices {
    pub fn new(tensor: Stored, access: Access, layout: &Strided) -> Matrices {
        let row_major = Matrices {
            tensor,
            access,
            start: layout.start.clone(),
            batch_stride: layout.batch_stride.clone(),
            row_stride: layout.leading.clone(),
            column_stride: Size::ONE,
        };
        if layout.transposed { row_major.transposed() } else { row_major }
    }

    pub fn transposed(self) -> Matrices {
        Matrices { row_stride: self.column_stride, column_stride: self.row_stride, ..self }
    }

    /// The matrices, which have `rows` rows, with those in reverse order.
    pub fn rows_reversed(self, rows: &Size) -> Matrices {
        Matrices { row_stride: &self.row_stride * -1, ..self.corner(&(rows - 1), &Size::ZERO) }
    }

    /// The submatrices that start at `row` and `column`.
    pub fn corner(&self, row: &Size, column: &Size) -> Matrices {
        Matrices { start: &self.start + row * &self.row_stride + column * &self.column_stride, ..self.clone() }
    }

    /// Makes the tensor a parameter of a kernel.
    pub fn used_by(&self, builder: &mut Builder<'_>) -> MatrixAccess {
        let tensor = match self.access {
            Access::ReadOnly => self.tensor.read_by(builder),
            Access::ReadWrite => self.tensor.written_by(builder),
        };
        // A view does not know its extents, and the tensor's size bounds them all.
        let index = |var| Size::from(Atom::Index(var, self.tensor.ty.shape.elements()));
        let in_matrix = index(ROW) * &self.row_stride + index(COLUMN) * &self.column_stride;
        MatrixAccess { tensor, offset: &self.start + index(PART) * &self.batch_stride + in_matrix }
    }
}
