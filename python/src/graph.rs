//! Graphs: building, loading and saving them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use symfuse::{Build, Location, Number, Sizes, Target, files, onnx};
use symfuse_compiler::graph::{Argument, GraphHandle, TensorHandle};

use crate::array::Array;
use crate::error::OrRaise;
use crate::interrupt::interruptible;
use crate::program::{Program, options_from};
use crate::report::Report;
use crate::size::{AnySize, Size};
use crate::world::World;

type Fields<'py> = BTreeMap<String, Bound<'py, PyAny>>;
type Weights = BTreeMap<String, Array>;

#[pyclass(frozen)]
pub struct Graph(GraphHandle);

#[pyclass(frozen, from_py_object)]
#[derive(Clone)]
pub struct Tensor(TensorHandle);

#[pymethods]
impl Tensor {
    #[getter]
    fn dtype(&self) -> &'static str {
        self.0.ty().dtype.name()
    }

    #[getter]
    fn shape(&self) -> Vec<AnySize> {
        self.0.ty().shape.iter().cloned().map(AnySize).collect()
    }
}

/// What the body of a loop raised, or the mistake that the graph found.
struct Raised(PyErr);

impl From<symfuse::Refusal> for Raised {
    fn from(refusal: symfuse::Refusal) -> Raised {
        Raised(crate::error::Error::new_err(refusal.to_string()))
    }
}

#[pymethods]
impl Graph {
    #[new]
    fn new() -> Graph {
        Graph(GraphHandle::default())
    }

    fn apply(&self, name: &str, fields: Fields<'_>, at: (String, u32)) -> PyResult<Vec<Tensor>> {
        Ok(self.0.apply(name, &[], &arguments(&fields)?, &location(at)).or_raise()?.into_iter().map(Tensor).collect())
    }

    fn apply_with_body(
        &self,
        name: &str,
        body: &Bound<'_, PyAny>,
        fields: Fields<'_>,
        at: (String, u32),
    ) -> PyResult<Vec<Tensor>> {
        let build = |field: &str| {
            let results: Vec<Tensor> = body.call1((field,)).and_then(|results| results.extract()).map_err(Raised)?;
            Ok::<_, Raised>(results.into_iter().map(|result| result.0).collect())
        };
        let results = self.0.apply_with_body(name, &arguments(&fields)?, &location(at), build);
        Ok(results.map_err(|raised| raised.0)?.into_iter().map(Tensor).collect())
    }

    fn output(&self, name: &str, tensor: &Tensor) -> PyResult<()> {
        self.0.output(name, &tensor.0).or_raise()
    }

    fn hint(&self, name: &str, value: u64) -> PyResult<()> {
        self.0.hint(name, value).or_raise()
    }

    fn compile(&self, py: Python<'_>, device: String, options: &str, world: Option<&World>) -> PyResult<Program> {
        let (graph, options) = (self.0.to_graph(), options_from(options)?);
        let world = world.map(|world| world.0.clone()).filter(|world| world.size() > 1);
        let compile = move || match world {
            Some(world) if ["best", "cuda"].contains(&&*device) => world.compile(&world.gpu()?, &graph, &options),
            Some(world) => world.compile(&device.parse()?, &graph, &options),
            None => device.parse::<symfuse::Device>()?.compile_with(&graph, &options),
        };
        interruptible(py, None, compile).map(Program::new)
    }

    fn explain(&self, py: Python<'_>, arch: u32, options: &str, sizes: Sizes) -> PyResult<Report> {
        let (graph, options) = (self.0.to_graph(), options_from(options)?);
        let explain = move || {
            let mut feed = symfuse::Feed::on_mesh(&graph, &options.mesh)?;
            sizes.iter().for_each(|(name, value)| feed.set_size(name, *value));
            feed.assume_hints()?;
            symfuse::explain(&graph, &options, &Target::typical(arch)?, &feed.sizes()?)
        };
        interruptible(py, None, explain).map(Report::from)
    }

