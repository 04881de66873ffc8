//! Stage 5: a skeleton and its tile sizes for each fusion.
//!
//! Each kind of fusion has a folder here, and one of the same name in `templates/`. A folder offers `candidates`, the
//! strategies that suit a fusion at given sizes with the likeliest first, and `build`, which makes the [`Task`]s of one.
//!
//! Sizes stay symbolic in the kernels. Their values only choose among a few *variants* of a fusion, each of which is
//! built once, so a new size usually costs a lookup.

mod attention;
mod collective;
mod convolution;
mod custom;
mod elementwise;
mod fft;
mod linalg;
mod loops;
mod matmul;
mod reduce;
mod scan;
mod scatter;
mod sort;

// What those have in common.
mod analysis;
mod builder;
mod kernel;
mod library;
mod opaque;
mod task;
mod template;

// What drives them.
mod cover;
mod horizontal;
mod offsets;
mod scheduler;
mod strategy;

use analysis::FusionAnalysis;
use builder::{Builder, Precomputed};
pub use cover::Cover;
use elementwise::map;
pub use kernel::*;
pub use library::{
    Axis, Convolution, Decomposing, Epilogue, Exchange, Factorisation, Matmul, Routine, Strided, Transforms, Trsm,
};
pub use reduce::{ColumnTile, ColumnTotal, Direction, Reduction, RowCache, Tiling};
pub use scheduler::{Choices, Scheduler};
pub(crate) use strategy::FusionVariant;
use strategy::{Assumptions, Job, NARROW_LIMIT};
pub use task::{Call, Stored, Task};
pub use template::*;
