//! Graphs made of parts: layers, whose names have a prefix, and calls of other graphs.

use std::collections::HashMap;

use indexmap::IndexMap;

use super::param::Value;
use super::tensor::TensorId;
use super::{Graph, Op, Tensor};
use crate::error::{Error, Location, Result, suggest};
use crate::ir::{Kind, Role, Source};
use crate::size::{Atom, Shape, Size};

/// A graph to [call](Graph::call), and how. A reference to a graph converts to it.
#[derive(Clone, Copy, Debug)]
pub struct Callee<'a> {
    graph: &'a Graph,
    trainable: bool,
}

impl<'a> From<&'a Graph> for Callee<'a> {
    fn from(graph: &'a Graph) -> Callee<'a> {
        Callee { graph, trainable: false }
    }
}

/// What a [call](Graph::call) added to a graph.
#[derive(Clone, Debug)]
pub struct Called<'g> {
    graph: &'g Graph,
    outputs: IndexMap<String, Tensor<'g>>,
    variables: Vec<Tensor<'g>>,
}

impl<'g> Called<'g> {
    /// The output that the callee calls `name`.
    #[track_caller]
    pub fn output(&self, name: &str) -> Tensor<'g> {
        if let Some(output) = self.outputs.get(name) {
            return *output;
        }
        self.graph.fail(unknown("output", name, self.outputs.keys().map(String::as_str).collect()));
        self.graph.placeholder()
    }

    /// The callee's outputs with their names, in order.
    pub fn outputs(&self) -> impl Iterator<Item = (&str, Tensor<'g>)> {
        self.outputs.iter().map(|(name, tensor)| (name.as_str(), *tensor))
    }

    /// The callee's variables, with the weights that were made [trainable](Graph::trainable).
    pub fn variables(&self) -> Vec<Tensor<'g>> {
        self.variables.clone()
    }
}

