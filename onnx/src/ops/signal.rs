//! Fourier transforms and their windows. A complex tensor has a last axis of size 2.

use std::f64::consts::TAU;

use symfuse_compiler::dtype::DType::{F32, F64, I64};
use symfuse_compiler::error::Result;
use symfuse_compiler::graph::{Dim, Tensor};

use super::{axis_of, ensure, move_axis, operators, widely};
use crate::node::Node;

operators! {
    /// A matrix product, so the time grows with the square of the length. The length and the axis must be known.
    "DFT" => |n| dft(n)?;
    /// As `DFT`. The step must be known.
    "STFT" => |n| stft(n)?;
    /// The size must be known.
    "HannWindow" => |n| window(n, &[0.5, -0.5])?;
    /// The size must be known.
    "HammingWindow" => |n| hamming(n)?;
    /// The size must be known.
    "BlackmanWindow" => |n| window(n, &[0.42, -0.5, 0.08])?;
}

/// The cosines and sines of `TAU * j * k / length`, for `[inputs, outputs]`.
fn waves<'g>(
    n: &Node<'_, 'g>,
    like: Tensor<'g>,
    inputs: Dim<'g>,
    outputs: Dim<'g>,
    length: Dim<'g>,
) -> [Tensor<'g>; 2] {
    let turns = (n.g.arange(inputs).unsqueeze(1) * n.g.arange(outputs)) % n.g.size_value(I64, length);
    let angles = turns.cast(F64) * TAU / n.g.size_value(F64, length);
    [angles.cos(), angles.sin()].map(|wave| wave.cast(like.dtype()))
}

/// The transform along the last axis but one, whose elements beyond `length` are dropped.
fn transform<'g>(n: &Node<'_, 'g>, x: Tensor<'g>, length: Dim<'g>, inverse: bool, onesided: bool) -> Tensor<'g> {
    let half = length / 2 + 1;
    let inputs = x.dim(-2).min(if inverse && onesided { half } else { length });
    let [cos, sin] = waves(n, x, inputs, if onesided && !inverse { half } else { length }, length);
    let mut x = x.narrow(-2, 0, inputs);
    let sin = if inverse { sin } else { -sin };
    if inverse && onesided {
        // Each frequency stands for its mirror image too, unless it is its own.
        let mirrored = (n.g.arange(inputs) * 2 % n.g.size_value(I64, length)).ne(0);
        x *= mirrored.cast(x.dtype()).unsqueeze(1) + 1;
    }
    let mut parts = vec![x.at(-1, 0).matmul(cos), x.at(-1, 0).matmul(sin)];
    if x.dim(-1) == 2 {
        parts = vec![parts[0] - x.at(-1, 1).matmul(sin), parts[1] + x.at(-1, 1).matmul(cos)];
    }
    parts.truncate(if inverse && onesided { 1 } else { 2 });
    let y = n.g.stack(parts, -1);
    if inverse { y / n.g.size_value(y.dtype(), length) } else { y }
}

fn signal<'g>(n: &Node<'_, 'g>) -> Result<Tensor<'g>> {
    let x = n.x(0)?;
    let parts = n.fixed(x.dim(-1), "the last size of a signal")?;
    ensure(x.rank() >= 2 && (parts == 1 || parts == 2), format!("{x:?} is neither a real nor a complex signal"))
        .map(|()| x)
}

fn dft<'g>(n: &Node<'_, 'g>) -> Result<Tensor<'g>> {
    let x = signal(n)?;
    let inverse = n.flag("inverse", false);
    let onesided = n.flag("onesided", false);
    let axis = if n.has(2) { n.integer(2)? } else { n.int("axis", if n.opset() < 20 { 1 } else { -2 }) };
    let axis = axis_of(axis, x.rank())?;
    let last = x.rank() - 2;
    ensure(axis <= last, "the last axis of a signal holds its real and imaginary parts")?;
    let natural = if inverse && onesided { (x.dim(axis) - 1) * 2 } else { x.dim(axis) };
    let length = if n.has(1) { n.size(1)? } else { natural };
    Ok(widely(x, |x| move_axis(transform(n, move_axis(x, axis, last), length, inverse, onesided), last, axis)))
}

fn stft<'g>(n: &Node<'_, 'g>) -> Result<Tensor<'g>> {
    let x = signal(n)?;
    let step = n.size(1)?;
    let window = n.optional(2)?;
    let length = if n.has(3) { n.size(3)? } else { window.map_or(x.dim(-2), |window| window.dim(0)) };
    let starts = n.g.arange((x.dim(-2) - length) / step + 1) * n.g.size_value(I64, step);
    Ok(widely(x.take(starts.unsqueeze(1) + n.g.arange(length), -2), |frames| {
        let frames = window.map_or(frames, |window| frames * window.cast(frames.dtype()).unsqueeze(1));
        transform(n, frames, length, false, n.flag("onesided", true))
    }))
}

/// The sum of cosines with these coefficients.
fn window<'g>(n: &Node<'_, 'g>, coefficients: &[f64]) -> Result<Tensor<'g>> {
    let size = n.size(0)?;
    let angles = n.g.arange(size).cast(F64) * TAU / n.g.size_value(F64, size - i64::from(!n.flag("periodic", true)));
    let terms = (0..).zip(coefficients).map(|(harmonic, &factor): (i64, _)| (angles * harmonic).cos() * factor);
    Ok(terms.fold(n.g.zeros(F64, ()), |sum, term| sum + term).cast(n.dtype("output_datatype")?.unwrap_or(F32)))
}

fn hamming<'g>(n: &Node<'_, 'g>) -> Result<Tensor<'g>> {
    window(
        n,
        &if n.opset() < 29 { [25.0 / 46.0, -21.0 / 46.0] } else { [n.float("alpha", 0.54), -n.float("beta", 0.46)] },
    )
}
