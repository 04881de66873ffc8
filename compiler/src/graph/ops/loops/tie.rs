//! Makes a core loop of a body and its ports.

use super::Loop;
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::graph::region::{Link, Port, Region};
use crate::graph::{Graph, Tensor};
use crate::ir::{self, Kind, LoopKind, NodeId, Output, Type};
use crate::scalar::Func;
use crate::size::{Shape, Size};

/// One tensor of a loop's state.
#[derive(Clone, Copy)]
struct Carried {
    leaf: NodeId,
    first: NodeId,
    next: NodeId,
}

/// What enters and leaves a body, in the order that a core loop wants.
#[derive(Default)]
struct Parts {
    state: Vec<Carried>,
    /// Each parameter, with the tensor that it is a slice of.
    sliced: Vec<(NodeId, NodeId)>,
    stacked: Vec<NodeId>,
}

/// Where a result is found among the [`Parts`].
#[derive(Clone, Copy)]
enum Exit {
    /// It is the final value of the state with this leaf.
    Last(NodeId),
    Stacked {
        position: usize,
        axis: usize,
    },
}

/// The results of a loop over `body`.
pub fn tie<'g>(g: &'g Graph, body: &Region, kind: LoopKind, how: Loop) -> Result<Vec<Tensor<'g>>> {
    let kind = if body.condition.is_some() { LoopKind::While } else { kind };
    let trips = trips(g, body, &how)?;
    let is_bounded = trips != ir::Loop::UNBOUNDED;
    let mut parts = Parts::entering(g, body, &trips)?;
    let mut exits = Vec::new();
    for &id in &body.results {
        exits.push(parts.exit(body, Tensor { graph: g, id }, is_bounded)?);
    }
    let reported = g.state.borrow().core.outputs[body.outputs.clone()].to_vec();
    for (output, node) in reported {
        let is_carried = output == Output::Check && kind == LoopKind::While;
        exits.push(if is_carried { parts.carry_check(g, node)? } else { parts.stack(node, 0, is_bounded)? });
    }
    parts.check(g, body)?;
    if let Some(condition) = body.condition {
        parts.add_flag(g, condition)?;
    }

    let elements = {
        let state = &mut *g.state.borrow_mut();
        let (leaves, mut args) = parts.parameters();
        let (region, captures) = state.core.outline(&leaves, &parts.results())?;
        args.extend(captures);
        let Loop { reverse, recompute, .. } = how;
        let (carried, sliced) = (parts.state.len(), parts.sliced.len());
        let it = ir::Loop { kind, trips, reverse, recompute, carried, sliced, body: region };
        state.core.builder(state.origin()).tuple(Kind::Loop(it.into()), &args)?
    };
    let element = |exit: Exit| match exit {
        Exit::Last(leaf) => (elements[parts.state.iter().take_while(|it| it.leaf != leaf).count()], 0),
        Exit::Stacked { position, axis } => (elements[parts.state.len() + position], axis),
    };
    for (position, exit) in body.outputs.clone().zip(exits.split_off(body.results.len())) {
        g.state.borrow_mut().core.outputs[position].1 = element(exit).0;
    }
    Ok(exits.into_iter().map(element).map(|(node, axis)| g.tensor_for(node).first_axis_to(axis)).collect())
}

fn trips(g: &Graph, body: &Region, how: &Loop) -> Result<Size> {
    if body.condition.is_some() && how.reverse {
        return Err(Error::new("a loop with a condition cannot run in reverse").help("`flip` what it slices"));
    }
    let first_sliced = body.ports.iter().find_map(|port| if let Link::Each(x) = port.link { Some(x) } else { None });
    let given = how.trips.clone().or_else(|| Some(g.tensor_for(first_sliced?).dim(0).into()));
    let Some(trips) = given else {
        let error = Error::new("nothing says how many times the loop runs");
        let error = error.help("give it `trips`, slice a tensor with `Each`, or end it with `While`");
        return body.condition.map(|_| ir::Loop::UNBOUNDED.into()).ok_or(error);
    };
    g.require_at_most(&Size::ZERO, &trips, || Error::new(format!("a loop cannot run {trips} times")))?;
    g.require_shape(&Shape::from_iter([trips.clone()]))?;
    Ok(trips)
}

fn blame(g: &Graph, port: &Port, error: Error) -> Error {
    error.at(&g.state.borrow().core.origin(port.leaf).location)
}

