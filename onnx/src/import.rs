//! A model's inputs, weights and outputs, and the attempts at importing what lies between them.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::mem::discriminant;

use symfuse_compiler::array::Array;
use symfuse_compiler::dtype::DType;
use symfuse_compiler::error::{Error, Location, Result};
use symfuse_compiler::graph::{Dim, Graph};
use symfuse_compiler::size::Sizes;

use crate::known::Known;
use crate::scope::Scope;
use crate::value::{Cause, Form, Lineage, Value};
use crate::{External, Model, Options, data, fold, proto};

pub struct Importer<'a> {
    pub file: &'a str,
    pub model: &'a proto::Model,
    pub external: External<'a>,
    /// The dtype of the products, if they are narrowed.
    pub half: Option<DType>,
    options: &'a Options,
    /// The causes that could be removed, since a value for them is at hand.
    removable: BTreeSet<Cause>,
    /// The causes that earlier attempts stopped at, and this one removes.
    pub removed: BTreeSet<Cause>,
    /// The causes that this attempt stopped at.
    wanted: RefCell<BTreeSet<Cause>>,
    pub lineage: Lineage,
    /// How many nodes of functions and subgraphs this attempt has come to.
    pub copied: Cell<usize>,
    weights: RefCell<BTreeMap<String, Array>>,
}

/// An input or an initialiser of the model.
enum Source {
    /// Its dtype, its axes, and its value if that is at hand.
    Input(DType, Vec<Axis>, Option<Array>),
    /// Its elements, and the same as they are stored: narrowed, if they are to be.
    Initializer(Array, Array),
}

enum Axis {
    Fixed(u64),
    Dynamic(String),
}

impl<'a> Importer<'a> {
    pub fn new(file: &'a str, model: &'a proto::Model, external: External<'a>, options: &'a Options) -> Result<Self> {
        if let Some(dtype) = options.dtype.filter(|dtype| !dtype.is_half() && *dtype != DType::F32) {
            return Err(Error::new(format!("a model cannot be run in {dtype}")).help("use f16, bf16 or f32"));
        }
        let half = options.dtype.filter(|dtype| dtype.is_half());
        let (removable, removed, wanted, lineage, copied, weights) = Default::default();
        Ok(Importer { file, model, external, half, options, removable, removed, wanted, lineage, copied, weights })
    }

    /// Imports `graph` with as little fixed as will do.
    pub fn import(mut self, graph: &'a proto::Graph) -> Result<Model> {
        let sources = self.sources(graph)?;
        let at_hand = self.sizes_at_hand(&sources)?;
        let small = sources.iter().filter(|(_, source)| source.array().is_some_and(|array| array.len() <= fold::LIMIT));
        self.removable.extend(small.map(|(name, _)| Cause::Source(name.to_string())));
        self.removable.extend(at_hand.keys().cloned().map(Cause::Size));
        loop {
            let mut fixed = at_hand.clone();
            fixed.retain(|name, _| {
                self.options.sizes.contains_key(name) || self.removed.contains(&Cause::Size(name.clone()))
            });
            let g = Graph::new();
            let outcome = self.attempt(&g, graph, &sources, &fixed);
            let (weights, wanted) = (self.weights.take(), self.wanted.take());
            if let Err(error) = outcome {
                // Only the least drastic kind is removed, which may be enough.
                let kind = wanted.first().map(discriminant);
                let wanted = wanted.into_iter().filter(|cause| Some(discriminant(cause)) == kind).collect();
                if !self.can_remove(&wanted) {
                    return Err(error);
                }
                self.removed.extend(wanted);
                (self.lineage, self.copied) = Default::default();
                continue;
            }
            let bound = sources.iter().filter(|(name, source)| match source {
                Source::Input(..) => self.is_bound(name),
                Source::Initializer(..) => self.options.inputs.contains_key(*name) && !weights.contains_key(*name),
            });
            let bound: Vec<_> = bound.map(|(name, _)| name.to_string()).collect();
            // A saved graph keeps what was frozen under its name, so that another value for it can be refused.
            for (name, source) in sources.iter().filter(|(name, _)| !weights.contains_key(*name)) {
                let is_input = graph.inputs.iter().any(|input| input.name == *name);
                let is_default = is_input && matches!(source, Source::Initializer(..));
                let is_frozen = is_default || self.is_bound(name) || bound.iter().any(|it| it == name);
                if let Some(array) = source.array().filter(|_| is_frozen) {
                    g.constant(array.clone()).named(*name);
                }
            }
            g.blame(None);
            return Ok(Model { graph: g, weights, bound, fixed, external_files: BTreeSet::new() });
        }
    }

