//! What expansions are written in, besides other operations: core nodes, and the checks that many share.

use super::{Graph, Operand, Tensor, complex};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::ir::{Kind, View};
use crate::scalar::{Func, Number, Reducer, Scalar};
use crate::size::{Shape, Size};

impl Graph {
    /// A core node, whose arguments the expansion has checked.
    pub(super) fn node(&self, kind: Kind, args: &[Tensor<'_>]) -> Tensor<'_> {
        self.try_node(kind, args).unwrap_or_else(|error| {
            self.fail(error);
            self.placeholder()
        })
    }

    /// The elements of a core node that is a tuple. After a mistake there are none.
    pub(super) fn tuple(&self, kind: Kind, args: &[Tensor<'_>]) -> Vec<Tensor<'_>> {
        let tuple = self.node(kind, args);
        let Ok(node) = self.check().and_then(|()| self.node_of(tuple.id)) else { return Vec::new() };
        let types = self.state.borrow().core[node].element_types.clone();
        types
            .into_iter()
            .enumerate()
            .map(|(position, ty)| self.node(Kind::TupleElement(position, ty), &[tuple]))
            .collect()
    }

    fn try_node(&self, kind: Kind, args: &[Tensor<'_>]) -> Result<Tensor<'_>> {
        self.check()?;
        #[cfg(test)]
        super::tests::failures::inject_failure()?;
        if let Some(z) = args.iter().find(|arg| arg.dtype().is_complex() && !kind.takes_complex()) {
            return complex::node(&kind, &Vec::from_iter(args.iter().map(|arg| Tensor { graph: self, id: arg.id })))
                .ok_or_else(|| not_for_complex(*z));
        }
        if let Some(x) = args.iter().find(|arg| arg.dtype().is_fp8() && !kind.takes_fp8()) {
            return Err(not_for_fp8(*x));
        }
        let args = args.iter().map(|arg| self.node_of(arg.id)).collect::<Result<Vec<_>>>()?;
        let node = {
            let mut state = self.state.borrow_mut();
            let origin = state.origin();
            state.core.add(kind, &args, origin)?
        };
        let tensor = self.tensor_for(node);
        self.require_shape(&tensor.extents())?;
        self.require_indices(node)?;
        Ok(tensor)
    }

    /// `value` everywhere, which is of `dtype` or is its real part.
    pub(super) fn filled(&self, dtype: DType, value: Scalar, shape: Shape) -> Tensor<'_> {
        self.node(Kind::Fill(value, shape), &[]).cast(dtype)
    }

    /// An `I64` tensor whose elements are a polynomial of their indices.
    pub(super) fn iota(&self, shape: &Shape, element: impl FnOnce(Vec<Size>) -> Size) -> Tensor<'_> {
        self.node(Kind::Iota(element(shape.indices()), shape.clone()), &[])
    }

    /// The operands in one dtype and one shape, as an elementwise function needs them.
    pub(super) fn unify<'g, const N: usize>(&'g self, operands: [Operand<'g>; N]) -> Result<[Tensor<'g>; N]> {
        let tensors: Vec<_> = operands
            .iter()
            .filter_map(|operand| if let Operand::Tensor(x) = operand { Some(*x) } else { None })
            .collect();
        let numbers =
            operands.iter().filter_map(|operand| if let Operand::Number(n) = operand { Some(*n) } else { None });
        let dtype = if tensors.is_empty() { natural_dtype(numbers) } else { common_dtype(&tensors)? };
        let shape = self.common_shape(&tensors)?;
        let mut unified = [self.placeholder(); N];
        for (slot, operand) in unified.iter_mut().zip(operands) {
            *slot = match operand {
                Operand::Tensor(x) => x.stretch(&shape),
                Operand::Number(number) => self.filled(dtype, fit(number, dtype)?, shape.clone()),
            };
        }
        Ok(unified)
    }

    /// The shape to which all of `tensors` broadcast.
    pub(super) fn common_shape(&self, tensors: &[Tensor<'_>]) -> Result<Shape> {
        let mut shapes = tensors.iter().map(|tensor| tensor.extents());
        let first = shapes.next().unwrap_or_default();
        shapes.try_fold(first, |a, b| {
            self.broadcast_shapes(&a, &b, |m, n| {
                Error::new(format!("cannot broadcast {a} with {b}: the sizes {m} and {n} differ, and neither is 1"))
                    .help("shapes are lined up at their last axes; `unsqueeze` or `transpose` one so that they match")
            })
        })
    }
}

impl<'g> Tensor<'g> {
    /// The elements, rearranged.
    pub(super) fn view(self, view: View) -> Tensor<'g> {
        self.graph.node(Kind::View(view), &[self])
    }

    /// The tensor broadcast to `shape`, which is known to be possible.
    pub(super) fn stretch(self, shape: &Shape) -> Tensor<'g> {
        let from = self.extents();
        if from == *shape { self } else { self.view(self.graph.broadcast_view(&from, shape)) }
    }

    /// The tensor with its shape spelled as `shape`, which must turn out to be the same.
    pub(super) fn conform(self, shape: &Shape, error: impl Fn() -> Error) -> Result<Tensor<'g>> {
        let from = self.extents();
        if from.len() != shape.len() {
            return Err(error());
        }
        from.iter().zip(shape.iter()).try_for_each(|(a, b)| self.graph.require_equal(a, b, &error))?;
        Ok(self.view(View::new(shape.clone(), |index| index)))
    }

    /// Reduces `axes`, which may be in any order or none, keeping them with size 1 if `keepdims`.
    pub(super) fn reduce(self, reducer: Reducer, axes: &[usize], keepdims: bool) -> Tensor<'g> {
        if axes.is_empty() {
            return self;
        }
        let mut sorted = axes.to_vec();
        sorted.sort_unstable();
        let reduced = self.graph.node(Kind::Reduce(reducer, sorted), &[self]);
        if !keepdims {
            return reduced;
        }
        let kept = axes.iter().fold(self.extents(), |shape, &axis| shape.with(axis, Size::ONE));
        reduced.view(View::new(kept, |index| without(&index, axes)))
    }

    /// The tensor in the dtype that a compound function computes in: `F32` for a half. Fails unless it holds floats.
    pub(super) fn widened(self, function: &str) -> Result<Tensor<'g>> {
        if !self.dtype().is_float() {
            return Err(wrong_dtype(function, self, "floats", DType::F32));
        }
        Ok(self.cast(self.dtype().computed_as()))
    }

