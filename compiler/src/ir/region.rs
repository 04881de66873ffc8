//! Loops, and the moves between a graph and a region of it.
//!
//! A region is a [`Core`] of its own, whose sources are its parameters. It is built in the graph around it from
//! [`Kind::Parameter`] leaves and then [outlined](Core::outline), which leaves outside whatever does not depend on
//! them. To transform one, [inline](Core::inline) it over new parameters and outline the result.

use std::cmp::Ordering;
use std::collections::HashMap;
use std::hash::{Hash, Hasher};

use super::{Core, Interface, Kind, NodeId, OriginId, Output, Role, Source, SourceId, Type};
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

impl Loop {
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

    /// How many iterations one run has, where those of the loops in the body count in place of its own.
    pub fn iterations(&self) -> Size {
        let inner = self.body.nodes().iter().filter_map(|node| match &node.kind {
            Kind::Loop(it) => Some(it.iterations()),
            _ => None,
        });
        inner.sum::<Size>().maximum(&Size::ONE) * &self.trips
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
        (&self.trips, self.reverse, self.carried, self.sliced, self.recompute, nodes, &self.body.outputs)
    }
}

impl PartialEq for Loop {
    fn eq(&self, other: &Loop) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Loop {}

impl PartialOrd for Loop {
    fn partial_cmp(&self, other: &Loop) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Loop {
    fn cmp(&self, other: &Loop) -> Ordering {
        if std::ptr::eq(self, other) { Ordering::Equal } else { self.key().cmp(&other.key()) }
    }
}

impl Hash for Loop {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (&self.trips, self.body.nodes().len(), &self.body.outputs).hash(state);
    }
}

impl Core {
    /// A leaf of type `ty` that is unlike every other, to build a region from.
    pub fn parameter(&mut self, ty: Type, origin: OriginId) -> Result<NodeId> {
        self.add(Kind::Parameter(self.nodes().len(), ty), &[], origin)
    }

    /// The region that computes `results` from `parameters`, and the nodes of this graph that it captures. Its sources
    /// are the parameters and then the captures.
    pub fn outline(&self, parameters: &[NodeId], results: &[NodeId]) -> Result<(Core, Vec<NodeId>)> {
        let live = self.reachable(results.iter().copied());
        let mut varies = vec![false; live.len()];
        parameters.iter().for_each(|parameter| varies[parameter.index()] = true);
        for id in self.ids().filter(|id| live[id.index()]) {
            varies[id.index()] |= self[id].args.iter().any(|arg| varies[arg.index()]);
        }
        self.enclose_derivatives(&mut varies);
        // Views and fills cost nothing inside, where a capture would have to be written to memory.
        let is_free = |id: NodeId| matches!(self[id].kind, Kind::View(_) | Kind::Fill(..) | Kind::Iota(..));
        let mut used = vec![false; live.len()];
        results.iter().for_each(|result| used[result.index()] = true);
        for id in self.ids().rev() {
            if used[id.index()] && (varies[id.index()] || is_free(id)) {
                self[id].args.iter().for_each(|arg| used[arg.index()] = true);
            }
        }
        let captures: Vec<_> =
            self.ids().filter(|&id| used[id.index()] && !varies[id.index()] && !is_free(id)).collect();

        let Interface { symbols, origins, .. } = self.interface.clone();
        let mut region = Core { interface: Interface { symbols, origins, ..Interface::default() }, ..Core::default() };
        let mut moved = HashMap::new();
        for (at, &id) in parameters.iter().chain(&captures).enumerate() {
            let ty = self[id].ty.clone();
            let origin = self[id].origin;
            moved.insert(id, region.add(Kind::Source(SourceId::new(at), ty.clone()), &[], origin)?);
            let source = Source { name: at.to_string(), role: Role::Input, ty, init: None, range: None, origin };
            region.interface.sources.push(source);
        }
        for id in self.ids().filter(|id| used[id.index()]) {
            if !moved.contains_key(&id) {
                let args: Vec<_> = self[id].args.iter().map(|arg| moved[arg]).collect();
                moved.insert(id, region.add(self[id].kind.clone(), &args, self[id].origin)?);
            }
        }
        region.outputs = results.iter().map(|result| (Output::Positional, moved[result])).collect();
        Ok((region, captures))
    }

    /// Copies `region` into this graph with `args` for its sources, and returns its outputs.
    pub fn inline(&mut self, region: &Core, args: &[NodeId]) -> Result<Vec<NodeId>> {
        let mut moved: Vec<NodeId> = Vec::with_capacity(region.nodes().len());
        for node in region.nodes() {
            let operands: Vec<_> = node.args.iter().map(|arg| moved[arg.index()]).collect();
            moved.push(match node.kind {
                Kind::Source(source, _) => args[source.index()],
                _ => self.add(node.kind.clone(), &operands, node.origin)?,
            });
        }
        Ok(region.outputs.iter().map(|(_, node)| moved[node.index()]).collect())
    }
}
