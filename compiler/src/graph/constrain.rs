//! What operations demand of sizes. A demand that is proved is dropped, one that is disproved is a mistake, and any
//! other becomes a constraint that is checked when the sizes are bound.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::Graph;
use crate::error::{Error, Result};
use crate::ir::{Condition, Constraint, Kind, NodeId, View};
use crate::limits::{self, Limit};
use crate::size::{Ranges, Shape, Size, Sizes};

/// What a graph remembers of its sizes.
#[derive(Clone, Default)]
pub(super) struct Facts {
    /// The conditions that the interface has already.
    demanded: HashSet<Condition>,
    /// What the inequalities among them say of each size.
    ranges: Ranges<'static>,
    /// The shapes that have passed [`Graph::require_shape`].
    shapes: HashSet<Shape>,
    /// For each result of broadcasting named sizes, those sizes. Broadcasting with one of them again changes nothing.
    broadcasts: HashMap<Size, BTreeSet<Size>>,
}

/// Whether `size` is provably never 0.
fn never_zero(size: &Size) -> bool {
    // As `2 * n - 1` is never 0.
    let indivisible =
        |step: i64| size.terms().iter().all(|term| term.coefficient % step == 0) && size.constant_term() % step != 0;
    let least_step = size.terms().iter().map(|term| term.coefficient.abs()).min();
    Size::ONE.at_most(size) || size.at_most(&Size::from(-1)) || least_step.is_some_and(indivisible)
}

impl Graph {
    /// Demands that at least one of `sizes` be 0.
    pub(super) fn require_any_zero(&self, sizes: &[Size], error: impl FnOnce() -> Error) -> Result<()> {
        if sizes.contains(&Size::ZERO) {
            return Ok(());
        }
        let possible: Vec<_> = sizes.iter().filter(|size| !never_zero(size)).cloned().collect();
        if possible.is_empty() {
            return Err(error());
        }
        self.constrain(Condition::AnyZero(possible), error);
        Ok(())
    }

    /// Demands that `a == b`.
    pub(super) fn require_equal(&self, a: &Size, b: &Size, error: impl FnOnce() -> Error) -> Result<()> {
        self.require_any_zero(&[a - b], error)
    }

    /// Demands that `a <= b`.
    pub(super) fn require_at_most(&self, a: &Size, b: &Size, error: impl FnOnce() -> Error) -> Result<()> {
        if (b + 1).at_most(a) {
            return Err(error());
        }
        if !a.at_most(b) {
            self.state.borrow_mut().facts.ranges.assume_nonnegative(&(b - a));
            self.constrain(Condition::NonNegative(b - a), error);
        }
        Ok(())
    }

    /// Demands that a tensor of this shape can exist.
    pub(super) fn require_shape(&self, shape: &Shape) -> Result<()> {
        if !self.state.borrow_mut().facts.shapes.insert(shape.clone()) {
            return Ok(());
        }
        limits::AXES.check(shape.len())?;
        for size in shape.iter() {
            size.check_limits()?;
            self.require_at_most(&Size::ZERO, size, || Error::new(format!("the shape {shape} has a negative size")))?;
        }
        // Strides must fit even where an empty axis leaves no elements.
        let elements = shape.iter().filter(|size| **size != 0).product::<Size>();
        let too_large = |limit: Limit| {
            let error = limit.exceeded();
            Error { message: format!("the shape {shape} makes {}", error.message), ..error }
        };
        if elements.is_overflowed() {
            let is_named = shape.iter().any(|size| !size.terms().is_empty());
            return Err(too_large(if is_named { limits::SIZE_TERMS } else { limits::ELEMENTS }));
        }
        // A count that overflows when it is evaluated fails the constraint too.
        let spare = Size::from(limits::ELEMENTS.most) - elements;
        match spare.as_constant() {
            Some(..0) => return Err(too_large(limits::ELEMENTS)),
            Some(_) => {}
            None => self.constrain(Condition::NonNegative(spare), || too_large(limits::ELEMENTS)),
        }
        Ok(())
    }

