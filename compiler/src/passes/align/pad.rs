//! Row padding: lengthens the rows of intermediate values, so that matmuls read and write them in whole vectors.
//!
//! ```text
//! softmax(x @ w) with w: [768, 50257]   becomes   softmax(x @ pad(w, 50304))[:, :50257]
//! ```
//!
//! What enters a [region](super::regions) is padded, and what leaves it is sliced. The added elements may be anything, so
//! each reduction along the rows, a matmul's sum included, puts its identity in their place.

use std::collections::{BTreeSet, HashMap};

use super::matmul::AlignableMatmul;
use super::operand::{extended, with_padded_runs};
use super::padded;
use super::regions::{Regions, VECTOR_WIDTH, is_extensible, unaligned_length};
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Core, Kind, NodeId, OriginId, View};
use crate::passes::Graph;
use crate::scalar::{Func, Reducer, Scalar};
use crate::size::Size;

pub fn pad_rows(graph: &Graph<'_>) -> Result<Option<Core>> {
    let core = &graph.core;
    if core.ids().all(|id| unaligned_length(core, id).is_none()) {
        return Ok(None);
    }
    let regions = Regions::worth_padding(graph);
    if regions.region_of.is_empty() {
        return Ok(None);
    }
    let operands = regions.matmuls.values().flat_map(|matmul| &matmul.operands);
    let summed: BTreeSet<_> =
        operands.filter(|operand| regions.is_along(operand, operand.inner())).map(|operand| operand.base).collect();
    // A reduction of what a region reads should walk the same rows, so that the two can share a kernel.
    let maps = regions.region_of.keys().filter(|&&id| matches!(core[id].kind, Kind::Map(_)));
    let touched: BTreeSet<_> = maps.flat_map(|&id| &core[id].args).chain(regions.region_of.keys()).copied().collect();

    let mut long = HashMap::new();
    let new = core.rebuild(|new, id, moved| {
        let mut padding = Padding { regions: &regions, old: core, new, moved, long: &mut long };
        match &core[id].kind {
            _ if regions.contains(id) => padding.add_member(id, summed.contains(&id)),
            Kind::Reduce(reducer, axes) if touched.contains(&core[id].args[0]) => {
                padding.add_reduction(id, *reducer, axes)
            }
            kind if let Some(matmul) = regions.matmuls.get(&id) => {
                let operands = padding.add_operands(id, matmul)?;
                new.add(kind.clone(), &operands, core[id].origin)
            }
            _ => new.add_like(&core[id], moved),
        }
    });
    new.map(Some)
}

/// The graph with longer rows, while it is being built. Its methods take the ids of the old graph.
struct Padding<'a> {
    regions: &'a Regions<'a>,
    old: &'a Core,
    new: &'a mut Core,
    /// Each old node so far, in its own shape.
    moved: &'a [NodeId],
    /// Those of the regions, with long rows.
    long: &'a mut HashMap<NodeId, NodeId>,
}

