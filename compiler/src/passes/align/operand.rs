//! An operand of a matmul as one view of a tensor in memory, and the ways to pad such a view.

use crate::cost::Alignment;
use crate::ir::{Core, Kind, NodeId, Type, View};
use crate::patterns::{MatrixLayout, vector_start, vector_width};
use crate::size::{Shape, Size, Var};

#[derive(Clone)]
pub struct ViewedOperand {
    /// The tensor in memory.
    pub base: NodeId,
    /// Its type.
    pub stored: Type,
    pub view: View,
    pub is_right: bool,
}

impl ViewedOperand {
    /// `node` as one view of a tensor in memory.
    pub fn of(core: &Core, node: NodeId, is_right: bool) -> Option<ViewedOperand> {
        let mut base = node;
        let mut view = None::<View>;
        while let Kind::View(inner) = &core[base].kind {
            view = Some(view.map_or(Some(inner.clone()), |outer| outer.after(inner))?);
            base = core[base].args[0];
        }
        if matches!(core[base].kind, Kind::Fill(..) | Kind::Iota(..)) {
            return None;
        }
        let stored = core[base].ty.clone();
        let view = view.unwrap_or_else(|| View::new(stored.shape.clone(), |index| index));
        Some(ViewedOperand { base, stored, view, is_right })
    }

    pub fn vector_width(&self) -> i64 {
        vector_width(self.stored.dtype).into()
    }

    /// The axis that the matmul sums over.
    pub fn inner(&self) -> usize {
        self.view.shape.len() - 1 - usize::from(self.is_right)
    }

    /// The other axis of its matrices.
    pub fn outer(&self) -> usize {
        self.view.shape.len() - 2 + usize::from(self.is_right)
    }

    fn offset(&self) -> Size {
        self.stored.shape.flatten(&self.view.index)
    }

    /// Its layout wherever the mask holds, with the inner axis as the columns. Windows and the like have none.
    pub fn layout(&self) -> Option<MatrixLayout> {
        let axis = |axis: usize| (Var::new(axis), &self.view.shape[axis]);
        MatrixLayout::of(&self.offset(), axis(self.outer()), axis(self.inner()))
    }

    /// The axis of its matrices that has a stride of 1, if there is one.
    pub fn contiguous_axis(&self) -> Option<usize> {
        match self.layout()? {
            layout if layout.columns.stride == 1 => Some(self.inner()),
            layout => (layout.rows.stride == 1).then(|| self.outer()),
        }
    }

    /// How it lies for the tensor cores. If the load `zero_fills` the end of the inner axis, that may end within a vector.
    pub fn alignment(&self, zero_fills: bool) -> Alignment {
        let width = vector_width(self.stored.dtype);
        let has_aligned_rows = self.layout().is_some_and(|layout| {
            let is_along_inner = layout.columns.stride == 1;
            let ends_well = zero_fills || !is_along_inner || layout.columns.extent.exact_div(&width.into()).is_some();
            let layout = if is_along_inner { layout } else { layout.transposed() };
            ends_well && layout.has_aligned_rows(&layout.rows.stride, width)
        });
        match () {
            _ if has_aligned_rows && self.view.mask.is_empty() => Alignment::Rows,
            _ if self.has_vectors(self.inner()) || self.has_vectors(self.outer()) => Alignment::Vectors,
            _ => Alignment::Elements,
        }
    }

    /// Whether each vector along `axis` is contiguous, aligned, and either all inside the mask or all outside.
    fn has_vectors(&self, axis: usize) -> bool {
        let width = vector_width(self.stored.dtype);
        let Some(vectors) = self.view.shape[axis].exact_div(&width.into()) else { return false };
        let mut index = self.view.shape.indices();
        let element = Var::new(index.len());
        index[axis] = Size::index(Var::new(axis), &vectors) * width + Size::index(element, &width.into());
        vector_start(&self.offset().at(&index), element, width).is_some()
            && self.view.mask.iter().all(|condition| !condition.at(&index).floor_div(&width.into()).uses(element))
    }

    /// Whether `axis` is the whole of the base's last axis, and nothing else depends on it.
    pub fn ends_along(&self, axis: usize) -> bool {
        ends_along(&self.view, &self.stored.shape, axis)
    }
}

/// Whether `axis` of `view` is the whole last axis of `viewed`, and nothing else in the view depends on it.
pub fn ends_along(view: &View, viewed: &Shape, axis: usize) -> bool {
    let Some((last, others)) = view.index.split_last() else { return false };
    let var = Var::new(axis);
    viewed.last() == Some(&view.shape[axis])
        && *last == Size::index(var, &view.shape[axis])
        && !others.iter().chain(&view.mask).any(|size| size.uses(var))
}

/// `view` with `length` elements along `axis`. The new ones follow the same rule, so the argument must have them.
pub fn extended(view: &View, axis: usize, length: i64) -> View {
    let shape = view.shape.with(axis, length.into());
    let index = shape.indices();
    reindexed(view, shape, &index, None)
}

/// `view` with zeros after each `run` of elements along `axis`, which make it `length` long.
pub fn with_padded_runs(view: &View, axis: usize, run: i64, length: i64) -> View {
    if run == length {
        return view.clone();
    }
    let shape = view.shape.with(axis, view.shape[axis].floor_div(&run.into()) * length);
    let mut index = shape.indices();
    let (runs, within) = index[axis].div_mod(&length.into());
    index[axis] = runs * run + &within;
    reindexed(view, shape, &index, Some(-within + (run - 1)))
}

/// The view of `shape` that reads `view` at `index`, where any `condition` is at least 0.
fn reindexed(view: &View, shape: Shape, index: &[Size], condition: Option<Size>) -> View {
    let moved = |sizes: &[Size]| Vec::from_iter(sizes.iter().map(|size| size.at(index)));
    View::masked(shape, moved(&view.index), moved(&view.mask).into_iter().chain(condition).collect())
}
