//! The kinds of core node, and the type that each gives.

use std::fmt;
use std::sync::Arc;

use super::{
    Collective, ComplexNode, Custom, Decomposition, Derivative, Factor, Loop, Mark, MaskedRow, OriginId, Pullback,
    SourceId, Triangle, View, attention,
};
use crate::array::Array;
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::fault::Claim;
use crate::id::id;
use crate::scalar::{Func, Reducer, Scalar};
use crate::size::{Shape, Size, Sizes};

id! {
    /// A node of a [`Core`](super::Core) graph.
    NodeId
}

/// A tensor's dtype and shape.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub struct Type {
    /// The type of the elements.
    pub dtype: DType,
    /// The size of each axis.
    pub shape: Shape,
}

/// A tensor or a tuple of tensors, computed from earlier nodes.
#[derive(Clone, Debug)]
pub struct Node {
    /// What is computed.
    pub kind: Kind,
    /// From what.
    pub args: Vec<NodeId>,
    /// The result's dtype and shape. A tuple holds no data itself, and has [`Type::nothing`].
    pub ty: Type,
    /// The type of each element, if it is a tuple. Only a [`Kind::TupleElement`] of that very type can read one.
    pub element_types: Vec<Type>,
    /// The operation of the user's that this is part of.
    pub origin: OriginId,
}

impl Node {
    /// The kind of node that reads the element at `position` of this tuple.
    pub fn element(&self, position: usize) -> Kind {
        Kind::TupleElement(position, self.element_types.get(position).cloned().unwrap_or_else(Type::nothing))
    }
}

/// What a node computes. Nothing here broadcasts or converts: sizes that must agree are the same polynomial.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Kind {
    /// An input, a variable or a weight.
    Source(SourceId, Type),
    /// Elements that are part of the graph.
    Constant(Array),
    /// One value everywhere.
    Fill(Scalar, Shape),
    /// A polynomial of each element's index and of the sizes, as `I64`.
    Iota(Size, Shape),
    /// The argument's elements, rearranged.
    View(View),
    /// A function of the arguments' corresponding elements.
    Map(Func),
    /// The argument with these axes, in ascending order, reduced away.
    Reduce(Reducer, Vec<usize>),
    /// The product of `[batch.., m, k]` and `[batch.., k, n]`, with a result of this dtype. That is the dtype of both
    /// operands, or the one that they accumulate in, which for halves is `F32`.
    Matmul(DType),
    /// Elements of the first argument, with one [`Pick`] for each of its axes. The other arguments, at least one, are
    /// `I64` indices in the shape of the result.
    Gather(Vec<Pick>),
    /// The arguments, joined along this axis.
    Concat(usize),
    /// The first argument with the elements of the second put into it, at the places that a [`Kind::Gather`] with the
    /// same picks and the remaining arguments would read them from.
    ///
    /// With a reducer they are combined with what is there, and the dtype has at least 32 bits. Without one they
    /// replace it, and elements that go to the same place must be equal.
    Scatter(Option<Reducer>, Vec<Pick>),
    /// Each element combined with all those before it along this axis. Halves accumulate in `F32`.
    Scan(Reducer, usize),
    /// The argument in order: a tuple of the sorted elements, and the `I64` positions that they came from.
    Sort(Sort),
    /// The first argument, unless the second, an `I64` scalar, is at least 0. Then it is the position at which the
    /// claim fails, and the run does too. After the passes, each element may have a position of its own.
    Assert(Claim),
    /// `softmax(logits) @ values`, of `[batch.., m, n]` logits in `F32` or `F64` and `[batch.., n, d]` values. It is a
    /// tuple of that and two statistics of each row. A third argument, of the logits' type, multiplies the probabilities.
    Attention(MaskedRow),
    /// A factorisation of square matrices, as a tuple.
    Factor(Factor),
    /// The `x` for which `a @ x = b`, of `[batch.., n, n]` and `[batch.., n, k]`, where only this triangle of `a`
    /// counts. The run fails at the first matrix with a 0 on its diagonal.
    Solve(Triangle),
    /// A decomposition of finite matrices, as a tuple.
    Decompose(Decomposition),
    /// The discrete Fourier transform of real and imaginary parts in `F32` or `F64`, as a tuple of the same.
    Fft(Fft),
    /// Complex numbers from their parts, or a part. No finished graph has any: see [`Core::without_complex`](super::Core::without_complex).
    Complex(ComplexNode),
    /// What this rank gets when each of several gives its own value of the argument.
    Collective(Collective),
    /// A loop: a tuple of its last state and its stacked results.
    Loop(Arc<Loop>),
    /// A kernel of the user's: a tuple of its outputs.
    Custom(Arc<Custom>),
    /// The first argument, a table of one to three axes, interpolated by a texture at the positions in the others, which
    /// lie within it. In `F32` the weights have 8 bits. `F64` is exact, and only the reference evaluator has it.
    Sample,
    /// A tuple of derivatives.
    Derivative(Derivative),
    /// The first argument, with a word on its derivative.
    Mark(Mark),
    /// The element at this position of a tuple.
    TupleElement(usize, Type),
    /// A parameter of a region that is being built. No result of a finished graph depends on one.
    Parameter(usize, Type),
}

