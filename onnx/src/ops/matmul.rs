//! Matrix products.

use symfuse_compiler::error::Result;
use symfuse_compiler::graph::Tensor;

use super::{ensure, lined_up, operators, wide, widely};
use crate::node::Node;

operators! {
    "MatMul" Product => |n| matmul(n, n.x(0)?, n.x(1)?);
    "Gemm" Product => |n| gemm(n)?;
    "Einsum" Product => |n| n.g.einsum(n.required("equation", Node::text)?, n.rest(0)?);
    "GroupedMatMul" Product => |n| grouped(n)?;
    "Det" => |n| widely(n.x(0)?, Tensor::det);
}

pub fn matmul<'g>(n: &Node<'_, 'g>, x: Tensor<'g>, y: Tensor<'g>) -> Tensor<'g> {
    // Only the batch axes broadcast.
    let batch = |x: Tensor<'g>| [&x.shape()[..x.rank().saturating_sub(2)], &[x.graph().dim(1); 2]].concat();
    let x = lined_up(n, x, &batch(y));
    x.matmul(lined_up(n, y, &batch(x)))
}

fn gemm<'g>(n: &Node<'_, 'g>) -> Result<Tensor<'g>> {
    let [a, b] = n.xs()?;
    ensure(b.rank() == 2, format!("Gemm needs a matrix on the right, but was given {b:?}"))?;
    let [a, b] =
        [(a, "transA"), (b, "transB")].map(|(x, name)| if n.flag(name, false) && x.rank() > 1 { x.t() } else { x });
    let alpha = n.float("alpha", 1.0);
    let beta = n.float("beta", 1.0);
    let c = n.optional(2)?.filter(|_| beta != 0.0);
    if alpha == 1.0 && c.is_none() {
        return Ok(a.matmul(b));
    }
    // Halves that are widened for a product still go to the tensor cores, whose accumulator is then the result.
    let scaled = |x: Tensor<'g>, factor: f64| if factor == 1.0 { x } else { widely(x, |x| x * factor) };
    let product = scaled(wide(a).matmul(wide(b)), alpha);
    Ok(c.map_or(product, |c| product + scaled(wide(c), beta).broadcast_to(product.shape())).cast(a.dtype()))
}

fn grouped<'g>(n: &Node<'_, 'g>) -> Result<Tensor<'g>> {
    let [x, weights, groups] = n.xs()?;
    let weights = if n.flag("transB", false) { weights.t() } else { weights }.take(groups, 0);
    let product = |x: Tensor<'g>, weights: Tensor<'g>| x.unsqueeze(1).unsqueeze(1).matmul(weights).squeeze(2);
    Ok(match n.optional(3)? {
        Some(bias) => (product(wide(x), wide(weights)) + wide(bias.take(groups, 0))).cast(x.dtype()),
        None => product(x, weights),
    })
}
