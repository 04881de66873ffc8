//! Compiled graphs.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, PoisonError, RwLock};

use pyo3::prelude::*;
use symfuse::{Device, Options, Sizes, Value};

use crate::array::{Array, Elements};
use crate::dlpack::after_producers;
use crate::error::Error;
use crate::interrupt::interruptible;
use crate::launcher::Launcher;
use crate::report::Report;

type Inputs = BTreeMap<String, Array>;

#[pyclass(frozen)]
pub struct Program {
    program: Arc<RwLock<symfuse::Program>>,
    device: Device,
}

/// The options in a JSON object.
pub fn options_from(json: &str) -> PyResult<Options> {
    let options = serde_json::from_str(json).and_then(serde_json::from_value);
    options.map_err(|error| Error::new_err(format!("cannot read the options: {error}")))
}

fn values(inputs: &Inputs) -> impl Iterator<Item = (&String, Value<'_>)> {
    inputs.iter().map(|(name, array)| (name, array.value()))
}

/// Does `work`, on a GPU after what the lenders of arrays have queued.
fn in_order<T>(device: &Device, work: impl FnOnce() -> symfuse::Result<T>) -> symfuse::Result<T> {
    if device.ordinal().is_some() { after_producers(device, work) } else { work() }
}

impl Program {
    pub fn new(program: symfuse::Program) -> Program {
        Program { device: program.device().clone(), program: Arc::new(RwLock::new(program)) }
    }

    fn reading<T: Send + 'static>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&symfuse::Program) -> symfuse::Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let program = self.program.clone();
        interruptible(py, Some(&self.device), move || work(&program.read().unwrap_or_else(PoisonError::into_inner)))
    }

    fn changing<T: Send + 'static>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut symfuse::Program) -> symfuse::Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let (program, device) = (self.program.clone(), self.device.clone());
        interruptible(py, Some(&self.device), move || {
            in_order(&device, || work(&mut program.write().unwrap_or_else(PoisonError::into_inner)))
        })
    }
}

#[pymethods]
impl Program {
    #[staticmethod]
    fn from_file(py: Python<'_>, path: PathBuf, device: String) -> PyResult<Program> {
        // SAFETY: the package's only caller says that the file is code.
        interruptible(py, None, move || unsafe { symfuse::Built::open(path)? }.load(&device.parse()?)).map(Program::new)
    }

    #[getter]
    fn device(&self) -> String {
        self.device.to_string()
    }

    #[getter]
    fn tensors(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        self.reading(py, |program| Ok(program.tensors().map(|(name, _)| name.to_owned()).collect()))
    }

    fn run(&self, py: Python<'_>, inputs: Inputs, sizes: Sizes) -> PyResult<Vec<(String, Array)>> {
        self.reading(py, move |program| {
            let (call, device) = (program.with_sizes(&sizes), program.device());
            if device.ordinal().is_some() {
                let outputs = after_producers(device, || call.launch(values(&inputs)))?;
                device.stream()?.synchronize()?;
                return Ok(outputs.into_iter().map(|(name, buffer)| (name, Array::on_gpu(buffer, None))).collect());
            }
            // On `cpu` a result may be the very memory of an input, which its lender may change.
            let own = |array| if *device == Device::cpu() { Array::shared(array).owned_copy() } else { Ok(array) };
            call.run(values(&inputs))?.into_iter().map(|(name, array)| Ok((name, Array::fresh(own(array)?)))).collect()
        })
    }

    fn set(&self, py: Python<'_>, name: String, value: Array) -> PyResult<()> {
        self.changing(py, move |program| match &*value.0 {
            Elements::Gpu { buffer, .. } if buffer.device() == program.device() => program.set(&name, buffer),
            Elements::Host { array, .. } if *program.device() != Device::cpu() => program.set(&name, array),
            _ => program.set(&name, &value.owned_copy()?),
        })
    }

    fn get(&self, py: Python<'_>, name: String) -> PyResult<Array> {
        self.reading(py, move |program| program.get(&name)).map(Array::shared)
    }

    fn save(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        self.reading(py, move |program| program.save(path))
    }

    fn load(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        self.changing(py, move |program| program.load(path))
    }

    fn explain(&self, py: Python<'_>, inputs: Inputs, sizes: Sizes) -> PyResult<Report> {
        let explain =
            move |program: &symfuse::Program| program.explain(&program.with_sizes(&sizes).sizes(values(&inputs))?);
        self.reading(py, explain).map(Report::from)
    }

    fn profile(&self, py: Python<'_>, inputs: Inputs, sizes: Sizes) -> PyResult<Report> {
        self.changing(py, move |program| program.profile_at(&sizes, values(&inputs))).map(Report::from)
    }

    fn launcher(&self, py: Python<'_>, sizes: Sizes, transient: Vec<usize>) -> PyResult<Launcher> {
        self.reading(py, move |program| program.launcher(&sizes, &transient)).map(Launcher::from)
    }

    fn folding_launcher(&self, py: Python<'_>) -> PyResult<Option<Launcher>> {
        Ok(self.reading(py, symfuse::Program::folding_launcher)?.map(Launcher::from))
    }
}
