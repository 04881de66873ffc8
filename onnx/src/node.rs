//! What an operator's function is given: one node's inputs and attributes. Any that it does not read are refused.

use std::cell::Cell;

use symfuse_compiler::array::Array;
use symfuse_compiler::dtype::DType;
use symfuse_compiler::error::{Error, Location, Result, printable};
use symfuse_compiler::graph::{Dim, Graph, Tensor};
use symfuse_compiler::scalar::Number;
use symfuse_compiler::size::Size;

use crate::data;
use crate::ops::Operator;
use crate::proto::{self, Holds};
use crate::scope::Scope;
use crate::sub_byte::SubByte;
use crate::value::{Cause, Form, Value};

/// Attributes by name.
pub type Attributes<'a> = Vec<(&'a str, &'a proto::Attribute)>;

pub struct Node<'a, 'g> {
    pub g: &'g Graph,
    pub scope: &'a Scope<'a, 'g>,
    pub proto: &'a proto::Node,
    pub place: &'a Location,
    /// Each with whether it has been read.
    inputs: Vec<(Option<Value<'g>>, Cell<bool>)>,
    attributes: Vec<(&'a str, &'a proto::Attribute, Cell<bool>)>,
    /// The dtype in which it is given what is `F32` in the model.
    half: Option<DType>,
}

impl<'a, 'g> Node<'a, 'g> {
    pub fn new(
        scope: &'a Scope<'a, 'g>,
        proto: &'a proto::Node,
        place: &'a Location,
        attributes: &Attributes<'a>,
        inputs: Vec<Option<Value<'g>>>,
        half: Option<DType>,
    ) -> Self {
        let inputs = inputs.into_iter().map(|input| (input, Cell::new(false))).collect();
        let attributes = attributes.iter().map(|&(name, value)| (name, value, Cell::new(false))).collect();
        Node { g: scope.g, scope, proto, place, inputs, attributes, half }
    }

    /// The outputs, unless something about the node is not understood.
    pub fn apply(self, operator: &Operator) -> Result<Vec<Value<'g>>> {
        let outputs = (operator.import)(&self);
        // A mistake in the graph explains what went wrong after it, unless a node of a subgraph is blamed already.
        if !outputs.as_ref().is_err_and(|error| error.location.is_some()) {
            self.g.check()?;
        }
        let outputs = outputs?;
        let name = &self.proto.operator;
        if let Some((attribute, value, _)) = self.attributes.iter().find(|(.., read)| !read.get()) {
            let text =
                (value.holds == Holds::Text as i32).then(|| format!(" = {:?}", String::from_utf8_lossy(&value.text)));
            return Err(Error::new(format!(
                "the attribute {}{} of {name} is not supported",
                printable(attribute),
                text.unwrap_or_default()
            )));
        }
        if let Some(at) = self.inputs.iter().position(|(input, read)| input.is_some() && !read.get()) {
            return Err(Error::new(format!("{} of {name} is not supported", self.describe(at))));
        }
        if outputs.len() < self.outputs() {
            return Err(Error::new(format!("only {} of the outputs of {name} are supported", outputs.len())));
        }
        Ok(outputs)
    }

    pub fn opset(&self) -> i64 {
        self.scope.opset
    }

    /// The number of outputs, up to the last that is wanted.
    pub fn outputs(&self) -> usize {
        self.proto.outputs.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1)
    }

    /// The number of inputs, including any that are left out.
    pub fn inputs(&self) -> usize {
        self.inputs.len()
    }

    fn describe(&self, at: usize) -> String {
        self.proto.inputs.get(at).map_or(format!("input {at}"), |name| format!("input {at} ({name:?})"))
    }
}

