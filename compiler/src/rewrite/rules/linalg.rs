//! Solving in place of inverting: with `a = p @ l @ u`, `inverse(a) @ b` becomes `solve(u, solve(l, p.T @ b))`.

use crate::ir::{Casts, Element, Factor, Kind, NodeId, Pick};
use crate::rewrite::rewriter::Rewriter;
use crate::rewrite::rule::{Rule, proposal};
use crate::scalar::Func;
use crate::size::{Shape, Size, Var};

/// The batch of systems that are solved in the place of a matmul.
struct Batch {
    /// Its sizes.
    stack: Vec<Size>,
    /// At each of its positions, that of the written solution.
    own: Vec<Size>,
    /// At each element of the matmul, the position in it.
    index: Vec<Size>,
}

pub fn rules() -> Vec<Rule> {
    vec![proposal("solve", |rw, node| (0..2).find_map(|side| solve(rw, node, side))).inexact()]
}

/// An inverse is the solution of triangular systems for a permutation. A matmul with any such solution, on either
/// side and either way round, solves the same systems for the other operand instead. That
/// is a regrouping: `solve(a, b) @ x` becomes `solve(a, b @ x)`, and an inverse may have been exact.
fn solve(rw: &mut Rewriter<'_>, node: NodeId, side: usize) -> Option<()> {
    let operand = *rw[node].args.get(side).filter(|_| rw[node].kind.is_matmul())?;
    matches!(rw.bottom(operand, Casts::Widening).kind, Kind::Solve(_)).then_some(())?;
    // A chain takes its best order first, which leaves the fewest columns to solve for.
    (!rw.is_contested(node)).then_some(())?;
    let frame = rw[node].ty.shape.clone();
    let solution = rw.peel(rw.element(operand), Casts::Widening);
    let dtype = rw[node].ty.dtype;
    let held = rw.regrouping.dtype(rw[solution.node].ty.dtype).filter(|held| held.bytes() >= dtype.bytes())?;
    let rank = frame.len();
    let inner = frame.len() - 1 - side;
    let [batch @ .., row, column] = &solution.index[..] else { return None };
    let [outer @ .., rows, columns] = &*rw[solution.node].ty.shape else { return None };
    let is_inner = |at: &Size, extent: &Size| {
        *at == Size::index(Var::new(inner), extent) && *extent == rw[operand].ty.shape[inner]
    };
    let is_transposed = is_inner(row, rows);
    let kept = if is_transposed { column } else { Some(row).filter(|_| is_inner(column, columns))? };
    batch.iter().chain([kept]).all(|at| !at.uses(Var::new(inner))).then_some(())?;

    // A matmul without a batch may have the solution's batch among its rows.
    let result = frame.indices();
    let Batch { stack, own, index } = match rank {
        2 => Batch { stack: outer.to_vec(), own: Shape::from(outer).indices(), index: batch.to_vec() },
        _ if batch.iter().any(|at| at.uses(Var::new(rank - 2 + side))) => return None,
        _ => Batch { stack: frame[..rank - 2].to_vec(), own: batch.to_vec(), index: result[..rank - 2].to_vec() },
    };
    let stacked = |rw: &mut Rewriter<'_>, matrices: NodeId, batch: &[Size]| {
        let shape = &rw[matrices].ty.shape;
        let shape: Shape = stack.iter().chain(&shape[shape.len() - 2..]).collect();
        rw.excerpt(
            &Element { node: matrices, index: [batch, &shape.indices()[stack.len()..]].concat() },
            &shape,
            &frame,
        )
    };
    let other = rw.cast(rw[node].args[1 - side], held)?;
    let other = if side == 1 { rw.transposed(other)? } else { other };
    let mut x = stacked(rw, other, &result[..rank - 2])?;

    let mut systems = Vec::new();
    let mut right = solution.node;
    while let Kind::Solve(triangle) = rw[right].kind {
        let matrices = rw.cast(rw[right].args[0], held)?;
        systems.push((triangle, stacked(rw, matrices, &own)?));
        right = rw[right].args[1];
    }
    let right = stacked(rw, right, &own)?;
    if is_transposed {
        for (triangle, matrices) in systems {
            let matrices = rw.transposed(matrices)?;
            x = rw.add(Kind::Solve(triangle.transposed()), &[matrices, x])?;
        }
        x = multiply(rw, right, x, true)?;
    } else {
        x = multiply(rw, right, x, false)?;
        x = systems
            .into_iter()
            .rev()
            .try_fold(x, |x, (triangle, matrices)| rw.add(Kind::Solve(triangle), &[matrices, x]))?;
    }
    let index = [&index[..], &[kept.clone(), result[inner].clone()]].concat();
    let x = rw.cast(x, dtype)?;
    let new = rw.tensor(&Element { node: x, index }, &frame)?;
    rw.propose(node, new);
    None
}

/// `matrices @ x`, or that of their transposes. The permutation of a factorisation only moves rows.
fn multiply(rw: &mut Rewriter<'_>, matrices: NodeId, x: NodeId, is_transposed: bool) -> Option<NodeId> {
    let Some(rows) = permutation(rw, matrices) else {
        let matrices = rw.cast(matrices, rw[x].ty.dtype)?;
        let matrices = if is_transposed { rw.transposed(matrices)? } else { matrices };
        return rw.matmul([matrices, x]);
    };
    let shape = rw[x].ty.shape.clone();
    let picks = (0..shape.len()).map(|axis| if axis == shape.len() - 2 { Pick::Index } else { Pick::Axis(axis) });
    let rows = rw.tensor(&rows, &shape)?;
    let zeros = rw.fill(0.0, x)?;
    match is_transposed {
        true => rw.add(Kind::Scatter(None, picks.collect()), &[zeros, x, rows]),
        false => rw.add(Kind::Gather(picks.collect()), &[x, rows]),
    }
}

/// The column of the 1 in each row, if `matrices` are the permutations of an LU factorisation.
fn permutation(rw: &Rewriter<'_>, matrices: NodeId) -> Option<Element> {
    let whole = rw.element(matrices);
    let last = rw[matrices].ty.shape.len() - 1;
    let [condition] = rw.operands(&whole, Func::Cast(rw[matrices].ty.dtype), Casts::None)?;
    let [rows, column] = rw.operands(&condition, Func::Eq, Casts::None)?.map(|side| rw.peel(side, Casts::None));
    let is_column =
        matches!(&rw[column.node].kind, Kind::Iota(value, _) if value.at(&column.index) == whole.index[last]);
    let is_rows = matches!(rw[rows.node].kind, Kind::TupleElement(1, _))
        && rw[rw[rows.node].args[0]].kind == Kind::Factor(Factor::Lu);
    let (row, batch) = rows.index.split_last()?;
    let is_whole =
        *row == whole.index[last - 1] && !batch.iter().any(|at| at.vars().last() >= Some(&Var::new(last - 1)));
    let is_square = rw[matrices].ty.shape[last] == rw[matrices].ty.shape[last - 1];
    (is_column && is_rows && is_whole && is_square).then_some(rows)
}
