//! Calls to the driver, with its codes turned into errors.

use std::ptr;

use cudarc::driver::sys::{self, CUresult};

use crate::Result;
use crate::device::ErrorKind;
use crate::device::driver::RawStream;

/// Makes a call to the driver, and names it in the error.
macro_rules! call {
    ($function:ident($($arg:expr),*)) => {
        $crate::device::cuda::calls::check(stringify!($function), cudarc::driver::sys::$function($($arg),*))
    };
}

pub(super) use call;

pub(super) fn check(call: &'static str, result: CUresult) -> Result<()> {
    use CUresult::*;
    let kind = match result {
        CUDA_SUCCESS => return Ok(()),
        CUDA_ERROR_NO_DEVICE | CUDA_ERROR_STUB_LIBRARY => ErrorKind::NoDevice,
        CUDA_ERROR_INVALID_DEVICE => ErrorKind::InvalidDevice,
        CUDA_ERROR_NOT_INITIALIZED => ErrorKind::NotInitialized,
        CUDA_ERROR_DEINITIALIZED => ErrorKind::Deinitialized,
        CUDA_ERROR_INVALID_CONTEXT | CUDA_ERROR_CONTEXT_IS_DESTROYED => ErrorKind::InvalidContext,
        CUDA_ERROR_INVALID_VALUE => ErrorKind::InvalidValue,
        CUDA_ERROR_NOT_FOUND => ErrorKind::NotFound,
        CUDA_ERROR_FILE_NOT_FOUND => ErrorKind::FileNotFound,
        CUDA_ERROR_OUT_OF_MEMORY => ErrorKind::OutOfMemory { requested: None, free: None },
        CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES => ErrorKind::OutOfResources,
        CUDA_ERROR_LAUNCH_TIMEOUT => ErrorKind::TimedOut,
        CUDA_ERROR_LAUNCH_INCOMPATIBLE_TEXTURING => ErrorKind::IncompatibleTexturing,
        CUDA_ERROR_LAUNCH_FAILED
        | CUDA_ERROR_ILLEGAL_ADDRESS
        | CUDA_ERROR_ILLEGAL_INSTRUCTION
        | CUDA_ERROR_MISALIGNED_ADDRESS
        | CUDA_ERROR_INVALID_ADDRESS_SPACE
        | CUDA_ERROR_INVALID_PC
        | CUDA_ERROR_HARDWARE_STACK_ERROR
        | CUDA_ERROR_ASSERT => ErrorKind::LaunchFailed(format!("{result:?}")),
        _ => ErrorKind::Other(format!("{result:?}")),
    };
    let call = call.trim_end_matches("_v2");
    Err(match usual_cause(call, result) {
        Some(cause) => kind.because(call, cause),
        None => kind.of(call),
    })
}

/// What lies behind the codes with which a GPU that is there fails to start.
fn usual_cause(call: &str, result: CUresult) -> Option<&'static str> {
    use CUresult::*;
    Some(match result {
        CUDA_ERROR_SYSTEM_DRIVER_MISMATCH => {
            "error 803, the driver's library and its kernel module are of different versions, as they are after an \
             update until the next reboot"
        }
        CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE => {
            "error 804, the `cuda-compat` library that was loaded does not support this GPU"
        }
        CUDA_ERROR_SYSTEM_NOT_READY => "error 802, a service such as the fabric manager is not running",
        CUDA_ERROR_DEVICE_UNAVAILABLE => "error 46, another process has the GPU to itself, or its use is prohibited",
        CUDA_ERROR_NOT_INITIALIZED if call == "cuInit" => {
            "it cannot start in a process that was forked after its parent had used CUDA"
        }
        _ => return None,
    })
}

pub(super) fn stream(raw: RawStream) -> sys::CUstream {
    ptr::with_exposed_provenance_mut(raw.0)
}

/// A new stream in the current context.
pub(super) fn create_stream() -> Result<sys::CUstream> {
    let mut stream = ptr::null_mut();
    // SAFETY: the pointer is to a local.
    unsafe { call!(cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))? };
    Ok(stream)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_code_becomes_an_error_that_names_the_call() {
        let message = |result| check("cuMemFree_v2", result).unwrap_err().to_string();
        assert_eq!(message(CUresult::CUDA_ERROR_NOT_MAPPED), "cuMemFree failed: CUDA_ERROR_NOT_MAPPED");
        assert!(message(CUresult::CUDA_ERROR_ILLEGAL_ADDRESS).contains("can no longer use the GPU"));
    }
}
