//! Tensors that come from outside, and updates to them.

use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::graph::op::operations;
use crate::graph::param::{Name, Param, Value};
use crate::graph::{Graph, Tensor};
use crate::ir::{Init, Kind, Role, Source, SourceId, Type};
use crate::size::Shape;

/// The half-open range of a source's random data.
type Range = Option<(f64, f64)>;

operations! {
    impl Graph {
        /// A tensor that comes with each run, unless it has a `default`. Random data for it is drawn from `range`,
        /// such as `(0, 10)`. In Rust, `g.input(name, dtype, shape).default(value).range(low, high)`.
        Input: fn new_input(
            g, name: Name, dtype: DType, shape: Shape, default: Option<Init> = None, range: Range = None,
        ) {
            declare(g, name, Role::Input, Type { dtype, shape }, default, range)
        }

        /// A tensor that stays on the device between runs, which may update it. It starts as `init` unless a value is
        /// supplied. In Rust, `g.variable(name, dtype, shape).init(init)`.
        Variable: fn new_variable(
            g, name: Name, dtype: DType, shape: Shape, init: Option<Init> = None, range: Range = None,
        ) {
            declare(g, name, Role::Variable, Type { dtype, shape }, init, range)
        }

        /// A tensor that is bound once and never changes. It is `init` unless a value is supplied. In Rust,
        /// `g.weight(name, dtype, shape).init(init)`.
        Weight: fn new_weight(
            g, name: Name, dtype: DType, shape: Shape, init: Option<Init> = None, range: Range = None,
        ) {
            declare(g, name, Role::Weight, Type { dtype, shape }, init, range)
        }

        /// Gives `variable` a new value at the end of each run, after every read of the old one. It has no result.
        Update: pub fn update(g, variable: Tensor<'g>, value: Tensor<'g>) -> () {
            let Some((id, Source { name, role: Role::Variable, ty, .. })) = variable.source() else {
                return Err(Error::new("only a variable can be updated").help("declare the tensor as a variable"));
            };
            let mismatch = || Error::new(format!("cannot update {name:?}, which is {ty}, with {value:?}"));
            if value.dtype() != ty.dtype {
                return Err(mismatch().help(format!("`cast` the value to {:?}", ty.dtype)));
            }
            let value = value.conform(&ty.shape, || mismatch().help("`reshape` or `broadcast_to` the value"))?;
            let is_sharded = g.state.borrow().core.interface.sharded.contains_key(&id);
            let value = if is_sharded { value } else { value.averaged(&format!("the update of {name:?}"))? };
            let node = g.node_of(value.id)?;
            let updates = &mut g.state.borrow_mut().core.updates;
            if updates.iter().any(|(updated, _)| *updated == id) {
                let help = "combine the two into one update, or give an optimiser the `variables` that it trains";
                return Err(Error::new(format!("{name:?} is updated twice")).help(help));
            }
            updates.push((id, node));
            Ok(())
        }
    }
}

fn declare(g: &Graph, Name(name): Name, role: Role, ty: Type, init: Option<Init>, range: Range) -> Result<Tensor<'_>> {
    let mut state = g.state.borrow_mut();
    if !state.source_names.insert(name.clone()) {
        return Err(Error::new(format!("two inputs, variables or weights are called {name:?}"))
            .help("rename one, or to use one tensor twice, declare it in a `Graph::shared` layer or one of `nn`"));
    }
    let id = SourceId::new(state.core.interface.sources.len());
    let origin = state.origin();
    let source = Source { name, role, ty: ty.clone(), init, range, origin };
    check(&source)?;
    state.core.interface.sources.push(source);
    drop(state);
    Ok(g.node(Kind::Source(id, ty), &[]))
}

/// Refuses distributions that nothing can be drawn from.
fn check(source: &Source) -> Result<()> {
    let refuse = |what: String, help: &str| Err(Error::new(format!("{:?} cannot be {what}", source.name)).help(help));
    let uniform = if let Some(Init::Uniform { low, high, .. }) = source.init { Some((low, high)) } else { None };
    for (low, high) in [source.range, uniform].into_iter().flatten() {
        if !(low < high && (high - low).is_finite()) {
            return refuse(format!("drawn from {low}..{high}"), "give two finite numbers, the lower first");
        }
    }
    let fits = |value: f64| crate::graph::expand::fit(value.into(), source.ty.dtype).map(drop);
    match source.init {
        Some(Init::Normal { mean, std, .. }) if !(mean.is_finite() && std.is_finite() && std >= 0.0) => {
            refuse(format!("normal with mean {mean} and std {std}"), "both must be finite, and std at least 0")
        }
        Some(ref init) if init.gain().is_some_and(|gain| !(gain.is_finite() && gain > 0.0)) => {
            refuse(format!("drawn from {init:?}"), "the gain must be finite and positive")
        }
        Some(ref init) if init.gain().is_some() && (source.ty.shape.len() < 2 || !source.ty.dtype.is_float()) => {
            refuse(format!("drawn from {init:?}"), "that needs floats of the shape [outputs, inputs, kernel..]")
        }
        Some(Init::Uniform { low, high, .. }) => {
            let ends = if source.ty.dtype.real().is_float() { [low, high] } else { [low.floor(), high.ceil() - 1.0] };
            ends.into_iter().try_for_each(fits)
        }
        Some(Init::Full(value)) => fits(value),
        _ => Ok(()),
    }
}

