//! Lengthens the rows of intermediate values, so that products read and write them in whole vectors with no copy.
//!
//! A *region* is a connected set of products, maps and views that share a ragged last axis. If it pays, all of it is
//! computed with longer rows. What enters is padded, and what leaves is sliced. The added elements may be anything, so
//! each sum or other reduction along the rows puts its identity in their place, in a product too.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use petgraph::unionfind::UnionFind;

use super::operand::{Lie, Operand, ends_along, extended, with_padded_runs};
use super::padded;
use super::product::{ELEMENT_FLOPS, Product, copy_seconds};
use crate::cost::{Costs, LAUNCH, Work};
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Core, Kind, NodeId, OriginId, View};
use crate::scalar::{Func, Reducer, Scalar};
use crate::size::{Size, Var};

/// The halves in a vector.
const LANES: i64 = 8;
/// Shorter rows would grow by too large a share.
const MIN_LENGTH: i64 = 32;
/// The share of a copy's time that a kernel loses on a tensor which it has to pad as it reads.
const ENTRY_SHARE: f64 = 0.5;

struct Regions<'a> {
    core: &'a Core,
    products: BTreeMap<NodeId, Product>,
    /// For each node in a region, a number that all of that region has.
    of: BTreeMap<NodeId, usize>,
}

/// `core` with longer rows in the regions where that pays, unless there are none. What is `linked` in chains is in none.
pub fn with_longer_rows(core: &Core, linked: &BTreeSet<NodeId>, costs: Costs<'_>, folds: bool) -> Result<Option<Core>> {
    if core.ids().all(|id| ragged_length(core, id).is_none()) {
        return Ok(None);
    }
    let mut regions = Regions::new(core, linked, costs);
    let savings = regions.savings(costs, folds);
    regions.of.retain(|_, region| savings.get(region).is_some_and(|&saving| saving > LAUNCH));
    if regions.of.is_empty() { Ok(None) } else { regions.widened().map(Some) }
}

/// The length of the rows of `id`, if it is known and worth padding.
fn ragged_length(core: &Core, id: NodeId) -> Option<i64> {
    core[id].ty.shape.last()?.as_constant().filter(|&length| length >= MIN_LENGTH && length % LANES != 0)
}

/// Whether the rows of `id` follow a rule that longer ones can follow too.
fn is_endless(core: &Core, id: NodeId) -> bool {
    match &core[id].kind {
        Kind::View(view) => !view.index.iter().chain(&view.mask).any(|it| it.uses(Var::new(view.shape.len() - 1))),
        kind => matches!(kind, Kind::Fill(..) | Kind::Iota(..)),
    }
}

