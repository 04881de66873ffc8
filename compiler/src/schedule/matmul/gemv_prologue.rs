//! The prologue of a GEMV, in which each block computes the left operand for itself.

use crate::cost::MatmulExtents;
use crate::dtype::DType;
use crate::fuse::{MatmulProblem, Prologue};
use crate::ir::NodeId;
use crate::scalar::Variable;
use crate::schedule::{Builder, COLUMN, ELEMENT, ROW, Slot, WARP, parameters};
use crate::size::Size;

/// The halves in a vector.
const VECTOR_WIDTH: u32 = 8;
/// The halves after each row in shared memory, which spread the rows over the banks.
pub const PROLOGUE_PADDING: u32 = 32;

parameters! {
    /// Each slot sets `elements`, for vector `column` of a `row` of the left operand.
    pub struct PrologueWork => {
        /// The threads that share a row.
        team: u32,
        /// The vectors in a row.
        vectors: u32,
        /// The halves that the operand takes in shared memory.
        elements: u32,
        /// The terms of each sum, which may read the `totals` of those before.
        sums: Vec<Slot>,
        /// The operand itself.
        work: Slot,
    }
}

/// The shared memory that the prologue of `problem` takes, if it has one.
pub fn prologue_bytes(problem: &MatmulProblem) -> u32 {
    let halves = &problem.extents.m * (&problem.extents.k + PROLOGUE_PADDING);
    problem.prologue.as_ref().and(halves.as_constant()).map_or(0, |halves| 2 * halves as u32)
}

impl PrologueWork {
    pub fn new(builder: &mut Builder<'_>, problem: &MatmulProblem, prologue: &Prologue, threads: u32) -> PrologueWork {
        let core = builder.core();
        let MatmulExtents { m, k, .. } = &problem.extents;
        let width = Size::from(VECTOR_WIDTH);
        let position =
            Size::index(ROW, m) * k + Size::index(COLUMN, &k.floor_div(&width)) * &width + Size::index(ELEMENT, &width);
        let elements = |builder: &mut Builder<'_>, node: NodeId| {
            let value = builder.lowering.read(node, &core[node].ty.shape.unflatten(&position));
            Slot::new(VECTOR_WIDTH).assign(Variable::new("elements").at_element(), value)
        };
        let mut sums = Vec::new();
        for (at, &sum) in prologue.sums.iter().enumerate() {
            sums.push(elements(builder, core[sum].args[0]));
            let total = builder.variable(Variable::new("totals").index(at), DType::F32);
            builder.lowering.define(sum, total);
        }
        // A prologue's sizes are constants.
        let rows = m.as_constant().unwrap_or(0) as u32;
        let length = k.as_constant().unwrap_or(0) as u32;
        PrologueWork {
            team: if rows <= 2 { threads } else { WARP },
            vectors: length / VECTOR_WIDTH,
            elements: rows * (length + PROLOGUE_PADDING),
            sums,
            work: elements(builder, core[problem.nodes[0]].args[0]),
        }
    }
}
