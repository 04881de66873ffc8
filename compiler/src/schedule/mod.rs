//! Stage 4: a skeleton and its tile sizes for each group.
//!
//! Sizes stay symbolic in the kernels. Their values only choose among a few *variants* of a group, each of which is
//! built once, so a new size usually costs a lookup.

mod abreast;
mod batch;
mod builder;
mod chain;
mod cover;
mod cumulate;
mod custom;
mod dots;
mod filled;
mod kernel;
mod library;
mod linear;
mod lines;
mod map;
mod product;
mod profile;
mod reduce;
mod repeat;
mod scatter;
mod scheduler;
mod skinny;
mod slabs;
mod sort;
mod split;
mod stencil;
mod task;
mod tensor;
mod tiles;
mod tiling;
mod transpose;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use builder::Builder;
pub use cover::Cover;
use filled::fills;
pub use filled::{Fill, Filled, Fills, Hole, TensorMap, Unit};
pub use kernel::*;
use library::convolution;
pub use library::{Axis, Epilogue, Geometry};
use profile::Profile;
pub use scheduler::{Choices, Scheduler};
pub use task::{Call, Routine, Strided, Task};

use crate::cost::Costs;
use crate::error::{Error, Result};
use crate::fuse::{Fused, Group, Pattern, Place};
use crate::ir::{Custom, Kind, Loop, Node, NodeId};
use crate::size::Size;

/// Indices stay in 32 bits while every tensor, and every step of their arithmetic, is below this. The margin covers a
/// grid's overshoot.
const NARROW_LIMIT: f64 = (1 << 30) as f64;

/// All that the sizes decide about a group.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Variant {
    shape: Shape,
    wide: bool,
    /// The symbols that are multiples of the lanes, where that lets more accesses be whole vectors.
    multiples: BTreeSet<Arc<str>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Shape {
    Map,
    Transpose(transpose::Variant),
    Stencil(stencil::Variant),
    Slabs(u32),
    Pieces,
    Loop(Arc<Loop>),
    Custom(Arc<Custom>),
    Sample,
    Scatter(scatter::Variant),
    Cumulate(Option<cumulate::Variant>),
    Sort(sort::Variant),
    Reduce(reduce::Variant),
    Product(product::Variant),
    Library,
    Cudnn(convolution::Variant),
    Chain(chain::Variant),
    Skinny(skinny::Variant),
    Tensor(tensor::Variant),
    Linear(linear::Variant),
}

/// A group, with what its scheduling needs to know.
#[derive(Clone, Copy)]
struct Job<'a> {
    fused: &'a Fused,
    group: &'a Group,
    profile: &'a Profile,
    costs: Costs<'a>,
}

impl<'a> Job<'a> {
    /// The group's first node, which in a lone node's group is the only one besides its parts.
    fn head(self) -> (NodeId, &'a Node) {
        let id = self.group.members[0].node;
        (id, &self.fused.core[id])
    }

    /// The least power of two that holds `size`. Small symbolic sizes share one, and so share a variant.
    fn capacity(self, size: &Size) -> u32 {
        let least = if size.symbols().is_empty() { 1 } else { WARP };
        (self.costs.count(size).min(f64::from(1 << 30)) as u32).max(least).next_power_of_two()
    }

    /// `count` for each multiprocessor.
    fn per_multiprocessor(self, count: u32) -> u32 {
        count * self.costs.target.multiprocessors
    }

    /// Where the part at `position` of the group's node is written, whether or not anything reads it.
    fn part(self, position: usize) -> Place {
        let mut members = self.group.members.iter().map(|member| member.node);
        let part =
            members.find(|&node| matches!(self.fused.core[node].kind, Kind::TupleElement(at, _) if at == position));
        part.map_or(Place::Scratch(self.head().0, position), Place::Node)
    }

    /// The variants that suit the sizes, of which the first is likely to be the quickest.
    fn candidates(self) -> Result<Vec<Variant>> {
        self.candidates_given(&mut HashMap::new())
    }

    /// The same, given the shapes found so far for `products` at these sizes. Like layers share them, since they are slow
    /// to find.
    fn candidates_given(self, products: &mut HashMap<u64, Vec<Shape>>) -> Result<Vec<Variant>> {
        let Profile { lanes, vector_extents, .. } = self.profile;
        let is_multiple = |size: &Size| self.costs.count(size) % f64::from(*lanes) == 0.0;
        let undecided = vector_extents.iter().filter(|extent| extent.exact_div(&(*lanes).into()).is_none());
        let multiples: BTreeSet<_> =
            undecided.flat_map(Size::symbols).filter(|name| is_multiple(&Size::symbol(name))).collect();
        let shapes = match self.group.pattern {
            Pattern::Map | Pattern::Stencil => {
                let turned = self.profile.crossing.iter().map(|it| Shape::Transpose(transpose::choose(self, it)));
                let plain = Some(Shape::Map).filter(|_| self.group.pattern == Pattern::Map);
                let slabs = slabs::candidates(self).into_iter().filter(|_| plain.is_some()).map(Shape::Slabs);
                let slabs: Vec<_> = slabs.collect();
                turned
                    .chain(slabs)
                    .chain(stencil::candidates(self).into_iter().map(Shape::Stencil))
                    .chain(plain)
                    .collect()
            }
            Pattern::Reduce => reduce::candidates(self, &multiples).into_iter().map(Shape::Reduce).collect(),
            Pattern::Product if let Some(problem) = chain::Problem::of(self) => {
                chain::candidates(self, &problem).into_iter().map(Shape::Chain).collect()
            }
            Pattern::Product => {
                let others = products.entry(self.profile.signature).or_insert_with(|| self.products());
                let mut cudnn = convolution::candidates(self).into_iter().map(Shape::Cudnn).peekable();
                let first = cudnn.next_if(|_| convolution::is_default(self, others));
                first.into_iter().chain(others.iter().cloned()).chain(cudnn).collect()
            }
            Pattern::Alone => self.alone()?,
        };
        let location = &self.fused.core.origin(self.head().0).location;
        let wide = self.profile.is_wide(self.costs.sizes).map_err(|error| error.at(location))?;
        let variant = |shape: Shape| {
            let multiples = if matches!(
                shape,
                Shape::Product(_)
                    | Shape::Cudnn(_)
                    | Shape::Chain(_)
                    | Shape::Skinny(_)
                    | Shape::Tensor(_)
                    | Shape::Scatter(_)
                    | Shape::Cumulate(_)
            ) {
                BTreeSet::new()
            } else {
                multiples.clone()
            };
            Variant { shape, wide, multiples }
        };
        Ok(shapes.into_iter().map(variant).collect::<indexmap::IndexSet<_>>().into_iter().collect())
    }

