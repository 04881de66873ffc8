//! Finds the work that can run as flash attention, which never stores its scores.
//!
//! The form is `f(q @ k.T, ..) @ v`, where `f` is elementwise or, in an attention node, ends in a softmax. A kernel
//! computes a tile of the *scores*, turns it into *probabilities* in registers, and multiplies those by the values at
//! once. Attention's three gradients have the same form, with its probabilities recomputed from the saved statistics:
//!
//! | Result | Scores | Times |
//! | --- | --- | --- |
//! | `dV` | `k @ q.T` | `dO` |
//! | `dK` | `k @ q.T` and `v @ dO.T` | `q` |
//! | `dQ` | `q @ k.T` and `dO @ v.T` | `k` |
//!
//! A score that several of these need is computed by each.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::{INNER, ROW, half_of, matrix_index};
use crate::cost::{Costs, MatmulExtents};
use crate::dtype::DType;
use crate::ir::{Core, Kind, NodeId, Type};
use crate::scalar::Func;
use crate::size::{Shape, Size, Var};

/// The longest head that the tensor cores take in pieces.
const MAX_BF16X6_HEAD_DIM: i64 = 128;
/// The longest row of a query, a key or a value.
const MAX_HEAD_DIM: i64 = 256;
/// The most nodes that are followed from the probabilities towards the scores.
const MAX_NODES: usize = 96;
/// With fewer queries or keys than this, the scores take no more memory than the operands do.
const MIN_SEQUENCE: f64 = 32.0;
/// Without a softmax, the scores must be this many times as large as the result.
const MIN_KEYS_PER_HEAD_DIM: f64 = 8.0;
/// The queries and the keys that the smallest tensor-core kernel has in shared memory, and what else it needs there.
const MIN_QUERIES: u32 = 64;
const MIN_KEYS: u32 = 32;
const SPARE_BYTES: u32 = 3 << 10;

/// How an attention or a matmul gets its left operand.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct FlashAttention {
    /// The half that the tensor cores multiply, unless the kernel does without them.
    pub half: Option<DType>,
    /// Whether they can take its `f32` in pieces instead.
    pub suits_bf16x6: bool,
    /// The matmuls that the operand is a function of.
    pub scores: Vec<Score>,
    /// Those, and the nodes from them to the operand. None of them is ever stored.
    pub interior: BTreeSet<NodeId>,
    /// The other arguments of the maps among them, where those have the rows and the keys as their last two axes.
    pub inputs: BTreeSet<NodeId>,
    /// The interior, and every other node that was looked at. While they stay as they are, so does the match.
    traced: BTreeSet<NodeId>,
}

impl FlashAttention {
    /// Whether its kernel is likely to run on the tensor cores.
    pub fn uses_tensor_cores(&self) -> bool {
        self.half.is_some() || self.suits_bf16x6
    }
}

/// Whether the flash attention that ends in `end` has arithmetic enough to repay BF16x6. Its scores count as much again.
pub fn is_large_enough_to_split(core: &Core, end: NodeId, costs: Costs<'_>) -> bool {
    let extents = MatmulExtents::of(core, end).map(|size| costs.count(size));
    costs.suits_bf16x6(&MatmulExtents { n: 2.0 * extents.n, ..extents })
}

/// A matmul whose tiles a kernel computes for itself.
#[derive(Clone, Debug, PartialEq)]
pub struct Score {
    /// The matmul.
    pub node: NodeId,
    /// Its element that the probability at [`PART`](super::PART), [`ROW`] and [`INNER`] needs.
    pub index: Vec<Size>,
}

/// The matches of a graph, by the attention or the matmul that each ends in.
#[derive(Debug, Default)]
pub struct FlashAttentions(pub BTreeMap<NodeId, Arc<FlashAttention>>);

