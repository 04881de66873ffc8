//! Complex numbers, transforms, decompositions, special functions, statistics, and sizes that depend on data.

use symfuse::prelude::*;

use super::{Family, along, positive, tame, with};
use crate::generator::maker::Maker;

/// `x` in `F32` or `F64`.
fn wide<'g>(m: &Maker<'g>, x: Tensor<'g>) -> Tensor<'g> {
    with(m.as_float(x), |x| x.cast(x.dtype().computed_as()))
}

fn complex<'g>(m: &Maker<'g>, x: Tensor<'g>) -> Tensor<'g> {
    with(wide(m, x), |x| if m.flag() { x.graph().complex(x, m.beside(x)) } else { x.graph().polar(m.beside(x), x) })
}

/// Real numbers that depend on both parts of `z`.
fn real<'g>(m: &Maker<'g>, z: Tensor<'g>) -> Tensor<'g> {
    m.pick([z.real() - z.imag(), z.abs(), (z * z.conj()).real(), z.graph().stack([z.real(), z.imag()], 0).sum(0)])
}

/// `x` with NaNs for its infinities. Which results of a transform an infinity leaves infinite depends on the butterflies.
fn without_infinities(x: Tensor<'_>) -> Tensor<'_> {
    x + x * 0.0
}

/// Small matrices whose singular values lie well apart, as do their eigenvalues if they are square.
fn spaced<'g>(m: &Maker<'g>, x: Tensor<'g>, is_square: bool) -> Tensor<'g> {
    let x = m.ranked(wide(m, x), 2, 4);
    let g = x.graph();
    let x = x.narrow(-1, 0, x.dim(-1).min(m.between(1, 9))).narrow(-2, 0, x.dim(-2).min(m.between(1, 9)));
    let x = if is_square { with(x.dim(-1).min(x.dim(-2)), |n| x.narrow(-1, 0, n).narrow(-2, 0, n)) } else { x };
    x.sin() * 0.125 + g.eye_with(x.dtype(), x.dim(-2), x.dim(-1), 0) * (g.arange(x.dim(-1)) * 2 + 2).cast(x.dtype())
}

pub const SPECTRA: Family = &[
    |m, x| {
        with(complex(m, x), |z| {
            real(m, m.pick([z * complex(m, m.beside(z.real())), z / (z.abs() + 1.0).cast(z.dtype())]))
        })
    },
    |m, x| with(complex(m, tame(m, x)), |z| m.pick([real(m, (z * 0.25).exp()), (z.square() + 99.0).angle()])),
    |m, x| with(complex(m, m.ranked(x, 2, 3)), |z| real(m, z.matmul(z.conj().t().narrow(-1, 0, z.dim(-2).min(3))))),
    |m, x| {
        with(without_infinities(complex(m, along(m, x).0)), |z| {
            real(m, if m.flag() { z.fft(m.axes(z)) } else { z.ifft(m.axes(z)) })
        })
    },
    |m, x| with(along(m, without_infinities(wide(m, x))).0, |x| real(m, x.rfft(m.axes(x)))),
    |m, x| with(along(m, without_infinities(complex(m, x))), |(z, axis)| z.irfft_with(axis, m.extent_for(z, axis))),
    |m, x| with(along(m, wide(m, x)).0, |x| x * x.graph().fftfreq(x.dtype(), x.dim(-1))),
    |m, x| with(spaced(m, x, true), |a| m.pick([a.eigvalsh(), m.pick(a.eigh()), (a * 0.25).matrix_exp()])),
    |m, x| with(spaced(m, x, false), |a| m.pick([a.svdvals(), m.pick(a.svd()), m.pick(a.qr())])),
    |m, x| with(spaced(m, x, false), |a| m.pick([a.pinv(), a.lstsq(m.tensor(a.dtype(), &[a.dim(-2)]))])),
];

pub const SPECIAL: Family = &[
    |m, x| with(positive(m, x), |x| m.pick([x.lgamma(), x.digamma(), x.bessel_y0(), x.bessel_y1()])),
    |m, x| with(positive(m, x), |x| m.pick([x.bessel_k0(), x.bessel_k1(), x.bessel_k0e(), x.bessel_k1e()])),
    |m, x| with(tame(m, x), |x| m.pick([x.bessel_j0(), x.bessel_j1(), x.bessel_i0(), x.bessel_i1()])),
    |m, x| with(m.as_float(x), |x| m.pick([x.bessel_i0e(), x.bessel_i1e(), (x.sin() * 0.875).erfinv()])),
    |m, x| with(wide(m, x), |x| x + x.graph().full(x.dtype(), x.shape(), m.pick([0.5, 3.0])).gamma()),
    |m, x| with(wide(m, x), |x| x + x.graph().zeros(x.dtype(), [5]).categorical().cast(x.dtype())),
    |m, x| with(m.as_number(x), |x| m.tensor(x.dtype(), &[m.extent(64)]).sort(0).searchsorted(x, m.flag())),
    |m, x| with(m.as_number(x), |x| x.histogram(m.tensor(x.dtype(), &[m.extent(64)]).pad(0, 1, 1).sort(0), None)),
    |m, x| with(m.extent(16), |count| m.labels(count, &x.shape()).bincount_with(x, Some(count.into()))),
    |m, x| with((along(m, x).0, m.extent(8)), |(x, count)| x.segment_sum(m.labels(count, &x.shape()[..1]), count)),
    |m, x| with(along(m, m.as_float(x)), |(x, axis)| m.pick([x.median(axis), x.quantile(0.25, axis)])),
    |m, x| {
        let x = along(m, m.as_float(x)).0;
        let filter = m.pick([Resampling::Nearest, Resampling::Linear, Resampling::Cubic(-0.75)]);
        x.resize_with([m.extent_for(x, x.rank() - 1)], filter, m.flag(), false)
    },
];

/// Other steps need to know their sizes, so a measured axis is summed away. Its conditions are of sources, which no rounding tips.
pub const SELECTIONS: Family = &[
    |m, x| {
        with(along(m, x), |(x, axis)| x.compress_bounded(m.source(Bool, &[x.dim(axis)]), axis, m.extent_for(x, axis)))
    },
    |m, x| with(along(m, x), |(x, axis)| x.compress(m.source(Bool, &[x.dim(axis)]), axis).cumsum(axis).sum(axis)),
    |m, x| with(along(m, x), |(x, axis)| x.repeat_by(axis, m.source(U8, &[x.dim(axis)]) % 3).sum(axis)),
    |m, x| with(along(m, x), |(x, axis)| x.repeat_by_bounded(axis, m.source(U8, &[x.dim(axis)]) % 3, x.dim(axis))),
    |m, x| x.nonzero_bounded(m.extent(64)),
    |m, x| m.source(Bool, &x.shape()).nonzero().sum(0),
    |m, x| m.pick(m.as_integer(x).unique_with(None, Some(m.extent(64).into()))),
    |m, x| {
        with(m.source(I8, &x.shape()).unique(), |[values, _, inverse, counts]| {
            (values.cast(I64) * counts).take(inverse, 0)
        })
    },
    |m, x| with(m.as_number(x), |x| x + (m.source(U8, &[]) % 9).arange_to().sum(0).cast(x.dtype())),
    |m, x| with(m.as_number(x), |x| x + x.graph().ones(x.dtype(), [(m.source(U8, &[]) % 9).to_size()]).sum(0)),
];
