//! The calling thread's CUDA context, which belongs to the host program: it decides the device of that program's own
//! CUDA calls. So each call of ours makes its context current, and puts the old one back.

use std::ptr;

use cudarc::driver::sys::CUcontext;

use super::calls::call;
use super::fork;
use crate::Result;

/// Keeps a context current on this thread until it is dropped.
#[must_use = "the context is current only while this lives"]
pub(crate) struct ContextGuard {
    /// The context to put back, unless ours was current already. It is null if the thread had none.
    previous: Option<CUcontext>,
}

impl ContextGuard {
    /// # Safety
    /// `context` must outlive the guard, or be destroyed only by its last call.
    pub unsafe fn enter(context: CUcontext) -> Result<ContextGuard> {
        fork::check("cuCtxSetCurrent")?;
        let mut previous = ptr::null_mut();
        // SAFETY: the pointer is to a local, and the caller vouches for the context.
        unsafe {
            call!(cuCtxGetCurrent(&mut previous))?;
            if previous == context {
                return Ok(ContextGuard { previous: None });
            }
            call!(cuCtxSetCurrent(context))?;
        }
        Ok(ContextGuard { previous: Some(previous) })
    }
}

impl Drop for ContextGuard {
    fn drop(&mut self) {
        if let Some(previous) = self.previous {
            // SAFETY: the driver gave this context. Setting it replaces the top of the thread's stack of contexts, and
            // null pops that, so the stack is as it was.
            let _ = unsafe { call!(cuCtxSetCurrent(previous)) };
        }
    }
}