/// The greatest shapes of a [`Kind::Sample`] table with one, two and three axes, on every GPU from sm_75 on.
pub const MOST_TEXELS: [&[usize]; 3] = [&[131_072], &[65_536, 131_072], &[16_384; 3]];

/// A stable sort along one axis. NaN is greater than every number, and the two zeros are equal.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Sort {
    /// The axis.
    pub axis: usize,
    /// Whether the greatest comes first. Equal elements keep their order either way.
    pub descending: bool,
    /// How many of the first positions are wanted, at most the size of the axis.
    pub keep: Size,
}

/// Along one axis of `n` elements, the sums `y[k] = sum(j, x[j] * exp(-2πi * j * k / n))`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Fft {
    /// The axis.
    pub axis: usize,
    /// How many of the first frequencies are wanted, at most `n`.
    pub keep: Size,
}

/// Where a gather finds the coordinate along one axis of its table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Pick {
    /// It is the result's coordinate along this axis, which has the same size.
    Axis(usize),
    /// It is in the next index argument. A negative index counts from the end, and one out of range is a fault.
    Index,
}

impl Pick {
    /// The same pick for a result with a new first axis.
    pub fn shifted(self) -> Pick {
        if let Pick::Axis(axis) = self { Pick::Axis(axis + 1) } else { self }
    }
}

impl Kind {
    /// The type of the result, given those of the arguments. This is the definition of a legal node.
    pub fn result(&self, args: &[&Type]) -> Result<Type> {
        let (dtype, shape) = self.infer(args).ok_or_else(|| {
            let args: Vec<_> = args.iter().map(ToString::to_string).collect();
            Error::internal(format!("`{self}` does not take ({})", args.join(", ")))
        })?;
        Ok(Type { dtype, shape })
    }