impl<'a> Regions<'a> {
    fn new(core: &'a Core, linked: &BTreeSet<NodeId>, costs: Costs<'_>) -> Regions<'a> {
        let free = || core.ids().filter(|id| !linked.contains(id));
        let products: BTreeMap<_, _> = free().filter_map(|id| Some((id, Product::of(core, id, costs)?))).collect();
        let results: BTreeSet<_> = core.results().collect();
        let (mut members, mut sets) = (BTreeSet::new(), UnionFind::new(core.nodes().len()));
        for id in free().filter(|&id| ragged_length(core, id).is_some() && !results.contains(&id)) {
            let args = &core[id].args[..];
            let joined = match &core[id].kind {
                Kind::Map(_) => args,
                Kind::View(view) if members.contains(&args[0]) => {
                    if !ends_along(view, &core[args[0]].ty.shape, view.shape.len() - 1) {
                        continue;
                    }
                    args
                }
                Kind::Matmul if products.contains_key(&id) => &[],
                _ => continue,
            };
            joined.iter().filter(|arg| members.contains(*arg)).for_each(|arg| _ = sets.union(id.index(), arg.index()));
            members.insert(id);
        }
        Regions { core, products, of: members.into_iter().map(|id| (id, sets.find(id.index()))).collect() }
    }

    /// Whether `axis` of `operand` runs along the rows of a region.
    fn is_along(&self, operand: &Operand, axis: usize) -> bool {
        self.of.contains_key(&operand.base) && operand.ends_along(axis)
    }

    /// The seconds that longer rows would save in each region.
    fn savings(&self, costs: Costs<'_>, folds: bool) -> BTreeMap<usize, f64> {
        let (core, mut savings) = (self.core, BTreeMap::new());
        let mut add = |id: NodeId, seconds: f64| {
            self.of.get(&id).into_iter().for_each(|&region| *savings.entry(region).or_default() += seconds);
        };
        let copy = |id: NodeId| copy_seconds(&core[id].ty, false, costs);
        let padding = |operand: &Operand, axis: usize| match self.is_along(operand, axis) {
            true => 0.0,
            false => copy_seconds(&operand.from, folds && core.is_weight(operand.base), costs),
        };
        for (&id, product) in &self.products {
            let (lies, [_, right]) = (product.lies(costs), &product.operands);
            if core[id].ty.shape.last().is_some_and(|length| length.exact_div(&right.lanes().into()).is_none()) {
                let stores =
                    Work { flops: ELEMENT_FLOPS * costs.count(&core[id].ty.shape.elements()), ..Work::default() };
                add(id, costs.seconds(stores));
            }
            add(id, -padding(right, right.outer()));
            for (side, operand) in product.operands.iter().enumerate() {
                let (other, is_inner) = (&product.operands[1 - side], self.is_along(operand, operand.inner()));
                if is_inner || self.is_along(operand, operand.outer()) {
                    let lost = product.seconds(lies, costs) - product.seconds([Lie::Rows; 2], costs);
                    let lost = if lies[side] == Lie::Elements { lost } else { 0.0 };
                    let zeros = if is_inner { padding(other, other.inner()) } else { 0.0 };
                    // The operand could be copied instead.
                    add(operand.base, (lost - zeros).min(copy(operand.base)));
                }
            }
        }
        let viewed = |id: NodeId| if matches!(core[id].kind, Kind::View(_)) { core[id].args[0] } else { id };
        let (mut entering, mut leaving) = (BTreeSet::new(), BTreeSet::from_iter(core.results().map(viewed)));
        for id in core.ids() {
            let args = core[id].args.iter().copied();
            match (&core[id].kind, self.of.contains_key(&id)) {
                (Kind::Map(_), true) => {
                    let outside = args.filter(|&arg| !self.of.contains_key(&arg) && !is_endless(core, arg));
                    for arg in outside.filter(|&arg| entering.insert(arg)).map(viewed) {
                        add(id, -ENTRY_SHARE * (copy(arg).min(copy(id)) - 2.0 * LAUNCH));
                        leaving.insert(arg);
                    }
                }
                (Kind::View(_) | Kind::Matmul | Kind::Gather(_), _) => {}
                (Kind::Reduce(..), _) => leaving.extend(args.filter(|arg| !self.of.contains_key(arg)).map(viewed)),
                _ => leaving.extend(args.map(viewed)),
            }
        }
        // A kernel that walks the short rows cannot be one with the kernel that makes the long ones.
        leaving.into_iter().for_each(|id| add(id, -copy(id)));
        savings
    }

    /// The graph with longer rows in all the regions.
    fn widened(&self) -> Result<Core> {
        let core = self.core;
        let operands = self.products.values().flat_map(|product| &product.operands);
        let summed: BTreeSet<_> = operands.filter(|it| self.is_along(it, it.inner())).map(|it| it.base).collect();
        let maps = self.of.keys().filter(|&&id| matches!(core[id].kind, Kind::Map(_)));
        // A reduction of what a region reads should walk the same rows, so that the two can share a kernel.
        let touched: BTreeSet<_> = maps.flat_map(|&id| &core[id].args).chain(self.of.keys()).copied().collect();
        let mut it = Widening { regions: self, new: core.emptied(), moved: Vec::new(), long: HashMap::new() };
        for id in core.ids() {
            let (node, origin) = (&core[id], core[id].origin);
            let mut args: Vec<_> = node.args.iter().map(|arg| it.moved[arg.index()]).collect();
            if let Some(product) = self.products.get(&id) {
                it.lengthen_operands(id, product, &mut args)?;
            }
            let value = match &node.kind {
                kind if self.of.contains_key(&id) => {
                    let (length, mut kind) = (it.length(id), kind.clone());
                    if let Kind::View(view) = &mut kind {
                        *view = extended(view, view.shape.len() - 1, length);
                    }
                    if kind != Kind::Matmul {
                        args = node.args.iter().map(|&arg| it.lengthened(arg, origin)).collect::<Result<_>>()?;
                    }
                    // A cast keeps zeros, and its result is then rounded just once, as it is stored.
                    let is_cast = matches!(kind, Kind::Map(Func::Cast(_)));
                    if summed.contains(&id) && is_cast {
                        args[0] = it.ending_in(Scalar::new(core[node.args[0]].ty.dtype, 0), args[0], id, origin)?;
                    }
                    let mut long = it.new.add(kind, &args, origin)?;
                    if summed.contains(&id) && !is_cast {
                        long = it.ending_in(Scalar::new(node.ty.dtype, 0), long, id, origin)?;
                    }
                    it.long.insert(id, long);
                    it.sliced(long, id)?
                }
                Kind::Reduce(reducer, axes) if touched.contains(&node.args[0]) => it.reduced(id, *reducer, axes)?,
                kind => it.new.add(kind.clone(), &args, origin)?,
            };
            it.moved.push(value);
        }
        it.new.adopt_results(core, |id| it.moved[id.index()]);
        it.new.pruned()
    }
}

/// The graph with longer rows, while it is being built.
struct Widening<'a> {
    regions: &'a Regions<'a>,
    new: Core,
    /// Each old node so far, in its own shape.
    moved: Vec<NodeId>,
    /// Those of the regions, with long rows.
    long: HashMap<NodeId, NodeId>,
}

