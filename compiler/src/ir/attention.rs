//! The attention node, and the plain nodes that define it.

use super::{Core, Kind, NodeId, OriginId, Type, View};
use crate::dtype::DType;
use crate::error::Result;
use crate::scalar::{Func, Reducer, Scalar};

/// What attention gives for a row whose logits are all `-inf`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum MaskedRow {
    /// NaN, as a softmax does.
    Nan,
    /// Zeros, with 0 for the logarithm of the sum.
    Zero,
}

impl MaskedRow {
    /// The types of the two parts of attention over these arguments.
    pub fn element_types(logits: &Type, values: &Type) -> [Type; 2] {
        let last = logits.shape.len() - 1;
        [
            Type { dtype: values.dtype, shape: logits.shape.with(last, values.shape[last].clone()) },
            Type { dtype: logits.dtype, shape: logits.shape[..last].iter().collect() },
        ]
    }
}

impl Core {
    /// Adds attention, and returns its parts.
    pub fn add_attention(&mut self, masked_row: MaskedRow, args: [NodeId; 2], origin: OriginId) -> Result<[NodeId; 2]> {
        let node = self.add(Kind::Attention(masked_row), &args, origin)?;
        let [mixed, log_sum] = MaskedRow::element_types(&self[args[0]].ty, &self[args[1]].ty);
        Ok([
            self.add(Kind::TupleElement(0, mixed), &[node], origin)?,
            self.add(Kind::TupleElement(1, log_sum), &[node], origin)?,
        ])
    }

    /// The graph with plain nodes in the place of each attention of its own that `keep` does not want. If it `rounds`,
    /// their weights are rounded to the values' dtype, as a kernel's are.
    pub fn with_plain_attention(&self, rounds: bool, keep: impl Fn(NodeId) -> bool) -> Result<Core> {
        let plain = self.transform(|new, node, args| match (&node.kind, args) {
            (Kind::TupleElement(at, _), &[whole]) => match (&new[whole].kind, &new[whole].args[..]) {
                (&Kind::Attention(masked_row), &[logits, values]) if !keep(node.args[0]) => {
                    let product = new[if rounds { values } else { logits }].ty.dtype;
                    Ok(new.add_weighted_sum(masked_row, [logits, values], product, node.origin)?[*at])
                }
                _ => new.add(node.kind.clone(), args, node.origin),
            },
            _ => new.add(node.kind.clone(), args, node.origin),
        })?;
        plain.pruned()
    }

    /// Adds the plain nodes that compute the parts of attention.
    pub fn add_plain_attention(
        &mut self,
        masked_row: MaskedRow,
        args: [NodeId; 2],
        origin: OriginId,
    ) -> Result<[NodeId; 2]> {
        self.add_weighted_sum(masked_row, args, self[args[0]].ty.dtype, origin)
    }

    /// The same, with the weights and the values multiplied in the dtype `product`.
    fn add_weighted_sum(
        &mut self,
        masked_row: MaskedRow,
        [logits, values]: [NodeId; 2],
        product: DType,
        origin: OriginId,
    ) -> Result<[NodeId; 2]> {
        let (Type { dtype, shape }, narrow) = (self[logits].ty.clone(), self[values].ty.dtype);
        let last = shape.len() - 1;
        let mut add = |kind: Kind, args: &[NodeId]| self.add(kind, args, origin);
        let fill = |value: f64| Kind::Fill(Scalar::new(dtype, value), shape[..last].iter().collect());
        let spread = Kind::View(View::new(shape.clone(), |index| index[..last].to_vec()));

        let top = add(Kind::Reduce(Reducer::Max, vec![last]), &[logits])?;
        let [least, zero, one] = [f64::NEG_INFINITY, 0.0, 1.0].map(|value| add(fill(value), &[]));
        let is_blind = add(Kind::Map(Func::Eq), &[top, least?])?;
        let top =
            if masked_row == MaskedRow::Zero { add(Kind::Map(Func::Select), &[is_blind, zero?, top])? } else { top };
        let tops = add(spread.clone(), &[top])?;
        let shifted = add(Kind::Map(Func::Sub), &[logits, tops])?;
        let exponentials = add(Kind::Map(Func::Exp), &[shifted])?;
        let sum = add(Kind::Reduce(Reducer::Sum, vec![last]), &[exponentials])?;
        let sum =
            if masked_row == MaskedRow::Zero { add(Kind::Map(Func::Select), &[is_blind, one?, sum])? } else { sum };
        let (sums, log) = (add(spread, &[sum])?, add(Kind::Map(Func::Log), &[sum])?);
        let weights = add(Kind::Map(Func::Div), &[exponentials, sums])?;
        let mut cast = |x, from, to| if from == to { Ok(x) } else { add(Kind::Map(Func::Cast(to)), &[x]) };
        let operands = [cast(weights, dtype, product)?, cast(values, narrow, product)?];
        let mixed = add(Kind::Matmul, &operands)?;
        let mixed = if narrow == product { mixed } else { add(Kind::Map(Func::Cast(narrow)), &[mixed])? };
        Ok([mixed, add(Kind::Map(Func::Add), &[top, log])?])
    }
}
