//! Sequences and optionals, which exist only while importing.

use symfuse_compiler::array::Array;
use symfuse_compiler::error::{Error, Result};
use symfuse_compiler::graph::Tensor;

use super::{axis_of, ensure, operators, shape};
use crate::fold;
use crate::known::Known;
use crate::node::Node;
use crate::value::{Form, Value};

operators! {
    /// A sequence cannot be an input or an output of the model.
    "SequenceEmpty" Unfolded => |n| n.dtype("dtype").map(|_| sequence(Vec::new()))?;
    "SequenceConstruct" Unfolded => |n| sequence((0..n.inputs()).map(|at| item(n, at)).collect::<Result<_>>()?);
    /// The position must be known.
    "SequenceInsert" Unfolded => |n| insert(n, items(n)?)?;
    /// The position must be known.
    "SequenceErase" Unfolded => |n| erase(n, items(n)?)?;
    /// The position must be known.
    "SequenceAt" Unfolded => |n| at(n, items(n)?)?;
    "SequenceLength" Unfolded => |n| Value::from(Known::from(&Array::from(items(n)?.len() as i64)));
    /// The number of parts must be known.
    "SplitToSequence" Unfolded => |n| split(n)?;
    "ConcatFromSequence" Unfolded => |n| concat(n)?;
    /// An optional cannot be an input or an output of the model.
    "OptionalHasElement" Unfolded => |n| Value::from(Known::from(&Array::from(n.value(0).is_ok())));
    "OptionalGetElement" Unfolded => |n| n.value(0)?.clone();
}

fn sequence(items: Vec<Value<'_>>) -> Value<'_> {
    Form::Sequence(items).into()
}

/// An input that is to go into a sequence, which holds only tensors.
fn item<'g>(n: &Node<'_, 'g>, at: usize) -> Result<Value<'g>> {
    n.ty(at).and(n.value(at).cloned())
}

fn items<'g>(n: &Node<'_, 'g>) -> Result<Vec<Value<'g>>> {
    match &n.value(0)?.form {
        Form::Sequence(items) => Ok(items.clone()),
        _ => Err(Error::new(format!("{} needs a sequence", n.proto.operator))),
    }
}

fn at<'g>(n: &Node<'_, 'g>, mut items: Vec<Value<'g>>) -> Result<Value<'g>> {
    Ok(items.swap_remove(axis_of(n.integer(1)?, items.len())?))
}

fn insert<'g>(n: &Node<'_, 'g>, mut items: Vec<Value<'g>>) -> Result<Value<'g>> {
    let position = n.has(2).then(|| n.integer(2)).transpose()?.filter(|&at| at != items.len() as i64);
    items.insert(position.map_or(Ok(items.len()), |at| axis_of(at, items.len()))?, item(n, 1)?);
    Ok(sequence(items))
}

fn erase<'g>(n: &Node<'_, 'g>, mut items: Vec<Value<'g>>) -> Result<Value<'g>> {
    items.remove(axis_of(if n.has(1) { n.integer(1)? } else { -1 }, items.len())?);
    Ok(sequence(items))
}

fn split<'g>(n: &Node<'_, 'g>) -> Result<Value<'g>> {
    let x = n.x(0)?;
    let axis = n.int("axis", 0);
    let keep = n.flag("keepdims", true) || n.has(1);
    let sizes = if n.has(1) && n.ty(1)?.1.len() == 1 {
        n.sizes(1)?
    } else {
        let length = x.dim(axis);
        let size = if n.has(1) { n.size(1)? } else { n.g.dim(1) };
        let count = n.fixed(length.div_ceil(size), "the number of parts of a SplitToSequence")?;
        ensure(count <= fold::LIMIT as i64, format!("a sequence of {count} tensors is too long"))?;
        (0..count).map(|part| size.min(length - size * part)).collect()
    };
    Ok(sequence(
        x.split(axis, sizes).into_iter().map(|part| if keep { part } else { part.squeeze(axis) }.into()).collect(),
    ))
}

fn concat<'g>(n: &Node<'_, 'g>) -> Result<Tensor<'g>> {
    let parts = items(n)?.iter().map(|item| item.tensor(n.g)).collect::<Result<Vec<_>>>()?;
    let axis = n.required("axis", Node::try_int)?;
    if n.flag("new_axis", false) { Ok(n.g.stack(parts, axis)) } else { shape::concat(parts, axis) }
}
