//! The reasons that `explain` gives for the values that pass through memory.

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
