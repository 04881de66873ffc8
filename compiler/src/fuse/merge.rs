//! Gathers roots into groups: producers with their consumers and siblings with each other, best saving first.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use super::acyclic::Acyclic;
use super::chain::are_twins;
use super::inline::is_over_windows;
use super::{Boundary, Chain, Group, Pattern};
use crate::cost::{Costs, LAUNCH, Work};
use crate::ir::{Core, Kind, NodeId};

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
    /// A group that has been merged into another is `None`.
    groups: Vec<Option<Group>>,
    /// For each root, the position of its group.
    owner: BTreeMap<NodeId, usize>,
    /// For each node in memory, the roots that read it.
    readers: BTreeMap<NodeId, Vec<NodeId>>,
    results: BTreeSet<NodeId>,
    order: Acyclic,
}

/// The groups in an order in which they can run, and why each value that passes between two must do so.
pub fn groups(
    core: &Core,
    inlined: &[bool],
    chains: &BTreeMap<NodeId, Chain>,
    costs: Costs<'_>,
    fuse: bool,
) -> (Vec<Group>, BTreeMap<NodeId, Boundary>) {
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
    let mut groups: Vec<_> =
        merger.groups.into_iter().enumerate().filter_map(|(at, group)| Some((at, group?))).collect();
    groups.sort_by_key(|(at, _)| merger.order.position(*at));
    (groups.into_iter().map(|(_, group)| group).collect(), boundaries)
}

