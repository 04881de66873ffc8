//! What a call to cuBLASLt or cuDNN computes, for a task and for a plan alike.

use serde::{Deserialize, Serialize};

use crate::error::Result;

/// Turns a product `p` into `gelu_tanh(p * scale + residual + bias)`, or what is left of that. `T` names a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Epilogue<T> {
    /// The scale, as the bits of an `f64`.
    pub scale_bits: u64,
    /// Matrices that lie as the results do, and may be in the same memory.
    pub residual: Option<T>,
    /// A vector that is added to each row.
    pub bias: Option<T>,
    /// Whether `gelu_tanh` is applied.
    pub gelu: bool,
}

impl<T> Epilogue<T> {
    /// What leaves the product as it is.
    pub const NONE: Epilogue<T> = Epilogue { scale_bits: 1f64.to_bits(), residual: None, bias: None, gelu: false };

    /// What the product is multiplied by.
    pub fn scale(&self) -> f64 {
        f64::from_bits(self.scale_bits)
    }

    /// The residual and then the bias, where there are any.
    pub fn addends(&self) -> impl Iterator<Item = &T> {
        self.residual.iter().chain(&self.bias)
    }

    /// The same with other names for the addends, taken in their order.
    pub fn map<U>(&self, mut rename: impl FnMut(&T) -> U) -> Epilogue<U> {
        let [residual, bias] = [&self.residual, &self.bias].map(|addend| addend.as_ref().map(&mut rename));
        Epilogue { scale_bits: self.scale_bits, residual, bias, gelu: self.gelu }
    }
}

/// A convolution of `[batch, groups * inputs, length..]` with `[groups * outputs, inputs, taps..]`, which gives
/// `[batch, groups * outputs, windows..]`. Each fills its memory. `T` is a size.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Geometry<T> {
    /// The number of images.
    pub batch: T,
    /// The number of groups of channels.
    pub groups: T,
    /// The channels that a fusion reads.
    pub inputs: T,
    /// The channels that a fusion writes.
    pub outputs: T,
    /// One to three spatial axes.
    pub axes: Vec<Axis<T>>,
    /// Whether all three tensors have their second axis last in memory.
    pub channels_last: bool,
    /// Whether `f32` may be cut to TF32.
    pub tf32: bool,
}

/// One spatial axis of a convolution.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Axis<T> {
    /// The image's extent.
    pub length: T,
    /// The zeros at each end.
    pub padding: T,
    /// The result's extent: as many windows as fit.
    pub windows: T,
    /// A filter's extent.
    pub taps: T,
    /// The distance between windows.
    pub stride: u64,
    /// The distance between taps.
    pub dilation: u64,
}

impl<T> Geometry<T> {
    /// The same with every size evaluated.
    pub(crate) fn evaluated(&self, count: impl Fn(&T) -> Result<u64>) -> Result<Geometry<u64>> {
        let axis = |it: &Axis<T>| {
            let (length, padding) = (count(&it.length)?, count(&it.padding)?);
            let (windows, taps) = (count(&it.windows)?, count(&it.taps)?);
            Ok(Axis { length, padding, windows, taps, stride: it.stride, dilation: it.dilation })
        };
        Ok(Geometry {
            batch: count(&self.batch)?,
            groups: count(&self.groups)?,
            inputs: count(&self.inputs)?,
            outputs: count(&self.outputs)?,
            axes: self.axes.iter().map(axis).collect::<Result<_>>()?,
            channels_last: self.channels_last,
            tf32: self.tf32,
        })
    }
}

impl Geometry<u64> {
    /// The shapes of the image, the filters and the result, with the channels second however they lie.
    pub fn shapes(&self) -> [Vec<u64>; 3] {
        let shape = |outer: [u64; 2], extent: fn(&Axis<u64>) -> u64| {
            outer.into_iter().chain(self.axes.iter().map(extent)).collect()
        };
        [
            shape([self.batch, self.groups * self.inputs], |axis| axis.length),
            shape([self.groups * self.outputs, self.inputs], |axis| axis.taps),
            shape([self.batch, self.groups * self.outputs], |axis| axis.windows),
        ]
    }
}
