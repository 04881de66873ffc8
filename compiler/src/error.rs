//! What the compiler says when it refuses: what was wrong, where, and what to do.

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
        if self.line == 0 { f.write_str(&self.file) } else { write!(f, "{}:{}:{}", self.file, self.line, self.column) }
    }
}

/// A mistake in a graph, or in the sizes or values given to it.
#[derive(Clone, PartialEq, Eq)]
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
        f.write_str(&self.message)?;
        if let Some(location) = &self.location {
            write!(f, "\n  --> {location}")?;
        }
        if let Some(help) = &self.help {
            write!(f, "\n  help: {help}")?;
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

/// Advice for someone who wrote `unknown`: the nearest of the `known` names, if any is near.
pub fn suggest<'a>(unknown: &str, known: impl IntoIterator<Item = &'a str>) -> Option<String> {
    // Nobody types longer names, and comparing them takes quadratic time.
    let typed = known.into_iter().filter(|name| name.len().max(unknown.len()) <= 256);
    let lower = unknown.to_lowercase();
    let scored = typed.map(|name| (strsim::osa_distance(&lower, &name.to_lowercase()), name));
    let (distance, nearest) = scored.min()?;
    (distance <= unknown.chars().count().div_ceil(3)).then(|| format!("did you mean {nearest:?}?"))
}
