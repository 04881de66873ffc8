//! What a step asks of the GPU, and the least time in which any kernel could do that.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fmt;

use serde::Serialize;

use crate::cost::Costs;
use crate::dtype::DType;
use crate::fuse::{FusedGraph, Fusion, FusionKind};
use crate::ir::{Core, Kind, NodeId, OriginId};
use crate::lower::Place;
use crate::patterns::half_of;
use crate::plan::{Action, Provenance, Step};
use crate::scalar::Func;

/// What sets a step's roofline.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Bound {
    /// The bandwidth of device memory.
    Memory,
    /// The rate of arithmetic outside the tensor cores.
    Arithmetic,
    /// The rate of the tensor cores.
    TensorCores,
}

impl fmt::Display for Bound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Bound::Memory => "memory",
            Bound::Arithmetic => "arithmetic",
            Bound::TensorCores => "tensor",
        })
    }
}

/// The work of one step.
#[derive(Clone, Copy)]
pub struct Roofline {
    pub bytes: u64,
    pub seconds: f64,
    pub bound: Bound,
}

/// A fused graph, with the way back from a step to its nodes.
pub struct Groups<'a> {
    pub fused: &'a FusedGraph,
    /// By node, the position of the group that it is a root of.
    of_root: Vec<Option<usize>>,
    /// By group, its roots and what is inlined into them.
    pub computed: Vec<BTreeSet<NodeId>>,
    /// By group, how little each of its operations does: 0 for a product, up to 3 for a view.
    ranks: Vec<HashMap<OriginId, u8>>,
    /// For the groups so far, how many elements of each node they use.
    needed: HashMap<usize, BTreeMap<NodeId, f64>>,
    /// The places that the steps so far have written.
    written: HashSet<Place>,
}