    fn infer(&self, args: &[&Type]) -> Option<(DType, Shape)> {
        let no_value = || (Type::nothing().dtype, Type::nothing().shape);
        match (self, args) {
            (Kind::Source(_, ty) | Kind::Parameter(_, ty), []) | (Kind::TupleElement(_, ty), [_]) => {
                Some((ty.dtype, ty.shape.clone()))
            }
            (Kind::Constant(array), []) => Some((array.dtype(), array.shape().iter().copied().collect())),
            (Kind::Fill(value, shape), []) => Some((value.dtype(), shape.clone())),
            (Kind::Iota(_, shape), []) => Some((DType::I64, shape.clone())),
            (Kind::View(view), [x]) => (view.index.len() == x.shape.len()).then(|| (x.dtype, view.shape.clone())),
            (Kind::Map(func), [first, ..]) => {
                let dtype = func.result(&args.iter().map(|arg| arg.dtype).collect::<Vec<_>>())?;
                args.iter().all(|arg| arg.shape == first.shape).then(|| (dtype, first.shape.clone()))
            }
            (Kind::Reduce(reducer, axes), [x]) => {
                let legal = axes.is_sorted_by(|a, b| a < b) && *axes.last()? < x.shape.len();
                let kept = (0..x.shape.len()).filter(|axis| !axes.contains(axis)).map(|axis| &x.shape[axis]);
                reducer.func().result(&[x.dtype.real(); 2]).filter(|_| legal).map(|_| (x.dtype, kept.collect()))
            }
            (&Kind::Matmul(dtype), [a, b]) => {
                let ([batch @ .., _, k], [other @ .., inner, n]) = (&*a.shape, &*b.shape) else { return None };
                let operands = Func::Mul.result(&[a.dtype, b.dtype])?;
                let is_legal = batch == other && k == inner && (dtype == operands || dtype == operands.computed_as());
                is_legal.then(|| (dtype, a.shape.with(batch.len() + 1, n.clone())))
            }
            (Kind::Gather(picks), [table, indices @ ..]) => {
                let shape = &indices.first()?.shape;
                let fits = |(pick, size)| !matches!(pick, &Pick::Axis(axis) if shape.get(axis) != Some(size));
                let legal = picks.len() == table.shape.len()
                    && picks.iter().zip(table.shape.iter()).all(fits)
                    && picks.iter().filter(|pick| **pick == Pick::Index).count() == indices.len()
                    && indices.iter().all(|index| index.dtype == DType::I64 && index.shape == *shape);
                legal.then(|| (table.dtype, shape.clone()))
            }
            (Kind::Concat(axis), [first, ..]) => {
                let total = args.iter().map(|arg| arg.shape.get(*axis)).sum::<Option<Size>>()?;
                let shape = first.shape.with(*axis, total.clone());
                let fits = |arg: &&Type| arg.dtype == first.dtype && arg.shape.with(*axis, total.clone()) == shape;
                args.iter().all(fits).then_some((first.dtype, shape))
            }
            (Kind::Scatter(reducer, picks), [base, elements, indices @ ..]) => {
                let gathered = Kind::Gather(picks.clone()).result(&[&[*base], indices].concat()).ok()?;
                let legal = gathered == **elements && (reducer.is_none() || base.dtype.bytes() >= 4);
                legal.then(|| (base.dtype, base.shape.clone()))
            }
            (Kind::Scan(reducer, axis), [x]) => {
                x.shape.get(*axis).and(reducer.func().result(&[x.dtype.real(); 2])).map(|_| (x.dtype, x.shape.clone()))
            }
            (Kind::Sort(sort), [x]) => x.shape.get(sort.axis).map(|_| no_value()),
            (Kind::Assert(_), [x, at]) => (at.dtype == DType::I64 && (at.shape.is_empty() || at.shape == x.shape))
                .then(|| (x.dtype, x.shape.clone())),
            (Kind::Attention(_), [logits, values, factors @ ..]) if factors.is_empty() || factors == [*logits] => {
                let values = Type { dtype: values.dtype.computed_as(), shape: values.shape.clone() };
                let product =
                    Kind::Matmul(logits.dtype).result(&[logits, &values]).ok().filter(|ty| ty.dtype.is_float());
                product.map(|_| no_value())
            }
            (Kind::Factor(_), [a]) => a.is_square().then(no_value),
            (Kind::Decompose(it), [a]) => it.takes(a).then(no_value),
            (Kind::Fft(fft), [real, imaginary]) => {
                let is_legal = real == imaginary && matches!(real.dtype, DType::F32 | DType::F64);
                real.shape.get(fft.axis).filter(|_| is_legal).map(|_| no_value())
            }
            (Kind::Complex(ComplexNode::Pair), [real, imaginary]) => (real == imaginary
                && matches!(real.dtype, DType::F32 | DType::F64))
            .then(|| (real.dtype.complex(), real.shape.clone())),
            (Kind::Complex(ComplexNode::Part(_)), [z]) => {
                z.dtype.is_complex().then(|| (z.dtype.real(), z.shape.clone()))
            }
            (Kind::Solve(_), [a, b]) => {
                Kind::Matmul(a.dtype).infer(args).filter(|_| a.is_square() && a.dtype == b.dtype)
            }
            (Kind::Collective(it), [x]) => it.shape(x).map(|shape| (x.dtype, shape)),
            (Kind::Custom(it), _) => it.takes(args).then(no_value),
            (Kind::Sample, [table, positions @ ..]) => {
                let first = positions.first().filter(|first| first.dtype == table.dtype && table.dtype.is_float())?;
                let legal = positions.len() == table.shape.len() && positions.iter().all(|other| other == first);
                legal.then(|| (first.dtype, first.shape.clone()))
            }
            (Kind::Derivative(it), _) => it.split(args).map(|_| no_value()),
            (Kind::Mark(_), [x, ..]) => Some((x.dtype, x.shape.clone())),
            (Kind::Loop(it), _) => {
                let keeps_state =
                    it.element_types().zip(args).take(it.carried).filter(|(next, now)| next == **now).count();
                let legal = it.argument_types().eq(args.iter().copied().cloned()) && keeps_state == it.carried;
                legal.then(no_value)
            }
            _ => None,
        }
    }

