//! A call to cuBLASLt.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Evaluate;
use crate::dtype::DType;
use crate::error::Result;
use crate::size::Size;

/// `batch` matmuls `c = a @ b` of `[m, k]` by `[k, n]`, with an epilogue. Halves accumulate in `f32`.
///
/// It reads `a`, `b` and any addends of the epilogue. It writes `c`, which fills its tensor in row-major order.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Matmul<N> {
    /// The dtype of `a` and `b`, a float.
    pub dtype: DType,
    /// That of `c` and the addends: the same, or `F32` for halves.
    pub result: DType,
    /// The number of matmuls.
    pub batch: N,
    /// The rows of `a` and `c`.
    pub m: N,
    /// The columns of `b` and `c`.
    pub n: N,
    /// The columns of `a` and the rows of `b`.
    pub k: N,
    /// Where the left operand lies in its tensor.
    pub a: Strided<N>,
    /// Where the right operand lies in its tensor.
    pub b: Strided<N>,
    /// What follows the matmul. It names tensors by their positions among those that are read.
    pub epilogue: Epilogue<usize>,
    /// Whether `f32` may be cut to TF32.
    pub tf32: bool,
}

impl Matmul<Size> {
    pub(super) fn evaluated(&self, evaluate: Evaluate<'_>) -> Result<Matmul<u64>> {
        Ok(Matmul {
            dtype: self.dtype,
            result: self.result,
            batch: evaluate(&self.batch)?,
            m: evaluate(&self.m)?,
            n: evaluate(&self.n)?,
            k: evaluate(&self.k)?,
            a: self.a.evaluated(evaluate)?,
            b: self.b.evaluated(evaluate)?,
            epilogue: self.epilogue,
            tf32: self.tf32,
        })
    }
}

impl Matmul<u64> {
    /// Where the result lies in its tensor, and the residual in its own.
    pub fn c(&self) -> Strided<u64> {
        Strided { start: 0, transposed: false, leading: self.n, batch_stride: self.m * self.n }
    }
}

impl fmt::Display for Matmul<u64> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Matmul { batch, m, n, k, epilogue, .. } = self;
        write!(f, "{batch} x [{m}, {k}] @ [{k}, {n}]")?;
        let stages = [
            (epilogue.scale() != 1.0, " * scale"),
            (epilogue.bias.is_some(), " + bias"),
            (epilogue.residual.is_some(), " + residual"),
            (epilogue.gelu, ", gelu_tanh"),
        ];
        stages.into_iter().filter(|&(is_used, _)| is_used).try_for_each(|(_, text)| f.write_str(text))
    }
}

/// Where a batch of matrices lies in a tensor, as BLAS describes that. All is counted in elements.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Strided<N = Size> {
    /// The position of the first element.
    pub start: N,
    /// Whether the elements of a column are adjacent, rather than those of a row.
    pub transposed: bool,
    /// The leading dimension: the stride between rows, or between columns if transposed.
    pub leading: N,
    /// The stride between matrices, which may be 0.
    pub batch_stride: N,
}

impl Strided {
    /// Matrices that fill their tensor, in row-major order.
    pub fn dense(rows: &Size, columns: &Size) -> Strided {
        Strided { start: Size::ZERO, transposed: false, leading: columns.clone(), batch_stride: rows * columns }
    }

    pub(super) fn evaluated(&self, evaluate: Evaluate<'_>) -> Result<Strided<u64>> {
        Ok(Strided {
            start: evaluate(&self.start)?,
            transposed: self.transposed,
            leading: evaluate(&self.leading)?,
            batch_stride: evaluate(&self.batch_stride)?,
        })
    }
}

/// Turns the result `p` of a matmul into `gelu_tanh(p * scale + residual + bias)`, or into any part of that.
/// `T` names a tensor.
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
    /// The epilogue that changes nothing.
    pub const NONE: Epilogue<T> = Epilogue { scale_bits: 1f64.to_bits(), residual: None, bias: None, gelu: false };

    /// What the result of the matmul is multiplied by.
    pub fn scale(&self) -> f64 {
        f64::from_bits(self.scale_bits)
    }

    /// The residual and then the bias, where there are any.
    pub fn addends(&self) -> impl Iterator<Item = &T> {
        self.residual.iter().chain(&self.bias)
    }

    /// The same with other names for the addends, which are renamed in their order.
    pub fn map<U>(&self, mut rename: impl FnMut(&T) -> U) -> Epilogue<U> {
        Epilogue {
            scale_bits: self.scale_bits,
            residual: self.residual.as_ref().map(&mut rename),
            bias: self.bias.as_ref().map(&mut rename),
            gelu: self.gelu,
        }
    }
}
