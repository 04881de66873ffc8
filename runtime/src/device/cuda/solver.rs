//! Factorisations by cuSOLVER and triangular systems by cuBLAS, which are loaded when a plan first has either.
//!
//! Their matrices are column-major. So are a plan's factors, but its solutions are row-major, so cuBLAS is asked for
//! the `xᵀ` with `xᵀ aᵀ = bᵀ`.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::{LazyLock, Mutex};

use cudarc::cublas::sys::cublasDiagType_t::{self as Diagonal, CUBLAS_DIAG_NON_UNIT, CUBLAS_DIAG_UNIT};
use cudarc::cublas::sys::cublasFillMode_t::{self as Half, CUBLAS_FILL_MODE_LOWER, CUBLAS_FILL_MODE_UPPER};
use cudarc::cublas::sys::cublasOperation_t::{self as Transpose, CUBLAS_OP_N, CUBLAS_OP_T};
use cudarc::cublas::sys::cublasSideMode_t::{self as Side, CUBLAS_SIDE_RIGHT};
use cudarc::cublas::sys::{self, cublasHandle_t as Blas, cublasStatus_t as Status};
use cudarc::driver::sys::CUstream;
use symfuse_compiler::ir::{Factor, Triangle};
use symfuse_compiler::plan::{Matrix, Routine, Solver};

use super::{Handle, pointer};
use crate::device::ErrorKind;
use crate::device::driver::Address;
use crate::sync::lock;
use crate::toolchain::library::{CUBLAS, CUBLASLT, CUSOLVER, Missing, functions};
use crate::{DType, Result};

/// What cuBLAS is given for one call. Without it, a capture would hold an allocation.
const BLAS_WORKSPACE: usize = 4 << 20;

functions! {
    struct Cublas from sys {
        cublasCreate_v2(*mut Blas) -> Status;
        cublasDestroy_v2(Blas) -> Status;
        cublasSetStream_v2(Blas, sys::cudaStream_t) -> Status;
        cublasSetWorkspace_v2(Blas, *mut c_void, usize) -> Status;
        cublasStrsv_v2(Blas, Half, Transpose, Diagonal, c_int, *const f32, c_int, *mut f32, c_int) -> Status;
        cublasDtrsv_v2(Blas, Half, Transpose, Diagonal, c_int, *const f64, c_int, *mut f64, c_int) -> Status;
        cublasStrsm_v2(
            Blas, Side, Half, Transpose, Diagonal, c_int, c_int, *const f32, *const f32, c_int, *mut f32, c_int
        ) -> Status;
        cublasDtrsm_v2(
            Blas, Side, Half, Transpose, Diagonal, c_int, c_int, *const f64, *const f64, c_int, *mut f64, c_int
        ) -> Status;
    }
}

/// cuSOLVER's handle for dense matrices.
type Dense = *mut c_void;

functions! {
    struct Cusolver {
        cusolverDnCreate(*mut Dense) -> u32;
        cusolverDnSetStream(Dense, CUstream) -> u32;
        cusolverDnSpotrf_bufferSize(Dense, Half, c_int, *mut f32, c_int, *mut c_int) -> u32;
        cusolverDnDpotrf_bufferSize(Dense, Half, c_int, *mut f64, c_int, *mut c_int) -> u32;
        cusolverDnSgetrf_bufferSize(Dense, c_int, c_int, *mut f32, c_int, *mut c_int) -> u32;
        cusolverDnDgetrf_bufferSize(Dense, c_int, c_int, *mut f64, c_int, *mut c_int) -> u32;
        cusolverDnSpotrf(Dense, Half, c_int, *mut f32, c_int, *mut f32, c_int, *mut c_int) -> u32;
        cusolverDnDpotrf(Dense, Half, c_int, *mut f64, c_int, *mut f64, c_int, *mut c_int) -> u32;
        cusolverDnSgetrf(Dense, c_int, c_int, *mut f32, c_int, *mut f32, *mut c_int, *mut c_int) -> u32;
        cusolverDnDgetrf(Dense, c_int, c_int, *mut f64, c_int, *mut f64, *mut c_int, *mut c_int) -> u32;
    }
}

