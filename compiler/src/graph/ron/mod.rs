//! Graph files. `docs/ron.md` describes the format.
//!
//! A file is the log, spelled out: `syntax` reads text into nodes whose arguments are still names, `block` orders and
//! applies them, and `save` writes the log back. None of them knows any one operation.
//!
//! An operation's fields are read by their [`Form`](super::param::Form), and names resolve within one block of nodes.
//! So a new operation, field or form changes the meaning of no file, and neither does a field that holds a block of its
//! own, such as the body of a loop. Unknown ones are refused, never ignored.

mod block;
mod layer;
mod load;
mod node;
mod save;
mod syntax;

use ::ron::Options;
use ::ron::extensions::Extensions;
use ::ron::ser::PrettyConfig;
pub use load::read;
use serde::Serialize;
pub(super) use syntax::default_value;

/// The newest format that is read, and the one that is written.
const FORMAT: u64 = 1;

pub(super) fn options() -> Options {
    Options::default().with_default_extension(Extensions::IMPLICIT_SOME)
}

/// The RON text of a string or of plain data, on one line.
pub(super) fn spell(data: &(impl Serialize + ?Sized)) -> String {
    let one_line = PrettyConfig::new().compact_structs(true).compact_arrays(true).compact_maps(true);
    options().to_string_pretty(data, one_line).expect("plain data always has a spelling")
}