    /// Whether another attempt could do without all of `causes`.
    pub fn can_remove(&self, causes: &BTreeSet<Cause>) -> bool {
        let can = |cause| matches!(cause, &Cause::Loop(_)) || self.removable.contains(cause);
        !causes.is_empty() && causes.iter().all(|cause| can(cause) && !self.removed.contains(cause))
    }

    /// The error for `what`, which has to be known and is not. The next attempt removes the `causes`, if it can.
    pub fn unknown(&self, causes: BTreeSet<Cause>, what: &str) -> Error {
        let names = |pick: fn(&Cause) -> Option<&String>| causes.iter().filter_map(pick).collect::<Vec<_>>();
        let mut inputs = names(|cause| if let Cause::Source(name) = cause { Some(name) } else { None });
        inputs.retain(|name| !self.weights.borrow().contains_key(*name));
        let sizes = names(|cause| if let Cause::Size(name) = cause { Some(name) } else { None });
        let error = |depends: String| Error::new(format!("{what} must be known before the run, but {depends}"));
        let error = match (&inputs[..], &sizes[..]) {
            ([], []) => error(format!("is computed in a loop, or from over {} elements", fold::LIMIT)),
            ([], [size, ..]) => {
                error(format!("depends on the sizes {sizes:?}")).help(format!("fix them, as with `--size {size}=N`"))
            }
            _ => error(format!("depends on the values of {inputs:?}"))
                .help(format!("an input of up to {} elements becomes a constant if it is supplied", fold::LIMIT)),
        };
        self.wanted.replace(causes);
        error
    }

    fn is_bound(&self, source: &str) -> bool {
        self.removed.contains(&Cause::Source(source.into()))
    }

    fn attempt(&self, g: &Graph, graph: &proto::Graph, sources: &[(&str, Source)], fixed: &Sizes) -> Result<()> {
        let mut scope = Scope::new(self, g);
        for (name, source) in sources {
            g.blame(Some(Location::named(&format!("{}, {name:?}", self.file))));
            let value = match (source, source.array()) {
                (_, Some(array)) if self.is_bound(name) => Known::from(array).into(),
                (Source::Initializer(array, _), _) if !is_parameter(name, array) => Known::from(array).into(),
                (Source::Initializer(array, stored), _) => self.weight(g, name, array.dtype(), stored.clone()),
                (Source::Input(dtype, axes, _), _) => {
                    let input = g.input(name, *dtype, axes.iter().map(|axis| axis.dim(g, fixed)).collect::<Vec<_>>());
                    // The range concerns only random data, which for a mask must be ones and zeros to mean anything.
                    if dtype.is_integer() && name.ends_with("mask") { input.range(0, 2) } else { input }.into()
                }
            };
            scope.define(name, self.lineage.record(value, Some(Cause::Source(name.to_string())), &[]));
        }
        scope.run(&graph.nodes)?;
        g.blame(Some(Location::named(self.file)));
        let mut named = BTreeSet::new();
        for output in graph.outputs.iter().filter(|output| named.insert(&output.name)) {
            g.output(&output.name, scope.get(&output.name)?.tensor(g)?);
        }
        g.check()
    }

