//! The ways in which a device fails.

use std::fmt;
use std::panic::Location;

/// A call to a device that failed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Error {
    /// How it failed.
    pub kind: ErrorKind,
    /// The call, such as `cuMemAlloc`.
    pub call: &'static str,
    /// What was wrong, where more is known than the kind.
    pub detail: Option<Box<str>>,
    /// The line of the user's program that led to the call.
    pub location: Option<&'static Location<'static>>,
}

/// How a call to a device failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ErrorKind {
    /// There is no NVIDIA GPU, or no driver for it.
    #[error("no NVIDIA GPU was found, or its driver is not installed")]
    NoDevice,
    /// There are GPUs, but not this one.
    #[error("there is no GPU with that number")]
    InvalidDevice,
    /// The driver has not been initialised.
    #[error("the driver is not initialised")]
    NotInitialized,
    /// The driver is shutting down.
    #[error("the driver is shutting down")]
    Deinitialized,
    /// This process is a child that was forked after its parent had started the driver.
    #[error("this process was forked after its parent had started CUDA, and cannot use a GPU")]
    Forked,
    /// The context is not one, or has been destroyed.
    #[error("the GPU's context is not valid")]
    InvalidContext,
    /// An argument is out of its range.
    #[error("an argument is not valid")]
    InvalidValue,
    /// A module has no kernel or symbol of that name.
    #[error("the kernel or symbol was not found")]
    NotFound,
    /// A file of source or code is not there.
    #[error("the file was not found")]
    FileNotFound,
    /// The device has too little memory. It can still be used.
    #[error("the device is out of memory{}", shortfall(*requested, *free))]
    #[non_exhaustive]
    OutOfMemory {
        /// The bytes asked for, unless the driver wanted them for itself.
        requested: Option<usize>,
        /// The bytes that were free, if the device can tell.
        free: Option<usize>,
    },
    /// A kernel crashed, with the error of this name. Every later call to that GPU fails in the same way.
    #[error("a kernel crashed ({0}), and this process can no longer use the GPU")]
    LaunchFailed(String),
    /// On `emulated`, a kernel used an index that a span, a view or a shared array does not have. The device can still
    /// be used.
    #[error("thread {thread:?} of block {block:?} used the index {index} of {array}, which has {len} positions")]
    #[non_exhaustive]
    OutOfBounds {
        /// The thread's x, y and z in its block.
        thread: [u32; 3],
        /// The block's x, y and z in the grid.
        block: [u32; 3],
        /// What was indexed.
        array: Box<str>,
        /// The index.
        index: i64,
        /// The number of positions.
        len: i64,
    },
    /// A launch asked for more registers, threads or shared memory than a multiprocessor has.
    #[error("the launch needs more registers, threads or shared memory than the device has")]
    OutOfResources,
    /// A kernel ran for longer than the display's watchdog allows. Every later call to that GPU fails in the same way.
    #[error("a kernel ran for too long, and this process can no longer use the GPU")]
    TimedOut,
    /// A texture is to be sampled in a way that the device cannot.
    #[error("the texturing mode is incompatible")]
    IncompatibleTexturing,
    /// Kernels did not compile.
    #[error("the kernels did not compile:\n{log}")]
    #[non_exhaustive]
    Compile {
        /// What the compiler said.
        log: String,
    },
    /// Any other error, by the name that the driver or library has for it.
    #[error("{0}")]
    Other(String),
}

fn shortfall(requested: Option<usize>, free: Option<usize>) -> String {
    match (requested, free) {
        (Some(requested), Some(free)) => format!(": {requested} bytes were asked for and {free} are free"),
        (Some(requested), None) => format!(": {requested} bytes were asked for"),
        (None, _) => String::new(),
    }
}

impl ErrorKind {
    /// The error of `call` failing in this way.
    pub(crate) fn of(self, call: &'static str) -> crate::Error {
        Error { kind: self, call, detail: None, location: None }.into()
    }

    /// The same, with what was wrong.
    pub(crate) fn because(self, call: &'static str, detail: impl Into<String>) -> crate::Error {
        Error { kind: self, call, detail: Some(detail.into().into()), location: None }.into()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} failed: {}", self.call, self.kind)?;
        if let Some(detail) = &self.detail {
            write!(f, ": {detail}")?;
        }
        if let Some(location) = self.location {
            write!(f, "\n  --> {location}")?;
        }
        match self.kind {
            ErrorKind::NoDevice => {
                f.write_str("\n  help: install NVIDIA's driver, or use the `cpu` or `emulated` device")
            }
            ErrorKind::InvalidDevice => f.write_str("\n  help: `symfuse doctor` lists the GPUs, which count from 0"),
            ErrorKind::Forked => f.write_str("\n  help: fork before the first use of a GPU, or spawn a new process"),
            _ => Ok(()),
        }
    }
}

impl std::error::Error for Error {}
