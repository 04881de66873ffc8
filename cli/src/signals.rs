//! Requests to stop, which let a step finish and be saved.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;
use std::{io, mem, ptr};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::low_level;

/// What shells report for Ctrl-C.
pub const INTERRUPTED: u8 = 130;

/// Signals this many milliseconds apart are one request. `timeout` signals both a process and its group.
const ECHO: u64 = 50;

const NEVER: u64 = u64::MAX;

/// When the first request came, in milliseconds.
pub struct Stop(Arc<AtomicU64>);

impl Stop {
    /// Catches Ctrl-C, SIGTERM and a closed terminal's SIGHUP. A Ctrl-C after any of them ends the process at once.
    pub fn catch() -> io::Result<Stop> {
        let first = Arc::new(AtomicU64::new(NEVER));
        let start = Instant::now();
        // Under `nohup` the run is meant to go on.
        let hangup = Some(SIGHUP).filter(|&signal| !is_ignored(signal));
        for signal in [SIGINT, SIGTERM].into_iter().chain(hangup) {
            let first = first.clone();
            let handle = move || {
                let now = start.elapsed().as_millis() as u64;
                if now.saturating_sub(first.fetch_min(now, Relaxed)) > ECHO && signal == SIGINT {
                    low_level::exit(INTERRUPTED.into());
                }
            };
            // SAFETY: reading the clock, an atomic operation and `_exit` are all safe in a signal handler.
            unsafe { low_level::register(signal, handle)? };
        }
        Ok(Stop(first))
    }

    pub fn is_requested(&self) -> bool {
        self.0.load(Relaxed) != NEVER
    }
}

fn is_ignored(signal: libc::c_int) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and without a new action the call only reads the present one.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}
