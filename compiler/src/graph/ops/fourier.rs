//! Discrete Fourier transforms, as NumPy scales them. A transform over several axes is one along each in turn.

use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::graph::complex::pair;
use crate::graph::expand::wrong_dtype;
use crate::graph::op::{Results, operations};
use crate::graph::{Axes, Graph, Tensor};
use crate::ir::{self, Kind, View};
use crate::size::Size;

operations! {
    impl Tensor {
        /// The Fourier transform along `axes`, of complex numbers or of `F32` or `F64`. They may have any lengths.
        Fft: pub fn fft(x: Tensor<'g>, axes: Axes = -1) {
            let (axes, parts) = prepared(x, &axes, "fft")?;
            Ok(pair(forward(parts, &axes)))
        }

        /// The inverse of `Fft`, which divides by the lengths.
        Ifft: pub fn ifft(x: Tensor<'g>, axes: Axes = -1) {
            let (axes, parts) = prepared(x, &axes, "ifft")?;
            Ok(pair(inverse(parts, &axes)))
        }

        /// `Fft` of real numbers. Along the last of `axes` it has only the first `n / 2 + 1` frequencies, of which the others are
        /// the conjugates.
        Rfft: pub fn rfft(x: Tensor<'g>, axes: Axes = -1) {
            if x.dtype().is_complex() {
                return Err(wrong_dtype("rfft", x, "real numbers", DType::F32));
            }
            let (axes, parts) = prepared(x, &axes, "rfft")?;
            let (&last, others) = axes.split_last().ok_or_else(no_axes)?;
            Ok(pair(forward(transform(parts, last, x.extents()[last].floor_div(&2.into()) + 1), others)))
        }

        /// The inverse of `Rfft`. The last of `axes` gets `length` elements, which for `m` frequencies is otherwise `2 * (m - 1)`.
        /// In Rust, `x.irfft(axes)` or `x.irfft_with(axes, length)`.
        Irfft: fn new_irfft(x: Tensor<'g>, axes: Axes = -1, length: Option<Size> = None) {
            let (axes, parts) = prepared(x, &axes, "irfft")?;
            let (&last, others) = axes.split_last().ok_or_else(no_axes)?;
            let shape = x.extents();
            let length = length.unwrap_or_else(|| (&shape[last] - 1) * 2);
            require_elements(x.graph, &length)?;
            // Frequencies that are not there are 0.
            let full = shape.with(last, length.clone());
            let mut index = full.indices();
            let frequency = index[last].clone();
            index[last] = frequency.minimum(&(&length - &frequency));
            let mirrored = View::masked(full.clone(), index.clone(), vec![&shape[last] - 1 - &index[last]]);
            let [real, imaginary] = inverse(parts, others).map(|part| part.view(mirrored.clone()));
            let past_nyquist = x.graph.iota(&full, |_| &frequency * 2 - &length);
            // The first frequency and the Nyquist frequency are their own conjugates, and so are real.
            let is_real = x.graph.iota(&full, |_| frequency).eq(0) | past_nyquist.eq(0);
            let imaginary = is_real.select(0.0, past_nyquist.gt(0).select(-imaginary, imaginary));
            Ok(inverse([real, imaginary], &[last])[0])
        }
    }

    impl Graph {
        /// The frequency of each of `n` results of `Fft`, in cycles per element: `[0, 1, .., -2, -1] / n`. `Rfft` has the absolute
        /// values of the first `n / 2 + 1`.
        Fftfreq: pub fn fftfreq(g, dtype: DType, n: Size) {
            let half = n.floor_div(&2.into());
            let cycles = g.iota(&[&n].into(), |index| (&index[0] + &half).modulo(&n) - half);
            Ok((cycles.cast(dtype.computed_as()) / g.size_value(dtype.computed_as(), n)).cast(dtype))
        }
    }
}

impl<'g> Tensor<'g> {
    /// The inverse of [`rfft`](Self::rfft), where the last of `axes` had an even length.
    #[track_caller]
    pub fn irfft(self, axes: impl Into<Axes>) -> Tensor<'g> {
        self.new_irfft(axes, None)
    }

    /// The inverse of [`rfft`](Self::rfft), where the last of `axes` had this length.
    #[track_caller]
    pub fn irfft_with(self, axes: impl Into<Axes>, length: impl Into<Size>) -> Tensor<'g> {
        self.new_irfft(axes, length.into())
    }
}

/// The real and the imaginary parts.
type Parts<'g> = [Tensor<'g>; 2];

/// The positions of `axes`, and the parts of `x`.
fn prepared<'g>(x: Tensor<'g>, axes: &Axes, function: &str) -> Result<(Vec<usize>, Parts<'g>)> {
    if !matches!(x.dtype().real(), DType::F32 | DType::F64) {
        return Err(wrong_dtype(function, x, "complex numbers, f32 or f64", DType::F32));
    }
    let axes = axes.of(&x.extents())?;
    axes.iter().try_for_each(|&axis| require_elements(x.graph, &x.extents()[axis]))?;
    Ok((axes, x.parts()))
}

fn require_elements(g: &Graph, length: &Size) -> Result<()> {
    g.require_at_most(&Size::ONE, length, || {
        Error::new(format!("a Fourier transform needs at least one element, but has {length}"))
    })
}

fn no_axes() -> Error {
    Error::new("a real Fourier transform needs an axis").help("name at least one")
}

fn transform(parts: Parts<'_>, axis: usize, keep: Size) -> Parts<'_> {
    let g = parts[0].graph;
    Results::from_list(g, g.tuple(Kind::Fft(ir::Fft { axis, keep }), &parts))
}

fn forward<'g>(parts: Parts<'g>, axes: &[usize]) -> Parts<'g> {
    axes.iter().rev().fold(parts, |parts, &axis| transform(parts, axis, parts[0].dim(axis).into()))
}

/// The same transform with the parts swapped. The scale comes first, where it costs no pass of its own.
fn inverse<'g>([real, imaginary]: Parts<'g>, axes: &[usize]) -> Parts<'g> {
    if axes.is_empty() {
        return [real, imaginary];
    }
    let scale = 1.0 / real.graph.size_value(real.dtype(), axes.iter().map(|&axis| real.dim(axis)).product::<Size>());
    let [imaginary, real] = forward([imaginary * scale, real * scale], axes);
    [real, imaginary]
}
