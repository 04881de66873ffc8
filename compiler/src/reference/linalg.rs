//! Factorisations and triangular systems. Each halves its matrix recursively, so that most of the work is products.

use bytemuck::{Pod, cast_slice_mut};
use ndarray::linalg::general_mat_mul;
use ndarray::{ArrayView2, ArrayViewMut2, Axis, NdFloat};
use rayon::prelude::*;

use super::Error;
use super::strided::Strided;
use crate::array::Array;
use crate::dtype::DType;
use crate::fault::FaultKind;
use crate::ir::{Factor, Triangle};

/// The right-hand sides that one thread solves for.
const BAND: usize = 256;

/// The parts of the factorisation.
pub fn factor(kind: Factor, matrices: &Strided) -> Result<Vec<Array>, Error<FaultKind>> {
    let matrices = matrices.to_array()?;
    if matrices.dtype() == DType::F32 { factor_as::<f32>(kind, &matrices) } else { factor_as::<f64>(kind, &matrices) }
}

fn factor_as<T: NdFloat + Pod>(kind: Factor, matrices: &Array) -> Result<Vec<Array>, Error<FaultKind>> {
    let dtype = matrices.dtype();
    let shape = matrices.shape();
    let batch = &shape[..shape.len() - 2];
    let n = shape[shape.len() - 1];
    let mut swaps = vec![0; Array::count(DType::I64, &shape[..shape.len() - 1])?];
    let factors = Array::build(dtype, shape, |out| {
        out.copy_from_slice(matrices.as_bytes());
        let each = cast_slice_mut::<u8, T>(out).par_chunks_mut((n * n).max(1)).zip(swaps.par_chunks_mut(n.max(1)));
        each.for_each(|(matrix, swaps)| {
            let matrix = ArrayViewMut2::from_shape((n, n), matrix).expect("a chunk is one matrix").reversed_axes();
            match kind {
                Factor::Cholesky => cholesky(matrix),
                Factor::Lu => lu(matrix, swaps),
            }
        });
    })?;
    if kind == Factor::Cholesky {
        return match first_pivot(&factors, |pivot: T| pivot.is_nan() || pivot <= T::zero()) {
            Some(matrix) => Err(Error::Fault(FaultKind::NotPositiveDefinite { matrix })),
            None => Ok(vec![factors]),
        };
    }
    let rows = Array::build(DType::I64, &shape[..shape.len() - 1], |out| {
        for (rows, swaps) in cast_slice_mut::<u8, i64>(out).chunks_mut(n.max(1)).zip(swaps.chunks(n.max(1))) {
            rows.iter_mut().zip(0..).for_each(|(row, at)| *row = at);
            swaps.iter().enumerate().for_each(|(row, below)| rows.swap(row, row + below));
        }
    })?;
    let signs = Array::build(dtype, batch, |out| {
        for (matrix, sign) in cast_slice_mut::<u8, T>(out).iter_mut().enumerate() {
            *sign = swaps[matrix * n..][..n].iter().filter(|&&below| below > 0).fold(T::one(), |sign, _| -sign);
        }
    })?;
    Ok(vec![factors, rows, signs])
}

/// The solutions of `matrices @ x = right`, which is not empty.
pub fn solve(triangle: Triangle, matrices: &Strided, right: &Strided) -> Result<Array, Error<FaultKind>> {
    let solve_as = if right.dtype() == DType::F32 { solve_as::<f32> } else { solve_as::<f64> };
    solve_as(triangle, &matrices.to_array()?, right)
}

fn solve_as<T: NdFloat + Pod>(
    triangle: Triangle,
    matrices: &Array,
    right: &Strided,
) -> Result<Array, Error<FaultKind>> {
    if let Some(matrix) = first_pivot(matrices, |pivot: T| pivot == T::zero()).filter(|_| !triangle.unit) {
        return Err(Error::Fault(FaultKind::Singular { matrix }));
    }
    let n = right.shape[right.shape.len() - 2];
    let k = right.shape[right.shape.len() - 1];
    Ok(Array::build(right.dtype(), &right.shape, |out| {
        right.copy(0..right.shape.iter().product(), out);
        let each = cast_slice_mut::<u8, T>(out).par_chunks_mut(n * k).zip(matrices.words::<T>().par_chunks(n * n));
        each.for_each(|(x, a)| {
            let mut a = ArrayView2::from_shape((n, n), a).expect("a chunk is one matrix");
            let mut x = ArrayViewMut2::from_shape((n, k), x).expect("a chunk is one matrix");
            // An upper triangle is a lower one with its rows and columns in reverse.
            if !triangle.lower {
                a.invert_axis(Axis(0));
                a.invert_axis(Axis(1));
                x.invert_axis(Axis(0));
            }
            substitute(a, x, triangle.unit);
        });
    })?)
}

