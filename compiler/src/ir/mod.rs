//! The core graph: the few kinds of node that every operation expands into.

/// Compares the values of a type that holds a whole graph by their `key()`.
macro_rules! ordered_by_key {
    ($name:ident) => {
        impl PartialEq for $name {
            fn eq(&self, other: &$name) -> bool {
                self.cmp(other).is_eq()
            }
        }

        impl Eq for $name {}

        impl PartialOrd for $name {
            fn partial_cmp(&self, other: &$name) -> Option<std::cmp::Ordering> {
                Some(self.cmp(other))
            }
        }

        impl Ord for $name {
            fn cmp(&self, other: &$name) -> std::cmp::Ordering {
                self.key().cmp(&other.key())
            }
        }
    };
}

mod attention;
mod bind;
mod builder;
mod collective;
mod complex;
mod custom;
mod derivative;
mod element;
mod independence;
mod interface;
mod linalg;
mod loops;
mod node;
mod non_finite;
mod region;
mod softmax;
mod stages;
mod users;
pub(crate) mod value;
mod verify;
mod view;
mod watch;

use std::collections::HashMap;
use std::fmt;
use std::ops::Index;

pub use attention::MaskedRow;
pub use builder::Builder;
pub use collective::{Collective, Pattern};
pub use complex::ComplexNode;
pub use custom::{Custom, Grid, Host};
pub use derivative::{Derivative, Mark, Mode, Pullback};
pub(crate) use element::{Casts, Element};
pub use interface::{Condition, Constraint, Init, Interface, Role, Source, SourceId, Symbol};
pub use linalg::{Decomposition, Factor, Triangle};
pub use loops::{Loop, LoopKind};
pub use node::{Fft, Kind, MOST_TEXELS, Node, NodeId, Pick, Sort, Type};
pub use non_finite::NonFinite;
pub(crate) use softmax::Softmax;
pub use users::Users;
pub use view::View;
pub use watch::Output;

use crate::error::{Error, Result};
pub use crate::origin::{Origin, OriginId};
use crate::size::Size;

/// A graph of core nodes. Each node comes after its arguments, and no two are alike.
#[derive(Clone, Debug, Default)]
pub struct Core {
    nodes: Vec<Node>,
    known: HashMap<(Kind, Vec<NodeId>), NodeId>,
    /// The sizes and tensors that come from outside.
    pub interface: Interface,
    /// The results other than updates, each with what it is for.
    pub outputs: Vec<(Output, NodeId)>,
    /// The value that each updated variable has after a run. Every read in the run sees the old one.
    pub updates: Vec<(SourceId, NodeId)>,
}

impl Core {
    /// The node that computes `kind` from `args`, which is new only if there is none like it.
    ///
    /// Fails with an internal error if the arguments do not fit: an expansion must check what the user gave it first.
    pub fn add(&mut self, kind: Kind, args: &[NodeId], origin: OriginId) -> Result<NodeId> {
        if let Kind::View(outer) = &kind
            && let [arg] = *args
        {
            let viewed = &self[arg];
            if outer.is_identity(&viewed.ty.shape) {
                return Ok(arg);
            }
            match &viewed.kind {
                Kind::Fill(value, _) if outer.mask.is_empty() => {
                    return self.add(Kind::Fill(*value, outer.shape.clone()), &[], origin);
                }
                Kind::View(inner) => {
                    if let Some(merged) = outer.after(inner) {
                        return self.add(Kind::View(merged), &viewed.args.clone(), origin);
                    }
                }
                _ => {}
            }
        }
        if let (&Kind::Complex(ComplexNode::Part(part)), &[z]) = (&kind, args) {
            match self[z].kind.clone() {
                Kind::Complex(ComplexNode::Pair) => return Ok(self[z].args[part]),
                // So a loop captures the parts of what is broadcast, and not of the broadcast.
                view @ Kind::View(_) => {
                    let part = self.add(kind, &self[z].args.clone(), origin)?;
                    return self.add(view, &[part], origin);
                }
                _ => {}
            }
        }
        let key = (kind, args.to_vec());
        if let Some(&known) = self.known.get(&key) {
            return Ok(known);
        }
        let arg_types: Vec<_> = args.iter().map(|&arg| &self[arg].ty).collect();
        let ty = key.0.result(&arg_types)?;
        let element_types = key.0.element_types(&arg_types);
        if let Kind::TupleElement(position, _) = key.0
            && self[args[0]].element_types.get(position) != Some(&ty)
        {
            return Err(Error::internal(format!("`{}` has no element {position} of {ty}", self[args[0]].kind)));
        }
        let id = NodeId::new(self.nodes.len());
        self.nodes.push(Node { kind: key.0.clone(), args: key.1.clone(), ty, element_types, origin });
        self.known.insert(key, id);
        Ok(id)
    }

    /// The nodes, each after its arguments.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// The nodes' ids, in order.
    pub fn ids(&self) -> impl DoubleEndedIterator<Item = NodeId> + use<> {
        (0..self.nodes.len()).map(NodeId::new)
    }

    /// The nodes that a run must compute: the outputs, then the updates.
    pub fn results(&self) -> impl Iterator<Item = NodeId> {
        self.outputs.iter().map(|(_, node)| *node).chain(self.updates.iter().map(|(_, node)| *node))
    }

    /// For each node, whether any of `roots` depends on it.
    pub fn reachable(&self, roots: impl IntoIterator<Item = NodeId>) -> Vec<bool> {
        let mut live = vec![false; self.nodes.len()];
        roots.into_iter().for_each(|root| live[root.index()] = true);
        for id in self.ids().rev() {
            if live[id.index()] {
                self[id].args.iter().for_each(|arg| live[arg.index()] = true);
            }
        }
        live
    }

