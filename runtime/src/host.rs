//! The host's memory. Linux grants more than it has and then kills the process, so what cannot fit is refused first.

use symfuse_compiler::error::{Error, Result};

/// The bytes in the number of pages that `sysconf` gives for `name`.
fn bytes(name: libc::c_int) -> usize {
    // SAFETY: `sysconf` takes any number.
    let [pages, bytes] = [name, libc::_SC_PAGESIZE].map(|name| unsafe { libc::sysconf(name) }.max(0) as usize);
    pages * bytes
}

pub(crate) fn total_bytes() -> usize {
    bytes(libc::_SC_PHYS_PAGES)
}

pub(crate) fn free_bytes() -> usize {
    bytes(libc::_SC_AVPHYS_PAGES)
}

/// Refuses a `task` that needs more than all of the memory.
pub(crate) fn require_memory(task: &str, needed: u64) -> Result<()> {
    let total = total_bytes();
    if needed <= total as u64 {
        return Ok(());
    }
    Err(Error::new(format!("{task} needs at least {needed} bytes, and the host has {total}")))
}
