//! The node for a kernel of the user's.

use std::cmp::Ordering;
use std::hash::{Hash, Hasher};

use super::{Core, Type};
use crate::array::Array;
use crate::error::Result;
use crate::size::Size;

/// A launch of the user's kernel, whose node is a tuple of its outputs.
///
/// The node's arguments are the kernel's inputs, and then the first value of each output that is `started`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Custom {
    /// The CUDA source.
    pub source: String,
    /// The C++ call of the kernel, on `in0`, `out0`, `size0` and so on.
    pub call: String,
    /// The type of each output, and whether it is started.
    pub outputs: Vec<(Type, bool)>,
    /// The sizes that the call names.
    pub sizes: Vec<Size>,
    /// The launch's extents.
    pub grid: Grid,
    /// What the reference evaluator runs it with.
    pub host: Host,
}

/// The extents of a launch.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Grid {
    /// The blocks along x, y and z.
    pub blocks: [Size; 3],
    /// The threads of a block along x, y and z.
    pub threads: [u32; 3],
    /// The dynamic shared memory of a block.
    pub shared_bytes: Size,
}

/// Computes the outputs of a graph that has no sources, by running its kernels on the host.
///
/// Only the runtime has one, and it hands one out only from `unsafe` functions. So a graph that holds one also has the
/// user's leave to run kernels that nothing has checked. All are alike.
#[derive(Clone, Copy, Debug)]
pub struct Host(pub fn(Core) -> Result<Vec<Array>>);

impl Custom {
    /// The number of inputs, if `args` are the node's arguments.
    pub fn inputs(&self, args: usize) -> Option<usize> {
        args.checked_sub(self.started().count())
    }

    /// The position and type of each output that is started.
    pub fn started(&self) -> impl Iterator<Item = (usize, &Type)> {
        self.outputs.iter().enumerate().filter(|(_, (_, started))| *started).map(|(at, (ty, _))| (at, ty))
    }

    pub(super) fn takes(&self, args: &[&Type]) -> bool {
        self.inputs(args.len())
            .is_some_and(|inputs| self.started().map(|(_, ty)| ty).eq(args[inputs..].iter().copied()))
    }

    /// The same launch with `change` applied to every size.
    pub fn map_sizes(&self, change: &dyn Fn(&Size) -> Size) -> Custom {
        let Grid { blocks, threads, shared_bytes } = &self.grid;
        Custom {
            outputs: self.outputs.iter().map(|(ty, started)| (ty.map_sizes(change), *started)).collect(),
            sizes: self.sizes.iter().map(change).collect(),
            grid: Grid { blocks: blocks.each_ref().map(change), threads: *threads, shared_bytes: change(shared_bytes) },
            ..self.clone()
        }
    }
}

impl PartialEq for Host {
    fn eq(&self, _: &Host) -> bool {
        true
    }
}

impl Eq for Host {}

impl PartialOrd for Host {
    fn partial_cmp(&self, other: &Host) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Host {
    fn cmp(&self, _: &Host) -> Ordering {
        Ordering::Equal
    }
}

impl Hash for Host {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}
