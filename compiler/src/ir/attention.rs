//! The attention node, and the plain nodes that define it.

use super::{Builder, Core, Kind, NodeId, Type, View};
use crate::dtype::DType;
use crate::error::Result;
use crate::scalar::{Func, Reducer};
use crate::size::Shape;

/// What attention gives for a row whose logits are all `-inf`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum MaskedRow {
    /// NaN, as a softmax does.
    Nan,
    /// Zeros, with 0 for both statistics.
    Zero,
}

/// The elements of an attention's tuple: its result, and then the statistics that its gradient needs of each row. Those are
/// the greatest logit, and the logarithm of the sum of the exponentials less that.
///
/// They are not added up into a log-sum-exp, since a large maximum, such as that of a finite mask, would absorb the other.
pub(super) fn element_types(logits: &Type, values: &Type) -> Vec<Type> {
    let last = logits.shape.len() - 1;
    let result = Type { dtype: values.dtype, shape: logits.shape.with(last, values.shape[last].clone()) };
    let statistic = Type { dtype: logits.dtype, shape: logits.shape[..last].into() };
    vec![result, statistic.clone(), statistic]
}

impl Core {
    /// The graph with plain nodes in the place of each attention of its own that `keep` does not want. If it `rounds`,
    /// their probabilities are rounded to the values' dtype, as a kernel's are.
    pub fn with_plain_attention(&self, rounds: bool, keep: impl Fn(NodeId) -> bool) -> Result<Core> {
        let plain = self.transform(|new, node, args| {
            if let (Kind::TupleElement(position, _), &[tuple]) = (&node.kind, args)
                && let Kind::Attention(masked_row) = new[tuple].kind
                && !keep(node.args[0])
            {
                let args = new[tuple].args.clone();
                let operands = new[args[usize::from(rounds)]].ty.dtype;
                return Ok(new.builder(node.origin).plain_attention(masked_row, &args, operands)?[*position]);
            }
            new.add(node.kind.clone(), args, node.origin)
        })?;
        plain.pruned()
    }
}

impl Builder<'_> {
    /// An attention. Returns its result.
    pub fn attention(&mut self, masked_row: MaskedRow, logits: NodeId, values: NodeId) -> Result<NodeId> {
        let tuple = self.add(Kind::Attention(masked_row), &[logits, values])?;
        self.element(tuple, 0)
    }

    /// The plain nodes that compute the tuple of an attention of `args`, with its matmul in the dtype `operands`.
    pub fn plain_attention(&mut self, masked_row: MaskedRow, args: &[NodeId], operands: DType) -> Result<[NodeId; 3]> {
        let (logits, values) = (args[0], args[1]);
        let Type { dtype, shape } = self[logits].ty.clone();
        let last = shape.len() - 1;
        let rows = Shape::from(&shape[..last]);
        let along_keys = View::new(shape, |index| index[..last].to_vec());

        let greatest = self.reduce(Reducer::Max, logits, [last])?;
        let minus_infinity = self.fill(dtype, rows.clone(), f64::NEG_INFINITY)?;
        let is_masked = self.map(Func::Eq, &[greatest, minus_infinity])?;
        let unless_masked = |builder: &mut Self, value: NodeId, otherwise: f64| match masked_row {
            MaskedRow::Nan => Ok(value),
            MaskedRow::Zero => {
                let otherwise = builder.fill(dtype, rows.clone(), otherwise)?;
                builder.map(Func::Select, &[is_masked, otherwise, value])
            }
        };
        let row_max = unless_masked(self, greatest, 0.0)?;
        let shift = self.view(row_max, along_keys.clone())?;
        let shifted = self.map(Func::Sub, &[logits, shift])?;
        let exponentials = self.map(Func::Exp, &[shifted])?;
        let sum = self.reduce(Reducer::Sum, exponentials, [last])?;
        let sum = unless_masked(self, sum, 1.0)?;
        let sums = self.view(sum, along_keys)?;
        let log_sum = self.map(Func::Log, &[sum])?;
        let mut probabilities = self.map(Func::Div, &[exponentials, sums])?;
        if let Some(&factors) = args.get(2) {
            probabilities = self.map(Func::Mul, &[probabilities, factors])?;
        }
        let factors = [self.cast(probabilities, operands)?, self.cast(values, operands)?];
        let result = self.matmul(factors[0], factors[1])?;
        Ok([self.cast(result, self[values].ty.dtype)?, row_max, log_sum])
    }
}
