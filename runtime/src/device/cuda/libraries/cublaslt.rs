//! Matmuls by cuBLASLt.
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
use symfuse_compiler::plan::{Matmul, Strided};
use symfuse_compiler::target::Architecture;

use super::{Owned, Scale};
use crate::device::ErrorKind;
use crate::device::cuda::{Handle, calls, pointer};
use crate::device::driver::{Address, LIBRARY_WORKSPACE, Operands, PreparedRoutine, RawStream};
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
#[derive(Debug)]
pub(super) struct CublasLt {
    /// What NVIDIA advises for the architecture. A plan only takes what the chosen algorithms need.
    max_workspace: u64,
    handle: OnceLock<Handle<sys::cublasLtContext>>,
}

impl CublasLt {
    pub fn new(architecture: &Architecture) -> CublasLt {
        CublasLt {
            max_workspace: architecture.cublaslt_workspace.min(LIBRARY_WORKSPACE as u64),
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

    /// Asks the library's heuristic how to do `matmul` on tensors that have `alignments`.
    pub fn prepare(&'static self, matmul: &Matmul<u64>, alignments: &Operands<u64>) -> Result<PreparedMatmul> {
        let api = api()?;
        let handle = self.handle()?;
        // The heuristic only looks at the alignment of the bias, which is that of any tensor.
        let descriptors = Descriptors::new(api, matmul, matmul.epilogue.bias.map(|_| 16))?;
        // This is what the first element of every matrix of the batch is aligned to.
        let alignment = |tensor_alignment: u64, layout: &Strided<u64>| -> u32 {
            let stride = if matmul.batch > 1 { layout.batch_stride } else { 0 };
            let bytes = matmul.dtype.bytes() as u64;
            1 << (tensor_alignment | (layout.start * bytes) | (stride * bytes)).trailing_zeros()
        };
        let result_alignment = alignments.writes[0];
        let residual_alignment = matmul.epilogue.residual.map_or(result_alignment, |at| alignments.reads[at]);
        // The other ways to sum the parts of a split-K matmul round each part to the output's type.
        let reduction_schemes = match matmul.dtype.is_half() {
            true => sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE,
            false => sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_MASK,
        };
        let mut preference = Owned::new(api.cublasLtMatmulPreferenceDestroy);
        // SAFETY: every object is alive, and each attribute is given a value of its documented type. Zeros are a valid
        // suggestion, and there is room for the one that is asked for.
        unsafe {
            call!(api.cublasLtMatmulPreferenceCreate(&mut preference.raw))?;
            let workspace = CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
            set!(api.cublasLtMatmulPreferenceSetAttribute(preference, workspace, self.max_workspace))?;
            for (attribute, value) in [
                (CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, reduction_schemes as u32),
                (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment(alignments.reads[1], &matmul.b)),
                (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment(alignments.reads[0], &matmul.a)),
                (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment(residual_alignment, &matmul.c())),
                (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment(result_alignment, &matmul.c())),
            ] {
                set!(api.cublasLtMatmulPreferenceSetAttribute(preference, attribute, value))?;
            }
            let mut best: Suggestion = std::mem::zeroed();
            let mut found: c_int = 0;
            call!(api.cublasLtMatmulAlgoGetHeuristic(
                handle.0,
                descriptors.operation.raw,
                descriptors.b.raw,
                descriptors.a.raw,
                descriptors.c.raw,
                descriptors.c.raw,
                preference.raw,
                1,
                &mut best,
                &mut found
            ))?;
            if found == 0 || best.state != Status::CUBLAS_STATUS_SUCCESS {
                let reason = format!("no algorithm does {matmul:?}");
                return Err(ErrorKind::Other(reason).of("cublasLtMatmulAlgoGetHeuristic"));
            }
            Ok(PreparedMatmul {
                handle,
                matmul: matmul.clone(),
                algorithm: best.algo,
                workspace_bytes: best.workspaceSize,
            })
        }
    }
}

#[derive(Debug)]
pub(super) struct PreparedMatmul {
    handle: &'static Handle<sys::cublasLtContext>,
    matmul: Matmul<u64>,
    algorithm: Algorithm,
    workspace_bytes: usize,
}

impl PreparedRoutine for PreparedMatmul {
    fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    fn ends_in_kernel(&self) -> bool {
        true
    }

    unsafe fn enqueue(&self, stream: RawStream, operands: &Operands<Address>, workspace: Address) -> Result<()> {
        let api = api()?;
        let matmul = &self.matmul;
        let epilogue = matmul.epilogue.map(|&at| operands.reads[at]);
        let descriptors = Descriptors::new(api, matmul, epilogue.bias)?;
        let a = operands.reads[0] + matmul.a.start * matmul.dtype.bytes() as u64;
        let b = operands.reads[1] + matmul.b.start * matmul.dtype.bytes() as u64;
        let c = operands.writes[0];
        let alpha = Scale::new(matmul.dtype, epilogue.scale());
        let beta = Scale::new(matmul.dtype, if epilogue.residual.is_some() { 1.0 } else { 0.0 });
        // SAFETY: the objects are alive, the scales are of the scale type, and the caller vouches for the rest.
        unsafe {
            call!(api.cublasLtMatmul(
                self.handle.0,
                descriptors.operation.raw,
                alpha.as_ptr(),
                pointer(b),
                descriptors.b.raw,
                pointer(a),
                descriptors.a.raw,
                beta.as_ptr(),
                pointer(epilogue.residual.unwrap_or(c)),
                descriptors.c.raw,
                pointer(c),
                descriptors.c.raw,
                &self.algorithm,
                pointer(workspace),
                self.workspace_bytes,
                calls::stream(stream).cast()
            ))
        }
    }
}

/// A matmul in the library's terms.
struct Descriptors {
    operation: Owned<sys::cublasLtMatmulDescOpaque_t, Status>,
    a: Owned<sys::cublasLtMatrixLayoutOpaque_t, Status>,
    b: Owned<sys::cublasLtMatrixLayoutOpaque_t, Status>,
    c: Owned<sys::cublasLtMatrixLayoutOpaque_t, Status>,
}

impl Descriptors {
    fn new(api: &Api, matmul: &Matmul<u64>, bias: Option<Address>) -> Result<Descriptors> {
        let invalid = || ErrorKind::InvalidValue.of("cublasLtMatrixLayoutCreate");
        let (element, compute, scale) = match matmul.dtype {
            DType::F16 => (DataType::CUDA_R_16F, Compute::CUBLAS_COMPUTE_32F, DataType::CUDA_R_32F),
            DType::BF16 => (DataType::CUDA_R_16BF, Compute::CUBLAS_COMPUTE_32F, DataType::CUDA_R_32F),
            DType::F32 if matmul.tf32 => {
                (DataType::CUDA_R_32F, Compute::CUBLAS_COMPUTE_32F_FAST_TF32, DataType::CUDA_R_32F)
            }
            DType::F32 => (DataType::CUDA_R_32F, Compute::CUBLAS_COMPUTE_32F, DataType::CUDA_R_32F),
            DType::F64 => (DataType::CUDA_R_64F, Compute::CUBLAS_COMPUTE_64F, DataType::CUDA_R_64F),
            _ => return Err(invalid()),
        };
        let batch = i32::try_from(matmul.batch).map_err(|_| invalid())?;
        let result = if matmul.result == matmul.dtype { element } else { DataType::CUDA_R_32F };
        let layout = |element: DataType, matrix: &Strided<u64>, rows: u64, columns: u64| -> Result<_> {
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
        let mut operation = Owned::new(api.cublasLtMatmulDescDestroy);
        // SAFETY: as for a layout.
        unsafe {
            call!(api.cublasLtMatmulDescCreate(&mut operation.raw, compute, scale))?;
            for (attribute, matrix) in
                [(CUBLASLT_MATMUL_DESC_TRANSA, &matmul.b), (CUBLASLT_MATMUL_DESC_TRANSB, &matmul.a)]
            {
                let transpose = if matrix.transposed { CUBLAS_OP_T } else { CUBLAS_OP_N };
                set!(api.cublasLtMatmulDescSetAttribute(operation, attribute, transpose as i32))?;
            }
            let epilogue = match (matmul.epilogue.gelu, bias) {
                (false, None) => CUBLASLT_EPILOGUE_DEFAULT,
                (false, Some(_)) => CUBLASLT_EPILOGUE_BIAS,
                (true, None) => CUBLASLT_EPILOGUE_GELU,
                (true, Some(_)) => CUBLASLT_EPILOGUE_GELU_BIAS,
            };
            set!(api.cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue as u32))?;
            if let Some(bias) = bias {
                set!(api.cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias))?;
            }
        }
        let Matmul { m, n, k, .. } = *matmul;
        Ok(Descriptors {
            operation,
            a: layout(element, &matmul.a, m, k)?,
            b: layout(element, &matmul.b, k, n)?,
            c: layout(result, &matmul.c(), m, n)?,
        })
    }
}
