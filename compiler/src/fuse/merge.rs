//! Gathers roots into fusions: producers with their consumers and siblings with each other, best saving first.
//!
//! Each root starts as a fusion of its own. A round prices the merge of every pair of neighbours, and makes those that pay
//! in the order of their savings. Rounds repeat until one changes nothing. A pair that was refused keeps its reason,
//! which `explain` shows.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use super::acyclic::Acyclic;
use super::join::Joined;
use super::{Boundary, ByProduct, ByProducts, Fusion, FusionKind, Roots};
use crate::ir::{Kind, NodeId};
use crate::patterns::is_over_windows;

/// The most scalar expressions in one kernel.
const MAX_VALUES: usize = 768;
/// The most tensors that one kernel reads and writes.
const MAX_TENSORS: usize = 32;
/// The most that are as large as the result of a matmul. An epilogue has its loads in registers beside the accumulators.
const MAX_EPILOGUE_TENSORS: usize = 11;
/// How many of the next readers of a tensor are tried as a reader's siblings.
const SIBLINGS: usize = 8;
/// Siblings merge only if they share this part of the smaller one's traffic. Otherwise they may well want different
/// skeletons.
const MIN_SHARED: f64 = 1.0 / 8.0;

pub struct Merged {
    /// In an order in which they can run.
    pub fusions: Vec<Fusion>,
    /// Why each value that passes between two must do so.
    pub boundaries: BTreeMap<NodeId, (Boundary, NodeId)>,
    pub by_products: ByProducts,
}

/// The positions of two fusions. If they merge, the earlier is kept.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Pair {
    kept: usize,
    gone: usize,
}

/// A merge that is legal and pays.
struct Offer {
    fusion: Fusion,
    /// In seconds.
    saving: f64,
}

struct Merger<'a> {
    roots: &'a Roots<'a>,
    /// A fusion that has been merged into another is `None`.
    fusions: Vec<Option<Fusion>>,
    /// For each root, the position of its fusion.
    owner: BTreeMap<NodeId, usize>,
    /// For each node in memory, the roots that read it.
    readers: BTreeMap<NodeId, Vec<NodeId>>,
    results: BTreeSet<NodeId>,
    order: Acyclic,
    /// The pairs that need not be tried again until one of the two changes.
    refusals: BTreeMap<Pair, Boundary>,
    /// The sums that may become by-products, each with its matmul.
    offers: BTreeMap<NodeId, (NodeId, ByProduct)>,
}

pub fn merge(roots: &Roots<'_>) -> Merged {
    let mut merger = Merger::new(roots);
    while roots.costs.options.fuse && merger.round() {}

    let mut boundaries = BTreeMap::new();
    for (&node, readers) in &merger.readers {
        let is_outside = |reader: &&NodeId| merger.owner.get(&node).is_some_and(|owner| *owner != merger.owner[reader]);
        if let Some(&reader) = readers.iter().find(is_outside) {
            let reason = merger.refusals.get(&merger.pair([node, reader]));
            boundaries.insert(node, (reason.copied().unwrap_or(Boundary::Disabled), reader));
        }
    }
    let (by_products, hosts) = merger.place_by_products();
    let mut fusions: Vec<_> = merger.fusions.into_iter().enumerate().filter(|(_, fusion)| fusion.is_some()).collect();
    fusions.sort_by_key(|(at, _)| (merger.order.position(*hosts.get(at).unwrap_or(at)), hosts.contains_key(at)));
    Merged { fusions: fusions.into_iter().filter_map(|(_, fusion)| fusion).collect(), boundaries, by_products }
}

