//! Matrix products by cuBLASLt, which is loaded when a plan first has one.
//!
//! cuBLASLt's matrices are column-major, so it sees each of ours as its transpose, and is asked for `cᵀ = bᵀ aᵀ`.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::{LazyLock, OnceLock};

use cudarc::cublas::sys::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
use cudarc::cublaslt::sys::cublasLtEpilogue_t::*;
use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatrixLayoutAttribute_t::*;
use cudarc::cublaslt::sys::{
    self, cublasComputeType_t as Compute, cublasLtHandle_t as Lt, cublasLtMatmulAlgo_t as Algorithm,
    cublasLtMatmulDesc_t as Description, cublasLtMatmulHeuristicResult_t as Suggestion,
    cublasLtMatmulPreference_t as Preference, cublasLtMatrixLayout_t as Layout, cublasStatus_t as Status,
    cudaDataType_t as DataType,
};
use cudarc::driver::sys::CUstream;
use symfuse_compiler::plan::{Epilogue, Gemm, Matrix};

use super::{Handle, Owned, pointer};
use crate::device::ErrorKind;
use crate::device::driver::{Address, LIBRARY_WORKSPACE, Product};
use crate::toolchain::library::{CUBLASLT, Missing, functions};
use crate::{DType, Result};

functions! {
    struct Api from sys {
        cublasLtCreate(*mut Lt) -> Status;
        cublasLtMatmulDescCreate(*mut Description, Compute, DataType) -> Status;
        cublasLtMatmulDescSetAttribute(
            Description, sys::cublasLtMatmulDescAttributes_t, *const c_void, usize
        ) -> Status;
        cublasLtMatmulDescDestroy(Description) -> Status;
        cublasLtMatrixLayoutCreate(*mut Layout, DataType, u64, u64, i64) -> Status;
        cublasLtMatrixLayoutSetAttribute(Layout, sys::cublasLtMatrixLayoutAttribute_t, *const c_void, usize) -> Status;
        cublasLtMatrixLayoutDestroy(Layout) -> Status;
        cublasLtMatmulPreferenceCreate(*mut Preference) -> Status;
        cublasLtMatmulPreferenceSetAttribute(
            Preference, sys::cublasLtMatmulPreferenceAttributes_t, *const c_void, usize
        ) -> Status;
        cublasLtMatmulPreferenceDestroy(Preference) -> Status;
        cublasLtMatmulAlgoGetHeuristic(
            Lt, Description, Layout, Layout, Layout, Layout, Preference, c_int, *mut Suggestion, *mut c_int
        ) -> Status;
        cublasLtMatmul(
            Lt, Description, *const c_void, *const c_void, Layout, *const c_void, Layout, *const c_void, *const c_void,
            Layout, *mut c_void, Layout, *const Algorithm, *mut c_void, usize, sys::cudaStream_t
        ) -> Status;
    }
}

/// Calls one of `$api`'s functions, and names it in the error.
macro_rules! call {
    ($api:ident.$function:ident($($arg:expr),*)) => {
        ($api.$function)($($arg),*)
            .result()
            .map_err(|error| ErrorKind::Other(format!("{:?}", error.0)).of(stringify!($function)))
    };
}

/// Sets an attribute of `$object` to `$value`, which must be of the type that the attribute has.
macro_rules! set {
    ($api:ident.$function:ident($object:expr, $attribute:expr, $value:expr)) => {{
        let value = $value;
        call!($api.$function($object.raw, $attribute, ptr::from_ref(&value).cast(), size_of_val(&value)))
    }};
}

/// Loads the library, which takes long and does not touch the GPU.
pub(crate) fn load() -> Result<()> {
    api().map(drop)
}

fn api() -> Result<&'static Api> {
    static API: LazyLock<Result<Api, Missing>> = LazyLock::new(|| CUBLASLT.load(Api::bind));
    Ok(API.as_ref().map_err(Missing::clone)?)
}

/// cuBLASLt on one GPU, whose context must be current in every call.
pub(super) struct CublasLt {
    /// What NVIDIA advises for the architecture. A plan only takes what the chosen algorithms need.
    most_workspace: u64,
    handle: OnceLock<Handle<sys::cublasLtContext>>,
}

