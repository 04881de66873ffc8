//! A batch of matrices in memory, as a template sees it: a function from a row and a column to an element.

use crate::ir::Type;
use crate::lower::Place;
use crate::schedule::{Argument, Builder, COLUMN, PART, ROW, Strided, fills};
use crate::size::{Atom, Size};

#[derive(Clone)]
pub struct Matrices {
    pub tensor: (Place, Type),
    is_written: bool,
    start: Size,
    /// Between matrices, rows and columns.
    strides: [Size; 3],
}

impl Matrices {
    pub fn new(tensor: (Place, Type), is_written: bool, layout: &Strided) -> Matrices {
        let strides = [layout.batch_stride.clone(), layout.leading.clone(), Size::ONE];
        let matrices = Matrices { tensor, is_written, start: layout.start.clone(), strides };
        if layout.transposed { matrices.transposed() } else { matrices }
    }

    pub fn transposed(mut self) -> Matrices {
        self.strides.swap(1, 2);
        self
    }

    /// The matrices with their `rows` rows in reverse.
    pub fn upside_down(&self, rows: &Size) -> Matrices {
        let mut flipped = self.corner(&(rows - 1), &Size::ZERO);
        flipped.strides[1] = &self.strides[1] * -1;
        flipped
    }

    /// What lies from `row` down and from `column` to the right.
    pub fn corner(&self, row: &Size, column: &Size) -> Matrices {
        Matrices { start: &self.start + row * &self.strides[1] + column * &self.strides[2], ..self.clone() }
    }

    /// What the `matrices` template declares a function for each of.
    pub fn named<const N: usize>(builder: &mut Builder<'_>, all: [(&str, &Matrices); N]) -> Argument {
        let record = |(name, it): (&str, &Matrices)| {
            let (place, ty) = &it.tensor;
            let tensor = if it.is_written { builder.writes(*place, ty) } else { builder.reads(*place, ty) };
            let along = |(var, stride): (_, &Size)| Size::from(Atom::Index(var, ty.shape.elements())) * stride;
            let offset = [PART, ROW, COLUMN].into_iter().zip(&it.strides).map(along).sum::<Size>() + &it.start;
            fills! { name, tensor, offset }
        };
        all.into_iter().map(record).collect()
    }
}
