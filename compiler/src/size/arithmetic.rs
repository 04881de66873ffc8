//! Sums and products, which keep a polynomial in its normal form.

use std::ops::{Add, Mul, Neg, Sub};

use super::{Atom, Size, Term};
use crate::limits::SIZE_TERMS;

impl Size {
    /// The terms as products, the constant last, with room for sums that do not fit `i64`.
    fn products(&self) -> impl Iterator<Item = (&[Atom], i128)> {
        let terms = self.terms().iter().map(|term| (&term.factors[..], i128::from(term.coefficient)));
        terms.chain([(&[][..], i128::from(self.constant))])
    }

    /// The normal form of a sum of products whose factors are sorted.
    fn normalised(products: impl Iterator<Item = (Vec<Atom>, i128)>) -> Size {
        let mut products: Vec<_> = products.filter(|(_, coefficient)| *coefficient != 0).collect();
        products.sort_by(|(a, _), (b, _)| (a.len(), a).cmp(&(b.len(), b)));
        products.dedup_by(|next, kept| {
            let alike = next.0 == kept.0;
            if alike {
                kept.1 = kept.1.saturating_add(next.1);
            }
            alike
        });
        let mut terms = Vec::new();
        let mut constant = 0;
        for (factors, coefficient) in products {
            match i64::try_from(coefficient) {
                Err(_) | Ok(i64::MIN) => return Size::OVERFLOWED,
                Ok(0) => {}
                Ok(value) if factors.is_empty() => constant = value,
                Ok(coefficient) => terms.push(Term { factors, coefficient }),
            }
        }
        Size { terms: (!terms.is_empty()).then(|| terms.into()), constant }
    }

    fn plus(&self, other: &Size) -> Size {
        match (&self.terms, &other.terms) {
            _ if self.is_overflowed() || other.is_overflowed() => Size::OVERFLOWED,
            (terms, None) | (None, terms) => match self.constant.checked_add(other.constant) {
                None | Some(i64::MIN) => Size::OVERFLOWED,
                Some(constant) => Size { terms: terms.clone(), constant },
            },
            _ => Size::normalised(self.products().chain(other.products()).map(|(atoms, c)| (atoms.to_vec(), c))),
        }
    }

    fn minus(&self, other: &Size) -> Size {
        self.plus(&other.times(&Size::from(-1)))
    }

    /// How many of its own factors the product with `other` has, before like terms are gathered.
    fn factors_with(&self, other: &Size) -> usize {
        self.terms().iter().map(|term| term.factors.len()).sum::<usize>() * (other.terms().len() + 1)
    }

    fn times(&self, other: &Size) -> Size {
        match (self.as_constant(), other.as_constant()) {
            _ if self.is_overflowed() || other.is_overflowed() => Size::OVERFLOWED,
            (Some(a), Some(b)) => a.checked_mul(b).map_or(Size::OVERFLOWED, Size::from),
            (Some(1), _) => other.clone(),
            (_, Some(1)) => self.clone(),
            // Multiplying out one sum after another would take exponential time and memory.
            (None, None) if self.factors_with(other) + other.factors_with(self) > 16 * SIZE_TERMS.most => {
                Size::OVERFLOWED
            }
            _ => Size::normalised(self.products().flat_map(|(a, c)| {
                other.products().filter(move |(_, d)| c != 0 && *d != 0).map(move |(b, d)| {
                    let mut factors = [a, b].concat();
                    factors.sort();
                    (factors, c * d)
                })
            })),
        }
    }
}

macro_rules! operator {
    ($($operator:ident $method:ident $inherent:ident),*) => {$(
        impl<T: Into<Size>> $operator<T> for Size {
            type Output = Size;
            fn $method(self, other: T) -> Size {
                self.$inherent(&other.into())
            }
        }

        impl<T: Into<Size>> $operator<T> for &Size {
            type Output = Size;
            fn $method(self, other: T) -> Size {
                self.$inherent(&other.into())
            }
        }
    )*};
}
operator!(Add add plus, Sub sub minus, Mul mul times);

impl Neg for Size {
    type Output = Size;
    fn neg(self) -> Size {
        self * -1
    }
}

impl<T: Into<Size>> std::iter::Sum<T> for Size {
    fn sum<I: Iterator<Item = T>>(sizes: I) -> Size {
        let sizes: Vec<Size> = sizes.map(Into::into).collect();
        // Adding many one by one would sort the terms again for each.
        if sizes.len() <= 2 || sizes.iter().any(Size::is_overflowed) {
            return sizes.iter().fold(Size::ZERO, Add::add);
        }
        Size::normalised(sizes.iter().flat_map(Size::products).map(|(atoms, c)| (atoms.to_vec(), c)))
    }
}

impl<T: Into<Size>> std::iter::Product<T> for Size {
    fn product<I: Iterator<Item = T>>(sizes: I) -> Size {
        sizes.fold(Size::ONE, Mul::mul)
    }
}
