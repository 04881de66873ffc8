//! Merging matmuls that share an operand, such as those for queries, keys and values.
//!
//! `x @ q + a` and `x @ k + b` become two slices of `x @ concat(q, k) + concat(a, b)`, which reads `x` once.

use std::collections::BTreeSet;

use super::joined_codes;
use super::weights::is_early;
use crate::cost::{GEMV_ROWS, Work};
use crate::dtype::DType;
use crate::ir::{Casts, Element, Kind, NodeId, View};
use crate::rewrite::cost_analysis::Known;
use crate::rewrite::rewriter::Rewriter;
use crate::rewrite::rule::{Rule, proposal};
use crate::scalar::Func;
use crate::size::{Size, Var};

/// The most matmuls that become one, and the most nodes of each one's epilogue that are looked at.
const MAX_SIBLINGS: usize = 32;
const MAX_EPILOGUE: usize = 32;

/// Siblings, as far as they have been merged.
struct Merged {
    /// The last node of each sibling.
    ends: Vec<NodeId>,
    /// Those side by side.
    whole: NodeId,
}

pub fn rules() -> Vec<Rule> {
    vec![proposal("merge-siblings", |rw, node| (0..2).find_map(|side| merge(rw, node, side)))]
}

/// Joins the other operands of all the matmuls that have `shared` on `side`, and slices the one result.
fn merge(rw: &mut Rewriter<'_>, shared: NodeId, side: usize) -> Option<()> {
    // The gradient of a slice is padded, so siblings are differentiated apart.
    let mut ends = siblings(rw, shared, side).filter(|_| !rw.awaits_derivatives)?;
    let others: Vec<_> = ends.iter().map(|&matmul| rw[matmul].args[1 - side]).collect();
    rw.origin = rw[ends[0]].origin;
    let absorbing =
        |rw: &Rewriter<'_>, ends: &[NodeId]| Vec::from_iter(ends.iter().map(|&end| [rw.origin, rw[end].origin]));
    let mut absorbed = absorbing(rw, &ends);
    let mut operands = [shared; 2];
    operands[1 - side] = joined(rw, &others, rw[shared].ty.shape.len() - 1 - side)?;
    let mut merged = rw.matmul(operands)?;
    while side == 0
        && let Some(next) = together(rw, &ends, merged)
    {
        ends = next.ends;
        merged = next.whole;
        absorbed.extend(absorbing(rw, &ends));
    }

    // What could have been in a matmul's epilogue now takes a pass of its own.
    let lost: f64 = ends.iter().filter(|&&end| has_epilogue(rw, end)).map(|&end| 2.0 * rw.cost_info(end).bytes).sum();
    let spared = (ends.len() - 1) as f64;
    let gain = Work { bytes: spared * rw.cost_info(shared).bytes, flops: 0.0, launches: spared };
    let loss = Work { bytes: lost, flops: 0.0, launches: f64::from(lost > 0.0) };
    (rw.costs.seconds(gain) > rw.costs.seconds(loss)).then_some(())?;

    let whole = rw[merged].ty.shape.clone();
    let mut start = Size::ZERO;
    let axis = whole.len() - 1 - side;
    for end in ends {
        let length = rw[end].ty.shape[axis].clone();
        let slice = rw.add(Kind::View(View::slice(&whole, axis, &start, length.clone(), 1)), &[merged])?;
        rw.propose(end, slice)?;
        rw.proposals.last_mut()?.absorbed = absorbed.clone();
        start = start + length;
    }
    None
}

/// The concat of `operands`. If they all widen one dtype, it is those narrower tensors that are joined and stored.
fn joined(rw: &mut Rewriter<'_>, operands: &[NodeId], axis: usize) -> Option<NodeId> {
    if rw.cost_info(operands[0]).known == Known::Coded {
        return joined_codes::joined(rw, operands, axis);
    }
    let dtype = rw[operands[0]].ty.dtype;
    let narrow = rw.bottom(operands[0], Casts::Widening).ty.dtype;
    if narrow == dtype || operands.iter().any(|&operand| rw.bottom(operand, Casts::Widening).ty.dtype != narrow) {
        return rw.add(Kind::Concat(axis), operands);
    }
    let unwidened = |&operand: &NodeId| {
        let frame = rw[operand].ty.shape.clone();
        rw.tensor(&rw.peel(rw.element(operand), Casts::Widening), &frame)
    };
    let pieces = operands.iter().map(unwidened).collect::<Option<Vec<_>>>()?;
    let whole = rw.add(Kind::Concat(axis), &pieces)?;
    rw.cast(whole, dtype)
}

