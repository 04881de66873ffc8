//! The blocks of an attention's scores, on which the passes that prepare masks and biases agree with the kernels that read them.

use super::is_constant_in_runs;
use crate::size::{Size, Var};

/// The rows and the keys of a block of scores, of which each lane of a warp has 8 on the tensor cores.
pub const FRAGMENT_SIDE: u32 = 16;
/// The rows and the keys for which a block mask has one flag.
pub const MASK_BLOCK: u32 = 64;
/// A key whose bias is this far below the greatest of its row counts as masked. To matter, its score would have to make
/// that up, which is nearly the whole range of `f16`.
pub const HIDING_BIAS: f64 = 60_000.0;

/// Whether `offset` stays the same while `var` moves within a block of a mask.
pub fn is_constant_in_blocks(offset: &Size, var: Var) -> bool {
    is_constant_in_runs(offset, var, MASK_BLOCK)
}
