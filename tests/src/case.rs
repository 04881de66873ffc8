//! A graph with its data, and what is expected of it.

use std::cell::RefCell;
use std::ops::Deref;
use std::panic::Location;

use anyhow::{Context, Result, bail, ensure};
use symfuse::prelude::*;
use symfuse::{Error, FaultKind, Feed, Number, Shape, Target};

use crate::compare::{Closeness, elementwise};
use crate::suite::{Runner, assemble};

/// How the values that a case spells out reach its graph.
#[derive(Clone, Copy)]
pub enum Data {
    Inputs,
    Constants,
}

/// What a case is written with. It has all of [`Graph`]'s methods too.
pub struct Case<'g> {
    graph: &'g Graph,
    data: Data,
    script: RefCell<Script>,
}

#[derive(Default)]
struct Script {
    names: usize,
    inputs: Vec<(String, Array)>,
    /// Outputs, with their elements if the case gives them, and otherwise to be compared with `cpu`'s.
    elements: Vec<(String, Option<Array>, Closeness)>,
    checked: bool,
    fault: Option<(i64, i64)>,
    launches: Option<usize>,
    runs: Vec<Sizes>,
    options: Options,
}

impl<'g> Case<'g> {
    /// A tensor of these values, converted to `dtype`.
    #[track_caller]
    pub fn data<T: Into<Number>>(
        &self,
        dtype: DType,
        shape: &[usize],
        values: impl IntoIterator<Item = T>,
    ) -> Tensor<'g> {
        let array = array(dtype, shape, values);
        let Data::Inputs = self.data else { return self.graph.constant(array) };
        let name = self.name();
        self.script.borrow_mut().inputs.push((name.clone(), array));
        self.graph.input(name, dtype, shape)
    }

    /// As [`Case::data`], with one axis.
    #[track_caller]
    pub fn list<T: Into<Number>, const N: usize>(&self, dtype: DType, values: [T; N]) -> Tensor<'g> {
        self.data(dtype, &[N], values)
    }

    /// As [`Case::data`], with one value everywhere.
    #[track_caller]
    pub fn filled(&self, dtype: DType, shape: &[usize], value: impl Into<Number>) -> Tensor<'g> {
        self.data(dtype, shape, vec![value.into(); shape.iter().product()])
    }

    /// An input of random data.
    #[track_caller]
    pub fn random(&self, dtype: DType, shape: impl Into<Shape>) -> Tensor<'g> {
        self.graph.input(self.name(), dtype, shape)
    }

    /// A `bf16` weight of small random values, which the length of its name seeds.
    #[track_caller]
    pub fn random_weight(&self, name: &str, shape: impl Into<Shape>) -> Tensor<'g> {
        self.graph.weight(name, BF16, shape).init(Init::Normal { mean: 0.0, std: 0.1, seed: name.len() as u64 })
    }

    /// Expects exactly these elements, converted to the tensor's dtype.
    #[track_caller]
    pub fn equals<T: Into<Number>>(&self, tensor: Tensor<'g>, values: impl IntoIterator<Item = T>) {
        self.expect(tensor, Some(Vec::from_iter(values.into_iter().map(Into::into))), Closeness::Exact);
    }

    /// Expects these elements, each within a few units of its last place.
    #[track_caller]
    pub fn near<T: Into<Number>>(&self, tensor: Tensor<'g>, values: impl IntoIterator<Item = T>) {
        self.expect(tensor, Some(Vec::from_iter(values.into_iter().map(Into::into))), Closeness::Near);
    }

    /// Expects each element to be that of `cpu`.
    #[track_caller]
    pub fn as_on_cpu(&self, tensor: Tensor<'g>, closeness: Closeness) {
        self.expect(tensor, None, closeness);
    }

    /// Expects `symfuse::check` to pass, on this and every other result.
    #[track_caller]
    pub fn is_right(&self, tensor: Tensor<'g>) {
        self.graph.output(self.name(), tensor);
        self.script.borrow_mut().checked = true;
    }

    /// Expects the run to report that `index` is out of range for an axis of `size`.
    #[track_caller]
    pub fn faults(&self, tensor: Tensor<'g>, index: i64, size: i64) {
        self.graph.output(self.name(), tensor);
        self.script.borrow_mut().fault = Some((index, size));
    }

    /// Expects the plan for an H100 to have this many launches.
    pub fn launches(&self, count: usize) {
        self.script.borrow_mut().launches = Some(count);
    }

    /// Adds a run at these sizes. With none, there is one at the hints.
    pub fn at<const N: usize>(&self, sizes: [(&str, u64); N]) {
        self.script.borrow_mut().runs.push(sizes.map(|(name, value)| (name.to_owned(), value)).into());
    }

    /// Changes the compiler's options.
    pub fn options(&self, change: impl FnOnce(&mut Options)) {
        change(&mut self.script.borrow_mut().options);
    }

    #[track_caller]
    fn expect(&self, tensor: Tensor<'g>, values: Option<Vec<Number>>, closeness: Closeness) {
        let name = self.name();
        self.graph.output(&name, tensor);
        let values = values.map(|values| array(tensor.dtype(), &[values.len()], values));
        self.script.borrow_mut().elements.push((name, values, closeness));
    }

    /// A new name that leads back to the case's line.
    #[track_caller]
    fn name(&self) -> String {
        let names = &mut self.script.borrow_mut().names;
        *names += 1;
        format!("#{names} on line {}", Location::caller().line())
    }

    pub fn run(runner: &Runner, data: Data, build: &dyn Fn(&Case<'_>)) -> Result<()> {
        let graph = Graph::new();
        let case = Case { graph: &graph, data, script: RefCell::default() };
        build(&case);
        let mut script = case.script.take();
        if script.runs.is_empty() {
            script.runs.push(Sizes::new());
        }
        script
            .runs
            .iter()
            .try_for_each(|sizes| script.run(runner, &graph, sizes).with_context(|| format!("at {sizes:?}")))
    }
}

