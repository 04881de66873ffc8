//! Minima and maxima, which merge rather than nest where they can.
//!
//! Each `x[1:]` clamps a length at 0, and `max(max(n - 1, 0) - 1, 0)` is `max(n - 2, 0)`. So the length after any chain
//! of slices by numbers is no more than `max(min(n, a) - b, 0)`.

use super::{Atom, Size};

#[derive(Clone, Copy, PartialEq)]
enum Extreme {
    Min,
    Max,
}

#[doc(hidden)]
impl Size {
    /// The lesser of the two. (`Ord::min` compares spellings, not values.)
    pub fn minimum(&self, other: &Size) -> Size {
        Extreme::Min.of(self, other)
    }

    /// The greater of the two.
    pub fn maximum(&self, other: &Size) -> Size {
        Extreme::Max.of(self, other)
    }

    /// The pairs of which the value is the `extreme`: `1 - min(a, b)` is the maximum of `1 - a` and `1 - b`.
    fn branches(&self, extreme: Extreme) -> impl Iterator<Item = [Size; 2]> {
        self.terms().iter().filter_map(move |term| {
            let (a, b) = match (&term.factors[..], (extreme == Extreme::Max) == (term.coefficient > 0)) {
                ([Atom::Max(a, b)], true) | ([Atom::Min(a, b)], false) => (a, b),
                _ => return None,
            };
            let rest = self - term.clone();
            Some([a, b].map(|branch| &rest + branch * term.coefficient))
        })
    }
}

impl Extreme {
    fn of(self, a: &Size, b: &Size) -> Size {
        let (a, b) = (a.min(b), a.max(b));
        if a.is_overflowed() || b.is_overflowed() {
            return Size::OVERFLOWED;
        }
        if let Some((low, high)) = [(a, b), (b, a)].into_iter().find(|(low, high)| low.at_most(high)) {
            return if self == Extreme::Min { low } else { high }.clone();
        }
        let nested = Size::from(if self == Extreme::Min { Atom::Min } else { Atom::Max }(a.clone(), b.clone()));
        let merged = self.merged(a, b).or_else(|| self.merged(b, a));
        merged.filter(|merged| !merged.is_overflowed() && merged.weight() < nested.weight()).unwrap_or(nested)
    }

    /// The extreme of the two, if `other` takes the place of a branch of `inner`.
    fn merged(self, inner: &Size, other: &Size) -> Option<Size> {
        let either_way = |extreme| inner.branches(extreme).flat_map(|[a, b]| [(a.clone(), b.clone()), (b, a)]);
        if self == Extreme::Max {
            return either_way(Extreme::Max).find(|(floor, _)| floor.at_most(other)).map(|(_, x)| x.maximum(other));
        }
        if let Some((_, x)) = either_way(Extreme::Min).find(|(ceiling, _)| other.at_most(ceiling)) {
            return Some(x.minimum(other));
        }
        // A ceiling moves inside a floor that is below it, to meet any ceiling that is there.
        let is_below = |floor: &Size| floor.as_constant().is_some() && floor.at_most(other);
        either_way(Extreme::Max).find(|(floor, _)| is_below(floor)).map(|(floor, x)| x.minimum(other).maximum(&floor))
    }
}
