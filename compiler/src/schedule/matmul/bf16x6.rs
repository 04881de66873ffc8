//! BF16x6: `f32` on the tensor cores, with the accuracy of `f32` multiply-adds.
//!
//! An `f32` is exactly the sum of three `bf16` *pieces*, each 8 bits below the one before. So a product is the sum of nine
//! products of pieces, of which the three least are below its last bit, and are 0 if it is exact. Three things keep the
//! other six as good as multiply-adds:
//!
//! - The tensor cores truncate their sums. They get only 64 terms at a time, least products first, and that partial sum is
//!   added to the total by an ordinary addition.
//! - Operands are multiplied by [`SCALE`] first, so that a subnormal has all its bits in normal pieces.
//! - An infinity, a NaN or a magnitude that overflows at that scale leaves a sum that is not finite. Such a result is
//!   computed again with multiply-adds.

use super::matrices::{AlignedMatrices, MatrixRequest};
use crate::dtype::DType;
use crate::ir::NodeId;
use crate::lower::Place;
use crate::scalar::{Expr, Func, Scalar, ValueId};
use crate::schedule::builder::Builder;
use crate::schedule::{Task, parameters};

pub const PIECES: u32 = 3;
const SCALE: f64 = (1 << 23) as f64;
/// What a sum of products of pieces has to be multiplied by.
pub const UNSCALE: f64 = 1.0 / (SCALE * SCALE);

parameters! {
    /// What a template needs to split operands itself, and to finish their sums.
    pub struct Scales => {
        scale: Scalar,
        unscale: Scalar,
    }

    /// One product of pieces, which are numbered from the greatest.
    #[derive(Clone, Copy)]
    pub struct Product => {
        pub left: u32,
        pub right: u32,
    }
}

impl Scales {
    pub fn new() -> Scales {
        Scales { scale: Scalar::new(DType::F32, SCALE), unscale: Scalar::new(DType::F32, UNSCALE) }
    }
}

/// The products that make up one of operands in so many `pieces`, from the least.
pub fn products(pieces: u32) -> Vec<Product> {
    (0..pieces).rev().flat_map(|order| (0..=order).map(move |left| Product { left, right: order - left })).collect()
}

impl MatrixRequest {
    /// The pieces of the matrices, which a new task writes to the scratch tensors of `owner` from `first_scratch` on.
    pub fn split(
        &self,
        builder: &Builder<'_>,
        owner: NodeId,
        first_scratch: usize,
        tasks: &mut Vec<Task>,
    ) -> Vec<AlignedMatrices> {
        let places: Vec<_> = (first_scratch..).take(PIECES as usize).map(|at| Place::Scratch(owner, at)).collect();
        self.copy(builder, DType::BF16, &places, tasks, pieces)
    }
}

fn pieces(builder: &mut Builder<'_>, value: ValueId) -> Vec<ValueId> {
    let body = &mut builder.lowering.body;
    let scale = body.add(Expr::Const(Scalar::new(DType::F32, SCALE)), DType::F32);
    let mut rest = body.add(Expr::Apply(Func::Mul, vec![value, scale]), DType::F32);
    let take_piece = |_| {
        let piece = body.add(Expr::Apply(Func::Cast(DType::BF16), vec![rest]), DType::BF16);
        let widened = body.add(Expr::Apply(Func::Cast(DType::F32), vec![piece]), DType::F32);
        rest = body.add(Expr::Apply(Func::Sub, vec![rest, widened]), DType::F32);
        piece
    };
    (0..PIECES).map(take_piece).collect()
}
