//! Sizes as graph files spell them: `2 * n + 1`, `(n + 1) / 2`, `min(n, 512)`, `'odd name' % 4`.

use std::str::FromStr;

use super::{Atom, Size};
use crate::error::{Error, Result};
use crate::limits::{BRACKETS, SIZE_TERMS};

impl FromStr for Size {
    type Err = Error;

    fn from_str(text: &str) -> Result<Size> {
        let mut parser = Parser { rest: text, depth: 0 };
        let size = parser.sum().and_then(|size| match parser.rest.trim() {
            "" => Ok(size),
            _ => Err(parser.expected("an operator")),
        });
        size.map_err(|error| {
            Error::new(format!("cannot read the size {text:?}: {}", error.message))
                .help("a size is made of names, whole numbers, + - * / %, brackets, min(a, b) and max(a, b)")
        })
    }
}

#[doc(hidden)]
impl Size {
    /// Text that parses as this size, whatever its symbols are called.
    pub fn to_source(&self) -> String {
        let operand = |size: &Size| match (size.as_atom(), size.as_constant()) {
            (None, None | Some(..0)) => format!("({})", size.to_source()),
            _ => size.to_source(),
        };
        self.spell(&mut |atom| match atom {
            Atom::Symbol(name) if name.starts_with(starts_name) && name.chars().all(continues_name) => name.to_string(),
            Atom::Symbol(name) => format!("'{}'", name.replace('\'', "''")),
            Atom::Index(var, _) => format!("i{var}"),
            Atom::Div(a, b) => format!("({} / {})", operand(a), operand(b)),
            Atom::Mod(a, b) => format!("({} % {})", operand(a), operand(b)),
            Atom::Min(a, b) => format!("min({}, {})", a.to_source(), b.to_source()),
            Atom::Max(a, b) => format!("max({}, {})", a.to_source(), b.to_source()),
        })
    }

    /// Refuses a size that is too intricate to reason about, or to be read back from [`to_source`](Self::to_source).
    pub fn check_limits(&self) -> Result<()> {
        SIZE_TERMS.check(self.weight())?;
        BRACKETS.check(self.nesting())
    }

    /// How deep the parser may have to go for its text: a sign, and two brackets for each derived atom.
    fn nesting(&self) -> usize {
        let operands = self.terms().iter().flat_map(|term| &term.factors).filter_map(Atom::operands);
        operands.map(|(a, b)| 3 + a.nesting().max(b.nesting())).max().unwrap_or(2)
    }

    /// Refuses a divisor of the user's that cannot be positive.
    pub fn check_divisor(&self) -> Result<()> {
        if self.at_most(&Size::ZERO) {
            return Err(Error::new(format!("cannot divide a size by {self}")).help("the divisor must be positive"));
        }
        Ok(())
    }
}

fn starts_name(letter: char) -> bool {
    continues_name(letter) && !letter.is_ascii_digit()
}

/// Anything beyond ASCII counts as a letter, so that every script's marks do.
fn continues_name(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || letter == '_' || !(letter.is_ascii() || letter.is_whitespace())
}

struct Parser<'a> {
    rest: &'a str,
    depth: usize,
}

impl<'a> Parser<'a> {
    fn sum(&mut self) -> Result<Size> {
        let mut sum = self.product()?;
        while let Some(operator) = self.eat(&['+', '-']) {
            let term = self.product()?;
            sum = bounded(if operator == '+' { sum + term } else { sum - term })?;
        }
        Ok(sum)
    }

    fn product(&mut self) -> Result<Size> {
        let mut product = self.nested()?;
        while let Some(operator) = self.eat(&['*', '/', '%']) {
            if operator == '/' {
                // Python's spelling of the same division.
                self.rest = self.rest.strip_prefix('/').unwrap_or(self.rest);
            }
            let factor = self.nested()?;
            product = bounded(match operator {
                '*' => product * factor,
                '/' => factor.check_divisor().map(|()| product.floor_div(&factor))?,
                _ => factor.check_divisor().map(|()| product.modulo(&factor))?,
            })?;
        }
        Ok(product)
    }

    fn nested(&mut self) -> Result<Size> {
        self.depth += 1;
        BRACKETS.check(self.depth)?;
        let size = self.factor()?;
        self.depth -= 1;
        bounded(size)
    }

    fn factor(&mut self) -> Result<Size> {
        match self.eat(&['-', '(', '\'']) {
            Some('-') => Ok(-self.nested()?),
            Some('(') => self.sum_before(')'),
            Some(_) => self.quoted().map(|name| Size::symbol(&name)),
            None if self.rest.starts_with(starts_name) => match self.take_while(continues_name) {
                function @ ("min" | "max") if self.eat(&['(']).is_some() => {
                    let a = self.sum_before(',')?;
                    let b = self.sum_before(')')?;
                    Ok(if function == "min" { a.minimum(&b) } else { a.maximum(&b) })
                }
                name => Ok(Size::symbol(name)),
            },
            None => match self.take_while(|digit| digit.is_ascii_digit()) {
                "" => Err(self.expected("a name or a number")),
                digits => Ok(digits.parse::<i64>().map_or(Size::OVERFLOWED, Size::from)),
            },
        }
    }

    fn sum_before(&mut self, end: char) -> Result<Size> {
        let size = self.sum()?;
        self.eat(&[end]).map(|_| size).ok_or_else(|| self.expected(&format!("`{end}`")))
    }

    /// The rest of a name in single quotes, in which a quote is doubled.
    fn quoted(&mut self) -> Result<String> {
        let mut name = String::new();
        loop {
            name += self.take_while(|letter| letter != '\'');
            self.eat(&['\'']).ok_or_else(|| self.expected("a closing quote"))?;
            let Some(rest) = self.rest.strip_prefix('\'') else { return Ok(name) };
            name.push('\'');
            self.rest = rest;
        }
    }

    /// Skips white space, and takes the next character if it is one of `wanted`.
    fn eat(&mut self, wanted: &[char]) -> Option<char> {
        self.rest = self.rest.trim_start();
        let next = self.rest.chars().next().filter(|next| wanted.contains(next))?;
        self.rest = &self.rest[next.len_utf8()..];
        Some(next)
    }

    fn take_while(&mut self, wanted: impl Fn(char) -> bool) -> &'a str {
        let (taken, rest) = self.rest.split_at(self.rest.find(|next| !wanted(next)).unwrap_or(self.rest.len()));
        self.rest = rest;
        taken
    }

    fn expected(&self, what: &str) -> Error {
        Error::new(match self.rest.trim() {
            "" => format!("expected {what} at the end"),
            rest => format!("expected {what} before {rest:?}"),
        })
    }
}

fn bounded(size: Size) -> Result<Size> {
    if size.is_overflowed() {
        return Err(Error::new("it does not fit in 63 bits, or has too many terms"));
    }
    size.check_limits().map(|()| size)
}
