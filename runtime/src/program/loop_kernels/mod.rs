//! The kernels with which a device repeats the blocks of a loop.

use std::sync::Arc;

use crate::Result;
use crate::device::driver::{Address, Launch, Operation};
use crate::device::{Context, Function};
use crate::toolchain::Source;

pub(super) const SOURCES: [Source<'_>; 3] = [
    Source { name: "copy_block", text: include_str!("copy_block.cu"), users: None },
    Source { name: "decide_to_repeat", text: include_str!("decide_to_repeat.cu"), users: None },
    Source { name: "decide_in_graph", text: include_str!("decide_in_graph.cu"), users: None },
];
const COPY_THREADS: u32 = 256;

pub(super) struct LoopKernels {
    copy_block: Arc<Function>,
    pub decide: Arc<Function>,
    pub decide_in_graph: Option<Arc<Function>>,
}

impl LoopKernels {
    pub fn load(context: &'static Context) -> Result<LoopKernels> {
        let wanted = &SOURCES[..2 + usize::from(context.driver.has_conditional_nodes())];
        // SAFETY: the sources are our own.
        let kernels = unsafe { context.kernels(wanted)? };
        Ok(LoopKernels {
            copy_block: kernels[0].clone(),
            decide: kernels[1].clone(),
            decide_in_graph: kernels.get(2).cloned(),
        })
    }

    /// Copies `bytes` between two places, which move on by their `strides` with each block that `control` counts.
    pub fn copy_block(&self, [from, to]: [Address; 2], strides: [i64; 2], bytes: u64, control: Address) -> Operation {
        let args =
            [from, strides[0].cast_unsigned(), to, strides[1].cast_unsigned(), bytes, control].into_iter().collect();
        let grid = [bytes.div_ceil(16 * u64::from(COPY_THREADS)).max(1) as u32, 1, 1];
        let block = [COPY_THREADS, 1, 1];
        Operation::Launch(Launch { kernel: self.copy_block.raw, grid, block, shared_bytes: 0, args, awaits: true })
    }
}
