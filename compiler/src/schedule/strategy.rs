//! The ways to schedule a fusion, and the dispatch to the folder that knows each.

use std::collections::BTreeSet;
use std::sync::Arc;

use indexmap::IndexSet;

use super::{
    Builder, FusionAnalysis, Task, WARP, attention, collective, convolution, custom, elementwise, fft, linalg, loops,
    map, matmul, reduce, scan, scatter, sort,
};
use crate::cost::Costs;
use crate::error::{Error, Result};
use crate::fuse::{FusedGraph, Fusion, FusionKind};
use crate::ir::{Collective, Custom, Kind, Node, NodeId};
use crate::lower::Place;
use crate::size::Size;

/// Indices stay in 32 bits while every tensor, and every step of their arithmetic, is below this. The margin covers a
/// grid's overshoot.
pub const NARROW_LIMIT: f64 = (1 << 30) as f64;

/// All that the sizes decide about a fusion.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct FusionVariant {
    pub strategy: Strategy,
    pub assumptions: Assumptions,
}

/// What a fusion's kernels take for granted about the sizes. By default that is only that 32 bits hold every index.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Assumptions {
    /// Whether indices need 64 bits.
    pub wide_indices: bool,
    /// The symbols that are multiples of the vector width, where that lets more accesses be whole vectors.
    pub multiples: BTreeSet<Arc<str>>,
}

/// A skeleton with its tile sizes, or a library call.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Strategy {
    Elementwise(elementwise::ElementwiseStrategy),
    Reduce(reduce::ReduceStrategy),
    Matmul(matmul::MatmulStrategy),
    Attention(attention::AttentionStrategy),
    Convolution(convolution::ConvolutionStrategy),
    Scatter(scatter::ScatterStrategy),
    Scan(scan::ScanStrategy),
    Sort(sort::SortStrategy),
    Linalg(linalg::LinalgStrategy),
    Decompose(linalg::decompose::DecomposeStrategy),
    Fft(fft::FftStrategy),
    /// One copy for each piece of a concat that is not in place.
    Concat {
        axis: usize,
    },
    Loop(loops::LoopStrategy),
    Custom(Arc<Custom>),
    Sample,
    Collective(Collective),
}

impl Strategy {
    /// Whether its kernels gain by knowing which symbols are multiples of the vector width.
    fn specialises_on_multiples(&self) -> bool {
        match self {
            Strategy::Matmul(matmul) => matmul.has_elementwise_epilogue(),
            Strategy::Attention(_) | Strategy::Convolution(_) | Strategy::Scatter(_) | Strategy::Scan(_) => false,
            Strategy::Fft(_) => false,
            _ => true,
        }
    }
}

/// A fusion, with what its scheduling needs to know.
#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub fused: &'a FusedGraph,
    pub fusion: &'a Fusion,
    pub analysis: &'a FusionAnalysis,
    pub costs: Costs<'a>,
}

impl<'a> Job<'a> {
    /// The fusion's first node, which in an opaque fusion is the only one besides its tuple elements.
    pub fn head(self) -> (NodeId, &'a Node) {
        let id = self.fusion.members[0].node;
        (id, &self.fused.core[id])
    }

    /// The least power of two that holds `size`. Small symbolic sizes share one, and so share a variant.
    pub fn capacity(self, size: &Size) -> u32 {
        let least = if size.symbols().is_empty() { 1 } else { WARP };
        (self.costs.count(size).min(f64::from(1 << 30)) as u32).max(least).next_power_of_two()
    }

    /// `count` for each multiprocessor.
    pub fn per_multiprocessor(self, count: u32) -> u32 {
        count * self.costs.target.multiprocessors
    }

    /// Where the element at `position` of the head's tuple is written, whether or not anything reads it.
    pub fn tuple_element(self, position: usize) -> Place {
        let is_wanted =
            |node: &NodeId| matches!(self.fused.core[*node].kind, Kind::TupleElement(at, _) if at == position);
        let element = self.fusion.members.iter().map(|member| member.node).find(is_wanted);
        element.map_or(Place::Scratch(self.head().0, position), Place::Node)
    }

    /// The variants that suit the sizes, of which the first is likely to be the quickest.
    pub fn candidates(self) -> Result<Vec<FusionVariant>> {
        self.cached_candidates(&mut matmul::CandidateCache::default())
    }

