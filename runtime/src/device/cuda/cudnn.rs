//! Convolutions by cuDNN 9, which is loaded when a plan first has one.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;
use std::sync::{LazyLock, Mutex};

use cudarc::driver::sys::CUstream;
use symfuse_compiler::plan::{Axis, Convolution, Geometry};

use super::{Handle, Owned, pointer};
use crate::device::ErrorKind;
use crate::device::driver::{Address, LIBRARY_WORKSPACE};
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

/// Calls one of `$api`'s functions, and names it in the error.
macro_rules! call {
    ($api:ident.$function:ident $args:tt) => {
        match ($api.$function) $args {
            0 => Ok(()),
            status => Err(ErrorKind::Other($api.name(status)).of(stringify!($function))),
        }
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
#[derive(Default)]
pub(super) struct Cudnn {
    /// It remembers its stream, so only one call may use it at a time.
    handle: Mutex<Option<Handle<c_void>>>,
}

impl Cudnn {
    /// The bytes of workspace that `convolution` needs. It must be asked before a capture, as it may make the handle.
    pub fn workspace(&self, convolution: &Convolution) -> Result<usize> {
        let (api, mut handle) = (api()?, lock(&self.handle));
        let handle = match &mut *handle {
            Some(handle) => handle,
            none => none.insert(api.start()?),
        };
        Problem::new(api, convolution)?.algorithm(api, handle).map(|(_, bytes)| bytes)
    }

    /// Queues `convolution`.
    ///
    /// # Safety
    /// The stream must be alive, the tensors as `convolution` describes them, and the workspace as large as it needs.
    pub unsafe fn convolve(
        &self,
        stream: CUstream,
        convolution: &Convolution,
        tensors: [Address; 3],
        workspace: Address,
    ) -> Result<()> {
        let (api, handle) = (api()?, lock(&self.handle));
        let handle = handle.as_ref().ok_or_else(|| ErrorKind::InvalidValue.of("cudnnConvolutionForward"))?;
        let problem = Problem::new(api, convolution)?;
        let (algorithm, bytes) = problem.algorithm(api, handle)?;
        let ([x, w, y], [image, filters, how, result]) = (tensors.map(pointer::<c_void>), problem.raw());
        let (one, zero): (*const c_void, *const c_void) = match convolution.dtype {
            DType::F64 => (ptr::from_ref(&1f64).cast(), ptr::from_ref(&0f64).cast()),
            _ => (ptr::from_ref(&1f32).cast(), ptr::from_ref(&0f32).cast()),
        };
        // SAFETY: the objects are alive, the scales are of the type that is summed in, and the caller vouches for the rest.
        unsafe {
            call!(api.cudnnSetStream(handle.0, stream))?;
            let queued = call!(api.cudnnConvolutionForward(
                handle.0,
                one,
                image,
                x,
                filters,
                w,
                how,
                algorithm,
                pointer(workspace),
                bytes,
                zero,
                result,
                y
            ));
            // The stream may be destroyed before the handle is next used.
            queued.and(call!(api.cudnnSetStream(handle.0, ptr::null_mut())))
        }
    }
}

impl Api {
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

/// The descriptors of the image, the filters, the convolution and the result.
struct Problem([Owned<c_void, Status>; 4]);

impl Problem {
    fn new(api: &Api, Convolution { dtype, geometry, .. }: &Convolution) -> Result<Problem> {
        let invalid = || ErrorKind::InvalidValue.of("a call to cuDNN");
        let (element, sum, math) = match dtype {
            DType::F16 => (DATA_HALF, DATA_FLOAT, TENSOR_OP_MATH),
            DType::BF16 => (DATA_BFLOAT16, DATA_FLOAT, TENSOR_OP_MATH),
            DType::F32 => (DATA_FLOAT, DATA_FLOAT, if geometry.tf32 { DEFAULT_MATH } else { FMA_MATH }),
            DType::F64 => (DATA_DOUBLE, DATA_DOUBLE, DEFAULT_MATH),
            _ => return Err(invalid()),
        };
        // The library has no convolution along one axis.
        let mut geometry: Geometry<u64> = geometry.clone();
        if geometry.axes.len() == 1 {
            geometry.axes.insert(0, Axis { length: 1, padding: 0, windows: 1, taps: 1, stride: 1, dilation: 1 });
        }
        let narrow = |all: &[u64]| -> Result<Vec<c_int>> {
            all.iter().map(|&count| count.try_into().map_err(|_| invalid())).collect()
        };
        let along = |of: fn(&Axis<u64>) -> u64| narrow(&Vec::from_iter(geometry.axes.iter().map(of)));
        let (padding, stride, dilation) = (along(|it| it.padding)?, along(|it| it.stride)?, along(|it| it.dilation)?);
        let ([x, w, y], axes) = (geometry.shapes(), geometry.axes.len() as c_int);
        let tensor = |shape: &[u64]| -> Result<_> {
            let (extents, strides) = (narrow(shape)?, narrow(&strides(shape, geometry.channels_last))?);
            let mut it = Owned::new(api.cudnnDestroyTensorDescriptor);
            // SAFETY: the descriptor is alive once made, and each list has an entry for each axis.
            unsafe {
                call!(api.cudnnCreateTensorDescriptor(&mut it.raw))?;
                call!(api.cudnnSetTensorNdDescriptor(it.raw, element, axes + 2, extents.as_ptr(), strides.as_ptr()))?;
            }
            Ok(it)
        };
        let (format, w) = (if geometry.channels_last { TENSOR_NHWC } else { TENSOR_NCHW }, narrow(&w)?);
        let mut filters = Owned::new(api.cudnnDestroyFilterDescriptor);
        let mut how = Owned::new(api.cudnnDestroyConvolutionDescriptor);
        // SAFETY: as for a tensor.
        unsafe {
            call!(api.cudnnCreateFilterDescriptor(&mut filters.raw))?;
            call!(api.cudnnSetFilterNdDescriptor(filters.raw, element, format, axes + 2, w.as_ptr()))?;
            call!(api.cudnnCreateConvolutionDescriptor(&mut how.raw))?;
            call!(api.cudnnSetConvolutionNdDescriptor(
                how.raw,
                axes,
                padding.as_ptr(),
                stride.as_ptr(),
                dilation.as_ptr(),
                CROSS_CORRELATION,
                sum
            ))?;
            call!(api.cudnnSetConvolutionGroupCount(how.raw, narrow(&[geometry.groups])?[0]))?;
            call!(api.cudnnSetConvolutionMathType(how.raw, math))?;
        }
        Ok(Problem([tensor(&x)?, filters, how, tensor(&y)?]))
    }

    fn raw(&self) -> [Object; 4] {
        self.0.each_ref().map(|it| it.raw)
    }

    /// The quicker of the two implicit products whose workspace is modest, or else the one that needs less, and the bytes
    /// that it needs. Both add the very products of the definition, in a fixed order, which FFT and Winograd do not.
    fn algorithm(&self, api: &Api, handle: &Handle<c_void>) -> Result<(c_int, usize)> {
        let [image, filters, how, result] = self.raw();
        let ask = |algorithm| {
            let mut bytes = 0;
            // SAFETY: the objects are alive, and the count is a local.
            let asked = unsafe {
                call!(api.cudnnGetConvolutionForwardWorkspaceSize(
                    handle.0, image, filters, how, result, algorithm, &mut bytes
                ))
            };
            asked.map(|()| (algorithm, bytes))
        };
        match ask(IMPLICIT_PRECOMP_GEMM) {
            Ok(quick @ (_, ..=LIBRARY_WORKSPACE)) => Ok(quick),
            Ok(quick) => Ok(ask(IMPLICIT_GEMM).ok().filter(|plain| plain.1 < quick.1).unwrap_or(quick)),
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
