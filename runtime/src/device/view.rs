//! Borrowed elements, wherever they are: all of some memory, a range of it, or a rectangle.

use std::any::TypeId;
use std::borrow::Cow;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};

use bytemuck::Pod;

use super::driver::Address;
use super::{ErrorKind, Memory};
use crate::error::located;
use crate::{DType, Result, bf16, f16};

/// Elements that are borrowed from a device's memory, pinned memory or a slice, with a shape and strides.
///
/// Views are what [`copy`](super::copy) and kernels take. Narrowing one checks its bounds and moves no data.
///
/// ```
/// use symfuse::Device;
/// use symfuse::device::{DeviceVec, copy};
///
/// let image = DeviceVec::from_slice(&Device::emulated()?, &Vec::from_iter(0..20u8))?;
/// let mut corner = [0; 4];
/// copy(image.view().reshape([4, 5])?.slice(0, 2..)?.slice(1, 3..)?, &mut corner)?;
/// assert_eq!(corner, [13, 14, 18, 19]);
/// # Ok::<(), symfuse::Error>(())
/// ```
pub struct View<'a, T, const MUTABLE: bool = false> {
    pub(super) region: Region<'a>,
    elements: PhantomData<&'a [T]>,
}

/// A [`View`] through which the elements may be written.
pub type ViewMut<'a, T> = View<'a, T, true>;

/// A [`View`] of any type.
#[derive(Clone)]
pub(crate) struct Region<'a> {
    /// `None` for a slice of the host's.
    pub memory: Option<&'a Memory>,
    /// Where the first element is.
    pub start: Address,
    pub item: Item,
    pub shape: Cow<'a, [usize]>,
    /// In elements. `None` for row-major order.
    strides: Option<Vec<usize>>,
}

/// What is known of an element's type.
#[derive(Clone, Copy)]
pub(crate) struct Item {
    pub bytes: usize,
    /// `None` for the user's own types.
    pub dtype: Option<DType>,
}

impl Item {
    pub fn of<T: Pod>() -> Item {
        macro_rules! find {
            ($($rust:ty),*) => {
                $(if TypeId::of::<T>() == TypeId::of::<$rust>() { Some(<$rust as crate::Element>::DTYPE) } else)* { None }
            };
        }
        Item { bytes: size_of::<T>(), dtype: find!(f32, i32, u32, u8, f64, i64, u64, f16, bf16, i8, i16, u16) }
    }
}

impl From<DType> for Item {
    fn from(dtype: DType) -> Item {
        Item { bytes: dtype.bytes(), dtype: Some(dtype) }
    }
}

impl<'a> Region<'a> {
    /// The start of `memory`, which is large enough, in row-major order.
    pub fn whole(memory: &'a Memory, item: Item, shape: &'a [usize]) -> Region<'a> {
        Region { memory: Some(memory), start: memory.address(), item, shape: shape.into(), strides: None }
    }

    pub fn len(&self) -> usize {
        count(&self.shape).expect("a view's elements are counted when it is made")
    }

    pub fn strides(&self) -> Vec<usize> {
        self.strides.clone().unwrap_or_else(|| row_major(&self.shape))
    }

    /// Whether the elements are adjacent, in row-major order.
    pub fn is_dense(&self) -> bool {
        self.strides.as_ref().is_none_or(|strides| {
            let mut axes = self.shape.iter().zip(strides).zip(row_major(&self.shape));
            self.len() == 0 || axes.all(|((&extent, &stride), dense)| extent == 1 || stride == dense)
        })
    }

    pub fn reshape(self, shape: &[usize]) -> Result<Region<'a>> {
        if !self.is_dense() || count(shape) != Some(self.len()) {
            let problem = if self.is_dense() { "the counts differ" } else { "its elements are not adjacent" };
            return Err(invalid("reshape", format!("cannot give {self} the shape {shape:?}: {problem}")));
        }
        Ok(Region { shape: shape.to_vec().into(), strides: None, ..self })
    }
}

fn count(shape: &[usize]) -> Option<usize> {
    if shape.contains(&0) { Some(0) } else { shape.iter().try_fold(1usize, |count, &extent| count.checked_mul(extent)) }
}

fn row_major(shape: &[usize]) -> Vec<usize> {
    let after = |axis: usize| shape[axis + 1..].iter().fold(1usize, |count, &extent| count.saturating_mul(extent));
    (0..shape.len()).map(after).collect()
}

pub(super) fn invalid(call: &'static str, detail: impl Into<String>) -> crate::Error {
    ErrorKind::InvalidValue.because(call, detail)
}

impl<'a, T: Pod, const MUTABLE: bool> View<'a, T, MUTABLE> {
    /// The region's elements must be `T`s, and borrowed exclusively if the view is mutable.
    pub(crate) fn new(region: Region<'a>) -> Self {
        View { region, elements: PhantomData }
    }

