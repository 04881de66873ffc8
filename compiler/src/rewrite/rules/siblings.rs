//! Merging products that share an operand, such as those for queries, keys and values.
//!
//! `x @ q + a` and `x @ k + b` become two slices of `x @ concat(q, k) + concat(a, b)`, which reads `x` once.

use std::collections::BTreeSet;

use super::weights::is_early;
use crate::cost::Work;
use crate::ir::{At, Casts, Kind, NodeId, View};
use crate::rewrite::draft::Draft;
use crate::rewrite::nature::Known;
use crate::rewrite::rule::{Rule, proposal};
use crate::size::{Size, Var};

/// The most products that become one, and the most nodes of each one's epilogue that are looked at.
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
    vec![proposal("merge-siblings", |d, node| (0..2).find_map(|side| merge(d, node, side)))]
}

/// Joins the other operands of all the products that have `shared` on `side`, and slices the one result.
fn merge(d: &mut Draft<'_>, shared: NodeId, side: usize) -> Option<()> {
    // The gradient of a slice is padded, so siblings are differentiated apart.
    let mut ends = siblings(d, shared, side).filter(|_| !d.awaits_derivatives)?;
    let others: Vec<_> = ends.iter().map(|&product| d[product].args[1 - side]).collect();
    let mut operands = [shared; 2];
    operands[1 - side] = d.add(Kind::Concat(d[shared].ty.shape.len() - 1 - side), &others)?;
    let mut merged = d.add(Kind::Matmul, &operands)?;
    while side == 0
        && let Some(next) = together(d, &ends, merged)
    {
        ends = next.ends;
        merged = next.whole;
    }

    // What could have been in a product's epilogue now takes a pass of its own.
    let lost: f64 = ends.iter().filter(|&&end| has_epilogue(d, end)).map(|&end| 2.0 * d.nature(end).bytes).sum();
    let spared = (ends.len() - 1) as f64;
    let gain = Work { bytes: spared * d.nature(shared).bytes, flops: 0.0, launches: spared };
    let loss = Work { bytes: lost, flops: 0.0, launches: f64::from(lost > 0.0) };
    (d.costs.seconds(gain) > d.costs.seconds(loss)).then_some(())?;

    let whole = d[merged].ty.shape.clone();
    let mut start = Size::ZERO;
    let axis = whole.len() - 1 - side;
    for end in ends {
        let length = d[end].ty.shape[axis].clone();
        let slice = d.add(Kind::View(View::slice(&whole, axis, &start, length.clone(), 1)), &[merged])?;
        d.propose(end, slice);
        start = start + length;
    }
    None
}

/// The products of `shared` with weights or, failing that, with other sources. Those whose results meet elementwise
/// are left out, since one kernel can hold both.
fn siblings(d: &Draft<'_>, shared: NodeId, side: usize) -> Option<Vec<NodeId>> {
    let is_product = |&user: &NodeId| d[user].kind == Kind::Matmul && d[user].args[1 - side] != shared;
    let products = d.users(shared).iter().copied().filter(is_product);
    let with = |wanted: &dyn Fn(NodeId) -> bool| {
        let found = products.clone().filter(|&product| wanted(d[product].args[1 - side]));
        let found: Vec<_> = found.filter(|&it| d.nature(it).known == Known::Late).take(MAX_SIBLINGS).collect();
        let epilogues: Vec<_> = found.iter().filter(|_| found.len() > 1).map(|&product| epilogue(d, product)).collect();
        let is_apart = |&at: &usize| epilogues.iter().filter(|other| !other.is_disjoint(&epilogues[at])).count() == 1;
        Some((0..epilogues.len()).filter(is_apart).map(|at| found[at]).collect::<Vec<_>>()).filter(|it| it.len() > 1)
    };
    products.clone().nth(1)?;
    with(&|other| d.nature(other).known == Known::Ahead)
        .or_else(|| with(&|other| matches!(d.bottom(other, Casts::Widening).kind, Kind::Source(..))))
}

/// `product`, and the maps and views of the same size that follow from it.
fn epilogue(d: &Draft<'_>, product: NodeId) -> BTreeSet<NodeId> {
    let mut found = BTreeSet::new();
    let mut pending = vec![product];
    while let Some(node) = pending.pop().filter(|_| found.len() < MAX_EPILOGUE) {
        let follows = |&&user: &&NodeId| {
            matches!(d[user].kind, Kind::Map(_) | Kind::View(_)) && d.nature(user).elements == d.nature(node).elements
        };
        if found.insert(node) {
            pending.extend(d.users(node).iter().filter(follows));
        }
    }
    found
}

/// Whether the kernel that computes `node` could have written a result, or what follows from it, directly.
fn has_epilogue(d: &Draft<'_>, mut node: NodeId) -> bool {
    while let Some(next) = d.successor(node).filter(|&next| d.beneath(next, Casts::Widening).is_some()) {
        node = next;
    }
    d.is_result(node) || d.successor(node).is_some_and(|next| matches!(d[next].kind, Kind::Map(_)))
}

/// Takes one more step that all of `ends` take alike, such as adding a bias. `merged` is them side by side.
fn together(d: &mut Draft<'_>, ends: &[NodeId], merged: NodeId) -> Option<Merged> {
    let next = ends.iter().map(|&end| d.successor(end)).collect::<Option<Vec<_>>>()?;
    let first = d[next[0]].clone();
    let whole = d[merged].ty.shape.clone();
    let last = first.ty.shape.len().checked_sub(1)?;
    let merged = match &first.kind {
        Kind::View(view) => {
            let rows = &view.index[..whole.len() - 1];
            let keeps_columns = |(&end, &node): (&NodeId, &NodeId)| {
                let shape = first.ty.shape.with(last, d[end].ty.shape[whole.len() - 1].clone());
                d[node].kind == Kind::View(View::new(shape, |index| [rows, &index[last..]].concat()))
            };
            let is_alike = ends.iter().zip(&next).all(keeps_columns) && !rows.iter().any(|at| at.uses(Var::new(last)));
            let shape = is_alike.then(|| first.ty.shape.with(last, whole[whole.len() - 1].clone()))?;
            d.add(Kind::View(View::new(shape, |index| [rows, &index[last..]].concat())), &[merged])?
        }
        Kind::Map(_) if next.iter().all(|&node| d[node].kind == first.kind) => {
            let operand = |position: usize| {
                let operands: Vec<_> = next.iter().map(|&node| d[node].args[position]).collect();
                if operands == ends {
                    return Some(merged);
                }
                let column = |&node: &NodeId| {
                    let at = d.element(node);
                    let frame = d[node].ty.shape.clone();
                    (is_early(d, node) && (0..last).all(|axis| !d.varies(&at, axis))).then_some(())?;
                    d.vector(&at, &frame, last)
                };
                let columns = operands.iter().map(column).collect::<Option<Vec<_>>>()?;
                let joined = d.add(Kind::Concat(0), &columns)?;
                d.tensor(&At { node: joined, index: whole.indices()[last..].to_vec() }, &whole)
            };
            let operands = (0..first.args.len()).map(operand).collect::<Option<Vec<_>>>()?;
            d.add(first.kind, &operands)?
        }
        _ => return None,
    };
    Some(Merged { ends: next, whole: merged })
}