impl<'a> Merger<'a> {
    fn new(core: &'a Core, inlined: &'a [bool], chains: &'a BTreeMap<NodeId, Chain>, costs: Costs<'a>) -> Merger<'a> {
        let (mut owner, mut groups) = (BTreeMap::<_, usize>::new(), Vec::<Group>::new());
        let (mut readers, mut edges) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for root in core.ids().filter(|id| !inlined[id.index()]) {
            match core[root].kind {
                Kind::Source(..) | Kind::Constant(_) => {}
                Kind::TupleElement(..) => {
                    let at = owner[&core[root].args[0]];
                    groups[at].adopt(core, root);
                    owner.insert(root, at);
                }
                _ => {
                    let group = Group::of(core, inlined, root);
                    let stencil = is_over_windows(core, root).then(|| group.spelled_out(core, inlined)).flatten();
                    let group = stencil.unwrap_or(group);
                    for input in group.inputs() {
                        readers.entry(input).or_default().push(root);
                        edges.extend(owner.get(&input).map(|&producer| (producer, groups.len())));
                    }
                    owner.insert(root, groups.len());
                    groups.push(group);
                }
            }
        }
        let order = Acyclic::new(groups.len(), edges);
        let groups = groups.into_iter().map(Some).collect();
        Merger { core, inlined, chains, costs, groups, owner, readers, results: core.results().collect(), order }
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
                Ok((group, _)) if self.order.merge(kept, gone) => {
                    self.owner.extend(group.members.iter().map(|member| (member.node, kept)));
                    (self.groups[kept], self.groups[gone]) = (Some(group), None);
                    changed.insert(kept);
                }
                refused => drop(refusals.insert((kept, gone), refused.err().unwrap_or(Boundary::Between))),
            }
        }
        refusals.retain(|(a, b), _| !changed.contains(a) && !changed.contains(b));
        !changed.is_empty()
    }

    /// Roots of different groups, one of which reads the other or both of which read the same tensor. There is one
    /// pair of roots for each pair of groups.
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

    /// The group that two would make, and the seconds that it would save.
    fn appraise(&self, (a, b): (usize, usize)) -> Result<(Group, f64), Boundary> {
        let (Some(a), Some(b)) = (&self.groups[a], &self.groups[b]) else { return Err(Boundary::Between) };
        if a.values + b.values > MAX_VALUES {
            return Err(Boundary::TooLarge);
        }
        let feeds = |from: &Group, to: &Group| to.accesses.iter().any(|access| from.member(access.node).is_some());
        // Siblings that share little may well want different skeletons, and a library has no room for one.
        let are_siblings = !feeds(a, b) && !feeds(b, a);
        let is_little = |common: &[NodeId], group: &Group| {
            let common: f64 = common.iter().map(|&node| self.bytes(node, group)).sum();
            group.pattern == Pattern::Product || 8.0 * common < self.work(a).bytes.min(self.work(b).bytes)
        };
        let chains = |group: &Group| {
            let ends = group.members.iter().filter_map(|member| self.chains.get_key_value(&member.node));
            Vec::from_iter(ends.map(|(&end, chain)| (end, chain)))
        };
        if let (&[first], &[second]) = (&chains(a)[..], &chains(b)[..])
            && are_twins(self.core, [first, second])
        {
            let (group, _) = a.with_members(b, b.members.clone(), self.core).ok_or(Boundary::OtherThreads)?;
            return self.saving([a, b], group);
        }
        if are_siblings {
            let (mut common, theirs) = (a.inputs(), b.inputs());
            common.retain(|node| theirs.contains(node));
            if is_little(&common, if a.pattern >= b.pattern { a } else { b }) {
                return Err(Boundary::Slower);
            }
        }
        let is_chain = |group: &Group| !chains(group).is_empty();
        if a.pattern == Pattern::Product
            && b.pattern == a.pattern
            && (self.costs.target.arch < 80 || is_chain(a) || is_chain(b))
        {
            return Err(Boundary::NoSkeleton);
        }
        let spelled_out = |short: &Group, host: &Group| {
            let map = short.spelled_out(self.core, self.inlined).filter(|_| host.pattern == Pattern::Reduce)?;
            host.joined(&map, self.core).ok().filter(|_| host.values + map.values <= MAX_VALUES)
        };
        let (group, shared) =
            a.joined(b, self.core).or_else(|why| spelled_out(a, b).or_else(|| spelled_out(b, a)).ok_or(why))?;
        if are_siblings && is_little(&shared, &group) {
            return Err(Boundary::Slower);
        }
        self.saving([a, b], group)
    }

    /// `group` and the seconds that it saves over the two that it is made of, if it is worth having.
    fn saving(&self, [a, b]: [&Group; 2], group: Group) -> Result<(Group, f64), Boundary> {
        if group.inputs().len() + self.outputs(&group).count() > MAX_TENSORS {
            return Err(Boundary::TooLarge);
        }
        let saving = self.seconds(a) + self.seconds(b) - self.seconds(&group);
        if saving > 0.5 * LAUNCH { Ok((group, saving)) } else { Err(Boundary::Slower) }
    }

    /// The members that must be written to memory.
    fn outputs(&self, group: &Group) -> impl Iterator<Item = NodeId> {
        let escapes = |node: &NodeId| {
            let mut readers = self.readers.get(node).into_iter().flatten();
            self.results.contains(node) || readers.any(|&reader| group.member(reader).is_none())
        };
        group.members.iter().map(|member| member.node).filter(escapes)
    }

    /// The bytes of `node` that `group` touches.
    fn bytes(&self, node: NodeId, group: &Group) -> f64 {
        let ty = &self.core[node].ty;
        let whole = self.costs.bytes(ty.dtype, &ty.shape.elements());
        let touched = self.costs.bytes(ty.dtype, &group.domain.rows) * self.costs.count(&group.domain.columns);
        let is_short = |member: &super::Member| matches!(self.core[member.node].kind, Kind::Reduce(..) if !member.reduces(self.core));
        if group.pattern == Pattern::Product || group.members.iter().any(is_short) { whole } else { whole.min(touched) }
    }

    fn work(&self, group: &Group) -> Work {
        let bytes: f64 =
            group.inputs().into_iter().chain(self.outputs(group)).map(|node| self.bytes(node, group)).sum();
        let elements = self.costs.count(&group.domain.rows) * self.costs.count(&group.domain.columns);
        let totals = elements.min(TOTALS * f64::from(self.costs.target.multiprocessors));
        let across = group.across(self.core).count() as f64;
        // Each partial total is written, and read by a second kernel.
        Work { bytes: bytes + across * totals * 8.0, flops: 0.0, launches: 1.0 + across.min(1.0) }
    }

    /// The time of a group's traffic. Its arithmetic is left out, since merging neither adds nor removes any.
    fn seconds(&self, group: &Group) -> f64 {
        let (rows, columns) = (self.costs.count(&group.domain.rows), self.costs.count(&group.domain.columns));
        let is_columnar =
            !group.is_row_major() && group.members.iter().any(|it| it.reduces(self.core) && !it.order.is_sorted());
        let per_block = if is_columnar { THREADS_PER_COLUMN } else { THREADS_PER_ROW };
        let per_row = per_block * if is_columnar { 1.0 } else { f64::from(self.costs.target.largest_cluster()) };
        let limited = group.is_chained(self.core) && columns > 16.0 * per_block;
        let seconds = self.costs.seconds_on(self.work(group), if limited { rows * per_row } else { f64::INFINITY });
        // A stencil's warps each take a strip of 128 elements, however short the rows are.
        let width = self.core[group.members[0].node].ty.shape.last().filter(|_| group.pattern == Pattern::Stencil);
        let idle = width.map_or(0.0, |width| (64.0 / self.costs.count(width).max(1.0) - 1.0).max(0.0));
        seconds + idle * (seconds - LAUNCH)
    }
}