impl<'g> Graph {
    /// Runs `body` with `name` and a dot before the name of every tensor that it declares or names. So a function that
    /// declares its own variables is a layer that can be used many times. Layers nest.
    ///
    /// ```
    /// # use symfuse_compiler::{dtype::DType::*, graph::{Graph, Tensor}};
    /// fn dense(x: Tensor<'_>, units: usize) -> Tensor<'_> {
    ///     x.linear(x.graph().variable("w", F32, (units, x.dim(-1))), None)
    /// }
    ///
    /// let g = Graph::new();
    /// let x = g.input("x", F32, [32, 784]);
    /// let h = g.layer("hidden", || dense(x, 128)).relu();
    /// g.output("y", g.layer("head", || dense(h, 10)));
    /// assert!(g.to_ron()?.contains(r#""head.w": Variable"#));
    /// # Ok::<(), symfuse_compiler::error::Error>(())
    /// ```
    pub fn layer<R>(&self, name: impl AsRef<str>, body: impl FnOnce() -> R) -> R {
        let inner = format!("{}{}.", self.state.borrow().prefix, name.as_ref());
        let outer = std::mem::replace(&mut self.state.borrow_mut().prefix, inner);
        let result = body();
        self.state.borrow_mut().prefix = outer;
        result
    }

    /// As [`layer`](Self::layer), for a network that is applied more than once with the same parameters. What `body` declares
    /// again, with the same name and type, is the tensor that it declared before.
    ///
    /// ```
    /// # use symfuse_compiler::{dtype::DType::*, graph::{Graph, Tensor}};
    /// let g = Graph::new();
    /// let [a, b] = ["a", "b"].map(|name| {
    ///     let x = g.input(name, F32, [32, 784]);
    ///     g.shared("encoder", || x.linear(g.variable("w", F32, [64, 784]), None))
    /// });
    /// g.output("similarity", (a * b).sum(-1));
    /// assert_eq!(g.variables().len(), 1);
    /// ```
    pub fn shared<R>(&self, name: impl AsRef<str>, body: impl FnOnce() -> R) -> R {
        let outer = std::mem::replace(&mut self.state.borrow_mut().shares, true);
        let result = self.layer(name, body);
        self.state.borrow_mut().shares = outer;
        result
    }

    /// This graph as one to [`call`](Self::call), with its floating-point weights as variables.
    pub fn trainable(&self) -> Callee<'_> {
        Callee { graph: self, trainable: true }
    }

    /// Adds the operations of another graph, such as one loaded from a file, with `tensors` for its inputs.
    ///
    /// The callee's sizes take their values from the shapes of those tensors. Its variables and weights become this
    /// graph's unless `tensors` has them too, as do inputs with a default and sizes that no shape decides. Inside a
    /// [`layer`](Self::layer) their names get its prefix. Two calls of one graph with one prefix share them.
    ///
    /// ```
    /// # use symfuse_compiler::{dtype::DType::*, graph::Graph};
    /// let text = r#"(format: 1, outputs: ["y"], nodes: {
    ///     "x": Input(F32, ["batch", 4]), "w": Weight(F32, [2, 4]), "y": Linear("x", "w"),
    /// })"#;
    /// let encoder = Graph::from_ron(text, "encoder.ron")?;
    ///
    /// let g = Graph::new();
    /// let images = g.input("images", F32, [32, 4]);
    /// let called = g.layer("encoder", || g.call(encoder.trainable(), [("x", images)]));
    /// g.output("features", called.output("y").relu());
    /// assert!(g.to_ron()?.contains(r#""encoder.w": Variable"#));
    /// # Ok::<(), symfuse_compiler::error::Error>(())
    /// ```
    #[track_caller]
    pub fn call<'a>(
        &'g self,
        callee: impl Into<Callee<'a>>,
        tensors: impl IntoIterator<Item = (&'a str, Tensor<'g>)>,
    ) -> Called<'g> {
        let Callee { graph, trainable } = callee.into();
        let tensors = Vec::from_iter(tensors);
        let location = Location::caller();
        // A copy, as a graph may call itself.
        let called = self.check().and_then(|()| self.try_call(&graph.clone(), trainable, &tensors, &location));
        match called {
            Ok(called) => called,
            Err(error) => {
                self.fail(error);
                Called { graph: self, outputs: IndexMap::new(), variables: Vec::new() }
            }
        }
    }

    fn try_call(
        &'g self,
        callee: &Graph,
        trainable: bool,
        tensors: &[(&str, Tensor<'g>)],
        location: &Location,
    ) -> Result<Called<'g>> {
        callee.check()?;
        let interface = callee.state.borrow().core.interface.clone();
        let source = |name: &str| interface.sources.iter().find(|source| source.name == name);
        let mut given = IndexMap::new();
        for &(name, tensor) in tensors {
            let names = || interface.sources.iter().map(|source| source.name.as_str()).collect();
            let Source { ty, .. } = source(name).ok_or_else(|| unknown("input", name, names()))?;
            self.node_of(tensor.id_in(self)).and(self.require_in_scope(tensor.id))?;
            if tensor.dtype() != ty.dtype {
                let error = Error::new(format!("{name:?} must be {ty}, but is {tensor:?}"));
                return Err(error.help(format!("`cast` it to {:?}", ty.dtype)));
            }
            if given.insert(name, (ty.shape.clone(), tensor)).is_some() {
                return Err(Error::new(format!("{name:?} is given twice")));
            }
        }
        let is_missing = |it: &&Source| it.role == Role::Input && it.init.is_none() && !given.contains_key(&*it.name);
        if let Some(Source { name, ty, .. }) = interface.sources.iter().find(is_missing) {
            return Err(Error::new(format!("the call needs the input {name:?}")).help(format!("give it a {ty}")));
        }

        // The mesh is the whole program's.
        let axes = interface.symbols.iter().filter(|symbol| symbol.ranks.is_some());
        let mut sizes = HashMap::from_iter(axes.map(|axis| (axis.name.clone(), self.size(&axis.name).into())));
        bind_sizes(&mut sizes, given.values().map(|(shape, tensor)| (shape, tensor.extents())));
        let prefix = self.state.borrow().prefix.clone();
        for symbol in &interface.symbols {
            sizes.entry(symbol.name.clone()).or_insert_with(|| {
                let name = format!("{prefix}{}", symbol.name);
                // Each call measures its own.
                let name = if symbol.measured_by.is_some() { self.state.borrow().unused_size(&name) } else { name };
                let size = self.size(name);
                symbol.hint.map_or(size, |hint| size.hint(hint)).into()
            });
        }
        let given = given.into_iter().map(|(name, (shape, tensor))| {
            let shape = shape.iter().map(|size| substitute(size, &sizes)).collect();
            Ok((name, self.fit_shape(tensor, &shape, name, location)?))
        });
        let given = given.collect::<Result<HashMap<_, _>>>()?;

        let mut variables = Vec::new();
        let moved = self.replay(callee, |mut op, args, origin| {
            let resized = |leaf: &Value| {
                Ok(if let Value::Size(size) = leaf { Value::Size(substitute(size, &sizes)) } else { leaf.clone() })
            };
            let args = args.iter().map(|arg| arg.map_leaves(&mut &resized)).collect::<Result<Vec<_>>>()?;
            let declared =
                if let (true, [Value::Text(name), ..]) = (op.is_source(), &args[..]) { source(name) } else { None };
            let Some(Source { name, role, ty, .. }) = declared else {
                return self.apply_for(op, args, &origin.location, location);
            };
            if let Some(tensor) = given.get(name.as_str()) {
                return Ok(vec![*tensor]);
            }
            if trainable && *role == Role::Weight && ty.dtype.is_float() {
                op = Op::named("Variable").unwrap_or(op);
            }
            let shape = ty.shape.iter().map(|size| substitute(size, &sizes)).collect();
            let results = match self.declared(op, &format!("{prefix}{name}"), &origin.location) {
                Some(shared) if shared.extents() == shape => vec![shared],
                _ => self.apply_for(op, args, &origin.location, location)?,
            };
            variables.extend(results.iter().filter(|_| op.name == "Variable"));
            Ok(results)
        })?;

        let tensor = |id: &TensorId| Tensor { graph: self, id: moved[id] };
        // `Squeeze` of all axes asks which sizes are the number 1, and a named size may have become that.
        if let Some(id) = moved.keys().filter(|&&id| Tensor { graph: callee, id }.rank() != tensor(&id).rank()).min() {
            let origin = callee.state.borrow().tensors[id.index()].origin;
            let error = Error::new(format!("at the sizes of the call at {location}, this has another number of axes"));
            return Err(error.help("name the axes").at(&interface.origins[origin.index()].location));
        }
        let outputs = callee.state.borrow().outputs.iter().map(|(name, id)| (name.clone(), tensor(id))).collect();
        Ok(Called { graph: self, outputs, variables })
    }

    /// Applies an operation that is written at `location`, in a graph that is called at `call`.
    fn apply_for(
        &'g self,
        op: &'static Op,
        args: Vec<Value>,
        location: &Location,
        call: &Location,
    ) -> Result<Vec<Tensor<'g>>> {
        let results = self.apply(op, args, Some(location.clone()));
        if let Some(mistake) = &mut self.state.borrow_mut().mistake {
            mistake.message = format!("in the call at {call}: {}", mistake.message);
        }
        self.check().map(|()| results)
    }

    /// The source called `name`, if `op` at `location` has declared it here already.
    fn declared(&'g self, op: &Op, name: &str, location: &Location) -> Option<Tensor<'g>> {
        let state = self.state.borrow();
        state.source_names.get(name)?;
        let interface = &state.core.interface;
        let core = &state.core;
        let origin = interface.sources.iter().find(|source| source.name == name)?.origin.index();
        let entry = state.log.get(origin).filter(|entry| entry.op.name == op.name)?;
        let id = *entry.results.first()?;
        let is_source = matches!(core[state.tensors[id.index()].node].kind, Kind::Source(..));
        (is_source && interface.origins[origin].location == *location).then_some(Tensor { graph: self, id })
    }

    /// `tensor`, which is given for `name` at `location`, with its shape spelled as `shape`.
    pub(super) fn fit_shape(
        &'g self,
        tensor: Tensor<'g>,
        shape: &Shape,
        name: &str,
        location: &Location,
    ) -> Result<Tensor<'g>> {
        let own = tensor.extents();
        if own == *shape {
            return Ok(tensor);
        }
        let expect = Op::named("ExpectShape").ok_or_else(|| Error::internal("ExpectShape is not an operation"))?;
        let sizes = Value::List(shape.iter().cloned().map(Value::Size).collect());
        let args = vec![Value::Tensor(tensor.id), sizes, Value::Text(format!("`{name}`"))];
        let fitted = self.apply(expect, args, Some(location.clone())).pop();
        self.check().map(|()| fitted.unwrap_or(tensor))
    }
}

