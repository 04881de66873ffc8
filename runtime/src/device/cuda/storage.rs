//! A GPU's pinned memory, arrays and textures.

use std::ptr;

use cudarc::driver::sys::CUaddress_mode::*;
use cudarc::driver::sys::CUarray_format::*;
use cudarc::driver::sys::CUfilter_mode::*;
use cudarc::driver::sys::CUmemorytype::*;
use cudarc::driver::sys::{self, CUresult};

use super::Gpu;
use super::calls::{call, check};
use crate::device::driver::{Address, End, Owner, Space, Storage, Texels, Transfer, on_drop};
use crate::device::{Border, ErrorKind, Filter, Pinning, Sampler};
use crate::sync::lock;
use crate::{DType, Result};

fn pointer<T>(address: Address) -> *mut T {
    ptr::with_exposed_provenance_mut(address as usize)
}

fn flag(set: bool, bit: u32) -> u32 {
    if set { bit } else { 0 }
}

impl Gpu {
    /// Makes a call that may synchronise the whole context.
    pub(super) fn alone<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let _current = self.make_current()?;
        let _no_capture = lock(&self.capture);
        call()
    }

    /// The owner of what `release` gives back. That fails only if the context is lost, with all that it had.
    fn owner(&'static self, release: impl Fn() -> Result<()> + Send + Sync + 'static) -> Owner {
        on_drop(move || drop(self.alone(&release)))
    }

    /// [`check`] for a call that asked for `bytes` of the GPU's memory.
    pub(super) fn check_allocation(&self, call: &'static str, bytes: usize, result: CUresult) -> Result<()> {
        if result == CUresult::CUDA_ERROR_OUT_OF_MEMORY {
            return Err(ErrorKind::OutOfMemory { requested: Some(bytes), free: self.free_bytes().ok() }.of(call));
        }
        check(call, result)
    }
}

impl Storage for Gpu {
    fn is_host(&self) -> bool {
        false
    }

    fn free_bytes(&self) -> Result<usize> {
        let _current = self.make_current()?;
        let mut free = 0;
        let mut total = 0;
        // SAFETY: the pointers are to locals.
        unsafe { call!(cuMemGetInfo_v2(&mut free, &mut total))? };
        Ok(free)
    }