impl Widening<'_> {
    /// The length that the rows of the old node `id` get.
    fn length(&self, id: NodeId) -> i64 {
        padded(ragged_length(self.regions.core, id).unwrap_or(0), LANES)
    }

    /// The old node `id` with long rows.
    fn lengthened(&mut self, id: NodeId, origin: OriginId) -> Result<NodeId> {
        if let Some(&long) = self.long.get(&id) {
            return Ok(long);
        }
        let (core, length) = (self.regions.core, self.length(id));
        let (node, last) = (&core[id], core[id].ty.shape.len() - 1);
        let shape = node.ty.shape.with(last, length.into());
        let (kind, args) = match &node.kind {
            Kind::Fill(value, _) => (Kind::Fill(*value, shape), vec![]),
            Kind::Iota(value, _) => (Kind::Iota(value.at(&shape.indices()), shape), vec![]),
            Kind::View(view) if is_endless(core, id) => (Kind::View(extended(view, last, length)), vec![node.args[0]]),
            _ => (Kind::View(self.padding(id)), vec![id]),
        };
        self.new.add(kind, &Vec::from_iter(args.iter().map(|arg| self.moved[arg.index()])), origin)
    }

    /// The view that pads the rows of the old node `id` with zeros.
    fn padding(&self, id: NodeId) -> View {
        let shape = &self.regions.core[id].ty.shape;
        let last = shape.len() - 1;
        View::pad(shape, last, &Size::ZERO, &(-shape[last].clone() + self.length(id)))
    }

    /// `long` in the shape of the old node `id`.
    fn sliced(&mut self, long: NodeId, id: NodeId) -> Result<NodeId> {
        let node = &self.regions.core[id];
        self.new.add(Kind::View(View::new(node.ty.shape.clone(), |index| index)), &[long], node.origin)
    }

    /// `long` with `value` past the rows of the old node `id`. A mask would do for zeros, but no load under it is a vector.
    fn ending_in(&mut self, value: Scalar, long: NodeId, id: NodeId, origin: OriginId) -> Result<NodeId> {
        let (short, padding) = (self.regions.core[id].ty.shape.clone(), self.padding(id));
        let past = self.new.add(Kind::Fill(value, padding.shape.clone()), &[], origin)?;
        let everywhere = self.new.add(Kind::Fill(Scalar::new(DType::Bool, true), short), &[], origin)?;
        let inside = self.new.add(Kind::View(padding), &[everywhere], origin)?;
        self.new.add(Kind::Map(Func::Select), &[inside, long, past], origin)
    }

    /// The old reduction `id`, over long rows.
    fn reduced(&mut self, id: NodeId, reducer: Reducer, axes: &[usize]) -> Result<NodeId> {
        let (core, kind) = (self.regions.core, Kind::Reduce(reducer, axes.to_vec()));
        let (short, dtype, origin) = (core[id].args[0], core[id].ty.dtype, core[id].origin);
        let terms = self.lengthened(short, origin)?;
        if !axes.contains(&(core[short].ty.shape.len() - 1)) {
            let long = self.new.add(kind, &[terms], origin)?;
            return self.sliced(long, id);
        }
        // An extremum of halves has them rounded for all their readers. Behind a select, it takes a cast to do that.
        let wide = if matches!(reducer, Reducer::Sum | Reducer::Prod) { dtype } else { dtype.computed_as() };
        let cast = |new: &mut Core, x, to| {
            if wide == dtype { Ok(x) } else { new.add(Kind::Map(Func::Cast(to)), &[x], origin) }
        };
        let terms = cast(&mut self.new, terms, wide)?;
        let terms = self.ending_in(reducer.identity(wide), terms, short, origin)?;
        let total = self.new.add(kind, &[terms], origin)?;
        cast(&mut self.new, total, dtype)
    }

    /// Lengthens `args`, the operands of the old product `id`: their inner axis if either has it along a region's rows, and
    /// the right one's columns if the product is in a region.
    fn lengthen_operands(&mut self, id: NodeId, product: &Product, args: &mut [NodeId]) -> Result<()> {
        let (regions, node) = (self.regions, &self.regions.core[id]);
        let is_deeper = product.operands.iter().any(|it| regions.is_along(it, it.inner()));
        for (operand, arg) in product.operands.iter().zip(args) {
            let is_wider = operand.is_right && regions.of.contains_key(&id);
            let mut long = operand.clone();
            for axis in is_deeper.then(|| operand.inner()).into_iter().chain(is_wider.then(|| operand.outer())) {
                let length = operand.view.shape[axis].as_constant().unwrap_or(0);
                long.view = match regions.is_along(operand, axis) {
                    true => extended(&long.view, axis, padded(length, LANES)),
                    false => with_padded_runs(&long.view, axis, length, padded(length, LANES)),
                };
            }
            if is_deeper || is_wider {
                let base = self.long.get(&operand.base).copied().unwrap_or(self.moved[operand.base.index()]);
                *arg = long.add(&mut self.new, base, node.ty.dtype, node.origin)?;
            }
        }
        Ok(())
    }
}
