//! Where programs run, and a checked layer over CUDA for the user's own memory, copies and kernels.
//!
//! | For | Use |
//! | --- | --- |
//! | choosing a device | [`list`], [`Device`], [`Properties`] |
//! | memory | [`DeviceVec`], [`Pinned`], [`CudaArray`], [`Texture`] |
//! | copies of all of it, a range or a rectangle | [`View`], [`copy`], [`Stream::copy`] |
//! | ordering and timing | [`Stream`], [`Event`] |
//! | kernels in CUDA or in Rust | [`Source`], [`rust`], [`Module`], [`Kernel`], [`Grid`], [`args!`] |
//! | a kernel as a node of a graph | [`CustomOp`] |
//!
//! It all works on `emulated` as on a GPU. `cpu` has no memory or streams of its own, and refuses it.

// A GPU and its emulation are each a `Driver`, the raw calls that differ between them. `Memory`, `Queue` and `Function`
// are built once on top of that, and both the plan runner and the public types are written in those alone.
mod context;
pub(crate) mod cuda;
pub(crate) mod driver;
mod emulated;
mod error;
mod function;
mod memory;
mod queue;

mod best;
mod copy;
mod foreign;
mod interrupt;
mod kernels;
mod pinned;
mod properties;
mod stream;
mod taint;
mod texture;
pub(crate) mod vec;
pub(crate) mod view;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fmt;
use std::str::FromStr;
use std::sync::{LazyLock, Mutex, RwLock};

pub use bytemuck::{self, Pod};
pub(crate) use context::Context;
pub use copy::copy;
pub use cudarc;
pub use error::{Error, ErrorKind};
pub(crate) use function::{Adopted, Function};
use interrupt::Interruptions;
pub(crate) use kernels::HOST;
pub use kernels::{Arg, CustomOp, Dim3, Grid, Kernel, Module, Source};
pub(crate) use memory::{Access, Memory};
pub use pinned::{Pinned, Pinning};
pub use properties::{Properties, list};
pub(crate) use queue::{Queue, StatusWord};
pub use stream::{Event, Stream};
pub(crate) use taint::Taint;
pub use texture::{Border, CudaArray, Filter, Sampler, Texel, Texture};
pub use vec::DeviceVec;
pub use view::{View, ViewMut};

#[doc(inline)]
pub use crate::__args as args;
use crate::error::located;
use crate::sync::lock;
use crate::{Array, Buffer, DType, Graph, Options, Program, Result, Target};

/// What kernels are written in by [`Source::rust`].
pub mod rust {
    pub use symfuse_compiler::kernels::{Argument, Builder, Elements, Local, Operand, Val, Xyz};
}

/// A place to run programs. Opening a device again gives the same one, and it stays open until the process ends.
#[derive(Clone)]
pub struct Device(&'static Shared);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Id {
    Cpu,
    Emulated,
    Cuda(usize),
}

struct Shared {
    id: Id,
    name: String,
    /// `None` on `cpu`.
    context: Option<Context>,
    /// Held while a run that uses variables is queued, and exclusively if it updates them, so that such runs have one
    /// order on every stream.
    variables: RwLock<()>,
}

impl Shared {
    fn new(id: Id, name: String, context: Option<Context>) -> Shared {
        Shared { id, name, context, variables: RwLock::default() }
    }
}

impl Device {
    /// The reference evaluator, which computes the unoptimised graph node by node.
    pub fn cpu() -> Device {
        static CPU: LazyLock<Shared> = LazyLock::new(|| Shared::new(Id::Cpu, "reference evaluator".into(), None));
        Device(&CPU)
    }

    /// A small GPU emulated on the host, which runs the same plans and CUDA source as a real one. It needs a C++
    /// compiler.
    pub fn emulated() -> Result<Device> {
        Device::open(Id::Emulated, || Ok((emulated::NAME.into(), emulated::open()?)))
    }

    /// The GPU with the number `ordinal`, counted from 0.
    #[track_caller]
    pub fn cuda(ordinal: usize) -> Result<Device> {
        located(|| cuda::check_process().and_then(|()| Device::open(Id::Cuda(ordinal), || cuda::open(ordinal))))
    }

    fn open(id: Id, open: impl FnOnce() -> Result<(String, Context)>) -> Result<Device> {
        static OPEN: Mutex<BTreeMap<Id, &Shared>> = Mutex::new(BTreeMap::new());
        Ok(Device(match lock(&OPEN).entry(id) {
            Entry::Occupied(known) => known.get(),
            Entry::Vacant(vacant) => {
                let (name, context) = open()?;
                vacant.insert(Box::leak(Box::new(Shared::new(id, name, Some(context)))))
            }
        }))
    }

