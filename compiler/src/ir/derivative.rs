//! The nodes that ask for a derivative or steer one. None is left after [`differentiate`](crate::differentiate).

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::{Core, Kind, LoopKind, NodeId, Output, SourceId, Type};
use crate::error::Result;
use crate::scalar::{Func, Reducer};
use crate::size::Size;

/// A derivative of some outputs with respect to some inputs.
///
/// The node's arguments are the outputs, the inputs, and then the seeds that its [`Mode`] needs. Each input is a
/// source, a parameter or a [`Mark::Point`], so that no rewrite can lead round it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Derivative {
    /// Which derivative.
    pub mode: Mode,
    /// The number of outputs.
    pub outputs: usize,
    /// The number of inputs.
    pub inputs: usize,
}

/// What a [`Derivative`] computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Mode {
    /// From a cotangent for each output, one for each input.
    Reverse,
    /// From a tangent for each input, one for each output.
    Forward,
    /// With no seed, the Jacobian of the one output by the one input, whose axes come in that order.
    Jacobian,
}

impl Derivative {
    /// The outputs, the inputs and the seeds among the node's arguments.
    pub fn split<T>(self, args: &[T]) -> Option<[&[T]; 3]> {
        let (outputs, rest) = args.split_at_checked(self.outputs)?;
        let (inputs, seeds) = rest.split_at_checked(self.inputs)?;
        Some([outputs, inputs, seeds])
    }

    /// The type of each derivative, given those of the node's arguments.
    pub(super) fn element_types(self, args: &[&Type]) -> Vec<Type> {
        let [outputs, inputs, _] = self.split(args).unwrap_or_default();
        let behind =
            |leading: &[Size], ty: &Type| Type { dtype: ty.dtype, shape: [leading, &ty.shape].concat().into() };
        match self.mode {
            Mode::Reverse => inputs.iter().copied().cloned().collect(),
            Mode::Forward => outputs.iter().copied().cloned().collect(),
            Mode::Jacobian => inputs.iter().map(|input| behind(&outputs[0].shape, input)).collect(),
        }
    }
}

/// What a node says about its first argument, which is also its value.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Mark {
    /// It is a variable of its own, even if another node has the same value. The number tells two such apart.
    Point(usize),
    /// It counts as a constant.
    Stop,
    /// A backward pass computes it again from the other arguments, rather than keeping what lies between.
    Recompute,
    /// Its gradient is given. The other arguments are the inputs that it goes to, and then the captures.
    Given(Arc<Pullback>),
}

/// A region whose sources are a cotangent, the value that it belongs to and the captures, and whose outputs are the
/// cotangents of the inputs. It has no interface, and is only ever [inlined](Core::inline).
#[derive(Debug)]
pub struct Pullback(pub Core);

impl Pullback {
    /// For each node, whether it is computed from the cotangent.
    pub fn follows_cotangent(&self) -> Vec<bool> {
        let mut follows: Vec<bool> = Vec::with_capacity(self.0.nodes().len());
        for node in self.0.nodes() {
            let is_cotangent = matches!(node.kind, Kind::Source(source, _) if source.index() == 0);
            follows.push(is_cotangent || node.args.iter().any(|arg| follows[arg.index()]));
        }
        follows
    }

    /// Whether it visibly is not linear in the cotangent, and so is the transpose of no derivative.
    pub fn is_curved(&self) -> bool {
        let follows = self.follows_cotangent();
        let live = self.0.reachable(self.0.results());
        self.0.ids().filter(|id| live[id.index()] && follows[id.index()]).any(|id| {
            let varies = |at: usize| follows[self.0[id].args[at].index()];
            match self.0[id].kind {
                Kind::Map(Func::Add | Func::Sub | Func::Neg | Func::Select) => false,
                Kind::Map(Func::Cast(to)) => !to.is_float(),
                Kind::Map(Func::Mul) | Kind::Matmul(_) => varies(0) && varies(1),
                Kind::Map(Func::Div) => varies(1),
                Kind::Reduce(reducer, _) | Kind::Scan(reducer, _) => reducer != Reducer::Sum,
                Kind::Map(_) | Kind::Sort(_) => true,
                _ => false,
            }
        })
    }

