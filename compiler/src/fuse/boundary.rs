//! The reasons that `explain` gives for the values that pass through memory.

use std::fmt;

/// Why a value passes through memory from one kernel to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Boundary {
    /// No skeleton does both jobs.
    NoSkeleton,
    /// The kernels iterate over different shapes.
    Shapes,
    /// The reader needs elements that other threads compute.
    OtherThreads,
    /// A third kernel must run between the two.
    Between,
    /// One kernel would need too many registers.
    TooLarge,
    /// One kernel would be slower.
    Slower,
    /// Fusion is turned off.
    Disabled,
}

impl fmt::Display for Boundary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Boundary::NoSkeleton => "no skeleton does the work of both kernels",
            Boundary::Shapes => "its reader iterates over another shape",
            Boundary::OtherThreads => "its reader needs elements that other threads compute",
            Boundary::Between => "another kernel must run before its reader",
            Boundary::TooLarge => "one kernel would need too many registers",
            Boundary::Slower => "one kernel would be slower",
            Boundary::Disabled => "fusion is turned off",
        })
    }
}
