//! Chains: a product whose left operand is a function of other products, which are never stored.
//!
//! Attention is one, with a softmax as part of the function, and each of its three gradients is another. A kernel
//! computes a tile of the first products, the *scores*, turns it into *weights* in registers, and multiplies those by the
//! values at once. A score that several chains want is computed by each.

use std::collections::{BTreeMap, BTreeSet};

use super::{INNER, PART, ROW};
use crate::cost::Costs;
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Core, Kind, NodeId, Type};
use crate::patterns::half_of;
use crate::size::{Shape, Size};

/// The longest row of a query, a key or a value.
const MAX_WIDTH: i64 = 256;
/// The longest at which a thread has registers for the sums of two chains.
const MAX_TWIN_WIDTH: i64 = 64;
/// The most nodes between the scores and the weights.
const MAX_NODES: usize = 96;
/// With fewer rows or keys than this, the scores take no more memory than the operands do.
const MIN_SIDE: f64 = 32.0;
/// What the smallest tensor-core kernel has in shared memory.
const MIN_ROWS: u32 = 64;
const MIN_KEYS: u32 = 32;
const SPARE_BYTES: u32 = 3 << 10;

/// How an attention or a product gets its left operand.
#[derive(Clone, Debug)]
pub struct Chain {
    /// The half that the tensor cores multiply, unless the chain does without them.
    pub half: Option<DType>,
    /// The products that it is a function of, each with its index at the operand's [`PART`], [`ROW`] and [`INNER`].
    pub scores: Vec<(NodeId, Vec<Size>)>,
    /// Those, and the nodes from them to the operand.
    pub between: BTreeSet<NodeId>,
}

/// Whether one kernel can compute the products `a` and `b`, whose chains these are, from the scores that one of them has
/// anyway. An attention's gradients for its keys and for its values are such.
pub fn are_twins(core: &Core, [a, b]: [(NodeId, &Chain); 2]) -> bool {
    let (less, more) = if a.1.scores.len() < b.1.scores.len() { (a.1, b.1) } else { (b.1, a.1) };
    let [a, b] = [a.0, b.0].map(|end| &core[end]);
    more.scores.len() == 2
        && less.scores.iter().all(|score| more.scores.contains(score))
        && (more.half.is_some() && less.half == more.half)
        && (a.kind == Kind::Matmul && b.kind == Kind::Matmul && a.ty.shape == b.ty.shape)
        && core[a.args[0]].ty.shape == core[b.args[0]].ty.shape
        && a.ty.shape.last().and_then(Size::as_constant).is_some_and(|width| width <= MAX_TWIN_WIDTH)
}

/// The index into a stack of matrices of `shape` at [`PART`] and these variables.
pub fn matrix_index(shape: &Shape, [row, column]: [crate::size::Var; 2]) -> Vec<Size> {
    let (batch, matrix): (Shape, _) = (shape[..shape.len() - 2].iter().collect(), &shape[shape.len() - 2..]);
    let within = [Size::index(row, &matrix[0]), Size::index(column, &matrix[1])];
    batch.unflatten(&Size::index(PART, &batch.elements())).into_iter().chain(within).collect()
}

fn is_narrow(shape: &Shape) -> bool {
    shape.last().and_then(Size::as_constant).is_some_and(|width| (8..=MAX_WIDTH).contains(&width) && width % 8 == 0)
}

/// Whether `weights` may be too many for the cache. If they are not, or TF32 is allowed, separate products should
/// be quicker.
fn is_worth_a_plain_kernel(weights: &Type, values: &Type, costs: Costs<'_>) -> bool {
    let sides = &weights.shape[weights.shape.len() - 2..];
    let bytes = costs.count(&weights.shape.elements()) * values.dtype.computed_as().bytes() as f64;
    let is_large = bytes > costs.target.cache_bytes as f64 || sides.iter().all(|it| it.as_constant().is_none());
    is_large
        && sides.iter().all(|side| costs.count(side) >= MIN_SIDE)
        && values.shape.last().and_then(Size::as_constant).is_some_and(|width| (1..=MAX_WIDTH).contains(&width))
        && weights.dtype.computed_as() == values.dtype.computed_as()
        && !(costs.allows_tf32() && values.dtype == DType::F32)
}

/// For each node, whether it is an elementwise function of a node that `is_source`.
fn derived(core: &Core, is_source: impl Fn(NodeId) -> bool) -> Vec<bool> {
    let mut derived: Vec<bool> = Vec::with_capacity(core.nodes().len());
    for id in core.ids() {
        let passes = matches!(core[id].kind, Kind::Map(_) | Kind::View(_));
        derived.push(is_source(id) || (passes && core[id].args.iter().any(|arg| derived[arg.index()])));
    }
    derived
}

/// For each node, whether it is a function of an attention's logarithms of sums, as the weights in its gradient are.
fn reweighted(core: &Core) -> Vec<bool> {
    derived(core, |id| {
        matches!(core[id].kind, Kind::TupleElement(1, _)) && matches!(core[core[id].args[0]].kind, Kind::Attention(_))
    })
}

