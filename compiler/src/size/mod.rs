//! Integer polynomials, for sizes and for the indices that range over them.
//!
//! One algebra serves both. A size is a polynomial over named symbols; an index expression also has [`Var`]s, each of
//! which knows its extent. That is enough to prove `(i * n + j) / n == i`, and so to collapse chains of views and to
//! find contiguous accesses, whatever `n` turns out to be.

mod arithmetic;
mod bounds;
mod clamp;
mod divide;
mod parse;
mod print;
mod ranges;
mod reach;
mod shape;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub use ranges::Ranges;
pub use shape::Shape;

use crate::id::id;

id! {
    /// An index variable. In a view, variable `k` runs along axis `k` of the result.
    Var
}

/// The values of named sizes.
pub type Sizes = BTreeMap<String, u64>;

/// What a method takes as a size: an integer, or a `Dim` of a graph.
///
/// It is an integer polynomial in normal form, so that equal polynomials compare equal. Arithmetic never wraps: a result
/// that is too large stays overflowed through every later operation, as a NaN does, and has no value.
#[derive(Clone, Default, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub struct Size {
    /// Sorted by degree and then by factors. `None` rather than empty, so that a constant allocates nothing.
    terms: Option<Arc<[Term]>>,
    constant: i64,
}

/// A product of at least one atom, and a coefficient other than 0.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub struct Term {
    /// The atoms, sorted.
    pub factors: Vec<Atom>,
    /// What they are multiplied by.
    pub coefficient: i64,
}

/// What a polynomial is a polynomial in.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub enum Atom {
    /// A named size, which is never negative.
    Symbol(Arc<str>),
    /// A variable that is at least 0 and less than its extent.
    Index(Var, Size),
    /// A quotient, rounded down. The divisor is positive wherever the value matters; dividing by 0 gives 0.
    Div(Size, Size),
    /// The remainder that goes with [`Atom::Div`].
    Mod(Size, Size),
    /// The lesser of two.
    Min(Size, Size),
    /// The greater of two.
    Max(Size, Size),
}

#[doc(hidden)]
impl Size {
    /// Zero.
    pub const ZERO: Size = Size { terms: None, constant: 0 };
    /// One.
    pub const ONE: Size = Size { terms: None, constant: 1 };
    const OVERFLOWED: Size = Size { terms: None, constant: i64::MIN };

    /// The size called `name`.
    pub fn symbol(name: &str) -> Size {
        Atom::Symbol(name.into()).into()
    }

    /// The variable `var`, which runs over `0..extent`.
    pub fn index(var: Var, extent: &Size) -> Size {
        if *extent == 1 { Size::ZERO } else { Atom::Index(var, extent.clone()).into() }
    }

    /// The terms other than the constant.
    pub fn terms(&self) -> &[Term] {
        self.terms.as_deref().unwrap_or_default()
    }

    /// The constant term.
    pub fn constant_term(&self) -> i64 {
        self.constant
    }

    /// The value, if it depends on nothing.
    pub fn as_constant(&self) -> Option<i64> {
        (self.terms.is_none() && !self.is_overflowed()).then_some(self.constant)
    }

    /// The atom, if the polynomial is no more than that.
    pub fn as_atom(&self) -> Option<&Atom> {
        match (self.terms(), self.constant) {
            ([Term { factors, coefficient: 1 }], 0) if factors.len() == 1 => factors.first(),
            _ => None,
        }
    }

    /// Whether the arithmetic that led here left the range of `i64`.
    pub fn is_overflowed(&self) -> bool {
        self.constant == i64::MIN
    }

    /// Whether `test` holds for any symbol or variable that the value depends on.
    pub fn any_leaf(&self, test: &mut impl FnMut(&Atom) -> bool) -> bool {
        self.terms().iter().flat_map(|term| &term.factors).any(|atom| atom.any_leaf(test))
    }

    /// Whether the value depends on `var`.
    pub fn uses(&self, var: Var) -> bool {
        self.any_leaf(&mut |leaf| matches!(leaf, Atom::Index(v, _) if *v == var))
    }

    /// The variables that the value depends on.
    pub fn vars(&self) -> BTreeSet<Var> {
        let mut found = BTreeSet::new();
        self.any_leaf(&mut |leaf| {
            if let Atom::Index(var, _) = leaf {
                found.insert(*var);
            }
            false
        });
        found
    }

    /// The symbols that the value depends on.
    pub fn symbols(&self) -> BTreeSet<Arc<str>> {
        let mut found = BTreeSet::new();
        self.any_leaf(&mut |leaf| {
            if let Atom::Symbol(name) = leaf {
                found.insert(name.clone());
            }
            false
        });
        found
    }

    /// How many atoms the polynomial is spelled with: a measure of the work to compute it.
    pub fn weight(&self) -> usize {
        let atoms = self.terms().iter().flat_map(|term| &term.factors);
        atoms.map(|atom| atom.operands().map_or(1, |(a, b)| 2 + a.weight() + b.weight())).sum()
    }

    /// Replaces, all at once, each symbol and variable for which `leaf` has a replacement, and simplifies.
    pub fn substitute(&self, leaf: &impl Fn(&Atom) -> Option<Size>) -> Size {
        let replace = |atom: &Atom| match atom {
            Atom::Symbol(_) => leaf(atom).unwrap_or_else(|| atom.clone().into()),
            Atom::Index(var, extent) => leaf(atom).unwrap_or_else(|| Size::index(*var, &extent.substitute(leaf))),
            Atom::Div(a, b) => a.substitute(leaf).floor_div(&b.substitute(leaf)),
            Atom::Mod(a, b) => a.substitute(leaf).modulo(&b.substitute(leaf)),
            Atom::Min(a, b) => a.substitute(leaf).minimum(&b.substitute(leaf)),
            Atom::Max(a, b) => a.substitute(leaf).maximum(&b.substitute(leaf)),
        };
        let terms =
            self.terms().iter().map(|term| term.factors.iter().map(replace).product::<Size>() * term.coefficient);
        (terms.sum::<Size>() + self.constant).recombined()
    }