    /// The types of the elements of its tuple, if it is one, given legal arguments.
    pub(super) fn element_types(&self, args: &[&Type]) -> Vec<Type> {
        match (self, args) {
            (Kind::Sort(sort), [x]) => {
                let shape = x.shape.with(sort.axis, sort.keep.clone());
                vec![Type { dtype: x.dtype, shape: shape.clone() }, Type { dtype: DType::I64, shape }]
            }
            (Kind::Attention(_), [logits, values, ..]) => attention::element_types(logits, values),
            (Kind::Factor(factor), [matrices]) => factor.element_types(matrices),
            (Kind::Decompose(decomposition), [matrices]) => decomposition.element_types(matrices),
            (Kind::Fft(fft), [x, _]) => {
                vec![Type { dtype: x.dtype, shape: x.shape.with(fft.axis, fft.keep.clone()) }; 2]
            }
            (Kind::Loop(looped), _) => looped.element_types().collect(),
            (Kind::Custom(kernel), _) => kernel.outputs.iter().map(|(ty, _)| ty.clone()).collect(),
            (Kind::Derivative(derivative), _) => derivative.element_types(args),
            _ => Vec::new(),
        }
    }

    /// Whether it is a matmul, of any dtype.
    pub fn is_matmul(&self) -> bool {
        matches!(self, Kind::Matmul(_))
    }

    /// Whether its arguments may be FP8, on which there is no arithmetic.
    pub fn takes_fp8(&self) -> bool {
        match self {
            Kind::Map(func) => func.moves_or_converts(),
            Kind::View(_) | Kind::Gather(_) | Kind::Concat(_) | Kind::Scatter(None, _) | Kind::Assert(_) => true,
            Kind::Loop(_) | Kind::Derivative(_) | Kind::Mark(_) | Kind::Custom(_) => true,
            _ => false,
        }
    }

    /// Whether the node is a tuple.
    pub fn is_tuple(&self) -> bool {
        matches!(
            self,
            Kind::Sort(_)
                | Kind::Attention(_)
                | Kind::Factor(_)
                | Kind::Decompose(_)
                | Kind::Fft(_)
                | Kind::Loop(_)
                | Kind::Derivative(_)
                | Kind::Custom(_)
        )
    }

    /// The kind that does the same along a new first axis of `count` positions, which each argument has too, if
    /// there is such a kind.
    pub fn stacked(self, count: &Size) -> Option<Kind> {
        let shifted =
            |picks: Vec<Pick>| [Pick::Axis(0)].into_iter().chain(picks.into_iter().map(Pick::shifted)).collect();
        Some(match self {
            Kind::Map(_)
            | Kind::Matmul(_)
            | Kind::Solve(_)
            | Kind::Mark(Mark::Point(_) | Mark::Stop | Mark::Recompute) => self,
            Kind::Collective(ref it) if !it.pattern.scatters() && !it.pattern.gathers() => self,
            Kind::View(view) => {
                let shape = view.shape.stacked(count);
                let at = shape.indices();
                let moved = |sizes: &[Size]| Vec::from_iter(sizes.iter().map(|size| size.at(&at[1..])));
                Kind::View(View::masked(shape, [&at[..1], &moved(&view.index)].concat(), moved(&view.mask)))
            }
            Kind::Reduce(reducer, axes) => Kind::Reduce(reducer, axes.iter().map(|axis| axis + 1).collect()),
            Kind::Gather(picks) => Kind::Gather(shifted(picks)),
            Kind::Scatter(reducer, picks) => Kind::Scatter(reducer, shifted(picks)),
            Kind::Concat(axis) => Kind::Concat(axis + 1),
            Kind::Scan(reducer, axis) => Kind::Scan(reducer, axis + 1),
            _ => return None,
        })
    }

