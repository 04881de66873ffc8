//! Shapes, and the row-major order of their elements.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use super::{Size, Sizes, Var};

/// The size of each axis of a tensor. Methods take it as an array, a slice or a vector of sizes, or as a tuple, which may
/// mix numbers and named sizes. A scalar's is `()`.
#[derive(Clone, Default, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub struct Shape(Arc<[Size]>);

#[doc(hidden)]
impl Shape {
    /// The number of elements.
    pub fn elements(&self) -> Size {
        self.iter().product()
    }

    /// The index of an arbitrary element: variable `k` along axis `k`.
    pub fn indices(&self) -> Vec<Size> {
        self.iter().enumerate().map(|(axis, extent)| Size::index(Var::new(axis), extent)).collect()
    }

    /// The position in row-major order of the element at `index`.
    pub fn flatten(&self, index: &[Size]) -> Size {
        self.iter().zip(index).fold(Size::ZERO, |offset, (extent, at)| offset * extent + at).recombined()
    }

    /// The index of the element at `position` in row-major order.
    pub fn unflatten(&self, position: &Size) -> Vec<Size> {
        let outermost = self.iter().position(|extent| *extent != 1);
        let mut index = vec![Size::ZERO; self.len()];
        let mut rest = position.clone();
        if let Some(outermost) = outermost {
            for axis in (outermost + 1..self.len()).rev() {
                (rest, index[axis]) = rest.div_mod(&self[axis]);
            }
            index[outermost] = rest;
        }
        index
    }

    /// The shape with the given axes, in the given order.
    pub fn select(&self, axes: &[usize]) -> Shape {
        axes.iter().map(|&axis| &self[axis]).collect()
    }

    /// The shape with `size` along `axis`.
    pub fn with(&self, axis: usize, size: Size) -> Shape {
        self.iter().enumerate().map(|(at, old)| if at == axis { &size } else { old }).collect()
    }

    /// The shape with a new first axis of `count`.
    pub fn stacked(&self, count: &Size) -> Shape {
        [count].into_iter().chain(self.iter()).collect()
    }

    /// The extents at `sizes`, or `None` if one is unknown, negative or too large.
    pub fn eval(&self, sizes: &Sizes) -> Option<Vec<usize>> {
        self.iter().map(|size| usize::try_from(size.eval(sizes)?).ok()).collect()
    }
}

impl Deref for Shape {
    type Target = [Size];

    fn deref(&self) -> &[Size] {
        &self.0
    }
}

impl<T: Into<Size>> FromIterator<T> for Shape {
    fn from_iter<I: IntoIterator<Item = T>>(sizes: I) -> Shape {
        Shape(sizes.into_iter().map(Into::into).collect())
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.0)
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
