//! Copies the operands that lie badly, and pads the inner axis of their products with zeros.
//!
//! The inner axis may be made of *runs*, as that of a convolution is of each tap's channels, or of each row of taps. It is
//! enough for each run to be padded and adjacent, so windows are copied only as far as a run reaches.

use std::collections::{BTreeMap, BTreeSet};

use indexmap::IndexSet;

use super::operand::{Lie, Operand, with_padded_runs};
use super::padded;
use super::product::{Product, copy_seconds};
use crate::cost::Costs;
use crate::error::Result;
use crate::ir::{Core, Kind, NodeId, Type, View};
use crate::scalar::Func;
use crate::size::{Atom, Shape, Size, Var};

/// One way to supply an operand.
#[derive(Clone)]
struct Supply {
    /// The view of the base that is copied, if any is. The operand is then a view of that copy.
    copy: Option<View>,
    operand: Operand,
    /// What the copy adds to a run.
    seconds: f64,
}

/// `core` with the copies that pay, unless there are none. The products that are `linked` in chains stay as they are.
pub fn with_copied_operands(
    core: &Core,
    linked: &BTreeSet<NodeId>,
    costs: Costs<'_>,
    folds: bool,
) -> Result<Option<Core>> {
    let chosen =
        core.ids().filter(|id| !linked.contains(id)).filter_map(|id| Some((id, best(core, id, costs, folds)?)));
    let chosen: BTreeMap<_, _> = chosen.collect();
    if chosen.is_empty() {
        return Ok(None);
    }
    let (mut new, mut moved) = (core.emptied(), Vec::<NodeId>::new());
    for id in core.ids() {
        let node = &core[id];
        let mut args: Vec<_> = node.args.iter().map(|arg| moved[arg.index()]).collect();
        for (arg, Supply { copy, operand, .. }) in args.iter_mut().zip(chosen.get(&id).into_iter().flatten()) {
            let mut base = moved[operand.base.index()];
            if let Some(copy) = copy {
                let viewed = new.add(Kind::View(copy.clone()), &[base], node.origin)?;
                base = new.add(Kind::Map(Func::Cast(operand.from.dtype)), &[viewed], node.origin)?;
            }
            *arg = operand.add(&mut new, base, node.ty.dtype, node.origin)?;
        }
        moved.push(new.add(node.kind.clone(), &args, node.origin)?);
    }
    new.adopt_results(core, |id| moved[id.index()]);
    new.pruned().map(Some)
}

/// The quickest way to supply the operands of `id`, if it is a product and that is not the way that it has.
fn best(core: &Core, id: NodeId, costs: Costs<'_>, folds: bool) -> Option<[Supply; 2]> {
    let product = Product::of(core, id, costs)?;
    let lies = product.lies(costs);
    // Windows that lie in vectors are as good as they get.
    let is_settled = |it: &Operand, lie: Lie| lie == Lie::Rows || (lie == Lie::Vectors && !it.is_strided());
    if product.operands.iter().zip(lies).all(|(it, lie)| is_settled(it, lie)) {
        return None;
    }
    let result_bytes = costs.bytes(core[id].ty.dtype, &core[id].ty.shape.elements());
    let supplies = |operand: &Operand, run: Option<i64>| {
        let (mut lengthened, inner) = (operand.clone(), operand.inner());
        if let Some(run) = run {
            lengthened.view = with_padded_runs(&operand.view, inner, run, padded(run, operand.lanes()));
        }
        let is_fixed = lengthened.view.index.iter().chain(&lengthened.view.mask).all(|it| it.symbols().is_empty());
        let is_kept = folds && core.is_weight(operand.base) && is_fixed;
        let copied = |(copy, view): (View, View)| {
            let from = Type { dtype: operand.from.dtype, shape: copy.shape.clone() };
            let bytes = |ty: &Type| costs.bytes(ty.dtype, &ty.shape.elements());
            let is_fixed = from.shape.iter().chain(operand.from.shape.iter()).all(|it| it.as_constant().is_some());
            let seconds = copy_seconds(&from, is_kept && is_fixed, costs);
            // No copy may take much more memory than the product does anyway.
            let is_modest = bytes(&from) <= 2.0 * bytes(&operand.from) + result_bytes;
            is_modest.then(|| Supply { copy: Some(copy), operand: Operand { from, view, ..operand.clone() }, seconds })
        };
        // Products read fastest along their inner axis, but only a copy that is made once is worth turning for that.
        let along = operand.adjacent().filter(|_| !is_kept).unwrap_or(inner);
        let in_runs = run.filter(|_| !operand.is_strided()).and_then(|run| in_runs(operand, run));
        let copies = Vec::from_iter(in_rows(&lengthened, along).into_iter().chain(in_runs).filter_map(copied));
        [vec![Supply { copy: None, operand: lengthened, seconds: 0.0 }], copies].concat()
    };

    let (mut least, mut best) = (product.seconds(lies, costs), None);
    for run in runs(&product).into_iter().map(Some).chain([None]) {
        let [lefts, rights] = product.operands.each_ref().map(|operand| supplies(operand, run));
        for (left, right) in lefts.iter().flat_map(|left| rights.iter().map(move |right| (left, right))) {
            let supplied = Product { operands: [left.operand.clone(), right.operand.clone()] };
            let seconds = supplied.seconds(supplied.lies(costs), costs) + left.seconds + right.seconds;
            if seconds < least && (left.copy.is_some() || right.copy.is_some()) {
                (least, best) = (seconds, Some([left.clone(), right.clone()]));
            }
        }
    }
    best
}

