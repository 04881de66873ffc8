//! Operand copies: copies the operands that are unaligned, and pads the inner axis of their matmuls with zeros.
//!
//! The inner axis may be made of *runs*, as that of a convolution is of each tap's channels, or of each row of taps. It is
//! enough for each run to be padded and contiguous, so windows are copied only as far as a run reaches. A 7 by 7
//! convolution of 3 channels has runs of 21, and each is copied once, as a row of 24, for all the windows that share it.
//!
//! In the gradient of a filter those runs lie along the operand's other axis, so the result has the padding, and a view skips it.

use std::collections::BTreeSet;

use indexmap::IndexSet;

use super::matmul::AlignableMatmul;
use super::operand::{ViewedOperand, with_padded_runs};
use super::{copy_seconds, padded};
use crate::cost::Alignment;
use crate::error::Result;
use crate::ir::{Core, NodeId, Type, View};
use crate::passes::Graph;
use crate::patterns::Convolution;
use crate::size::{Atom, Shape, Size, Var};

/// One way to supply an operand.
#[derive(Clone)]
struct Supply {
    /// The view of the base that is copied, if any is. The operand is then a view of that copy.
    copied: Option<View>,
    operand: ViewedOperand,
    /// The length of the runs of its outer axis, if those are padded.
    outer_run: Option<i64>,
    /// What the copy adds to a run.
    seconds: f64,
}

/// A copy of an operand's base.
struct AlignedCopy {
    /// The copy, as a view of the base.
    copied: View,
    /// The operand, as a view of the copy.
    read: View,
}

pub fn copy_operands(graph: &Graph<'_>) -> Result<Option<Core>> {
    let in_attention = graph.flash_attentions().matched();
    let supplies = |id: NodeId| if in_attention.contains(&id) { None } else { best_supplies(graph, id) };
    graph.replace(supplies, |builder, site, supplies| {
        let mut args = Vec::new();
        let mut index = site.node.ty.shape.indices();
        for Supply { copied, operand, outer_run, .. } in supplies {
            if let Some(run) = outer_run {
                let (runs, within) = index[operand.outer()].div_mod(&run.into());
                index[operand.outer()] = runs * padded(run, operand.vector_width()) + within;
            }
            let mut base = site.moved[operand.base.index()];
            if let Some(copied) = copied {
                let viewed = builder.view(base, copied)?;
                base = builder.copy(viewed)?;
            }
            args.push(builder.view(base, operand.view)?);
        }
        let result = builder.add(site.node.kind.clone(), &args)?;
        builder.view(result, View::new(site.node.ty.shape.clone(), |_| index))
    })
}

/// The quickest way to supply the operands of `id`, if it is a matmul and that is not the way that it has.
fn best_supplies(graph: &Graph<'_>, id: NodeId) -> Option<[Supply; 2]> {
    let costs = graph.costs;
    let matmul = AlignableMatmul::of(&graph.core, id, costs)?;
    let alignments = matmul.alignments(costs);
    let is_settled = |(operand, alignment): (&ViewedOperand, Alignment)| match alignment {
        Alignment::Rows => true,
        // Windows that lie in vectors are as good as they get.
        Alignment::Vectors => operand.layout().is_none(),
        Alignment::Elements => false,
    };
    if matmul.operands.iter().zip(alignments).all(is_settled) {
        return None;
    }
    let mut least = matmul.seconds(alignments, costs);
    let mut best = None;
    let bytes = |ty: &Type| costs.bytes(ty.dtype, &ty.shape.elements());
    let (core, node) = (&graph.core, &graph.core[id]);
    let runs = matmul.operands.iter().flat_map(|operand| run_lengths(operand, operand.inner()));
    for run in BTreeSet::from_iter(runs).into_iter().map(Some).chain([None]) {
        let [lefts, rights] = [0, 1].map(|side| {
            let operand = &matmul.operands[side];
            let sums_windows =
                run.is_none() && Convolution::of_lines(core, node.args[side], side == 0, |_| true, costs).is_some();
            // No copy may take much more memory than the matmul does anyway.
            let pixels = if sums_windows { &matmul.operands[1 - side].stored } else { &node.ty };
            let mut supplies = supplies(graph, operand, run, sums_windows);
            supplies.retain(|supply| bytes(&supply.operand.stored) <= 2.0 * bytes(&operand.stored) + bytes(pixels));
            supplies
        });
        for (left, right) in lefts.iter().flat_map(|left| rights.iter().map(move |right| (left, right))) {
            let supplied = AlignableMatmul { operands: [left.operand.clone(), right.operand.clone()] };
            let seconds = supplied.seconds(supplied.alignments(costs), costs) + left.seconds + right.seconds;
            if seconds < least && (left.copied.is_some() || right.copied.is_some()) {
                least = seconds;
                best = Some([left.clone(), right.clone()]);
            }
        }
    }
    best
}

