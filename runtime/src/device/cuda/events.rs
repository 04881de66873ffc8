//! A GPU's events.

use std::ptr;
use std::time::Duration;

use cudarc::driver::sys::{self, CUevent_flags, CUresult};

use super::Gpu;
use super::calls::{call, check, stream};
use crate::Result;
use crate::device::ErrorKind;
use crate::device::driver::{Events, RawEvent, RawStream};

fn event(raw: RawEvent) -> sys::CUevent {
    ptr::with_exposed_provenance_mut(raw.0)
}

fn is_ready(call: &'static str, answer: CUresult) -> Result<bool> {
    if answer == CUresult::CUDA_ERROR_NOT_READY { Ok(false) } else { check(call, answer).map(|()| true) }
}

/// An event that lasts until it is dropped.
pub(super) struct Event<'g>(&'g Gpu, RawEvent);

impl<'g> Event<'g> {
    /// The end of what is now queued `on` a stream, which must be alive and of `gpu`.
    pub unsafe fn after(gpu: &'g Gpu, on: RawStream) -> Result<Event<'g>> {
        // SAFETY: the caller vouches for the stream.
        Ok(Event(gpu, unsafe { gpu.mark(on, false)? }))
    }

    /// Makes a stream, which must be alive, wait for this point.
    pub unsafe fn hold_up(&self, on: RawStream) -> Result<()> {
        // SAFETY: the event is alive, and the caller vouches for the stream.
        unsafe { self.0.hold_up(on, self.1) }
    }
}

impl Drop for Event<'_> {
    fn drop(&mut self) {
        // SAFETY: the event is not used again.
        unsafe { self.0.destroy_event(self.1) }
    }
}

impl Events for Gpu {
    unsafe fn mark(&self, on: RawStream, timed: bool) -> Result<RawEvent> {
        let _current = self.make_current()?;
        let flags = if timed { CUevent_flags::CU_EVENT_DEFAULT } else { CUevent_flags::CU_EVENT_DISABLE_TIMING };
        let mut made = ptr::null_mut();
        // SAFETY: the pointer is to a local, and the caller vouches for the stream.
        unsafe {
            call!(cuEventCreate(&mut made, flags as u32))?;
            let raw = RawEvent(made.expose_provenance());
            call!(cuEventRecord(made, stream(on))).inspect_err(|_| self.destroy_event(raw)).map(|()| raw)
        }
    }

    unsafe fn destroy_event(&self, raw: RawEvent) {
        // SAFETY: the caller vouches for the event. Waits for it that are queued still hold.
        let _ = self.make_current().and_then(|_current| unsafe { call!(cuEventDestroy_v2(event(raw))) });
    }

    unsafe fn has_passed(&self, raw: RawEvent) -> Result<bool> {
        let _current = self.make_current()?;
        // SAFETY: the caller vouches for the event.
        is_ready("cuEventQuery", unsafe { sys::cuEventQuery(event(raw)) })
    }

    unsafe fn wait_for(&self, raw: RawEvent) -> Result<()> {
        let _current = self.make_current()?;
        // SAFETY: the caller vouches for the event.
        unsafe { call!(cuEventSynchronize(event(raw))) }
    }

    unsafe fn hold_up(&self, on: RawStream, raw: RawEvent) -> Result<()> {
        let _current = self.make_current()?;
        // SAFETY: the caller vouches for both.
        unsafe { call!(cuStreamWaitEvent(stream(on), event(raw), 0)) }
    }

    unsafe fn between(&self, start: RawEvent, end: RawEvent) -> Result<Duration> {
        let _current = self.make_current()?;
        let mut milliseconds = 0.0;
        // SAFETY: the type is that of NVIDIA's header, the pointer is to a local, and the caller vouches for the events.
        unsafe {
            // cudarc binds only the version that drivers before 570 lack.
            let elapsed = sys::culib()
                .get::<unsafe extern "C" fn(*mut f32, sys::CUevent, sys::CUevent) -> CUresult>(b"cuEventElapsedTime");
            let elapsed = elapsed.map_err(|_| ErrorKind::NotFound.of("cuEventElapsedTime"))?;
            check("cuEventElapsedTime", elapsed(&mut milliseconds, event(start), event(end)))?;
        }
        Ok(Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3).unwrap_or_default())
    }

    unsafe fn is_idle(&self, on: RawStream) -> Result<bool> {
        let _current = self.make_current()?;
        // SAFETY: the caller vouches for the stream.
        is_ready("cuStreamQuery", unsafe { sys::cuStreamQuery(stream(on)) })
    }
}