/// `size` with the values in `sizes` for its names.
pub(super) fn substitute(size: &Size, sizes: &HashMap<String, Size>) -> Size {
    size.substitute(&|leaf| if let Atom::Symbol(name) = leaf { sizes.get(&**name).cloned() } else { None })
}

/// Adds to `sizes` the names that pairs of a wanted and an actual shape decide. The caller checks that they agree.
pub(super) fn bind_sizes<'a>(sizes: &mut HashMap<String, Size>, shapes: impl Iterator<Item = (&'a Shape, Shape)>) {
    let mut axes: Vec<_> = shapes.flat_map(|(wanted, actual)| wanted.iter().zip(actual.to_vec())).collect();
    // Plain names go first, and of those the ones that become numbers.
    axes.sort_by_key(|(wanted, actual)| (wanted.as_atom().is_none(), actual.as_constant().is_none()));
    // The one name in `wanted` that has no value, if `wanted` is `step * name + rest` with a positive step.
    let solve = |wanted: &Size, actual: &Size, sizes: &HashMap<String, Size>| {
        let open: Vec<_> = wanted.symbols().into_iter().filter(|name| !sizes.contains_key(&**name)).collect();
        let [name] = &open[..] else { return None };
        let at = |value: i64| wanted.substitute(&|leaf| (*leaf == Atom::Symbol(name.clone())).then(|| value.into()));
        let rest = at(0);
        let step = at(1) - at(0);
        let is_linear = &step * Size::symbol(name) + &rest == *wanted && step.is_nonnegative() && step != 0;
        is_linear.then(|| (name.to_string(), (actual - substitute(&rest, sizes)).floor_div(&substitute(&step, sizes))))
    };
    while let Some((name, value)) = axes.iter().find_map(|(wanted, actual)| solve(wanted, actual, sizes)) {
        sizes.insert(name, value);
    }
}

fn unknown(what: &str, name: &str, known: Vec<&str>) -> Error {
    let help = suggest(name, known.iter().copied()).unwrap_or_else(|| format!("it has {known:?}"));
    Error::new(format!("the called graph has no {what} {name:?}")).help(help)
}