/// Calls one of `$api`'s functions, or the one of two that is for `$dtype`, and names it in the error.
macro_rules! call {
    ($api:ident.$function:ident $args:tt) => {
        match ($api.$function) $args as u32 {
            0 => Ok(()),
            status => Err(ErrorKind::Other(format!("status {status}")).of(stringify!($function))),
        }
    };
    ($api:ident.[$single:ident, $double:ident][$dtype:expr] $args:tt) => {
        if $dtype == DType::F32 { call!($api.$single $args) } else { call!($api.$double $args) }
    };
}

/// Loads the libraries, which takes long and does not touch the GPU.
pub(crate) fn load() -> Result<()> {
    apis().map(drop)
}

fn apis() -> Result<&'static (Cublas, Cusolver)> {
    static APIS: LazyLock<Result<(Cublas, Cusolver), Missing>> = LazyLock::new(|| {
        // Each needs the one before, and finds it by its name once it is loaded.
        CUBLASLT.load(Ok)?;
        Ok((CUBLAS.load(Cublas::bind)?, CUSOLVER.load(Cusolver::bind)?))
    });
    Ok(APIS.as_ref().map_err(Missing::clone)?)
}

/// The two libraries on one GPU, whose context must be current in every call.
#[derive(Default)]
pub(super) struct Solvers {
    /// A handle remembers its stream, so only one call may use it at a time.
    handles: Mutex<Option<Handles>>,
}

struct Handles {
    blas: Handle<sys::cublasContext>,
    dense: Handle<c_void>,
}

impl Handles {
    /// They are never destroyed.
    fn new(cublas: &Cublas, cusolver: &Cusolver) -> Result<Handles, Missing> {
        let (mut blas, mut dense) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the pointers are to locals, and a handle that is destroyed has not been shared.
        unsafe {
            call!(cublas.cublasCreate_v2(&mut blas)).map_err(|error| CUBLAS.broken(error))?;
            if let Err(error) = call!(cusolver.cusolverDnCreate(&mut dense)) {
                (cublas.cublasDestroy_v2)(blas);
                return Err(CUSOLVER.broken(error));
            }
        }
        Ok(Handles { blas: Handle(blas), dense: Handle(dense) })
    }
}

impl Solvers {
    /// The bytes of workspace that `solver` needs. It must be asked before a capture, as it may make the handles.
    pub fn workspace(&self, solver: &Solver) -> Result<usize> {
        let ((cublas, cusolver), mut handles) = (apis()?, lock(&self.handles));
        if handles.is_none() {
            *handles = Some(Handles::new(cublas, cusolver)?);
        }
        match (solver.routine, &*handles) {
            (Routine::Factor(kind), Some(handles)) => {
                Ok(cusolver.elements(handles.dense.0, kind, solver)? as usize * solver.dtype.bytes())
            }
            _ => Ok(BLAS_WORKSPACE),
        }
    }

    /// Queues `solver`, whose ranges start at `tensors`.
    ///
    /// # Safety
    /// The stream must be alive, the tensors as `solver` describes them, and the workspace as large as it needs.
    pub unsafe fn solve(
        &self,
        stream: CUstream,
        solver: &Solver,
        tensors: &[Address],
        workspace: Address,
    ) -> Result<()> {
        let ((cublas, cusolver), handles) = (apis()?, lock(&self.handles));
        let bytes = solver.dtype.bytes() as u64;
        let (batch, n, result) = (0..solver.batch, solver.n, solver.n * solver.k * bytes);
        // SAFETY: the handles are alive and locked, and the caller vouches for the rest.
        unsafe {
            match (solver.routine, &solver.triangles, tensors, &*handles) {
                (Routine::Factor(kind), _, &[a, verdicts, ref swaps @ ..], Some(Handles { dense, .. })) => {
                    call!(cusolver.cusolverDnSetStream(dense.0, stream))?;
                    batch.into_iter().try_for_each(|at| {
                        let swaps = swaps.first().map_or(0, |swaps| swaps + at * n * 4);
                        cusolver.factor(dense.0, kind, solver, [a + at * result, verdicts + at * 4, swaps, workspace])
                    })
                }
                (Routine::Solve(triangle), Some(layout), &[a, x], Some(Handles { blas, .. })) => {
                    // Setting the stream forgets the workspace, so it comes first.
                    call!(cublas.cublasSetStream_v2(blas.0, stream.cast()))?;
                    call!(cublas.cublasSetWorkspace_v2(blas.0, pointer(workspace), BLAS_WORKSPACE))?;
                    batch.into_iter().try_for_each(|at| {
                        let matrices = [a + at * layout.batch_stride * bytes, x + at * result];
                        cublas.substitute(blas.0, triangle, solver, layout, matrices)
                    })
                }
                _ => Err(ErrorKind::InvalidValue.of("a call to cuSOLVER or cuBLAS")),
            }
        }
    }
}

