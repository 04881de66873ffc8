//! Memory of the host's that a device can copy from and to while the host does something else.

use std::sync::Arc;
use std::{fmt, ptr, slice};

use bytemuck::Pod;

use super::driver::{Address, Owner, Space};
use super::vec::bytes_of;
use super::view::{Item, Region, invalid};
use super::{Context, Device, Memory, View, ViewMut};
use crate::Result;
use crate::error::located;

/// How memory is pinned. The default has none of the flags.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pinning {
    pub(super) portable: bool,
    pub(super) mapped: bool,
    pub(super) write_combined: bool,
}

impl Pinning {
    /// Pinned for every GPU, and not only the one that it was made for.
    pub fn portable(self) -> Pinning {
        Pinning { portable: true, ..self }
    }

    /// Kernels may be given it, and then read and write it across the bus.
    pub fn mapped(self) -> Pinning {
        Pinning { mapped: true, ..self }
    }

    /// Not cached by the host, which makes it quicker for a GPU to read and very slow for the host to.
    pub fn write_combined(self) -> Pinning {
        Pinning { write_combined: true, ..self }
    }
}

/// Elements in page-locked memory of the host's. Copies from and to them run at the bus's full rate, and
/// [`Stream::copy`](super::Stream::copy) does not wait for them: reaching the elements does.
///
/// ```
/// use symfuse::Device;
/// use symfuse::device::{DeviceVec, Pinned, Pinning};
///
/// let device = Device::emulated()?;
/// let (ones, stream) = (DeviceVec::filled(&device, 4, 1u32)?, device.new_stream()?);
/// let mut results = Pinned::<u32>::zeros(&device, 4, Pinning::default())?;
/// stream.copy(&ones, &mut results)?;
/// assert_eq!(results.as_slice()?, [1; 4]);
/// # Ok::<(), symfuse::Error>(())
/// ```
pub struct Pinned<T> {
    // Dropped before the vector that it pins.
    memory: Arc<Memory>,
    registered: Option<Vec<T>>,
    len: usize,
}

fn pinned(
    context: &'static Context,
    start: Address,
    bytes: usize,
    flags: Pinning,
    owner: Owner,
) -> Result<Arc<Memory>> {
    let mapping = flags.mapped.then(|| context.driver.mapping(start)).transpose()?;
    Ok(Memory::owned_by(context, Space::Host(mapping), start, bytes, owner))
}

impl<T: Pod> Pinned<T> {
    /// `len` elements whose bytes are all 0.
    #[track_caller]
    pub fn zeros(device: &Device, len: usize, flags: Pinning) -> Result<Pinned<T>> {
        located(|| {
            let context = device.gpu()?;
            let bytes = bytes_of::<T>(len).max(1);
            let (start, owner) = context.driver.allocate_pinned(bytes, flags)?;
            let made = Pinned { memory: pinned(context, start, bytes, flags, owner)?, registered: None, len };
            // SAFETY: the allocation is new, and has room for the elements.
            unsafe { ptr::write_bytes(made.start(), 0, len) };
            Ok(made)
        })
    }

    /// Pins the memory of `elements` where it lies. [`Pinned::into_vec`] gives it back, and an error drops it.
    #[track_caller]
    pub fn register(device: &Device, mut elements: Vec<T>, flags: Pinning) -> Result<Pinned<T>> {
        let len = elements.len();
        let bytes = bytes_of::<T>(elements.len());
        if bytes == 0 {
            return Pinned::zeros(device, len, flags);
        }
        located(|| {
            if flags.write_combined {
                return Err(invalid("register", "only new memory can be write-combined: use `Pinned::zeros`"));
            }
            let context = device.gpu()?;
            let start = elements.as_mut_ptr().expose_provenance() as Address;
            // SAFETY: the range is the vector's, which is not touched again until the owner has been dropped.
            let owner = unsafe { context.driver.register(start, bytes, flags)? };
            Ok(Pinned { memory: pinned(context, start, bytes, flags, owner)?, registered: Some(elements), len })
        })
    }

    fn start(&self) -> *mut T {
        ptr::with_exposed_provenance_mut(self.memory.address() as usize)
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Waits for what is writing the elements, and lends them. Reports a fault that this thread's runs met.
    #[track_caller]
    pub fn as_slice(&self) -> Result<&[T]> {
        located(|| self.memory.reach(false))?;
        // SAFETY: the elements are initialised, no write is pending, and queuing one needs `&mut self`.
        Ok(unsafe { slice::from_raw_parts(self.start(), self.len) })
    }

    /// Waits for all that is using the elements, and lends them.
    #[track_caller]
    pub fn as_mut_slice(&mut self) -> Result<&mut [T]> {
        located(|| self.memory.reach(true))?;
        // SAFETY: the elements are initialised, and no use is pending or can be queued while they are lent.
        Ok(unsafe { slice::from_raw_parts_mut(self.start(), self.len) })
    }

    /// Waits for all that is using the elements, and unpins them. Those that were registered are not copied.
    #[track_caller]
    pub fn into_vec(mut self) -> Result<Vec<T>> {
        self.as_mut_slice()?;
        self.registered.take().map_or_else(|| self.as_slice().map(<[T]>::to_vec), Ok)
    }

    /// All the elements, along one axis.
    pub fn view(&self) -> View<'_, T> {
        View::new(self.region())
    }

    /// All the elements, to be written.
    pub fn view_mut(&mut self) -> ViewMut<'_, T> {
        View::new(self.region())
    }

    fn region(&self) -> Region<'_> {
        Region::whole(&self.memory, Item::of::<T>(), slice::from_ref(&self.len))
    }
}

impl<'a, T: Pod> From<&'a Pinned<T>> for View<'a, T> {
    fn from(pinned: &'a Pinned<T>) -> Self {
        pinned.view()
    }
}

impl<'a, T: Pod> From<&'a mut Pinned<T>> for ViewMut<'a, T> {
    fn from(pinned: &'a mut Pinned<T>) -> Self {
        pinned.view_mut()
    }
}

impl<T: Pod> fmt::Debug for Pinned<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pinned({})", self.region())
    }
}
