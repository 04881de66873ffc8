//! Convolutions by cuDNN 9.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;
use std::sync::{LazyLock, Mutex};

use cudarc::driver::sys::CUstream;
use symfuse_compiler::plan::{Axis, Convolution};

use super::{Owned, Scale};
use crate::device::ErrorKind;
use crate::device::cuda::{Handle, calls, pointer};
use crate::device::driver::{Address, LIBRARY_WORKSPACE, Operands, PreparedRoutine, RawStream};
use crate::sync::lock;
use crate::toolchain::library::{CUBLASLT, CUDNN, Missing, functions};
use crate::{DType, Result};

/// The handle or a descriptor.
type Object = *mut c_void;
type Status = u32;

functions! {
    struct Api {
        cudnnGetErrorString(Status) -> *const c_char;
        cudnnCreate(*mut Object) -> Status;
        cudnnSetStream(Object, CUstream) -> Status;
        cudnnCreateTensorDescriptor(*mut Object) -> Status;
        cudnnSetTensorNdDescriptor(Object, c_int, c_int, *const c_int, *const c_int) -> Status;
        cudnnDestroyTensorDescriptor(Object) -> Status;
        cudnnCreateFilterDescriptor(*mut Object) -> Status;
        cudnnSetFilterNdDescriptor(Object, c_int, c_int, c_int, *const c_int) -> Status;
        cudnnDestroyFilterDescriptor(Object) -> Status;
        cudnnCreateConvolutionDescriptor(*mut Object) -> Status;
        cudnnSetConvolutionNdDescriptor(Object, c_int, *const c_int, *const c_int, *const c_int, c_int, c_int) -> Status;
        cudnnSetConvolutionGroupCount(Object, c_int) -> Status;
        cudnnSetConvolutionMathType(Object, c_int) -> Status;
        cudnnDestroyConvolutionDescriptor(Object) -> Status;
        cudnnGetConvolutionForwardWorkspaceSize(Object, Object, Object, Object, Object, c_int, *mut usize) -> Status;
        cudnnConvolutionForward(
            Object, *const c_void, Object, *const c_void, Object, *const c_void, Object, c_int, *mut c_void, usize,
            *const c_void, Object, *mut c_void
        ) -> Status;
        cudnnGetConvolutionBackwardFilterWorkspaceSize(Object, Object, Object, Object, Object, c_int, *mut usize) -> Status;
        cudnnConvolutionBackwardFilter(
            Object, *const c_void, Object, *const c_void, Object, *const c_void, Object, c_int, *mut c_void, usize,
            *const c_void, Object, *mut c_void
        ) -> Status;
    }
}

const DATA_FLOAT: c_int = 0;
const DATA_DOUBLE: c_int = 1;
const DATA_HALF: c_int = 2;
const DATA_BFLOAT16: c_int = 9;
const TENSOR_NCHW: c_int = 0;
const TENSOR_NHWC: c_int = 1;
const CROSS_CORRELATION: c_int = 1;
/// It allows TF32.
const DEFAULT_MATH: c_int = 0;
const TENSOR_OP_MATH: c_int = 1;
const FMA_MATH: c_int = 3;
const IMPLICIT_GEMM: c_int = 0;
const IMPLICIT_PRECOMP_GEMM: c_int = 1;
/// The implicit GEMM that adds in a fixed order.
const BWD_FILTER_ALGO_1: c_int = 1;

/// Calls one of `$api`'s functions, and names it in the error.
macro_rules! call {
    ($api:ident.$function:ident $args:tt) => {
        $api.check(($api.$function) $args, stringify!($function))
    };
}

/// The files that cuDNN opens at the first call to each, and without which it aborts the process.
const PARTS: [&str; 3] = ["libcudnn_graph.so.9", "libcudnn_ops.so.9", "libcudnn_cnn.so.9"];

/// Loads the library, which takes long and does not touch the GPU.
pub(crate) fn load() -> Result<()> {
    api().map(drop)
}

fn api() -> Result<&'static Api> {
    static API: LazyLock<Result<Api, Missing>> = LazyLock::new(|| {
        // cuDNN finds its own parts beside itself, and cuBLASLt by its name once that is loaded.
        CUBLASLT.load(Ok)?;
        let api = CUDNN.load(Api::bind)?;
        let file = CUDNN.find()?.canonicalize().map_err(|error| CUDNN.broken(error))?;
        PARTS.iter().try_for_each(|part| CUDNN.open(&file.with_file_name(part)).map(drop))?;
        Ok(api)
    });
    Ok(API.as_ref().map_err(Missing::clone)?)
}

/// cuDNN on one GPU, whose context must be current in every call.
#[derive(Debug, Default)]
pub(super) struct Cudnn {
    /// It remembers its stream, so only one call may use it at a time.
    handle: Mutex<Option<Handle<c_void>>>,
}

