//! A call to cuDNN.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Evaluate;
use crate::dtype::DType;
use crate::error::Result;
use crate::size::Size;

/// A convolution, or the gradient of its filters. Halves accumulate in `f32`.
///
/// It reads an image `[batch, groups * inputs, length..]` and filters `[groups * outputs, inputs, taps..]`. It writes a
/// result `[batch, groups * outputs, windows..]`. Each fills its tensor. For the gradient, the last two change places.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Convolution<N> {
    /// The dtype of all three tensors, a float.
    pub dtype: DType,
    /// The number of images.
    pub batch: N,
    /// The number of groups of channels.
    pub groups: N,
    /// The channels that a group reads.
    pub inputs: N,
    /// The channels that a group writes.
    pub outputs: N,
    /// One to three spatial axes.
    pub axes: Vec<Axis<N>>,
    /// Whether all three tensors have their second axis last in memory.
    pub channels_last: bool,
    /// Whether it reads a cotangent of the result, and writes the gradient of the filters.
    pub is_filter_gradient: bool,
    /// Whether `f32` may be cut to TF32.
    pub tf32: bool,
}

/// One spatial axis of a convolution.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Axis<N> {
    /// The image's extent.
    pub length: N,
    /// The zeros at each end.
    pub padding: N,
    /// The result's extent: as many windows as fit.
    pub windows: N,
    /// A filter's extent.
    pub taps: N,
    /// The distance between windows.
    pub stride: u64,
    /// The distance between taps.
    pub dilation: u64,
}

impl Convolution<Size> {
    pub(super) fn evaluated(&self, evaluate: Evaluate<'_>) -> Result<Convolution<u64>> {
        let evaluate_axis = |axis: &Axis<Size>| {
            Ok(Axis {
                length: evaluate(&axis.length)?,
                padding: evaluate(&axis.padding)?,
                windows: evaluate(&axis.windows)?,
                taps: evaluate(&axis.taps)?,
                stride: axis.stride,
                dilation: axis.dilation,
            })
        };
        Ok(Convolution {
            dtype: self.dtype,
            batch: evaluate(&self.batch)?,
            groups: evaluate(&self.groups)?,
            inputs: evaluate(&self.inputs)?,
            outputs: evaluate(&self.outputs)?,
            axes: self.axes.iter().map(evaluate_axis).collect::<Result<_>>()?,
            channels_last: self.channels_last,
            is_filter_gradient: self.is_filter_gradient,
            tf32: self.tf32,
        })
    }
}

/// These shapes have the channels second, however they lie in memory.
impl Convolution<u64> {
    /// The shape of the image.
    pub fn image_shape(&self) -> Vec<u64> {
        [vec![self.batch, self.groups * self.inputs], self.along_axes(|axis| axis.length)].concat()
    }

    /// The shape of the filters.
    pub fn filter_shape(&self) -> Vec<u64> {
        [vec![self.groups * self.outputs, self.inputs], self.along_axes(|axis| axis.taps)].concat()
    }

    /// The shape of the result.
    pub fn result_shape(&self) -> Vec<u64> {
        [vec![self.batch, self.groups * self.outputs], self.along_axes(|axis| axis.windows)].concat()
    }

    /// One `property` of each spatial axis.
    pub fn along_axes(&self, property: fn(&Axis<u64>) -> u64) -> Vec<u64> {
        self.axes.iter().map(property).collect()
    }
}

impl fmt::Display for Convolution<u64> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} * {:?}", self.image_shape(), self.filter_shape())?;
        let mut unless_default = |name: &str, default: u64, values: Vec<u64>| {
            if values.iter().all(|&value| value == default) { Ok(()) } else { write!(f, ", {name} {values:?}") }
        };
        unless_default("stride", 1, self.along_axes(|axis| axis.stride))?;
        unless_default("padding", 0, self.along_axes(|axis| axis.padding))?;
        unless_default("dilation", 1, self.along_axes(|axis| axis.dilation))?;
        write!(f, ", channels {}", if self.channels_last { "last" } else { "first" })
    }
}
