//! The graph as the wide rules see it: plain nodes with known users, beside which they build other forms.
//!
//! For `(A @ B) @ x`, a rule adds the nodes of `A @ (B @ x)` and proposes the last in the place of the written one. Both
//! stay in the graph until extraction has chosen.

mod build;

use std::collections::HashSet;
use std::ops::Deref;

use super::cost_analysis::{CostAnalysis, CostInfo, price};
use super::regrouping::Regrouping;
use super::rule::Rule;
use super::{Rewrites, note};
use crate::cost::Costs;
use crate::error::Result;
use crate::ir::{Core, Kind, Node, NodeId, OriginId, Users};
use crate::scalar::Func;

/// The rules may add this many nodes, and as many again as the graph had.
const EXTRA_NODES: usize = 20_000;
/// How many nodes apart two proposals can be and still be likely to overlap.
const NEAR: usize = 8;

/// A rule's claim that `new` equals `old`.
pub struct Proposal {
    pub rule: &'static str,
    pub old: NodeId,
    pub new: NodeId,
    /// Pairs of operations, of which the first would do the work of the second.
    pub absorbed: Vec<[OriginId; 2]>,
}

/// A graph, and the nodes of the forms that have been proposed for parts of it.
pub struct Rewriter<'a> {
    pub core: Core,
    pub costs: Costs<'a>,
    pub regrouping: Regrouping,
    pub cost_analysis: CostAnalysis,
    /// The nodes that the results depend on, in order.
    pub written: Vec<NodeId>,
    pub proposals: Vec<Proposal>,
    /// Whether the graph has yet to be differentiated, after which it is rewritten again.
    pub awaits_derivatives: bool,
    /// The nodes that proposals are for.
    contested: HashSet<NodeId>,
    cost_infos: Vec<CostInfo>,
    /// The uses of the written nodes.
    users: Users,
    /// Each copied node, with each function that the graph applies to it.
    applied: HashSet<(NodeId, Func)>,
    limit: usize,
    /// The rule at work.
    rule: &'static str,
    /// The operation that it is rewriting.
    pub origin: OriginId,
}

