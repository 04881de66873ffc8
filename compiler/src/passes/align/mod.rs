//! Gives tensor-core matmuls operands that lie in whole vectors of 16 bytes, where that pays.
//!
//! A matrix of halves with 50,257 columns has unaligned rows, and is loaded element by element at a tenth of the speed.
//! [`pad_rows`] lengthens the rows of intermediate values, so that the kernels which make them anyway write aligned rows.
//! [`copy_operands`] then copies what is still unaligned. Both only rewrite the graph: padding is a masked view.

mod copy;
mod matmul;
mod operand;
mod pad;
mod regions;

pub use copy::copy_operands;
pub use pad::pad_rows;

use crate::cost::{Costs, Work};
use crate::ir::Type;

/// The longest unit that rows are padded to, in vectors. It is a cache line.
const LINE_VECTORS: i64 = 8;
/// A row grows by at most one part in this many for a longer unit than a vector.
const SPARE_PARTS: i64 = 32;
/// The additions that take as long as a copy spends on each element.
const COPY_FLOPS: f64 = 32.0;
/// The share of its time that a prepacked copy is charged for. It is made once, but it holds memory for good.
const PREPACKED_SHARE: f64 = 0.05;

/// `length` if it is whole vectors of `vector_width`, and otherwise the length that it is padded to.
fn padded(length: i64, vector_width: i64) -> i64 {
    let spare = |unit: i64| (-length).rem_euclid(unit);
    let units = (0..=LINE_VECTORS.ilog2()).rev().map(|bits| vector_width << bits);
    let cheap = units.map(spare).find(|&added| added <= length / SPARE_PARTS && spare(vector_width) != 0);
    length.saturating_add(cheap.unwrap_or(spare(vector_width)))
}

/// The seconds that a copy of type `ty` adds to a run.
fn copy_seconds(ty: &Type, is_prepacked: bool, costs: Costs<'_>) -> f64 {
    let elements = ty.shape.elements();
    // It is a launch, and the matmul has to wait for it to drain.
    let work = Work {
        bytes: 2.0 * costs.bytes(ty.dtype, &elements),
        flops: COPY_FLOPS * costs.count(&elements),
        launches: 2.0,
    };
    costs.seconds(work) * if is_prepacked { PREPACKED_SHARE } else { 1.0 }
}
