//! Batches of matrices with aligned rows, which TMA and `cp.async` can copy to shared memory a tile at a time.

use crate::dtype::DType;
use crate::ir::{Core, NodeId, Type};
use crate::lower::{Place, PlainLoad};
use crate::patterns::{MatrixLayout, vector_width};
use crate::scalar::{Expr, ValueId, Variable};
use crate::schedule::{
    Builder, COLUMN, INNER, Job, PART, Position, ROW, Slot, Task, Tensor, TensorMap, TensorMapAxis, map, parameters,
};
use crate::size::{Atom, Size};

/// The bytes in a row of a tile. A wider tile is several such chunks, one after another.
pub const LINE_BYTES: u32 = 128;
/// The halves in it.
pub const CHUNK: u32 = LINE_BYTES / 2;
/// What a kernel may lose of its shared memory, to align its tiles for the swizzle.
pub const TILE_ALIGNMENT: u32 = 1024;

parameters! {
    /// Where a template finds matrix `part`.
    pub struct MatrixSource => {
        tensor: Tensor,
        /// The tensor map, if TMA loads it.
        map: Option<Tensor>,
        /// The offset of its first element, in vectors.
        start: Position,
        /// If that comes from the data, this sets it as `offset` instead, for page `inner` if there are pages.
        lookup: Option<Slot>,
        /// The rows in a page.
        page_rows: Option<u32>,
        rows: Size,
        columns: Size,
        row_stride: Size,
    }
}

/// Matrices that a kernel needs.
#[derive(Clone, Debug, PartialEq)]
pub struct MatrixRequest {
    pub node: NodeId,
    /// The element of `node` that is at `ROW` and `COLUMN` of matrix `PART`.
    pub index: Vec<Size>,
    pub dtype: DType,
    pub batch: Size,
    pub rows: Size,
    pub columns: Size,
}

/// Matrices in memory, whose rows are contiguous and aligned.
#[derive(Clone, Debug, PartialEq)]
pub struct AlignedMatrices {
    place: Place,
    ty: Type,
    /// Where matrix `PART` starts.
    start: Size,
    rows: Size,
    pub columns: Size,
    pub row_stride: Size,
    gathered: Option<Gathered>,
}

/// Matrices whose places come from the data: each one's as a whole, or that of each of its pages.
#[derive(Clone, Debug, PartialEq)]
struct Gathered {
    node: NodeId,
    /// The first element of matrix `PART`, or of its page `INNER`.
    first: Vec<Size>,
    page_rows: Option<u32>,
}

impl MatrixRequest {
    /// Where they are, if they lie as they must.
    pub fn find(&self, job: Job<'_>) -> Option<AlignedMatrices> {
        let load = job.fused.lowering(job.fusion).plain_load(self.node, &self.index, self.dtype)?;
        let layout = MatrixLayout::of(&load.offset, (ROW, &self.rows), (COLUMN, &self.columns))?;
        let row_stride = layout.leading_dimension()?.clone();
        let is_legal = load.guard.is_none()
            && layout.has_aligned_rows(&row_stride, vector_width(self.dtype))
            && layout.start.vars().iter().all(|var| *var == PART);
        is_legal.then(|| self.at(load.place, load.ty, layout.start, row_stride))
    }

    /// As [`MatrixRequest::find`], for a kernel that can look up where each matrix is, or each page of up to `most_page_rows`.
    pub fn find_gathered(&self, job: Job<'_>, most_page_rows: u32) -> Option<AlignedMatrices> {
        let powers = (0..u32::BITS - most_page_rows.leading_zeros()).rev().map(|bits| 1 << bits);
        let pages = powers.filter(|&rows: &u32| self.rows.exact_div(&rows.into()).is_some()).map(Some);
        self.find(job).or_else(|| [None].into_iter().chain(pages).find_map(|page_rows| self.find_pages(job, page_rows)))
    }

