//! Tensors in a device's memory.

use std::fmt;
use std::sync::{Arc, Mutex};

use crate::device::vec::zeroed;
use crate::device::view::Region;
use crate::device::{DeviceVec, Memory, Pod, View, ViewMut};
use crate::error::located;
use crate::sync::lock;
use crate::{Array, DType, Device, Element, Error, Result, files};

/// A tensor on a device, in row-major order, from [`Device::upload`], [`Device::alloc`] or
/// [`Program::launch`](crate::Program::launch).
///
/// Whatever reads or writes it waits for the work launched on it before, by any thread.
pub struct Buffer {
    device: Device,
    dtype: DType,
    shape: Arc<[usize]>,
    storage: Storage,
}

enum Storage {
    /// On `cpu`, which shares the elements of the arrays that it is given.
    Host(Mutex<Array>),
    /// The elements are at its start.
    Device(Arc<Memory>),
}

/// A tensor lent to a program, from the host or from the program's device.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Value<'a> {
    /// One on the host.
    Array(&'a Array),
    /// One on the device.
    Buffer(&'a Buffer),
}

impl Buffer {
    /// The device that holds it.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The extent of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The bytes that the elements take.
    pub fn bytes(&self) -> usize {
        self.dtype.tensor_bytes(&self.shape).expect("a buffer has been allocated")
    }

    /// Waits for the elements and copies them to the host. Reports a fault that the runs before it met.
    #[track_caller]
    pub fn download(&self) -> Result<Array> {
        located(|| match &self.storage {
            Storage::Host(array) => Ok(lock(array).clone()),
            Storage::Device(memory) => {
                let mut bytes = zeroed(self.bytes())?;
                memory.read(&mut bytes)?;
                Ok(Array::from_bytes(self.dtype, self.shape(), bytes)?)
            }
        })
    }

    /// Overwrites the elements with those of an array or another buffer, of the same dtype and shape.
    #[track_caller]
    pub fn copy_from<'a>(&mut self, value: impl Into<Value<'a>>) -> Result<()> {
        let value = value.into();
        if (value.dtype(), value.shape()) != (self.dtype, self.shape()) {
            let message = format!("cannot copy {value} to a buffer of {}", Value::Buffer(self));
            return Err(Error::refused(message, "`Device::upload` makes a buffer that fits"));
        }
        located(|| self.assign(value))
    }

    /// The elements, which must be `T`s and not on `cpu`, for a copy or a kernel.
    pub fn view<T: Element + Pod>(&self) -> Result<View<'_, T>> {
        self.region_of::<T>().map(View::new)
    }

    /// The same, to be written or filled.
    pub fn view_mut<T: Element + Pod>(&mut self) -> Result<ViewMut<'_, T>> {
        self.region_of::<T>().map(View::new)
    }

    /// The same memory without its shape.
    pub fn into_vec<T: Element + Pod>(self) -> Result<DeviceVec<T>> {
        let len = self.region_of::<T>()?.len();
        Ok(DeviceVec::over(&self.device, self.memory().clone(), len))
    }

    fn region_of<T: Element>(&self) -> Result<Region<'_>> {
        if T::DTYPE != self.dtype {
            let message = format!("a buffer of {} holds no {}", Value::Buffer(self), T::DTYPE);
            return Err(Error::refused(message, format!("ask for {}", self.dtype)));
        }
        self.region()
    }

    pub(crate) fn region(&self) -> Result<Region<'_>> {
        self.device.gpu().map(|_| Region::whole(self.memory(), self.dtype.into(), &self.shape))
    }

    /// [`Buffer::copy_from`], for a caller that has checked the type and keeps other users of the buffer away.
    pub(crate) fn assign(&self, value: Value<'_>) -> Result<()> {
        match (&self.storage, value) {
            (Storage::Host(array), _) => *lock(array) = value.to_array()?,
            (Storage::Device(to), Value::Buffer(from @ Buffer { storage: Storage::Device(memory), .. }))
                if from.device == self.device =>
            {
                to.copy_from(memory, self.bytes())?;
            }
            (Storage::Device(to), _) => {
                let array = value.to_array()?;
                // Before, to spare the old elements, and after, since the file may change during the copy.
                files::check_unchanged(array.as_bytes())?;
                to.write(array.as_bytes())?;
                files::check_unchanged(array.as_bytes())?;
            }
        }
        Ok(())
    }

    pub(crate) fn holding(device: &Device, value: Value<'_>) -> Result<Buffer> {
        let storage = match device.context() {
            None => Storage::Host(Mutex::new(value.to_array()?)),
            Some(context) => Storage::Device(Memory::new(context, bytes_of(value.dtype(), value.shape())?)?),
        };
        let buffer = Buffer { device: device.clone(), dtype: value.dtype(), shape: value.shape().into(), storage };
        buffer.assign(value)?;
        Ok(buffer)
    }

    pub(crate) fn zeros(device: &Device, dtype: DType, shape: &[usize]) -> Result<Buffer> {
        let bytes = bytes_of(dtype, shape)?;
        let Some(context) = device.context() else {
            return Buffer::holding(device, Value::Array(&Array::from_bytes(dtype, shape, zeroed(bytes)?)?));
        };
        let memory = Memory::new(context, bytes)?;
        memory.fill(0)?;
        Ok(Buffer::over(device, dtype, shape.into(), memory))
    }

    /// The tensor at the start of `memory`, which is large enough for it.
    pub(crate) fn over(device: &Device, dtype: DType, shape: Arc<[usize]>, memory: Arc<Memory>) -> Buffer {
        Buffer { device: device.clone(), dtype, shape, storage: Storage::Device(memory) }
    }

    /// Where the elements are. The buffer must not be on `cpu`.
    pub(crate) fn memory(&self) -> &Arc<Memory> {
        match &self.storage {
            Storage::Device(memory) => memory,
            Storage::Host(_) => unreachable!("a buffer's device is checked before a plan is given it"),
        }
    }
}

/// The bytes that a tensor takes. The axes before an empty one must be small enough to be counted too.
pub(crate) fn bytes_of(dtype: DType, shape: &[usize]) -> Result<usize> {
    let leading = shape.split(|&extent| extent == 0).next().unwrap_or(shape);
    dtype.tensor_bytes(leading).and(dtype.tensor_bytes(shape)).ok_or_else(|| {
        Error::refused(format!("a tensor of {dtype}{shape:?} has more bytes than can be addressed"), "make it smaller")
    })
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} on {})", Value::Buffer(self), self.device)
    }
}

impl<'a> Value<'a> {
    /// The type of the elements.
    pub fn dtype(self) -> DType {
        match self {
            Value::Array(array) => array.dtype(),
            Value::Buffer(buffer) => buffer.dtype(),
        }
    }

    /// The extent of each axis.
    pub fn shape(self) -> &'a [usize] {
        match self {
            Value::Array(array) => array.shape(),
            Value::Buffer(buffer) => buffer.shape(),
        }
    }

    pub(crate) fn to_array(self) -> Result<Array> {
        match self {
            Value::Array(array) => Ok(array.clone()),
            Value::Buffer(buffer) => buffer.download(),
        }
    }
}

impl fmt::Display for Value<'_> {
    /// The dtype and the shape, as in `f32[2, 3]`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype(), self.shape())
    }
}

impl<'a> From<&'a Array> for Value<'a> {
    fn from(array: &'a Array) -> Value<'a> {
        Value::Array(array)
    }
}

impl<'a> From<&'a Buffer> for Value<'a> {
    fn from(buffer: &'a Buffer) -> Value<'a> {
        Value::Buffer(buffer)
    }
}