    /// All that decides what it computes.
    fn key(&self) -> impl Ord {
        (Vec::from_iter(self.0.nodes().iter().map(|node| (&node.kind, &node.args))), &self.0.outputs)
    }
}

ordered_by_key!(Pullback);

impl Hash for Pullback {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.outputs.hash(state);
    }
}

impl Core {
    /// Whether the graph or any of its loops has a derivative, a mark or a `vmap`.
    pub fn has_derivatives(&self) -> bool {
        self.has_kind(|kind| match kind {
            Kind::Loop(it) => it.kind == LoopKind::Vmap,
            kind => matches!(kind, Kind::Derivative(_) | Kind::Mark(_)),
        })
    }

    /// Whether the graph or any of its loops has a derivative, rather than marks alone.
    pub fn asks_for_derivatives(&self) -> bool {
        self.has_kind(|kind| matches!(kind, Kind::Derivative(_)))
    }

    /// Whether the graph or any of its loops has a node of a `wanted` kind.
    pub(crate) fn has_kind(&self, wanted: fn(&Kind) -> bool) -> bool {
        self.nodes().iter().any(|node| match &node.kind {
            Kind::Loop(it) if it.body.has_kind(wanted) => true,
            kind => wanted(kind),
        })
    }

    /// The region that computes `results` from the two parameters, and its captures. Unlike [`Core::outline`], it looks
    /// at no node that is older than the parameters, so a graph can afford one for every activation.
    pub fn outline_pullback(&self, parameters: [NodeId; 2], results: &[NodeId]) -> Result<(Pullback, Vec<NodeId>)> {
        let mut region = Core::default();
        let mut captures = Vec::new();
        let source = |region: &mut Core, at: usize, id: NodeId| {
            region.add(Kind::Source(SourceId::new(at), self[id].ty.clone()), &[], self[id].origin)
        };
        let mut inside = HashMap::new();
        for (at, id) in parameters.into_iter().enumerate() {
            inside.insert(id, source(&mut region, at, id)?);
        }
        let mut find = |region: &mut Core, inside: &HashMap<NodeId, NodeId>, id: NodeId| {
            if let Some(&moved) = inside.get(&id) {
                return Ok(moved);
            }
            if !captures.contains(&id) {
                captures.push(id);
            }
            source(region, parameters.len() + captures.iter().take_while(|other| **other != id).count(), id)
        };
        for id in (parameters[0].min(parameters[1]).index()..self.nodes().len()).map(NodeId::new) {
            let node = &self[id];
            if node.args.iter().any(|arg| inside.contains_key(arg)) {
                let args = node.args.iter().map(|&arg| find(&mut region, &inside, arg)).collect::<Result<Vec<_>>>()?;
                inside.insert(id, region.add(node.kind.clone(), &args, node.origin)?);
            }
        }
        for &result in results {
            let result = find(&mut region, &inside, result)?;
            region.outputs.push((Output::Positional, result));
        }
        Ok((Pullback(region), captures))
    }

    /// Adds to `inside` what lies between the inputs and the outputs of each derivative that is in it. A region must
    /// hold all that, since a capture does not show what it was computed from.
    pub(super) fn enclose_derivatives(&self, inside: &mut [bool]) {
        for id in self.ids().rev() {
            if let Kind::Derivative(derivative) = self[id].kind
                && let Some([outputs, inputs, _]) = derivative.split(&self[id].args).filter(|_| inside[id.index()])
            {
                let needed = self.reachable(outputs.iter().copied());
                for id in self.ids().filter(|id| needed[id.index()]) {
                    inside[id.index()] |= self[id].args.iter().any(|arg| inside[arg.index()] || inputs.contains(arg));
                }
            }
        }
    }
}