    fn find_pages(&self, job: Job<'_>, page_rows: Option<u32>) -> Option<AlignedMatrices> {
        let rows = page_rows.map_or_else(|| self.rows.clone(), Size::from);
        let page = page_rows.map_or(Size::ZERO, |_| Size::index(INNER, &self.rows.floor_div(&rows)));
        let index = |row: Size, column: Size| {
            let in_page = |leaf: &Atom| match leaf {
                Atom::Index(ROW, _) => Some(&page * &rows + &row),
                Atom::Index(COLUMN, _) => Some(column.clone()),
                _ => None,
            };
            Vec::from_iter(self.index.iter().map(|at| at.substitute(&in_page)))
        };

        let mut lowering = job.fused.lowering(job.fusion);
        let load = lowering.plain_load(
            self.node,
            &index(Size::index(ROW, &rows), Size::index(COLUMN, &self.columns)),
            self.dtype,
        )?;
        let layout = MatrixLayout::of(&load.offset, (ROW, &rows), (COLUMN, &self.columns))?;
        let row_stride = layout.leading_dimension()?.clone();

        // Only a check of the indices may guard the load, and neither may differ within a page.
        let body = &lowering.body;
        let is_per_page = |expr: &Expr| {
            !matches!(expr, Expr::NonNegative(_))
                && expr.sizes().iter().all(|size| !size.uses(ROW) && !size.uses(COLUMN))
        };
        let are_per_page =
            body.fold(|value, operands| operands.fold(is_per_page(&value.expr), |all, next| all && next));
        let mut data = layout.start.vars().into_iter().filter_map(ValueId::from_var).chain(load.guard);
        let is_legal = data.all(|value| are_per_page[value.index()])
            && layout.has_aligned_rows(&row_stride, vector_width(self.dtype))
            && !layout.start.uses(ROW)
            && !layout.start.uses(COLUMN);
        let gathered = Gathered { node: self.node, first: index(Size::ZERO, Size::ZERO), page_rows };
        is_legal.then(|| AlignedMatrices {
            gathered: Some(gathered),
            ..self.at(load.place, load.ty, Size::ZERO, row_stride)
        })
    }

    /// As [`MatrixRequest::find`], or else the copy that a new task makes in `scratch`.
    pub fn find_or_copy(&self, builder: &Builder<'_>, scratch: Place, tasks: &mut Vec<Task>) -> AlignedMatrices {
        self.find(builder.job)
            .unwrap_or_else(|| self.copy(builder, self.dtype, &[scratch], tasks, |_, value| vec![value]).remove(0))
    }

    /// Adds a task that writes to each of `places` one of the values that `convert` makes of an element, as `dtype`.
    ///
    /// Rows are padded with zeros to whole vectors, and a matrix that the whole batch shares is written once.
    pub fn copy(
        &self,
        builder: &Builder<'_>,
        dtype: DType,
        places: &[Place],
        tasks: &mut Vec<Task>,
        convert: fn(&mut Builder<'_>, ValueId) -> Vec<ValueId>,
    ) -> Vec<AlignedMatrices> {
        let mut probe = builder.restarted().lowering;
        probe.read(self.node, &self.index);
        let is_shared = !probe.body.iter().flat_map(|(_, value)| value.expr.sizes()).any(|size| size.uses(PART));
        let batch = if is_shared { Size::ONE } else { self.batch.clone() };
        let row_stride = self.columns.ceil_div(&vector_width(dtype).into()) * vector_width(dtype);
        let ty = Type { dtype, shape: [&batch, &self.rows, &row_stride].into_iter().collect() };
        let count = ty.shape.elements();
        tasks.push(map::spans(builder.restarted(), &count, &count, |builder, position| {
            let at = ty.shape.unflatten(position);
            // By the numbers of `ROW`, `COLUMN`, `ELEMENT` and `PART`.
            let point = [at[1].clone(), at[2].clone(), Size::ZERO, at[0].clone()];
            let index: Vec<_> = self.index.iter().map(|size| size.at(&point)).collect();
            let value = builder.lowering.read_or_zero(self.node, &index, &[&self.columns - 1 - &at[2]]);
            let values = places.iter().zip(convert(builder, value));
            values.map(|(&place, value)| builder.store(place, &ty, position.clone(), value)).collect()
        }));
        let start = Size::index(PART, &batch) * &self.rows * &row_stride;
        places.iter().map(|&place| self.at(place, ty.clone(), start.clone(), row_stride.clone())).collect()
    }

    fn at(&self, place: Place, ty: Type, start: Size, row_stride: Size) -> AlignedMatrices {
        AlignedMatrices {
            place,
            ty,
            start,
            rows: self.rows.clone(),
            columns: self.columns.clone(),
            row_stride,
            gathered: None,
        }
    }
}

impl AlignedMatrices {
    /// Whether no run ever writes them, so that a kernel may load them before those that it follows have finished.
    pub fn is_frozen(&self, core: &Core) -> bool {
        matches!(self.place, Place::Node(node) if core.is_weight(node))
    }

