//! Loops. Operations in the body declare what enters and leaves it, and `Loop` ties them together.

use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::graph::expand::without;
use crate::graph::op::operations;
use crate::graph::region::{Link, Port, Region, RegionId};
use crate::graph::{Axis, Graph, Tensor};
use crate::ir::{self, Kind, NodeId, Type};
use crate::limits::LOOP_STEPS;
use crate::size::{Shape, Size};

operations! {
    impl Graph {
        /// Runs `body` `trips` times, or once for each slice that `Each` takes. With `reverse` it goes from the last
        /// slice to the first. With `recompute` a gradient keeps few states and computes the others again. In Rust,
        /// `g.repeat(trips, |step| ..)` or `g.scan(state, inputs, |state, slices| ..)`.
        Loop: fn new_loop(
            g, body: RegionId, trips: Option<Size> = None, reverse: bool = false, recompute: bool = false,
        ) -> Vec<Tensor<'g>> {
            tie(g, &g.region(body), Loop { trips, reverse, recompute })
        }

        /// In a loop, the slice of `x` along `axis` that belongs to this iteration, without that axis. In Rust,
        /// `step.each(x, axis)`.
        Each: fn new_each(g, x: Tensor<'g>, axis: Axis = 0) {
            let region = innermost(g, "Each")?;
            let shape = x.extents();
            let axis = axis.of(&shape)?;
            let others = without(&Vec::from_iter(0..shape.len()), &[axis]);
            let whole = g.node_of(x.permute([&[axis], &others[..]].concat()).id)?;
            g.add_port(region, Type { dtype: x.dtype(), shape: shape.select(&others) }, Link::Each(whole))
        }

        /// In a loop, state that starts as `first`, and is then what `Next` gave it in the iteration before. In Rust,
        /// `step.carry(first)`.
        Carry: fn new_carry(g, first: Tensor<'g>) {
            let link = Link::Carry { first: g.node_of(first.id)?, next: None, history: false };
            g.add_port(innermost(g, "Carry")?, first.ty(), link)
        }

        /// In a loop, the latest few values that `Next` gave it, along the first axis and oldest first: `At` -2 is the
        /// value from two iterations back. It starts as `first`. In Rust, `step.history(first)`.
        History: fn new_history(g, first: Tensor<'g>) {
            let region = innermost(g, "History")?;
            g.require_at_most(&Size::ONE, first.extents().first().unwrap_or(&Size::ZERO), || {
                Error::new(format!("a history cannot start as {first:?}"))
                    .help("its first axis needs an entry for each iteration that it looks back")
            })?;
            g.add_port(region, first.ty(), Link::Carry { first: g.node_of(first.id)?, next: None, history: true })
        }

        /// Gives a `Carry` or a `History` its value for the next iteration. It has no result. In Rust,
        /// `step.next(state, value)`.
        Next: fn new_next(g, state: Tensor<'g>, value: Tensor<'g>) -> () {
            let region = innermost(g, "Next")?;
            let (port, Link::Carry { first, next: None, history }) = state_port(state, region)? else {
                return Err(Error::new("this state has a next value already").help("give it one `Next`"));
            };
            let shape = Shape::from(&state.extents()[usize::from(history)..]);
            let mismatch = || Error::new(format!("the next value must be {}{shape}, not {value:?}", state.dtype()));
            if value.dtype() != state.dtype() {
                return Err(mismatch().help(format!("`cast` it to {:?}", state.dtype())));
            }
            let mut value = value.conform(&shape, || mismatch().help("state keeps the shape that it starts with"))?;
            if history {
                value = g.concat([state.narrow(0, 1, state.dim(0) - 1), value.unsqueeze(0)], 0);
            }
            let link = Link::Carry { first, next: Some(g.node_of(value.id)?), history };
            g.state.borrow_mut().regions[region.index()].ports[port].link = link;
            Ok(())
        }

        /// In a loop, the position of this iteration's slices, as an `I64` scalar. It counts up from 0, or down to 0 in
        /// reverse. In Rust, `step.iteration()`.
        Iteration: fn new_iteration(g) { iteration(g, innermost(g, "Iteration")?) }

        /// A result of a loop: a `Carry` or a `History` as it is after the last iteration. In Rust, `step.last(state)`.
        Last: fn new_last(g, state: Tensor<'g>) {
            let region = innermost(g, "Last")?;
            state_port(state, region)?;
            g.add_port(region, state.ty(), Link::Last(g.node_of(state.id)?))
        }

        /// A result of a loop: the value of `x` in every iteration, stacked along a new `axis` in the order of the
        /// slices. In Rust, `step.collect(x, axis)`.
        Collect: fn new_collect(g, x: Tensor<'g>, axis: Axis = 0) {
            let link = Link::Collect(g.node_of(x.id)?, axis.added_to(&x.extents())?);
            g.add_port(innermost(g, "Collect")?, x.ty(), link)
        }
    }
}