impl FlashAttentions {
    /// The matches of `core` whose interiors nothing else needs.
    pub fn find(core: &Core, costs: Costs<'_>) -> FlashAttentions {
        let is_sign_of_one = |id: NodeId| {
            matches!(core[id].kind, Kind::Attention(_))
                || has_large_scores(core, id, costs)
                || logits_with_saved_statistic(core, id).is_some()
        };
        if !core.ids().any(is_sign_of_one) {
            return FlashAttentions::default();
        }
        let matcher = Matcher {
            core,
            costs,
            is_recomputed: recomputed_probabilities(core),
            follows_matmul: elementwise_functions(core, |id| core[id].kind.is_matmul()),
        };
        let matches = core.ids().filter_map(|id| Some((id, Arc::new(matcher.ending_in(id)?))));
        let mut found = FlashAttentions(matches.collect());
        while found.drop_those_needed_elsewhere(core) {}
        found
    }

    /// The nodes that are never stored.
    pub fn interior(&self) -> BTreeSet<NodeId> {
        self.0.values().flat_map(|flash| &flash.interior).copied().collect()
    }

    /// The nodes that a pass must leave as they are, if the same matches are to be found after it.
    pub fn matched(&self) -> BTreeSet<NodeId> {
        self.0.iter().flat_map(|(end, flash)| flash.traced.iter().chain([end])).copied().collect()
    }

    /// Drops the matches of whose interior something else needs a node in memory. Returns whether there were any, in
    /// which case they now need their own interiors in memory.
    fn drop_those_needed_elsewhere(&mut self, core: &Core) -> bool {
        let interior = self.interior();
        let mut needed: BTreeSet<_> = core.results().collect();
        for id in core.ids().filter(|id| !interior.contains(id) || core[*id].kind.is_matmul()) {
            // The end of a match gets its left operand from the interior.
            let from_memory = core[id].args.iter().skip(self.0.contains_key(&id).into());
            needed.extend(from_memory.filter(|arg| interior.contains(arg)));
        }
        let before = self.0.len();
        self.0.retain(|end, flash| flash.interior.is_disjoint(&needed) && !interior.contains(end));
        self.0.len() < before
    }
}

/// For each node, whether it is a function of an attention's statistics, as the probabilities in its gradient are.
pub fn recomputed_probabilities(core: &Core) -> Vec<bool> {
    elementwise_functions(core, |id| match core[id].kind {
        Kind::TupleElement(1.., _) => matches!(core[core[id].args[0]].kind, Kind::Attention(_)),
        _ => logits_with_saved_statistic(core, id).is_some(),
    })
}

/// The `x` for which `id` is `exp(x - s)`, where the caller gives one `s` for each row of a batch of matrices. So does a backward pass
/// that is a graph of its own get an attention's log-sum-exp.
pub fn logits_with_saved_statistic(core: &Core, id: NodeId) -> Option<NodeId> {
    let (Kind::Map(Func::Exp), &[shifted]) = (&core[id].kind, &core[id].args[..]) else { return None };
    let (Kind::Map(Func::Sub), &[logits, statistic]) = (&core[shifted].kind, &core[shifted].args[..]) else {
        return None;
    };
    let (Kind::View(view), rank @ 3..) = (&core[statistic].kind, core[id].ty.shape.len()) else { return None };
    let varies = |axis: usize| view.index.iter().any(|at| at.uses(Var::new(axis)));
    let is_given = matches!(core[core[statistic].args[0]].kind, Kind::Source(..));
    (is_given && varies(rank - 2) && !varies(rank - 1)).then_some(logits)
}

/// For each node, whether it is an elementwise function of a node that `is_source`.
fn elementwise_functions(core: &Core, is_source: impl Fn(NodeId) -> bool) -> Vec<bool> {
    let mut found: Vec<bool> = Vec::with_capacity(core.nodes().len());
    for id in core.ids() {
        let is_elementwise = matches!(core[id].kind, Kind::Map(_) | Kind::View(_));
        found.push(is_source(id) || (is_elementwise && core[id].args.iter().any(|arg| found[arg.index()])));
    }
    found
}

