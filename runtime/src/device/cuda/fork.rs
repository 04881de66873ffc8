//! Noticing a `fork`. The child of a process that has started the driver shares its handles but not its threads, so a
//! call there may hang, or free what the parent still uses. The child therefore makes none.

use std::sync::Once;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::Result;
use crate::device::ErrorKind;

static IS_FORKED: AtomicBool = AtomicBool::new(false);

/// Says that the driver has started, so that children forked from now on cannot use it.
pub(super) fn watch() {
    extern "C" fn in_child() {
        IS_FORKED.store(true, Relaxed);
    }
    static WATCHING: Once = Once::new();
    // SAFETY: the handler only stores to an atomic, which a child may do however many threads its parent had.
    WATCHING.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
}

/// Fails `call` in such a child.
pub(super) fn check(call: &'static str) -> Result<()> {
    if IS_FORKED.load(Relaxed) { Err(ErrorKind::Forked.of(call)) } else { Ok(()) }
}