impl Cudnn {
    pub fn prepare(&'static self, convolution: &Convolution<u64>) -> Result<PreparedConvolution> {
        let api = api()?;
        let mut handle = lock(&self.handle);
        let handle = match &mut *handle {
            Some(handle) => handle,
            none => none.insert(api.start()?),
        };
        let algorithm = Descriptors::new(api, convolution)?.choose_algorithm(api, handle)?;
        Ok(PreparedConvolution { cudnn: self, convolution: convolution.clone(), algorithm })
    }
}

#[derive(Debug)]
pub(super) struct PreparedConvolution {
    cudnn: &'static Cudnn,
    convolution: Convolution<u64>,
    algorithm: Algorithm,
}

#[derive(Clone, Copy, Debug)]
struct Algorithm {
    id: c_int,
    workspace_bytes: usize,
}

impl PreparedRoutine for PreparedConvolution {
    fn workspace_bytes(&self) -> usize {
        self.algorithm.workspace_bytes
    }

    unsafe fn enqueue(&self, stream: RawStream, operands: &Operands<Address>, workspace: Address) -> Result<()> {
        let api = api()?;
        let handle = lock(&self.cudnn.handle);
        let handle = handle.as_ref().expect("preparing made the handle");
        let descriptors = Descriptors::new(api, &self.convolution)?;
        let alpha = Scale::new(self.convolution.dtype, 1.0);
        let beta = Scale::new(self.convolution.dtype, 0.0);
        let (routine, name) = match self.convolution.is_filter_gradient {
            true => (api.cudnnConvolutionBackwardFilter, "cudnnConvolutionBackwardFilter"),
            false => (api.cudnnConvolutionForward, "cudnnConvolutionForward"),
        };
        // SAFETY: the objects are alive, the scales are of the type that is summed in, and the caller vouches for the rest.
        unsafe {
            call!(api.cudnnSetStream(handle.0, calls::stream(stream)))?;
            let status = routine(
                handle.0,
                alpha.as_ptr(),
                descriptors.image.raw,
                pointer(operands.reads[0]),
                descriptors.read.raw,
                pointer(operands.reads[1]),
                descriptors.operation.raw,
                self.algorithm.id,
                pointer(workspace),
                self.algorithm.workspace_bytes,
                beta.as_ptr(),
                descriptors.written.raw,
                pointer(operands.writes[0]),
            );
            let queued = api.check(status, name);
            // The stream may be destroyed before the handle is next used.
            queued.and(call!(api.cudnnSetStream(handle.0, ptr::null_mut())))
        }
    }
}

impl Api {
    fn check(&self, status: Status, function: &'static str) -> Result<()> {
        if status == 0 { Ok(()) } else { Err(ErrorKind::Other(self.name(status)).of(function)) }
    }

    fn name(&self, status: Status) -> String {
        // SAFETY: every status has a name, which is static.
        unsafe { CStr::from_ptr((self.cudnnGetErrorString)(status)) }.to_string_lossy().into_owned()
    }

    /// A handle, which is never destroyed. This is where a cuDNN for a CUDA that is too new for the driver shows.
    fn start(&self) -> Result<Handle<c_void>> {
        let mut handle = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        match unsafe { (self.cudnnCreate)(&mut handle) } {
            0 => Ok(Handle(handle)),
            status => Err(CUDNN.broken(format_args!("it does not start: {}", self.name(status))).into()),
        }
    }
}

/// A convolution in the library's terms.
struct Descriptors {
    image: Owned<c_void, Status>,
    /// The filters and the result, or for a gradient the other way round.
    read: Owned<c_void, Status>,
    written: Owned<c_void, Status>,
    operation: Owned<c_void, Status>,
    is_filter_gradient: bool,
}

