//! Constant folding, by the reference evaluator, so that it cannot disagree with `cpu`.

use crate::ir::{Kind, Node, NodeId};
use crate::reference::evaluate_node;
use crate::rewrite::rewriter::Rewriter;
use crate::rewrite::rule::{Rule, replacement};
use crate::scalar::Scalar;
use crate::size::{Shape, Sizes};

/// Larger results are left to the device rather than carried in the plan.
const MAX_FOLDED_ELEMENTS: i64 = 4096;
/// A concat of this many constants is folded whatever its size, if its pieces are this small on average.
const MIN_TABLE_PIECES: usize = 8;
const MAX_TABLE_PIECE: usize = 64;

pub fn rules() -> Vec<Rule> {
    vec![replacement("fold-constant", fold_constant), replacement("fold-fill", fold_fill)]
}

/// Whatever is visibly one value everywhere.
fn fold_fill(rw: &mut Rewriter<'_>, node: NodeId) -> Option<NodeId> {
    let Node { kind, args, ty, .. } = &rw[node];
    let fill = |&arg: &NodeId| if let Kind::Fill(value, _) = rw[arg].kind { Some(value) } else { None };
    let fills = || args.iter().map(fill).collect::<Option<Vec<_>>>();
    let value = match kind {
        Kind::Map(func) => func.apply(&fills()?),
        Kind::View(view) => fill(&args[0]).filter(|value| view.mask.is_empty() || value.bits() == 0)?,
        Kind::Concat(_) => uniform(fills()?.into_iter())?,
        Kind::Constant(array) => uniform(array.scalars())?,
        Kind::Iota(value, _) => Scalar::new(ty.dtype, value.as_constant()?),
        _ => return None,
    };
    rw.add(Kind::Fill(value, ty.shape.clone()), &[])
}

fn uniform(mut values: impl Iterator<Item = Scalar>) -> Option<Scalar> {
    values.next().filter(|first| values.all(|value| value == *first))
}

/// A small result that depends on the graph's own constants alone.
fn fold_constant(rw: &mut Rewriter<'_>, node: NodeId) -> Option<NodeId> {
    let Node { kind, args, ty, .. } = &rw[node];
    let is_small = |shape: &Shape| shape.elements().as_constant().is_some_and(|count| count <= MAX_FOLDED_ELEMENTS);
    let is_constant = |arg: NodeId| matches!(rw[arg].kind, Kind::Constant(_));
    // A broadcast is free as it is, and would only grow.
    let is_broadcast =
        || matches!(kind, Kind::View(_)) && !ty.shape.elements().at_most(&rw[args[0]].ty.shape.elements());
    let is_foldable = matches!(
        kind,
        Kind::View(_) | Kind::Map(_) | Kind::Reduce(..) | Kind::Matmul(_) | Kind::Gather(_) | Kind::Concat(_)
    ) || matches!(kind, Kind::Scatter(..) | Kind::Scan(..));
    // Numbers that are written out one by one would each cost a kernel.
    let is_table = matches!(kind, Kind::Concat(_))
        && args.len() >= MIN_TABLE_PIECES
        && ty.shape.elements().at_most(&(MAX_TABLE_PIECE * args.len()).into());
    let is_worthwhile = is_table || args.iter().any(|&arg| is_constant(arg)) && is_small(&ty.shape);
    if !is_foldable || !is_worthwhile || is_broadcast() {
        return None;
    }
    let none = Sizes::new();
    let value = |&arg: &NodeId| match &rw[arg].kind {
        Kind::Constant(array) => Some(array.clone()),
        fill @ Kind::Fill(_, shape) if is_small(shape) => evaluate_node(fill, &[], &none).ok(),
        _ => None,
    };
    let arrays = args.iter().map(value).collect::<Option<Vec<_>>>()?;
    let folded = evaluate_node(kind, &arrays.iter().collect::<Vec<_>>(), &none).ok()?;
    rw.add(Kind::Constant(folded), &[])
}