/// The lengths of the runs that the inner axis can be cut into, its own included.
fn runs(product: &Product) -> BTreeSet<i64> {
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
    let Some(depth) = product.depth() else { return BTreeSet::new() };
    let mut found = BTreeSet::from([depth]);
    for operand in &product.operands {
        operand.view.index.iter().for_each(|at| divisors(at, Var::new(operand.inner()), &mut found));
    }
    found.retain(|&run| run > 1 && depth % run == 0);
    found
}

/// A copy of `operand` whose rows run `along` that axis and are padded, and the operand as a view of it. The copy has one
/// matrix for all those that are alike.
fn in_rows(operand: &Operand, along: usize) -> Option<(View, View)> {
    let (view, last) = (&operand.view, operand.view.shape.len() - 1);
    let length = view.shape[along].as_constant()?;
    let is_used = |axis: usize| view.index.iter().chain(&view.mask).any(|it| it.uses(Var::new(axis)));
    let order: Vec<_> = (0..last - 1).filter(|&axis| is_used(axis)).chain([2 * last - 1 - along, along]).collect();
    let turned = View::permute(&view.shape, &order).after(view)?;
    let copy = with_padded_runs(&turned, order.len() - 1, length, padded(length, operand.lanes()));
    Some((copy, View::new(view.shape.clone(), |index| order.iter().map(|&axis| index[axis].clone()).collect())))
}

/// A copy of the base of `operand` in which each `run` of the inner axis is a padded row, and the operand with padded runs as
/// a view of it. The copy keeps the axes that a run does not move along. For the others it has an axis for each coordinate
/// that says where a run starts.
fn in_runs(operand: &Operand, run: i64) -> Option<(View, View)> {
    let (view, axis, length) = (&operand.view, operand.inner(), padded(run, operand.lanes()));
    let (count, within, mut point) = (view.shape[axis].floor_div(&run.into()), view.shape.len(), view.shape.indices());
    point[axis] = Size::index(Var::new(axis), &count) * run + Size::index(Var::new(within), &run.into());
    let moves = |size: &Size| size.uses(Var::new(within));
    let index: Vec<_> = view.index.iter().map(|at| at.at(&point)).collect();
    let (inner_mask, outer_mask): (Vec<_>, Vec<_>) = view.mask.iter().map(|it| it.at(&point)).partition(moves);

    let kept: Vec<_> = (0..index.len()).filter(|&axis| !moves(&index[axis])).collect();
    let moving = index.iter().filter(|at| moves(at)).chain(&inner_mask);
    let atoms = moving.flat_map(Size::terms).flat_map(|term| &term.factors).map(|atom| Size::from(atom.clone()));
    let (steps, starts): (IndexSet<_>, IndexSet<_>) = atoms.filter(|it| !it.vars().is_empty()).partition(moves);
    steps.iter().all(|step| step.vars().len() == 1).then_some(())?;
    let extents = kept.iter().map(|&axis| Some(operand.from.shape[axis].clone())).chain(starts.iter().map(extent));
    let shape: Shape = extents.chain([Some(length.into())]).collect::<Option<_>>()?;

    let at = shape.indices();
    let (step, mut mask) = (vec![at[at.len() - 1].clone(); within + 1], vec![-at[at.len() - 1].clone() + (run - 1)]);
    let in_copy = |size: &Size| {
        let factor = |atom: &Atom| match Size::from(atom.clone()) {
            atom if let Some(start) = starts.get_index_of(&atom) => at[kept.len() + start].clone(),
            atom => atom.at(&step),
        };
        let terms =
            size.terms().iter().map(|term| term.factors.iter().map(factor).product::<Size>() * term.coefficient);
        terms.sum::<Size>() + size.constant_term()
    };
    let source = |axis: usize| kept.binary_search(&axis).map_or_else(|_| in_copy(&index[axis]), |it| at[it].clone());
    let source: Vec<_> = (0..index.len()).map(source).collect();
    mask.extend(inner_mask.iter().map(in_copy));
    // The copy may combine coordinates that no window does.
    mask.extend(source.iter().zip(operand.from.shape.iter()).flat_map(|(at, size)| [at.clone(), size - 1 - at]));

    let lengthened = view.shape.with(axis, count * length);
    let mut point = lengthened.indices();
    let last;
    (point[axis], last) = point[axis].div_mod(&length.into());
    let found = kept.iter().map(|&axis| &index[axis]).chain(&starts).map(|it| it.at(&point)).chain([last]);
    let read = View::masked(lengthened, found.collect(), outer_mask.iter().map(|it| it.at(&point)).collect());
    Some((View::masked(shape, source, mask), read))
}

/// A bound on `coordinate`, if it is a digit of a variable and so never negative.
fn extent(coordinate: &Size) -> Option<Size> {
    match coordinate.as_atom()? {
        Atom::Index(_, extent) | Atom::Mod(_, extent) => Some(extent.clone()),
        Atom::Div(dividend, divisor) => Some(extent(dividend)?.ceil_div(divisor)),
        _ => None,
    }
}
