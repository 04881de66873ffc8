//! Recognises an operand that a kernel had better compute as it loads, from what is stored, than read from an expanded copy.
//!
//! `(codes.cast(BF16) - 8) * scales` is four times the size of its codes, and `experts.take(choices, 0)` may be thousands of times
//! that of its table. The maps, views and gathers from the stored tensors to such an operand are its *decoder*.

use std::collections::{BTreeMap, BTreeSet};

use super::{slides_windows, unrolled_length};
use crate::cost::{Costs, GEMV_ROWS, MatmulExtents};
use crate::ir::{Casts, Core, Kind, NodeId, Type, Users};
use crate::scalar::Func;
use crate::size::Var;

/// The adjacent elements that a thread decodes at once.
pub const RUN: u32 = 32;

/// The most nodes that are visited for one operand.
const MAX_VISITS: usize = 256;
/// The most pieces in a concat, each of which is evaluated where it is not known which is wanted.
const MAX_PIECES: usize = 8;
/// A map that reads more than this many times its own bytes is better stored, unless it reads only weights.
const MAX_GROWTH: f64 = 1.25;
/// An operand is *compressed* if it reads no more than this share of its own bytes.
const COMPRESSED_SHARE: f64 = 0.75;
/// A gather takes whole rows if each index serves this many elements, and otherwise looks each element up.
const MIN_ROW: f64 = 8.0;

/// How a kernel computes an operand.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Decoder {
    /// The nodes from the stored tensors to the operand. None of them is ever stored.
    pub nodes: BTreeSet<NodeId>,
    /// The bytes that it reads of each stored tensor.
    reads: BTreeMap<NodeId, f64>,
    /// The fewest elements that one index serves, if it gathers rows.
    gathered: Option<f64>,
}

impl Decoder {
    /// That of the right operand of `matmul`, if it should have one.
    pub fn of_matmul(core: &Core, users: &Users, matmul: NodeId, costs: Costs<'_>) -> Option<Decoder> {
        let (Kind::Matmul(_), &[_, right]) = (&core[matmul].kind, &core[matmul].args[..]) else { return None };
        unrolled_length(core, matmul).is_none().then_some(())?;
        let MatmulExtents { m, n, k, .. } = MatmulExtents::of(core, matmul).map(|size| costs.count(size));
        let (decoder, whole) = Decoder::beneath(core, users, right, costs)?;

        // Many rows repay a copy of what is no smaller, since TMA can load that.
        let is_gemv = m <= GEMV_ROWS;
        let is_of_sources = decoder.reads.keys().all(|&read| core[read].args.is_empty());
        let has_large_source = decoder.reads.values().any(|&bytes| 2.0 * bytes >= bytes_of(&core[whole].ty, costs));
        let pays = decoder.is_compressed(core, whole, costs)
            || decoder.gathered.is_some_and(|served| is_gemv || served >= n * k)
            || (is_gemv && is_of_sources && has_large_source && core[whole].ty.dtype.is_half());
        pays.then_some(decoder)
    }

    /// That of the keys or the values of an attention, if they are compressed or paged.
    pub fn of_cache(core: &Core, users: &Users, operand: NodeId, costs: Costs<'_>) -> Option<Decoder> {
        let (decoder, whole) = Decoder::beneath(core, users, operand, costs)?;
        (decoder.gathered.is_some() || decoder.is_compressed(core, whole, costs)).then_some(decoder)
    }

    /// All that could be computed on the way to `node`.
    pub fn up_to(core: &Core, users: &Users, node: NodeId, costs: Costs<'_>) -> Option<Decoder> {
        Search { core, users, costs, visits: 0 }.decoder(node)
    }

    /// The same for `operand`, with the tensor that it views or widens, unless that is stored.
    fn beneath(core: &Core, users: &Users, operand: NodeId, costs: Costs<'_>) -> Option<(Decoder, NodeId)> {
        let whole = core.layers(operand, Casts::Widening).last()?;
        let may_have_one = matches!(core[whole].kind, Kind::Map(_) | Kind::Gather(_) | Kind::Concat(_) | Kind::View(_));
        let decoder = (may_have_one && costs.options.fuse).then(|| Decoder::up_to(core, users, operand, costs))??;
        let computes = decoder.nodes.iter().any(|&node| node <= whole && !matches!(core[node].kind, Kind::View(_)));
        let has_windows = decoder.nodes.iter().any(|&node| slides_windows(core, node));
        (computes && !has_windows).then_some((decoder, whole))
    }

