//! Telling the user that symfuse has taken a slower way.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::sync::Mutex;

use crate::sync::lock;

/// Writes `message` to standard error, unless this process has already.
pub(crate) fn warn_once(message: String) {
    static GIVEN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if lock(&GIVEN).insert(message.clone()) {
        let _ = writeln!(io::stderr(), "warning: {message}");
    }
}
