//! Reading at positions that are known only at run time.

use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::graph::expand::wrong_dtype;
use crate::graph::op::operations;
use crate::graph::{Axis, Tensor};
use crate::ir::{Kind, Pick, View};
use crate::size::{Shape, Size};

operations! {
    impl Tensor {
        /// The slices of `x` along `axis` at `indices`, whose axes take that axis's place. A negative index counts from
        /// the end, and one out of range fails the run.
        Take: pub fn take(x: Tensor<'g>, indices: Tensor<'g>, axis: Axis = 0) { Ok(x.gather([indices], axis)) }

        /// NumPy's `x[i, j, ...]`: `Take` with a list of `indices` for consecutive axes from `axis` on. They broadcast
        /// with each other.
        Gather: pub fn gather(x: Tensor<'g>, indices: Vec<Tensor<'g>>, axis: Axis = 0) {
            Ok(Places::listed(x, &indices, axis)?.read(x))
        }

        /// One element of `x` for each of `indices`, which gives its position along `axis`. The two have the same
        /// number of axes, and the others broadcast. This is PyTorch's `gather`.
        TakeAlongAxis: pub fn take_along_axis(x: Tensor<'g>, indices: Tensor<'g>, axis: Axis = -1) {
            let axis = axis.of(&x.extents())?;
            let places = Places::along(x, indices, axis)?;
            Ok(places.read(x.stretch(&places.shape.with(axis, x.dim(axis).into()))))
        }

        /// The row of `table` for each of `ids`.
        Embedding: pub fn embedding(table: Tensor<'g>, ids: Tensor<'g>) {
            if table.rank() != 2 {
                let error = Error::new(format!("an embedding table needs two axes, but this is {table:?}"));
                return Err(error.help("the table comes first, and then the ids"));
            }
            Ok(table.take(ids, 0))
        }

        /// `length` elements along `axis`, from a `start` that is an integer tensor: a scalar, or one for each position
        /// along the first axes of `x`. A negative one counts from the end. The run fails if they are not all there.
        ReadSlice: pub fn read_slice(x: Tensor<'g>, axis: Axis, start: Tensor<'g>, length: Size) {
            Ok(Places::run(x, axis, start, length)?.read(x))
        }

        /// A new last axis of size `classes`, with 1 at each label and 0 elsewhere. A label outside `0..classes` gives
        /// only zeros.
        OneHot: pub fn one_hot(labels: Tensor<'g>, classes: Size, dtype: DType = F32) {
            let classes = labels.graph.iota(&[classes].into(), |index| index[0].clone());
            Ok(as_indices(labels)?.unsqueeze(-1).eq(classes).cast(dtype))
        }
    }
}

/// Elements of a table, as a gather reads them and a scatter writes them.
pub(super) struct Places<'g> {
    /// The shape in which they are laid out.
    pub shape: Shape,
    pub picks: Vec<Pick>,
    /// `I64`, and of that shape.
    pub indices: Vec<Tensor<'g>>,
}

impl<'g> Places<'g> {
    /// The slices of `x` at `indices`, which are for consecutive axes from `axis` on.
    pub fn listed(x: Tensor<'g>, indices: &[Tensor<'g>], axis: Axis) -> Result<Places<'g>> {
        let table = x.extents();
        let first = axis.of(&table)?;
        let end = first + indices.len();
        if indices.is_empty() || end > table.len() {
            let error = Error::new(format!("cannot index {table} from axis {first} with {} tensors", indices.len()));
            return Err(error.help(format!("give from 1 to {} index tensors", table.len() - first)));
        }
        let added = x.graph.common_shape(indices)?;
        let shape = Shape::from([&table[..first], &added, &table[end..]].concat());
        let spread = View::new(shape.clone(), |index| index[first..first + added.len()].to_vec());
        let after = (first + added.len()..shape.len()).map(Pick::Axis);
        let picks = (0..first).map(Pick::Axis).chain(indices.iter().map(|_| Pick::Index)).chain(after).collect();
        let indices = indices.iter().map(|&index| Ok(as_indices(index)?.stretch(&added).view(spread.clone())));
        Ok(Places { shape, picks, indices: indices.collect::<Result<_>>()? })
    }

    /// An element for each of `indices`, which is its position along `axis`. The other axes broadcast with those of `x`.
    pub fn along(x: Tensor<'g>, indices: Tensor<'g>, axis: usize) -> Result<Places<'g>> {
        let table = x.extents();
        let wanted = indices.extents();
        let error = || {
            Error::new(format!("cannot index axis {axis} of {table} with {wanted}"))
                .help("the indices need as many axes as the tensor, and the other sizes must broadcast")
        };
        if wanted.len() != table.len() {
            return Err(error());
        }
        let shape = x.graph.broadcast_shapes(&table.with(axis, Size::ONE), &wanted, |_, _| error())?;
        let picks = (0..table.len()).map(|other| if other == axis { Pick::Index } else { Pick::Axis(other) }).collect();
        Ok(Places { picks, indices: vec![as_indices(indices)?.stretch(&shape)], shape })
    }

    /// `length` consecutive slices along `axis`, from `start`. No place is among them twice.
    pub fn run(x: Tensor<'g>, axis: Axis, start: Tensor<'g>, length: Size) -> Result<Places<'g>> {
        let g = x.graph;
        let table = x.extents();
        let axis = axis.of(&table)?;
        let error = || {
            Error::new(format!("a slice along axis {axis} of {table} cannot start at {start:?}"))
                .help("the start must be a scalar, or match the first of the axes before that one")
        };
        let leading = table[..axis].get(..start.rank()).ok_or_else(error)?;
        let start = as_indices(start)?.conform(&leading.into(), error)?;
        g.require_at_most(&length, &table[axis], || {
            Error::new(format!("a slice of {length} elements does not fit in axis {axis} of {table}"))
        })?;
        // A start before the first element stays as it is, and so out of range.
        let from_end = start + g.size_value(DType::I64, &table[axis]);
        let start = (start.lt(0) & from_end.ge(0)).select(from_end, start);

        let shape = table.with(axis, length);
        let starts = start.view(View::new(shape.clone(), |index| index[..leading.len()].to_vec()));
        let indices = starts + g.iota(&shape, |index| index[axis].clone());
        g.check()?;
        Places::along(x, indices, axis)
    }

    /// What `table` holds there.
    pub fn read(&self, table: Tensor<'g>) -> Tensor<'g> {
        table.graph.node(Kind::Gather(self.picks.clone()), &[&[table], &self.indices[..]].concat())
    }
}

/// Integers of any width as the `I64` that a gather takes.
pub(super) fn as_indices(indices: Tensor<'_>) -> Result<Tensor<'_>> {
    match indices.dtype() {
        // A huge index must stay out of range rather than wrap to a negative one.
        DType::U64 => Ok(indices.minimum(i64::MAX).cast(DType::I64)),
        dtype if dtype.is_integer() => Ok(indices.cast(DType::I64)),
        _ => Err(wrong_dtype("indexing", indices, "integers", DType::I64)),
    }
}
