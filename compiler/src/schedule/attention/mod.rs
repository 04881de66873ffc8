//! Schedules flash attention and its gradients, on the tensor cores or without them. The scores are never stored.
//!
//! A block owns a tile of rows, whose operands are *stationary*, and *streams* the keys and the values past them. For each
//! tile of keys it computes the scores, applies the fused *score function* (a scale, a bias, a mask), keeps an online
//! softmax, and adds the probabilities times the values to its sums. A gradient has the same loop with no softmax, since its
//! score function gives the probabilities outright.

mod block_mask;
mod output;
mod simt;
mod tensor_core;

use super::matmul::matrices::MatrixRequest;
use super::{Builder, COLUMN, INNER, Instance, Job, ROW, Task};
use crate::dtype::DType;
use crate::fuse::AttentionProblem;
use crate::ir::{Core, NodeId};
use crate::patterns::{Score, is_large_enough_to_split, matrix_index};
use crate::scalar::{ValueId, Variable};
use crate::size::Size;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AttentionStrategy {
    TensorCore(tensor_core::FlashConfig),
    Simt(simt::SimtFlashConfig),
}

pub fn candidates(job: Job<'_>, problem: &AttentionProblem) -> Vec<AttentionStrategy> {
    let tensor_core = || tensor_core::candidates(job, problem).into_iter().map(AttentionStrategy::TensorCore);
    let simt = || simt::candidates(job, problem).into_iter().map(AttentionStrategy::Simt);
    // Pieces are not worth making for the few queries that split-KV is for.
    let should_split = || {
        problem.flash.suits_bf16x6
            && is_large_enough_to_split(&job.fused.core, problem.lead, job.costs)
            && problem.kv_splits(job, 64).next().is_none()
    };
    match problem.flash.half {
        Some(_) => tensor_core().collect(),
        None if should_split() => tensor_core().chain(simt()).collect(),
        None => simt().collect(),
    }
}

pub fn build(builder: Builder<'_>, problem: &AttentionProblem, strategy: &AttentionStrategy) -> Vec<Task> {
    match strategy {
        AttentionStrategy::TensorCore(config) => tensor_core::build(builder, problem, config),
        AttentionStrategy::Simt(config) => simt::build(builder, problem, config, None),
    }
}

/// The operands of one score, each with a head in every row.
struct ScoreOperands {
    /// The one whose rows stay with a block.
    stationary: MatrixRequest,
    /// The one whose rows stream past.
    streamed: MatrixRequest,
    /// Whether the stationary one is the right operand of its matmul.
    is_transposed: bool,
}

impl AttentionProblem {
    /// The type of the sums.
    fn accumulator(&self, core: &Core) -> DType {
        core[core[self.lead].args[1]].ty.dtype.computed_as()
    }

    /// The index of the probability at `PART`, `ROW` and `INNER`.
    fn point(&self, core: &Core) -> Vec<Size> {
        matrix_index(&core[core[self.lead].args[0]].ty.shape, ROW, INNER)
    }

    fn request(&self, core: &Core, node: NodeId, index: Vec<Size>, rows: &Size, columns: &Size) -> MatrixRequest {
        let dtype = self.flash.half.unwrap_or(core[node].ty.dtype);
        MatrixRequest { node, index, dtype, batch: self.batch.clone(), rows: rows.clone(), columns: columns.clone() }
    }

    fn score_operands(&self, core: &Core) -> Vec<ScoreOperands> {
        let point = self.point(core);
        let operands = |Score { node, index }: &Score| {
            let args = &core[*node].args;
            let (batch, matrix) = index.split_at(index.len() - 2);
            let head_dim = &core[args[0]].ty.shape[batch.len() + 1];
            let operand = |side: usize, rows: &Size| {
                // A head is a row of the left operand, and a column of the right one.
                let mut matrix = [Size::index(ROW, rows), Size::index(COLUMN, head_dim)];
                matrix.rotate_left(side);
                self.request(core, args[side], [batch, &matrix].concat(), rows, head_dim)
            };
            let is_transposed = *matrix != point[point.len() - 2..];
            ScoreOperands {
                stationary: operand(is_transposed.into(), &self.queries),
                streamed: operand((!is_transposed).into(), &self.keys),
                is_transposed,
            }
        };
        self.flash.scores.iter().map(operands).collect()
    }

    /// What the probabilities of `end` multiply.
    fn values(&self, core: &Core, end: NodeId) -> MatrixRequest {
        let values = core[end].args[1];
        let index = matrix_index(&core[values].ty.shape, ROW, COLUMN);
        self.request(core, values, index, &self.keys, &self.head_dim.into())
    }

    /// The score function: for each end its probability, or for a softmax its logit, given the template's `scoresN[at]`.
    fn lower_score_function(&self, builder: &mut Builder<'_>) -> Vec<ValueId> {
        let core = builder.core();
        for (number, score) in self.flash.scores.iter().enumerate() {
            builder.lowering.provide(
                score.node,
                score.index.clone(),
                Variable::new("scores").numbered(number).at("at"),
            );
        }
        self.ends.iter().map(|&end| builder.lowering.read(core[end].args[0], &self.point(core))).collect()
    }

    /// What multiplies the probability at `ROW` and `INNER` after the softmax, if anything does.
    fn lower_factor(&self, builder: &mut Builder<'_>) -> Option<ValueId> {
        let core = builder.core();
        core[self.lead].args.get(2).map(|&factors| builder.lowering.read(factors, &self.point(core)))
    }

    /// The task that launches the attention's own kernel.
    fn task(&self, mut builder: Builder<'_>, instance: Instance, blocks: Size, threads: u32) -> Task {
        let probabilities = &self.batch * &self.queries * &self.keys;
        let score_terms: Size = self.score_operands(builder.core()).into_iter().map(|it| it.stationary.columns).sum();
        builder.flops = &probabilities * (score_terms + self.head_dim * self.ends.len() as u32) * 2;
        builder.finish(instance, blocks, threads, &probabilities)
    }
}