impl Padding<'_> {
    /// Adds `id`, which is in a region, with long rows, and returns it in its own shape. If a matmul sums along its rows, it
    /// `ends_in_zeros`.
    fn add_member(&mut self, id: NodeId, ends_in_zeros: bool) -> Result<NodeId> {
        let node = &self.old[id];
        let mut args = match self.regions.matmuls.get(&id) {
            Some(matmul) => self.add_operands(id, matmul)?,
            None => node.args.iter().map(|&arg| self.lengthened(arg, node.origin)).collect::<Result<_>>()?,
        };
        let mut kind = node.kind.clone();
        if let Kind::View(view) = &mut kind {
            *view = extended(view, view.shape.len() - 1, self.length(id));
        }
        // A cast keeps zeros, and its result is then rounded just once, as it is stored.
        let keeps_zeros = matches!(kind, Kind::Map(Func::Cast(_) | Func::Copy));
        if ends_in_zeros && keeps_zeros {
            args[0] = self.ending_in(Scalar::new(self.old[node.args[0]].ty.dtype, 0), args[0], id, node.origin)?;
        }
        let mut long = self.new.add(kind, &args, node.origin)?;
        if ends_in_zeros && !keeps_zeros {
            long = self.ending_in(Scalar::new(node.ty.dtype, 0), long, id, node.origin)?;
        }
        self.long.insert(id, long);
        self.sliced(long, id)
    }

    /// Adds the reduction `id`, over long rows.
    fn add_reduction(&mut self, id: NodeId, reducer: Reducer, axes: &[usize]) -> Result<NodeId> {
        let node = &self.old[id];
        let short = node.args[0];
        let kind = Kind::Reduce(reducer, axes.to_vec());
        let terms = self.lengthened(short, node.origin)?;
        if !axes.contains(&(self.old[short].ty.shape.len() - 1)) {
            let long = self.new.add(kind, &[terms], node.origin)?;
            return self.sliced(long, id);
        }
        // An extremum of halves has them rounded for all their readers. Behind a select, it takes a cast to do that.
        let dtype = node.ty.dtype;
        let wide = if matches!(reducer, Reducer::Sum | Reducer::Prod) { dtype } else { dtype.computed_as() };
        let terms = self.new.builder(node.origin).cast(terms, wide)?;
        let terms = self.ending_in(reducer.identity(wide), terms, short, node.origin)?;
        let total = self.new.add(kind, &[terms], node.origin)?;
        self.new.builder(node.origin).cast(total, dtype)
    }

    /// Adds the operands of the matmul `id`. Their inner axis is longer if either has it along a region's rows, and the
    /// right one has more columns if the matmul is in a region.
    fn add_operands(&mut self, id: NodeId, matmul: &AlignableMatmul) -> Result<Vec<NodeId>> {
        let regions = self.regions;
        let node = &self.old[id];
        let is_deeper = matmul.operands.iter().any(|operand| regions.is_along(operand, operand.inner()));
        let mut args = Vec::new();
        for (operand, &arg) in matmul.operands.iter().zip(&node.args) {
            let is_wider = operand.is_right && regions.contains(id);
            if !is_deeper && !is_wider {
                args.push(self.moved[arg.index()]);
                continue;
            }
            let mut long = operand.clone();
            for axis in is_deeper.then(|| operand.inner()).into_iter().chain(is_wider.then(|| operand.outer())) {
                let length = operand.view.shape[axis].as_constant().unwrap_or(0);
                long.view = match regions.is_along(operand, axis) {
                    true => extended(&long.view, axis, padded(length, VECTOR_WIDTH)),
                    false => with_padded_runs(&long.view, axis, length, padded(length, VECTOR_WIDTH)),
                };
            }
            let base = self.long.get(&operand.base).copied().unwrap_or(self.moved[operand.base.index()]);
            args.push(self.new.builder(node.origin).view(base, long.view)?);
        }
        Ok(args)
    }

    /// The length that the rows of `id` get.
    fn length(&self, id: NodeId) -> i64 {
        padded(unaligned_length(self.old, id).unwrap_or(0), VECTOR_WIDTH)
    }

    /// `id` with long rows.
    fn lengthened(&mut self, id: NodeId, origin: OriginId) -> Result<NodeId> {
        if let Some(&long) = self.long.get(&id) {
            return Ok(long);
        }
        let node = &self.old[id];
        let last = node.ty.shape.len() - 1;
        let shape = node.ty.shape.with(last, self.length(id).into());
        match &node.kind {
            Kind::Fill(value, _) => self.new.add(Kind::Fill(*value, shape), &[], origin),
            Kind::Iota(value, _) => self.new.add(Kind::Iota(value.at(&shape.indices()), shape), &[], origin),
            Kind::View(view) if is_extensible(self.old, id) => {
                let view = extended(view, last, self.length(id));
                self.new.add(Kind::View(view), &[self.moved[node.args[0].index()]], origin)
            }
            _ => self.new.add(Kind::View(self.padding(id)), &[self.moved[id.index()]], origin),
        }
    }

    /// The view that pads the rows of `id` with zeros.
    fn padding(&self, id: NodeId) -> View {
        let shape = &self.old[id].ty.shape;
        let last = shape.len() - 1;
        View::pad(shape, last, &Size::ZERO, &(-shape[last].clone() + self.length(id)))
    }

    /// The new node `long`, in the shape of `id`.
    fn sliced(&mut self, long: NodeId, id: NodeId) -> Result<NodeId> {
        let node = &self.old[id];
        self.new.add(Kind::View(View::new(node.ty.shape.clone(), |index| index)), &[long], node.origin)
    }

    /// The new node `long`, with `value` past the rows of `id`. A mask would do for zeros, but no load under it is a vector.
    fn ending_in(&mut self, value: Scalar, long: NodeId, id: NodeId, origin: OriginId) -> Result<NodeId> {
        let padding = self.padding(id);
        let past = self.new.add(Kind::Fill(value, padding.shape.clone()), &[], origin)?;
        let everywhere = Kind::Fill(Scalar::new(DType::Bool, true), self.old[id].ty.shape.clone());
        let everywhere = self.new.add(everywhere, &[], origin)?;
        let inside = self.new.add(Kind::View(padding), &[everywhere], origin)?;
        self.new.add(Kind::Map(Func::Select), &[inside, long, past], origin)
    }
}
