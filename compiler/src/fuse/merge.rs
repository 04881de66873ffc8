//! Gathers roots into fusions: producers with their consumers and siblings with each other, best saving first.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use super::acyclic::Acyclic;
use super::chain::are_twins;
use super::{Boundary, Chain, Fusion, FusionKind};
use crate::cost::{Costs, LAUNCH, Work};
use crate::ir::{Core, Kind, NodeId};
use crate::patterns::is_over_windows;

/// The most scalar expressions in one kernel.
const MAX_VALUES: usize = 768;
/// The most tensors that one kernel reads and writes.
const MAX_TENSORS: usize = 32;
/// How many of the next readers of a tensor are tried as a reader's siblings.
const SIBLINGS: usize = 8;
/// Roughly the threads that can share a row which must stay in one block.
const THREADS_PER_ROW: f64 = 512.0;
/// The same where neighbouring rows are adjacent in memory, and so share the block.
const THREADS_PER_COLUMN: f64 = 8.0;
/// Roughly the totals that each multiprocessor keeps for a reduction across the rows.
const TOTALS: f64 = 8192.0;

struct Merger<'a> {
    core: &'a Core,
    inlined: &'a [bool],
    chains: &'a BTreeMap<NodeId, Chain>,
    costs: Costs<'a>,
    /// A fusion that has been merged into another is `None`.
    fusions: Vec<Option<Fusion>>,
    /// For each root, the position of its fusion.
    owner: BTreeMap<NodeId, usize>,
    /// For each node in memory, the roots that read it.
    readers: BTreeMap<NodeId, Vec<NodeId>>,
    results: BTreeSet<NodeId>,
    order: Acyclic,
}

/// The fusions in an order in which they can run, and why each value that passes between two must do so.
pub fn fusions(
    core: &Core,
    inlined: &[bool],
    chains: &BTreeMap<NodeId, Chain>,
    costs: Costs<'_>,
    fuse: bool,
) -> (Vec<Fusion>, BTreeMap<NodeId, Boundary>) {
    let mut merger = Merger::new(core, inlined, chains, costs);
    let mut refusals = BTreeMap::new();
    while fuse && merger.round(&mut refusals) {}

    let mut boundaries = BTreeMap::new();
    for (&node, readers) in &merger.readers {
        let outside = |reader: &&NodeId| merger.owner.get(&node).is_some_and(|owner| *owner != merger.owner[reader]);
        if let Some(&reader) = readers.iter().find(outside) {
            boundaries.insert(node, refusals.get(&merger.owners(node, reader)).copied().unwrap_or(Boundary::Disabled));
        }
    }
    let mut fusions: Vec<_> =
        merger.fusions.into_iter().enumerate().filter_map(|(at, fusion)| Some((at, fusion?))).collect();
    fusions.sort_by_key(|(at, _)| merger.order.position(*at));
    (fusions.into_iter().map(|(_, fusion)| fusion).collect(), boundaries)
}