impl Cusolver {
    /// The elements of workspace that one factorisation needs.
    fn elements(&self, dense: Dense, kind: Factor, solver: &Solver) -> Result<c_int> {
        let (api, dtype, n, mut elements) = (self, solver.dtype, narrow(solver.n)?, 0);
        // SAFETY: the handle is alive, the count is a local, and the matrix is not looked at.
        unsafe {
            match kind {
                Factor::Cholesky => call!(api.[cusolverDnSpotrf_bufferSize, cusolverDnDpotrf_bufferSize][dtype](
                    dense, CUBLAS_FILL_MODE_LOWER, n, ptr::null_mut(), n, &mut elements
                ))?,
                Factor::Lu => call!(api.[cusolverDnSgetrf_bufferSize, cusolverDnDgetrf_bufferSize][dtype](
                    dense, n, n, ptr::null_mut(), n, &mut elements
                ))?,
            }
        }
        Ok(elements)
    }

    /// # Safety
    /// As for [`Solvers::solve`].
    unsafe fn factor(
        &self,
        dense: Dense,
        kind: Factor,
        solver: &Solver,
        [a, verdict, swaps, work]: [Address; 4],
    ) -> Result<()> {
        let (api, dtype, n, elements) = (self, solver.dtype, narrow(solver.n)?, self.elements(dense, kind, solver)?);
        // SAFETY: the caller vouches for the handle and the memory.
        unsafe {
            match kind {
                Factor::Cholesky => call!(api.[cusolverDnSpotrf, cusolverDnDpotrf][dtype](
                    dense, CUBLAS_FILL_MODE_LOWER, n, pointer(a), n, pointer(work), elements, pointer(verdict)
                )),
                Factor::Lu => call!(api.[cusolverDnSgetrf, cusolverDnDgetrf][dtype](
                    dense, n, n, pointer(a), n, pointer(work), pointer(swaps), pointer(verdict)
                )),
            }
        }
    }
}

impl Cublas {
    /// # Safety
    /// As for [`Solvers::solve`].
    unsafe fn substitute(
        &self,
        blas: Blas,
        triangle: Triangle,
        solver: &Solver,
        layout: &Matrix,
        [a, x]: [Address; 2],
    ) -> Result<()> {
        let (api, dtype, n, k, leading) =
            (self, solver.dtype, narrow(solver.n)?, narrow(solver.k)?, narrow(layout.leading)?);
        // The library sees `a` itself if it is stored transposed, and otherwise `aᵀ`.
        let half = if triangle.lower == layout.transposed { CUBLAS_FILL_MODE_LOWER } else { CUBLAS_FILL_MODE_UPPER };
        let (for_a, for_transpose) =
            if layout.transposed { (CUBLAS_OP_N, CUBLAS_OP_T) } else { (CUBLAS_OP_T, CUBLAS_OP_N) };
        let diagonal = if triangle.unit { CUBLAS_DIAG_UNIT } else { CUBLAS_DIAG_NON_UNIT };
        // SAFETY: the caller vouches for the handle and the memory.
        unsafe {
            if k == 1 {
                return call!(api.[cublasStrsv_v2, cublasDtrsv_v2][dtype](
                    blas, half, for_a, diagonal, n, pointer(a), leading, pointer(x), 1
                ));
            }
            call!(api.[cublasStrsm_v2, cublasDtrsm_v2][dtype](
                blas, CUBLAS_SIDE_RIGHT, half, for_transpose, diagonal, k, n, &1.0, pointer(a), leading, pointer(x), k
            ))
        }
    }
}

fn narrow(count: u64) -> Result<c_int> {
    count.try_into().map_err(|_| ErrorKind::InvalidValue.of("a call to cuSOLVER or cuBLAS"))
}
