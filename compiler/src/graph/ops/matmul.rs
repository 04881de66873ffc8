//! Matrix products.

use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::graph::Tensor;
use crate::graph::expand::{common_dtype, wrong_dtype};
use crate::graph::op::operations;
use crate::ir::Kind;
use crate::size::{Shape, Size};

operations! {
    impl Tensor {
        /// NumPy's `x @ y`: the product of the last two axes, with the others broadcast. A vector is a row on the left
        /// and a column on the right.
        Matmul: pub fn matmul(x: Tensor<'g>, y: Tensor<'g>) {
            if common_dtype(&[x, y])? == DType::Bool {
                return Err(wrong_dtype("matmul", x, "numbers", DType::I32));
            }
            let a = x.extents();
            let b = y.extents();
            let refuse = |why: String| Error::new(format!("cannot multiply {a} by {b}: {why}"));
            let (Some(k), Some(last)) = (a.last(), b.last()) else {
                return Err(refuse("a matrix product needs at least one axis".into()).help("`*` scales by a scalar"));
            };
            let inner = b.len().saturating_sub(2);
            let y = y.conform(&b.with(inner, k.clone()), || {
                let help = match y.name() {
                    _ if last != k => "the last size on the left must match the last but one on the right".into(),
                    Some(name) => format!("transpose {name:?}"),
                    None => "transpose the right operand".into(),
                };
                refuse(format!("the inner sizes {k} and {} differ", b[inner])).help(help)
            })?;

            // With no batch on the right, the batch on the left is just more rows.
            if b.len() <= 2 {
                let rows = &a[..a.len() - 1];
                let columns = &b[1..];
                let matrices = [x.reshape((elements(rows), k)), y.reshape((k, elements(columns)))];
                return Ok(x.graph.node(Kind::Matmul(matrices[0].dtype()), &matrices).reshape([rows, columns].concat()));
            }
            let (batch, rows) = a[..a.len() - 1].split_at(a.len().saturating_sub(2));
            let batch = x.graph.broadcast_shapes(&batch.into(), &b[..inner].into(), |m, n| {
                refuse(format!("the batch sizes {m} and {n} differ")).help("they must match, or one must be 1")
            })?;
            let stacked = |x: Tensor<'g>, matrix: [Size; 2]| x.stretch(&[&batch[..], &matrix].concat().into());
            let matrices = [stacked(x, [elements(rows), k.clone()]), stacked(y, [k.clone(), last.clone()])];
            let product = x.graph.node(Kind::Matmul(matrices[0].dtype()), &matrices);
            Ok(if rows.is_empty() { product.squeeze(-2) } else { product })
        }

        /// `x @ weight.T + bias`, where `weight` is `[outputs, inputs]` as in PyTorch.
        Linear: pub fn linear(x: Tensor<'g>, weight: Tensor<'g>, bias: Option<Tensor<'g>> = None) {
            let inputs = x.dim(-1).into();
            let error = || {
                Error::new(format!("cannot apply the weight {} to {}", weight.extents(), x.extents()))
                    .help(format!("the weight must be [outputs, {inputs}]; `matmul` takes it the other way round"))
            };
            let outputs = weight.extents().first().ok_or_else(error)?.clone();
            let product = x.matmul(weight.conform(&[&outputs, &inputs].into(), error)?.t());
            bias.map_or(Ok(product), |bias| Ok(product + per_feature(bias, "bias", product)?))
        }
    }
}

fn elements(sizes: &[Size]) -> Size {
    sizes.iter().product()
}

/// `parameter`, which must have the dtype of `x` and one element for each position along its last axis.
pub(super) fn per_feature<'g>(parameter: Tensor<'g>, what: &str, x: Tensor<'g>) -> Result<Tensor<'g>> {
    common_dtype(&[x, parameter])?;
    let shape = Shape::from([x.dim(-1)]);
    parameter.conform(&shape, || {
        Error::new(format!("the {what} {} does not fit {}", parameter.extents(), x.extents()))
            .help(format!("its shape must be {shape}"))
    })
}