    /// The value where variable `k` is `index[k]`.
    pub fn at(&self, index: &[Size]) -> Size {
        self.substitute(&|leaf| match leaf {
            Atom::Index(var, _) => index.get(var.index()).cloned(),
            _ => None,
        })
    }

    /// Makes a constant of each symbol that has a value in `sizes`.
    pub fn bind(&self, sizes: &Sizes) -> Size {
        self.substitute(&|leaf| match leaf {
            Atom::Symbol(name) => sizes.get(&**name).map(|&value| value.into()),
            _ => None,
        })
    }

    /// The value at `sizes`, or `None` if one is missing or the result overflows.
    pub fn eval(&self, sizes: &Sizes) -> Option<i64> {
        self.eval_at(sizes, &[])
    }

    /// The value at `sizes` where variable `k` is `index[k]`.
    pub fn eval_at(&self, sizes: &Sizes, index: &[i64]) -> Option<i64> {
        let eval = |size: &Size| size.eval_at(sizes, index);
        let atom = |atom: &Atom| match atom {
            Atom::Symbol(name) => i64::try_from(*sizes.get(&**name)?).ok(),
            Atom::Index(var, _) => index.get(var.index()).copied(),
            Atom::Div(a, b) => Some(eval(a)?.checked_div_euclid(eval(b)?).unwrap_or(0)),
            Atom::Mod(a, b) => Some(eval(a)?.checked_rem_euclid(eval(b)?).unwrap_or(0)),
            Atom::Min(a, b) => Some(eval(a)?.min(eval(b)?)),
            Atom::Max(a, b) => Some(eval(a)?.max(eval(b)?)),
        };
        let constant = (!self.is_overflowed()).then_some(self.constant)?;
        self.terms().iter().try_fold(constant, |sum, term| {
            sum.checked_add(term.factors.iter().try_fold(term.coefficient, |all, next| all.checked_mul(atom(next)?))?)
        })
    }

    /// Writes the value as `rest + stride * var`, where neither part depends on `var`, and returns both.
    pub fn split_off(&self, var: Var) -> Option<(Size, Size)> {
        let mut rest = Size::from(self.constant);
        let mut stride = Size::ZERO;
        for term in self.terms() {
            let is_var = |leaf: &Atom| matches!(leaf, Atom::Index(v, _) if *v == var);
            let mut using = term.factors.iter().enumerate().filter(|(_, atom)| atom.any_leaf(&mut |leaf| is_var(leaf)));
            match (using.next(), using.next()) {
                (None, _) => rest = rest + Size::from(term.clone()),
                (Some((at, atom)), None) if is_var(atom) => stride = stride + term.without(at),
                _ => return None,
            }
        }
        Some((rest, stride))
    }

    /// Writes the value as `start + sum(strides[k] * var k)` over the first `rank` variables, if it is that simple.
    pub fn as_strided(&self, rank: usize) -> Option<(Size, Vec<Size>)> {
        let mut start = self.clone();
        let mut strides = Vec::with_capacity(rank);
        for axis in 0..rank {
            let (rest, stride) = start.split_off(Var::new(axis))?;
            start = rest;
            strides.push(stride);
        }
        let simple = strides.iter().chain([&start]).all(|part| part.vars().is_empty());
        simple.then_some((start, strides))
    }
}

impl Term {
    /// The term with the factor at `position` left out.
    fn without(&self, position: usize) -> Size {
        let mut rest = self.clone();
        rest.factors.remove(position);
        rest.into()
    }
}

impl Atom {
    /// The two polynomials that the atom is computed from, unless it is a symbol or a variable.
    pub fn operands(&self) -> Option<(&Size, &Size)> {
        match self {
            Atom::Symbol(_) | Atom::Index(..) => None,
            Atom::Div(a, b) | Atom::Mod(a, b) | Atom::Min(a, b) | Atom::Max(a, b) => Some((a, b)),
        }
    }

    /// Whether `test` holds for any symbol or variable that the atom depends on.
    pub fn any_leaf(&self, test: &mut impl FnMut(&Atom) -> bool) -> bool {
        match self.operands() {
            Some((a, b)) => a.any_leaf(test) || b.any_leaf(test),
            None => test(self),
        }
    }

    /// Whether the atom depends on any variable.
    pub fn varies(&self) -> bool {
        self.any_leaf(&mut |leaf| matches!(leaf, Atom::Index(..)))
    }
}

impl From<Atom> for Size {
    fn from(atom: Atom) -> Size {
        Term { factors: vec![atom], coefficient: 1 }.into()
    }
}

impl From<Term> for Size {
    fn from(term: Term) -> Size {
        if term.factors.is_empty() { term.coefficient.into() } else { Size { terms: Some([term].into()), constant: 0 } }
    }
}

impl From<&Size> for Size {
    fn from(size: &Size) -> Size {
        size.clone()
    }
}

macro_rules! from_integer {
    ($($integer:ty),*) => {$(
        impl From<$integer> for Size {
            fn from(value: $integer) -> Size {
                i64::try_from(value).map_or(Size::OVERFLOWED, |constant| Size { terms: None, constant })
            }
        }
    )*};
}
from_integer!(i32, i64, u32, u64, usize);

impl PartialEq<i64> for Size {
    fn eq(&self, other: &i64) -> bool {
        self.as_constant() == Some(*other)
    }
}