impl<'a> Merger<'a> {
    fn new(core: &'a Core, inlined: &'a [bool], chains: &'a BTreeMap<NodeId, Chain>, costs: Costs<'a>) -> Merger<'a> {
        let (mut owner, mut fusions) = (BTreeMap::<_, usize>::new(), Vec::<Fusion>::new());
        let (mut readers, mut edges) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for root in core.ids().filter(|id| !inlined[id.index()]) {
            match core[root].kind {
                Kind::Source(..) | Kind::Constant(_) => {}
                Kind::TupleElement(..) => {
                    let at = owner[&core[root].args[0]];
                    fusions[at].adopt(core, root);
                    owner.insert(root, at);
                }
                _ => {
                    let fusion = Fusion::of(core, inlined, root);
                    let stencil = is_over_windows(core, root).then(|| fusion.spelled_out(core, inlined)).flatten();
                    let fusion = stencil.unwrap_or(fusion);
                    for input in fusion.inputs() {
                        readers.entry(input).or_default().push(root);
                        edges.extend(owner.get(&input).map(|&producer| (producer, fusions.len())));
                    }
                    owner.insert(root, fusions.len());
                    fusions.push(fusion);
                }
            }
        }
        let order = Acyclic::new(fusions.len(), edges);
        let fusions = fusions.into_iter().map(Some).collect();
        Merger { core, inlined, chains, costs, fusions, owner, readers, results: core.results().collect(), order }
    }

    fn owners(&self, a: NodeId, b: NodeId) -> (usize, usize) {
        let (a, b) = (self.owner[&a], self.owner[&b]);
        (a.min(b), a.max(b))
    }

    /// Tries every pair of neighbours once, and returns whether any merged. `refusals` remembers the pairs that need
    /// not be tried again until one of the two changes.
    fn round(&mut self, refusals: &mut BTreeMap<(usize, usize), Boundary>) -> bool {
        let mut candidates = Vec::new();
        for (a, b) in self.neighbours() {
            let pair = self.owners(a, b);
            if let Entry::Vacant(untried) = refusals.entry(pair) {
                match self.appraise(pair) {
                    Ok((_, saving)) => candidates.push((saving, a, b)),
                    Err(reason) => drop(untried.insert(reason)),
                }
            }
        }
        candidates.sort_by(|(a, ..), (b, ..)| b.total_cmp(a));

        let mut changed = BTreeSet::new();
        for (_, a, b) in candidates {
            let (kept, gone) = self.owners(a, b);
            if kept == gone {
                continue;
            }
            match self.appraise((kept, gone)) {
                Ok((fusion, _)) if self.order.merge(kept, gone) => {
                    self.owner.extend(fusion.members.iter().map(|member| (member.node, kept)));
                    (self.fusions[kept], self.fusions[gone]) = (Some(fusion), None);
                    changed.insert(kept);
                }
                refused => drop(refusals.insert((kept, gone), refused.err().unwrap_or(Boundary::Between))),
            }
        }
        refusals.retain(|(a, b), _| !changed.contains(a) && !changed.contains(b));
        !changed.is_empty()
    }

    /// Roots of different fusions, one of which reads the other or both of which read the same tensor. There is one
    /// pair of roots for each pair of fusions.
    fn neighbours(&self) -> Vec<(NodeId, NodeId)> {
        let mut pairs = BTreeMap::new();
        for (node, readers) in &self.readers {
            for (at, &reader) in readers.iter().enumerate() {
                let producer = Some(node).filter(|node| self.owner.contains_key(node));
                for &other in readers[at + 1..].iter().take(SIBLINGS).chain(producer) {
                    pairs.entry(self.owners(reader, other)).or_insert((reader, other));
                }
            }
        }
        pairs.into_iter().filter(|((a, b), _)| a != b).map(|(_, roots)| roots).collect()
    }

    /// The fusion that two would make, and the seconds that it would save.
    fn appraise(&self, (a, b): (usize, usize)) -> Result<(Fusion, f64), Boundary> {
        let (Some(a), Some(b)) = (&self.fusions[a], &self.fusions[b]) else { return Err(Boundary::Between) };
        if a.values + b.values > MAX_VALUES {
            return Err(Boundary::TooLarge);
        }
        let feeds = |from: &Fusion, to: &Fusion| to.accesses.iter().any(|access| from.member(access.node).is_some());
        // Siblings that share little may well want different skeletons, and a library has no room for one.
        let are_siblings = !feeds(a, b) && !feeds(b, a);
        let is_little = |common: &[NodeId], fusion: &Fusion| {
            let common: f64 = common.iter().map(|&node| self.bytes(node, fusion)).sum();
            fusion.kind == FusionKind::Matmul || 8.0 * common < self.work(a).bytes.min(self.work(b).bytes)
        };
        let chains = |fusion: &Fusion| {
            let ends = fusion.members.iter().filter_map(|member| self.chains.get_key_value(&member.node));
            Vec::from_iter(ends.map(|(&end, chain)| (end, chain)))
        };
        if let (&[first], &[second]) = (&chains(a)[..], &chains(b)[..])
            && are_twins(self.core, [first, second])
        {
            let (fusion, _) = a.with_members(b, b.members.clone(), self.core).ok_or(Boundary::OtherThreads)?;
            return self.saving([a, b], fusion);
        }
        if are_siblings {
            let (mut common, theirs) = (a.inputs(), b.inputs());
            common.retain(|node| theirs.contains(node));
            if is_little(&common, if a.kind >= b.kind { a } else { b }) {
                return Err(Boundary::Slower);
            }
        }
        let is_chain = |fusion: &Fusion| !chains(fusion).is_empty();
        if a.kind == FusionKind::Matmul
            && b.kind == a.kind
            && (!self.costs.target.has_tensor_cores() || is_chain(a) || is_chain(b))
        {
            return Err(Boundary::NoSkeleton);
        }
        let spelled_out = |short: &Fusion, host: &Fusion| {
            let map = short.spelled_out(self.core, self.inlined).filter(|_| host.kind == FusionKind::Reduction)?;
            host.joined(&map, self.core).ok().filter(|_| host.values + map.values <= MAX_VALUES)
        };
        let (fusion, shared) =
            a.joined(b, self.core).or_else(|why| spelled_out(a, b).or_else(|| spelled_out(b, a)).ok_or(why))?;
        if are_siblings && is_little(&shared, &fusion) {
            return Err(Boundary::Slower);
        }
        self.saving([a, b], fusion)
    }

    /// `fusion` and the seconds that it saves over the two that it is made of, if it is worth having.
    fn saving(&self, [a, b]: [&Fusion; 2], fusion: Fusion) -> Result<(Fusion, f64), Boundary> {
        if fusion.inputs().len() + self.outputs(&fusion).count() > MAX_TENSORS {
            return Err(Boundary::TooLarge);
        }
        let saving = self.seconds(a) + self.seconds(b) - self.seconds(&fusion);
        if saving > 0.5 * LAUNCH { Ok((fusion, saving)) } else { Err(Boundary::Slower) }
    }

    /// The members that must be written to memory.
    fn outputs(&self, fusion: &Fusion) -> impl Iterator<Item = NodeId> {
        let escapes = |node: &NodeId| {
            let mut readers = self.readers.get(node).into_iter().flatten();
            self.results.contains(node) || readers.any(|&reader| fusion.member(reader).is_none())
        };
        fusion.members.iter().map(|member| member.node).filter(escapes)
    }

    /// The bytes of `node` that `fusion` touches.
    fn bytes(&self, node: NodeId, fusion: &Fusion) -> f64 {
        let ty = &self.core[node].ty;
        let whole = self.costs.bytes(ty.dtype, &ty.shape.elements());
        let touched = self.costs.bytes(ty.dtype, &fusion.domain.rows) * self.costs.count(&fusion.domain.columns);
        let is_short = |member: &super::Member| matches!(self.core[member.node].kind, Kind::Reduce(..) if !member.reduces(self.core));
        if fusion.kind == FusionKind::Matmul || fusion.members.iter().any(is_short) {
            whole
        } else {
            whole.min(touched)
        }
    }

    fn work(&self, fusion: &Fusion) -> Work {
        let bytes: f64 =
            fusion.inputs().into_iter().chain(self.outputs(fusion)).map(|node| self.bytes(node, fusion)).sum();
        let elements = self.costs.count(&fusion.domain.rows) * self.costs.count(&fusion.domain.columns);
        let totals = elements.min(TOTALS * f64::from(self.costs.target.multiprocessors));
        let across = fusion.column_reductions(self.core).count() as f64;
        // Each partial total is written, and read by a second kernel.
        Work { bytes: bytes + across * totals * 8.0, flops: 0.0, launches: 1.0 + across.min(1.0) }
    }

    /// The time of a fusion's traffic. Its arithmetic is left out, since merging neither adds nor removes any.
    fn seconds(&self, fusion: &Fusion) -> f64 {
        let (rows, columns) = (self.costs.count(&fusion.domain.rows), self.costs.count(&fusion.domain.columns));
        let is_columnar =
            !fusion.is_row_major() && fusion.members.iter().any(|it| it.reduces(self.core) && !it.order.is_sorted());
        let per_block = if is_columnar { THREADS_PER_COLUMN } else { THREADS_PER_ROW };
        let per_row =
            per_block * if is_columnar { 1.0 } else { f64::from(self.costs.target.architecture().largest_cluster) };
        let limited = fusion.is_chained(self.core) && columns > 16.0 * per_block;
        let seconds = self.costs.seconds_on(self.work(fusion), if limited { rows * per_row } else { f64::INFINITY });
        // A stencil's warps each take a strip of 128 elements, however short the rows are.
        let width = self.core[fusion.members[0].node].ty.shape.last().filter(|_| fusion.kind == FusionKind::Stencil);
        let idle = width.map_or(0.0, |width| (64.0 / self.costs.count(width).max(1.0) - 1.0).max(0.0));
        seconds + idle * (seconds - LAUNCH)
    }
}