impl Parts {
    /// The state and the slices.
    fn entering(g: &Graph, body: &Region, trips: &Size) -> Result<Parts> {
        let mut parts = Parts::default();
        for port in &body.ports {
            match port.link {
                // A condition is computed from the state alone.
                Link::Iteration if body.condition.is_some() => {
                    let state = &mut *g.state.borrow_mut();
                    let mut b = state.core.builder(state.origin());
                    let first = b.fill(DType::I64, Shape::default(), 0)?;
                    let one = b.fill(DType::I64, Shape::default(), 1)?;
                    parts.state.push(Carried { leaf: port.leaf, first, next: b.map(Func::Add, &[port.leaf, one])? });
                }
                Link::Iteration => {
                    let iterations = g.iota(&[trips].into(), |index| index[0].clone());
                    parts.sliced.push((port.leaf, g.node_of(iterations.id)?));
                }
                Link::Each(whole) => {
                    let whole = g.tensor_for(whole);
                    let shape = whole.extents();
                    let error =
                        || Error::new(format!("the loop runs {trips} times, but there are {} slices", shape[0]));
                    let whole = whole.conform(&shape.with(0, trips.clone()), || blame(g, port, error()))?;
                    parts.sliced.push((port.leaf, g.node_of(whole.id)?));
                }
                Link::Carry { first, next, .. } => {
                    let error = || Error::new("this state never gets a next value").help("give it one with `Next`");
                    let next = next.ok_or_else(|| blame(g, port, error()))?;
                    parts.state.push(Carried { leaf: port.leaf, first, next });
                }
                _ => {}
            }
        }
        Ok(parts)
    }

    /// Lets one of the body's results leave it.
    fn exit(&mut self, body: &Region, result: Tensor<'_>, is_bounded: bool) -> Result<Exit> {
        let leaf = result.graph.node_of(result.id)?;
        match body.ports.iter().find(|port| port.leaf == leaf).map(|port| port.link) {
            Some(Link::Last(state)) => Ok(Exit::Last(state)),
            Some(Link::Collect(value, axis)) => self.stack(value, axis, is_bounded),
            _ => {
                let what = result.name().map_or("a plain tensor".into(), |name| format!("{name:?}"));
                Err(Error::new(format!("{what} cannot be a result of the loop"))
                    .help("`Last` gives the final value of state, and `Collect` stacks a value from every iteration"))
            }
        }
    }

    fn stack(&mut self, value: NodeId, axis: usize, is_bounded: bool) -> Result<Exit> {
        if !is_bounded {
            let error = Error::new("a loop with no bound cannot collect or print a value from every iteration");
            return Err(error.help("give it the most `trips` that it may take"));
        }
        self.stacked.push(value);
        Ok(Exit::Stacked { position: self.stacked.len() - 1, axis })
    }

    /// Lets the outcome of a check leave a loop that may end early: the state keeps the worst so far.
    fn carry_check(&mut self, g: &Graph, check: NodeId) -> Result<Exit> {
        let state = &mut *g.state.borrow_mut();
        let origin = state.origin();
        let ty = state.core[check].ty.clone();
        let leaf = state.core.parameter(ty.clone(), origin)?;
        let mut b = state.core.builder(origin);
        self.state.push(Carried {
            leaf,
            first: b.fill(ty.dtype, ty.shape, -1)?,
            next: b.map(Func::Max, &[leaf, check])?,
        });
        Ok(Exit::Last(leaf))
    }

    /// Refuses a value that is used where it does not exist yet.
    fn check(&self, g: &Graph, body: &Region) -> Result<()> {
        let (leaves, args) = self.parameters();
        let reached_from = |roots: &[NodeId]| g.state.borrow().core.reachable(roots.iter().copied());
        let before = reached_from(&args);
        let inside = reached_from(&self.results());
        let in_condition = reached_from(body.condition.as_slice());
        for port in &body.ports {
            let at = port.leaf.index();
            let error = if before[at] {
                Error::new("this value changes as the loop runs, so it cannot be sliced or start a state")
                    .help("`Each`, `Carry` and `History` take what is known before the loop")
            } else if (inside[at] || in_condition[at]) && !leaves.contains(&port.leaf) {
                Error::new("this is a result of the loop, so it cannot be used inside the loop")
                    .help("a `History` holds values from earlier iterations")
            } else if in_condition[at] && matches!(port.link, Link::Each(_)) {
                Error::new("the condition of a loop cannot read a slice").help("`Carry` what it needs to know")
            } else {
                continue;
            };
            return Err(blame(g, port, error));
        }
        Ok(())
    }

    /// Puts `condition` first in the state: that of the first values, and then that of the next ones.
    fn add_flag(&mut self, g: &Graph, condition: NodeId) -> Result<()> {
        let state = &mut *g.state.borrow_mut();
        let origin = state.origin();
        let core = &mut state.core;
        let (region, captures) = core.outline(&Vec::from_iter(self.state.iter().map(|it| it.leaf)), &[condition])?;
        let mut at = |value: fn(&Carried) -> NodeId| {
            core.inline(&region, &Vec::from_iter(self.state.iter().map(value).chain(captures.iter().copied())))
        };
        let first = at(|it| it.first)?[0];
        let next = at(|it| it.next)?[0];
        let leaf = core.parameter(Type { dtype: DType::Bool, shape: Shape::default() }, origin)?;
        self.state.insert(0, Carried { leaf, first, next });
        Ok(())
    }

    /// The leaves of the state and the slices, and the arguments that they come from.
    fn parameters(&self) -> (Vec<NodeId>, Vec<NodeId>) {
        self.state.iter().map(|it| (it.leaf, it.first)).chain(self.sliced.iter().copied()).unzip()
    }

    fn results(&self) -> Vec<NodeId> {
        self.state.iter().map(|it| it.next).chain(self.stacked.iter().copied()).collect()
    }
}
