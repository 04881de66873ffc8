//! Sharing memory and streams with cudarc and other libraries, without copies.

use std::ffi::c_void;
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, CudaViewMut, DevicePtrMut};

use super::cuda::ContextGuard;
use super::driver::{Address, RawStream, Space};
use super::view::invalid;
use super::{Access, Context, Device, DeviceVec, Id, Memory, View};
use crate::buffer::bytes_of;
use crate::error::located;
use crate::{Buffer, DType, Result};

/// What a plan assumes of the start of a buffer.
const BUFFER_ALIGNMENT: Address = 16;

/// Memory that `owner` keeps alive, if anything here does.
fn adopt(
    context: &'static Context,
    start: Address,
    bytes: usize,
    owner: impl Send + Sync + 'static,
) -> Result<Arc<Memory>> {
    if bytes > 0 && (start == 0 || !start.is_multiple_of(BUFFER_ALIGNMENT)) {
        return Err(invalid(
            "adopt",
            format!("the address {start:#x} is null or not a multiple of {BUFFER_ALIGNMENT}"),
        ));
    }
    Ok(Memory::owned_by(context, Space::Device, start, bytes, Box::new(owner)))
}

/// Makes `context` current until the result is dropped. cudarc would make it current for good.
fn make_current(context: &CudaContext) -> Result<ContextGuard> {
    // SAFETY: it has been checked to be the primary context of an open device, which is retained for good.
    unsafe { ContextGuard::enter(context.cu_ctx()) }
}

/// A slice that was taken over from cudarc, until it is given back.
struct Adopted<T>(Option<CudaSlice<T>>);

impl<T> Drop for Adopted<T> {
    fn drop(&mut self) {
        let Some(slice) = self.0.take() else { return };
        match make_current(slice.context()) {
            Ok(_current) => drop(slice),
            // A forked child must not free its parent's memory.
            Err(_) => std::mem::forget(slice),
        }
    }
}

/// Does `work`, which queues on `inner`, as though it were queued on `outer`.
///
/// # Safety
/// Both must be streams of the device's.
unsafe fn nested<R>(context: &Context, outer: RawStream, inner: RawStream, work: impl FnOnce() -> R) -> Result<R> {
    // SAFETY: the caller vouches for the streams.
    let follow = |stream, leader| unsafe { context.driver.follow(stream, leader) };
    follow(inner, outer)?;
    let result = work();
    follow(outer, inner).map(|()| result)
}

impl Device {
    /// Does `work`, and puts all that it queues on this thread's stream in the order of another library's `CUstream`:
    /// after what is there now, and before what comes next. The host does not wait.
    ///
    /// # Safety
    /// `stream` must be a stream of this GPU's primary context, or null for the default one.
    #[track_caller]
    pub unsafe fn on_foreign_stream<R>(&self, stream: *mut c_void, work: impl FnOnce() -> R) -> Result<R> {
        located(|| {
            let context = self.gpu()?;
            let ours = self.gpu()?.stream()?;
            // SAFETY: the caller vouches for its stream, and ours is alive.
            unsafe { nested(context, RawStream(stream.expose_provenance()), ours.raw(), work) }
        })
    }

    fn check_cudarc(&self, theirs: &CudaContext) -> Result<()> {
        if self.0.id == Id::Cuda(theirs.ordinal()) && theirs.is_primary() {
            return Ok(());
        }
        Err(super::ErrorKind::InvalidContext.because("cudarc", format!("it is not the primary context of {self}")))
    }
}

impl Buffer {
    /// Where its elements start, for a library that orders its own work after ours.
    #[doc(hidden)]
    pub fn address(&self) -> Result<u64> {
        self.device().gpu().map(|_| self.memory().address())
    }

    /// The tensor in another library's memory, which is neither copied nor freed. `address` must be a multiple of 16.
    ///
    /// # Safety
    /// The memory must be on `device`, hold the elements in row-major order, and outlive the buffer. No other buffer may
    /// overlap it while either is written. Its owner's work on it must be ordered with symfuse's, as by
    /// [`Device::on_foreign_stream`].
    #[track_caller]
    pub unsafe fn from_raw(device: &Device, address: u64, dtype: DType, shape: &[usize]) -> Result<Buffer> {
        located(|| {
            Ok(Buffer::over(device, dtype, shape.into(), adopt(device.gpu()?, address, bytes_of(dtype, shape)?, ())?))
        })
    }
}