    /// A new weight that holds `stored` and is `dtype` in the model. It is called `name` unless something else is.
    pub fn weight<'g>(&self, g: &'g Graph, name: &str, dtype: DType, stored: Array) -> Value<'g> {
        let (mut weights, mut name) = (self.weights.borrow_mut(), name.to_owned());
        while weights.contains_key(&name) {
            name.push('\'');
        }
        let tensor = g.weight(&name, stored.dtype(), stored.shape());
        weights.insert(name, stored);
        if tensor.dtype() == dtype { Form::Tensor(tensor) } else { Form::Narrowed(tensor) }.into()
    }

    fn sources(&self, graph: &'a proto::Graph) -> Result<Vec<(&'a str, Source)>> {
        if !graph.sparse_initializers.is_empty() {
            return Err(Error::new("sparse initialisers are not supported"));
        }
        let stored: BTreeSet<_> = graph.initializers.iter().map(|tensor| &tensor.name).collect();
        let mut sources = Vec::new();
        for input in graph.inputs.iter().filter(|input| !stored.contains(&input.name)) {
            sources.push((&*input.name, self.input(input).map_err(|error| data::about("input", &input.name, error))?));
        }
        for tensor in &graph.initializers {
            let mut array = data::array(tensor, self.external)?;
            // One that is listed as an input too is a default. A large one is a weight, which the run can replace.
            if let Some(given) = self.options.inputs.get(&tensor.name).filter(|_| array.len() <= fold::LIMIT) {
                let misfit = format!("{:?} must be {}{:?}", tensor.name, array.dtype(), array.shape());
                let given = converted(given, array.dtype()).filter(|given| given.shape() == array.shape());
                array = given.ok_or(Error::new(misfit))?;
            }
            sources.push((&tensor.name, Source::Initializer(array.clone(), self.narrowed(array)?)));
        }
        Ok(sources)
    }

    fn input(&self, input: &proto::ValueInfo) -> Result<Source> {
        let ty = input.ty.as_ref().and_then(|ty| ty.tensor.as_ref());
        let ty =
            ty.ok_or_else(|| Error::new("it is not a tensor, and sequences, maps and optionals cannot be inputs"))?;
        let given = self.options.inputs.get(&input.name);
        let axis = |(at, dimension): (usize, &proto::Dimension)| match dimension.value.map(u64::try_from) {
            Some(Ok(extent)) => Axis::Fixed(extent),
            _ if dimension.name.is_empty() || dimension.name == "?" => Axis::Dynamic(format!("{}_{at}", input.name)),
            _ => Axis::Dynamic(dimension.name.clone()),
        };
        let axes = match (&ty.shape, given) {
            (Some(shape), _) => shape.dims.iter().enumerate().map(axis).collect(),
            (None, Some(given)) => (0..given.shape().len()).map(|at| axis((at, &Default::default()))).collect(),
            (None, None) => return Err(Error::new("the file does not give its number of axes").help("supply it")),
        };
        let dtype = data::dtype(ty.data_type.into())?;
        Ok(Source::Input(dtype, axes, given.map(|given| converted(given, dtype).unwrap_or(given.clone()))))
    }

    /// `array` in half precision, if it is a matrix or more and nothing in it overflows, as a mask's least float would.
    fn narrowed(&self, array: Array) -> Result<Array> {
        let greatest = if self.half == Some(DType::F16) { 65504.0 } else { 3.38e38 };
        match (self.half, array.as_slice::<f32>()) {
            (Some(half), Ok(values))
                if array.shape().len() >= 2 && values.iter().all(|value| value.abs() <= greatest) =>
            {
                array.cast(half)
            }
            _ => Ok(array),
        }
    }

    /// The values of dynamic axes that the options give, outright or by an input's shape.
    fn sizes_at_hand(&self, sources: &[(&str, Source)]) -> Result<Sizes> {
        let (mut sizes, mut names) = (self.options.sizes.clone(), BTreeSet::new());
        for (_, source) in sources {
            let Source::Input(_, axes, given) = source else { continue };
            for (at, axis) in axes.iter().enumerate() {
                let Axis::Dynamic(name) = axis else { continue };
                names.insert(name);
                if let Some(&extent) = given.as_ref().and_then(|given| given.shape().get(at)) {
                    sizes.entry(name.clone()).or_insert(extent as u64);
                }
            }
        }
        match sizes.keys().find(|name| !names.contains(name)) {
            Some(name) if names.is_empty() => {
                Err(Error::new(format!("there is no size {name:?}: every axis is fixed")))
            }
            Some(name) => {
                Err(Error::new(format!("there is no size {name:?}")).help(format!("the model has {names:?}")))
            }
            None => Ok(sizes),
        }
    }
}

impl Source {
    fn array(&self) -> Option<&Array> {
        match self {
            // One of another type is left for the run to convert or refuse.
            Source::Input(dtype, axes, given) => given.as_ref().filter(|given| {
                let fits = |(axis, &extent)| !matches!(axis, &Axis::Fixed(fixed) if fixed != extent as u64);
                given.dtype() == *dtype && given.shape().len() == axes.len() && axes.iter().zip(given.shape()).all(fits)
            }),
            Source::Initializer(array, _) => Some(array),
        }
    }
}

impl Axis {
    fn dim<'g>(&self, g: &'g Graph, fixed: &Sizes) -> Dim<'g> {
        match self {
            Axis::Fixed(extent) => g.dim(*extent),
            Axis::Dynamic(name) => fixed.get(name).map_or_else(|| g.size(name), |&extent| g.dim(extent)),
        }
    }
}

/// Whether an initialiser is one of the model's parameters. Exporters store shapes and literals in the same way.
fn is_parameter(name: &str, array: &Array) -> bool {
    let learnt = array.len() > 1 || name.ends_with("weight") || name.ends_with("bias");
    array.len() > fold::LIMIT || (array.dtype().is_float() && learnt)
}

/// A small array in `dtype`, unless a value would change by more than a float's rounding.
fn converted(array: &Array, dtype: DType) -> Option<Array> {
    let new = Some(array).filter(|array| array.len() <= fold::LIMIT)?.cast(dtype).ok()?;
    let same = array.scalars().zip(new.scalars()).all(|(old, new)| old.number().to_f64() == new.number().to_f64());
    (same || (dtype.is_float() && array.dtype().is_float())).then_some(new)
}
