//! What the compiler says when it refuses: what was wrong, where, and what to do.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// The result of anything that the compiler may refuse.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A place in the user's Rust or RON source.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Location {
    /// The file's path.
    pub file: Arc<str>,
    /// The line, counted from 1. It is 0 in a file without lines, and `file` then names the place too.
    pub line: u32,
    /// The column, counted from 1.
    pub column: u32,
}

#[doc(hidden)]
impl Location {
    /// The place that called the outermost `#[track_caller]` function.
    #[track_caller]
    pub fn caller() -> Location {
        let caller = std::panic::Location::caller();
        Location { file: caller.file().into(), line: caller.line(), column: caller.column() }
    }

    /// A place in a file that has no lines, such as a node of an ONNX model.
    pub fn named(place: &str) -> Location {
        Location { file: place.into(), line: 0, column: 0 }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let file = printable(&self.file);
        if self.line == 0 { f.write_str(&file) } else { write!(f, "{file}:{}:{}", self.line, self.column) }
    }
}

/// A mistake in a graph, or in the sizes or values given to it.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Error {
    /// What was wrong.
    pub message: String,
    /// Where, if a line of source is to blame.
    pub location: Option<Location>,
    /// What to do about it.
    pub help: Option<String>,
}

#[doc(hidden)]
impl Error {
    /// An error with a message alone.
    pub fn new(message: impl Into<String>) -> Error {
        Error { message: message.into(), location: None, help: None }
    }

    /// A broken invariant of the compiler, which is never the user's mistake.
    pub fn internal(message: impl fmt::Display) -> Error {
        Error::new(format!("internal error: {message}")).help("this is a bug in symfuse; please report it")
    }

    /// Adds advice.
    pub fn help(self, help: impl Into<String>) -> Error {
        Error { help: Some(help.into()), ..self }
    }

    /// Blames `location`, unless a place is blamed already.
    pub fn at(mut self, location: &Location) -> Error {
        self.location.get_or_insert_with(|| location.clone());
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable_lines(&self.message))?;
        if let Some(location) = &self.location {
            write!(f, "\n  --> {location}")?;
        }
        if let Some(help) = &self.help {
            write!(f, "\n  help: {}", printable_lines(help))?;
        }
        Ok(())
    }
}

impl fmt::Debug for Error {
    /// The same as `Display`, since this is what `unwrap` and a failed `main` print.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}

/// `name` with the characters that a terminal would obey, rather than show, escaped as in Rust.
pub fn printable(name: &str) -> String {
    escaped(name, &[])
}

/// `name` in quotes. Unlike `{:?}`, it leaves combining marks with their letters.
pub fn quoted(name: &str) -> String {
    format!("\"{}\"", printable(&name.replace('\\', "\\\\").replace('"', "\\\"")))
}

/// As [`printable`], for a whole message, which keeps its line breaks and tabs.
pub fn printable_lines(text: &str) -> String {
    escaped(&with_marks(text), &['\n', '\t'])
}

/// `text` with the combining marks that `{:?}` has escaped in the names that it quotes, without which many scripts cannot be read.
fn with_marks(text: &str) -> String {
    let mut pieces = text.split("\\u{");
    let mut restored = String::from(pieces.next().unwrap_or_default());
    for piece in pieces {
        let is_escape = restored.chars().rev().take_while(|&it| it == '\\').count() % 2 == 0;
        let mark = piece.split_once('}').filter(|_| is_escape).and_then(|(digits, rest)| {
            let mark = char::from_u32(u32::from_str_radix(digits, 16).ok()?)?;
            // A string's own `escape_debug` spares the marks that follow a letter, and nothing else that `{:?}` escapes.
            (!mark.is_ascii() && format!("a{mark}").escape_debug().count() == 2).then(|| format!("{mark}{rest}"))
        });
        restored += &mark.unwrap_or_else(|| format!("\\u{{{piece}"));
    }
    restored
}

fn escaped(text: &str, kept: &[char]) -> String {
    // Beside the control codes, Unicode's line breaks and what changes the direction of writing.
    let is_obeyed = |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let shown = |c: char| if is_obeyed(c) && !kept.contains(&c) { c.escape_default().to_string() } else { c.into() };
    text.chars().map(shown).collect()
}

/// Advice for someone who wrote `unknown`: the nearest of the `known` names, if any is near.
pub fn suggest<'a>(unknown: &str, known: impl IntoIterator<Item = &'a str>) -> Option<String> {
    // Nobody types longer names, and comparing them takes quadratic time.
    let typed = known.into_iter().filter(|name| name.len().max(unknown.len()) <= 256);
    let lower = unknown.to_lowercase();
    let slips = typed.filter_map(|name| Some((slips(&lower, &name.to_lowercase())?, name)));
    slips.min().map(|(_, nearest)| format!("did you mean {nearest:?}?"))
}

/// The edits that make `meant` of `typed`, if they are few enough to be slips. In a short name one wrong letter makes
/// another word, as with `Svd` and `Sgd`, so only letters that are swapped or doubled count there.
fn slips(typed: &str, meant: &str) -> Option<usize> {
    let edits = strsim::osa_distance(typed, meant);
    let has_same_letters = typed.chars().collect::<BTreeSet<_>>() == meant.chars().collect();
    (edits <= typed.chars().count().saturating_sub(1) / 4 || (edits == 1 && has_same_letters)).then_some(edits)
}

#[test]
fn only_a_slip_gets_a_suggestion() {
    let known = ["Sgd", "Std", "Exp", "Mean", "Sin", "Softmax", "LayerNorm", "w1"];
    for typed in ["Svd", "Expm", "Median", "Sinc", "w2", ""] {
        assert_eq!(suggest(typed, known), None, "{typed}");
    }
    for (typed, meant) in
        [("SGD", "Sgd"), ("Maen", "Mean"), ("Expp", "Exp"), ("Sofmax", "Softmax"), ("layer_norm", "LayerNorm")]
    {
        assert_eq!(suggest(typed, known), Some(format!("did you mean {meant:?}?")));
    }
}

#[test]
fn a_quoted_name_keeps_its_combining_marks() {
    for name in ["नमस्ते", "e\u{301}"] {
        assert_eq!(Error::new(format!("no {name:?}")).to_string(), format!("no \"{name}\""));
    }
    for name in ["\\u{301}", "\u{202e}", "\u{1b}", "\u{200b}"] {
        assert_eq!(Error::new(format!("no {name:?}")).to_string(), format!("no {name:?}"));
    }
}
