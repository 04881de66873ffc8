//! An operand of a matmul, as the lines in which a tensor-core kernel loads it.
//!
//! A *line* runs along the inner axis, so it is a row of the left operand or a column of the right one. Those of a
//! *transposed* operand run across it.

use super::matrices::{AlignedMatrices, MatrixRequest};
use crate::dtype::DType;
use crate::fuse::MatmulProblem;
use crate::ir::{Core, Element, NodeId};
use crate::schedule::{COLUMN, Job, PART, ROW};
use crate::size::{Shape, Size};

#[derive(Clone, Copy)]
pub struct MatmulOperand<'a> {
    problem: &'a MatmulProblem,
    pub node: NodeId,
    /// The type in which the tensor cores take it.
    pub dtype: DType,
    pub is_right: bool,
    pub is_transposed: bool,
    /// The element of `node` for each of the operand's, if `node` is what that is decoded from.
    source: Option<&'a Element>,
}

impl<'a> MatmulOperand<'a> {
    /// The left operand, and then each right one.
    pub fn all(problem: &'a MatmulProblem, core: &Core) -> Vec<MatmulOperand<'a>> {
        let operand = |matmul: NodeId, is_right: bool| {
            let node = core[matmul].args[usize::from(is_right)];
            MatmulOperand { problem, node, dtype: core[node].ty.dtype, is_right, is_transposed: false, source: None }
        };
        let rights = problem.nodes.iter().map(|&matmul| operand(matmul, true));
        [operand(problem.nodes[0], false)].into_iter().chain(rights).collect()
    }

    /// The tensor that it is decoded from, or else itself.
    pub fn undecoded(self, core: &Core) -> MatmulOperand<'a> {
        let decoded = self.problem.decoded.as_ref().filter(|_| !self.is_right).map(|decoded| &decoded.source);
        let codes = self.problem.scaled.as_ref().map(|scaled| &scaled.sides[usize::from(self.is_right)].source);
        let of_source = |source: &'a Element| MatmulOperand {
            node: source.node,
            dtype: core[source.node].ty.dtype,
            source: Some(source),
            ..self
        };
        decoded.or(codes).map_or(self, of_source)
    }

    pub fn transposed(self) -> MatmulOperand<'a> {
        MatmulOperand { is_transposed: true, ..self }
    }

    /// The lines in each matrix.
    pub fn lines(&self) -> &'a Size {
        if self.is_transposed { &self.problem.extents.k } else { self.outer() }
    }

    /// The elements in each line.
    pub fn length(&self) -> &'a Size {
        if self.is_transposed { self.outer() } else { &self.problem.extents.k }
    }

    fn outer(&self) -> &'a Size {
        if self.is_right { &self.problem.extents.n } else { &self.problem.extents.m }
    }

    /// Its index in matrix `PART`, at `position` of line `ROW`.
    pub fn index(&self, core: &Core, position: Size) -> Vec<Size> {
        let shape = &core[self.problem.nodes[0]].ty.shape;
        let mut index =
            Shape::from(&shape[..shape.len() - 2]).unflatten(&Size::index(PART, &self.problem.extents.batch));
        let line = Size::index(ROW, self.lines());
        index.extend(if self.is_transposed == self.is_right { [line, position] } else { [position, line] });
        match self.source {
            Some(source) => source.at(&index).index,
            None => index,
        }
    }

    /// Its lines, as the rows of a batch of matrices.
    pub fn request(&self, core: &Core) -> MatrixRequest {
        MatrixRequest {
            node: self.node,
            index: self.index(core, Size::index(COLUMN, self.length())),
            dtype: self.dtype,
            batch: self.problem.extents.batch.clone(),
            rows: self.lines().clone(),
            columns: self.length().clone(),
        }
    }

    /// Where its lines are, if they are contiguous and aligned.
    pub fn aligned(&self, job: Job<'_>) -> Option<AlignedMatrices> {
        self.request(&job.fused.core).find(job)
    }
}
