//! An operand of a product as one view of a tensor in memory, and how that lies.

use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Core, Kind, NodeId, OriginId, Type, View};
use crate::scalar::Func;
use crate::size::{Shape, Size, Var};

/// How an operand lies in memory, from the quickest to fetch.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lie {
    /// In aligned rows, a stride apart.
    Rows,
    /// In aligned vectors, each wherever it is.
    Vectors,
    /// In single elements.
    Elements,
}

#[derive(Clone)]
pub struct Operand {
    /// The tensor in memory.
    pub base: NodeId,
    /// Its type.
    pub from: Type,
    pub view: View,
    pub is_right: bool,
}

impl Operand {
    /// `node` as a view of a tensor of `dtype`, which it may also widen.
    pub fn of(core: &Core, node: NodeId, dtype: DType, is_right: bool) -> Option<Operand> {
        let (mut base, mut view) = (node, None::<View>);
        loop {
            match (&core[base].kind, &view) {
                (Kind::Fill(..) | Kind::Iota(..), _) => return None,
                (Kind::View(inner), None) => view = Some(inner.clone()),
                (Kind::View(inner), Some(outer)) => view = Some(outer.after(inner)?),
                _ if core[base].ty.dtype == dtype => break,
                _ => {}
            }
            base = core[base].args[0];
        }
        let from = core[base].ty.clone();
        Some(Operand { base, view: view.unwrap_or_else(|| View::new(from.shape.clone(), |at| at)), from, is_right })
    }

    /// Adds it to `core`, where its base is `base`, as a tensor of `dtype`.
    pub fn add(&self, core: &mut Core, base: NodeId, dtype: DType, origin: OriginId) -> Result<NodeId> {
        let viewed = core.add(Kind::View(self.view.clone()), &[base], origin)?;
        if dtype == self.from.dtype { Ok(viewed) } else { core.add(Kind::Map(Func::Cast(dtype)), &[viewed], origin) }
    }

    /// The elements in a vector.
    pub fn lanes(&self) -> i64 {
        16 / self.from.dtype.bytes() as i64
    }

    /// The axis that the product sums over.
    pub fn inner(&self) -> usize {
        self.view.shape.len() - 1 - usize::from(self.is_right)
    }

    /// The other axis of its matrices.
    pub fn outer(&self) -> usize {
        self.view.shape.len() - 2 + usize::from(self.is_right)
    }

    /// The start and the stride of each axis of a matrix, inner first, if they have strides wherever the mask holds.
    fn strides(&self) -> Option<(Size, [Size; 2])> {
        let (rest, inner) = self.from.shape.flatten(&self.view.index).split_off(Var::new(self.inner()))?;
        let (start, outer) = rest.split_off(Var::new(self.outer()))?;
        (inner.vars().is_empty() && outer.vars().is_empty()).then_some((start, [inner, outer]))
    }

    /// Whether it is a stack of matrices, perhaps with padding, rather than windows or the like.
    pub fn is_strided(&self) -> bool {
        self.strides().is_some()
    }

    /// The axis of its matrices along which elements are adjacent, if it is strided and there is one.
    pub fn adjacent(&self) -> Option<usize> {
        let (_, strides) = self.strides()?;
        [self.inner(), self.outer()].into_iter().zip(strides).find(|(_, stride)| *stride == 1).map(|(axis, _)| axis)
    }

    /// How it lies for the tensor cores. If the fetch `fills` the end of the inner axis with zeros, that may be ragged.
    pub fn lie(&self, fills: bool) -> Lie {
        let is_whole = |size: &Size| size.exact_div(&self.lanes().into()).is_some();
        if let (Some((start, strides)), Some(axis), []) = (self.strides(), self.adjacent(), &self.view.mask[..]) {
            let is_inner = axis == self.inner();
            let is_even = fills || !is_inner || is_whole(&self.view.shape[axis]);
            if is_even && is_whole(&start) && is_whole(&strides[usize::from(is_inner)]) {
                return Lie::Rows;
            }
        }
        if self.has_vectors(self.inner()) || self.has_vectors(self.outer()) { Lie::Vectors } else { Lie::Elements }
    }

    /// Whether each vector along `axis` is adjacent, aligned, and either all inside the mask or all outside.
    fn has_vectors(&self, axis: usize) -> bool {
        let (lanes, mut index) = (Size::from(self.lanes()), self.view.shape.indices());
        let Some(vectors) = self.view.shape[axis].exact_div(&lanes) else { return false };
        let lane = Var::new(index.len());
        index[axis] = Size::index(Var::new(axis), &vectors) * &lanes + Size::index(lane, &lanes);
        let offset = self.from.shape.flatten(&self.view.index).at(&index).split_off(lane);
        offset.is_some_and(|(start, step)| step == 1 && start.exact_div(&lanes).is_some())
            && self.view.mask.iter().all(|condition| !condition.at(&index).floor_div(&lanes).uses(lane))
    }

    /// Whether `axis` is the whole of the base's last axis, and nothing else depends on it.
    pub fn ends_along(&self, axis: usize) -> bool {
        ends_along(&self.view, &self.from.shape, axis)
    }
}

/// Whether `axis` of `view` is the whole last axis of `from`, and nothing else in the view depends on it.
pub fn ends_along(view: &View, from: &Shape, axis: usize) -> bool {
    let (var, Some((last, others))) = (Var::new(axis), view.index.split_last()) else { return false };
    from.last() == Some(&view.shape[axis])
        && *last == Size::index(var, &view.shape[axis])
        && !others.iter().chain(&view.mask).any(|it| it.uses(var))
}

/// `view` with `length` elements along `axis`. The new ones follow the same rule, so the argument must have them.
pub fn extended(view: &View, axis: usize, length: i64) -> View {
    regrouped(view, axis, length.into(), |at| (at, None))
}

/// `view` with zeros after each `run` of elements along `axis`, which make it `length` long.
pub fn with_padded_runs(view: &View, axis: usize, run: i64, length: i64) -> View {
    if run == length {
        return view.clone();
    }
    regrouped(view, axis, view.shape[axis].floor_div(&run.into()) * length, |at| {
        let (runs, within) = at.div_mod(&length.into());
        (runs * run + &within, Some(-within + (run - 1)))
    })
}

/// `view` with a new `extent` along `axis`, where `locate` gives the old position and the condition for there being one.
fn regrouped(view: &View, axis: usize, extent: Size, locate: impl FnOnce(Size) -> (Size, Option<Size>)) -> View {
    let shape = view.shape.with(axis, extent);
    let mut index = shape.indices();
    let inside;
    (index[axis], inside) = locate(index[axis].clone());
    let moved = |sizes: &[Size]| Vec::from_iter(sizes.iter().map(|size| size.at(&index)));
    View::masked(shape, moved(&view.index), moved(&view.mask).into_iter().chain(inside).collect())
}
