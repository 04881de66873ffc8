//! The loop node, which is also how a graph branches.

use std::hash::{Hash, Hasher};

use super::{Core, Type};
use crate::error::Result;
use crate::size::Size;

/// A body that runs `trips` times.
///
/// The node's arguments are the first values of the `carried` state, then the `sliced` tensors, whose first axis is
/// `trips`, then the captures. The body's sources are the state, one slice of each sliced tensor, and the captures.
/// Its outputs are the next state and then one slice of each stacked result. The node is a tuple of the
/// last state and then the stacked results.
#[derive(Clone, Debug)]
pub struct Loop {
    /// What decides whether an iteration runs.
    pub kind: LoopKind,
    /// The number of iterations, which may be 0.
    pub trips: Size,
    /// Whether the slices are read and written from the last to the first.
    pub reverse: bool,
    /// How many tensors the state has.
    pub carried: usize,
    /// How many arguments are sliced.
    pub sliced: usize,
    /// Whether a gradient recomputes the states rather than keeping them all.
    pub recompute: bool,
    /// One iteration. It has no constants and no updates.
    pub body: Core,
}

/// The kinds of [`Loop`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum LoopKind {
    /// Every iteration runs.
    For,
    /// The first tensor of the state is a `Bool` *flag*, and the loop ends as soon as none of its elements is true. The
    /// slices that are then left of the stacked results are zeros. It never runs in reverse.
    ///
    /// A flag with axes comes from a `vmap`. The state has those axes too, and the body changes nothing where the flag is
    /// false, so a device may stop each element by itself. A branch is such a loop of one trip.
    While,
    /// A loop with no state, which [`differentiate`](crate::differentiate) replaces by nodes with one more axis.
    Vmap,
}

impl Loop {
    /// The trips of a `while` loop that has no bound.
    pub const UNBOUNDED: i64 = 1 << 60;

    /// The type of each argument.
    pub fn argument_types(&self) -> impl Iterator<Item = Type> {
        let sliced = self.carried..self.carried + self.sliced;
        let sources = self.body.interface.sources.iter().enumerate();
        sources.map(move |(at, source)| if sliced.contains(&at) { self.stacked(&source.ty) } else { source.ty.clone() })
    }

    /// The type of each part.
    pub fn element_types(&self) -> impl Iterator<Item = Type> {
        let outputs = self.body.outputs.iter().map(|(_, node)| &self.body[*node].ty).enumerate();
        outputs.map(|(at, ty)| if at < self.carried { ty.clone() } else { self.stacked(ty) })
    }

    /// Whether only its condition ends it. It then has no slices, and stacks nothing.
    pub fn is_unbounded(&self) -> bool {
        self.trips == Loop::UNBOUNDED
    }

    /// What it does, as in `loop 8 times`.
    pub fn title(&self) -> String {
        match self.kind {
            LoopKind::For => format!("loop {} times", self.trips),
            LoopKind::While if self.trips == 1 => "branch".into(),
            LoopKind::While if self.is_unbounded() => "loop while".into(),
            LoopKind::While => format!("loop while, at most {} times", self.trips),
            LoopKind::Vmap => format!("vmap over {}", self.trips),
        }
    }

    fn stacked(&self, slice: &Type) -> Type {
        Type { dtype: slice.dtype, shape: slice.shape.stacked(&self.trips) }
    }

    /// The same loop with `change` applied to every size.
    pub(super) fn map_sizes(&self, change: &dyn Fn(&Size) -> Size) -> Result<Loop> {
        Ok(Loop { trips: change(&self.trips), body: self.body.map_sizes(change)?, ..self.clone() })
    }

    /// All that decides what the loop computes.
    fn key(&self) -> impl Ord + Hash {
        let nodes: Vec<_> = self.body.nodes().iter().map(|node| (&node.kind, &node.args)).collect();
        (self.kind, &self.trips, self.reverse, self.carried, self.sliced, self.recompute, nodes, &self.body.outputs)
    }
}

ordered_by_key!(Loop);

impl Hash for Loop {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (&self.trips, self.body.nodes().len(), &self.body.outputs).hash(state);
    }
}
