//! What the warp-specialised kernels of matmul and attention have in common.

use crate::dtype::DType;
use crate::schedule::{WARP, parameters};
use crate::target::InstructionFamily;

/// The threads of a warpgroup.
pub const WARPGROUP: u32 = 128;

parameters! {
    /// A shape of the instruction, for which `common/wgmma` defines a helper. It always has 64 rows.
    pub struct WgmmaShape => {
        n: u32,
        dtype: DType,
        is_tf32: bool,
        /// Whether the left operand comes from registers, and not from shared memory.
        a_in_registers: bool,
    }

    /// The registers of each thread, once the producers have given up those that they do not need.
    #[derive(Clone, Copy)]
    pub struct RegisterSplit => {
        pub producer: u32,
        pub consumer: u32,
    }
}

impl WgmmaShape {
    pub fn new(n: u32, dtype: DType, a_in_registers: bool) -> WgmmaShape {
        WgmmaShape { n, dtype, is_tf32: dtype == DType::F32, a_in_registers }
    }
}

impl RegisterSplit {
    /// For two consumer warpgroups, whose producers only start TMA.
    pub const WITH_TMA: RegisterSplit = RegisterSplit { producer: 40, consumer: 232 };
    /// For two whose producers compute addresses or elements.
    pub const WITH_THREAD_LOADS: RegisterSplit = RegisterSplit { producer: 88, consumer: 208 };
    /// For one, where two blocks share a multiprocessor.
    pub const TWO_BLOCKS: RegisterSplit = RegisterSplit { producer: 24, consumer: 232 };
}

impl InstructionFamily {
    /// The threads of a block that load. Registers move between whole warpgroups, so with `wgmma` they are one.
    pub(in crate::schedule) fn producer_threads(self) -> u32 {
        if self == InstructionFamily::Wgmma { WARPGROUP } else { WARP }
    }

    /// The arrivals with which a warpgroup releases a stage: one for each warp, or for each thread that has read it.
    pub(in crate::schedule) fn warpgroup_arrivals(self) -> u32 {
        if self == InstructionFamily::Wgmma { WARPGROUP / WARP } else { WARPGROUP }
    }
}