/// The ways to supply `operand`, if each `run` of the inner axis is padded. The gradient of a filter `sums_windows`.
fn supplies(graph: &Graph<'_>, operand: &ViewedOperand, run: Option<i64>, sums_windows: bool) -> Vec<Supply> {
    let costs = graph.costs;
    let mut lengthened = operand.clone();
    if let Some(run) = run {
        lengthened.view = with_padded_runs(&operand.view, operand.inner(), run, padded(run, operand.vector_width()));
    }
    let is_prepacked = graph.prepacks
        && graph.core.is_weight(operand.base)
        && lengthened.view.index.iter().chain(&lengthened.view.mask).all(|size| size.symbols().is_empty());
    let supply = |AlignedCopy { copied, read }, outer_run| {
        let stored = Type { dtype: operand.stored.dtype, shape: copied.shape.clone() };
        let is_fixed = stored.shape.iter().chain(operand.stored.shape.iter()).all(|size| size.as_constant().is_some());
        let seconds = copy_seconds(&stored, is_prepacked && is_fixed, costs);
        let operand = ViewedOperand { stored, view: read, ..operand.clone() };
        Supply { copied: Some(copied), operand, outer_run, seconds }
    };

    // Matmuls read fastest along their inner axis, but only a copy that is made once is worth transposing for that.
    let along = operand.contiguous_axis().filter(|_| !is_prepacked).unwrap_or(operand.inner());
    let of_runs =
        run.filter(|_| operand.layout().is_none()).and_then(|run| copy_of_runs(operand, operand.inner(), run));
    let copies = copy_of_rows(&lengthened, along).into_iter().chain(of_runs).map(|copy| supply(copy, None));
    let outer_runs = run_lengths(operand, operand.outer()).into_iter().filter(|_| sums_windows);
    let of_outer_runs =
        outer_runs.filter_map(|run| Some(supply(copy_of_runs(operand, operand.outer(), run)?, Some(run))));
    let as_it_is = Supply { copied: None, operand: lengthened, outer_run: None, seconds: 0.0 };
    [as_it_is].into_iter().chain(copies).chain(of_outer_runs).collect()
}

/// The lengths of the runs that `axis` of `operand` can be cut into, its own included.
fn run_lengths(operand: &ViewedOperand, axis: usize) -> BTreeSet<i64> {
    fn divisors(size: &Size, var: Var, found: &mut BTreeSet<i64>) {
        for atom in size.terms().iter().flat_map(|term| &term.factors) {
            if let Atom::Div(dividend, divisor) | Atom::Mod(dividend, divisor) = atom
                && dividend.uses(var)
            {
                found.extend(divisor.as_constant());
                divisors(dividend, var, found);
            }
        }
    }
    let Some(length) = operand.view.shape[axis].as_constant() else { return BTreeSet::new() };
    let mut found = BTreeSet::from([length]);
    operand.view.index.iter().for_each(|at| divisors(at, Var::new(axis), &mut found));
    found.retain(|&run| run > 1 && length % run == 0);
    found
}

/// A copy of `operand` whose rows run `along` that axis and are padded. It has one matrix for all those that are alike.
fn copy_of_rows(operand: &ViewedOperand, along: usize) -> Option<AlignedCopy> {
    let view = &operand.view;
    let length = view.shape[along].as_constant()?;
    let is_used = |&axis: &usize| view.index.iter().chain(&view.mask).any(|size| size.uses(Var::new(axis)));
    let other = operand.inner() + operand.outer() - along;
    let order: Vec<_> = (0..view.shape.len() - 2).filter(is_used).chain([other, along]).collect();
    let permuted = View::permute(&view.shape, &order).after(view)?;
    Some(AlignedCopy {
        copied: with_padded_runs(&permuted, order.len() - 1, length, padded(length, operand.vector_width())),
        read: View::new(view.shape.clone(), |index| order.iter().map(|&axis| index[axis].clone()).collect()),
    })
}

