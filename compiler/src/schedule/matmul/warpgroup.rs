//! What the warp-specialised kernels of matmul and attention have in common.

use crate::dtype::DType;
use crate::schedule::{WARP, parameters};
use crate::target::InstructionFamily;

/// The threads of a warpgroup.
pub const WARPGROUP: u32 = 128;
/// The registers of a multiprocessor, for each thread of a warpgroup.
const REGISTER_FILE: u32 = 512;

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
    /// For several consumer `warpgroups`. Producers that only start TMA need fewer than those with `thread_loads`.
    pub fn new(warpgroups: u32, thread_loads: bool) -> RegisterSplit {
        let at_launch = REGISTER_FILE / (warpgroups + 1) / 8 * 8 * (warpgroups + 1);
        let consumer = (at_launch - if thread_loads { 64 } else { 32 }) / warpgroups / 8 * 8;
        let consumer = if thread_loads && warpgroups == 2 { consumer - 8 } else { consumer };
        RegisterSplit { producer: at_launch - warpgroups * consumer, consumer }
    }

    /// For one, where two blocks share a multiprocessor.
    pub const TWO_BLOCKS: RegisterSplit = RegisterSplit { producer: 24, consumer: 232 };
}

impl InstructionFamily {
    /// The threads of a block that load. Registers move between whole warpgroups, so with `wgmma` they are one.
    pub(in crate::schedule) fn producer_threads(self) -> u32 {
        if self == InstructionFamily::Wgmma { WARPGROUP } else { WARP }
    }

    /// The same in a GEMM with so many consumer `warpgroups`. A lone one has a second block beside it.
    pub(in crate::schedule) fn gemm_producer_threads(self, warpgroups: u32) -> u32 {
        if self == InstructionFamily::MmaSync && warpgroups == 1 { 2 * WARP } else { WARPGROUP }
    }

    /// The registers that each of a GEMM's consumers can have.
    pub(in crate::schedule) fn consumer_registers(self, warpgroups: u32, thread_loads: bool) -> u32 {
        match self {
            InstructionFamily::MmaSync => REGISTER_FILE / (warpgroups.max(2) + 1) / 8 * 8,
            InstructionFamily::Wgmma => RegisterSplit::new(warpgroups.max(2), thread_loads).consumer,
        }
    }

    /// The arrivals with which a warpgroup releases a stage: one for each warp, or for each thread that has read it.
    pub(in crate::schedule) fn warpgroup_arrivals(self) -> u32 {
        if self == InstructionFamily::Wgmma { WARPGROUP / WARP } else { WARPGROUP }
    }
}
