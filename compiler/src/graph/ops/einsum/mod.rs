//! Sums of products in Einstein's notation, as a series of matrix products.

mod equation;

use std::collections::BTreeMap;

use self::equation::{Equation, Label, describe, set_of};
use crate::contraction_path::{Labels, Problem};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::graph::expand::{common_dtype, wrong_dtype};
use crate::graph::op::operations;
use crate::graph::{Graph, Tensor};
use crate::ir::{Kind, View};
use crate::limits;
use crate::scalar::Reducer;
use crate::size::{Shape, Size};

/// Enough to search every order of 12 operands.
const MAX_SUBSETS: usize = 1 << 12;

/// The size of each label.
type Extents = BTreeMap<Label, Size>;

operations! {
    impl Graph {
        /// NumPy's `einsum`, as in `Einsum("...ij,jk->...ik", ["a", "b"])`: the product of the operands, summed over the
        /// letters that the result lacks. They are multiplied in the order that is cheapest at the sizes' hints, which
        /// beyond 12 operands is estimated.
        Einsum: pub fn einsum(g, equation: String, operands: Vec<Tensor<'g>>) {
            limits::EINSUM_OPERANDS.check(operands.len())?;
            let ranks: Vec<_> = operands.iter().map(|x| x.rank()).collect();
            let equation = Equation::new(&equation, &ranks)?;
            let dtype = common_dtype(&operands)?;
            if dtype == DType::Bool {
                return Err(wrong_dtype("einsum", operands[0], "numbers", DType::I32));
            }
            let extents = extents(g, &operands, &equation)?;
            let factors = operands.iter().zip(&equation.operands).map(|(&x, labels)| Factor::new(x, labels, &extents));
            let factors: Vec<_> = factors.collect();

            let result = set_of(&equation.result);
            // A value on the way may be out of the range of `f16`, though the operands and the result are within it.
            let held = if dtype == DType::F16 && has_intermediates(&factors, result) { DType::F32 } else { dtype };
            let mut factors: Vec<_> = factors.into_iter().map(|it| Some(Factor { tensor: it.tensor.cast(held), ..it })).collect();
            for pair in order(g, &factors, result, &extents) {
                let [Some(a), Some(b)] = pair.map(|at| factors[at].take()) else { break };
                let needed = factors.iter().flatten().fold(result, |needed, other| needed | other.set());
                factors.push(Some(a.times(&b, needed, &extents)));
            }
            let product = factors.pop().flatten().ok_or_else(|| Error::internal("einsum lost an operand"))?;
            Ok(product.summed(result).arranged(&equation.result, &extents).cast(dtype))
        }
    }
}

