//! A model's inputs and initialisers, and the names of their axes.

use std::collections::{BTreeMap, BTreeSet};

use symfuse_compiler::array::Array;
use symfuse_compiler::dtype::DType;
use symfuse_compiler::error::{Error, Result};
use symfuse_compiler::graph::{Dim, Graph};
use symfuse_compiler::size::Sizes;

use crate::import::Importer;
use crate::sub_byte::SubByte;
use crate::{data, fold, proto};

/// What converters call an axis that they know no name for, in lower case.
const PLACEHOLDERS: [&str; 6] = ["none", "null", "unk", "unknown", "dynamic", "-1"];

/// An input or an initialiser of the model.
pub enum Source {
    /// Its dtype, its axes, and its value if that is at hand.
    Input(DType, Vec<Axis>, Option<Array>),
    /// Its elements, and the same as they are stored: narrowed, if they are to be.
    Initializer(Array, Array),
    /// An initialiser of narrow elements: their type, its shape and its bytes.
    Packed(SubByte, Vec<usize>, Array),
}

pub enum Axis {
    Fixed(u64),
    Dynamic(String),
}

impl<'a> Importer<'a> {
    pub fn sources(&self, graph: &'a proto::Graph) -> Result<Vec<(&'a str, Source)>> {
        if !graph.sparse_initializers.is_empty() {
            return Err(Error::new("sparse initialisers are not supported"));
        }
        // An initialiser that is listed as an input too is a default. The input may be given in any shape that it allows.
        let inputs: BTreeSet<_> = graph.inputs.iter().map(|input| &input.name).collect();
        let is_reshaped = |tensor: &proto::Tensor| {
            let given = self.options.inputs.get(&tensor.name).filter(|_| inputs.contains(&tensor.name));
            given
                .is_some_and(|given| !given.shape().iter().map(|&extent| extent as i64).eq(tensor.dims.iter().copied()))
        };
        let initializers: Vec<_> = graph.initializers.iter().filter(|tensor| !is_reshaped(tensor)).collect();
        let stored: BTreeSet<_> = initializers.iter().map(|tensor| &tensor.name).collect();
        let mut sources = Vec::new();
        for input in graph.inputs.iter().filter(|input| !stored.contains(&input.name)) {
            sources.push((&*input.name, self.input(input).map_err(|error| data::about("input", &input.name, error))?));
        }
        self.separate_axes(&mut sources);
        for tensor in initializers {
            if let Some(narrow) = SubByte::of(tensor.data_type.into()) {
                let (shape, bytes) = data::packed(tensor, narrow, self.external)?;
                sources.push((&tensor.name, Source::Packed(narrow, shape, bytes)));
                continue;
            }
            let mut array = data::array(tensor, self.external)?;
            // A large one is a weight, which the run can replace.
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

    /// Gives an axis a name of its own if the one that it shares with an earlier axis does not mean that they are equal:
    /// it is a placeholder, or the inputs at hand show otherwise.
    fn separate_axes(&self, sources: &mut [(&str, Source)]) {
        let mut first_extents = BTreeMap::new();
        for (input, source) in sources {
            let Source::Input(_, axes, given) = source else { continue };
            for (at, axis) in axes.iter_mut().enumerate() {
                let Axis::Dynamic(name) = axis else { continue };
                let extent = given.as_ref().and_then(|given| given.shape().get(at).copied());
                if let Some(first) = first_extents.get(name).filter(|_| !self.options.sizes.contains_key(name)) {
                    let differs = extent.zip(*first).is_some_and(|(own, first)| own != first);
                    if differs || PLACEHOLDERS.contains(&&*name.to_lowercase()) {
                        *name = format!("{input}_{at}");
                    }
                }
                let first = first_extents.entry(name.clone()).or_insert(None);
                *first = first.or(extent);
            }
        }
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
    pub fn sizes_at_hand(&self, sources: &[(&str, Source)]) -> Result<Sizes> {
        let mut sizes = self.options.sizes.clone();
        let mut names = BTreeSet::new();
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
    pub fn array(&self) -> Option<&Array> {
        match self {
            // One of another type is left for the run to convert or refuse.
            Source::Input(dtype, axes, given) => given.as_ref().filter(|given| {
                let fits = |(axis, &extent)| !matches!(axis, &Axis::Fixed(fixed) if fixed != extent as u64);
                given.dtype() == *dtype && given.shape().len() == axes.len() && axes.iter().zip(given.shape()).all(fits)
            }),
            Source::Initializer(array, _) => Some(array),
            Source::Packed(..) => None,
        }
    }
}

impl Axis {
    pub fn dim<'g>(&self, g: &'g Graph, fixed: &Sizes) -> Dim<'g> {
        match self {
            Axis::Fixed(extent) => g.dim(*extent),
            Axis::Dynamic(name) => fixed.get(name).map_or_else(|| g.size(name), |&extent| g.dim(extent)),
        }
    }
}

/// Whether an initialiser is one of the model's parameters. Exporters store shapes and literals in the same way.
pub fn is_parameter(name: &str, array: &Array) -> bool {
    let learnt = array.len() > 1 || name.ends_with("weight") || name.ends_with("bias");
    array.len() > fold::LIMIT || (array.dtype().is_float() && learnt)
}

/// A small array in `dtype`, unless a value would change by more than a float's rounding.
fn converted(array: &Array, dtype: DType) -> Option<Array> {
    let new = Some(array).filter(|array| array.len() <= fold::LIMIT)?.cast(dtype).ok()?;
    let same = array.scalars().zip(new.scalars()).all(|(old, new)| old.number().to_f64() == new.number().to_f64());
    (same || (dtype.is_float() && array.dtype().is_float())).then_some(new)
}
