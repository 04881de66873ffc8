//! Views: reshapes, transposes, broadcasts, slices and padding as one kind of index map.

use std::collections::BTreeSet;
use std::fmt;

use crate::size::{Shape, Size, Var};

/// The heaviest index arithmetic that merging two views may produce. It keeps a long chain from growing without bound.
const MAX_WEIGHT: usize = 96;

/// A tensor whose element at `i` is its argument's element at `index(i)`, or 0 where `mask(i)` fails.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct View {
    /// The shape of the result.
    pub shape: Shape,
    /// For each axis of the argument, a polynomial of [`Shape::indices`]. It is in range wherever the mask holds.
    pub index: Vec<Size>,
    /// Polynomials of the same indices, which must all be at least 0.
    pub mask: Vec<Size>,
}

impl View {
    /// The view of `shape` that reads its argument at `index`, which is given the result's indices.
    pub fn new(shape: Shape, index: impl FnOnce(Vec<Size>) -> Vec<Size>) -> View {
        View { index: index(shape.indices()), shape, mask: Vec::new() }
    }

    /// A view with a mask, from which conditions that always hold are dropped.
    pub fn masked(shape: Shape, index: Vec<Size>, mut mask: Vec<Size>) -> View {
        mask.retain(|condition| !condition.is_nonnegative());
        mask.sort();
        mask.dedup();
        View { shape, index, mask }
    }

    /// Whether it repeats its argument along some axis.
    pub fn broadcasts(&self) -> bool {
        let is_read = |axis: usize| self.index.iter().any(|index| index.uses(Var::new(axis)));
        self.shape.iter().enumerate().any(|(axis, extent)| *extent != Size::ONE && !is_read(axis))
    }

    /// The elements of `from` in the same order, in the shape `to`.
    pub fn reshape(from: &Shape, to: Shape) -> View {
        View::new(to.clone(), |index| from.unflatten(&to.flatten(&index)))
    }

    /// The view whose axis `k` is axis `axes[k]` of `from`.
    pub fn permute(from: &Shape, axes: &[usize]) -> View {
        View::new(from.select(axes), |index| {
            let mut source = vec![Size::ZERO; from.len()];
            axes.iter().zip(index).for_each(|(&axis, at)| source[axis] = at);
            source
        })
    }

    /// NumPy's broadcast of `from` to `to`. Where the sizes are spelled differently, the argument's must turn out to
    /// be the same or 1.
    pub fn broadcast(from: &Shape, to: Shape) -> View {
        let along =
            |(size, (target, at)): (&Size, (&Size, Size))| if size == target { at } else { at.minimum(&(size - 1)) };
        let added = to.len().saturating_sub(from.len());
        View::new(to.clone(), |index| from.iter().zip(to.iter().zip(index).skip(added)).map(along).collect())
    }

    /// `length` elements along `axis`, from `start` in steps of `step`.
    pub fn slice(from: &Shape, axis: usize, start: &Size, length: Size, step: i64) -> View {
        View::new(from.with(axis, length), |mut index| {
            index[axis] = &index[axis] * step + start;
            index
        })
    }

    /// The argument with `before` and `after` zeros along `axis`.
    pub fn pad(from: &Shape, axis: usize, before: &Size, after: &Size) -> View {
        let View { shape, index, .. } = View::slice(from, axis, &-before.clone(), before + &from[axis] + after, 1);
        let mask = vec![index[axis].clone(), &from[axis] - 1 - &index[axis]];
        View::masked(shape, index, mask)
    }

    /// Whether the view leaves an argument of shape `from` as it is.
    pub fn is_identity(&self, from: &Shape) -> bool {
        self.shape == *from && self.mask.is_empty() && self.index == from.indices()
    }

    /// Whether the view has all the elements of an argument of shape `from`, in the same order.
    pub fn is_reshape_of(&self, from: &Shape) -> bool {
        self.mask.is_empty()
            && from.elements() == self.shape.elements()
            && from.flatten(&self.index) == self.shape.flatten(&self.shape.indices())
    }

    /// This view of `inner`'s result as one view of `inner`'s argument, unless its arithmetic would be too heavy.
    pub fn after(&self, inner: &View) -> Option<View> {
        let index = inner.index.iter().map(|at| self.composed(at)).collect();
        let mask = inner.mask.iter().map(|condition| condition.at(&self.index)).chain(self.mask.iter().cloned());
        let merged = View::masked(self.shape.clone(), index, mask.collect());
        (merged.weight() <= MAX_WEIGHT).then_some(merged)
    }

    /// `outer` at this view's index, wherever the mask holds.
    ///
    /// A padded window reads `7 * (y + i - 3) + (x + j - 3)` of a flat image. Only the mask tells that the second part is
    /// in `0..7`, and so is the remainder by 7.
    fn composed(&self, outer: &Size) -> Size {
        let composed = outer.at(&self.index);
        if self.mask.len() < 2
            || !composed.terms().iter().flat_map(|term| &term.factors).any(|atom| atom.operands().is_some())
        {
            return composed;
        }
        // Each bounded sum takes the place of one of its variables, and is put back afterwards.
        let (mut there, mut back) = (self.shape.indices(), self.shape.indices());
        let mut taken = BTreeSet::new();
        for sum in &self.mask {
            let last = self.mask.iter().map(|other| sum + other).find(|last| last.vars().is_empty());
            let leading = |var: Var| sum.split_off(var).filter(|(_, stride)| *stride == 1).map(|(rest, _)| (var, rest));
            if let Some((last, (var, rest))) = last.zip(sum.vars().into_iter().find_map(leading))
                && taken.is_disjoint(&sum.vars())
            {
                taken.extend(sum.vars());
                there[var.index()] = Size::index(var, &(last + 1)) - rest;
                back[var.index()] = sum.clone();
            }
        }
        let bounded = outer.at(&Vec::from_iter(self.index.iter().map(|at| at.at(&there)))).at(&back);
        std::cmp::min_by_key(composed, bounded, Size::weight)
    }

    /// A measure of the index arithmetic.
    pub fn weight(&self) -> usize {
        self.index.iter().chain(&self.mask).map(Size::weight).sum()
    }
}

impl fmt::Display for View {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.index)?;
        self.mask.iter().try_for_each(|condition| write!(f, " if {condition} >= 0"))
    }
}
