//! CUDA arrays, and the textures through which kernels sample them.

use std::collections::HashMap;
use std::fmt;
use std::marker::PhantomData;
use std::sync::{Arc, Mutex, Weak};

use bytemuck::Pod;
use symfuse_compiler::ir::MOST_TEXELS;

use super::copy::{fill, transfer};
use super::driver::{Address, Launch, Operation, Owner, Space, Texels};
use super::view::{Item, Region, invalid};
use super::{Context, Device, DeviceVec, ErrorKind, Memory, View, ViewMut, copy};
use crate::error::located;
use crate::sync::lock;
use crate::{DType, Element, Result, f16};

/// What an array can hold: `f32`, `f16` or an integer of up to 32 bits, or an array of 2 or 4 of one of those.
pub trait Texel: Pod + sealed::Sealed {}

mod sealed {
    pub trait Sealed {
        /// The dtype of a channel, and their number.
        const FORMAT: (crate::DType, usize);
    }
}

macro_rules! texels {
    ($($channel:ty),*) => {$(
        texels!(@one $channel, $channel, 1);
        texels!(@one [$channel; 2], $channel, 2);
        texels!(@one [$channel; 4], $channel, 4);
    )*};
    (@one $texel:ty, $channel:ty, $count:literal) => {
        impl Texel for $texel {}

        impl sealed::Sealed for $texel {
            const FORMAT: (DType, usize) = (<$channel>::DTYPE, $count);
        }
    };
}
texels!(u8, i8, u16, i16, u32, i32, f16, f32);

/// What a texture gives between its texels. Texel `i` lies at the coordinate `i + 0.5`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Filter {
    /// The nearest texel.
    #[default]
    Nearest,
    /// A blend of the nearest two along each axis, with weights rounded to multiples of 1/256.
    Linear,
}

/// What a texture gives beyond its edges.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Border {
    /// The texel at the edge.
    #[default]
    Clamp,
    /// Zero.
    Zero,
    /// The texture over again. It needs [`Sampler::unit_coordinates`].
    Wrap,
    /// The texture reflected in its edge. It needs [`Sampler::unit_coordinates`].
    Mirror,
}

/// How a texture is sampled. The default gives the nearest texel, as it is stored, and clamps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sampler {
    pub(super) filter: Filter,
    pub(super) borders: [Border; 3],
    pub(super) unit_coordinates: bool,
    pub(super) unit_values: bool,
}

impl Sampler {
    /// Sets the filter.
    pub fn filter(self, filter: Filter) -> Sampler {
        Sampler { filter, ..self }
    }

    /// Sets the border along every axis.
    pub fn border(self, border: Border) -> Sampler {
        self.borders([border; 3])
    }

    /// Sets the borders along x, y and z.
    pub fn borders(self, borders: [Border; 3]) -> Sampler {
        Sampler { borders, ..self }
    }

    /// Coordinates run from 0 to 1, rather than to the extent.
    pub fn unit_coordinates(self) -> Sampler {
        Sampler { unit_coordinates: true, ..self }
    }

    /// Integers of 8 or 16 bits are read as floats: their fraction of the type's greatest value.
    pub fn unit_values(self) -> Sampler {
        Sampler { unit_values: true, ..self }
    }

    /// Refuses what a GPU would refuse, or would silently take to mean something else.
    fn check(self, dtype: DType) -> Result<()> {
        let repeats = self.borders.iter().any(|border| matches!(border, Border::Wrap | Border::Mirror));
        let problem = if self.unit_values && (dtype.is_float() || dtype.bytes() > 2) {
            format!("`unit_values` is for integers of 8 or 16 bits, not {dtype}")
        } else if self.filter == Filter::Linear && dtype.is_integer() && !self.unit_values {
            format!("a linear filter gives floats, so it cannot read {dtype} without `unit_values`")
        } else if repeats && !self.unit_coordinates {
            "a border that wraps or mirrors needs `unit_coordinates`".into()
        } else {
            return Ok(());
        };
        Err(ErrorKind::IncompatibleTexturing.because("texture", problem))
    }
}

/// Texels along one to three axes, laid out for sampling. Kernels read it through a [`Texture`].
///
/// Its shape is in row-major order, so the last axis is x: a `[depth, height, width]` array is sampled by
/// `tex3D<float>(texture, x, y, z)`.
pub struct CudaArray<T> {
    device: Device,
    memory: Arc<Memory>,
    texels: Texels,
    elements: PhantomData<T>,
}

/// A [`CudaArray`] with a [`Sampler`], which a kernel takes as a `cudaTextureObject_t`. It keeps the array's memory, and
/// sees what is later copied there.
pub struct Texture {
    // Dropped before the array.
    _owner: Owner,
    pub(super) handle: u64,
    pub(super) array: Arc<Memory>,
}

/// An array with any contents.
fn allocate(context: &'static Context, texels: &Texels) -> Result<Arc<Memory>> {
    let shape = &texels.shape;
    let most = MOST_TEXELS.get(shape.len().wrapping_sub(1));
    let most = most.ok_or_else(|| invalid("array", format!("an array has one to three axes, not {shape:?}")))?;
    if !shape.iter().zip(*most).all(|(extent, most)| (1..=*most).contains(extent)) {
        return Err(invalid("array", format!("the extents {shape:?} must be at least 1, and at most {most:?}")));
    }
    let (array, owner) = context.driver.allocate_array(texels)?;
    Ok(Memory::owned_by(context, Space::Array, array, texels.bytes(), owner))
}

