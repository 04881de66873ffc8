//! Packed codes: stores the codes of quantised weights in the one layout that kernels decode most quickly, whatever their format.
//!
//! A format's own formula gives its codes, once. They are kept in *planes* of 4, 2 and 1 bits, so a code of 5 bits takes no more
//! than 5. A word of a plane has codes that are adjacent along the matmul's inner axis, the even ones in its low half, so one
//! shift and one mask put a pair in place. The rest of the formula, with its scales and its tables, stays as it was written.

mod formula;
mod in_place;
mod range;

use std::collections::{BTreeMap, BTreeSet};

use formula::{Formula, Parser, weights_beneath};
use in_place::{has_runs, is_in_place};
use range::{Range, bits_of};

use super::{Graph, Site};
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Builder, Core, Element, Kind, NodeId, Pick, View};
use crate::patterns::{RUN, is_constant_in_runs};
use crate::scalar::{Func, Number, Reducer};
use crate::size::{Shape, Size, Var};

/// The most maps, views and gathers between weights and their matmul.
const MAX_DEPTH: u32 = 4;

/// Weights that are to be repacked.
struct Repacking {
    formula: Formula,
    /// The axis along which codes are to be adjacent.
    axis: usize,
}

pub fn run(graph: &Graph<'_>) -> Result<Option<Core>> {
    let core = &graph.core;
    let may_hold_codes = |id: NodeId| core.is_weight(id) && !core[id].ty.dtype.is_float();
    if !core.ids().any(may_hold_codes) {
        return Ok(None);
    }
    let mut found = BTreeMap::new();
    for matmul in core.nodes().iter().filter(|node| node.kind.is_matmul()) {
        let rank = matmul.ty.shape.len();
        find(core, core.element(matmul.args[1]), [rank - 2, rank - 1].map(Var::new), MAX_DEPTH, &mut found);
    }
    graph.replace(
        |id| found.remove(&id),
        |builder, site, Repacking { formula, axis }| Repacker { builder, site: &site, axis }.add(&formula),
    )
}

/// Adds the weights behind the element `at` of an operand, in which `axes` are the inner axis and the columns.
fn find(core: &Core, at: Element, axes: [Var; 2], depth: u32, found: &mut BTreeMap<NodeId, Repacking>) {
    let node = &core[at.node];
    let is_broadcast = matches!(&node.kind, Kind::View(view) if view.broadcasts());
    if let Some(weights) = weights_beneath(core, at.node).filter(|_| !is_broadcast) {
        found.extend(repacking(core, &at, axes, &weights).map(|repacking| (at.node, repacking)));
        return;
    }
    let Some(depth) = depth.checked_sub(1) else { return };
    let index = match &node.kind {
        Kind::View(view) => view.index.iter().map(|index| index.at(&at.index)).collect(),
        Kind::Map(Func::Cast(_)) => at.index.clone(),
        Kind::Gather(picks) => picks
            .iter()
            .map(|pick| if let Pick::Axis(axis) = pick { at.index[*axis].clone() } else { Size::ZERO })
            .collect(),
        _ => return,
    };
    find(core, Element { node: node.args[0], index }, axes, depth, found);
}

/// How to repack the node of `at`, which is computed from `weights`, if that gains and takes no more room.
fn repacking(core: &Core, at: &Element, axes: [Var; 2], weights: &BTreeSet<NodeId>) -> Option<Repacking> {
    let shape = &core[at.node].ty.shape;
    let elements = shape.elements().as_constant()?;
    let bits =
        |id: NodeId| core[id].ty.shape.elements().as_constant().unwrap_or(0) * i64::from(core[id].ty.dtype.bits());
    let is_bulk = |&id: &NodeId| !core[id].ty.dtype.is_float() && bits(id) >= elements;
    let bulk: BTreeSet<_> = weights.iter().copied().filter(is_bulk).collect();
    let formula = (!bulk.is_empty()).then(|| Parser { core, bulk: &bulk }.formula(core.element(at.node)))?;

    // A run of codes should share its scale, and in a gradient that lies across the inner axis.
    let [inner, outer] = axes.map(|var| {
        let follows = |&axis: &usize| shape[axis].exact_div(&RUN.into()).is_some() && has_runs(&at.index[axis], var);
        (0..shape.len()).find(follows)
    });
    let shares_scales = |&axis: &usize| {
        let is_shared = |other: &Element| {
            matches!(core[other.node].kind, Kind::Fill(..) | Kind::Map(_))
                || other.index.iter().all(|index| is_constant_in_runs(index, Var::new(axis), RUN / 2))
        };
        formula.leaves().into_iter().all(|leaf| !matches!(leaf, Formula::Other(other) if !is_shared(other)))
    };
    let axis = inner.filter(shares_scales).or(outer.filter(shares_scales)).or(inner)?;

    let codes = formula.leaves().into_iter();
    let codes: BTreeMap<_, _> =
        codes.filter_map(|leaf| if let Formula::Code(at, range) = leaf { Some((at, range)) } else { None }).collect();
    let packed_bits: u32 = codes.values().map(|range| range.as_ref().map_or(8, bits_of)).sum();
    let gains = !codes.keys().all(|code| is_in_place(core, code, axis));
    (gains && elements * i64::from(packed_bits) <= bulk.into_iter().map(bits).sum())
        .then_some(Repacking { formula, axis })
}