    /// For each node, whether it is one of `leaves` or depends on one.
    pub fn dependents(&self, leaves: impl IntoIterator<Item = NodeId>) -> Vec<bool> {
        let mut depends = vec![false; self.nodes.len()];
        leaves.into_iter().for_each(|leaf| depends[leaf.index()] = true);
        for id in self.ids() {
            depends[id.index()] |= self[id].args.iter().any(|arg| depends[arg.index()]);
        }
        depends
    }

    /// The operation of the user's that `node` is part of.
    pub fn origin(&self, node: NodeId) -> &Origin {
        &self.interface.origins[self[node].origin.index()]
    }

    /// Whether `node` is a weight, which no run ever writes.
    pub fn is_weight(&self, node: NodeId) -> bool {
        matches!(self[node].kind, Kind::Source(source, _) if self.interface[source].role == Role::Weight)
    }

    /// A graph with the same interface and no nodes.
    pub fn emptied(&self) -> Core {
        Core { interface: self.interface.clone(), ..Core::default() }
    }

    /// Gives this graph the outputs and updates of `old`, whose nodes `moved` finds here.
    pub fn adopt_results(&mut self, old: &Core, moved: impl Fn(NodeId) -> NodeId) {
        self.outputs = old.outputs.iter().map(|(output, node)| (output.clone(), moved(*node))).collect();
        self.updates = old.updates.iter().map(|&(variable, node)| (variable, moved(node))).collect();
    }

    /// The graph without its dead nodes.
    pub fn pruned(&self) -> Result<Core> {
        self.transform(|new, node, args| new.add(node.kind.clone(), args, node.origin))
    }

    /// The same graph with `change` applied to every size.
    pub fn map_sizes(&self, change: &dyn Fn(&Size) -> Size) -> Result<Core> {
        let mut core = self.transform(|new, node, args| new.add(node.kind.map_sizes(change)?, args, node.origin))?;
        core.interface.sources.iter_mut().for_each(|source| source.ty = source.ty.map_sizes(change));
        Ok(core)
    }

    /// The graph without its dead nodes, and with `change` applied to the body of each of its own loops.
    pub fn map_bodies(&self, mut change: impl FnMut(&Core) -> Result<Core>) -> Result<Core> {
        self.transform(|new, node, args| match &node.kind {
            Kind::Loop(it) => {
                new.add(Kind::Loop(Loop { body: change(&it.body)?, ..(**it).clone() }.into()), args, node.origin)
            }
            kind => new.add(kind.clone(), args, node.origin),
        })
    }

    /// The nodes that the results depend on, in order.
    pub fn live(&self) -> impl Iterator<Item = NodeId> + use<> {
        let live = self.reachable(self.results()).into_iter().enumerate();
        live.filter(|&(_, is_live)| is_live).map(|(at, _)| NodeId::new(at))
    }

    /// Copies the live nodes. `copy` adds each node's counterpart, given its arguments' counterparts.
    pub fn transform(&self, mut copy: impl FnMut(&mut Core, &Node, &[NodeId]) -> Result<NodeId>) -> Result<Core> {
        self.transform_by_id(|new, id, args| copy(new, &self[id], args))
    }

    /// As [`Core::transform`], for a `copy` that needs to know which node it is given.
    pub fn transform_by_id(
        &self,
        mut copy: impl FnMut(&mut Core, NodeId, &[NodeId]) -> Result<NodeId>,
    ) -> Result<Core> {
        self.rebuild(|new, id, moved| {
            let args: Vec<_> = self[id].args.iter().map(|arg| moved[arg.index()]).collect();
            copy(new, id, &args)
        })
    }

    /// As [`Core::transform_by_id`], for a `copy` that needs the counterpart of any earlier live node, by position.
    pub fn rebuild(&self, mut copy: impl FnMut(&mut Core, NodeId, &[NodeId]) -> Result<NodeId>) -> Result<Core> {
        let mut new = self.emptied();
        let mut moved = vec![NodeId::new(0); self.nodes.len()];
        for id in self.live() {
            moved[id.index()] = copy(&mut new, id, &moved)?;
        }
        new.adopt_results(self, |node| moved[node.index()]);
        Ok(new)
    }

    /// Adds `node` of another graph, whose earlier nodes are at `moved` here.
    pub fn add_like(&mut self, node: &Node, moved: &[NodeId]) -> Result<NodeId> {
        self.add(node.kind.clone(), &Vec::from_iter(node.args.iter().map(|arg| moved[arg.index()])), node.origin)
    }
}

impl Index<NodeId> for Core {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id.index()]
    }
}

impl fmt::Display for Core {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (id, node) in self.ids().zip(&self.nodes) {
            if node.kind.is_tuple() {
                let types: Vec<_> = node.element_types.iter().map(Type::to_string).collect();
                write!(f, "%{id}: ({}) = ", types.join(", "))?;
            } else {
                write!(f, "%{id}: {} = ", node.ty)?;
            }
            match &node.kind {
                Kind::Source(source, _) => write!(f, "{:?}", self.interface[*source].name)?,
                kind => write!(f, "{kind}")?,
            }
            node.args.iter().try_for_each(|arg| write!(f, " %{arg}"))?;
            writeln!(f)?;
        }
        self.outputs.iter().try_for_each(|(output, node)| writeln!(f, "{output} = %{node}"))?;
        self.updates.iter().try_for_each(|(id, node)| writeln!(f, "update {:?} = %{node}", self.interface[*id].name))
    }
}