impl<T: Texel> CudaArray<T> {
    fn allocate(device: &Device, shape: &[usize]) -> Result<CudaArray<T>> {
        let texels = Texels { shape: shape.to_vec(), dtype: T::FORMAT.0, channels: T::FORMAT.1 };
        Ok(CudaArray {
            device: device.clone(),
            memory: allocate(device.gpu()?, &texels)?,
            texels,
            elements: PhantomData,
        })
    }

    /// An array of zeros.
    #[track_caller]
    pub fn zeros(device: &Device, shape: &[usize]) -> Result<CudaArray<T>> {
        located(|| {
            let mut array = CudaArray::allocate(device, shape)?;
            let zeros = Memory::new(device.gpu()?, array.texels.bytes())?;
            let zeros = Region::whole(&zeros, Item::of::<T>(), shape);
            fill(zeros.clone(), bytemuck::bytes_of(&T::zeroed()))?;
            array.copy_from(View::new(zeros)).map(|()| array)
        })
    }

    /// An array that holds a copy of `texels`, in their shape.
    #[track_caller]
    pub fn new<'a>(device: &Device, texels: impl Into<View<'a, T>>) -> Result<CudaArray<T>> {
        let texels = texels.into();
        located(|| {
            let mut array = CudaArray::allocate(device, texels.shape())?;
            array.copy_from(texels).map(|()| array)
        })
    }

    /// The extent of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.texels.shape
    }

    /// Queues overwriting all the texels, as [`Stream::copy`](super::Stream::copy) does on the thread's stream.
    #[track_caller]
    pub fn copy_from<'a>(&mut self, from: impl Into<View<'a, T>>) -> Result<()> {
        let from = from.into();
        located(|| {
            if let Some(mut dense) = self.staging(&from.region)? {
                return copy(from, &mut dense).and_then(|()| self.copy_from(&dense));
            }
            let Region { memory, start, .. } = from.region;
            self.transfer([memory, Some(&self.memory)], [start, self.memory.address()])
        })
    }

    /// Queues copying all the texels out, in the same way.
    #[track_caller]
    pub fn copy_to<'a>(&self, to: impl Into<ViewMut<'a, T>>) -> Result<()> {
        let to = to.into();
        located(|| {
            if let Some(mut dense) = self.staging(&to.region)? {
                return self.copy_to(&mut dense).and_then(|()| copy(&dense, to));
            }
            let Region { memory, start, .. } = to.region;
            self.transfer([Some(&self.memory), memory], [self.memory.address(), start])
        })
    }

    /// Checks the other side of a copy, and gives the memory that it must pass through if it has gaps.
    fn staging(&self, other: &Region<'_>) -> Result<Option<DeviceVec<T>>> {
        let shape = self.shape();
        let len = self.shape().iter().product();
        if *other.shape != *shape && !(other.is_dense() && other.len() == len) {
            return Err(invalid("copy", format!("cannot copy between {other} and an array of {shape:?}")));
        }
        (!other.is_dense()).then(|| DeviceVec::zeros(&self.device, len)).transpose()
    }

    fn transfer(&self, ends: [Option<&Memory>; 2], [from, to]: [Address; 2]) -> Result<()> {
        let queue = self.memory.context().stream()?;
        transfer(Some(&queue), ends, |[source, target]| [self.texels.transfer((source, from), (target, to))])
    }

    /// A texture that samples it.
    #[track_caller]
    pub fn texture(&self, sampler: Sampler) -> Result<Texture> {
        located(|| Texture::new(self.memory.clone(), &self.texels, sampler))
    }
}

impl Texture {
    /// `array` must hold `texels`.
    fn new(array: Arc<Memory>, texels: &Texels, sampler: Sampler) -> Result<Texture> {
        sampler.check(texels.dtype)?;
        // SAFETY: the array is this driver's, and is kept for longer than the owner.
        let (handle, owner) = unsafe { array.context().driver.create_texture(array.address(), texels, sampler)? };
        Ok(Texture { _owner: owner, handle, array })
    }
}

/// The textures of plans' steps, by their [`Turns`] and shapes.
pub(super) type Scratch = Mutex<HashMap<(Turns, Vec<usize>), Weak<Texture>>>;

/// An arena and one of its plans' streams. Steps that have the same run in turn, and so can share a texture.
type Turns = (Address, usize);

impl Context {
    /// The operation that copies the `f32`s at `table` into a texture, and makes `launch` with that as a last argument.
    pub fn sampling(
        &'static self,
        mut launch: Launch,
        table: Address,
        shape: &[usize],
        turns: Turns,
    ) -> Result<Operation> {
        let texels = Texels { shape: shape.to_vec(), dtype: DType::F32, channels: 1 };
        let key = (turns, shape.to_vec());
        let mut scratch = lock(&self.scratch);
        scratch.retain(|_, texture| texture.strong_count() > 0);
        let made = || Texture::new(allocate(self, &texels)?, &texels, Sampler::default().filter(Filter::Linear));
        let texture = scratch.get(&key).and_then(Weak::upgrade).map_or_else(|| made().map(Arc::new), Ok)?;
        scratch.insert(key, Arc::downgrade(&texture));
        launch.args.push(&texture.handle.to_ne_bytes());
        let upload = Box::new(texels.transfer((Space::Device, table), (Space::Array, texture.array.address())));
        Ok(Operation::Sample { upload, launch, texture })
    }
}

impl Drop for Texture {
    fn drop(&mut self) {
        self.array.context().drain();
    }
}

impl<T: Texel> fmt::Debug for CudaArray<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CudaArray({:?} on {})", self.shape(), self.device)
    }
}

impl fmt::Debug for Texture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Texture").finish_non_exhaustive()
    }
}
