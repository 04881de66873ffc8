//! Full Jacobians: one sweep, with an axis added for all the seeds at once.

use std::collections::HashMap;

use super::cotangent::Cotangent;
use super::value::Value;
use super::{forward, loops, reverse};
use crate::error::Result;
use crate::ir::{Kind, Loop, Node, NodeId, View};
use crate::size::Size;

/// The derivative of `y` by `x`: by rows in reverse mode, or by columns in forward mode if those are fewer.
pub fn jacobian<'b>(y: Value<'b>, x: Value<'b>) -> Result<Value<'b>> {
    let b = y.b;
    let is_tall = b.hint(&y.shape().elements()) > b.hint(&x.shape().elements());
    let tangent = b.unknown(x.ty());
    // A gradient that was given may have no transpose.
    let (by_rows, seed, one) = match is_tall.then(|| forward::push(b, vec![(x, tangent)], &[y])) {
        Some(Ok(column)) => (false, tangent, column[0]),
        _ => {
            let cotangent = b.unknown(y.ty());
            (true, cotangent, reverse::pull(b, vec![(y, Cotangent::holey(cotangent))], &[x])?[0])
        }
    };
    let shape = seed.shape();
    let count = seed.shape().elements();
    let units = b.iota(&shape.stacked(&count), |at| shape.flatten(&at[1..]) - &at[0]).eq(0.0).cast(seed.dtype());
    let all = for_each(seed, units, one)?.cast(x.dtype());
    Ok(all.view(View::new(y.shape().iter().chain(x.shape().iter()).collect(), |at| {
        let (row, column) = at.split_at(y.shape().len());
        let (of_seed, others) = if by_rows { (row, column) } else { (column, row) };
        [&[shape.flatten(of_seed)], others].concat()
    })))
}

/// What `result` is with each slice of `values` in the place of `leaf`, stacked.
fn for_each<'b>(leaf: Value<'b>, values: Value<'b>, result: Value<'b>) -> Result<Value<'b>> {
    let b = leaf.b;
    let count = &values.shape()[0].clone();
    let repeated = |x: Value<'b>| x.spread(&x.shape().stacked(count), &[0]);
    let mut stacks: HashMap<NodeId, Value<'b>> = [(leaf.id, values)].into();
    for node in reverse::between(b, &[leaf], &[result]).into_iter().map(|id| b.value(id)) {
        let args = node.args();
        let is_stacked = |arg: &Value<'_>| stacks.contains_key(&arg.id);
        b.blame(node.origin());
        let stack = match node.kind() {
            Kind::TupleElement(..) if args[0].args().iter().any(is_stacked) => in_turn(node, &stacks, count)?,
            kind if kind.is_tuple() || !args.iter().any(is_stacked) => continue,
            // The seeds are just more rows.
            Kind::Matmul(_) if node.shape().len() == 2 && !is_stacked(&args[1]) => {
                let rows = [count * &node.shape()[0], args[0].shape()[1].clone()].into_iter().collect();
                stacks[&args[0].id].reshape(rows).matmul(args[1]).reshape(node.shape().stacked(count))
            }
            kind => match kind.stacked(count) {
                Some(kind) => {
                    let stack = |arg: &Value<'b>| stacks.get(&arg.id).copied().unwrap_or_else(|| repeated(*arg));
                    b.node(kind, &Vec::from_iter(args.iter().map(stack)))
                }
                None => in_turn(node, &stacks, count)?,
            },
        };
        stacks.insert(node.id, stack);
    }
    Ok(stacks.get(&result.id).copied().unwrap_or_else(|| repeated(result)))
}

/// The stack for `node`, from a loop over the seeds. The elements of one tuple get the same loop.
fn in_turn<'b>(node: Value<'b>, stacks: &HashMap<NodeId, Value<'b>>, count: &Size) -> Result<Value<'b>> {
    let b = node.b;
    let inner = node.b.body();
    let whole = if let Kind::TupleElement(..) = node.kind() { node.args()[0] } else { node };
    let args = whole.args();
    let mut order = Vec::from_iter(0..args.len());
    order.sort_by_key(|&at| !stacks.contains_key(&args[at].id));
    let mut sources: Vec<_> = order.iter().map(|&at| (at, inner.source(args[at].ty()))).collect();
    sources.sort_by_key(|(at, _)| *at);
    let copy = inner.node(whole.kind(), &Vec::from_iter(sources.into_iter().map(|(_, source)| source)));

    let position_of = |other: &Node| match other.kind {
        Kind::TupleElement(position, _) if other.args[0] == whole.id => Some(position),
        _ => None,
    };
    let used: Vec<usize> = b.core().nodes().iter().filter_map(position_of).collect();
    let position = used.iter().position(|&used| position_of(&b.core()[node.id]) == Some(used));
    let outputs: Vec<_> = used.into_iter().map(|position| copy.element(position)).collect();
    let body = inner.region(if outputs.is_empty() { std::slice::from_ref(&copy) } else { &outputs })?;

    let sliced = args.iter().filter(|arg| stacks.contains_key(&arg.id)).count();
    let args: Vec<_> = order.iter().map(|&at| *stacks.get(&args[at].id).unwrap_or(&args[at])).collect();
    let it = Loop { trips: count.clone(), reverse: false, carried: 0, sliced, recompute: false, body };
    Ok(loops::add(b, it, &args)?[position.unwrap_or(0)])
}
