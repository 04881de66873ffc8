//! Quantised weights as a formula of their *codes*: the small integers, one for each element, that take nearly all their bytes.

use std::collections::BTreeSet;

use super::range::{Range, bits_of, range_of};
use crate::dtype::DType;
use crate::ir::{Casts, Core, Element, Kind, NodeId};
use crate::scalar::Func;

/// The most nodes between weights and the tensors that they are stored in.
const MAX_NODES: usize = 128;
/// Every integer up to this is a `BF16`.
const EXACT_IN_HALVES: Range = -256..=256;

/// How an arbitrary element is computed.
pub enum Formula {
    /// A code. An FP8 has no range.
    Code(Element, Option<Range>),
    /// What is read as it stands, such as a scale.
    Other(Element),
    Map(Func, Vec<Formula>),
    /// An element of a table.
    LookUp(NodeId, Vec<Formula>),
}

/// The weights that `id` is computed from, if it is computed from nothing else and element by element.
pub fn weights_beneath(core: &Core, id: NodeId) -> Option<BTreeSet<NodeId>> {
    let mut seen = BTreeSet::from([id]);
    let mut pending = vec![id];
    while let Some(node) = pending.pop() {
        let is_fixed = match &core[node].kind {
            Kind::Source(..) => core.is_weight(node),
            Kind::Map(func) => *func != Func::Copy,
            Kind::View(_) | Kind::Concat(_) | Kind::Gather(_) | Kind::Fill(..) | Kind::Iota(..) | Kind::Constant(_) => {
                true
            }
            _ => false,
        };
        (is_fixed && seen.len() <= MAX_NODES && core[node].ty.shape.elements().as_constant().is_some()).then_some(())?;
        pending.extend(core[node].args.iter().filter(|arg| seen.insert(**arg)));
    }
    seen.retain(|&node| core.is_weight(node));
    Some(seen)
}

pub struct Parser<'a> {
    pub core: &'a Core,
    /// The stored tensors that hold the codes.
    pub bulk: &'a BTreeSet<NodeId>,
}

impl Parser<'_> {
    pub fn formula(&self, at: Element) -> Formula {
        let core = self.core;
        let at = core.peel(at, Casts::None);
        let node = &core[at.node];
        let weights = weights_beneath(core, at.node).unwrap_or_default();
        if weights.is_disjoint(self.bulk) {
            return Formula::Other(at);
        }
        let range = node.ty.dtype.is_integer().then(|| range_of(core, at.node));
        let is_code = node.ty.dtype.is_fp8() || range.as_ref().is_some_and(|range| bits_of(range) <= 8);
        let all = |args: &[NodeId]| args.iter().map(|&arg| self.formula(at.of(arg))).collect();
        match &node.kind {
            _ if is_code && weights.is_subset(self.bulk) && !self.has_gather(at.node) => Formula::Code(at, range),
            &Kind::Map(Func::Cast(float)) if float.is_float() => self.as_float(at.of(node.args[0]), float),
            Kind::Map(func) => Formula::Map(*func, all(&node.args)),
            Kind::Gather(picks) if picks.len() + 1 == node.args.len() => {
                Formula::LookUp(node.args[0], all(&node.args[1..]))
            }
            _ => Formula::Other(at),
        }
    }

    /// `at`, cast to `float`. A zero point is subtracted after the cast if that is as exact, since the cast can then take pairs.
    fn as_float(&self, at: Element, float: DType) -> Formula {
        let core = self.core;
        let at = core.peel(at, Casts::None);
        let is_small = |id: NodeId| {
            let range = core[id].ty.dtype.is_integer().then(|| range_of(core, id));
            range.is_some_and(|range| EXACT_IN_HALVES.contains(range.start()) && EXACT_IN_HALVES.contains(range.end()))
        };
        let is_exact = |func: Func, &[first, second]: &[NodeId; 2]| {
            let [a, b] = [first, second].map(|arg| range_of(core, arg));
            let ends = match func {
                Func::Add => a.start() + b.start()..=a.end() + b.end(),
                _ => a.start() - b.end()..=a.end() - b.start(),
            };
            ends == range_of(core, at.node)
        };
        match (self.formula(at.clone()), &core[at.node].args[..]) {
            (Formula::Map(func @ (Func::Add | Func::Sub), _), &[first, second])
                if [at.node, first, second].into_iter().all(is_small) && is_exact(func, &[first, second]) =>
            {
                Formula::Map(func, vec![self.as_float(at.of(first), float), self.as_float(at.of(second), float)])
            }
            (formula, _) => Formula::Map(Func::Cast(float), vec![formula]),
        }
    }

    /// A gather is never folded, since it may fault.
    fn has_gather(&self, id: NodeId) -> bool {
        let mut seen = BTreeSet::new();
        let mut pending = vec![id];
        while let Some(node) = pending.pop() {
            pending.extend(self.core[node].args.iter().filter(|arg| seen.insert(**arg)));
        }
        seen.into_iter().chain([id]).any(|node| matches!(self.core[node].kind, Kind::Gather(_)))
    }
}

impl Formula {
    /// Its codes and what else it reads.
    pub fn leaves(&self) -> Vec<&Formula> {
        match self {
            Formula::Map(_, args) | Formula::LookUp(_, args) => args.iter().flat_map(Formula::leaves).collect(),
            leaf => vec![leaf],
        }
    }
}