    /// The same, with a `cache` that is valid at these sizes.
    pub fn cached_candidates(self, cache: &mut matmul::CandidateCache) -> Result<Vec<FusionVariant>> {
        let location = &self.fused.core.origin(self.head().0).location;
        let wide_indices = self.analysis.needs_wide_indices(self.costs.sizes).map_err(|error| error.at(location))?;
        let general = Assumptions { wide_indices, multiples: BTreeSet::new() };
        let specialised = Assumptions { wide_indices, multiples: self.multiples() };
        let strategies = match &self.fusion.kind {
            FusionKind::Elementwise | FusionKind::Stencil => wrap(elementwise::candidates(self), Strategy::Elementwise),
            FusionKind::Reduction => wrap(reduce::candidates(&Builder::new(self, &specialised)), Strategy::Reduce),
            FusionKind::Matmul(problem) => wrap(matmul::candidates(self, problem, cache), Strategy::Matmul),
            FusionKind::Attention(problem) => wrap(attention::candidates(self, problem), Strategy::Attention),
            FusionKind::Convolution(problem) => wrap(convolution::candidates(self, problem), Strategy::Convolution),
            FusionKind::Opaque => self.opaque_candidates()?,
        };
        let variant = |strategy: Strategy| FusionVariant {
            assumptions: if strategy.specialises_on_multiples() { &specialised } else { &general }.clone(),
            strategy,
        };
        Ok(strategies.into_iter().map(variant).collect::<IndexSet<_>>().into_iter().collect())
    }

    /// The symbols that are multiples of the vector width at these sizes, and of which that is worth knowing.
    fn multiples(self) -> BTreeSet<Arc<str>> {
        let width = self.analysis.vector_width;
        let undecided = self.analysis.vector_extents.iter().filter(|extent| extent.exact_div(&width.into()).is_none());
        let is_multiple = |name: &Arc<str>| self.costs.count(&Size::symbol(name)) % f64::from(width) == 0.0;
        undecided.flat_map(Size::symbols).filter(is_multiple).collect()
    }

    /// The candidates for a node that has an algorithm of its own.
    fn opaque_candidates(self) -> Result<Vec<Strategy>> {
        Ok(match &self.head().1.kind {
            Kind::Concat(axis) => vec![Strategy::Concat { axis: *axis }],
            Kind::Factor(_) | Kind::Solve(_) => wrap(linalg::candidates(self), Strategy::Linalg),
            Kind::Decompose(_) => wrap(linalg::decompose::candidates(self), Strategy::Decompose),
            Kind::Fft(_) => wrap(fft::candidates(self), Strategy::Fft),
            Kind::Custom(kernel) => vec![Strategy::Custom(kernel.clone())],
            Kind::Collective(it) => vec![Strategy::Collective(it.clone())],
            Kind::Sample => vec![Strategy::Sample],
            Kind::Loop(repeated) => vec![Strategy::Loop(loops::choose(self, repeated))],
            Kind::Scatter(..) => vec![Strategy::Scatter(scatter::choose(self))],
            Kind::Scan(..) => vec![Strategy::Scan(scan::choose(self))],
            Kind::Sort(_) => vec![Strategy::Sort(sort::choose(self))],
            kind => return Err(Error::internal(format!("no skeleton computes `{kind}`"))),
        })
    }

    /// The tasks of `variant`, in order.
    pub fn build(self, variant: &FusionVariant) -> Vec<Task> {
        let builder = Builder::new(self, &variant.assumptions);
        match &variant.strategy {
            Strategy::Elementwise(strategy) => elementwise::build(builder, strategy),
            Strategy::Reduce(strategy) => reduce::build(builder, strategy),
            Strategy::Matmul(strategy) if let FusionKind::Matmul(problem) = &self.fusion.kind => {
                matmul::build(builder, problem, strategy)
            }
            Strategy::Attention(strategy) if let FusionKind::Attention(problem) = &self.fusion.kind => {
                attention::build(builder, problem, strategy)
            }
            Strategy::Convolution(tile) if let FusionKind::Convolution(problem) = &self.fusion.kind => {
                convolution::build(builder, problem, *tile)
            }
            Strategy::Matmul(_) | Strategy::Attention(_) | Strategy::Convolution(_) => {
                unreachable!("a strategy is for its own kind of fusion")
            }
            Strategy::Scatter(strategy) => scatter::build(builder, strategy),
            Strategy::Scan(strategy) => scan::build(builder, strategy),
            Strategy::Sort(strategy) => sort::build(builder, strategy),
            Strategy::Linalg(strategy) => linalg::build(builder, *strategy),
            Strategy::Decompose(strategy) => linalg::decompose::build(builder, *strategy),
            Strategy::Fft(strategy) => fft::build(builder, strategy),
            Strategy::Concat { axis } => map::build_concat(builder, *axis),
            Strategy::Loop(strategy) => loops::build(builder, strategy),
            Strategy::Custom(kernel) => custom::build(builder, kernel),
            Strategy::Collective(it) => collective::build(builder, it),
            Strategy::Sample => custom::build_sample(builder),
        }
    }
}

fn wrap<T>(candidates: Vec<T>, strategy: fn(T) -> Strategy) -> Vec<Strategy> {
    candidates.into_iter().map(strategy).collect()
}