    /// The load of the first element of vector `COLUMN` of row `ROW`, if the tensor has the whole of a row's last vector.
    pub fn vector(self) -> Option<PlainLoad> {
        let width = Size::from(vector_width(self.ty.dtype));
        self.ty.shape.elements().exact_div(&width)?;
        let row = self.start + Size::index(ROW, &self.rows) * self.row_stride;
        let offset = row + Size::index(COLUMN, &self.columns.ceil_div(&width)) * width;
        Some(PlainLoad { place: self.place, ty: self.ty, offset, guard: None })
    }

    fn page_rows(&self) -> Option<u32> {
        self.gathered.as_ref()?.page_rows
    }

    /// What a template needs to copy them with `cp.async`.
    pub fn source(&self, builder: &mut Builder<'_>) -> MatrixSource {
        let width = Size::from(vector_width(self.ty.dtype));
        let lookup = self.gathered.as_ref().map(|Gathered { node, first, .. }| {
            let load =
                builder.lowering.plain_load(*node, first, self.ty.dtype).expect("any element of a page is a load");
            let located = Slot::new(1).locate(Variable::new("offset"), load.offset.floor_div(&width));
            load.guard.into_iter().fold(located, |slot, guard| slot.assign(Variable::new("inside"), guard))
        });
        MatrixSource {
            tensor: builder.reads(self.place, &self.ty),
            lookup,
            page_rows: self.page_rows(),
            map: None,
            start: Position(self.start.floor_div(&width)),
            rows: self.rows.clone(),
            columns: self.columns.clone(),
            row_stride: self.row_stride.clone(),
        }
    }

    /// What it needs to have TMA copy `box_rows` rows or a page at a time, through a tensor map that is added to `maps`.
    ///
    /// The map's last axis steps by one vector, so any polynomial can say where a matrix starts.
    pub fn tma_source(
        &self,
        builder: &mut Builder<'_>,
        box_rows: u32,
        maps: &mut Vec<TensorMap<Size>>,
    ) -> MatrixSource {
        let source = self.source(builder);
        let width = Size::from(vector_width(self.ty.dtype));
        let element_bytes = self.ty.dtype.bytes() as u32;
        maps.push(TensorMap {
            slot: builder.lowering.reads.get_index_of(&self.place).unwrap_or_default(),
            element_bytes,
            axes: vec![
                TensorMapAxis {
                    extent: self.columns.clone(),
                    stride: Size::ONE,
                    box_extent: LINE_BYTES / element_bytes,
                },
                TensorMapAxis {
                    extent: self.page_rows().map_or_else(|| self.rows.clone(), Size::from),
                    stride: self.row_stride.clone(),
                    box_extent: self.page_rows().unwrap_or(box_rows),
                },
                TensorMapAxis { extent: self.ty.shape.elements().ceil_div(&width), stride: width, box_extent: 1 },
            ],
        });
        MatrixSource { map: Some(Tensor::Map(maps.len() - 1)), ..source }
    }
}
