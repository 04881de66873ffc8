//! A left operand that passes through the consumers' registers, to be decoded or split into pieces on its way.

use super::config::Tile;
use crate::dtype::DType;
use crate::fuse::MatmulProblem;
use crate::patterns::matrix_index;
use crate::scalar::Variable;
use crate::schedule::builder::Builder;
use crate::schedule::matmul::bf16x6::{Product, Scales, products};
use crate::schedule::matmul::operand::MatmulOperand;
use crate::schedule::{COLUMN, INNER, ROW, Slot, parameters, vector_element};

parameters! {
    pub struct LeftFragments => {
        /// The type that the operand has in shared memory.
        dtype: DType,
        /// Replaces `pair`, which is pair `column` of `row`, by what it decodes to.
        decode: Option<Slot>,
        pieces: u32,
        products: Vec<Product>,
    }

    pub struct Bf16x6 => {
        scales: Scales,
        /// Sets `factors` to those of term `inner` of the result at `row` and `column`.
        term: Slot,
    }
}

impl LeftFragments {
    /// There are none if the tensor cores can take the operand as it is loaded.
    pub fn of(builder: &mut Builder<'_>, problem: &MatmulProblem, tile: Tile) -> Option<LeftFragments> {
        let left = MatmulOperand::all(problem, builder.core())[0];
        let decode = problem.decoded.as_ref().map(|decoded| {
            let pair = Variable::new("pair").at_element();
            builder.lowering.forget_members();
            builder.lowering.hold(decoded.source.node, pair.clone());
            let index = left.index(builder.core(), vector_element(COLUMN, &left.length().floor_div(&2.into()), 2));
            let value = builder.lowering.read(left.node, &index);
            Slot::new(2).assign(pair, builder.lowering.body.before_rounding(value))
        });
        let pieces = tile.pieces();
        (decode.is_some() || pieces > 1).then(|| LeftFragments {
            dtype: left.dtype,
            decode,
            pieces,
            products: products(pieces),
        })
    }
}

impl Bf16x6 {
    pub fn new(builder: &mut Builder<'_>, problem: &MatmulProblem) -> Bf16x6 {
        let core = builder.core();
        let mut term = Slot::new(1);
        for (side, [row, column]) in [[ROW, INNER], [INNER, COLUMN]].into_iter().enumerate() {
            let operand = core[problem.nodes[0]].args[side];
            let factor = builder.lowering.read(operand, &matrix_index(&core[operand].ty.shape, row, column));
            term = term.assign(Variable::new("factors").index(side), factor);
        }
        Bf16x6 { scales: Scales::new(), term }
    }
}