    /// The candidates for a group of products.
    fn products(self) -> Vec<Shape> {
        let plain = Variant { shape: Shape::Map, wide: false, multiples: BTreeSet::new() };
        let builder = Builder::new(self, &plain);
        let mut library = library::is_worthwhile(self).then_some(Shape::Library);
        let Some(dots) = dots::Dots::of(&builder) else {
            let generated = product::candidates(self).into_iter().map(Shape::Product);
            let first = library.take_if(|_| !product::is_small(self));
            return first.into_iter().chain(generated).chain(library).collect();
        };
        let skinny = skinny::candidates(&builder, &dots);
        if skinny::prologue(&builder, &dots).is_some() {
            return skinny.into_iter().map(Shape::Skinny).collect();
        }
        let (tiled, seconds) = tensor::candidates(&builder, &dots);
        library = library.filter(|_| dots.nodes.len() == 1 && self.fused.core[dots.nodes[0]].ty.dtype == dots.dtype);
        let first = library.take_if(|_| skinny.is_empty() && library::is_quicker(&builder, seconds));
        // A wide product has tiles enough for the whole GPU, and those read the left operand less often.
        let [_, m, n, _] = dots.typical(self.costs);
        let is_wide = m > 8.0 && n * dots.nodes.len() as f64 >= 96.0 * f64::from(self.costs.target.multiprocessors);
        let mut generated: Vec<_> =
            skinny.iter().copied().map(Shape::Skinny).chain(tiled.into_iter().map(Shape::Tensor)).collect();
        generated.rotate_left(if is_wide { skinny.len() } else { 0 });
        first.into_iter().chain(generated).chain(library).collect()
    }

    /// The candidates for a node that has an algorithm of its own.
    fn alone(self) -> Result<Vec<Shape>> {
        Ok(match &self.head().1.kind {
            Kind::Concat(_) => vec![Shape::Pieces],
            Kind::Factor(_) | Kind::Solve(_) => linear::candidates(self).into_iter().map(Shape::Linear).collect(),
            Kind::Custom(it) => vec![Shape::Custom(it.clone())],
            Kind::Sample => vec![Shape::Sample],
            Kind::Loop(it) => vec![Shape::Loop(it.clone())],
            Kind::Scatter(..) => vec![Shape::Scatter(scatter::choose(self))],
            Kind::Scan(..) => vec![Shape::Cumulate(cumulate::choose(self))],
            Kind::Sort(_) => vec![Shape::Sort(sort::choose(self))],
            kind => return Err(Error::internal(format!("no skeleton computes `{kind}`"))),
        })
    }

    fn build(self, variant: &Variant) -> Vec<Task> {
        let builder = || Builder::new(self, variant);
        match &variant.shape {
            Shape::Map => vec![map::build(builder())],
            Shape::Transpose(it) => {
                self.profile.crossing.iter().map(|how| transpose::build(builder(), how, it)).collect()
            }
            Shape::Stencil(it) => vec![stencil::build(builder(), it)],
            Shape::Slabs(count) => vec![slabs::build(builder(), *count)],
            Shape::Pieces => map::build_pieces(builder),
            Shape::Custom(it) => custom::build(builder(), it),
            Shape::Sample => custom::build_sample(builder()),
            Shape::Loop(it) => repeat::build(builder, it),
            Shape::Scatter(it) => scatter::build(builder(), it),
            Shape::Cumulate(it) => cumulate::build(builder(), it.as_ref()),
            Shape::Sort(it) => sort::build(builder(), it),
            Shape::Reduce(tilings) => reduce::build(builder, tilings),
            Shape::Product(it) => product::build(builder(), it),
            Shape::Skinny(it) => skinny::build(builder(), it),
            Shape::Tensor(it) => tensor::build(builder(), it),
            Shape::Linear(variant) => linear::build(builder(), *variant),
            Shape::Chain(it) => chain::build(builder(), it),
            Shape::Library => library::build(builder),
            Shape::Cudnn(it) => convolution::build(builder, *it),
        }
    }
}