    fn allocate_pinned(&'static self, bytes: usize, flags: Pinning) -> Result<(Address, Owner)> {
        let flags = flag(flags.portable, sys::CU_MEMHOSTALLOC_PORTABLE)
            | flag(flags.mapped, sys::CU_MEMHOSTALLOC_DEVICEMAP)
            | flag(flags.write_combined, sys::CU_MEMHOSTALLOC_WRITECOMBINED);
        let mut start = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        self.alone(|| match unsafe { sys::cuMemHostAlloc(&mut start, bytes, flags) } {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                Err(ErrorKind::OutOfMemory { requested: Some(bytes), free: None }.of("cuMemHostAlloc"))
            }
            result => check("cuMemHostAlloc", result),
        })?;
        let start = start.expose_provenance() as Address;
        // SAFETY: the memory is freed once, when no stream uses it.
        Ok((start, self.owner(move || unsafe { call!(cuMemFreeHost(pointer(start))) })))
    }

    unsafe fn register(&'static self, start: Address, bytes: usize, flags: Pinning) -> Result<Owner> {
        let flags = flag(flags.portable, sys::CU_MEMHOSTREGISTER_PORTABLE)
            | flag(flags.mapped, sys::CU_MEMHOSTREGISTER_DEVICEMAP);
        // SAFETY: the caller vouches for the range.
        self.alone(|| unsafe { call!(cuMemHostRegister_v2(pointer(start), bytes, flags)) })?;
        // SAFETY: the range is still alive then, and no stream uses it.
        Ok(self.owner(move || unsafe { call!(cuMemHostUnregister(pointer(start))) }))
    }

    fn mapping(&self, start: Address) -> Result<Address> {
        let _current = self.make_current()?;
        let mut mapped = 0;
        // SAFETY: the first pointer is to a local, and the second is only looked up.
        unsafe { call!(cuMemHostGetDevicePointer_v2(&mut mapped, pointer(start), 0))? };
        Ok(mapped)
    }

    fn allocate_array(&'static self, texels: &Texels) -> Result<(Address, Owner)> {
        let [width, height, depth] = texels.extents(0);
        let description = sys::CUDA_ARRAY3D_DESCRIPTOR {
            Width: width,
            Height: height,
            Depth: depth,
            Format: match texels.dtype {
                DType::U8 => CU_AD_FORMAT_UNSIGNED_INT8,
                DType::U16 => CU_AD_FORMAT_UNSIGNED_INT16,
                DType::U32 => CU_AD_FORMAT_UNSIGNED_INT32,
                DType::I8 => CU_AD_FORMAT_SIGNED_INT8,
                DType::I16 => CU_AD_FORMAT_SIGNED_INT16,
                DType::I32 => CU_AD_FORMAT_SIGNED_INT32,
                DType::F16 => CU_AD_FORMAT_HALF,
                DType::F32 => CU_AD_FORMAT_FLOAT,
                _ => return Err(ErrorKind::InvalidValue.of("cuArray3DCreate")),
            },
            NumChannels: texels.channels as u32,
            Flags: 0,
        };
        let mut array = ptr::null_mut();
        let bytes = texels.bytes();
        // SAFETY: the pointers are to locals.
        let mut create = || unsafe { sys::cuArray3DCreate_v2(&mut array, &description) };
        self.alone(|| self.check_allocation("cuArray3DCreate", bytes, create()))?;
        let array = array.expose_provenance() as Address;
        // SAFETY: the array is destroyed once, when no stream uses it.
        Ok((array, self.owner(move || unsafe { call!(cuArrayDestroy(pointer(array))) })))
    }

    unsafe fn create_texture(&'static self, array: Address, texels: &Texels, sampler: Sampler) -> Result<(u64, Owner)> {
        // SAFETY: both are plain data, and 0 is a value of each of their enums.
        let (mut resource, mut description): (sys::CUDA_RESOURCE_DESC, sys::CUDA_TEXTURE_DESC) =
            unsafe { std::mem::zeroed() };
        resource.resType = sys::CUresourcetype::CU_RESOURCE_TYPE_ARRAY;
        resource.res.array.hArray = pointer(array);
        description.addressMode = sampler.borders.map(|border| match border {
            Border::Clamp => CU_TR_ADDRESS_MODE_CLAMP,
            Border::Zero => CU_TR_ADDRESS_MODE_BORDER,
            Border::Wrap => CU_TR_ADDRESS_MODE_WRAP,
            Border::Mirror => CU_TR_ADDRESS_MODE_MIRROR,
        });
        // A GPU samples a line as an image of one row, at y = 0, where a border of zeros would take half the weight.
        description.addressMode[texels.shape.len()..].fill(CU_TR_ADDRESS_MODE_CLAMP);
        description.filterMode =
            if sampler.filter == Filter::Linear { CU_TR_FILTER_MODE_LINEAR } else { CU_TR_FILTER_MODE_POINT };
        description.flags = flag(sampler.unit_coordinates, sys::CU_TRSF_NORMALIZED_COORDINATES)
            | flag(texels.dtype.is_integer() && !sampler.unit_values, sys::CU_TRSF_READ_AS_INTEGER);
        let mut texture = 0;
        // SAFETY: the pointers are to locals, and the caller vouches for the array.
        self.alone(|| unsafe { call!(cuTexObjectCreate(&mut texture, &resource, &description, ptr::null())) })?;
        // SAFETY: the texture is destroyed once, when no stream uses it.
        Ok((texture, self.owner(move || unsafe { call!(cuTexObjectDestroy(texture)) })))
    }
}

/// Queues `transfer`.
///
/// # Safety
/// As for [`Gpu::enqueue`].
pub(super) unsafe fn transfer(on: sys::CUstream, &Transfer { from, to, extent }: &Transfer) -> Result<()> {
    let [bytes, rows, planes] = extent;
    if (rows, planes) == (1, 1) && from.space != Space::Array && to.space != Space::Array {
        // SAFETY: the caller vouches for the ranges, and addresses are unified, so each tells where it is.
        return unsafe { call!(cuMemcpyAsync(to.address, from.address, bytes, on)) };
    }
    let spelled = |End { space, address, .. }| match space {
        Space::Host(_) => (CU_MEMORYTYPE_HOST, pointer(address), 0, ptr::null_mut()),
        Space::Device => (CU_MEMORYTYPE_DEVICE, ptr::null_mut(), address, ptr::null_mut()),
        Space::Array => (CU_MEMORYTYPE_ARRAY, ptr::null_mut(), 0, pointer(address)),
    };
    let source = spelled(from);
    let target = spelled(to);
    let copy = sys::CUDA_MEMCPY3D {
        srcXInBytes: 0,
        srcY: 0,
        srcZ: 0,
        srcLOD: 0,
        srcMemoryType: source.0,
        srcHost: source.1,
        srcDevice: source.2,
        srcArray: source.3,
        reserved0: ptr::null_mut(),
        srcPitch: from.pitch,
        srcHeight: from.rows,
        dstXInBytes: 0,
        dstY: 0,
        dstZ: 0,
        dstLOD: 0,
        dstMemoryType: target.0,
        dstHost: target.1,
        dstDevice: target.2,
        dstArray: target.3,
        reserved1: ptr::null_mut(),
        dstPitch: to.pitch,
        dstHeight: to.rows,
        WidthInBytes: bytes,
        Height: rows,
        Depth: planes,
    };
    // SAFETY: the caller vouches for the ranges.
    unsafe { call!(cuMemcpy3DAsync_v2(&copy, on)) }
}