struct Matcher<'a> {
    core: &'a Core,
    costs: Costs<'a>,
    /// By node, from [`recomputed_probabilities`].
    is_recomputed: Vec<bool>,
    /// For each node, whether it is an elementwise function of any matmul.
    follows_matmul: Vec<bool>,
}

impl Matcher<'_> {
    fn ending_in(&self, end: NodeId) -> Option<FlashAttention> {
        let core = self.core;
        let &[left, values] = core[end].args.first_chunk()?;
        let has_softmax = match core[end].kind {
            Kind::Attention(_) => true,
            _ if !self.costs.options.fuse || self.costs.options.strict => return None,
            Kind::Matmul(_) if self.is_recomputed[left.index()] || has_large_scores(core, end, self.costs) => false,
            _ => return None,
        };
        let half = half_of(core, values).filter(|&half| self.costs.instruction_family(half).is_some());
        let suits_bf16x6 = |head: NodeId| {
            let Type { dtype, shape } = &core[head].ty;
            *dtype == DType::F32 && suits_tensor_cores(shape) && head_dim(shape) <= Some(MAX_BF16X6_HEAD_DIM)
        };
        let may_split = half.is_none() && suits_bf16x6(values) && is_large_enough_to_split(core, end, self.costs);
        let suits_a_kernel = match half {
            Some(_) => suits_tensor_cores(&core[values].ty.shape) && (has_softmax || half_of(core, left) == half),
            None => may_split || self.is_worth_a_simt_kernel(&core[left].ty, &core[values].ty),
        };
        if !suits_a_kernel {
            return None;
        }

        let index = matrix_index(&core[left].ty.shape, ROW, INNER);
        let mut tracer = Tracer {
            matcher: self,
            point: &index[index.len() - 2..],
            seen: BTreeMap::new(),
            flash: FlashAttention { half, ..FlashAttention::default() },
        };
        tracer.trace(left, index.clone())?;
        let mut flash = tracer.flash;
        flash.suits_bf16x6 = may_split && flash.scores.iter().all(|score| suits_bf16x6(core[score.node].args[0]));

        let most_scores = if has_softmax { 1 } else { 2 };
        let accumulator = |node: NodeId| core[node].ty.dtype.computed_as();
        let is_legal = (1..=most_scores).contains(&flash.scores.len())
            && flash.scores.iter().all(|score| accumulator(score.node) == accumulator(values))
            && (half.is_none() || self.fits_shared_memory(&flash.scores, values));
        is_legal.then_some(flash)
    }

    /// Whether `probabilities` may be too many for the cache. If they are not, or TF32 is allowed, separate matmuls
    /// should be quicker.
    fn is_worth_a_simt_kernel(&self, probabilities: &Type, values: &Type) -> bool {
        let costs = self.costs;
        let sides = &probabilities.shape[probabilities.shape.len() - 2..];
        let bytes = costs.bytes(values.dtype.computed_as(), &probabilities.shape.elements());
        let may_be_large =
            bytes > costs.target.cache_bytes as f64 || sides.iter().all(|side| side.as_constant().is_none());
        may_be_large
            && sides.iter().all(|side| costs.count(side) >= MIN_SEQUENCE)
            && head_dim(&values.shape).is_some_and(|head_dim| (1..=MAX_HEAD_DIM).contains(&head_dim))
            && probabilities.dtype.computed_as() == values.dtype.computed_as()
            && !(costs.allows_tf32() && values.dtype == DType::F32)
    }

    fn fits_shared_memory(&self, scores: &[Score], values: NodeId) -> bool {
        let row_bytes =
            |node: NodeId| 2 * (head_dim(&self.core[node].ty.shape).unwrap_or(0) as u32).next_multiple_of(64);
        let scored: u32 = scores.iter().map(|score| row_bytes(self.core[score.node].args[0])).sum();
        MIN_QUERIES * scored + MIN_KEYS * (scored + row_bytes(values)) + SPARE_BYTES <= self.costs.target.shared_bytes
    }
}

