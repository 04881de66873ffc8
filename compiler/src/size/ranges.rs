//! Interval arithmetic on sizes, under assumptions about them.
//!
//! A convolution demands `t - 1 >= 0`. Given that, the `max(t - 1, 0)` of a slice is the same size.

use std::collections::HashMap;

use super::{Atom, Size, Term};

/// The least and the greatest value. Where there is no bound, that of `i64` stands in, since no size exceeds it.
type Interval = [i128; 2];

const ANY: Interval = [i64::MIN as i128, i64::MAX as i128];

/// What is assumed of the values of some polynomials.
#[derive(Clone, Debug, Default)]
pub struct Ranges<'a> {
    /// By the part that [`Size::primitive`] gives, so that `2 * n - 4 >= 0` also tells about `1 - n`.
    assumed: HashMap<Size, Interval>,
    outer: Option<&'a Ranges<'a>>,
}

impl Ranges<'_> {
    /// Assumes from now on that `size` is at least 0.
    pub fn assume_nonnegative(&mut self, size: &Size) {
        self.assume(size, [0, ANY[1]]);
    }

    /// Whether `size` is provably in `least..=most`.
    pub fn is_between(&self, size: &Size, least: i64, most: i64) -> bool {
        let [low, high] = self.interval(size);
        i128::from(least) <= low && high <= i128::from(most)
    }

    /// Whether `b` is provably 1 wherever `a` is.
    pub fn is_one_only_with(&self, a: &Size, b: &Size) -> bool {
        let [low, high] = self.interval(a);
        let mut given = Ranges { assumed: HashMap::new(), outer: Some(self) };
        given.assume(a, [1, 1]);
        let are_equal = || a.symbols() == b.symbols() && self.simplified(a) == self.simplified(b);
        low > 1 || high < 1 || given.is_between(b, 1, 1) || are_equal()
    }

    /// `size` without the minima and maxima that the assumptions decide.
    pub fn simplified(&self, size: &Size) -> Size {
        let atom = |atom: &Atom| {
            let Some(old) = atom.operands() else { return atom.clone().into() };
            let a = self.simplified(old.0);
            let b = self.simplified(old.1);
            match (atom, self.interval(&(&a - &b))) {
                (Atom::Div(..), _) => a.floor_div(&b),
                (Atom::Mod(..), _) => a.modulo(&b),
                (Atom::Min(..), [_, ..=0]) | (Atom::Max(..), [(0..), _]) => a,
                (Atom::Min(..), [(0..), _]) | (Atom::Max(..), [_, ..=0]) => b,
                _ if old == (&a, &b) => atom.clone().into(),
                (Atom::Min(..), _) => a.minimum(&b),
                _ => a.maximum(&b),
            }
        };
        let terms = size.terms().iter().map(|term| term.factors.iter().map(atom).product::<Size>() * term.coefficient);
        terms.sum::<Size>() + size.constant
    }

    /// Notes the interval of `size`, and what follows for the operands if it is a multiple of one atom.
    fn assume(&mut self, size: &Size, interval: Interval) {
        let Some((primitive, scale)) = size.primitive() else { return };
        let [low, high] = scaled(interval.map(|end| end - i128::from(size.constant)), scale.signum());
        let inwards = [-(-low).div_euclid(scale.abs()), high.div_euclid(scale.abs())];
        let [low, high] = meet(self.interval(&primitive), inwards);
        self.assumed.insert(primitive.clone(), [low, high]);
        match primitive.as_atom() {
            Some(atom @ (Atom::Min(a, b) | Atom::Max(a, b))) => {
                for (operand, other) in [(a, b), (b, a)] {
                    let interval = match (atom, self.interval(other)) {
                        (Atom::Min(..), [least, _]) if least <= high => [low, ANY[1]],
                        (Atom::Max(..), [_, most]) if most >= low => [ANY[0], high],
                        _ => [low, high],
                    };
                    self.assume(operand, interval);
                }
            }
            Some(Atom::Div(a, divisor)) => {
                if let Some(divisor) = divisor.as_constant().map(i128::from) {
                    self.assume(a, meet(ANY, [low * divisor, (high + 1) * divisor - 1]));
                }
            }
            _ => {}
        }
    }

    fn interval(&self, size: &Size) -> Interval {
        let constant = i128::from(size.constant);
        let Some((primitive, scale)) = size.primitive() else {
            return if size.is_overflowed() { ANY } else { [constant; 2] };
        };
        let terms = primitive.terms().iter().map(|term| scaled(self.product(&term.factors), term.coefficient.into()));
        let sum = terms.fold([0; 2], |[a, b]: Interval, [c, d]| [a.saturating_add(c), b.saturating_add(d)]);
        scaled(meet(sum, self.assumed(&primitive)), scale).map(|end| end + constant)
    }

    fn assumed(&self, primitive: &Size) -> Interval {
        let mut layers = std::iter::successors(Some(self), |ranges| ranges.outer);
        layers.find_map(|ranges| ranges.assumed.get(primitive).copied()).unwrap_or(ANY)
    }

    fn product(&self, factors: &[Atom]) -> Interval {
        factors.iter().fold([1; 2], |[a, b], atom| {
            let [c, d] = meet(self.atom(atom), self.assumed(&atom.clone().into()));
            let mut corners = [a * c, a * d, b * c, b * d];
            corners.sort_unstable();
            meet(ANY, [corners[0], corners[3]])
        })
    }

    fn atom(&self, atom: &Atom) -> Interval {
        let Some((x, y)) = atom.operands() else { return [0, ANY[1]] };
        let [a, b] = self.interval(x);
        let [c, d] = self.interval(y);
        match atom {
            Atom::Min(..) => [a.min(c), b.min(d)],
            Atom::Max(..) => [a.max(c), b.max(d)],
            Atom::Div(..) if c == d && c > 0 => [a.div_euclid(c), b.div_euclid(c)],
            Atom::Mod(..) if c > 0 => [0, d - 1],
            _ => ANY,
        }
    }
}

/// The part that two intervals share, within the range of `i64`.
fn meet([a, b]: Interval, [c, d]: Interval) -> Interval {
    [a.max(c), b.min(d)].map(|end| end.clamp(ANY[0], ANY[1]))
}

fn scaled([low, high]: Interval, factor: i128) -> Interval {
    if factor < 0 { [high * factor, low * factor] } else { [low * factor, high * factor] }
}

impl Size {
    /// The `(primitive, scale)` for which this is `scale * primitive + constant`, where the coefficients of `primitive`
    /// share no factor and the last is positive. A constant has none.
    fn primitive(&self) -> Option<(Size, i128)> {
        let last = self.terms().last()?;
        let common = self.terms().iter().fold(last.clone(), |common, term| common.greatest_common_factor(term));
        let scale = common.coefficient * last.coefficient.signum();
        let terms = self.terms().iter().map(|term| Term { coefficient: term.coefficient / scale, ..term.clone() });
        Some((Size { terms: Some(terms.collect()), constant: 0 }, scale.into()))
    }
}