    /// The hardware's name, such as `NVIDIA H100 80GB HBM3`.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// What the compiler plans for on this device. `cpu` runs no plan, and has none.
    pub fn target(&self) -> Option<&Target> {
        self.context().map(|context| &context.target)
    }

    /// Compiles `graph` with the default options.
    #[track_caller]
    pub fn compile(&self, graph: &Graph) -> Result<Program> {
        self.compile_with(graph, &Options::default())
    }

    /// Compiles `graph`. Its kernels are built when the sizes are known: by [`Program::prepare`], or by a first run.
    #[track_caller]
    pub fn compile_with(&self, graph: &Graph, options: &Options) -> Result<Program> {
        if options.mesh.ranks() > 1 {
            let message = format!("the mesh {} needs more than one device", options.mesh);
            return Err(crate::Error::refused(message, "compile with a `World`"));
        }
        located(|| Program::new(self, graph.core_with(options)?, options))
    }

    /// A buffer that holds a copy of `array`.
    #[track_caller]
    pub fn upload(&self, array: &Array) -> Result<Buffer> {
        located(|| Buffer::holding(self, array.into()))
    }

    /// A buffer of zeros.
    #[track_caller]
    pub fn alloc(&self, dtype: DType, shape: &[usize]) -> Result<Buffer> {
        located(|| Buffer::zeros(self, dtype, shape))
    }

    /// Waits for all that any thread has launched on this device, and reports a fault that it met.
    #[track_caller]
    pub fn synchronize(&self) -> Result<()> {
        located(|| self.context().map_or(Ok(()), Context::wait))
    }

    /// Ends the loops of every run that has been started on this device, from any thread. A run that loses trips by it fails
    /// with [`FaultKind::Interrupted`](crate::FaultKind::Interrupted), and later runs are not affected.
    #[track_caller]
    pub fn interrupt(&self) -> Result<()> {
        located(|| self.interruptions().raise())
    }

    pub(crate) fn interruptions(&self) -> &'static Interruptions {
        static ON_CPU: LazyLock<Interruptions> = LazyLock::new(Interruptions::default);
        self.context().map_or(&ON_CPU, |context| &context.interruptions)
    }

    /// Forgets the kernels that are loaded, so that programs compiled from now on go to the disk cache for theirs.
    pub fn clear_memory_cache(&self) {
        self.context().into_iter().for_each(Context::forget_kernels);
    }

    /// Its number, if it is a GPU.
    pub fn ordinal(&self) -> Option<usize> {
        if let Id::Cuda(ordinal) = self.0.id { Some(ordinal) } else { None }
    }

    pub(crate) fn context(&self) -> Option<&'static Context> {
        self.0.context.as_ref()
    }

    /// Its context, for the calls that `cpu` cannot answer.
    pub(crate) fn gpu(&self) -> Result<&'static Context> {
        let refusal =
            || crate::Error::refused("cpu has no memory, streams or kernels of its own", "use emulated or cuda");
        self.context().ok_or_else(refusal)
    }

    pub(crate) fn variables(&self) -> &RwLock<()> {
        &self.0.variables
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Device) -> bool {
        std::ptr::eq(self.0, other.0)
    }
}

impl Eq for Device {}

impl FromStr for Device {
    type Err = crate::Error;

    /// Opens `best`, `cpu`, `emulated`, `cuda` or `cuda:N`.
    #[track_caller]
    fn from_str(text: &str) -> Result<Device> {
        match text.to_ascii_lowercase().as_str() {
            "best" => Device::best(),
            "cpu" => Ok(Device::cpu()),
            "emulated" => Device::emulated(),
            "cuda" => Device::cuda(0),
            other => match other.strip_prefix("cuda:").map(str::parse) {
                Some(Ok(ordinal)) => Device::cuda(ordinal),
                _ => {
                    let help = "use cuda, cuda:N, emulated, cpu or best";
                    Err(crate::Error::refused(format!("{text:?} is not a device"), help))
                }
            },
        }
    }
}

impl fmt::Display for Device {
    /// What [`Device::from_str`] takes: `cpu`, `emulated` or `cuda:N`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.id {
            Id::Cpu => f.pad("cpu"),
            Id::Emulated => f.pad("emulated"),
            Id::Cuda(ordinal) => f.pad(&format!("cuda:{ordinal}")),
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