    /// Computes a compound function of floats. Halves are cast to `F32` once before it, and back once after.
    pub(super) fn widely(self, function: &str, compute: impl FnOnce(Self) -> Self) -> Result<Tensor<'g>> {
        Ok(compute(self.widened(function)?).cast(self.dtype()))
    }
}

/// `items` without those at `positions`.
pub(super) fn without<T: Clone>(items: &[T], positions: &[usize]) -> Vec<T> {
    items.iter().enumerate().filter(|(at, _)| !positions.contains(at)).map(|(_, item)| item.clone()).collect()
}

/// `func` of the operands' corresponding elements, after broadcasting.
pub(super) fn map<'g, const N: usize>(func: Func, operands: [impl Into<Operand<'g>>; N]) -> Result<Tensor<'g>> {
    let operands = operands.map(Into::into);
    let Some(&Operand::Tensor(x)) = operands.iter().find(|operand| matches!(operand, Operand::Tensor(_))) else {
        let error = Error::new(format!("{} needs a tensor, but has only numbers", func.name()));
        return Err(error.help("make one a tensor with `Full`, which gives it a dtype"));
    };
    if x.dtype().is_complex() {
        return complex::map(func, &x.graph.unify(operands)?).ok_or_else(|| not_for_complex(x));
    }
    if x.dtype().is_fp8() && !func.moves_or_converts() {
        return Err(not_for_fp8(x));
    }
    let takes = |dtype| func.result(&[dtype; N]).is_some();
    if !takes(x.dtype()) {
        return Err(match (takes(DType::F32), takes(DType::I32)) {
            (true, true) => wrong_dtype(func.name(), x, "numbers", DType::I32),
            (true, false) => wrong_dtype(func.name(), x, "floats", DType::F32),
            (false, _) => wrong_dtype(func.name(), x, "integers", DType::I32),
        });
    }
    Ok(x.graph.node(Kind::Map(func), &x.graph.unify(operands)?))
}