impl<'a> Rewriter<'a> {
    /// Copies `core`, making the replacements that `rules` call for on the way, and gathers their proposals.
    pub fn new(core: &Core, costs: Costs<'a>, rules: &[&Rule], rewrites: &mut Rewrites) -> Result<Rewriter<'a>> {
        let mut rewriter = Rewriter {
            core: core.emptied(),
            costs,
            regrouping: Regrouping::of(costs.options),
            cost_analysis: CostAnalysis::new(&core.interface, costs),
            written: Vec::new(),
            proposals: Vec::new(),
            awaits_derivatives: core.has_derivatives(),
            contested: HashSet::new(),
            cost_infos: Vec::new(),
            users: Users::default(),
            applied: HashSet::new(),
            limit: 0,
            rule: "",
            origin: OriginId::new(0),
        };
        rewriter.copy(core, rules, rewrites)?;
        rewriter.written = rewriter.core.live().collect();
        rewriter.users = rewriter.core.users();
        rewriter.limit = 2 * rewriter.core.nodes().len() + EXTRA_NODES;
        let proposers: Vec<_> = rules.iter().filter_map(|rule| Some((rule.name, rule.proposer()?))).collect();
        for node in rewriter.written.clone().into_iter().rev() {
            for &(name, propose) in &proposers {
                if rewriter.has_room() {
                    rewriter.rule = name;
                    rewriter.origin = rewriter[node].origin;
                    propose(&mut rewriter, node);
                }
            }
        }
        Ok(rewriter)
    }

    fn copy(&mut self, core: &Core, rules: &[&Rule], rewrites: &mut Rewrites) -> Result<()> {
        let replacers: Vec<_> = rules.iter().filter_map(|rule| Some((rule.name, rule.replacer()?))).collect();
        let mut moved = vec![NodeId::new(0); core.nodes().len()];
        let mut applied = vec![Vec::new(); core.nodes().len()];
        for id in core.live() {
            if let Kind::Map(func) = core[id].kind {
                core[id].args.iter().for_each(|arg| applied[arg.index()].push(func));
            }
        }
        for id in core.live() {
            let Node { kind, args, origin, .. } = &core[id];
            let args: Vec<_> = args.iter().map(|arg| moved[arg.index()]).collect();
            let mut node = self.core.add(kind.clone(), &args, *origin)?;
            self.analyse_new_nodes();
            self.origin = *origin;
            for &(name, replace) in &replacers {
                if let Some(new) = replace(self, node).filter(|&new| new != node && self[new].ty == self[node].ty) {
                    note(rewrites, name, if self[new].args.is_empty() { self.price(node) } else { 0.0 });
                    node = new;
                }
            }
            moved[id.index()] = node;
            self.applied.extend(applied[id.index()].iter().map(|&func| (node, func)));
        }
        self.core.adopt_results(core, |node| moved[node.index()]);
        Ok(())
    }

    fn analyse_new_nodes(&mut self) {
        for node in &self.core.nodes()[self.cost_infos.len()..] {
            let args: Vec<_> = node.args.iter().map(|arg| self.cost_infos[arg.index()]).collect();
            self.cost_infos.push(self.cost_analysis.cost_info(&node.kind, &node.ty, &args));
        }
    }

    /// Whether the budget allows more nodes.
    pub fn has_room(&self) -> bool {
        self.core.nodes().len() < self.limit
    }

    /// Offers `new` in the place of `old`.
    pub fn propose(&mut self, old: NodeId, new: NodeId) -> Option<()> {
        (old != new && self[old].ty == self[new].ty).then_some(())?;
        self.contested.insert(old);
        self.proposals.push(Proposal { rule: self.rule, old, new, absorbed: Vec::new() });
        Some(())
    }

    /// Whether there is a proposal for `node`, or for something near that it alone leads to. The rules see a node's users
    /// before the node itself.
    pub fn is_contested(&self, node: NodeId) -> bool {
        let onward = std::iter::successors(Some(node), |&node| self.successor(node));
        onward.take(NEAR).any(|node| self.contested.contains(&node))
    }

    /// The one user of `node`.
    pub fn successor(&self, node: NodeId) -> Option<NodeId> {
        self.users.only(node)
    }

    pub fn cost_info(&self, node: NodeId) -> CostInfo {
        self.cost_infos[node.index()]
    }

    /// The seconds that `node` adds to a run.
    pub fn price(&self, node: NodeId) -> f64 {
        let args: Vec<_> = self[node].args.iter().map(|&arg| self.cost_info(arg)).collect();
        price(&self[node].kind, &self.cost_info(node), &args, self.costs)
    }

    /// The written nodes that use `node`.
    pub fn users(&self, node: NodeId) -> &[NodeId] {
        self.users.of(node)
    }

    /// Whether `node` is an operand of a `func`. Unlike its users, that is known while replacements are being made.
    pub fn feeds(&self, node: NodeId, func: Func) -> bool {
        self.applied.contains(&(node, func))
    }

    pub fn is_result(&self, node: NodeId) -> bool {
        self.users.is_result(node)
    }

    /// Whether the graph has more than one use for `node`.
    pub fn is_shared(&self, node: NodeId) -> bool {
        self.users.count(node) > 1
    }
}

impl Deref for Rewriter<'_> {
    type Target = Core;

    fn deref(&self) -> &Core {
        &self.core
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dtype::DType;
    use crate::graph::Graph;
    use crate::options::Options;
    use crate::size::Sizes;
    use crate::target::Target;

    /// The nodes that are written, and those that the rules add, for the gradient of a weight that is used `uses` times.
    fn nodes(uses: usize, reassociate: bool) -> [usize; 2] {
        let g = Graph::new();
        let w = g.input("w", DType::F32, [32, 32]);
        let mut states = vec![g.input("x", DType::F32, [64, 32])];
        (0..uses).for_each(|at| states.push(states[at].matmul(w).tanh()));
        let mut cotangent = states[uses];
        let mut gradient = w;
        for at in (0..uses).rev() {
            cotangent *= (1.0 - states[at + 1]) * (states[at + 1] + 1.0);
            gradient += states[at].t().matmul(cotangent);
            cotangent = cotangent.matmul(w.t());
        }
        g.output("gradient", gradient);

        let options = Options { reassociate, ..Options::default() };
        let costs = Costs { target: &Target::typical(90).unwrap(), sizes: &Sizes::new(), options: &options };
        let rules = Vec::from_iter(crate::rewrite::rules::all());
        let rewriter = Rewriter::new(&g.core().unwrap(), costs, &rules, &mut Rewrites::new()).unwrap();
        [rewriter.written.len(), rewriter.core.nodes().len() - rewriter.written.len()]
    }

    #[test]
    fn proposals_are_linear_in_the_uses_of_a_weight() {
        for reassociate in [false, true] {
            for uses in [30, 300] {
                let [written, added] = nodes(uses, reassociate);
                assert!(added <= written, "{added} nodes were added to {written}");
            }
        }
    }
}