impl<T: Pod, const MUTABLE: bool> View<'_, T, MUTABLE> {
    /// Lends the address of the first element to `work`, which may queue uses of it on another library's `CUstream`.
    /// They are ordered after symfuse's earlier uses and before its later ones. The host does not wait.
    ///
    /// # Safety
    /// `stream` must be as for [`Device::on_foreign_stream`]. The work must keep to the view's elements, and write them
    /// only if it is mutable.
    #[track_caller]
    pub unsafe fn lend<R>(self, stream: *mut c_void, work: impl FnOnce(u64) -> R) -> Result<R> {
        located(|| {
            let memory = self.region.memory.filter(|memory| memory.space() == Space::Device);
            let memory = memory.ok_or_else(|| invalid("lend", "the elements are not on a device"))?;
            let ours = memory.context().stream()?;
            let theirs = RawStream(stream.expose_provenance());
            let mut access = Access::on(&ours);
            if MUTABLE {
                access.write(memory)?
            } else {
                access.read(memory)?
            };
            // SAFETY: the caller vouches for its stream, and ours is alive.
            let result = unsafe { nested(memory.context(), ours.raw(), theirs, || work(self.region.start))? };
            access.finish().map(|()| result)
        })
    }
}

impl<T: Pod + Send + Sync> DeviceVec<T> {
    /// Takes over cudarc's slice, after the work that is queued on it. [`DeviceVec::into_cudarc`] gives it back.
    #[track_caller]
    pub fn from_cudarc(device: &Device, mut slice: CudaSlice<T>) -> Result<DeviceVec<T>> {
        located(|| {
            device.check_cudarc(slice.context())?;
            let _current = make_current(slice.context())?;
            let context = device.gpu()?;
            let theirs = slice.stream().clone();
            let len = slice.len();
            // This puts the slice's own stream behind all its users.
            let (start, _) = slice.device_ptr_mut(&theirs);
            let memory = adopt(context, start, len * size_of::<T>(), Adopted(Some(slice)))?;
            let ours = context.stream()?;
            // SAFETY: both streams are alive, and of this context.
            unsafe { context.driver.follow(ours.raw(), RawStream(theirs.cu_stream().expose_provenance()))? };
            Access::on(&ours).write(&memory)?;
            Ok(DeviceVec::over(device, memory, len))
        })
    }

    /// Waits for the device, and returns the slice that [`DeviceVec::from_cudarc`] took.
    #[track_caller]
    pub fn into_cudarc(self) -> Result<CudaSlice<T>> {
        located(|| {
            self.memory.settle()?;
            let owner = Arc::into_inner(self.memory).and_then(Memory::into_owner);
            let slice = owner.and_then(|owner| owner.downcast::<Adopted<T>>().ok()?.0.take());
            slice.ok_or_else(|| invalid("into_cudarc", "the memory did not come from cudarc"))
        })
    }

    /// Lends the elements to `work`, which may queue uses of them on `stream`, ordered as by [`View::lend`].
    #[track_caller]
    pub fn lend_to_cudarc<R>(
        &mut self,
        stream: &Arc<CudaStream>,
        work: impl FnOnce(CudaViewMut<'_, T>) -> R,
    ) -> Result<R> {
        /// A slice that cudarc must not free, even if the work panics.
        struct Lent<T>(Option<CudaSlice<T>>);
        impl<T> Drop for Lent<T> {
            fn drop(&mut self) {
                // This also puts the slice's stream behind any others that cudarc knows to have used it.
                self.0.take().map(CudaSlice::leak);
            }
        }
        let _current =
            located(|| self.device().check_cudarc(stream.context()).and_then(|()| make_current(stream.context())))?;
        let len = self.len();
        // SAFETY: the stream is of this context, and cudarc keeps to a slice of the vector's length that cannot escape.
        unsafe {
            let lent = |start| work(Lent(None).0.insert(stream.upgrade_device_ptr(start, len)).as_view_mut());
            self.view_mut().lend(stream.cu_stream().cast(), lent)
        }
    }
}