impl Deref for Case<'_> {
    type Target = Graph;

    fn deref(&self) -> &Graph {
        self.graph
    }
}

impl Script {
    fn run(&self, runner: &Runner, graph: &Graph, sizes: &Sizes) -> Result<()> {
        if let Some(expected) = self.launches {
            let plan = symfuse::explain(graph, &self.options, &Target::typical(90)?, sizes)?;
            ensure!(plan.launches == expected, "expected {expected} launches:\n{plan}");
        }
        let Runner::Device(device) = runner else { return assemble(graph, &self.options, sizes) };

        let mut feed = Feed::new(graph)?;
        sizes.iter().for_each(|(name, &value)| feed.set_size(name, value));
        self.inputs.iter().try_for_each(|(name, array)| feed.set(name, array.clone()))?;
        feed.randomize(0)?;
        let outputs =
            |device: &Device| -> symfuse::Result<Outputs> { feed.run(&mut device.compile_with(graph, &self.options)?) };

        if let Some((index, size)) = self.fault {
            return match outputs(device) {
                Err(Error::Fault(fault)) if fault.kind == (FaultKind::IndexOutOfRange { index, size }) => Ok(()),
                other => bail!("expected index {index} to be out of range for {size}, but got {other:?}"),
            };
        }
        if self.checked {
            let checked = symfuse::check(device, &self.options, &feed)?;
            ensure!(checked.passed(), "{checked}");
        }
        if !self.elements.is_empty() {
            let got = outputs(device)?;
            let on_cpu = self.elements.iter().any(|(_, values, _)| values.is_none());
            let on_cpu = on_cpu.then(|| outputs(&Device::cpu())).transpose()?;
            let wrong = self.elements.iter().filter_map(|(name, values, closeness)| {
                let expected = values.as_ref().or(on_cpu.as_ref().map(|outputs| &outputs[name]))?;
                elementwise(&got[name], expected, *closeness).err().map(|error| format!("{name}: {error}"))
            });
            let wrong: Vec<_> = wrong.collect();
            ensure!(wrong.is_empty(), "{}", wrong.join("\n"));
        }
        Ok(())
    }
}

#[track_caller]
fn array<T: Into<Number>>(dtype: DType, shape: &[usize], values: impl IntoIterator<Item = T>) -> Array {
    Array::from_numbers(dtype, shape, values).expect("a case's values fill their shape")
}
