//! The same elements in another shape.

use crate::error::{Error, Result};
use crate::graph::expand::without;
use crate::graph::op::operations;
use crate::graph::{Axes, Axis, Tensor};
use crate::ir::View;
use crate::size::{Shape, Size};

operations! {
    impl Tensor {
        /// The same elements in row-major order. One size may be -1, and is worked out.
        Reshape: pub fn reshape(x: Tensor<'g>, shape: Shape) {
            let from = x.extents();
            let to = complete(x, &shape)?;
            x.graph.require_shape(&to)?;
            let have = from.elements();
            let need = to.elements();
            x.graph.require_equal(&have, &need, || {
                Error::new(format!("cannot reshape {from} to {shape}: {have} elements do not make {need}"))
                    .help("the sizes must multiply to the same number; one may be -1")
            })?;
            Ok(x.view(View::reshape(&from, to)))
        }

        /// Merges the axes from `first` to `last` into one. In Rust, `x.flatten()` merges all.
        Flatten: pub fn flatten_axes(x: Tensor<'g>, first: Axis = 0, last: Axis = -1) {
            let shape = if x.rank() == 0 { [1].into() } else { x.extents() };
            let first = first.of(&shape)?;
            let last = last.of(&shape)?;
            if first > last {
                return Err(Error::new(format!("cannot flatten axes {first} to {last} of {shape}")).help("swap them"));
            }
            Ok(x.reshape([&shape[..first], &[shape[first..=last].iter().product()], &shape[last + 1..]].concat()))
        }

        /// The tensor whose axis `k` is axis `axes[k]` of `x`.
        Permute: pub fn permute(x: Tensor<'g>, axes: Axes) {
            let shape = x.extents();
            let axes = axes.of(&shape)?;
            if axes.len() != shape.len() {
                return Err(Error::new(format!("cannot permute {shape} by {axes:?}")).help("name every axis once"));
            }
            Ok(x.view(View::permute(&shape, &axes)))
        }

        /// Swaps two axes. In Rust, `x.t()` swaps the last two.
        Transpose: pub fn transpose(x: Tensor<'g>, first: Axis = -2, second: Axis = -1) {
            let shape = x.extents();
            let mut axes: Vec<_> = (0..shape.len()).collect();
            axes.swap(first.of(&shape)?, second.of(&shape)?);
            Ok(x.view(View::permute(&shape, &axes)))
        }

        /// Repeats `x` along its axes of size 1, and along new leading axes.
        BroadcastTo: pub fn broadcast_to(x: Tensor<'g>, shape: Shape) {
            let from = x.extents();
            let error = || {
                Error::new(format!("cannot broadcast {from} to {shape}"))
                    .help("shapes are lined up at their last axes, where each size must match or be 1")
            };
            x.graph.require_shape(&shape)?;
            let added = shape.len().checked_sub(from.len()).ok_or_else(error)?;
            for (size, target) in from.iter().zip(&shape[added..]) {
                x.graph.require_any_zero(&[size - target, size - 1], error)?;
            }
            Ok(x.stretch(&shape))
        }

        /// `x`, which must have this shape. A message calls it `what`.
        ExpectShape: pub fn expect_shape(x: Tensor<'g>, shape: Shape, what: String = "the tensor") {
            x.conform(&shape, || Error::new(format!("{what} must have the shape {shape}, but has {}", x.extents())))
        }

        /// Removes axes of size 1: those named, or with `None` (`..` in Rust) each whose size is the number 1.
        Squeeze: pub fn squeeze(x: Tensor<'g>, axes: Axes = None) {
            let shape = x.extents();
            let mut gone = axes.of(&shape)?;
            gone.retain(|&axis| axes.0.is_some() || shape[axis] == 1);
            let error = || Error::new(format!("cannot squeeze axes {gone:?} of {shape}")).help("each must have size 1");
            let ones = gone.iter().fold(shape.clone(), |shape, &axis| shape.with(axis, Size::ONE));
            Ok(x.conform(&ones, error)?.reshape(without(&shape, &gone)))
        }

        /// Inserts an axis of size 1, which becomes axis `axis` of the result.
        Unsqueeze: pub fn unsqueeze(x: Tensor<'g>, axis: Axis) {
            let axis = axis.added_to(&x.extents())?;
            let mut shape = x.extents().to_vec();
            shape.insert(axis, Size::ONE);
            Ok(x.view(View::new(shape.into(), |index| without(&index, &[axis]))))
        }
    }
}

impl<'g> Tensor<'g> {
    /// Swaps the last two axes.
    #[track_caller]
    pub fn t(self) -> Tensor<'g> {
        self.transpose(-2, -1)
    }

    /// All the elements along one axis.
    #[track_caller]
    pub fn flatten(self) -> Tensor<'g> {
        self.flatten_axes(0, -1)
    }
}

/// `shape` with its -1, if it has one, replaced by what the elements of `x` leave for it.
fn complete(x: Tensor<'_>, shape: &Shape) -> Result<Shape> {
    let Some(open) = shape.iter().position(|size| *size == -1) else { return Ok(shape.clone()) };
    let error = |why: &str| Error::new(format!("cannot reshape {} to {shape}: {why}", x.extents()));
    let rest = shape.with(open, Size::ONE);
    if rest.iter().any(|size| *size == -1) {
        return Err(error("only one size may be -1").help("spell out the others"));
    }
    x.graph.require_shape(&rest)?;
    let elements = x.extents().elements();
    let others = rest.elements();
    // A visible quotient also serves where a named size turns out to be 0.
    if let Some(size) = elements.exact_div(&others).filter(|_| others != 0) {
        return Ok(shape.with(open, size));
    }
    x.graph
        .require_at_most(&Size::ONE, &others, || error("-1 is ambiguous beside a size of 0").help("spell it out"))?;
    let (size, left) = elements.div_mod(&others);
    x.graph.require_equal(&left, &Size::ZERO, || {
        error(&format!("{elements} is not a multiple of {others}")).help("change one of the other sizes")
    })?;
    Ok(shape.with(open, size))
}
