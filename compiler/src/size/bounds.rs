//! Proofs of inequalities. They are sound and incomplete: `false` means "not proved".

use std::collections::BTreeMap;

use super::{Atom, Size, Term};

/// How many atoms one proof may replace by their bounds. Each `min` or `max` doubles the work.
const FUEL: u32 = 5;

/// The derived atoms that a proof has tried to show non-negative, and whether it could. Without this it would take time
/// exponential in how deep they nest.
type Lemmas = BTreeMap<Atom, bool>;

#[derive(Clone, Copy, PartialEq)]
enum End {
    Low,
    High,
}

impl End {
    fn times(self, coefficient: i64) -> End {
        if (self == End::High) == (coefficient > 0) { End::High } else { End::Low }
    }
}

#[doc(hidden)]
impl Size {
    /// Whether the value is provably at least 0, for all sizes and all variables in their ranges.
    pub fn is_nonnegative(&self) -> bool {
        self.is_nonnegative_by(&mut Lemmas::new())
    }

    /// Whether the value is provably no more than `other`.
    pub fn at_most(&self, other: &Size) -> bool {
        (other - self).is_nonnegative()
    }

    /// Whether the value is provably in `0..extent`.
    pub fn within(&self, extent: &Size) -> bool {
        self.is_nonnegative() && (extent - self - 1).is_nonnegative()
    }

    fn is_nonnegative_by(&self, lemmas: &mut Lemmas) -> bool {
        self.extreme(End::Low).is_some_and(|least| least.proves_nonnegative(FUEL, lemmas))
    }

    /// A bound that depends on no variable.
    fn extreme(&self, end: End) -> Option<Size> {
        if !self.any_leaf(&mut |leaf| matches!(leaf, Atom::Index(..))) {
            return Some(self.clone());
        }
        let terms = self.terms().iter().map(|term| term.extreme(end));
        Some(terms.sum::<Option<Size>>()? + self.constant)
    }

    /// Proves a polynomial without variables non-negative, by replacing derived atoms with their bounds.
    fn proves_nonnegative(&self, fuel: u32, lemmas: &mut Lemmas) -> bool {
        let mut harmless =
            |term: &Term| term.coefficient > 0 && term.factors.iter().all(|it| it.is_nonnegative(lemmas));
        if self.constant >= 0 && self.terms().iter().all(&mut harmless) {
            return true;
        }
        let derived = self.terms().iter().flat_map(|term| {
            let positions = (0..term.factors.len()).filter(|&at| term.factors[at].operands().is_some());
            positions.map(move |at| (term, at))
        });
        let Some((term, at)) = derived.max_by_key(|(term, _)| !harmless(term)).filter(|_| fuel > 0) else {
            return false;
        };
        if !term.factors.iter().enumerate().all(|(other, atom)| other == at || atom.is_nonnegative(lemmas)) {
            return false;
        }
        let rest = self - term.clone();
        let scale = term.without(at);
        let mut with = |bound: &Size| (&rest + &scale * bound).proves_nonnegative(fuel - 1, lemmas);
        match (&term.factors[at], End::Low.times(term.coefficient)) {
            (Atom::Min(a, b), End::High) | (Atom::Max(a, b), End::Low) => with(a) || with(b),
            (Atom::Min(a, b), End::Low) | (Atom::Max(a, b), End::High) => with(a) && with(b),
            (Atom::Mod(..), End::Low) => with(&Size::ZERO),
            (Atom::Mod(_, divisor), End::High) => divisor.as_constant().is_some() && with(&(divisor - 1)),
            (Atom::Div(a, divisor), end) => divisor.as_constant().is_some_and(|divisor| {
                // a - (divisor - 1) <= divisor * (a / divisor) <= a
                let bound = if end == End::High { a.clone() } else { a - (divisor - 1) };
                (&rest * divisor + &scale * bound + (divisor - 1)).proves_nonnegative(fuel - 1, lemmas)
            }),
            (Atom::Symbol(_) | Atom::Index(..), _) => false,
        }
    }
}

impl Term {
    fn extreme(&self, end: End) -> Option<Size> {
        let varying = self.factors.iter().filter(|atom| atom.varies()).count();
        let monotonic = |atom: &Atom| (varying == 1 && atom.varies()) || atom.is_nonnegative(&mut Lemmas::new());
        if varying == 0 {
            return Some(self.clone().into());
        }
        let end = end.times(self.coefficient);
        self.factors.iter().try_fold(Size::from(self.coefficient), |product, atom| {
            Some(product * atom.extreme(end).filter(|_| monotonic(atom))?)
        })
    }
}

impl Atom {
    fn is_nonnegative(&self, lemmas: &mut Lemmas) -> bool {
        if let Some(&proved) = lemmas.get(self) {
            return proved;
        }
        let proved = match self {
            Atom::Symbol(_) | Atom::Index(..) | Atom::Mod(..) => return true,
            Atom::Div(a, _) => a.is_nonnegative_by(lemmas),
            Atom::Min(a, b) => a.is_nonnegative_by(lemmas) && b.is_nonnegative_by(lemmas),
            Atom::Max(a, b) => a.is_nonnegative_by(lemmas) || b.is_nonnegative_by(lemmas),
        };
        lemmas.insert(self.clone(), proved);
        proved
    }

    fn extreme(&self, end: End) -> Option<Size> {
        Some(match (self, end) {
            _ if !self.varies() => self.clone().into(),
            (Atom::Symbol(_), _) => return None,
            (Atom::Index(..) | Atom::Mod(..), End::Low) => Size::ZERO,
            (Atom::Index(_, limit) | Atom::Mod(_, limit), End::High) => limit.extreme(end)? - 1,
            (Atom::Div(_, divisor), _) if !divisor.vars().is_empty() => return None,
            (Atom::Div(a, divisor), _) => {
                let bound = a.extreme(end)?;
                (&bound + 1).exact_div(divisor).map_or_else(|| bound.floor_div(divisor), |quotient| quotient - 1)
            }
            (Atom::Min(a, b), _) => a.extreme(end)?.minimum(&b.extreme(end)?),
            (Atom::Max(a, b), _) => a.extreme(end)?.maximum(&b.extreme(end)?),
        })
    }
}