struct Repacker<'a, 'b> {
    builder: &'a mut Builder<'b>,
    site: &'a Site<'a>,
    axis: usize,
}

impl Repacker<'_, '_> {
    fn shape(&self) -> &Shape {
        &self.site.node.ty.shape
    }

    fn add(&mut self, formula: &Formula) -> Result<NodeId> {
        match formula {
            Formula::Other(at) => self.element(at),
            Formula::Code(at, range) => self.code(at, range, None),
            &Formula::Map(Func::Cast(float), ref args)
                if let (true, [Formula::Code(at, range)]) = (float.is_float(), &args[..]) =>
            {
                self.code(at, range, Some(float))
            }
            Formula::Map(func, args) => {
                let args = args.iter().map(|arg| self.add(arg)).collect::<Result<Vec<_>>>()?;
                self.builder.map(*func, &args)
            }
            Formula::LookUp(table, indices) => {
                let mut args = vec![self.site.moved[table.index()]];
                for index in indices {
                    args.push(self.add(index)?);
                }
                self.builder.add(Kind::Gather(vec![Pick::Index; indices.len()]), &args)
            }
        }
    }

    fn element(&mut self, at: &Element) -> Result<NodeId> {
        self.site.add_element(self.builder, at, &self.site.node.ty.shape)
    }

    fn with_number(&mut self, func: Func, x: NodeId, number: i128) -> Result<NodeId> {
        let ty = self.builder[x].ty.clone();
        let number = self.builder.fill(ty.dtype, ty.shape, Number::Int(number))?;
        self.builder.map(func, &[x, number])
    }

    /// The code `at`, read back from where it is packed, as `float` or else in its own dtype.
    fn code(&mut self, at: &Element, range: &Option<Range>, float: Option<DType>) -> Result<NodeId> {
        let order = Vec::from_iter((0..self.shape().len()).filter(|&axis| axis != self.axis).chain([self.axis]));
        let written = self.element(at)?;
        let dtype = self.builder[written].ty.dtype;
        let codes = self.builder.permute(written, &order)?;

        let bits = range.as_ref().map_or(8, bits_of);
        let least = range.as_ref().filter(|_| bits < 8 || dtype.bytes() > 1).map_or(0, |range| *range.start());
        let counted = if least == 0 { codes } else { self.with_number(Func::Sub, codes, least)? };
        let read = match bits {
            8 => {
                let bytes = self.builder.cast(counted, if dtype.bytes() == 1 { dtype } else { DType::U8 })?;
                self.builder.copy(bytes)?
            }
            _ => self.through_planes(counted, bits)?,
        };

        let own_order = Vec::from_iter((0..order.len()).map(|axis| order.iter().take_while(|&&it| it != axis).count()));
        let read = self.builder.permute(read, &own_order)?;
        let in_float = float.filter(|_| least.abs() <= 128);
        let cast = self.builder.cast(read, in_float.unwrap_or(dtype))?;
        let value = if least == 0 { cast } else { self.with_number(Func::Add, cast, least)? };
        self.builder.cast(value, float.unwrap_or(dtype))
    }

    /// `codes` of `bits` bits, as the `U8`s that come back out of their planes.
    fn through_planes(&mut self, codes: NodeId, bits: u32) -> Result<NodeId> {
        let codes = self.builder.cast(codes, DType::U32)?;
        let mut joined = None;
        for width in [4, 2, 1].into_iter().filter(|width| bits & width != 0) {
            let below = i128::from(bits & !(2 * width - 1));
            let field = self.with_number(Func::Shr, codes, below)?;
            let mut read = self.through_plane(field, width)?;
            if let Some(lower) = joined {
                let raised = self.with_number(Func::Shl, read, below)?;
                read = self.builder.map(Func::Or, &[lower, raised])?;
            }
            joined = Some(read);
        }
        self.builder.cast(joined.unwrap_or(codes), DType::U8)
    }

    /// The last `width` bits of each of `codes`, packed and then unpacked.
    fn through_plane(&mut self, codes: NodeId, width: u32) -> Result<NodeId> {
        let shape = self.builder[codes].ty.shape.clone();
        let last = shape.len() - 1;
        let per_word = Size::from(32 / width);
        let (pair, half) = shape.indices()[last].modulo(&per_word).div_mod(&2.into());
        let shifts = self.builder.add(Kind::Iota(half * 16 + pair * width, shape.clone()), &[])?;
        let shifts = self.builder.cast(shifts, DType::U32)?;
        let mask = (1 << width) - 1;

        let fields = self.with_number(Func::And, codes, mask)?;
        let placed = self.builder.map(Func::Shl, &[fields, shifts])?;
        let words = shape.with(last, shape[last].floor_div(&per_word));
        let by_word = self.builder.reshape(placed, words.iter().chain([&per_word]).collect())?;
        let packed = self.builder.reduce(Reducer::Sum, by_word, [last + 1])?;
        let packed = self.builder.copy(packed)?;

        let word_of = |mut index: Vec<Size>| {
            index[last] = index[last].floor_div(&per_word);
            index
        };
        let words = self.builder.view(packed, View::new(shape, word_of))?;
        let shifted = self.builder.map(Func::Shr, &[words, shifts])?;
        self.with_number(Func::And, shifted, mask)
    }
}
