//! Large files, mapped into memory, which another process may rewrite or truncate at any time.
//!
//! Reading a page that truncation took away raises SIGBUS. The handler here puts zeros in place of that mapping, so the
//! reader goes on. Whatever takes elements from an array then calls [`check_unchanged`] before it acts on them.

use std::ffi::{c_int, c_void};
use std::fs::{File, Metadata};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Mutex, Once, OnceLock};
use std::time::SystemTime;
use std::{io, iter, mem, ptr};

use bytes::Bytes;
use memmap2::Mmap;

use crate::sync::lock;
use crate::{Array, Error, Result};

/// What changes when a file's contents do. Replacing the file by a rename changes neither.
#[derive(PartialEq)]
pub(super) struct Version {
    length: u64,
    modified: SystemTime,
}

impl Version {
    pub fn of(metadata: &Metadata) -> io::Result<Version> {
        Ok(Version { length: metadata.len(), modified: metadata.modified()? })
    }

    /// Fails unless `file` is still at this version.
    pub fn check(&self, file: &File) -> io::Result<()> {
        if Version::of(&file.metadata()?)? == *self { Ok(()) } else { Err(changed()) }
    }
}

fn changed() -> io::Error {
    io::Error::other(
        "the file was changed while it was in use\n  help: write the new file under another name, then rename it",
    )
}

/// The record of one mapping. Records form a list that only grows, so that the signal handler can walk it without a lock.
#[derive(Default)]
struct Record {
    start: AtomicUsize,
    /// It is 0 while the record is free.
    length: AtomicUsize,
    is_zeroed: AtomicBool,
    file: Mutex<Option<(PathBuf, File, Version)>>,
    next: OnceLock<Box<Record>>,
}

static FIRST: OnceLock<Box<Record>> = OnceLock::new();

impl Record {
    fn holding(address: usize) -> Option<&'static Record> {
        let mut records = iter::successors(FIRST.get(), |record| record.next.get()).map(Box::as_ref);
        records.find(|record| {
            let length = record.length.load(SeqCst);
            address.wrapping_sub(record.start.load(SeqCst)) < length
        })
    }

    fn claim(file: (PathBuf, File, Version)) -> &'static Record {
        let mut record: &'static Record = FIRST.get_or_init(Box::default);
        loop {
            if let free @ None = &mut *lock(&record.file) {
                *free = Some(file);
                return record;
            }
            record = record.next.get_or_init(Box::default);
        }
    }
}

struct Mapping {
    map: Mmap,
    record: &'static Record,
}

impl AsRef<[u8]> for Mapping {
    fn as_ref(&self) -> &[u8] {
        &self.map
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        self.record.length.store(0, SeqCst);
        *lock(&self.record.file) = None;
    }
}

/// Maps all of `file`, which is at `version`.
pub(super) fn map(path: &Path, file: File, version: Version) -> io::Result<Bytes> {
    handle_sigbus();
    // SAFETY: the mapping is only read, and what was read from a file that changed is discarded.
    let map = unsafe { Mmap::map(&file)? };
    let record = Record::claim((path.into(), file, version));
    record.is_zeroed.store(false, SeqCst);
    record.start.store(map.as_ptr().addr(), SeqCst);
    record.length.store(map.len(), SeqCst);
    Ok(Bytes::from_owner(Mapping { map, record }))
}

/// Fails if `bytes` lie in a mapped file that has changed. Call it after reading them. Other bytes cost no system call.
pub(crate) fn check_unchanged(bytes: &[u8]) -> Result<()> {
    let Some(record) = Record::holding(bytes.as_ptr().addr()) else { return Ok(()) };
    let Some((path, file, version)) = &*lock(&record.file) else { return Ok(()) };
    let outcome = if record.is_zeroed.load(SeqCst) { Err(changed()) } else { version.check(file) };
    outcome.map_err(Error::io(path))
}

/// `bytes`, copied if they lie in a mapped file.
pub(super) fn detached_bytes(bytes: &Bytes) -> Result<Bytes> {
    Ok(copy_if_mapped(bytes)?.unwrap_or_else(|| bytes.clone()))
}

/// `array`, copied if it lies in a mapped file.
pub(crate) fn detached(array: &Array) -> Result<Array> {
    let Some(copy) = copy_if_mapped(array.as_bytes())? else { return Ok(array.clone()) };
    Ok(Array::from_bytes(array.dtype(), array.shape(), copy)?)
}

fn copy_if_mapped(bytes: &[u8]) -> Result<Option<Bytes>> {
    let copy = Record::holding(bytes.as_ptr().addr()).map(|_| Bytes::copy_from_slice(bytes));
    check_unchanged(bytes).map(|()| copy)
}

/// What the process did with SIGBUS before.
static PREVIOUS: OnceLock<libc::sigaction> = OnceLock::new();

fn handle_sigbus() {
    static INSTALL: Once = Once::new();
    // SAFETY: all zeros is a valid `sigaction`, and the handler calls only what a handler may.
    INSTALL.call_once(|| unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(libc::SIGBUS, ptr::null(), &mut action);
        PREVIOUS.get_or_init(|| action);
        action.sa_sigaction = on_sigbus as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &action, ptr::null_mut());
    });
}

/// On return the instruction that faulted runs again: on zeros if the address was ours, and otherwise into the handler
/// that the process had before.
extern "C" fn on_sigbus(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid `info`, and a record's range is a live mapping of ours while it is being read.
    unsafe {
        if let Some(record) = Record::holding((*info).si_addr().addr()) {
            record.is_zeroed.store(true, SeqCst);
            let start = ptr::without_provenance_mut(record.start.load(SeqCst));
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
            if libc::mmap(start, record.length.load(SeqCst), libc::PROT_READ, flags, -1, 0) != libc::MAP_FAILED {
                return;
            }
        }
        if let Some(previous) = PREVIOUS.get() {
            libc::sigaction(signal, previous, ptr::null_mut());
        }
    }
}