/// Whether `id` is a matmul whose left operand, if that is a function of scores, is far too large to be worth storing. So is
/// that of an attention without a softmax, but not the hidden layer of a usual MLP.
fn has_large_scores(core: &Core, id: NodeId, costs: Costs<'_>) -> bool {
    let (Kind::Matmul(_), &[left, values]) = (&core[id].kind, &core[id].args[..]) else { return false };
    let Type { dtype, shape } = &core[left].ty;
    let Some(head_dim) = head_dim(&core[values].ty.shape).filter(|&head_dim| head_dim <= MAX_HEAD_DIM) else {
        return false;
    };
    let rows = costs.count(&shape[..shape.len() - 1].iter().product());
    dtype.is_float()
        && costs.bytes(*dtype, &shape.elements()) > costs.target.cache_bytes as f64
        && costs.count(&shape[shape.len() - 1]) >= MIN_KEYS_PER_HEAD_DIM * head_dim as f64
        && costs.count(&shape[shape.len() - 2]) >= f64::from(MIN_QUERIES)
        && rows >= f64::from(MIN_QUERIES * costs.target.multiprocessors)
}

fn head_dim(shape: &Shape) -> Option<i64> {
    shape.last()?.as_constant()
}

fn suits_tensor_cores(shape: &Shape) -> bool {
    head_dim(shape).is_some_and(|head_dim| (8..=MAX_HEAD_DIM).contains(&head_dim) && head_dim % 8 == 0)
}

/// Follows one probability back to the matmuls that it is a function of.
struct Tracer<'a> {
    matcher: &'a Matcher<'a>,
    /// The row and the column of that probability.
    point: &'a [Size],
    /// For each element visited, whether it depends on a score.
    seen: BTreeMap<(NodeId, Vec<Size>), bool>,
    flash: FlashAttention,
}

impl Tracer<'_> {
    /// Whether the element of `id` at `index` depends on a score. Gives up with `None`.
    fn trace(&mut self, id: NodeId, index: Vec<Size>) -> Option<bool> {
        let element = (id, index.clone());
        if !self.matcher.follows_matmul[id.index()] || self.seen.contains_key(&element) {
            return Some(self.seen.get(&element) == Some(&true));
        }
        self.seen.insert(element.clone(), false);
        self.flash.traced.insert(id);
        let node = &self.matcher.core[id];
        let depends = match &node.kind {
            _ if self.seen.len() > MAX_NODES => return None,
            Kind::View(view) if view.mask.is_empty() => {
                self.trace(node.args[0], view.index.iter().map(|at| at.at(&index)).collect())?
            }
            Kind::Map(_) => {
                let mut inputs = Vec::new();
                for &arg in &node.args {
                    inputs.extend((!self.trace(arg, index.clone())?).then_some(arg));
                }
                let depends = inputs.len() < node.args.len();
                self.flash.inputs.extend(inputs.into_iter().filter(|_| depends && index.ends_with(self.point)));
                depends
            }
            Kind::Matmul(_) if self.is_score(id, &index) => {
                self.flash.scores.push(Score { node: id, index });
                true
            }
            _ => false,
        };
        if depends {
            self.flash.interior.insert(id);
        }
        self.seen.insert(element, depends);
        Some(depends)
    }

    /// Whether a tile of the probabilities needs just a tile of `matmul`, or of its transpose, and a kernel can make that.
    fn is_score(&self, matmul: NodeId, index: &[Size]) -> bool {
        let core = self.matcher.core;
        let (batch, matrix) = index.split_at(index.len() - 2);
        let is_in_step = (matrix == self.point || matrix.iter().eq(self.point.iter().rev()))
            && batch.iter().all(|at| !at.uses(ROW) && !at.uses(INNER));
        let operands = &core[matmul].args;
        let fits_tensor_cores = operands.iter().all(|&operand| half_of(core, operand) == self.flash.half)
            && suits_tensor_cores(&core[operands[0]].ty.shape);
        is_in_step && (fits_tensor_cores || self.flash.half.is_none())
    }
}