impl CublasLt {
    pub fn new(arch: u32) -> CublasLt {
        CublasLt {
            most_workspace: if arch >= 90 { LIBRARY_WORKSPACE as u64 } else { 4 << 20 },
            handle: OnceLock::new(),
        }
    }

    fn handle(&self) -> Result<&Handle<sys::cublasLtContext>> {
        if let Some(handle) = self.handle.get() {
            return Ok(handle);
        }
        let mut handle = ptr::null_mut();
        // SAFETY: the pointer is to a local. The handle is never destroyed.
        match unsafe { (api()?.cublasLtCreate)(&mut handle) } {
            Status::CUBLAS_STATUS_SUCCESS => Ok(self.handle.get_or_init(|| Handle(handle))),
            status => Err(CUBLASLT.broken(format_args!("it does not start: {status:?}")).into()),
        }
    }

    /// Asks the library's heuristic how to do `gemm`, whose `a`, `b`, residual and `c` start on multiples of `alignments` bytes.
    pub fn choose(&self, gemm: &Gemm, [a, b, residual, c]: [u32; 4]) -> Result<Product> {
        let (api, handle) = (api()?, self.handle()?);
        // The heuristic only looks at the alignment of the bias, which is that of any tensor.
        let problem = Problem::new(api, gemm, gemm.epilogue.bias.map(|_| 16))?;
        let [first, second, result] = problem.layouts.each_ref().map(|layout| layout.raw);
        let mut preference = Owned::new(api.cublasLtMatmulPreferenceDestroy);
        // SAFETY: every object is alive, and each attribute is given a value of its documented type. Zeros are a valid
        // suggestion, and there is room for the one that is asked for.
        unsafe {
            call!(api.cublasLtMatmulPreferenceCreate(&mut preference.raw))?;
            let workspace = CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
            set!(api.cublasLtMatmulPreferenceSetAttribute(preference, workspace, self.most_workspace))?;
            // The other ways to sum the parts of a split product round each part to the output's type.
            let sums = match gemm.dtype.is_half() {
                true => sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE,
                false => sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_MASK,
            };
            for (attribute, value) in [
                (CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, sums as u32),
                (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, b),
                (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, a),
                (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, residual),
                (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, c),
            ] {
                set!(api.cublasLtMatmulPreferenceSetAttribute(preference, attribute, value))?;
            }
            let (mut best, mut found): (Suggestion, c_int) = (std::mem::zeroed(), 0);
            let (what, wanted) = (problem.description.raw, preference.raw);
            call!(api.cublasLtMatmulAlgoGetHeuristic(
                handle.0, what, first, second, result, result, wanted, 1, &mut best, &mut found
            ))?;
            if found == 0 || best.state != Status::CUBLAS_STATUS_SUCCESS {
                let reason = format!("no algorithm does {gemm:?}");
                return Err(ErrorKind::Other(reason).of("cublasLtMatmulAlgoGetHeuristic"));
            }
            Ok(Product { gemm: gemm.clone(), algorithm: best.algo.data, workspace_bytes: best.workspaceSize })
        }
    }

    /// Queues `product`.
    ///
    /// # Safety
    /// The stream must be alive, and the matrices and the workspace as large and as aligned as `product` was told.
    pub unsafe fn multiply(
        &self,
        stream: CUstream,
        product: &Product,
        matrices: [Address; 3],
        epilogue: &Epilogue<Address>,
        workspace: Address,
    ) -> Result<()> {
        let (api, handle) = (api()?, self.handle()?);
        let problem = Problem::new(api, &product.gemm, epilogue.bias)?;
        let [first, second, result] = problem.layouts.each_ref().map(|layout| layout.raw);
        let [a, b, c] = matrices.map(pointer::<c_void>);
        let added = epilogue.residual.map_or(c, pointer);
        let doubles = [epilogue.scale(), epilogue.residual.map_or(0.0, |_| 1.0)];
        let singles = doubles.map(|scale| scale as f32);
        let [alpha, beta]: [*const c_void; 2] = match product.gemm.dtype {
            DType::F64 => doubles.each_ref().map(|scale| ptr::from_ref(scale).cast()),
            _ => singles.each_ref().map(|scale| ptr::from_ref(scale).cast()),
        };
        let (what, how) = (problem.description.raw, Algorithm { data: product.algorithm });
        let (workspace, bytes, stream) = (pointer(workspace), product.workspace_bytes, stream.cast());
        // SAFETY: the objects are alive, the scales are of the scale type, and the caller vouches for the rest.
        unsafe {
            call!(api.cublasLtMatmul(
                handle.0, what, alpha, b, first, a, second, beta, added, result, c, result, &how, workspace, bytes,
                stream
            ))
        }
    }
}