    /// The same kind with `change` applied to every size and index expression in it.
    pub fn map_sizes(&self, change: &dyn Fn(&Size) -> Size) -> Result<Kind> {
        let reshaped = |shape: &Shape| shape.iter().map(change).collect();
        let all = |sizes: &[Size]| sizes.iter().map(change).collect();
        Ok(match self {
            Kind::Source(id, ty) => Kind::Source(*id, ty.map_sizes(change)),
            Kind::TupleElement(at, ty) => Kind::TupleElement(*at, ty.map_sizes(change)),
            Kind::Sort(sort) => Kind::Sort(Sort { keep: change(&sort.keep), ..*sort }),
            Kind::Fft(fft) => Kind::Fft(Fft { keep: change(&fft.keep), ..*fft }),
            Kind::Collective(it) => Kind::Collective(Collective { ranks: change(&it.ranks), ..it.clone() }),
            Kind::Loop(it) => Kind::Loop(it.map_sizes(change)?.into()),
            Kind::Custom(it) => Kind::Custom(it.map_sizes(change).into()),
            Kind::Mark(Mark::Given(it)) => Kind::Mark(Mark::Given(Pullback(it.0.map_sizes(change)?).into())),
            Kind::Fill(value, shape) => Kind::Fill(*value, reshaped(shape)),
            Kind::Iota(value, shape) => Kind::Iota(change(value), reshaped(shape)),
            Kind::View(view) => Kind::View(View::masked(reshaped(&view.shape), all(&view.index), all(&view.mask))),
            other => other.clone(),
        })
    }
}

impl Type {
    /// The type of a tensor with no elements.
    pub fn nothing() -> Type {
        Type { dtype: DType::Bool, shape: Shape::from_iter([0]) }
    }

    /// The type of one slice along the first axis.
    pub fn slice(&self) -> Type {
        Type { dtype: self.dtype, shape: self.shape[1..].into() }
    }

    /// The bytes that the tensor takes at `sizes`, or `None` if a size is unknown, negative or too large.
    pub fn bytes(&self, sizes: &Sizes) -> Option<u64> {
        let elements = self.shape.elements().eval(sizes)?.try_into().ok()?;
        Some(self.dtype.tensor_bytes(&[elements])? as u64)
    }

    /// The same type with `change` applied to every size.
    pub fn map_sizes(&self, change: &dyn Fn(&Size) -> Size) -> Type {
        Type { dtype: self.dtype, shape: self.shape.iter().map(change).collect() }
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.dtype, self.shape)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Kind::Source(id, _) => write!(f, "source {id}"),
            Kind::Constant(_) => write!(f, "constant"),
            Kind::Fill(value, _) => write!(f, "{value}"),
            Kind::Iota(value, _) => write!(f, "iota({value})"),
            Kind::View(view) => write!(f, "view{view}"),
            Kind::Map(func) => write!(f, "{func}"),
            Kind::Reduce(reducer, axes) => write!(f, "{}{axes:?}", reducer.name()),
            Kind::Matmul(_) => write!(f, "matmul"),
            Kind::Gather(picks) => write!(f, "gather{picks:?}"),
            Kind::Concat(axis) => write!(f, "concat[{axis}]"),
            Kind::Scatter(reducer, picks) => write!(f, "scatter-{}{picks:?}", reducer.map_or("assign", Reducer::name)),
            Kind::Scan(reducer, axis) => write!(f, "scan-{}[{axis}]", reducer.name()),
            Kind::Sort(sort) => write!(f, "{sort:?}"),
            Kind::Assert(claim) => write!(f, "assert-{claim:?}"),
            Kind::Attention(masked_row) => write!(f, "attention-{masked_row:?}"),
            Kind::Factor(kind) => write!(f, "factor-{kind:?}"),
            Kind::Decompose(kind) => write!(f, "decompose-{kind:?}"),
            Kind::Fft(Fft { axis, keep }) => write!(f, "fft[{axis}] to {keep}"),
            Kind::Complex(node) => write!(f, "complex-{node:?}"),
            Kind::Solve(triangle) => write!(f, "solve-{triangle:?}"),
            Kind::Loop(it) => write!(f, "{} {{\n{}}}", it.title(), it.body),
            Kind::Custom(it) => write!(f, "custom {:?}", it.call),
            Kind::Collective(it) => write!(f, "{:?} over {}", it.pattern, it.axis),
            Kind::Sample => write!(f, "sample"),
            Kind::Derivative(it) => write!(f, "derivative-{:?}", it.mode),
            Kind::Mark(Mark::Given(it)) => write!(f, "gradient of {} given", it.0.outputs.len()),
            Kind::Mark(mark) => write!(f, "mark-{mark:?}"),
            Kind::TupleElement(at, _) => write!(f, "tuple-element[{at}]"),
            Kind::Parameter(id, _) => write!(f, "parameter {id}"),
        }
    }
}
