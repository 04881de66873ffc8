//! What a name in an ONNX graph stands for, and what its elements depend on.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashSet};
use std::rc::Rc;

use symfuse_compiler::dtype::DType;
use symfuse_compiler::error::{Error, Result};
use symfuse_compiler::graph::{Dim, Graph, Tensor};
use symfuse_compiler::size::Size;

use crate::known::{Element, Known};
use crate::sub_byte::SubByte;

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
    /// The numbers of a tensor whose elements have fewer than 8 bits in the model.
    SubByte(Tensor<'g>, SubByte),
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
            Form::SubByte(..) => {
                Err(Error::new("elements of 2 or 4 bits can only be cast, dequantised or gathered in blocks"))
            }
            Form::Sequence(_) => Err(Error::new("a sequence cannot stand where a tensor is needed")),
        }
    }

    /// The dtype that the model gives it and its shape, unless it is a sequence or has no dtype of ours.
    pub fn ty(&self, g: &'g Graph) -> Option<(DType, Vec<Dim<'g>>)> {
        match &self.form {
            Form::Known(known) => Some((known.dtype, known.shape.iter().map(|&extent| g.dim(extent)).collect())),
            Form::Tensor(tensor) => Some((tensor.dtype(), tensor.shape())),
            Form::Narrowed(tensor) => Some((DType::F32, tensor.shape())),
            Form::SubByte(..) | Form::Sequence(_) => None,
        }
    }

    pub fn known(&self) -> Option<&Rc<Known>> {
        if let Form::Known(known) = &self.form { Some(known) } else { None }
    }

    /// The tensor and its shape, if it is a few integers that are not known.
    fn few_integers(&self) -> Option<(Tensor<'g>, Vec<usize>)> {
        let Form::Tensor(x) = self.form else { return None };
        let shape: Vec<_> = x.shape().into_iter().map(Dim::as_constant).collect::<Option<_>>()?;
        let is_few =
            shape.iter().all(|&extent| extent <= MAX_MEASURED) && shape.iter().product::<i64>() <= MAX_MEASURED;
        (is_few && matches!(x.dtype(), DType::I32 | DType::I64))
            .then(|| (x, shape.iter().map(|&it| it as usize).collect()))
    }

    /// The same integers as sizes that each run measures. A `signed` one is the difference of two.
    pub fn measured(self, signed: bool) -> Value<'g> {
        let Some((x, shape)) = self.few_integers() else { return self };
        let element = |at: usize| {
            let value = x.flatten().at(0, at).cast(DType::I64);
            let size =
                if signed { value.maximum(0).to_size() - (-value).maximum(0).to_size() } else { value.to_size() };
            Element::Ratio(size.into(), Size::ONE)
        };
        Known { dtype: x.dtype(), elements: (0..shape.iter().product()).map(element).collect(), shape }.into()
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
    /// It is made of the integers with this name, for which each run would have to wait. Unless they are `signed`, none may be negative.
    Unmeasured { name: String, signed: bool },
}

/// The most integers that are measured for one value.
const MAX_MEASURED: i64 = 16;

/// An entry for each value.
#[derive(Default)]
pub struct Lineage(RefCell<Vec<Entry>>);

#[derive(Default)]
struct Entry {
    causes: Vec<Cause>,
    /// The values that it was computed from.
    parents: Vec<usize>,
    is_known: bool,
    /// Its name, if it is a few integers that could become sizes.
    measurable: Option<String>,
    /// Whether its elements are those of its parents.
    is_rearranged: bool,
}

impl Lineage {
    /// `value` with an entry. One that is known depends on the sizes that it mentions, whatever it was made from.
    pub fn record<'g>(&self, value: Value<'g>, cause: Option<Cause>, parents: &[usize]) -> Value<'g> {
        let entry = match value.known() {
            Some(known) => {
                let causes = known.symbols().iter().map(|name| Cause::Size(name.to_string())).collect();
                Entry { causes, is_known: true, ..Entry::default() }
            }
            None => {
                let parents = parents.iter().copied().chain(value.entry).collect();
                Entry { causes: cause.into_iter().collect(), parents, ..Entry::default() }
            }
        };
        let mut entries = self.0.borrow_mut();
        entries.push(entry);
        Value { entry: Some(entries.len() - 1), ..value }
    }

    /// Notes the `name` of a value that could be measured, and whether it only rearranges its parents.
    pub fn offer_to_measure(&self, value: &Value<'_>, name: &str, is_rearranged: bool) {
        if let (Some(entry), Some(_)) = (value.entry, value.few_integers()) {
            let entry = &mut self.0.borrow_mut()[entry];
            (entry.measurable, entry.is_rearranged) = (Some(name.into()), is_rearranged);
        }
    }

    /// The names of what to measure so that `value` is known. Of a joined shape that is only the computed parts.
    pub fn to_measure(&self, value: &Value<'_>) -> Vec<String> {
        let entries = self.0.borrow();
        let mut waiting = Vec::from_iter(value.entry);
        let mut names = Vec::new();
        while let Some(entry) = waiting.pop().map(|entry| &entries[entry]) {
            let unknown = Vec::from_iter(entry.parents.iter().copied().filter(|&parent| !entries[parent].is_known));
            if entry.is_rearranged && !unknown.is_empty() && unknown.iter().all(|&it| entries[it].measurable.is_some())
            {
                waiting.extend(unknown);
            } else {
                names.extend(entry.measurable.clone());
            }
        }
        names
    }

    /// All that keeps `value` from being a constant.
    pub fn causes(&self, value: &Value<'_>) -> BTreeSet<Cause> {
        let entries = self.0.borrow();
        let mut waiting = Vec::from_iter(value.entry);
        let mut causes = BTreeSet::new();
        let mut seen = HashSet::new();
        while let Some(entry) = waiting.pop() {
            let Entry { causes: own, parents, .. } = &entries[entry];
            causes.extend(own.iter().cloned());
            waiting.extend(parents.iter().filter(|&&parent| seen.insert(parent)));
        }
        causes
    }
}
