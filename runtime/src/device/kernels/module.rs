//! The user's source on a device: its kernels and its variables.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::{Arc, Mutex};

use bytemuck::Pod;

use super::signature::{self, Parameter};
use super::{Kernel, Source};
use crate::device::driver::{self, Address, Space};
use crate::device::vec::zeroed;
use crate::device::view::invalid;
use crate::device::{Access, Context, Device, ErrorKind, Memory};
use crate::error::located;
use crate::sync::lock;
use crate::{Error, Result, cache, toolchain};

/// A [`Source`] that a device has loaded. Each load has its own `__constant__` and `__device__` variables, which
/// clones share.
///
/// ```
/// use symfuse::Device;
/// use symfuse::device::{DeviceVec, Grid, Source, args};
///
/// let source = Source::new(
///     "__constant__ float gain;
///      template <class T> __global__ void scale(T* x) { x[threadIdx.x] *= gain; }",
/// );
/// let device = Device::emulated()?;
/// let module = device.module(&source, ["scale<f32>", "scale<f64>"])?;
/// module.write("gain", &[3f32])?;
///
/// let mut x = DeviceVec::from_slice(&device, &[1f64, 2.])?;
/// // SAFETY: there is a thread for each element.
/// unsafe { module.kernel("scale<f64>")?.launch(Grid::new(1, 2), args![&mut x])? };
/// assert_eq!(x.to_vec()?, [3., 6.]);
/// # Ok::<(), symfuse::Error>(())
/// ```
#[derive(Clone)]
pub struct Module(pub(super) Arc<Loaded>);

pub(super) struct Loaded {
    /// Stands for all the variables, to order their reads and writes with launches. Dropping it waits for the device, so
    /// it comes before the code.
    pub variables: Arc<Memory>,
    pub raw: Box<dyn driver::Module>,
    kernels: Vec<String>,
    /// Held while the host reads or writes a variable.
    reaching: Mutex<()>,
}

impl Device {
    /// Builds `source`, or finds it in the disk cache, and loads it.
    ///
    /// `kernels` are those that will be launched, as C++ spells them: `"step"`, or `"scale<f32, 4>"` for a template.
    #[track_caller]
    pub fn module(&self, source: &Source, kernels: impl IntoIterator<Item = impl Into<String>>) -> Result<Module> {
        located(|| Module::load(self.gpu()?, source, distinct(kernels)))
    }

    /// The one kernel of a new [`Device::module`].
    #[track_caller]
    pub fn kernel(&self, source: &Source, name: &str) -> Result<Kernel> {
        self.module(source, [name])?.kernel(name)
    }
}

impl Source {
    /// Builds the source and its `kernels` for the architecture `arch`, such as 90, into the disk cache. It needs NVRTC
    /// but no GPU.
    #[track_caller]
    pub fn assemble(&self, arch: u32, kernels: impl IntoIterator<Item = impl Into<String>>) -> Result<()> {
        crate::Target::typical(arch)?;
        located(|| build(&toolchain::nvrtc::Nvrtc::find(arch)?, self, &distinct(kernels)).map(drop))
    }
}

/// The names in order and each once, so that any spelling of the list finds the same entry in the cache.
fn distinct(kernels: impl IntoIterator<Item = impl Into<String>>) -> Vec<String> {
    Vec::from_iter(BTreeSet::from_iter(kernels.into_iter().map(Into::into)))
}

fn build(toolchain: &dyn toolchain::Toolchain, source: &Source, kernels: &[String]) -> Result<Vec<u8>> {
    let text = source.text.clone() + &signature::tables(kernels);
    let built = cache::images(toolchain, &[toolchain::Source { name: "", text: &text, users: Some(kernels) }]);
    Ok(built.map_err(signature::blame_names)?.swap_remove(0).bytes)
}

impl Module {
    fn load(context: &'static Context, source: &Source, kernels: Vec<String>) -> Result<Module> {
        let image = build(context.driver.toolchain()?, source, &kernels)?;
        // SAFETY: this device's toolchain built the image, and CUDA source has no code that runs on loading.
        let raw = unsafe { context.driver.load(&image)? };
        let variables = Memory::owned_by(context, Space::Device, 0, 0, Box::new(()));
        Ok(Module(Arc::new(Loaded { variables, raw, kernels, reaching: Mutex::default() })))
    }

    /// One of the kernels that it was built with, spelled as it was then.
    #[track_caller]
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        located(|| {
            if !self.0.kernels.iter().any(|known| known == name) {
                let detail = format!("the module was built with {:?}, and not {name:?}", self.0.kernels);
                return Err(ErrorKind::NotFound.because("kernel", detail));
            }
            let mut parameters: Vec<Parameter> = self.read(&signature::table(name))?;
            // A table ends in a spare entry, since C++ has no empty arrays.
            parameters.pop();
            Kernel::new(self.clone(), name, parameters)
        })
    }

    /// Overwrites the start of the `__constant__` or `__device__` variable `name`, which is outside any namespace. It
    /// waits for the module's earlier launches, and later ones see the new value.
    #[track_caller]
    pub fn write<T: Pod>(&self, name: &str, values: &[T]) -> Result<()> {
        located(|| {
            let (to, bytes) = self.variable::<T>(name)?;
            let values = bytemuck::cast_slice::<T, u8>(values);
            if values.len() > bytes {
                return Err(invalid("write", format!("{name:?} has {bytes} bytes, too few for {}", values.len())));
            }
            // SAFETY: the range is within the variable, and the stream is behind all that uses it.
            self.reach(|driver, stream| unsafe { driver.write(stream, to, values) })
        })
    }

    /// Waits for the module's launches, and reads all of the variable `name`.
    #[track_caller]
    pub fn read<T: Pod>(&self, name: &str) -> Result<Vec<T>> {
        located(|| {
            let (from, bytes) = self.variable::<T>(name)?;
            let mut values = zeroed::<T>(bytes / size_of::<T>())?;
            // SAFETY: the range is the variable, and the stream is behind all that uses it.
            self.reach(|driver, stream| unsafe { driver.read(stream, from, bytemuck::cast_slice_mut(&mut values)) })?;
            Ok(values)
        })
    }

    /// The address and size of a variable that is made of `T`s.
    fn variable<T>(&self, name: &str) -> Result<(Address, usize)> {
        let (address, bytes) = self.0.raw.symbol(name).map_err(|error| match error {
            Error::Device(error) if error.kind == ErrorKind::NotFound => {
                error.kind.because(error.call, format!("the module has no variable {name:?}"))
            }
            other => other,
        })?;
        if bytes.checked_rem(size_of::<T>()) != Some(0) {
            let detail = format!("{name:?} has {bytes} bytes, so it is not made of elements of {}", size_of::<T>());
            return Err(invalid("symbol", detail));
        }
        Ok((address, bytes))
    }

    /// Makes a blocking copy on a stream that is behind the module's launches.
    fn reach(&self, copy: impl FnOnce(&dyn driver::Driver, driver::RawStream) -> Result<()>) -> Result<()> {
        let _alone = lock(&self.0.reaching);
        let context = self.0.variables.context();
        let queue = context.stream()?;
        Access::on(&queue).write(&self.0.variables)?;
        copy(&*context.driver, queue.raw())
    }
}

impl fmt::Debug for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Module").field("kernels", &self.0.kernels).finish_non_exhaustive()
    }
}