/// A copy of the base of `operand` in which each `run` of the axis `along` is a padded row.
///
/// The copy keeps the axes of the base that a run does not move along. In place of the others it has an axis for each
/// coordinate that says where a run starts, and a last one for the position within the run.
fn copy_of_runs(operand: &ViewedOperand, along: usize, run: i64) -> Option<AlignedCopy> {
    let view = &operand.view;
    let length = padded(run, operand.vector_width());

    // Split that axis into a run and the position within it, and see what moves with the latter.
    let runs = view.shape[along].floor_div(&run.into());
    let within = Var::new(view.shape.len());
    let mut point = view.shape.indices();
    point[along] = Size::index(Var::new(along), &runs) * run + Size::index(within, &run.into());
    let moves = |size: &Size| size.uses(within);
    let index: Vec<_> = view.index.iter().map(|at| at.at(&point)).collect();
    let (moving_mask, fixed_mask): (Vec<_>, Vec<_>) = view.mask.iter().map(|size| size.at(&point)).partition(moves);
    let kept: Vec<_> = (0..index.len()).filter(|&axis| !moves(&index[axis])).collect();
    let moving = index.iter().filter(|at| moves(at)).chain(&moving_mask);
    let atoms = moving.flat_map(Size::terms).flat_map(|term| &term.factors).map(|atom| Size::from(atom.clone()));
    let (steps, starts): (IndexSet<_>, IndexSet<_>) = atoms.filter(|atom| !atom.vars().is_empty()).partition(moves);
    if steps.iter().any(|step| step.vars().len() != 1) {
        return None;
    }

    // The copy.
    let kept_extents = kept.iter().map(|&axis| Some(operand.stored.shape[axis].clone()));
    let extents = kept_extents.chain(starts.iter().map(extent)).chain([Some(length.into())]);
    let shape: Shape = extents.collect::<Option<_>>()?;
    let at = shape.indices();
    let position = &at[at.len() - 1];
    let only_position = vec![position.clone(); within.index() + 1];
    let in_copy = |size: &Size| {
        let factor = |atom: &Atom| match Size::from(atom.clone()) {
            atom if let Some(start) = starts.get_index_of(&atom) => at[kept.len() + start].clone(),
            atom => atom.at(&only_position),
        };
        let terms =
            size.terms().iter().map(|term| term.factors.iter().map(factor).product::<Size>() * term.coefficient);
        terms.sum::<Size>() + size.constant_term()
    };
    let source = |axis: usize| kept.binary_search(&axis).map_or_else(|_| in_copy(&index[axis]), |own| at[own].clone());
    let source: Vec<_> = (0..index.len()).map(source).collect();
    let mut mask = vec![-position.clone() + (run - 1)];
    mask.extend(moving_mask.iter().map(in_copy));
    // The copy may combine coordinates that no window does.
    mask.extend(source.iter().zip(operand.stored.shape.iter()).flat_map(|(at, size)| [at.clone(), size - 1 - at]));

    // The operand, with padded runs.
    let lengthened = view.shape.with(along, runs * length);
    let mut point = lengthened.indices();
    let (which_run, position) = point[along].div_mod(&length.into());
    point[along] = which_run;
    let found = kept.iter().map(|&axis| &index[axis]).chain(&starts).map(|size| size.at(&point)).chain([position]);
    Some(AlignedCopy {
        copied: View::masked(shape, source, mask),
        read: View::masked(lengthened, found.collect(), fixed_mask.iter().map(|size| size.at(&point)).collect()),
    })
}

/// A bound on `coordinate`, if it is a digit of a variable and so never negative.
fn extent(coordinate: &Size) -> Option<Size> {
    match coordinate.as_atom()? {
        Atom::Index(_, extent) | Atom::Mod(_, extent) => Some(extent.clone()),
        Atom::Div(dividend, divisor) => Some(extent(dividend)?.ceil_div(divisor)),
        _ => None,
    }
}