/// `core` with the weights on the left of every product in an attention's gradient.
pub fn with_weights_on_the_left(core: &Core) -> Result<Core> {
    let reweighted = reweighted(core);
    let flipped = core.transform(|new, node, args| {
        if node.kind != Kind::Matmul || reweighted[node.args[0].index()] || !reweighted[node.args[1].index()] {
            return new.add(node.kind.clone(), args, node.origin);
        }
        let operands = [new.add_transposed(args[1], node.origin)?, new.add_transposed(args[0], node.origin)?];
        let product = new.add(Kind::Matmul, &operands, node.origin)?;
        new.add_transposed(product, node.origin)
    })?;
    flipped.pruned()
}

/// The chains of `core`, by the node that each ends in. Nothing else wants any node that lies between.
pub fn chains(core: &Core, costs: Costs<'_>) -> BTreeMap<NodeId, Chain> {
    if !core.nodes().iter().any(|node| matches!(node.kind, Kind::Attention(_))) {
        return BTreeMap::new();
    }
    let (reweighted, scored) = (reweighted(core), derived(core, |id| core[id].kind == Kind::Matmul));
    let chain = |id: NodeId| {
        let (most, &[left, values]) = match (&core[id].kind, &core[id].args[..]) {
            (Kind::Attention(_), args) => (1, args.first_chunk()?),
            (Kind::Matmul, args) if reweighted[args[0].index()] => (2, args.first_chunk()?),
            _ => return None,
        };
        let half = half_of(core, values).filter(|_| costs.target.has_tensor_cores());
        let suits = match half {
            Some(_) => is_narrow(&core[values].ty.shape) && (most == 1 || half_of(core, left) == half),
            None => is_worth_a_plain_kernel(&core[left].ty, &core[values].ty, costs),
        };
        let mut chain = suits.then_some(Chain { half, scores: Vec::new(), between: BTreeSet::new() })?;
        let point = matrix_index(&core[left].ty.shape, [ROW, INNER]);
        let mut tracer = Tracer { core, scored: &scored, point: &point[point.len() - 2..], seen: BTreeMap::new() };
        tracer.trace(left, point.clone(), &mut chain)?;
        let width = |node: NodeId| core[node].ty.shape.last().and_then(Size::as_constant).unwrap_or(0) as u32;
        let line = |node: NodeId| 2 * width(node).next_multiple_of(64);
        let fits = half.is_none() || {
            let scored: u32 = chain.scores.iter().map(|(score, _)| line(core[*score].args[0])).sum();
            MIN_ROWS * scored + MIN_KEYS * (scored + line(values)) + SPARE_BYTES <= costs.target.shared_bytes
        };
        let is_alike =
            |(score, _): &(NodeId, _)| core[*score].ty.dtype.computed_as() == core[values].ty.dtype.computed_as();
        ((1..=most).contains(&chain.scores.len()) && fits && chain.scores.iter().all(is_alike)).then_some((id, chain))
    };
    let mut chains: BTreeMap<_, _> = core.ids().filter_map(chain).collect();
    loop {
        let between: BTreeSet<_> = chains.values().flat_map(|chain| &chain.between).copied().collect();
        let mut wanted: BTreeSet<_> = core.results().collect();
        for id in core.ids() {
            let is_link = between.contains(&id) && core[id].kind != Kind::Matmul;
            let spared = if is_link { usize::MAX } else { chains.contains_key(&id).into() };
            wanted.extend(core[id].args.iter().skip(spared).filter(|arg| between.contains(arg)));
        }
        let before = chains.len();
        chains.retain(|id, chain| chain.between.is_disjoint(&wanted) && !between.contains(id));
        if chains.len() == before {
            return chains;
        }
    }
}

/// Follows one element of an operand back to the products that it is a function of.
struct Tracer<'a> {
    core: &'a Core,
    /// For each node, whether it is an elementwise function of any product.
    scored: &'a [bool],
    /// The row and the column of that element.
    point: &'a [Size],
    seen: BTreeMap<(NodeId, Vec<Size>), bool>,
}

impl Tracer<'_> {
    /// Whether the element of `id` at `index` depends on a score. Gives up with `None`.
    fn trace(&mut self, id: NodeId, index: Vec<Size>, chain: &mut Chain) -> Option<bool> {
        let (core, node, site) = (self.core, &self.core[id], (id, index.clone()));
        if !self.scored[id.index()] || self.seen.contains_key(&site) {
            return Some(self.seen.get(&site) == Some(&true));
        }
        self.seen.insert(site.clone(), false);
        let depends = match &node.kind {
            _ if self.seen.len() > MAX_NODES => return None,
            Kind::View(view) if view.mask.is_empty() => {
                self.trace(node.args[0], view.index.iter().map(|at| at.at(&index)).collect(), chain)?
            }
            Kind::Map(_) => {
                node.args.iter().try_fold(false, |any, &arg| Some(self.trace(arg, index.clone(), chain)? || any))?
            }
            Kind::Matmul => {
                let (batch, matrix) = index.split_at(index.len() - 2);
                let is_in_step = (matrix == self.point || matrix.iter().eq(self.point.iter().rev()))
                    && batch.iter().all(|at| !at.uses(ROW) && !at.uses(INNER));
                let fits = node.args.iter().all(|&arg| half_of(core, arg) == chain.half)
                    && is_narrow(&core[node.args[0]].ty.shape);
                let is_score = is_in_step && (fits || chain.half.is_none());
                chain.scores.extend(is_score.then(|| site.clone()));
                is_score
            }
            _ => false,
        };
        chain.between.extend(depends.then_some(id));
        self.seen.insert(site, depends);
        Some(depends)
    }
}
