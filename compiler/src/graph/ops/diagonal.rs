//! The diagonals and triangles of matrices. Diagonal `offset` holds the elements `[i, i + offset]`.

use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::graph::expand::without;
use crate::graph::op::operations;
use crate::graph::{Axes, Axis, Graph, Tensor};
use crate::ir::View;
use crate::limits::ELEMENTS;
use crate::size::{Shape, Size};

operations! {
    impl Tensor {
        /// The elements `[i, i + offset]` of two axes, along a new last axis that takes their place. In Rust,
        /// `x.diagonal()` or `x.diagonal_with(offset, first, second)`.
        Diagonal: fn new_diagonal(x: Tensor<'g>, offset: Size = 0, first: Axis = -2, second: Axis = -1) {
            let shape = x.extents();
            let axes = Axes::from([first, second]).of(&shape)?;
            let starts = corner(&offset);
            let length = (&shape[axes[0]] - &starts[0]).minimum(&(&shape[axes[1]] - &starts[1]));
            let result = without(&shape, &axes).into_iter().chain([length.maximum(&Size::ZERO)]).collect();
            Ok(x.view(View::new(result, |index| {
                let along = &index[index.len() - 1];
                let mut others = index.iter().cloned();
                let at = |axis| match axes.iter().position(|named| *named == axis) {
                    Some(which) => along + &starts[which],
                    None => others.next().unwrap_or_default(),
                };
                (0..shape.len()).map(at).collect()
            })))
        }

        /// The sum of a diagonal. In Rust, `x.trace()` or `x.trace_with(offset, first, second)`.
        Trace: fn new_trace(x: Tensor<'g>, offset: Size = 0, first: Axis = -2, second: Axis = -1) {
            Ok(x.new_diagonal(offset, first, second).sum(-1))
        }

        /// Square matrices of zeros, with the last axis of `x` on diagonal `offset`.
        DiagEmbed: pub fn diag_embed(x: Tensor<'g>, offset: Size = 0) {
            let shape = x.extents();
            let last = Axis(-1).of(&shape)?;
            let [top, left] = corner(&offset);
            let side = &shape[last] + &top + &left;
            let by_row = x.pad(-1, top, left).unsqueeze(-1);
            Ok(x.graph.distances([&side, &side], &offset).eq(0).select(by_row, 0))
        }

        /// NumPy's `diag`: `DiagEmbed` of a vector, and `Diagonal` of a matrix. In Rust, `x.diag()` has no offset.
        Diag: fn new_diag(x: Tensor<'g>, offset: Size = 0) {
            match x.rank() {
                1 => Ok(x.diag_embed(offset)),
                2 => Ok(x.new_diagonal(offset, 0, 1)),
                _ => Err(Error::new(format!("diag needs a vector or a matrix, but was given {x:?}"))
                    .help("`diag_embed` and `diagonal` take batches")),
            }
        }

        /// Zeroes the elements below diagonal `offset` of the last two axes.
        Triu: pub fn triu(x: Tensor<'g>, offset: Size = 0) { Ok(distances_in(x, &offset)?.le(0).select(x, 0)) }

        /// Zeroes the elements above diagonal `offset` of the last two axes.
        Tril: pub fn tril(x: Tensor<'g>, offset: Size = 0) { Ok(distances_in(x, &offset)?.ge(0).select(x, 0)) }
    }

    impl Graph {
        /// The `n` by `n` identity matrix, or one with other `columns` or with its ones on diagonal `offset`. In Rust,
        /// `g.eye(dtype, n)` or `g.eye_with(dtype, n, columns, offset)`.
        Eye: fn new_eye(g, dtype: DType, n: Size, columns: Option<Size> = None, offset: Size = 0) {
            Ok(g.distances([&n, columns.as_ref().unwrap_or(&n)], &offset).eq(0).cast(dtype))
        }
    }
}

impl<'g> Tensor<'g> {
    /// The main diagonal of the last two axes.
    #[track_caller]
    pub fn diagonal(self) -> Tensor<'g> {
        self.new_diagonal(0, -2, -1)
    }

    /// The elements `[i, i + offset]` of the axes `first` and `second`, along a new last axis.
    #[track_caller]
    pub fn diagonal_with(self, offset: impl Into<Size>, first: impl Into<Axis>, second: impl Into<Axis>) -> Tensor<'g> {
        self.new_diagonal(offset, first, second)
    }

    /// The sum of the main diagonal of the last two axes.
    #[track_caller]
    pub fn trace(self) -> Tensor<'g> {
        self.new_trace(0, -2, -1)
    }

    /// The sum of the elements `[i, i + offset]` of the axes `first` and `second`.
    #[track_caller]
    pub fn trace_with(self, offset: impl Into<Size>, first: impl Into<Axis>, second: impl Into<Axis>) -> Tensor<'g> {
        self.new_trace(offset, first, second)
    }

    /// The diagonal matrix of a vector, or the diagonal of a matrix.
    #[track_caller]
    pub fn diag(self) -> Tensor<'g> {
        self.new_diag(0)
    }
}

impl Graph {
    /// The `n` by `n` identity matrix.
    #[track_caller]
    pub fn eye(&self, dtype: DType, n: impl Into<Size>) -> Tensor<'_> {
        self.new_eye(dtype, n, None, 0)
    }

    /// A matrix with ones at `[i, i + offset]` and zeros elsewhere.
    #[track_caller]
    pub fn eye_with(
        &self,
        dtype: DType,
        rows: impl Into<Size>,
        columns: impl Into<Size>,
        offset: impl Into<Size>,
    ) -> Tensor<'_> {
        self.new_eye(dtype, rows, columns.into(), offset)
    }

    /// How far each element of a matrix is below diagonal `offset`.
    fn distances(&self, matrix: [&Size; 2], offset: &Size) -> Tensor<'_> {
        // No matrix reaches further, and the distances from a diagonal near the ends of `I64` would wrap.
        let reach = ELEMENTS.most as i64;
        let offset = offset.as_constant().map_or(offset.clone(), |offset| offset.clamp(-reach, reach).into());
        self.iota(&Shape::from(matrix), |index| &index[0] - &index[1] + offset)
    }
}

/// The row and the column at which diagonal `offset` starts.
fn corner(offset: &Size) -> [Size; 2] {
    [-offset.clone(), offset.clone()].map(|start| start.maximum(&Size::ZERO))
}

fn distances_in<'g>(x: Tensor<'g>, offset: &Size) -> Result<Tensor<'g>> {
    match &x.extents()[..] {
        [.., rows, columns] => Ok(x.graph.distances([rows, columns], offset)),
        _ => Err(Error::new(format!("a triangle needs two axes, but this is {x:?}")).help("`unsqueeze` adds one")),
    }
}
