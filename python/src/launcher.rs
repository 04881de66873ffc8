//! Runs in memory and on streams that PyTorch owns.

use std::ptr;
use std::sync::Arc;

use pyo3::prelude::*;

use crate::error::OrRaise;
use crate::interrupt::interruptible;

#[pyclass(frozen)]
pub struct Launcher(Arc<symfuse::Launcher>);

impl From<symfuse::Launcher> for Launcher {
    fn from(launcher: symfuse::Launcher) -> Launcher {
        Launcher(Arc::new(launcher))
    }
}

#[pymethods]
impl Launcher {
    #[getter]
    fn scratch_bytes(&self) -> Vec<usize> {
        self.0.scratch_bytes.clone()
    }

    /// For each, the buffers to allocate before it, and the buffers and the sources to free after it.
    #[getter]
    fn phases(&self) -> Vec<(Vec<usize>, Vec<usize>, Vec<usize>)> {
        self.0.phases.iter().cloned().map(|phase| (phase.allocated, phase.released, phase.released_sources)).collect()
    }

    #[getter]
    fn outputs(&self) -> Vec<(&'static str, Vec<usize>)> {
        self.0.outputs.iter().map(|(dtype, shape)| (dtype.name(), shape.clone())).collect()
    }

    /// `owners` keeps the memory alive for a run on the host that Ctrl-C has left.
    fn launch(
        &self,
        py: Python<'_>,
        phase: usize,
        stream: usize,
        sources: Vec<u64>,
        buffers: Vec<u64>,
        owners: Py<PyAny>,
    ) -> PyResult<()> {
        let launcher = self.0.clone();
        let launch = move || {
            // SAFETY: the package gives the stream and the addresses of tensors that it has checked against the graph.
            unsafe { launcher.launch(phase, ptr::with_exposed_provenance_mut(stream), sources, &buffers) }
        };
        match self.0.is_on_host() {
            true => interruptible(py, None, move || launch().map(|()| owners)).map(drop),
            false => py.detach(launch).or_raise(),
        }
    }
}