/// Inputs.
impl<'g> Node<'_, 'g> {
    pub fn has(&self, at: usize) -> bool {
        self.inputs.get(at).is_some_and(|(input, _)| input.is_some())
    }

    pub fn value(&self, at: usize) -> Result<&Value<'g>> {
        let Some((Some(value), read)) = self.inputs.get(at) else {
            return Err(Error::new(format!("{} needs input {at}", self.proto.operator)));
        };
        read.set(true);
        Ok(value)
    }

    /// The values of the inputs from `first` on.
    pub fn values(&self, first: usize) -> Result<Vec<Value<'g>>> {
        (first..self.inputs()).map(|at| self.value(at).cloned()).collect()
    }

    pub fn x(&self, at: usize) -> Result<Tensor<'g>> {
        let value = self.value(at)?;
        match (&value.form, self.half) {
            (Form::Narrowed(tensor), Some(_)) => Ok(*tensor),
            (_, Some(half)) => value.tensor(self.g).map(|x| if x.dtype() == DType::F32 { x.cast(half) } else { x }),
            (_, None) => value.tensor(self.g),
        }
    }

    /// An input whose elements may have fewer than 8 bits, and their type if they do.
    pub fn codes(&self, at: usize) -> Result<(Tensor<'g>, Option<SubByte>)> {
        match self.value(at)?.form {
            Form::SubByte(numbers, narrow) => Ok((numbers, Some(narrow))),
            _ => Ok((self.x(at)?, None)),
        }
    }

    pub fn optional(&self, at: usize) -> Result<Option<Tensor<'g>>> {
        self.has(at).then(|| self.x(at)).transpose()
    }

    /// The first `N` inputs.
    pub fn xs<const N: usize>(&self) -> Result<[Tensor<'g>; N]> {
        let tensors = (0..N).map(|at| self.x(at)).collect::<Result<Vec<_>>>()?;
        Ok(std::array::from_fn(|at| tensors[at]))
    }

    /// The inputs from `first` on.
    pub fn rest(&self, first: usize) -> Result<Vec<Tensor<'g>>> {
        (first..self.inputs()).map(|at| self.x(at)).collect()
    }

    /// The error for an input that has to be known.
    pub fn unknown(&self, at: usize) -> Error {
        let what = format!("{} of {}", self.describe(at), self.proto.operator);
        self.value(at).map_or_else(|error| error, |value| self.scope.unknown(value, &what))
    }

    /// The elements of an input, if they are known to be sizes.
    pub fn try_sizes(&self, at: usize) -> Option<Vec<Dim<'g>>> {
        Some(self.value(at).ok()?.known()?.sizes()?.into_iter().map(|size| self.g.dim(size)).collect())
    }

    /// The elements of an input that has to be known, though they may depend on named sizes.
    pub fn sizes(&self, at: usize) -> Result<Vec<Dim<'g>>> {
        self.try_sizes(at).ok_or_else(|| {
            let error = self.unknown(at);
            let names = self.to_measure(at);
            if !names.is_empty() {
                let signed = matches!(&*self.proto.operator, "Slice" | "Pad");
                self.scope.importer.stop_at(names.into_iter().map(|name| Cause::Unmeasured { name, signed }).collect());
            }
            error
        })
    }

    /// Whether only a run can tell an input, and may stop to do so.
    pub fn is_data(&self, at: usize) -> bool {
        let importer = self.scope.importer;
        let is_data =
            |value: &Value<'g>| value.known().is_none() && !importer.would_retry(importer.lineage.causes(value));
        !self.scope.repeated && self.value(at).is_ok_and(is_data)
    }

    /// The names of what a run has to measure for an input to be known, if nothing else helps.
    pub fn to_measure(&self, at: usize) -> Vec<String> {
        let value = self.value(at).ok().filter(|_| self.is_data(at));
        value.map_or(Vec::new(), |value| self.scope.importer.lineage.to_measure(value))
    }

    pub fn size(&self, at: usize) -> Result<Dim<'g>> {
        self.only(at, self.sizes(at)?)
    }

    /// The elements of an input that has to be a constant.
    pub fn numbers(&self, at: usize) -> Result<Vec<Number>> {
        let scalars = self.value(at)?.known().and_then(|known| known.scalars()).ok_or_else(|| self.unknown(at))?;
        Ok(scalars.into_iter().map(|scalar| scalar.number()).collect())
    }

    pub fn number(&self, at: usize) -> Result<Number> {
        self.only(at, self.numbers(at)?)
    }

    pub fn integers(&self, at: usize) -> Result<Vec<i64>> {
        let constants = self.try_sizes(at).and_then(|sizes| sizes.into_iter().map(Dim::as_constant).collect());
        constants.ok_or_else(|| self.unknown(at))
    }

    pub fn integer(&self, at: usize) -> Result<i64> {
        self.only(at, self.integers(at)?)
    }

    /// The value of a size that has to be a number, as `what`.
    pub fn fixed(&self, size: Dim<'g>, what: &str) -> Result<i64> {
        let causes = || Size::from(size).symbols().iter().map(|name| Cause::Size(name.to_string())).collect();
        size.as_constant().ok_or_else(|| self.scope.importer.unknown(causes(), what))
    }

    /// The value of a size, if the inputs that are at hand tell it.
    pub fn at_hand(&self, size: Dim<'g>) -> Option<i64> {
        Size::from(size).eval(&self.scope.importer.at_hand)
    }

    fn only<T: Copy>(&self, at: usize, elements: Vec<T>) -> Result<T> {
        let error = || Error::new(format!("{} must have one element, not {}", self.describe(at), elements.len()));
        if let [only] = elements[..] { Ok(only) } else { Err(error()) }
    }

    /// Integers that were the attribute `name` in early opsets, and are an input in later ones.
    pub fn moved(&self, name: &str, at: usize) -> Result<Option<Vec<i64>>> {
        if self.has(at) { self.integers(at).map(Some) } else { Ok(self.ints(name)) }
    }

    /// As [`moved`](Self::moved), for those that may depend on named sizes.
    pub fn moved_sizes(&self, name: &str, at: usize) -> Result<Option<Vec<Dim<'g>>>> {
        if self.has(at) { self.sizes(at).map(Some) } else { Ok(self.dims(name)) }
    }

    /// The dtype that the model gives an input, and its shape.
    pub fn ty(&self, at: usize) -> Result<(DType, Vec<Dim<'g>>)> {
        self.value(at)?.ty(self.g).ok_or_else(|| Error::new(format!("{} must be a tensor", self.describe(at))))
    }
}

