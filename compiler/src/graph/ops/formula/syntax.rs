//! The text of a formula, as a tree whose every node knows where it was written.

use crate::error::Error;
use crate::limits::BRACKETS;
use crate::scalar::{Number, Reducer};

/// The binary operators with their precedences. A spelling comes before any that it starts with.
const OPERATORS: &[(&str, u8)] = &[
    ("or", 1),
    ("and", 2),
    ("==", COMPARISON),
    ("!=", COMPARISON),
    ("<=", COMPARISON),
    (">=", COMPARISON),
    ("<", COMPARISON),
    (">", COMPARISON),
    ("+", 5),
    ("-", 5),
    ("**", POWER),
    ("^", POWER),
    ("*", 6),
    ("//", 6),
    ("/", 6),
    ("%", 6),
];
const COMPARISON: u8 = 4;
const POWER: u8 = 7;

const REDUCERS: &[(&str, Reducer)] =
    &[("sum", Reducer::Sum), ("prod", Reducer::Prod), ("max", Reducer::Max), ("min", Reducer::Min)];

/// `name[indices] = value`.
pub struct Formula<'a> {
    pub indices: Vec<Binder<'a>>,
    pub value: Expr<'a>,
}

/// A new index: `i`, `i < extent`, or if it is `inclusive`, `i <= extent`.
pub struct Binder<'a> {
    pub name: &'a str,
    pub extent: Option<Expr<'a>>,
    pub inclusive: bool,
}

pub struct Expr<'a> {
    /// Its name, number or operator, as a slice of the formula's text.
    pub word: &'a str,
    pub kind: Kind<'a>,
    pub args: Vec<Expr<'a>>,
    depth: usize,
}

pub enum Kind<'a> {
    Number(Number),
    /// An index, a size or a scalar.
    Name,
    /// An element of a tensor, whose subscripts are the arguments.
    Read,
    /// A function or an operator.
    Call,
    /// A reduction of the one argument.
    Reduce(Reducer, Vec<Binder<'a>>),
}

/// An error, and the slice of the formula's text that it blames.
pub struct Mistake<'a>(pub &'a str, pub Error);

pub type Outcome<'a, T> = Result<T, Mistake<'a>>;

impl<'a> Mistake<'a> {
    pub fn new(word: &'a str, message: impl Into<String>, help: impl Into<String>) -> Mistake<'a> {
        Mistake(word, Error::new(message).help(help))
    }

    /// The error with the line of `text` that it is about, underlined.
    pub fn show(self, text: &str) -> Error {
        let Mistake(word, error) = self;
        let (before, after) = text.split_at(word.as_ptr().addr() - text.as_ptr().addr());
        let before = before.rsplit('\n').next().unwrap_or_default().trim_start();
        let indent = " ".repeat(before.chars().count());
        let marks = "^".repeat(word.chars().count().max(1));
        let after = after.lines().next().unwrap_or_default();
        Error { message: format!("{}\n    {before}{after}\n    {indent}{marks}", error.message), ..error }
    }
}

pub fn parse(text: &str) -> Result<Formula<'_>, Error> {
    Parser { rest: text, depth: 0 }.formula().map_err(|mistake| mistake.show(text))
}

impl<'a> Formula<'a> {
    /// The names that it does not bind, each once.
    pub fn free_names(&self) -> Vec<&'a str> {
        let names: indexmap::IndexSet<_> = free_under(&self.indices, &self.value).into_iter().collect();
        names.into_iter().collect()
    }
}

impl<'a> Expr<'a> {
    /// The names that it does not bind.
    pub fn free_names(&self) -> Vec<&'a str> {
        if let Kind::Reduce(_, binders) = &self.kind {
            return free_under(binders, &self.args[0]);
        }
        let own = matches!(self.kind, Kind::Name | Kind::Read).then_some(self.word);
        own.into_iter().chain(self.args.iter().flat_map(Expr::free_names)).collect()
    }

    pub fn is_name(&self, name: &str) -> bool {
        matches!(self.kind, Kind::Name) && self.word == name
    }

    pub fn is_call(&self, names: &[&str]) -> bool {
        matches!(self.kind, Kind::Call) && names.contains(&self.word)
    }
}

fn free_under<'a>(binders: &[Binder<'a>], body: &Expr<'a>) -> Vec<&'a str> {
    let names = binders.iter().flat_map(|binder| &binder.extent).chain([body]).flat_map(Expr::free_names);
    names.filter(|name| binders.iter().all(|binder| binder.name != *name)).collect()
}

struct Parser<'a> {
    rest: &'a str,
    depth: usize,
}

impl<'a> Parser<'a> {
    fn formula(&mut self) -> Outcome<'a, Formula<'a>> {
        self.name().ok_or_else(|| self.expected("the name of the result"))?;
        let indices = if self.eat("[").is_some() { self.list("]")? } else { Vec::new() };
        let indices = indices.into_iter().map(binder).collect::<Outcome<'a, _>>()?;
        self.eat("=").ok_or_else(|| self.expected("`=`"))?;
        let value = self.expression(0)?;
        if self.rest.trim().is_empty() { Ok(Formula { indices, value }) } else { Err(self.expected("an operator")) }
    }

    /// An expression whose operators have at least the precedence `least`.
    fn expression(&mut self, least: u8) -> Outcome<'a, Expr<'a>> {
        self.depth += 1;
        BRACKETS.check(self.depth).map_err(|error| Mistake(&self.rest[..0], error))?;
        let mut left = self.operand()?;
        let mut compared = false;
        while let Some((word, level)) = self.operator(least) {
            if std::mem::replace(&mut compared, level == COMPARISON) && compared {
                return Err(Mistake::new(word, "comparisons do not chain", "write `a < b and b < c`"));
            }
            let right = self.expression(if level == POWER { level } else { level + 1 })?;
            left = node(word, Kind::Call, vec![left, right])?;
        }
        self.depth -= 1;
        Ok(left)
    }