    /// Demands that the index arithmetic of `node` never overflow.
    pub(super) fn require_indices(&self, node: NodeId) -> Result<()> {
        let all: Vec<_> = match &self.state.borrow().core[node].kind {
            Kind::Iota(value, shape) => shape.iter().chain([value]).cloned().collect(),
            Kind::View(view) => view.shape.iter().chain(&view.index).chain(&view.mask).cloned().collect(),
            _ => return Ok(()),
        };
        if all.iter().any(|size| !size.symbols().is_empty()) {
            self.constrain(Condition::Fit(all), limits::overflow);
        } else if all.iter().any(|size| size.reach(&Sizes::new()).is_none()) {
            return Err(limits::overflow());
        }
        Ok(())
    }

    fn constrain(&self, condition: Condition, error: impl FnOnce() -> Error) {
        if self.state.borrow_mut().facts.demanded.insert(condition.clone()) {
            let error = self.state.borrow().advised(error());
            let interface = &mut self.state.borrow_mut().core.interface;
            let location = error.location.or_else(|| interface.origins.last().map(|origin| origin.location.clone()));
            interface.constraints.push(Constraint { condition, error: Error { location, ..error } });
        }
    }

    /// The shape to which NumPy broadcasts `a` and `b`. `error` is given the two sizes that do not match.
    pub(super) fn broadcast_shapes(
        &self,
        a: &Shape,
        b: &Shape,
        error: impl Fn(&Size, &Size) -> Error,
    ) -> Result<Shape> {
        if a == b {
            return Ok(a.clone());
        }
        let rank = a.len().max(b.len());
        let along = |shape: &Shape, axis: usize| shape.get((axis + shape.len()).wrapping_sub(rank)).cloned();
        let sizes = (0..rank).map(|axis| {
            let [a, b] = [a, b].map(|shape| along(shape, axis).unwrap_or(Size::ONE));
            self.broadcast_sizes(&a, &b, || error(&a, &b))
        });
        sizes.collect()
    }

    /// The view of `from` broadcast to `to`, which has been demanded to be possible.
    pub(super) fn broadcast_view(&self, from: &Shape, to: &Shape) -> View {
        let ranges = &self.state.borrow().facts.ranges;
        let mut view = View::broadcast(from, to.clone());
        let added = to.len().saturating_sub(from.len());
        let targets = to.iter().zip(to.indices()).skip(added);
        for ((size, index), (target, at)) in from.iter().zip(&mut view.index).zip(targets) {
            if size == target || *size == 1 {
                continue;
            }
            if ranges.is_one_only_with(size, target) {
                *index = at;
            } else if ranges.is_between(size, 0, 1) {
                // An index that does not vary may be read before a loop of no steps, and so needs a guard.
                *index = Size::ZERO;
                view.mask.push(ranges.simplified(size) - 1);
            }
        }
        View::masked(view.shape, view.index, view.mask)
    }

    fn broadcast_sizes(&self, a: &Size, b: &Size, error: impl FnOnce() -> Error) -> Result<Size> {
        self.require_any_zero(&[a - b, a - 1, b - 1], error)?;
        if a == b || *b == 1 || (never_zero(&(a - 1)) && b.as_constant().is_none()) {
            return Ok(a.clone());
        }
        if *a == 1 || never_zero(&(b - 1)) {
            return Ok(b.clone());
        }
        let Facts { ranges, broadcasts, .. } = &mut self.state.borrow_mut().facts;
        // A size gives way only by being 1. So `n` is the result beside `min(n, 1)`, which is then 1 too.
        let results = [(a, b), (b, a)].into_iter().filter(|(size, other)| ranges.is_one_only_with(size, other));
        if let Some((size, _)) = results.min_by_key(|(size, _)| size.weight()) {
            return Ok(size.clone());
        }
        let parts = |size: &Size| broadcasts.get(size).cloned().unwrap_or_else(|| [size.clone()].into());
        let parts = &parts(a) | &parts(b);
        // The greatest, unless one is 0.
        let greatest = parts.iter().cloned().reduce(|most, part| most.maximum(&part)).unwrap_or_default();
        let may_be_zero = parts.iter().filter(|part| !ranges.is_between(part, 1, i64::MAX));
        let size = greatest * may_be_zero.fold(Size::ONE, |least, part| least.minimum(part));
        broadcasts.insert(size.clone(), parts);
        Ok(size)
    }
}
