//! Tensors with values, on the host or on a GPU.

use std::sync::Arc;

use dlpark::python::ImportedDlpack;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use symfuse::{Buffer, DType, Value};

use crate::dlpack;
use crate::error::OrRaise;

/// A result of a run. `from_dlpack` of NumPy, PyTorch, CuPy or JAX takes it without a copy.
#[pyclass(frozen, from_py_object, module = "symfuse")]
#[derive(Clone)]
pub struct Array(pub Arc<Elements>);

pub enum Elements {
    Host {
        array: symfuse::Array,
        /// Whether a program or another array may read the same memory, so that nobody may be let write it.
        is_shared: bool,
    },
    /// No work on the buffer is under way, unless it is another library's.
    Gpu { buffer: Buffer, _lender: Option<ImportedDlpack> },
}

impl Array {
    pub fn fresh(array: symfuse::Array) -> Array {
        Array(Arc::new(Elements::Host { array, is_shared: false }))
    }

    pub fn shared(array: symfuse::Array) -> Array {
        Array(Arc::new(Elements::Host { array, is_shared: true }))
    }

    pub fn on_gpu(buffer: Buffer, lender: Option<ImportedDlpack>) -> Array {
        Array(Arc::new(Elements::Gpu { buffer, _lender: lender }))
    }

    pub fn value(&self) -> Value<'_> {
        match &*self.0 {
            Elements::Host { array, .. } => array.into(),
            Elements::Gpu { buffer, .. } => buffer.into(),
        }
    }

    pub fn ty(&self) -> (DType, &[usize]) {
        match &*self.0 {
            Elements::Host { array, .. } => (array.dtype(), array.shape()),
            Elements::Gpu { buffer, .. } => (buffer.dtype(), buffer.shape()),
        }
    }

    /// The elements, in memory of the host's that nothing else can change.
    pub fn owned_copy(&self) -> symfuse::Result<symfuse::Array> {
        match &*self.0 {
            Elements::Host { array, .. } => {
                Ok(symfuse::Array::from_bytes(array.dtype(), array.shape(), array.as_bytes().to_vec())?)
            }
            Elements::Gpu { buffer, .. } => dlpack::after_producers(buffer.device(), || buffer.download()),
        }
    }
}

#[pymethods]
impl Array {
    #[getter]
    fn dtype(&self) -> &'static str {
        self.ty().0.name()
    }

    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.ty().1)
    }

    #[getter]
    fn device(&self) -> String {
        if let Elements::Gpu { buffer, .. } = &*self.0 { buffer.device().to_string() } else { "cpu".into() }
    }

    /// A copy on the host.
    fn to_host(&self, py: Python<'_>) -> PyResult<Array> {
        py.detach(|| self.owned_copy()).or_raise().map(Array::fresh)
    }

    fn __dlpack_device__(&self) -> (u32, i32) {
        let device = dlpack::device_of(self);
        (device.device_type.0, device.device_id)
    }

    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__(
        &self,
        py: Python<'_>,
        stream: Option<&Bound<'_, PyAny>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(u32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Py<PyAny>> {
        let needs_copy = match &*self.0 {
            Elements::Host { is_shared, .. } => *is_shared || copy == Some(true),
            Elements::Gpu { .. } => dl_device == Some(dlpack::HOST) && copy != Some(false),
        };
        let (array, copy) = if needs_copy { (&self.to_host(py)?, None) } else { (self, copy) };
        dlpack::export(py, array, &dlpark::python::ExportRequest::parse(stream, max_version, dl_device, copy)?)
    }

    #[pyo3(signature = (dtype=None, copy=None))]
    fn __array__<'py>(
        &self,
        py: Python<'py>,
        dtype: Option<Bound<'py, PyAny>>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let is_on_gpu = matches!(*self.0, Elements::Gpu { .. });
        let on_host = if is_on_gpu || copy == Some(true) { self.to_host(py)? } else { self.clone() };
        let numpy = py.import("numpy")?;
        numpy.call_method1("asarray", (numpy.call_method1("from_dlpack", (on_host,))?, dtype))
    }

    fn __repr__(&self) -> String {
        format!("symfuse.Array({} on {})", self.value(), self.device())
    }
}
