//! Stacks of matrices, as the tensor-core kernels copy them to shared memory.

use crate::dtype::DType;
use crate::ir::{Core, NodeId, Type};
use crate::lower::{Lowering, Place};
use crate::scalar::{Expr, Func, Load, ValueId};
use crate::schedule::{Arguments, Builder, COLUMN, PART, Position, ROW, Task, TensorMap, fills, map};
use crate::size::{Shape, Size};

/// The halves in a row of a tile, which is 128 bytes long. A wider tile is several such, one after another.
pub const CHUNK: u32 = 64;

/// The elements in the 16 bytes that every row must be aligned to. A row of a tile has eight such vectors.
pub fn vector_width(dtype: DType) -> u32 {
    16 / dtype.bytes() as u32
}

/// A stack of matrices in memory, whose rows are aligned and have adjacent elements.
#[derive(Clone, Debug, PartialEq)]
pub struct Stack {
    place: Place,
    ty: Type,
    /// The matrices, their rows and their columns.
    pub extents: [Size; 3],
    /// Where matrix `PART` starts.
    start: Size,
    row_stride: Size,
}

/// The load of an element of `dtype` that `value` is, or is the widening of.
pub fn plain_load<'a>(lowering: &'a Lowering<'_>, mut value: ValueId, dtype: DType) -> Option<&'a Load> {
    if let Expr::Apply(Func::Cast(DType::F32), from) = &lowering.body[value].expr {
        value = from[0];
    }
    let Expr::Load(load) = &lowering.body[value].expr else { return None };
    (lowering.body[value].dtype == dtype && lowering.reads[load.slot].dtype == dtype).then_some(load)
}

impl Stack {
    /// Whether no run ever writes it, so that a kernel may fetch it before those that it follows have finished.
    pub fn is_frozen(&self, core: &Core) -> bool {
        matches!(self.place, Place::Node(node) if core.is_weight(node))
    }

    /// The elements of `node` at `index`, which is in terms of `PART`, `ROW` and `COLUMN` of `extents`, if they lie as a
    /// stack must.
    pub fn find(
        mut builder: Builder<'_>,
        (node, index): (NodeId, &[Size]),
        dtype: DType,
        extents: &[Size; 3],
    ) -> Option<Stack> {
        let value = builder.lowering.read(node, index);
        let Load { slot, offset, guard: None } = plain_load(&builder.lowering, value, dtype)? else { return None };
        let ([_, rows, columns], (rest, step)) = (extents, offset.split_off(COLUMN)?);
        let (start, row_stride) = rest.split_off(ROW)?;
        let row_stride = if *rows == 1 { columns.clone() } else { row_stride };
        let is_aligned = [&start, &row_stride].iter().all(|it| it.exact_div(&vector_width(dtype).into()).is_some());
        let is_regular = row_stride.vars().is_empty() && start.vars().iter().all(|var| *var == PART);
        let (place, ty) = builder.lowering.reads.get_index(*slot)?;
        let stack = Stack { place: *place, ty: ty.clone(), extents: extents.clone(), start, row_stride };
        (step == 1 && is_aligned && is_regular && columns.at_most(&stack.row_stride)).then_some(stack)
    }

    /// As [`Stack::find`], or else the stack that a new task copies to `scratch`.
    pub fn of(
        builder: Builder<'_>,
        (node, index): (NodeId, &[Size]),
        (dtype, extents): (DType, [Size; 3]),
        scratch: Place,
        tasks: &mut Vec<Task>,
    ) -> Stack {
        let [_, rows, columns] = &extents;
        Stack::find(builder.restarted(), (node, index), dtype, &extents).unwrap_or_else(|| {
            let ty = Type { dtype, shape: Shape::from(extents.clone()) };
            let count = ty.shape.elements();
            tasks.push(map::spans(builder.restarted(), &count, &count, |builder, position| {
                let at = ty.shape.unflatten(position);
                let point = [at[1].clone(), at[2].clone(), Size::ZERO, at[0].clone()];
                let value = builder.lowering.read(node, &index.iter().map(|it| it.at(&point)).collect::<Vec<_>>());
                vec![builder.store(scratch, &ty, position.clone(), value)]
            }));
            let start = Size::index(PART, &extents[0]) * rows * columns;
            Stack { place: scratch, ty, row_stride: columns.clone(), start, extents: extents.clone() }
        })
    }

    /// Its tensor, and where vector `COLUMN` of row `ROW` starts, if the tensor has the whole of a row's last vector.
    pub fn vector(&self, builder: &mut Builder<'_>) -> Option<(crate::schedule::Tensor, Size)> {
        let ([_, rows, columns], vector_width) = (&self.extents, Size::from(vector_width(self.ty.dtype)));
        self.ty.shape.elements().exact_div(&vector_width)?;
        let within = Size::index(ROW, rows) * &self.row_stride
            + Size::index(COLUMN, &columns.ceil_div(&vector_width)) * vector_width;
        Some((builder.reads(self.place, &self.ty), &self.start + within))
    }

    /// The bytes of `rows` of it in shared memory.
    pub fn tile_bytes(width: u32, rows: u32) -> u32 {
        width.next_multiple_of(CHUNK) * rows * 2
    }

    /// What `copy_tile` needs to copy `rows` rows of matrix `part`. With `maps`, the copy engine does it.
    ///
    /// A map's last axis steps by 16 bytes, so any polynomial can say where a matrix starts.
    pub fn source(&self, builder: &mut Builder<'_>, rows: u32, maps: Option<&mut Vec<TensorMap<Size>>>) -> Arguments {
        let (tensor, [_, height, width]) = (builder.reads(self.place, &self.ty), &self.extents);
        let vector_width = vector_width(self.ty.dtype);
        let map = maps.map(|maps| {
            let starts = self.ty.shape.elements().ceil_div(&vector_width.into());
            let axes = vec![
                (width.clone(), Size::ONE, 8 * vector_width),
                (height.clone(), self.row_stride.clone(), rows),
                (starts, vector_width.into(), 1),
            ];
            let slot = builder.lowering.reads.get_index_of(&self.place).unwrap_or_default();
            maps.push(TensorMap {
                slot,
                element_bytes: 16 / vector_width,
                axes: axes
                    .into_iter()
                    .map(|(extent, stride, box_extent)| crate::schedule::TensorMapAxis { extent, stride, box_extent })
                    .collect(),
            });
            format!("map{}", maps.len() - 1)
        });
        fills! {
            tensor, rows, height, width,
            map: map.unwrap_or_default(),
            start: Position(self.start.floor_div(&vector_width.into())),
            row_stride: &self.row_stride,
        }
    }
}
