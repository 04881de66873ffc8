//! What a name in an ONNX graph stands for, and what its elements depend on.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashSet};
use std::rc::Rc;

use symfuse_compiler::dtype::DType;
use symfuse_compiler::error::{Error, Result};
use symfuse_compiler::graph::{Dim, Graph, Tensor};

use crate::known::Known;

#[derive(Clone)]
pub struct Value<'g> {
    pub form: Form<'g>,
    /// Its entry in the [`Lineage`], once it has a name.
    pub entry: Option<usize>,
}

#[derive(Clone)]
pub enum Form<'g> {
    /// It enters the graph only if something needs it as a tensor.
    Known(Rc<Known>),
    Tensor(Tensor<'g>),
    /// A tensor of halves that is `F32` in the model.
    Narrowed(Tensor<'g>),
    Sequence(Vec<Value<'g>>),
}

impl<'g> From<Form<'g>> for Value<'g> {
    fn from(form: Form<'g>) -> Self {
        Value { form, entry: None }
    }
}

impl<'g> From<Tensor<'g>> for Value<'g> {
    fn from(tensor: Tensor<'g>) -> Self {
        Form::Tensor(tensor).into()
    }
}

impl From<Known> for Value<'_> {
    fn from(known: Known) -> Self {
        Form::Known(known.into()).into()
    }
}

impl<'g> Value<'g> {
    /// The tensor, in the dtype that the model gives it.
    pub fn tensor(&self, g: &'g Graph) -> Result<Tensor<'g>> {
        match &self.form {
            Form::Known(known) => Ok(known.tensor(g)),
            Form::Tensor(tensor) => Ok(*tensor),
            Form::Narrowed(tensor) => Ok(tensor.cast(DType::F32)),
            Form::Sequence(_) => Err(Error::new("a sequence cannot stand where a tensor is needed")),
        }
    }

    /// The dtype that the model gives it and its shape, unless it is a sequence.
    pub fn ty(&self, g: &'g Graph) -> Option<(DType, Vec<Dim<'g>>)> {
        match &self.form {
            Form::Known(known) => Some((known.dtype, known.shape.iter().map(|&extent| g.dim(extent)).collect())),
            Form::Tensor(tensor) => Some((tensor.dtype(), tensor.shape())),
            Form::Narrowed(tensor) => Some((DType::F32, tensor.shape())),
            Form::Sequence(_) => None,
        }
    }

    pub fn known(&self) -> Option<&Rc<Known>> {
        if let Form::Known(known) = &self.form { Some(known) } else { None }
    }

    /// Whether its one element is true, if that is known.
    pub fn truth(&self) -> Option<bool> {
        if let [only] = self.known()?.scalars()?[..] { Some(only.bits() != 0) } else { None }
    }
}

/// A reason why a value is not known. Each can be removed by importing again, and the least drastic sorts first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    /// It depends on this weight or input, which would have to be a constant.
    Source(String),
    /// It differs between the iterations of the loop that has this first output, which would have to be unrolled.
    Loop(String),
    /// It depends on this named size, which would have to be a number.
    Size(String),
    /// It depends on nothing but a tensor with too many elements, and the limit would have to be raised.
    Limit,
}

/// For each value, the causes of its own and the values that it was computed from.
#[derive(Default)]
pub struct Lineage(RefCell<Vec<(Vec<Cause>, Vec<usize>)>>);

impl Lineage {
    /// `value` with an entry. One that is known depends on the sizes that it mentions, whatever it was made from.
    pub fn record<'g>(&self, value: Value<'g>, cause: Option<Cause>, parents: &[usize]) -> Value<'g> {
        let entry = match value.known() {
            Some(known) => (known.symbols().iter().map(|name| Cause::Size(name.to_string())).collect(), Vec::new()),
            None => (cause.into_iter().collect(), parents.iter().copied().chain(value.entry).collect()),
        };
        let mut entries = self.0.borrow_mut();
        entries.push(entry);
        Value { entry: Some(entries.len() - 1), ..value }
    }

    /// All that keeps `value` from being a constant.
    pub fn causes(&self, value: &Value<'_>) -> BTreeSet<Cause> {
        let entries = self.0.borrow();
        let mut waiting = Vec::from_iter(value.entry);
        let mut causes = BTreeSet::new();
        let mut seen = HashSet::new();
        while let Some(entry) = waiting.pop() {
            let (own, parents) = &entries[entry];
            causes.extend(own.iter().cloned());
            waiting.extend(parents.iter().filter(|&&parent| seen.insert(parent)));
        }
        causes
    }
}
