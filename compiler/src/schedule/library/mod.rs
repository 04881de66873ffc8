//! The routines of NVIDIA's libraries that a task may call in place of a generated kernel.
//!
//! A [`Routine`] describes a call completely, except for where its tensors lie. It is generic over its sizes, which are
//! polynomials in a task and numbers in a plan. The planner, the checker, the reports and the runtime see only a routine
//! with a list of tensors that it reads and a list that it writes, and each routine documents its two lists.
//!
//! So a new routine takes:
//! 1. its description here;
//! 2. a strategy that offers it, beside a generated kernel for machines that lack the library;
//! 3. its binding in `runtime/src/device/cuda/libraries`, which asks the library for an algorithm and a workspace.

mod collective;
mod convolution;
mod fft;
mod linalg;
mod matmul;

use std::fmt;

pub use collective::Exchange;
pub use convolution::{Axis, Convolution};
pub use fft::Transforms;
pub use linalg::{Decomposing, Factorisation, Trsm};
pub use matmul::{Epilogue, Matmul, Strided};
use serde::{Deserialize, Serialize};

use crate::cost::Costs;
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Decomposition, Factor, Pattern};
use crate::size::Size;

/// About how many rows a factorisation or a substitution gets through in the time of a launch.
const ROWS_PER_LAUNCH: f64 = 8.0;

/// A call to a library. `N` is the type of its sizes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Routine<N> {
    /// cuBLASLt's matmul.
    Matmul(Matmul<N>),
    /// cuDNN's convolution, or the gradient of its filters.
    Convolution(Convolution<N>),
    /// cuSOLVER's Cholesky or LU factorisation.
    Factorisation(Factorisation<N>),
    /// cuBLAS's triangular solve.
    Trsm(Trsm<N>),
    /// cuSOLVER's eigenvectors, singular vectors or orthonormal basis.
    Decomposing(Decomposing<N>),
    /// cuFFT's transforms.
    Fft(Transforms<N>),
    /// NCCL's collectives, which no generated kernel can stand in for.
    Exchange(Exchange<N>),
}

/// Gives a size its value in one plan.
type Evaluate<'a> = &'a dyn Fn(&Size) -> Result<u64>;

impl<N> Routine<N> {
    /// The dtype of its operands, if its work is a matmul, which a library may do on the tensor cores.
    pub fn matmul_dtype(&self) -> Option<DType> {
        match self {
            Routine::Matmul(Matmul { dtype, .. }) | Routine::Convolution(Convolution { dtype, .. }) => Some(*dtype),
            Routine::Factorisation(_)
            | Routine::Trsm(_)
            | Routine::Decomposing(_)
            | Routine::Fft(_)
            | Routine::Exchange(_) => None,
        }
    }

    /// Whether its result may be in the same memory as the tensor at this position among those that it reads.
    pub fn may_overwrite(&self, read: usize) -> bool {
        match self {
            Routine::Matmul(matmul) => matmul.epilogue.residual == Some(read),
            Routine::Exchange(exchange) => matches!(exchange.pattern, Pattern::AllReduce | Pattern::Broadcast(_)),
            _ => false,
        }
    }

    /// The exchange, if it is one that needs other ranks.
    pub fn communication(&self) -> Option<&Exchange<N>> {
        match self {
            Routine::Exchange(exchange) if exchange.pattern != Pattern::Own => Some(exchange),
            _ => None,
        }
    }
}

impl Routine<Size> {
    /// The same call with every size evaluated.
    pub(crate) fn evaluated(&self, evaluate: Evaluate<'_>) -> Result<Routine<u64>> {
        Ok(match self {
            Routine::Matmul(matmul) => Routine::Matmul(matmul.evaluated(evaluate)?),
            Routine::Convolution(convolution) => Routine::Convolution(convolution.evaluated(evaluate)?),
            Routine::Factorisation(factorisation) => Routine::Factorisation(factorisation.evaluated(evaluate)?),
            Routine::Trsm(trsm) => Routine::Trsm(trsm.evaluated(evaluate)?),
            Routine::Decomposing(decomposing) => Routine::Decomposing(decomposing.evaluated(evaluate)?),
            Routine::Exchange(exchange) => Routine::Exchange(exchange.evaluated(evaluate)?),
            Routine::Fft(transforms) => Routine::Fft(transforms.evaluated(evaluate)?),
        })
    }

    /// About how many launches it makes, if it is a long chain of small kernels and so bound by their latency.
    pub(crate) fn serial_launches(&self, costs: Costs<'_>) -> Option<f64> {
        match self {
            Routine::Matmul(_) | Routine::Convolution(_) | Routine::Fft(_) | Routine::Exchange(_) => None,
            Routine::Decomposing(Decomposing { batch, rows, .. }) => Some(costs.count(&(batch * rows))),
            // These launch kernels for each panel down the diagonal of each matrix.
            Routine::Factorisation(Factorisation { batch, n, .. }) | Routine::Trsm(Trsm { batch, n, .. }) => {
                Some(costs.count(&(batch * n)) / ROWS_PER_LAUNCH)
            }
        }
    }
}

impl Routine<u64> {
    /// What reports call it.
    pub fn name(&self) -> &'static str {
        match self {
            Routine::Matmul(_) => "cublasLtMatmul",
            Routine::Convolution(Convolution { is_filter_gradient: true, .. }) => "cudnnConvolutionBackwardFilter",
            Routine::Convolution(_) => "cudnnConvolutionForward",
            Routine::Factorisation(Factorisation { factor: Factor::Cholesky, .. }) => "cuSOLVER potrf",
            Routine::Factorisation(Factorisation { factor: Factor::Lu, .. }) => "cuSOLVER getrf",
            Routine::Trsm(Trsm { k: 1, .. }) => "cuBLAS trsv",
            Routine::Trsm(_) => "cuBLAS trsm",
            Routine::Decomposing(Decomposing { decomposition: Decomposition::Eigh, .. }) => "cuSOLVER syevd",
            Routine::Decomposing(Decomposing { decomposition: Decomposition::Svd, .. }) => "cuSOLVER gesvd",
            Routine::Decomposing(Decomposing { decomposition: Decomposition::Qr, .. }) => "cuSOLVER geqrf",
            Routine::Fft(_) => "cufftExec",
            Routine::Exchange(exchange) => exchange.pattern.name(),
        }
    }
}

/// The size of the problem, as reports show it.
impl fmt::Display for Routine<u64> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Routine::Matmul(matmul) => matmul.fmt(f),
            Routine::Convolution(convolution) => convolution.fmt(f),
            Routine::Factorisation(Factorisation { batch, n, .. }) => write!(f, "{batch} x [{n}, {n}]"),
            Routine::Trsm(Trsm { batch, n, k, .. }) => write!(f, "{batch} x [{n}, {k}]"),
            Routine::Decomposing(Decomposing { batch, rows, columns, .. }) => {
                write!(f, "{batch} x [{rows}, {columns}]")
            }
            Routine::Exchange(exchange) => exchange.fmt(f),
            Routine::Fft(Transforms { rows, length, .. }) => write!(f, "{rows} x [{length}]"),
        }
    }
}