    fn of_host(start: *const T, len: usize) -> Self {
        let start = start.expose_provenance() as Address;
        View::new(Region { memory: None, start, item: Item::of::<T>(), shape: vec![len].into(), strides: None })
    }

    /// The extent of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.region.shape
    }

    /// The elements from one position to the next along each axis.
    pub fn strides(&self) -> Vec<usize> {
        self.region.strides()
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.region.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The positions `range` of the first axis.
    #[track_caller]
    pub fn range(self, range: impl RangeBounds<usize>) -> Result<Self> {
        self.slice(0, range)
    }

    /// The positions `range` of `axis`.
    #[track_caller]
    pub fn slice(self, axis: usize, range: impl RangeBounds<usize>) -> Result<Self> {
        let mut region = self.region.clone();
        let strides = self.strides();
        located(|| {
            let extent =
                *region.shape.get(axis).ok_or_else(|| invalid("slice", format!("{region} has no axis {axis}")))?;
            let start = match range.start_bound() {
                Bound::Included(&start) => start as u128,
                Bound::Excluded(&before) => before as u128 + 1,
                Bound::Unbounded => 0,
            };
            let end = match range.end_bound() {
                Bound::Included(&last) => last as u128 + 1,
                Bound::Excluded(&end) => end as u128,
                Bound::Unbounded => extent as u128,
            };
            if start > end || end > extent as u128 {
                return Err(invalid("slice", format!("{start}..{end} is not within axis {axis} of {region}")));
            }
            region.shape.to_mut()[axis] = (end - start) as usize;
            if region.len() > 0 {
                region.start += (start as usize * strides[axis] * size_of::<T>()) as Address;
            }
            Ok(View::new(Region { strides: Some(strides), ..region }))
        })
    }

    /// The same elements, which must be adjacent, in row-major order with another shape.
    #[track_caller]
    pub fn reshape(self, shape: impl AsRef<[usize]>) -> Result<Self> {
        located(|| self.region.reshape(shape.as_ref()).map(View::new))
    }

    /// Some of the elements, which must be adjacent, at strides that count elements. The rows of a pitched image are
    /// `strided([height, width], [pitch, 1])`, and its columns `strided([width, height], [1, pitch])`.
    #[track_caller]
    pub fn strided<const N: usize>(self, shape: [usize; N], strides: [usize; N]) -> Result<Self> {
        let region = self.region;
        let reach =
            |last: usize, (extent, stride): (&usize, usize)| last.checked_add((extent - 1).checked_mul(stride)?);
        let last = || shape.iter().zip(strides).try_fold(0, reach);
        let fits = count(&shape).is_some_and(|count| count == 0 || last().is_some_and(|last| last < region.len()));
        located(|| {
            if !region.is_dense() || !fits {
                let problem = if region.is_dense() { "it is too small" } else { "its elements are not adjacent" };
                return Err(invalid("strided", format!("{region} cannot hold {shape:?} at {strides:?}: {problem}")));
            }
            Ok(View::new(Region { shape: shape.to_vec().into(), strides: Some(strides.into()), ..region }))
        })
    }
}

impl<T> Clone for View<'_, T> {
    fn clone(&self) -> Self {
        View { region: self.region.clone(), elements: PhantomData }
    }
}

impl<'a, T: Pod> From<&'a [T]> for View<'a, T> {
    fn from(slice: &'a [T]) -> Self {
        View::of_host(slice.as_ptr(), slice.len())
    }
}

impl<'a, T: Pod> From<&'a mut [T]> for ViewMut<'a, T> {
    fn from(slice: &'a mut [T]) -> Self {
        View::of_host(slice.as_mut_ptr(), slice.len())
    }
}

macro_rules! like_slices {
    ($([$($generics:tt)*] $type:ty;)*) => {$(
        impl<'a, T: Pod, $($generics)*> From<&'a $type> for View<'a, T> {
            fn from(elements: &'a $type) -> Self {
                elements.as_slice().into()
            }
        }

        impl<'a, T: Pod, $($generics)*> From<&'a mut $type> for ViewMut<'a, T> {
            fn from(elements: &'a mut $type) -> Self {
                elements.as_mut_slice().into()
            }
        }
    )*};
}
like_slices!([] Vec<T>; [const N: usize] [T; N];);

impl fmt::Display for Item {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.dtype {
            Some(dtype) => write!(f, "{dtype}"),
            None => write!(f, "<{} bytes>", self.bytes),
        }
    }
}

impl fmt::Display for Region<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.item, self.shape)
    }
}

impl<T, const MUTABLE: bool> fmt::Debug for View<'_, T, MUTABLE> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "View({} at strides {:?})", self.region, self.region.strides())
    }
}