/// The sizes of the labels, which broadcast between operands and must match within one.
fn extents(g: &Graph, operands: &[Tensor<'_>], equation: &Equation) -> Result<Extents> {
    let mut extents = Extents::new();
    for (x, labels) in operands.iter().zip(&equation.operands) {
        let mut own = Extents::new();
        for (&label, size) in labels.iter().zip(x.extents().iter()) {
            let error = |other: &Size| {
                Error::new(format!("in the operand {x:?}, {} has size {size}, but it is also {other}", describe(label)))
                    .help("axes with the same letter must have the same size")
            };
            let first = own.entry(label).or_insert_with(|| size.clone());
            g.require_equal(first, size, || error(first))?;
            let known = extents.entry(label).or_insert(Size::ONE);
            *known = g.broadcast_shapes(&[&*known].into(), &[&*first].into(), |other, _| error(other))?[0].clone();
        }
    }
    Ok(extents)
}

/// Whether it takes more than one sum or product to get the labels `result` from `factors`.
fn has_intermediates(factors: &[Factor<'_>], result: Labels) -> bool {
    match factors {
        [_] => false,
        [a, b] => (a.set() ^ b.set()) & !result != 0,
        _ => true,
    }
}

/// The pairs to multiply. The operands are numbered from 0, and each product takes the next number.
fn order(g: &Graph, factors: &[Option<Factor<'_>>], result: Labels, extents: &Extents) -> Vec<[usize; 2]> {
    let hints = g.state.borrow().core.interface.hints();
    let mut sizes = [1.0; Labels::BITS as usize];
    for (&label, size) in extents {
        sizes[usize::from(label)] = size.eval(&hints).unwrap_or(i64::MAX).max(1) as f64;
    }
    let operands: Vec<_> = factors.iter().flatten().map(Factor::set).collect();
    let problem =
        Problem { operands: &operands, result, extents: &sizes, tries_outer_products: true, max_subsets: MAX_SUBSETS };
    problem.path(&|[a, b], _| problem.elements(a.labels | b.labels)).pairs
}

/// A tensor with a different label for each axis.
struct Factor<'g> {
    tensor: Tensor<'g>,
    labels: Vec<Label>,
}

impl<'g> Factor<'g> {
    /// The operand `x`, of which a repeated label takes the diagonal. An axis that only broadcasts is dropped.
    fn new(x: Tensor<'g>, given: &[Label], extents: &Extents) -> Factor<'g> {
        let mut labels = Vec::new();
        for (label, size) in given.iter().zip(x.extents().iter()) {
            if *size != 1 && !labels.contains(label) {
                labels.push(*label);
            }
        }
        let view = View::new(shape_of(&labels, extents), |index| coordinates(given, &labels, &index));
        let stretched = View::broadcast(&x.extents(), shape_of(given, extents));
        Factor { tensor: x.view(stretched).view(view), labels }
    }

    fn set(&self) -> Labels {
        set_of(&self.labels)
    }

    /// Those of its labels that are in `set`, in order.
    fn among(&self, set: Labels) -> Vec<Label> {
        self.labels.iter().copied().filter(|label| set >> label & 1 == 1).collect()
    }

    /// The sum over its labels that are not `needed`.
    fn summed(&self, needed: Labels) -> Factor<'g> {
        let axes: Vec<_> = (0..self.labels.len()).filter(|&axis| needed >> self.labels[axis] & 1 == 0).collect();
        Factor { tensor: self.tensor.reduce(Reducer::Sum, &axes, false), labels: self.among(needed) }
    }

    /// The tensor with the axes `labels`, which include its own.
    fn arranged(&self, labels: &[Label], extents: &Extents) -> Tensor<'g> {
        self.tensor.view(View::new(shape_of(labels, extents), |index| coordinates(&self.labels, labels, &index)))
    }

    /// The product of the two, summed over the labels that are not `needed`.
    fn times(&self, other: &Factor<'g>, needed: Labels, extents: &Extents) -> Factor<'g> {
        let a = self.summed(needed | other.set());
        let b = other.summed(needed | self.set());
        let batch = a.among(b.set() & needed);
        let inner = a.among(b.set() & !needed);
        let rows = a.among(!b.set());
        let columns = b.among(!a.set());
        let labels = [&batch[..], &rows, &columns].concat();
        let dtype = a.tensor.dtype();

        // An outer product or a batch of inner products is no matrix product, and fuses with its neighbours.
        if inner.is_empty() || labels == batch {
            let labels = [labels, inner].concat();
            let [a, b] = [a, b].map(|factor| factor.arranged(&labels, extents).cast(dtype.computed_as()));
            let sum = Factor { tensor: a * b, labels }.summed(needed);
            return Factor { tensor: sum.tensor.cast(dtype), ..sum };
        }
        let matrices = [(a, [&rows, &inner]), (b, [&inner, &columns])].map(|(factor, sides)| {
            let merged = sides.map(|side| shape_of(side, extents).elements());
            let arranged = factor.arranged(&[&batch[..], sides[0], sides[1]].concat(), extents);
            arranged.reshape([&shape_of(&batch, extents)[..], &merged].concat())
        });
        Factor {
            tensor: self
                .tensor
                .graph
                .node(Kind::Matmul(matrices[0].dtype()), &matrices)
                .reshape(shape_of(&labels, extents)),
            labels,
        }
    }
}

fn shape_of(labels: &[Label], extents: &Extents) -> Shape {
    labels.iter().map(|label| &extents[label]).collect()
}

/// For each of `wanted`, its part of an `index` whose axes are `labels`, or 0 if it has none.
fn coordinates(wanted: &[Label], labels: &[Label], index: &[Size]) -> Vec<Size> {
    let along = |label| labels.iter().position(|other| other == label).map_or(Size::ZERO, |axis| index[axis].clone());
    wanted.iter().map(along).collect()
}
