//! Polynomials as text.

use std::fmt::{self, Write};

use super::{Atom, Size};
use crate::error::printable;

#[doc(hidden)]
impl Size {
    /// Spells the polynomial with `+`, `-` and `*`, leaving each atom to `atom`, which must give text that binds
    /// tighter than a product.
    pub fn spell(&self, atom: &mut impl FnMut(&Atom) -> String) -> String {
        let mut products: Vec<_> = self.terms().iter().map(|term| (&term.factors[..], term.coefficient)).collect();
        products.sort_by_key(|(factors, coefficient)| (*coefficient < 0, !factors.len(), -coefficient.abs()));
        if self.constant != 0 || products.is_empty() {
            let leads = self.constant > 0 && products.first().is_some_and(|(_, coefficient)| *coefficient < 0);
            products.insert(if leads { 0 } else { products.len() }, (&[], self.constant));
        }
        let mut text = String::new();
        for (factors, coefficient) in products {
            let mut parts: Vec<_> = factors.iter().map(&mut *atom).collect();
            if coefficient.unsigned_abs() != 1 || parts.is_empty() {
                parts.push(coefficient.unsigned_abs().to_string());
            }
            let sign = match (text.is_empty(), coefficient < 0) {
                (true, false) => "",
                (true, true) => "-",
                (false, false) => " + ",
                (false, true) => " - ",
            };
            let _ = write!(text, "{sign}{}", parts.join(" * "));
        }
        text
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let operand = |size: &Size| match (size.as_atom(), size.as_constant()) {
            (Some(Atom::Div(..) | Atom::Mod(..)), _) | (None, None) => format!("({size})"),
            _ => size.to_string(),
        };
        let alone = self.as_atom().is_some();
        let grouped = |text: String| if alone { text } else { format!("({text})") };
        if self.is_overflowed() {
            return f.write_str("(too large)");
        }
        f.write_str(&self.spell(&mut |atom| match atom {
            Atom::Symbol(name) => printable(name),
            Atom::Index(var, _) => format!("i{var}"),
            Atom::Div(a, b) => grouped(format!("{} / {}", operand(a), operand(b))),
            Atom::Mod(a, b) => grouped(format!("{} % {}", operand(a), operand(b))),
            Atom::Min(a, b) => format!("min({a}, {b})"),
            Atom::Max(a, b) => format!("max({a}, {b})"),
        }))
    }
}

impl fmt::Debug for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