    #[staticmethod]
    fn load_ron(py: Python<'_>, path: PathBuf) -> PyResult<(Graph, Weights)> {
        interruptible(py, None, || files::load_graph(path)).map(|(graph, weights)| loaded(graph, weights))
    }

    #[staticmethod]
    fn load_onnx(py: Python<'_>, path: PathBuf, dtype: Option<&str>, sizes: Sizes) -> PyResult<(Graph, Weights)> {
        let mut options = onnx::Options::default();
        (options.dtype, options.sizes) = (dtype.map(str::parse).transpose().or_raise()?, sizes);
        interruptible(py, None, move || onnx::load_with(path, &options)).map(|model| loaded(model.graph, model.weights))
    }

    fn save(&self, py: Python<'_>, path: PathBuf, weights: Weights) -> PyResult<()> {
        let graph = self.0.to_graph();
        interruptible(py, None, move || files::save_graph(path, &graph, &owned(weights)?))
    }

    /// Each of `targets` is an architecture such as `sm_90`, or a device.
    fn build(
        &self,
        py: Python<'_>,
        path: PathBuf,
        targets: Vec<String>,
        bounds: BTreeMap<String, Vec<u64>>,
        options: &str,
        weights: Weights,
    ) -> PyResult<()> {
        let (graph, options) = (self.0.to_graph(), options_from(options)?);
        let add = |build: Build, target: &String| match target.strip_prefix("sm_").map(str::parse) {
            Some(Ok(arch)) => build.arch(arch),
            _ => build.device(&target.parse()?),
        };
        interruptible(py, None, move || {
            targets.iter().try_fold(Build::new(&graph, &options, bounds)?, add)?.write(path, &owned(weights)?)
        })
    }
}

fn owned(weights: Weights) -> symfuse::Result<files::Tensors> {
    weights.into_iter().map(|(name, array)| Ok((name, array.owned_copy()?))).collect()
}

fn loaded(graph: symfuse::Graph, weights: files::Tensors) -> (Graph, Weights) {
    (Graph(graph.into()), weights.into_iter().map(|(name, array)| (name, Array::shared(array))).collect())
}

fn location((file, line): (String, u32)) -> Location {
    let mut location = Location::named(&file);
    (location.line, location.column) = (line, 1);
    location
}

fn arguments<'a>(fields: &'a Fields<'_>) -> PyResult<Vec<(&'a str, Argument)>> {
    fields.iter().map(|(name, value)| Ok((name.as_str(), argument(value)?))).collect()
}

fn argument(value: &Bound<'_, PyAny>) -> PyResult<Argument> {
    Ok(if value.is_none() {
        Argument::None
    } else if let Ok(tensor) = value.cast::<Tensor>() {
        tensor.get().0.clone().into()
    } else if let Ok(size) = value.cast::<Size>() {
        Argument::Size(size.get().0.clone())
    } else if let Ok(array) = value.cast::<Array>() {
        Argument::Array(array.get().owned_copy().or_raise()?)
    } else if value.is_instance_of::<PyBool>() {
        Argument::Number(Number::Bool(value.extract()?))
    } else if value.is_instance_of::<PyInt>() {
        Argument::Number(Number::Int(value.extract()?))
    } else if value.is_instance_of::<PyFloat>() {
        Argument::Number(Number::Float(value.extract()?))
    } else if value.is_instance_of::<PyString>() {
        Argument::Text(value.extract()?)
    } else if value.is_instance_of::<PyList>() || value.is_instance_of::<PyTuple>() {
        Argument::List(value.try_iter()?.map(|item| argument(&item?)).collect::<PyResult<_>>()?)
    } else if let Ok(map) = value.cast::<PyDict>() {
        Argument::Map(map.iter().map(|(name, item)| Ok((name.extract()?, argument(&item)?))).collect::<PyResult<_>>()?)
    } else {
        return Err(PyTypeError::new_err(format!("an operation cannot take a {}", value.get_type().name()?)));
    })
}
