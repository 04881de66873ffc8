//! How far from 0 the arithmetic of a polynomial gets, which may be much further than its value: `i * n / m` is less than
//! `n`, but `i * n` is not.

use super::{Atom, Size, Sizes};

/// The least and the greatest value of something.
type Interval = [i64; 2];

#[doc(hidden)]
impl Size {
    /// A bound on the magnitude of every operand and partial sum, over all the variables' values, or `None` if one may
    /// not fit `i64`. A symbol that is not in `sizes` counts as 0.
    pub fn reach(&self, sizes: &Sizes) -> Option<i64> {
        let mut survey = Survey { sizes, reach: 0 };
        survey.polynomial(self)?;
        Some(survey.reach)
    }
}

/// Interval arithmetic that remembers its greatest magnitude.
struct Survey<'a> {
    sizes: &'a Sizes,
    reach: i64,
}

impl Survey<'_> {
    fn polynomial(&mut self, size: &Size) -> Option<Interval> {
        let mut sum = [size.constant; 2];
        // The terms may be added in any order, and the worst has those of one sign first.
        let mut below = size.constant.min(0).checked_neg()?;
        let mut above = size.constant.max(0);
        for term in size.terms() {
            let mut factors = term.factors.iter();
            let [low, high] = factors.try_fold([term.coefficient; 2], |product, atom| {
                corners(product, self.atom(atom)?, i64::checked_mul)
            })?;
            (below, above) = (below.checked_sub(low.min(0))?, above.checked_add(high.max(0))?);
            sum = [sum[0] + low, sum[1] + high];
        }
        self.reach = self.reach.max(below).max(above);
        Some(sum)
    }

    fn atom(&mut self, atom: &Atom) -> Option<Interval> {
        Some(match atom {
            Atom::Symbol(name) => [self.sizes.get(&**name).map_or(Ok(0), |&value| value.try_into()).ok()?; 2],
            Atom::Index(_, limit) => [0, self.polynomial(limit)?[1].max(1) - 1],
            Atom::Mod(a, divisor) => {
                self.polynomial(a)?;
                [0, self.polynomial(divisor)?[1].max(1) - 1]
            }
            Atom::Div(a, divisor) => {
                let quotient = |a: i64, divisor| Some(a.checked_div_euclid(divisor).unwrap_or(0));
                corners(self.polynomial(a)?, self.polynomial(divisor)?, quotient)?
            }
            Atom::Min(a, b) => corners(self.polynomial(a)?, self.polynomial(b)?, |a, b| Some(a.min(b)))?,
            Atom::Max(a, b) => corners(self.polynomial(a)?, self.polynomial(b)?, |a, b| Some(a.max(b)))?,
        })
    }
}

/// The interval of a function whose extremes are at the ends of its arguments' intervals.
fn corners([a, b]: Interval, [c, d]: Interval, function: impl Fn(i64, i64) -> Option<i64>) -> Option<Interval> {
    let mut values = [function(a, c)?, function(a, d)?, function(b, c)?, function(b, d)?];
    values.sort_unstable();
    Some([values[0], values[3]])
}