/// The first matrix that has an element on its diagonal for which `is_bad` holds.
fn first_pivot<T: Pod>(matrices: &Array, is_bad: impl Fn(T) -> bool) -> Option<i64> {
    let n = matrices.shape()[matrices.shape().len() - 1];
    let has_one = |matrix: &[T]| matrix.iter().step_by(n + 1).any(|&pivot| is_bad(pivot));
    matrices.words::<T>().chunks((n * n).max(1)).position(has_one).map(|matrix| matrix as i64)
}

/// Overwrites `x` with the solution for the lower triangle of `a`.
fn substitute<T: NdFloat>(a: ArrayView2<'_, T>, mut x: ArrayViewMut2<'_, T>, unit: bool) {
    let half = a.nrows() / 2;
    let columns = x.ncols();
    if columns > BAND {
        let (left, right) = x.split_at(Axis(1), columns / 2);
        rayon::join(|| substitute(a, left, unit), || substitute(a, right, unit));
    } else if half > 0 {
        let (mut top, mut bottom) = x.split_at(Axis(0), half);
        let (left, right) = a.split_at(Axis(1), half);
        let (corner, below) = left.split_at(Axis(0), half);
        let (_, rest) = right.split_at(Axis(0), half);
        substitute(corner, top.view_mut(), unit);
        general_mat_mul(-T::one(), &below, &top, T::one(), &mut bottom);
        substitute(rest, bottom, unit);
    } else if !unit {
        x /= a[[0, 0]];
    }
}

/// Overwrites the lower triangle of `a` with its factor, whose diagonal is not all positive if there is none.
fn cholesky<T: NdFloat>(mut a: ArrayViewMut2<'_, T>) {
    let half = a.nrows() / 2;
    if half == 0 {
        return a.mapv_inplace(T::sqrt);
    }
    let (left, right) = a.split_at(Axis(1), half);
    let (mut corner, mut below) = left.split_at(Axis(0), half);
    let (_, mut rest) = right.split_at(Axis(0), half);
    cholesky(corner.view_mut());
    substitute(corner.view(), below.view_mut().reversed_axes(), false);
    general_mat_mul(-T::one(), &below, &below.t(), T::one(), &mut rest);
    cholesky(rest);
}

/// Overwrites `a`, which is no wider than tall, with its factors. Row `i` changes places with row `i + swaps[i]`.
fn lu<T: NdFloat>(mut a: ArrayViewMut2<'_, T>, swaps: &mut [usize]) {
    let half = a.ncols() / 2;
    if half == 0 {
        let size = |row: usize| if a[[row, 0]].is_nan() { T::infinity() } else { a[[row, 0]].abs() };
        swaps[0] = (0..a.nrows()).fold(0, |best, row| if size(row) > size(best) { row } else { best });
        swap_rows(a.view_mut(), swaps);
        let pivot = a[[0, 0]];
        return a.iter_mut().skip(1).filter(|_| pivot != T::zero()).for_each(|x| *x /= pivot);
    }
    let (mut left, mut right) = a.split_at(Axis(1), half);
    let (first, second) = swaps.split_at_mut(half);
    lu(left.view_mut(), first);
    swap_rows(right.view_mut(), first);
    let (corner, below) = left.split_at(Axis(0), half);
    let (mut beside, mut rest) = right.split_at(Axis(0), half);
    substitute(corner.view(), beside.view_mut(), true);
    general_mat_mul(-T::one(), &below, &beside, T::one(), &mut rest);
    lu(rest, second);
    swap_rows(below, second);
}

fn swap_rows<T>(mut a: ArrayViewMut2<'_, T>, swaps: &[usize]) {
    for mut column in a.columns_mut() {
        swaps.iter().enumerate().for_each(|(row, below)| column.swap(row, row + below));
    }
}
