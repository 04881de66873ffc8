//! Lending and borrowing arrays by DLPack.
//!
//! A producer is asked to order its work before the GPU's default stream, and our runs follow that stream. They are
//! waited for, so an array of ours is ready for any consumer's stream.

use std::ffi::c_void;
use std::{ptr, slice};

use bytes::Bytes;
use dlpark::ffi::{DLDataType, DLDataTypeCode, DLDevice, DLDeviceType};
use dlpark::metadata::Dynamic;
use dlpark::python::consumer::stream;
use dlpark::python::{DlpackStream, ExportRequest, ImportRequest, ImportedDlpack, StreamArg};
use dlpark::{DlpackFlags, Managed, ManagedTensorBase};
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use symfuse::{Buffer, DType, Device};

use crate::array::{Array, Elements};
use crate::error::{Error, OrRaise};

pub const HOST: (u32, i32) = (DLDeviceType::CPU.0, 0);

/// What a buffer's address must be a multiple of. An allocation's is of more, so an address may be rounded down to it.
const ALIGNMENT: i64 = 16;

/// Where the elements of an array lie in a flat one: its shape, its strides, and the position of its first element.
type Layout = (Vec<usize>, Vec<i64>, i64);

struct DefaultStream;

// SAFETY: the argument names the stream that `after_producers` follows.
unsafe impl DlpackStream for DefaultStream {
    fn as_python_arg(&self, _: Python<'_>, _: DLDevice) -> PyResult<StreamArg> {
        Ok(stream::cuda(ptr::null_mut()))
    }
}

/// Does `work` on the GPU `device`, after all that the lenders of arrays had queued.
pub fn after_producers<T>(device: &Device, work: impl FnOnce() -> symfuse::Result<T>) -> symfuse::Result<T> {
    // SAFETY: null is the default stream.
    unsafe { device.on_foreign_stream(ptr::null_mut(), work)? }
}

/// The host's memory that a lender keeps alive.
struct Lent {
    start: usize,
    bytes: usize,
    _lender: ImportedDlpack,
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the range spans the lender's elements.
        if self.bytes == 0 { &[] } else { unsafe { slice::from_raw_parts(self.start as *const u8, self.bytes) } }
    }
}

/// Borrows `object`. Unless it is row-major and aligned, the result is the flat span around it, and its layout in that.
#[pyfunction]
pub fn from_dlpack(object: &Bound<'_, PyAny>) -> PyResult<(Array, Option<Layout>)> {
    let request = ImportRequest::new(object.as_borrowed())?;
    let place = request.device()?;
    let gpu = match place.device_type {
        DLDeviceType::CPU | DLDeviceType::CUDAHOST => None,
        DLDeviceType::CUDA | DLDeviceType::CUDAMANAGED => Some(Device::cuda(place.device_id as usize).or_raise()?),
        other => {
            return Err(Error::new_err(format!("the array is on DLPack's device {}, not the host or CUDA", other.0)));
        }
    };
    let lender = request.import(gpu.as_ref().map(|_| &DefaultStream as _), None)?;
    let tensor = lender.validate().map_err(malformed)?;
    let dtype = DType::ALL.iter().copied().find(|&dtype| data_type(dtype).matches(tensor.dtype()));
    let dtype = dtype
        .ok_or_else(|| Error::new_err("the array's dtype is not a bool, an integer or a float of 16 to 64 bits"))?;
    let shape: Vec<_> = tensor.shape().iter().map(|&extent| extent as usize).collect();
    let strides = tensor.strides_or_compact().map_err(malformed)?.into_owned();

    let width = dtype.bytes() as i64;
    let first = tensor.data_ptr().expose_provenance() as i64 + tensor.byte_offset() as i64;
    let reaches = || tensor.shape().iter().zip(&strides).map(|(extent, stride)| (extent - 1) * stride * width);
    let lowest = first + reaches().map(|reach| reach.min(0)).sum::<i64>();
    let start = if gpu.is_some() { lowest - lowest % ALIGNMENT } else { lowest };
    let bytes = match tensor.num_elements() {
        0 => 0,
        _ => first + reaches().map(|reach| reach.max(0)).sum::<i64>() + width - start,
    };
    if (first - start) % width != 0 && bytes > 0 {
        return Err(Error::new_err("the array's address is not a multiple of the size of its elements"));
    }
    let (shape, layout) = match bytes == 0 || (start == first && tensor.is_compact().map_err(malformed)?) {
        true => (shape, None),
        false => (vec![(bytes / width) as usize], Some((shape, strides, (first - start) / width))),
    };
    let array = match gpu {
        Some(device) => {
            // SAFETY: the lender keeps the span alive for longer than the buffer, which runs only read.
            let buffer = unsafe { Buffer::from_raw(&device, start as u64, dtype, &shape) };
            Array::on_gpu(buffer.or_raise()?, Some(lender))
        }
        None => {
            let lent = Bytes::from_owner(Lent { start: start as usize, bytes: bytes as usize, _lender: lender });
            Array::shared(symfuse::Array::from_bytes(dtype, shape, lent).or_raise()?)
        }
    };
    Ok((array, layout))
}

pub fn export(py: Python<'_>, array: &Array, request: &ExportRequest<'_>) -> PyResult<Py<PyAny>> {
    request.export_zero_copy(py, device_of(array), DlpackFlags::empty(), || managed(array), || managed(array))
}

fn managed<M: ManagedTensorBase>(array: &Array) -> PyResult<Managed<M>> {
    let (dtype, shape) = array.ty();
    let strides: Vec<usize> = (0..shape.len()).map(|axis| shape[axis + 1..].iter().product()).collect();
    let start = match &*array.0 {
        Elements::Host { array, .. } => array.as_bytes().as_ptr().cast_mut().cast(),
        Elements::Gpu { buffer, .. } => buffer.address().or_raise()? as *mut c_void,
    };
    let described = Dynamic::new(shape, &strides[..]).prepare_as::<M>().map_err(malformed)?;
    let mut tensor = described.initialize(Box::new(array.clone()));
    tensor.set_data(start).set_dtype(data_type(dtype)).set_device(device_of(array));
    // SAFETY: it describes the elements of the array that it holds.
    Ok(unsafe { tensor.finish() })
}

pub fn device_of(array: &Array) -> DLDevice {
    let Elements::Gpu { buffer, .. } = &*array.0 else { return DLDevice::CPU };
    buffer.device().ordinal().map_or(DLDevice::CPU, |ordinal| DLDevice::cuda(ordinal as i32))
}

fn data_type(dtype: DType) -> DLDataType {
    let code = match dtype {
        DType::Bool => DLDataTypeCode::BOOL,
        DType::BF16 => DLDataTypeCode::BFLOAT,
        DType::F8E4M3 => DLDataTypeCode::FLOAT8_E4M3FN,
        DType::F8E5M2 => DLDataTypeCode::FLOAT8_E5M2,
        _ if dtype.is_complex() => DLDataTypeCode::COMPLEX,
        _ if dtype.is_float() => DLDataTypeCode::FLOAT,
        _ if dtype.is_signed() => DLDataTypeCode::INT,
        _ => DLDataTypeCode::UINT,
    };
    DLDataType::scalar(code, 8 * dtype.bytes() as u8)
}

fn malformed(error: impl std::fmt::Display) -> PyErr {
    PyBufferError::new_err(error.to_string())
}
