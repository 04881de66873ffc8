//! What a kernel can be given, and whether it fits the kernel's parameter.

use std::fmt;

use bytemuck::Pod;

use super::signature::{Form, Parameter};
use crate::device::driver::{Address, Arguments, Space};
use crate::device::view::{Item, Region};
use crate::device::{Context, DeviceVec, Memory, Pinned, Texture, View};
use crate::{Buffer, DType, Element, bf16, f16};

/// An argument of a kernel. [`args!`](crate::device::args) makes a list of them.
///
/// | From | For a parameter |
/// | --- | --- |
/// | a number | of the same size, and a float only if it is one |
/// | [`Arg::value`] | of the same size |
/// | a reference to a [`DeviceVec`], [`Buffer`] or mapped [`Pinned`], or a [`View`] | `T*` or `symfuse::Span<T>` if the elements are adjacent, or `symfuse::Strided<T, RANK>` |
/// | a reference to a [`Texture`] | `cudaTextureObject_t` |
/// | an `Option` of one of those | the same, with zeros (a null pointer) for `None` |
pub struct Arg<'a>(Given<'a>);

enum Given<'a> {
    Number(DType, [u8; 8]),
    Bytes(&'a [u8]),
    /// Elements, and whether they are lent to be written.
    Elements(Region<'a>, bool),
    /// A buffer of `cpu`'s.
    Unreachable,
    Texture(&'a Texture),
    Absent,
}

/// The arguments of a launch: an array with an [`Arg`](crate::device::Arg) made from each expression.
#[doc(hidden)]
#[macro_export]
macro_rules! __args {
    ($($arg:expr),* $(,)?) => {
        [$($crate::device::Arg::from($arg)),*]
    };
}

impl<'a> Arg<'a> {
    /// A struct, passed by value. It must be `#[repr(C)]`, with the fields of the kernel's.
    pub fn value<T: Pod>(value: &'a T) -> Arg<'a> {
        Arg(Given::Bytes(bytemuck::bytes_of(value)))
    }

    /// The memory that it leads to, and whether that is lent to be written.
    pub(super) fn memory(&self) -> Option<(&'a Memory, bool)> {
        match &self.0 {
            Given::Elements(region, mutable) => Some((region.memory?, *mutable)),
            Given::Texture(texture) => Some((&texture.array, false)),
            _ => None,
        }
    }

    /// Adds its bytes as `parameter` has them, or says what is wrong, to follow "the kernel takes this but is given that".
    pub(super) fn write(
        &self,
        parameter: &Parameter,
        context: &Context,
        to: &mut Arguments,
    ) -> Result<(), &'static str> {
        let form = parameter.form();
        let bytes = parameter.bytes as usize;
        if self.memory().is_some_and(|(memory, _)| memory.context() != context) {
            return Err(", which is on another device");
        }
        match &self.0 {
            Given::Number(dtype, value) if form == Form::Value && parameter.takes((*dtype).into()) => {
                to.push(&value[..bytes])
            }
            Given::Bytes(value) if value.len() == bytes => to.push(value),
            Given::Texture(texture) if form == Form::Value && parameter.takes(DType::U64.into()) => {
                to.push(&texture.handle.to_ne_bytes());
            }
            Given::Absent => to.push(&vec![0; bytes]),
            Given::Elements(region, _) if form != Form::Value && parameter.takes(region.item) => {
                to.push(&address(region)?.to_ne_bytes());
                match form {
                    Form::Strided(rank) if rank != region.shape.len() => return Err(""),
                    Form::Strided(_) => {
                        to.append(bytemuck::cast_slice(&region.shape));
                        to.append(bytemuck::cast_slice(&region.strides()));
                    }
                    _ if !region.is_dense() => return Err(", whose elements are not adjacent"),
                    Form::Span => to.append(&region.len().to_ne_bytes()),
                    _ => {}
                }
            }
            _ => return Err(""),
        }
        Ok(())
    }
}

/// Where kernels see the first element.
fn address(region: &Region<'_>) -> Result<Address, &'static str> {
    match region.memory.map(|memory| (memory.space(), memory.address())) {
        Some((Space::Device, _)) => Ok(region.start),
        Some((Space::Host(Some(mapping)), start)) => Ok(region.start - start + mapping),
        _ => Err(", which is on the host and not mapped"),
    }
}

macro_rules! numbers {
    ($($rust:ty $(as $wide:ty)?),*) => {$(
        impl From<$rust> for Arg<'_> {
            fn from(value: $rust) -> Self {
                number(value $(as $wide)?)
            }
        }
    )*};
}
numbers!(bool, i8, i16, i32, i64, u8, u16, u32, u64, f16, bf16, f32, f64, usize as u64, isize as i64);

fn number<T: Element>(value: T) -> Arg<'static> {
    let mut bytes = [0; 8];
    bytes[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
    Arg(Given::Number(T::DTYPE, bytes))
}

impl<'a, T: Pod, const MUTABLE: bool> From<View<'a, T, MUTABLE>> for Arg<'a> {
    fn from(view: View<'a, T, MUTABLE>) -> Self {
        Arg(Given::Elements(view.region, MUTABLE))
    }
}

macro_rules! viewed {
    ($($type:ident),*) => {$(
        impl<'a, T: Pod> From<&'a $type<T>> for Arg<'a> {
            fn from(elements: &'a $type<T>) -> Self {
                elements.view().into()
            }
        }

        impl<'a, T: Pod> From<&'a mut $type<T>> for Arg<'a> {
            fn from(elements: &'a mut $type<T>) -> Self {
                elements.view_mut().into()
            }
        }
    )*};
}
viewed!(DeviceVec, Pinned);

impl<'a> From<&'a Buffer> for Arg<'a> {
    fn from(buffer: &'a Buffer) -> Self {
        Arg(buffer.region().map_or(Given::Unreachable, |region| Given::Elements(region, false)))
    }
}

impl<'a> From<&'a mut Buffer> for Arg<'a> {
    fn from(buffer: &'a mut Buffer) -> Self {
        Arg(Buffer::region(buffer).map_or(Given::Unreachable, |region| Given::Elements(region, true)))
    }
}

impl<'a> From<&'a Texture> for Arg<'a> {
    fn from(texture: &'a Texture) -> Self {
        Arg(Given::Texture(texture))
    }
}

impl<'a, A: Into<Arg<'a>>> From<Option<A>> for Arg<'a> {
    fn from(optional: Option<A>) -> Self {
        optional.map_or(Arg(Given::Absent), Into::into)
    }
}

impl fmt::Debug for Arg<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Given::Number(dtype, _) => write!(f, "one {}", Item::from(*dtype)),
            Given::Bytes(bytes) => write!(f, "a value of {} bytes", bytes.len()),
            Given::Elements(region, _) => write!(f, "{region}"),
            Given::Unreachable => f.write_str("a buffer on cpu"),
            Given::Texture(_) => f.write_str("a texture"),
            Given::Absent => f.write_str("None"),
        }
    }
}