    fn operator(&mut self, least: u8) -> Option<(&'a str, u8)> {
        let &(spelling, level) = OPERATORS.iter().find(|(spelling, _)| self.sees(spelling))?;
        (level >= least).then(|| (self.take(spelling.len()), level))
    }

    fn operand(&mut self) -> Outcome<'a, Expr<'a>> {
        for (prefix, level) in [("-", POWER), ("not", COMPARISON)] {
            if let Some(word) = self.eat(prefix) {
                return node(word, Kind::Call, vec![self.expression(level)?]);
            }
        }
        if self.eat("(").is_some() {
            let inner = self.expression(0)?;
            return self.eat(")").map(|_| inner).ok_or_else(|| self.expected("`)`"));
        }
        if self.rest.starts_with(|letter: char| letter.is_ascii_digit() || letter == '.') {
            return self.number();
        }
        let word = self.name().ok_or_else(|| self.expected("a number, a name or `(`"))?;
        if self.eat("[").is_some() {
            return node(word, Kind::Read, self.list("]")?);
        }
        if self.eat("(").is_none() {
            return node(word, if word == "inf" { Kind::Number(f64::INFINITY.into()) } else { Kind::Name }, Vec::new());
        }
        let mut args = self.list(")")?;
        let Some(&(_, reducer)) = REDUCERS.iter().find(|(name, _)| *name == word) else {
            return node(word, Kind::Call, args);
        };
        if args.len() < 2 {
            return Err(Mistake::new(
                word,
                format!("{word} needs an index and a value"),
                format!("write {word}(i, x[i])"),
            ));
        }
        let depth = args.iter().map(|arg| arg.depth + 1).max().unwrap_or(0);
        let body = args.split_off(args.len() - 1);
        let binders = args.into_iter().map(binder).collect::<Outcome<'a, _>>()?;
        node(word, Kind::Reduce(reducer, binders), body).map(|reduction| Expr { depth, ..reduction })
    }

    fn list(&mut self, end: &str) -> Outcome<'a, Vec<Expr<'a>>> {
        let mut items = Vec::new();
        while self.eat(end).is_none() {
            items.push(self.expression(0)?);
            if self.eat(",").is_none() && !self.sees(end) {
                return Err(self.expected(&format!("`,` or `{end}`")));
            }
        }
        Ok(items)
    }

    fn number(&mut self) -> Outcome<'a, Expr<'a>> {
        let signed = |at: usize| self.rest[..at].ends_with(['e', 'E']);
        let ends =
            |&(at, letter): &(usize, char)| !(in_name(letter) || letter == '.' || "+-".contains(letter) && signed(at));
        let word = self.take(self.rest.char_indices().find(ends).map_or(self.rest.len(), |(at, _)| at));
        let number = word.parse::<i64>().map(Number::from).or_else(|_| word.parse::<f64>().map(Number::from));
        let wrong = |_| Mistake::new(word, format!("{word} is not a number"), "a product needs its `*`");
        node(word, Kind::Number(number.map_err(wrong)?), Vec::new())
    }

    /// A plain word, or any text in single quotes.
    fn name(&mut self) -> Option<&'a str> {
        self.rest = self.rest.trim_start();
        if let Some((name, rest)) = self.rest.strip_prefix('\'').and_then(|rest| rest.split_once('\'')) {
            self.rest = rest;
            return Some(name);
        }
        let length = self.rest.find(|letter| !in_name(letter) && letter != '.').unwrap_or(self.rest.len());
        (length > 0).then(|| self.take(length))
    }

    /// Skips white space, and says whether `token` comes next.
    fn sees(&mut self, token: &str) -> bool {
        self.rest = self.rest.trim_start();
        self.rest.strip_prefix(token).is_some_and(|after| !(token.ends_with(in_name) && after.starts_with(in_name)))
    }

    fn eat(&mut self, token: &str) -> Option<&'a str> {
        self.sees(token).then(|| self.take(token.len()))
    }

    fn take(&mut self, length: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(length);
        self.rest = rest;
        taken
    }

    fn expected(&self, what: &str) -> Mistake<'a> {
        let help = "a formula reads y[i] = sum(j, w[i, j] * x[j]); see docs/formulas.md";
        Mistake::new(&self.rest[..0], format!("cannot read the formula: expected {what}"), help)
    }
}

fn in_name(letter: char) -> bool {
    letter.is_alphanumeric() || letter == '_'
}

fn node<'a>(word: &'a str, kind: Kind<'a>, args: Vec<Expr<'a>>) -> Outcome<'a, Expr<'a>> {
    let depth = args.iter().map(|arg| arg.depth + 1).max().unwrap_or(0);
    // Each operator of a chain counts, which bounds every recursion over the tree.
    BRACKETS.check(depth).map_err(|error| Mistake(word, error))?;
    Ok(Expr { word, kind, args, depth })
}

fn binder(mut expr: Expr<'_>) -> Outcome<'_, Binder<'_>> {
    let extent = if expr.is_call(&["<", "<="]) { expr.args.pop() } else { None };
    let inclusive = expr.word == "<=";
    let index = if extent.is_some() { &expr.args[0] } else { &expr };
    match index.kind {
        Kind::Name => Ok(Binder { name: index.word, extent, inclusive }),
        _ => Err(Mistake::new(index.word, "expected a new index, such as `i` or `i < n`", NOT_AN_INDEX)),
    }
}

/// Advice for someone who gave a value where an index is introduced.
pub const NOT_AN_INDEX: &str = "`max` and `min` reduce over an index; `maximum` and `minimum` compare two values";