pub(super) fn wrong_dtype(function: &str, x: Tensor<'_>, needs: &str, fix: DType) -> Error {
    let help = if x.dtype().is_complex() { TAKE_A_PART.into() } else { format!("`cast` it to {fix:?} first") };
    Error::new(format!("{function} needs {needs}, but was given {x:?}")).help(help)
}

const TAKE_A_PART: &str = "take its `real`, its `imag` or its `abs` first";

pub(super) fn not_for_complex(z: Tensor<'_>) -> Error {
    Error::new(format!("this takes real numbers, but was given {z:?}")).help(TAKE_A_PART)
}

fn not_for_fp8(x: Tensor<'_>) -> Error {
    Error::new(format!("FP8 takes no arithmetic, but this was given {x:?}"))
        .help("`cast` it to BF16 or F32 first: a matmul of such casts still multiplies in FP8")
}

/// The dtype that all of `tensors`, at least one, must share.
pub(super) fn common_dtype(tensors: &[Tensor<'_>]) -> Result<DType> {
    let first = tensors[0];
    match tensors.iter().find(|other| other.dtype() != first.dtype()) {
        None => Ok(first.dtype()),
        Some(other) => {
            let [a, b] = [first.dtype(), other.dtype()];
            let breadth = |dtype: DType| (dtype.is_complex(), dtype.is_float(), dtype.bytes());
            let (narrow, wide) = if breadth(a) < breadth(b) { (a, b) } else { (b, a) };
            let error = Error::new(format!("cannot combine {first:?} with {other:?}: the dtypes differ"));
            Err(error.help(format!("`cast` the {narrow} tensor to {wide:?}")))
        }
    }
}

/// The dtype of numbers that meet no tensor.
pub(super) fn natural_dtype(numbers: impl IntoIterator<Item = Number>) -> DType {
    let dtypes = numbers.into_iter().map(|number| match number {
        Number::Bool(_) => DType::Bool,
        Number::Int(_) => DType::I64,
        Number::Float(_) => DType::F32,
    });
    dtypes.max().unwrap_or(DType::F32)
}

/// `number` in `dtype`. A float may round, though not to 0 or to infinity; anything else must be exact.
pub(super) fn fit(number: Number, dtype: DType) -> Result<Scalar> {
    let dtype = dtype.real();
    let scalar = Scalar::new(dtype, number);
    let given = number.to_f64();
    let got = scalar.number().to_f64();
    let fits = match (number, scalar.number()) {
        _ if dtype.is_float() => given.is_finite() == got.is_finite() && (given == 0.0) == (got == 0.0),
        (Number::Int(given), Number::Int(got)) => given == got,
        (Number::Float(given), Number::Int(got)) => given.fract() == 0.0 && given as i128 == got,
        _ => given == got,
    };
    if fits {
        return Ok(scalar);
    }
    let wider = match number {
        Number::Int(value) if !dtype.is_float() && i64::try_from(value).is_ok() => DType::I64,
        _ if dtype == DType::F32 => DType::F64,
        _ => DType::F32,
    };
    Err(Error::new(format!("the number {number} does not fit {dtype}, where it would be {scalar}"))
        .help(format!("`cast` the tensor to {wider:?}, or use a number that fits")))
}