/// Attributes. One of the wrong type, or with a value that is not understood, does not count as read.
impl<'a, 'g> Node<'a, 'g> {
    fn read<T>(&self, name: &str, holds: Holds, get: impl FnOnce(&'a proto::Attribute) -> Option<T>) -> Option<T> {
        let (_, attribute, read) =
            self.attributes.iter().find(|(it, value, _)| *it == name && value.holds == holds as i32)?;
        get(attribute).inspect(|_| read.set(true))
    }

    /// Accepts attributes that make no difference to the result.
    pub fn accept(&self, names: &[&str]) {
        self.attributes.iter().filter(|(name, ..)| names.contains(name)).for_each(|(.., read)| read.set(true));
    }

    /// An attribute that has no default.
    pub fn required<T>(&self, name: &str, get: impl FnOnce(&Self, &str) -> Option<T>) -> Result<T> {
        get(self, name).ok_or_else(|| Error::new(format!("{} needs the attribute {name}", self.proto.operator)))
    }

    pub fn try_int(&self, name: &str) -> Option<i64> {
        self.read(name, Holds::Int, |it| Some(it.int))
    }

    pub fn int(&self, name: &str, default: i64) -> i64 {
        self.try_int(name).unwrap_or(default)
    }

    pub fn flag(&self, name: &str, default: bool) -> bool {
        self.int(name, default.into()) != 0
    }

    pub fn try_float(&self, name: &str) -> Option<f64> {
        self.read(name, Holds::Float, |it| Some(it.float.into()))
    }

    pub fn float(&self, name: &str, default: f32) -> f64 {
        self.try_float(name).unwrap_or(default.into())
    }

    pub fn ints(&self, name: &str) -> Option<Vec<i64>> {
        self.read(name, Holds::Ints, |it| Some(it.ints.clone()))
    }

    pub fn dims(&self, name: &str) -> Option<Vec<Dim<'g>>> {
        Some(self.ints(name)?.into_iter().map(|value| self.g.dim(value.max(-i64::MAX))).collect())
    }

    pub fn floats(&self, name: &str) -> Option<Vec<f64>> {
        self.read(name, Holds::Floats, |it| Some(it.floats.iter().copied().map(f64::from).collect()))
    }

    pub fn text(&self, name: &str) -> Option<&'a str> {
        self.read(name, Holds::Text, |it| str::from_utf8(&it.text).ok())
    }

    pub fn texts(&self, name: &str) -> Option<Vec<&'a str>> {
        self.read(name, Holds::Texts, |it| it.texts.iter().map(|text| str::from_utf8(text).ok()).collect())
    }

    /// One of `choices`, of which the first is the default.
    pub fn choice(&self, name: &str, choices: &[&'static str]) -> &'static str {
        let chosen = self.read(name, Holds::Text, |it| choices.iter().find(|choice| choice.as_bytes() == it.text));
        chosen.unwrap_or(&choices[0])
    }

    pub fn dtype(&self, name: &str) -> Result<Option<DType>> {
        self.try_int(name).filter(|&code| code != 0).map(data::dtype).transpose()
    }

    pub fn array(&self, name: &str) -> Result<Option<Array>> {
        let tensor = self.read(name, Holds::Tensor, |it| it.tensor.as_deref());
        tensor.map(|tensor| data::array(tensor, self.scope.importer.external)).transpose()
    }

    pub fn graph(&self, name: &str) -> Option<&'a proto::Graph> {
        self.read(name, Holds::Graph, |it| it.graph.as_ref())
    }
}