/// A product in the library's terms.
struct Problem {
    description: Owned<sys::cublasLtMatmulDescOpaque_t, Status>,
    /// Of `b`, `a` and `c`.
    layouts: [Owned<sys::cublasLtMatrixLayoutOpaque_t, Status>; 3],
}

impl Problem {
    fn new(api: &Api, gemm: &Gemm, bias: Option<Address>) -> Result<Problem> {
        let invalid = || ErrorKind::InvalidValue.of("cublasLtMatrixLayoutCreate");
        let (element, compute, scale) = match gemm.dtype {
            DType::F16 => (DataType::CUDA_R_16F, Compute::CUBLAS_COMPUTE_32F, DataType::CUDA_R_32F),
            DType::BF16 => (DataType::CUDA_R_16BF, Compute::CUBLAS_COMPUTE_32F, DataType::CUDA_R_32F),
            DType::F32 if gemm.tf32 => {
                (DataType::CUDA_R_32F, Compute::CUBLAS_COMPUTE_32F_FAST_TF32, DataType::CUDA_R_32F)
            }
            DType::F32 => (DataType::CUDA_R_32F, Compute::CUBLAS_COMPUTE_32F, DataType::CUDA_R_32F),
            DType::F64 => (DataType::CUDA_R_64F, Compute::CUBLAS_COMPUTE_64F, DataType::CUDA_R_64F),
            _ => return Err(invalid()),
        };
        let batch = i32::try_from(gemm.batch).map_err(|_| invalid())?;
        let layout = |matrix: &Matrix, rows: u64, columns: u64| -> Result<_> {
            let (length, lines) = if matrix.transposed { (rows, columns) } else { (columns, rows) };
            // The stride of a single line means nothing, but the library checks it.
            let leading = if lines == 1 { matrix.leading.max(length) } else { matrix.leading };
            let mut layout = Owned::new(api.cublasLtMatrixLayoutDestroy);
            // SAFETY: the layout is alive once made, and each attribute is given a value of its documented type.
            unsafe {
                call!(api.cublasLtMatrixLayoutCreate(&mut layout.raw, element, length, lines, leading as i64))?;
                if batch > 1 {
                    let stride = CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET;
                    set!(api.cublasLtMatrixLayoutSetAttribute(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batch))?;
                    set!(api.cublasLtMatrixLayoutSetAttribute(layout, stride, matrix.batch_stride as i64))?;
                }
            }
            Ok(layout)
        };
        let mut description = Owned::new(api.cublasLtMatmulDescDestroy);
        // SAFETY: as for a layout.
        unsafe {
            call!(api.cublasLtMatmulDescCreate(&mut description.raw, compute, scale))?;
            for (attribute, matrix) in [(CUBLASLT_MATMUL_DESC_TRANSA, &gemm.b), (CUBLASLT_MATMUL_DESC_TRANSB, &gemm.a)]
            {
                let operation = if matrix.transposed { CUBLAS_OP_T } else { CUBLAS_OP_N };
                set!(api.cublasLtMatmulDescSetAttribute(description, attribute, operation as i32))?;
            }
            let epilogue = match (gemm.epilogue.gelu, bias) {
                (false, None) => CUBLASLT_EPILOGUE_DEFAULT,
                (false, Some(_)) => CUBLASLT_EPILOGUE_BIAS,
                (true, None) => CUBLASLT_EPILOGUE_GELU,
                (true, Some(_)) => CUBLASLT_EPILOGUE_GELU_BIAS,
            };
            set!(api.cublasLtMatmulDescSetAttribute(description, CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue as u32))?;
            if let Some(bias) = bias {
                set!(api.cublasLtMatmulDescSetAttribute(description, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias))?;
            }
        }
        let Gemm { m, n, k, .. } = *gemm;
        Ok(Problem { description, layouts: [layout(&gemm.b, k, n)?, layout(&gemm.a, m, k)?, layout(&gemm.c, m, n)?] })
    }
}