impl<'a> Merger<'a> {
    fn new(roots: &'a Roots<'a>) -> Merger<'a> {
        let core = roots.core;
        let mut fusions = Vec::<Fusion>::new();
        let mut owner = BTreeMap::<_, usize>::new();
        let mut readers = BTreeMap::<_, Vec<_>>::new();
        let mut edges = Vec::new();
        for root in core.ids().filter(|id| !roots.inlined[id.index()]) {
            match core[root].kind {
                Kind::Source(..) | Kind::Constant(_) => {}
                Kind::TupleElement(..) => {
                    let at = owner[&core[root].args[0]];
                    fusions[at].adopt(core, root);
                    owner.insert(root, at);
                }
                _ => {
                    let fusion = Fusion::of(roots, root);
                    // Terms that are a root of their own can share a kernel only with a reduction.
                    let is_stencil = is_over_windows(core, root) && roots.inlined[core[root].args[0].index()];
                    let as_stencil = is_stencil.then(|| fusion.unrolled(roots)).flatten();
                    let fusion = as_stencil.unwrap_or(fusion);
                    for input in fusion.inputs() {
                        readers.entry(input).or_default().push(root);
                        edges.extend(owner.get(&input).map(|&producer| (producer, fusions.len())));
                    }
                    owner.insert(root, fusions.len());
                    fusions.push(fusion);
                }
            }
        }
        let offer = |fusion: &Fusion| Some((fusion.members[0].node, ByProduct::of(roots, fusion, &readers)?));
        Merger {
            roots,
            offers: fusions.iter().filter(|_| roots.costs.options.fuse).filter_map(offer).collect(),
            order: Acyclic::new(fusions.len(), edges),
            fusions: fusions.into_iter().map(Some).collect(),
            owner,
            readers,
            results: core.results().collect(),
            refusals: BTreeMap::new(),
        }
    }

    /// Whether `fusion` has nothing but sums that may become by-products.
    fn is_on_offer(&self, fusion: &Fusion) -> bool {
        fusion.members.iter().all(|member| self.offers.contains_key(&member.node))
    }

    /// Orders each fusion of by-products right after its matmul's, unless a third must run between the two. Returns those
    /// by-products, and the position of the matmul's fusion for that of each of theirs.
    fn place_by_products(&mut self) -> (ByProducts, BTreeMap<usize, usize>) {
        let (mut by_products, mut hosts) = (ByProducts::new(), BTreeMap::new());
        for (at, fusion) in self.fusions.iter().enumerate() {
            let Some(fusion) = fusion.as_ref().filter(|fusion| self.is_on_offer(fusion)) else { continue };
            let (matmul, kind) = self.offers[&fusion.members[0].node];
            let host = self.owner[&matmul];
            let is_alike = fusion.members.iter().all(|member| self.offers[&member.node] == (matmul, kind));
            let has_terms = |host: &Fusion| {
                let is_in_epilogue = |node: NodeId| host.member(node).is_some_and(|member| member.order.is_sorted());
                kind != ByProduct::WarpSum || fusion.inputs().into_iter().all(is_in_epilogue)
            };
            // A kernel sums an operand only once, and must make all of a fusion's sums or none.
            let is_whole = kind == ByProduct::WarpSum || fusion.members.len() == 1;
            if is_alike && is_whole && self.fusions[host].as_ref().is_some_and(has_terms) && self.order.merge(host, at)
            {
                by_products.entry(matmul).or_default().extend(fusion.members.iter().map(|member| (member.node, kind)));
                hosts.insert(at, host);
            }
        }
        (by_products, hosts)
    }

    /// The fusions that two roots are in now.
    fn pair(&self, roots: [NodeId; 2]) -> Pair {
        let [first, second] = roots.map(|root| self.owner[&root]);
        Pair { kept: first.min(second), gone: first.max(second) }
    }

    /// Tries every pair of neighbours once, and returns whether any merged.
    fn round(&mut self) -> bool {
        let mut candidates = Vec::new();
        for (pair, roots) in self.neighbours() {
            if !self.refusals.contains_key(&pair) {
                match self.appraise(pair) {
                    Ok(offer) => candidates.push((offer.saving, roots)),
                    Err(reason) => drop(self.refusals.insert(pair, reason)),
                }
            }
        }
        candidates.sort_by(|(first, _), (second, _)| second.total_cmp(first));

        // An earlier merge may have changed either fusion, so each pair is priced again.
        let mut changed = BTreeSet::new();
        for (_, roots) in candidates {
            let pair = self.pair(roots);
            if pair.kept == pair.gone {
                continue;
            }
            match self.appraise(pair) {
                Ok(Offer { fusion, .. }) if self.order.merge(pair.kept, pair.gone) => {
                    self.owner.extend(fusion.members.iter().map(|member| (member.node, pair.kept)));
                    self.fusions[pair.kept] = Some(fusion);
                    self.fusions[pair.gone] = None;
                    changed.insert(pair.kept);
                }
                refused => drop(self.refusals.insert(pair, refused.err().unwrap_or(Boundary::Between))),
            }
        }
        self.refusals.retain(|pair, _| !changed.contains(&pair.kept) && !changed.contains(&pair.gone));
        !changed.is_empty()
    }

    /// The pairs of fusions of which one reads the other, or both read the same tensor, with a root of each.
    fn neighbours(&self) -> BTreeMap<Pair, [NodeId; 2]> {
        let mut pairs = BTreeMap::new();
        for (node, readers) in &self.readers {
            let producer = Some(node).filter(|node| self.owner.contains_key(node));
            for (at, &reader) in readers.iter().enumerate() {
                for &other in readers[at + 1..].iter().take(SIBLINGS).chain(producer) {
                    let pair = self.pair([reader, other]);
                    if let (Entry::Vacant(entry), false) = (pairs.entry(pair), pair.kept == pair.gone) {
                        entry.insert([reader, other]);
                    }
                }
            }
        }
        pairs
    }

    fn appraise(&self, pair: Pair) -> Result<Offer, Boundary> {
        let Some(first) = &self.fusions[pair.kept] else { return Err(Boundary::Between) };
        let Some(second) = &self.fusions[pair.gone] else { return Err(Boundary::Between) };
        let fusion = self.join(first, second)?;
        let has_epilogue = matches!(fusion.kind, FusionKind::Matmul(_));
        let is_crowded = has_epilogue && self.whole_tensors(&fusion) > MAX_EPILOGUE_TENSORS;
        if is_crowded || self.tensors(&fusion).len() > MAX_TENSORS {
            return Err(Boundary::TooLarge);
        }
        let Roots { core, costs, .. } = *self.roots;
        let rates = &costs.target.architecture().calibration.kernel;
        let seconds = |fusion: &Fusion| costs.kernel_seconds(&fusion.work(&self.tensors(fusion), core, costs), rates);
        let saving = seconds(first) + seconds(second) - seconds(&fusion);
        if saving > 0.5 * costs.launch() { Ok(Offer { fusion, saving }) } else { Err(Boundary::Slower) }
    }

    /// The fusion that two would make.
    fn join(&self, first: &Fusion, second: &Fusion) -> Result<Fusion, Boundary> {
        let core = self.roots.core;
        if first.values() + second.values() > MAX_VALUES {
            return Err(Boundary::TooLarge);
        }
        if let (FusionKind::Attention(ours), FusionKind::Attention(theirs)) = (&first.kind, &second.kind)
            && let Some(both) = ours.fused_with(theirs, core)
        {
            let joined = first.with_members(FusionKind::Attention(both.into()), second, second.members.clone(), core);
            return Ok(joined.ok_or(Boundary::OtherThreads)?.fusion);
        }

        let feeds = |from: &Fusion, to: &Fusion| to.accesses.iter().any(|access| from.member(access.node).is_some());
        if [(first, second), (second, first)].into_iter().any(|(from, to)| self.is_on_offer(from) && feeds(from, to)) {
            return Err(Boundary::Slower);
        }
        let are_siblings = !feeds(first, second) && !feeds(second, first);
        // The tensors that both read are a cheap bound on those that they read at the same places.
        if are_siblings {
            let theirs = second.inputs();
            let common: Vec<_> = first.inputs().into_iter().filter(|node| theirs.contains(node)).collect();
            let host = if first.kind.rank() >= second.kind.rank() { first } else { second };
            self.require_sharing([first, second], &common, host)?;
        }
        let unrolled = || self.join_unrolled(first, second).or_else(|| self.join_unrolled(second, first));
        let joined = first.joined(second, core).or_else(|reason| unrolled().ok_or(reason))?;
        if are_siblings {
            self.require_sharing([first, second], &joined.shared, &joined.fusion)?;
        }
        Ok(joined.fusion)
    }

    /// `host`, with the reduction `short` unrolled inside it.
    fn join_unrolled(&self, short: &Fusion, host: &Fusion) -> Option<Joined> {
        let map = match host.kind {
            FusionKind::Reduction => short.unrolled(self.roots)?,
            FusionKind::Elementwise | FusionKind::Stencil => short.as_maps(self.roots)?,
            _ => return None,
        };
        host.joined(&map, self.roots.core).ok().filter(|_| host.values() + map.values() <= MAX_VALUES)
    }

    /// Refuses `siblings` that would share too little in `host`. A matmul takes none, since a library has no room for one.
    fn require_sharing(&self, siblings: [&Fusion; 2], shared: &[NodeId], host: &Fusion) -> Result<(), Boundary> {
        let Roots { core, costs, .. } = *self.roots;
        let shared: f64 = shared.iter().map(|&node| host.bytes_of(node, core, costs)).sum();
        let traffic = |fusion: &Fusion| {
            self.tensors(fusion).into_iter().map(|node| fusion.bytes_of(node, core, costs)).sum::<f64>()
        };
        let is_little =
            host.kind.is_contraction() || shared < MIN_SHARED * traffic(siblings[0]).min(traffic(siblings[1]));
        if is_little { Err(Boundary::Slower) } else { Ok(()) }
    }

    /// How many of its tensors have an element for each of its rows.
    fn whole_tensors(&self, fusion: &Fusion) -> usize {
        let is_whole = |&node: &NodeId| self.roots.core[node].ty.shape.elements() == fusion.domain.rows;
        self.tensors(fusion).into_iter().filter(is_whole).count()
    }

    /// What `fusion` reads from memory, and then the members that it must write there.
    fn tensors(&self, fusion: &Fusion) -> Vec<NodeId> {
        let escapes = |node: &NodeId| {
            let mut readers = self.readers.get(node).into_iter().flatten();
            self.results.contains(node) || readers.any(|&reader| fusion.member(reader).is_none())
        };
        fusion.inputs().into_iter().chain(fusion.members.iter().map(|member| member.node).filter(escapes)).collect()
    }
}