    fn bytes(&self) -> f64 {
        self.reads.values().sum()
    }

    /// Whether `whole` comes from codes that are much smaller than it is, though of at least a bit for each element.
    fn is_compressed(&self, core: &Core, whole: NodeId, costs: Costs<'_>) -> bool {
        let holds_codes = |(&read, &bytes): (&NodeId, &f64)| {
            let dtype = core[read].ty.dtype;
            (dtype.is_integer() || dtype.is_fp8())
                && dtype.bytes() <= 4
                && 8.0 * bytes >= costs.count(&core[whole].ty.shape.elements())
        };
        self.bytes() <= COMPRESSED_SHARE * bytes_of(&core[whole].ty, costs) && self.reads.iter().any(holds_codes)
    }

    fn absorb(&mut self, other: Decoder) {
        self.nodes.extend(other.nodes);
        self.reads.extend(other.reads);
        self.gathered = self.gathered.into_iter().chain(other.gathered).reduce(f64::min);
    }
}

fn bytes_of(ty: &Type, costs: Costs<'_>) -> f64 {
    costs.bytes(ty.dtype, &ty.shape.elements())
}

struct Search<'a> {
    core: &'a Core,
    users: &'a Users,
    costs: Costs<'a>,
    visits: usize,
}

impl Search<'_> {
    /// Gives up with `None`.
    fn decoder(&mut self, id: NodeId) -> Option<Decoder> {
        self.visits += 1;
        (self.visits <= MAX_VISITS).then_some(())?;
        let core = self.core;
        let node = &core[id];
        let stored = Decoder { reads: [(id, bytes_of(&node.ty, self.costs))].into(), ..Decoder::default() };
        let mut decoder = Decoder { nodes: [id].into(), ..Decoder::default() };
        match &node.kind {
            _ if self.users.is_result(id) => return Some(stored),
            Kind::Map(Func::Copy) => return Some(stored),
            Kind::Concat(_) if node.args.len() > MAX_PIECES => return Some(stored),
            Kind::Gather(_) if self.served(id) >= MIN_ROW => return self.gather_of_rows(id),
            Kind::View(_) | Kind::Fill(..) | Kind::Iota(..) | Kind::Map(_) | Kind::Concat(_) | Kind::Gather(_) => {}
            _ => return Some(stored),
        }
        for &arg in &node.args {
            decoder.absorb(self.decoder(arg)?);
        }
        let is_fixed = |&read: &NodeId| core.is_weight(read) || matches!(core[read].kind, Kind::Constant(_));
        let is_kept = matches!(node.kind, Kind::View(_))
            || decoder.bytes() <= MAX_GROWTH * stored.bytes()
            || decoder.reads.keys().all(is_fixed);
        Some(if is_kept { decoder } else { stored })
    }

    fn elements(&self, id: NodeId) -> f64 {
        self.costs.count(&self.core[id].ty.shape.elements()).max(1.0)
    }

    /// How many elements of the gather `id` have each of its indices.
    fn served(&self, id: NodeId) -> f64 {
        let repeats = |&index: &NodeId| match &self.core[index].kind {
            Kind::View(view) => {
                let is_read = |axis: usize| view.index.iter().any(|at| at.uses(Var::new(axis)));
                let unread = view.shape.iter().enumerate().filter(|(axis, _)| !is_read(*axis));
                unread.map(|(_, extent)| self.costs.count(extent)).product()
            }
            _ => 1.0,
        };
        self.core[id].args[1..].iter().map(repeats).fold(f64::INFINITY, f64::min)
    }

    fn gather_of_rows(&mut self, id: NodeId) -> Option<Decoder> {
        let core = self.core;
        let (&table, indices) = core[id].args.split_first()?;
        let mut decoder = self.decoder(table)?;
        let share = (self.elements(id) / self.elements(table)).min(1.0);
        decoder.reads.values_mut().for_each(|bytes| *bytes *= share);
        decoder.absorb(Decoder { nodes: [id].into(), gathered: Some(self.served(id)), ..Decoder::default() });

        // The indices are few, so whatever computes them does so once.
        for mut index in indices.iter().copied() {
            while matches!(core[index].kind, Kind::View(_) | Kind::Map(Func::Cast(_))) && !self.users.is_result(index) {
                decoder.nodes.insert(index);
                index = core[index].args[0];
            }
            decoder.reads.insert(index, 0.0);
        }
        Some(decoder)
    }
}