/// The matmuls of `shared` with weights or, failing that, with other sources. Those whose results meet elementwise
/// are left out, since one kernel can hold both.
fn siblings(rw: &Rewriter<'_>, shared: NodeId, side: usize) -> Option<Vec<NodeId>> {
    let is_matmul = |&user: &NodeId| rw[user].kind.is_matmul() && rw[user].args[1 - side] != shared;
    let matmuls = rw.users(shared).iter().copied().filter(is_matmul);
    let with = |wanted: &dyn Fn(NodeId) -> bool| {
        let found = matmuls.clone().filter(|&matmul| wanted(rw[matmul].args[1 - side]));
        let found: Vec<_> = found.filter(|&it| rw.cost_info(it).known == Known::Late).take(MAX_SIBLINGS).collect();
        let epilogues: Vec<_> = found.iter().filter(|_| found.len() > 1).map(|&matmul| epilogue(rw, matmul)).collect();
        let is_apart = |&at: &usize| epilogues.iter().filter(|other| !other.is_disjoint(&epilogues[at])).count() == 1;
        Some((0..epilogues.len()).filter(is_apart).map(|at| found[at]).collect::<Vec<_>>()).filter(|it| it.len() > 1)
    };
    matmuls.clone().nth(1)?;
    // Quantised weights are there to be small, so only the launches of a GEMV repay a joined copy.
    let rows = &rw[shared].ty.shape[rw[shared].ty.shape.len().checked_sub(2)?];
    let is_gemv = side == 0 && rows.as_constant().is_some_and(|rows| rows as f64 <= GEMV_ROWS);
    with(&|other| rw.cost_info(other).known == Known::Ahead)
        .or_else(|| with(&|other| is_gemv && rw.cost_info(other).known == Known::Coded))
        .or_else(|| with(&|other| matches!(rw.bottom(other, Casts::Widening).kind, Kind::Source(..))))
}

/// `matmul`, and the maps and views of the same size that follow from it.
fn epilogue(rw: &Rewriter<'_>, matmul: NodeId) -> BTreeSet<NodeId> {
    let mut found = BTreeSet::new();
    let mut pending = vec![matmul];
    while let Some(node) = pending.pop().filter(|_| found.len() < MAX_EPILOGUE) {
        let follows = |&&user: &&NodeId| {
            matches!(rw[user].kind, Kind::Map(_) | Kind::View(_))
                && rw.cost_info(user).elements == rw.cost_info(node).elements
        };
        if found.insert(node) {
            pending.extend(rw.users(node).iter().filter(follows));
        }
    }
    found
}

/// Whether the kernel that computes `node` could have written a result, or what follows from it, directly.
fn has_epilogue(rw: &Rewriter<'_>, mut node: NodeId) -> bool {
    while let Some(next) = rw.successor(node).filter(|&next| rw.beneath(next, Casts::Widening).is_some()) {
        node = next;
    }
    // A constant scale of `f16` on the way to another matmul is that of queries or keys, which their scores take over.
    let is_score_scale = |map: NodeId| {
        let is_scale = rw[map].kind == Kind::Map(Func::Mul)
            && rw[map].args.iter().any(|&arg| matches!(rw[arg].kind, Kind::Fill(..)));
        let mut later = std::iter::successors(rw.successor(map), |&next| rw.successor(next));
        let reader = later.find(|&next| !matches!(rw[next].kind, Kind::View(_)));
        is_scale && rw[map].ty.dtype == DType::F16 && reader.is_some_and(|reader| rw[reader].kind.is_matmul())
    };
    rw.is_result(node)
        || rw.successor(node).is_some_and(|next| matches!(rw[next].kind, Kind::Map(_)) && !is_score_scale(next))
}

/// Takes one more step that all of `ends` take alike, such as adding a bias. `merged` is them side by side.
fn together(rw: &mut Rewriter<'_>, ends: &[NodeId], merged: NodeId) -> Option<Merged> {
    let next = ends.iter().map(|&end| rw.successor(end)).collect::<Option<Vec<_>>>()?;
    let first = rw[next[0]].clone();
    let whole = rw[merged].ty.shape.clone();
    let last = first.ty.shape.len().checked_sub(1)?;
    let merged = match &first.kind {
        Kind::View(view) => {
            let rows = &view.index[..whole.len() - 1];
            let keeps_columns = |(&end, &node): (&NodeId, &NodeId)| {
                let shape = first.ty.shape.with(last, rw[end].ty.shape[whole.len() - 1].clone());
                rw[node].kind == Kind::View(View::new(shape, |index| [rows, &index[last..]].concat()))
            };
            let is_alike = ends.iter().zip(&next).all(keeps_columns) && !rows.iter().any(|at| at.uses(Var::new(last)));
            let shape = is_alike.then(|| first.ty.shape.with(last, whole[whole.len() - 1].clone()))?;
            rw.add(Kind::View(View::new(shape, |index| [rows, &index[last..]].concat())), &[merged])?
        }
        Kind::Map(_) if next.iter().all(|&node| rw[node].kind == first.kind) => {
            let operand = |position: usize| {
                let operands: Vec<_> = next.iter().map(|&node| rw[node].args[position]).collect();
                if operands == ends {
                    return Some(merged);
                }
                let column = |&node: &NodeId| {
                    let at = rw.element(node);
                    let frame = rw[node].ty.shape.clone();
                    (is_early(rw, node) && (0..last).all(|axis| !rw.varies(&at, axis))).then_some(())?;
                    rw.vector(&at, &frame, last)
                };
                let columns = operands.iter().map(column).collect::<Option<Vec<_>>>()?;
                let joined = rw.add(Kind::Concat(0), &columns)?;
                rw.tensor(&Element { node: joined, index: whole.indices()[last..].to_vec() }, &whole)
            };
            let operands = (0..first.args.len()).map(operand).collect::<Option<Vec<_>>>()?;
            rw.add(first.kind, &operands)?
        }
        _ => return None,
    };
    Some(Merged { ends: next, whole: merged })
}