impl Graph {
    /// A tensor that comes with each run.
    ///
    /// A shape is an array such as `[10, 784]`, a tuple that mixes numbers and named sizes such as `(batch, 784)`, or
    /// `()` for a scalar.
    #[track_caller]
    pub fn input(&self, name: impl AsRef<str>, dtype: DType, shape: impl Into<Shape>) -> Tensor<'_> {
        let shape = shape.into();
        if let Some(shared) = self.shared_source(name.as_ref(), Role::Input, dtype, &shape) {
            return shared;
        }
        self.new_input(Name(name.as_ref().into()), dtype, shape, None, None).named(name.as_ref())
    }

    /// A tensor that stays on the device between runs, which may [`update`](Self::update) it.
    #[track_caller]
    pub fn variable(&self, name: impl AsRef<str>, dtype: DType, shape: impl Into<Shape>) -> Tensor<'_> {
        let shape = shape.into();
        if let Some(shared) = self.shared_source(name.as_ref(), Role::Variable, dtype, &shape) {
            return shared;
        }
        self.new_variable(Name(name.as_ref().into()), dtype, shape, None, None).named(name.as_ref())
    }

    /// A tensor that is bound once and never changes.
    #[track_caller]
    pub fn weight(&self, name: impl AsRef<str>, dtype: DType, shape: impl Into<Shape>) -> Tensor<'_> {
        let shape = shape.into();
        if let Some(shared) = self.shared_source(name.as_ref(), Role::Weight, dtype, &shape) {
            return shared;
        }
        self.new_weight(Name(name.as_ref().into()), dtype, shape, None, None).named(name.as_ref())
    }

    /// The inputs, in the order of their declarations.
    pub fn inputs(&self) -> Vec<Tensor<'_>> {
        self.declared_as(Role::Input)
    }

    /// The variables that have been declared so far, in order. An optimiser's state is not among them.
    pub fn variables(&self) -> Vec<Tensor<'_>> {
        self.declared_as(Role::Variable)
    }

    /// Those of the [`variables`](Self::variables) whose names start with `prefix`, such as `"head."`.
    pub fn variables_under(&self, prefix: &str) -> Vec<Tensor<'_>> {
        self.variables().into_iter().filter(|it| it.name().is_some_and(|name| name.starts_with(prefix))).collect()
    }

    /// The weights, in the order of their declarations.
    pub fn weights(&self) -> Vec<Tensor<'_>> {
        self.declared_as(Role::Weight)
    }

    fn declared_as(&self, role: Role) -> Vec<Tensor<'_>> {
        let state = self.state.borrow();
        let entries = state.log.iter().filter(|entry| entry.op.is_source());
        let tensors = entries.flat_map(|entry| &entry.results).map(|&id| Tensor { graph: self, id });
        tensors.filter(|tensor| tensor.source().is_some_and(|(_, source)| source.role == role)).collect()
    }

    /// In a [shared](Self::shared) layer, the source that has been declared just so before.
    fn shared_source(&self, name: &str, role: Role, dtype: DType, shape: &Shape) -> Option<Tensor<'_>> {
        let name = {
            let state = self.state.borrow();
            Some(format!("{}{name}", state.prefix)).filter(|name| state.shares && state.source_names.contains(name))?
        };
        let is_alike = |tensor: &Tensor<'_>| tensor.dtype() == dtype && tensor.extents() == *shape;
        self.declared_as(role).into_iter().find(|tensor| tensor.name().as_ref() == Some(&name)).filter(is_alike)
    }
}

impl<'g> Tensor<'g> {
    /// Sets the value that an input, variable or weight has when none is supplied.
    #[track_caller]
    pub fn init(self, init: Init) -> Tensor<'g> {
        self.amend(|source| source.init = Some(init))
    }

    /// Sets the number that fills an input, variable or weight when no value is supplied.
    #[track_caller]
    pub fn default(self, value: impl Into<f64>) -> Tensor<'g> {
        self.init(Init::Full(value.into()))
    }

    /// Sets the range `low..high` of the random data that stands in for an input, variable or weight.
    #[track_caller]
    pub fn range(self, low: impl Into<f64>, high: impl Into<f64>) -> Tensor<'g> {
        self.amend(|source| source.range = Some((low.into(), high.into())))
    }

    /// Changes the declaration of a source, in the interface and in the log.
    #[track_caller]
    fn amend(self, change: impl FnOnce(&mut Source)) -> Tensor<'g> {
        let g = self.graph;
        let Some((id, mut source)) = self.source() else {
            g.fail(Error::new("only an input, a variable or a weight can have an initial value or a range"));
            return self;
        };
        change(&mut source);
        if let Err(error) = check(&source) {
            g.fail(error);
        }
        let logged: [Value; 2] = [source.init.clone().into_value(g), source.range.into_value(g)];
        let mut state = g.state.borrow_mut();
        // A source that an expansion declared has no entry of its own.
        let entry = state.log.get_mut(source.origin.index()).filter(|entry| entry.op.is_source());
        if let Some([.., init, range]) = entry.map(|entry| &mut entry.args[..]) {
            [*init, *range] = logged;
        }
        state.core.interface.sources[id.index()] = source;
        self
    }

    /// The source that this tensor is, if it is one.
    pub(super) fn source(self) -> Option<(SourceId, Source)> {
        let node = self.graph.node_of(self.id).ok()?;
        let core = &self.graph.state.borrow().core;
        if let Kind::Source(id, _) = core[node].kind { Some((id, core.interface[id].clone())) } else { None }
    }
}