impl Descriptors {
    fn new(api: &Api, convolution: &Convolution<u64>) -> Result<Descriptors> {
        let invalid = || ErrorKind::InvalidValue.of("a call to cuDNN");
        let (element, sum, math) = match convolution.dtype {
            DType::F16 => (DATA_HALF, DATA_FLOAT, TENSOR_OP_MATH),
            DType::BF16 => (DATA_BFLOAT16, DATA_FLOAT, TENSOR_OP_MATH),
            DType::F32 => (DATA_FLOAT, DATA_FLOAT, if convolution.tf32 { DEFAULT_MATH } else { FMA_MATH }),
            DType::F64 => (DATA_DOUBLE, DATA_DOUBLE, DEFAULT_MATH),
            _ => return Err(invalid()),
        };
        // The library has no convolution along one axis.
        let mut convolution = convolution.clone();
        if convolution.axes.len() == 1 {
            convolution.axes.insert(0, Axis { length: 1, padding: 0, windows: 1, taps: 1, stride: 1, dilation: 1 });
        }
        let narrow = |counts: &[u64]| -> Result<Vec<c_int>> {
            counts.iter().map(|&count| count.try_into().map_err(|_| invalid())).collect()
        };
        let axes = convolution.axes.len() as c_int;
        let tensor = |shape: &[u64]| -> Result<_> {
            let extents = narrow(shape)?;
            let strides = narrow(&strides(shape, convolution.channels_last))?;
            let mut tensor = Owned::new(api.cudnnDestroyTensorDescriptor);
            // SAFETY: the descriptor is alive once made, and each list has an entry for each axis.
            unsafe {
                call!(api.cudnnCreateTensorDescriptor(&mut tensor.raw))?;
                call!(api.cudnnSetTensorNdDescriptor(
                    tensor.raw,
                    element,
                    axes + 2,
                    extents.as_ptr(),
                    strides.as_ptr()
                ))?;
            }
            Ok(tensor)
        };
        let padding = narrow(&convolution.along_axes(|axis| axis.padding))?;
        let stride = narrow(&convolution.along_axes(|axis| axis.stride))?;
        let dilation = narrow(&convolution.along_axes(|axis| axis.dilation))?;
        let filter_shape = narrow(&convolution.filter_shape())?;
        let format = if convolution.channels_last { TENSOR_NHWC } else { TENSOR_NCHW };
        let mut filters = Owned::new(api.cudnnDestroyFilterDescriptor);
        let mut operation = Owned::new(api.cudnnDestroyConvolutionDescriptor);
        // SAFETY: as for a tensor.
        unsafe {
            call!(api.cudnnCreateFilterDescriptor(&mut filters.raw))?;
            call!(api.cudnnSetFilterNdDescriptor(filters.raw, element, format, axes + 2, filter_shape.as_ptr()))?;
            call!(api.cudnnCreateConvolutionDescriptor(&mut operation.raw))?;
            call!(api.cudnnSetConvolutionNdDescriptor(
                operation.raw,
                axes,
                padding.as_ptr(),
                stride.as_ptr(),
                dilation.as_ptr(),
                CROSS_CORRELATION,
                sum
            ))?;
            call!(api.cudnnSetConvolutionGroupCount(operation.raw, narrow(&[convolution.groups])?[0]))?;
            call!(api.cudnnSetConvolutionMathType(operation.raw, math))?;
        }
        let image = tensor(&convolution.image_shape())?;
        let (result, is_filter_gradient) = (tensor(&convolution.result_shape())?, convolution.is_filter_gradient);
        let (read, written) = if is_filter_gradient { (result, filters) } else { (filters, result) };
        Ok(Descriptors { image, read, written, operation, is_filter_gradient })
    }

    /// The quicker of the two implicit GEMMs if its workspace is modest, or else the one that needs less. Both add the
    /// very products of the definition, in a fixed order, which FFT and Winograd do not.
    fn choose_algorithm(&self, api: &Api, handle: &Handle<c_void>) -> Result<Algorithm> {
        let (query, name) = match self.is_filter_gradient {
            true => {
                (api.cudnnGetConvolutionBackwardFilterWorkspaceSize, "cudnnGetConvolutionBackwardFilterWorkspaceSize")
            }
            false => (api.cudnnGetConvolutionForwardWorkspaceSize, "cudnnGetConvolutionForwardWorkspaceSize"),
        };
        let ask = |id| -> Result<Algorithm> {
            let mut workspace_bytes = 0;
            let Descriptors { image, read, operation, written, .. } = self;
            // SAFETY: the objects are alive, and the count is a local.
            let status =
                unsafe { query(handle.0, image.raw, read.raw, operation.raw, written.raw, id, &mut workspace_bytes) };
            api.check(status, name).map(|()| Algorithm { id, workspace_bytes })
        };
        if self.is_filter_gradient {
            return ask(BWD_FILTER_ALGO_1);
        }
        match ask(IMPLICIT_PRECOMP_GEMM) {
            Ok(quick) if quick.workspace_bytes <= LIBRARY_WORKSPACE => Ok(quick),
            Ok(quick) => {
                let smaller = ask(IMPLICIT_GEMM).ok().filter(|plain| plain.workspace_bytes < quick.workspace_bytes);
                Ok(smaller.unwrap_or(quick))
            }
            Err(_) => ask(IMPLICIT_GEMM),
        }
    }
}

/// The strides of a tensor of `[batch, channels, spatial..]` that fills its memory.
fn strides(shape: &[u64], channels_last: bool) -> Vec<u64> {
    let after = |axis: usize| shape[axis + 1..].iter().product::<u64>();
    let stride = |axis| match axis {
        1 if channels_last => 1,
        2.. if channels_last => after(axis) * shape[1],
        _ => after(axis),
    };
    (0..shape.len()).map(stride).collect()
}