/// How a loop runs. A size converts to a loop of that many trips.
#[derive(Clone, Debug, Default)]
pub struct Loop {
    trips: Option<Size>,
    reverse: bool,
    recompute: bool,
}

impl Loop {
    /// A loop of `trips` iterations.
    pub fn times(trips: impl Into<Size>) -> Loop {
        Loop { trips: Some(trips.into()), ..Loop::default() }
    }

    /// A loop with an iteration for each slice that [`Step::each`] takes.
    pub fn over_slices() -> Loop {
        Loop::default()
    }

    /// Whether to go from the last slice to the first.
    pub fn reverse(self, reverse: bool) -> Loop {
        Loop { reverse, ..self }
    }

    /// Whether a gradient keeps only a few states, and computes the others again.
    pub fn recompute(self, recompute: bool) -> Loop {
        Loop { recompute, ..self }
    }
}

impl<T: Into<Size>> From<T> for Loop {
    fn from(trips: T) -> Loop {
        Loop::times(trips)
    }
}

/// One iteration of a loop, while [`Graph::repeat`] builds its body.
#[derive(Clone, Copy)]
pub struct Step<'g> {
    graph: &'g Graph,
    region: RegionId,
}

impl<'g> Step<'g> {
    /// This iteration's slice of `x` along `axis`, without that axis.
    #[track_caller]
    pub fn each(self, x: Tensor<'g>, axis: impl Into<Axis>) -> Tensor<'g> {
        self.graph().new_each(x, axis)
    }

    /// State that starts as `first`, and is then what [`next`](Self::next) gave it in the iteration before.
    #[track_caller]
    pub fn carry(self, first: Tensor<'g>) -> Tensor<'g> {
        self.graph().new_carry(first)
    }

    /// The latest few values that [`next`](Self::next) gave it, along the first axis and oldest first: `.at(0, -2)` is
    /// the value from two iterations back. It starts as `first`.
    #[track_caller]
    pub fn history(self, first: Tensor<'g>) -> Tensor<'g> {
        self.graph().new_history(first)
    }

    /// Gives `state`, from [`carry`](Self::carry) or [`history`](Self::history), its value for the next iteration.
    #[track_caller]
    pub fn next(self, state: Tensor<'g>, value: Tensor<'g>) {
        self.graph().new_next(state, value)
    }

    /// The position of this iteration's slices, as an `I64` scalar. It counts up from 0, or down to 0 in reverse.
    #[track_caller]
    pub fn iteration(self) -> Tensor<'g> {
        self.graph().new_iteration()
    }

    /// A result for the body to return: `state` as it is after the last iteration.
    #[track_caller]
    pub fn last(self, state: Tensor<'g>) -> Tensor<'g> {
        self.graph().new_last(state)
    }

    /// A result for the body to return: `x` from every iteration, stacked along a new `axis` in the slices' order.
    #[track_caller]
    pub fn collect(self, x: Tensor<'g>, axis: impl Into<Axis>) -> Tensor<'g> {
        self.graph().new_collect(x, axis)
    }

    #[track_caller]
    fn graph(self) -> &'g Graph {
        if self.graph.state.borrow().open.last() != Some(&self.region) {
            let error = Error::new("a loop's step can be used only in that loop's own body");
            self.graph.fail(error.help("call it before the inner loop, which can then read the tensor"));
        }
        self.graph
    }

    /// Ends the body, and replaces its `results` by the loop's.
    #[track_caller]
    fn finish(self, how: Loop, results: &mut [Tensor<'g>]) {
        self.graph.close_region(results);
        let mut outside = self.graph.new_loop(self.region, how.trips, how.reverse, how.recompute).into_iter();
        results.fill_with(|| outside.next().unwrap_or(self.graph.placeholder()));
    }
}

impl<'g> Graph {
    /// A loop, whose `body` is built and compiled once. The body may read any tensor from outside. It returns an array
    /// or a vector of what [`Step::last`] and [`Step::collect`] gave it, and nothing else leaves it.
    ///
    /// ```
    /// # use symfuse_compiler::{dtype::DType::*, graph::{Graph, Loop}};
    /// let g = Graph::new();
    /// let rewards = g.input("rewards", F32, (g.size("batch"), g.size("time")));
    /// let [returns] = g.repeat(Loop::over_slices().reverse(true), |step| {
    ///     let later = step.carry(g.zeros(F32, [g.size("batch")]));
    ///     let now = step.each(rewards, 1) + 0.99 * later;
    ///     step.next(later, now);
    ///     [step.collect(now, 1)]
    /// });
    /// assert_eq!(returns.shape(), rewards.shape());
    /// ```
    #[track_caller]
    pub fn repeat<R: AsMut<[Tensor<'g>]>>(&'g self, how: impl Into<Loop>, body: impl FnOnce(Step<'g>) -> R) -> R {
        let step = Step { graph: self, region: self.open_region(&Loop) };
        let mut results = body(step);
        step.finish(how.into(), results.as_mut());
        results
    }

    /// The usual kind of loop, over the first axis of `inputs`. `body` takes the state and a slice of each input, and
    /// returns the next state and a slice of each result. The loop returns the last state and the stacked results.
    ///
    /// ```
    /// # use symfuse_compiler::{dtype::DType::*, graph::Graph};
    /// let g = Graph::new();
    /// let xs = g.input("xs", F32, (g.size("time"), 8));
    /// let ([last], [all]) = g.scan([g.zeros(F32, [8])], [xs], |[h], [x]| {
    ///     let h = (h + x).tanh();
    ///     ([h], [h])
    /// });
    /// assert_eq!((last.rank(), all.rank()), (1, 2));
    /// ```
    #[track_caller]
    pub fn scan<const S: usize, const I: usize, const R: usize>(
        &'g self,
        mut state: [Tensor<'g>; S],
        mut inputs: [Tensor<'g>; I],
        body: impl FnOnce([Tensor<'g>; S], [Tensor<'g>; I]) -> ([Tensor<'g>; S], [Tensor<'g>; R]),
    ) -> ([Tensor<'g>; S], [Tensor<'g>; R]) {
        // No closures here: they would hide the caller's line.
        let step = Step { graph: self, region: self.open_region(&Loop) };
        for first in &mut state {
            *first = step.carry(*first);
        }
        for input in &mut inputs {
            *input = step.each(*input, 0);
        }
        let (next, slices) = body(state, inputs);
        let mut results = Vec::new();
        for (now, next) in state.into_iter().zip(next) {
            step.next(now, next);
            results.push(step.last(now));
        }
        for slice in slices {
            results.push(step.collect(slice, 0));
        }
        step.finish(Loop::over_slices(), &mut results);
        (std::array::from_fn(|at| results[at]), std::array::from_fn(|at| results[S + at]))
    }

    /// For an expansion: the iteration number of each loop around it, outermost first, as `I64` scalars.
    pub(in crate::graph) fn iterations(&'g self) -> Result<Vec<Tensor<'g>>> {
        let open = self.state.borrow().open.clone();
        open.into_iter().filter(|&region| is_loop(self, region)).map(|region| iteration(self, region)).collect()
    }
}

fn is_loop(g: &Graph, region: RegionId) -> bool {
    g.state.borrow().regions[region.index()].owner.name == "Loop"
}

/// The body that `op` is in.
fn innermost(g: &Graph, op: &str) -> Result<RegionId> {
    let region = g.state.borrow().open.last().copied().filter(|&region| is_loop(g, region));
    region.ok_or_else(|| Error::new(format!("{op} has no meaning outside a loop")).help("put it in the body of a Loop"))
}

fn iteration(g: &Graph, region: RegionId) -> Result<Tensor<'_>> {
    match g.region(region).ports.iter().find(|port| port.link == Link::Iteration) {
        Some(port) => Ok(g.tensor_for(port.leaf)),
        None => g.add_port(region, Type { dtype: DType::I64, shape: Shape::default() }, Link::Iteration),
    }
}

/// The position and the link of the port that `state` is.
fn state_port(state: Tensor<'_>, region: RegionId) -> Result<(usize, Link)> {
    let leaf = state.graph.node_of(state.id)?;
    let ports = state.graph.region(region).ports;
    let at = ports.iter().position(|port| port.leaf == leaf && matches!(port.link, Link::Carry { .. }));
    at.map(|at| (at, ports[at].link)).ok_or_else(|| {
        let what = state.name().map_or("the tensor".into(), |name| format!("{name:?}"));
        Error::new(format!("{what} is not state of this loop")).help("give the `Carry` or the `History` itself")
    })
}

/// The results of a loop over `body`.
fn tie<'g>(g: &'g Graph, body: &Region, how: Loop) -> Result<Vec<Tensor<'g>>> {
    let blame = |port: &Port, error: Error| error.at(&g.state.borrow().core.origin(port.leaf).location);
    let first_sliced = body.ports.iter().find_map(|port| if let Link::Each(x) = port.link { Some(x) } else { None });
    let trips = how.trips.or_else(|| Some(g.tensor_for(first_sliced?).dim(0).into())).ok_or_else(|| {
        Error::new("nothing says how many times the loop runs").help("give it `trips`, or slice a tensor with `Each`")
    })?;
    g.require_at_most(&Size::ZERO, &trips, || Error::new(format!("a loop cannot run {trips} times")))?;

    // Each parameter with its argument, and each result, in the order that a core loop wants.
    let mut state = Vec::new();
    let mut sliced = Vec::new();
    let mut results = Vec::new();
    for port in &body.ports {
        match port.link {
            Link::Iteration => sliced.push((port.leaf, g.node_of(g.arange(&trips).id)?)),
            Link::Each(whole) => {
                let whole = g.tensor_for(whole);
                let shape = whole.extents();
                let error = || Error::new(format!("the loop runs {trips} times, but there are {} slices", shape[0]));
                let whole = whole.conform(&shape.with(0, trips.clone()), || blame(port, error()))?;
                sliced.push((port.leaf, g.node_of(whole.id)?));
            }
            Link::Carry { first, next, .. } => {
                let error = || Error::new("this state never gets a next value").help("give it one with `Next`");
                results.push(next.ok_or_else(|| blame(port, error()))?);
                state.push((port.leaf, first));
            }
            Link::Last(_) | Link::Collect(..) => {}
        }
    }
    // For each of the body's results, its part and the axis that it is stacked along.
    let mut exits = Vec::new();
    for &id in &body.results {
        let leaf = g.node_of(id)?;
        exits.push(match body.ports.iter().find(|port| port.leaf == leaf).map(|port| port.link) {
            Some(Link::Last(carry)) => (state.iter().take_while(|(leaf, _)| *leaf != carry).count(), 0),
            Some(Link::Collect(value, axis)) => {
                results.push(value);
                (results.len() - 1, axis)
            }
            _ => {
                let what = Tensor { graph: g, id }.name().map_or("a plain tensor".into(), |name| format!("{name:?}"));
                return Err(Error::new(format!("{what} cannot be a result of the loop"))
                    .help("`Last` gives the final value of state, and `Collect` stacks a value from every iteration"));
            }
        });
    }

    let first_reported = results.len();
    results.extend(g.state.borrow().core.outputs[body.outputs_before..].iter().map(|(_, node)| *node));

    let (leaves, mut args): (Vec<NodeId>, Vec<NodeId>) = state.iter().chain(&sliced).copied().unzip();
    let [before, inside] = [&args, &results].map(|roots| g.state.borrow().core.reachable(roots.iter().copied()));
    for port in &body.ports {
        if before[port.leaf.index()] {
            let error = Error::new("this value changes as the loop runs, so it cannot be sliced or start a state");
            return Err(blame(port, error.help("`Each`, `Carry` and `History` take what is known before the loop")));
        }
        if inside[port.leaf.index()] && !leaves.contains(&port.leaf) {
            let error = Error::new("this is a result of the loop, so it cannot be used inside the loop");
            return Err(blame(port, error.help("a `History` holds values from earlier iterations")));
        }
    }
    let (parts, iterations) = {
        let graph = &mut *g.state.borrow_mut();
        let reported = body.outputs_before;
        let (body, captures) = graph.core.outline(&leaves, &results)?;
        args.extend(captures);
        let Loop { reverse, recompute, .. } = how;
        let it = ir::Loop { trips, reverse, recompute, carried: state.len(), sliced: sliced.len(), body };
        let iterations = it.iterations();
        let origin = graph.origin();
        let parts = graph.core.builder(origin).tuple(Kind::Loop(it.into()), &args)?;
        graph.core.outputs[reported..]
            .iter_mut()
            .zip(&parts[first_reported..])
            .for_each(|((_, node), all)| *node = *all);
        (parts, iterations)
    };
    g.require_at_most(&iterations, &LOOP_STEPS.most.into(), || LOOP_STEPS.exceeded())?;
    let outside = |(part, axis): (usize, usize)| {
        let part = g.tensor_for(parts[part]);
        let mut axes = Vec::from_iter(0..part.rank());
        axes.iter_mut().take(axis + 1).enumerate().for_each(|(at, from)| *from = (at + 1) % (axis + 1));
        part.permute(axes)
    };
    Ok(exits.into_iter().map(outside).collect())
}