impl<'a> Groups<'a> {
    pub fn new(fused: &'a FusedGraph) -> Groups<'a> {
        let mut of_root = vec![None; fused.core.nodes().len()];
        for (at, group) in fused.fusions.iter().enumerate() {
            group.members.iter().for_each(|member| of_root[member.node.index()] = Some(at));
        }
        let (needed, written) = Default::default();
        let mut it = Groups { fused, of_root, computed: Vec::new(), ranks: Vec::new(), needed, written };
        it.computed = fused.fusions.iter().map(|group| it.with_inlined(group)).collect();
        it.ranks = it.computed.iter().map(|nodes| ranks(&fused.core, nodes)).collect();
        it
    }

    /// The groups that a step which writes `places` works for.
    pub fn writing(&self, places: &[Place]) -> BTreeSet<usize> {
        places.iter().filter_map(|&(Place::Node(node) | Place::Scratch(node, _))| self.of_root[node.index()]).collect()
    }

    /// Whether `node` has a value of its own, rather than being recomputed wherever it is read.
    pub fn is_root(&self, node: NodeId) -> bool {
        self.of_root[node.index()].is_some()
            || matches!(self.fused.core[node].kind, Kind::Source(..) | Kind::Constant(_))
    }

    fn with_inlined(&self, group: &Fusion) -> BTreeSet<NodeId> {
        let (mut found, mut pending) = (BTreeSet::new(), Vec::from_iter(group.members.iter().map(|it| it.node)));
        while let Some(node) = pending.pop() {
            if found.insert(node) {
                pending.extend(self.fused.core[node].args.iter().filter(|&&arg| !self.is_root(arg)));
            }
        }
        found
    }

    /// The operations of `step`, with those first that do the most: products, then reductions and the like, then maps.
    pub fn operations(&self, step: &Step) -> Vec<OriginId> {
        let (groups, mut origins) = (self.writing(&step.provenance.writes), step.origins.clone());
        let rank = |origin: &OriginId| groups.iter().filter_map(|&at| self.ranks[at].get(origin).copied()).min();
        origins.sort_by_cached_key(|origin| rank(origin).unwrap_or(u8::MAX));
        origins
    }

    /// The work of `step`. Steps must be given in order, each once.
    pub fn roofline(&mut self, step: &Step, costs: Costs<'_>) -> Roofline {
        let groups = self.writing(&step.provenance.writes);
        for &at in &groups {
            if !self.needed.contains_key(&at) {
                self.needed.insert(at, self.demand(at, costs));
            }
        }
        let bytes = match &step.action {
            Action::Copy { from, to } if (from.buffer, from.offset) == (to.buffer, to.offset) => 0,
            Action::Copy { .. } => step.bytes,
            _ => step.bytes.saturating_sub(self.untouched(&step.provenance, &groups, costs) as u64),
        };
        self.written.extend(&step.provenance.writes);

        let (core, target) = (&self.fused.core, costs.target);
        let products = groups.iter().map(|&at| &self.fused.fusions[at]).filter(|it| it.kind == FusionKind::Matmul);
        let roots = Vec::from_iter(products.flat_map(|it| &it.members).map(|member| member.node));
        let is_of_halves = |&node: &NodeId| {
            self.fused.chains.get(&node).is_some_and(|chain| chain.half.is_some())
                || core[node].kind == Kind::Matmul && core[node].args.iter().all(|&arg| half_of(core, arg).is_some())
        };
        let is_of_singles = |&node: &NodeId| core[node].kind == Kind::Matmul && core[node].ty.dtype == DType::F32;
        let multiplies_halves = match &step.action {
            Action::Gemm(gemm) => gemm.dtype.is_half(),
            Action::Convolution(it) => it.dtype.is_half(),
            _ => target.has_tensor_cores() && roots.iter().any(is_of_halves),
        };
        let (rate, bound) = if multiplies_halves {
            (target.tensor_core_flops(), Bound::TensorCores)
        } else if costs.allows_tf32() && roots.iter().any(is_of_singles) {
            (target.tensor_core_flops() / 2.0, Bound::TensorCores)
        } else if groups.iter().flat_map(|&at| &self.computed[at]).any(|&node| core[node].ty.dtype == DType::F64) {
            (
                target.flops
                    * if matches!(step.action, Action::Launch(_)) {
                        target.architecture().f64_ratio
                    } else {
                        target.architecture().library_f64_ratio
                    },
                Bound::Arithmetic,
            )
        } else {
            (target.flops, Bound::Arithmetic)
        };
        let (moving, computing) = (bytes as f64 / target.bandwidth, step.flops as f64 / rate);
        Roofline {
            bytes,
            seconds: moving.max(computing),
            bound: if computing > moving { bound } else { Bound::Memory },
        }
    }

    /// How many elements of each node the group `at` uses.
    fn demand(&self, at: usize, costs: Costs<'_>) -> BTreeMap<NodeId, f64> {
        let core = &self.fused.core;
        let elements = |node: NodeId| costs.count(&core[node].ty.shape.elements());
        let mut needed: BTreeMap<NodeId, f64> = BTreeMap::new();
        for &id in self.computed[at].iter().rev() {
            let own = needed.get(&id).filter(|_| !self.is_root(id)).map_or(elements(id), |it| it.min(elements(id)));
            let is_selective = matches!(core[id].kind, Kind::View(_) | Kind::Map(_) | Kind::Gather(_));
            for &arg in &core[id].args {
                *needed.entry(arg).or_default() += if is_selective { own } else { elements(arg) };
            }
        }
        needed.retain(|node, _| !self.computed[at].contains(node));
        needed
    }

    /// The bytes of a step's tensors that it has no need to touch: those outside a slice, or that no index can pick.
    fn untouched(&self, step: &Provenance, groups: &BTreeSet<usize>, costs: Costs<'_>) -> f64 {
        let core = &self.fused.core;
        let elements = |node: NodeId| costs.count(&core[node].ty.shape.elements());
        let needed = |node| groups.iter().filter_map(|at| self.needed[at].get(&node).copied()).reduce(|a, b| a + b);
        let beyond = |node: NodeId, used: f64| (elements(node) - used).max(0.0) * core[node].ty.dtype.bytes() as f64;
        let reads = step.reads.iter().filter_map(|place| match *place {
            Place::Node(node) => Some(beyond(node, needed(node)?)),
            Place::Scratch(..) => None,
        });
        // A scatter's first step lays down the base, and its later ones change only where the elements go.
        let writes = step.writes.iter().filter(|place| self.written.contains(place)).filter_map(|place| match *place {
            Place::Node(node) if matches!(core[node].kind, Kind::Scatter(..)) => {
                Some(beyond(node, elements(core[node].args[1])))
            }
            _ => None,
        });
        reads.chain(writes).sum()
    }
}

fn ranks(core: &Core, nodes: &BTreeSet<NodeId>) -> HashMap<OriginId, u8> {
    let mut ranks = HashMap::new();
    for node in nodes.iter().map(|&id| &core[id]) {
        let rank = match node.kind {
            Kind::Matmul | Kind::Attention(_) => 0,
            Kind::View(_) | Kind::Fill(..) | Kind::Iota(..) | Kind::Map(Func::Cast(_)) => 3,
            Kind::Map(_) => 2,
            _ => 1,
        };
        ranks.entry(node.origin).and_modify(|least| *least = rank.min(*least)).or_insert(rank);
    }
    ranks
}
