//! Stage 2: algebra, in an e-graph.
//!
//! Rewriting finds a cheaper or a more stable way to compute the same results: `trace(A @ B)` becomes a sum of elementwise
//! products, and `log(1 + x)` becomes `log1p(x)`. A pass has three parts:
//!
//! 1. The `rewriter` copies the graph, folding constants and putting in stable forms. It then lets the wide `rules`
//!    propose other ways to compute whole stretches of it.
//! 2. The graph and the proposals go into an e-graph, which the small identities saturate.
//! 3. `extract` moves from the form that was written to a cheaper one, at the prices of `cost_analysis`.
//!
//! Passes repeat while they gain. All is bounded by counts and never by the clock, so a graph always gives the same result.

mod contraction;
pub(crate) mod cost_analysis;
mod extract;
mod hoist;
mod language;
mod regrouping;
mod rewriter;
mod rule;
mod rules;

use std::collections::{BTreeMap, BTreeSet};

use egg::{Id, Language};
pub use hoist::hoist_matmuls;

use self::language::{EGraph, Term, Typing};
use self::rewriter::Rewriter;
use self::rule::{Added, Rule};
use crate::cost::Costs;
use crate::error::Result;
use crate::ir::{Casts, Core, NodeId, OriginId};

const MAX_PASSES: usize = 6;
const MAX_ROUNDS: usize = 8;
/// No pass starts once the earlier ones have read this many nodes between them.
const MAX_NODES_READ: usize = 100_000;
/// The identities may add this many terms, and as many again as the graph had.
const EXTRA_TERMS: usize = 20_000;

/// The rules that shaped a graph, by name.
pub type Rewrites = BTreeMap<&'static str, Benefit>;

/// What a rule did for a graph.
#[derive(Clone, Debug, Default)]
pub struct Benefit {
    /// In how many places it was used.
    pub count: usize,
    /// The seconds that it takes off a run, by the cost model.
    pub seconds: f64,
    /// For an operation whose nodes now do the work of others too, those others.
    pub absorbed: BTreeMap<OriginId, BTreeSet<OriginId>>,
}

fn note(rewrites: &mut Rewrites, rule: &'static str, seconds: f64) {
    let benefit = rewrites.entry(rule).or_default();
    benefit.count += 1;
    benefit.seconds += seconds;
}

/// Each rule's name, and whether `strict` allows it.
pub fn rule_names() -> impl Iterator<Item = (&'static str, bool)> {
    rules::all().iter().map(|rule| (rule.name, rule.exact))
}

/// A rule's discovery that a class can be computed in another way.
struct Finding {
    rule: &'static str,
    class: Id,
    witness: Option<Witness>,
    /// If there is no witness, the class turned out to be one that existed, and this is what its own term cost.
    spared: f64,
    absorbed: Vec<[OriginId; 2]>,
}

/// A new term whose choice shows that a rule was used.
struct Witness {
    class: Id,
    term: Term,
}

/// The result of one pass.
struct Pass {
    core: Core,
    /// Whether the e-graph had a part in it, so that another pass may find more.
    has_moved: bool,
}

/// A graph and its proposals, in an e-graph.
struct Loaded {
    /// The class of each node.
    classes: Vec<Id>,
    findings: Vec<Finding>,
}

/// The cheapest form of `core` and its loops that the rules lead to. Under `strict`, only exact rules are used.
pub fn rewrite(core: &Core, costs: Costs<'_>, rewrites: &mut Rewrites) -> Result<Core> {
    let is_early = core.has_derivatives();
    let rules = rules::all().iter().filter(|rule| (rule.exact || !costs.options.strict) && !(rule.is_late && is_early));
    passes(core, costs, &rules.collect::<Vec<_>>(), rewrites)
}

fn passes(core: &Core, costs: Costs<'_>, rules: &[&Rule], rewrites: &mut Rewrites) -> Result<Core> {
    let mut last = pass(core, costs, rules, rewrites)?;
    for done in 1..MAX_PASSES {
        if !last.has_moved || done * core.nodes().len() > MAX_NODES_READ {
            break;
        }
        last = pass(&last.core, costs, rules, rewrites)?;
    }
    last.core.map_bodies(|body| passes(body, costs, rules, rewrites))
}

/// `core` with the one identity that the pattern `from` equals `to`, true or not. It shows what the tests catch.
pub fn rewrite_by(core: &Core, costs: Costs<'_>, from: &str, to: &str) -> Result<Core> {
    Ok(pass(core, costs, &[&rule::rule("given", from, to)], &mut Rewrites::new())?.core)
}

/// Finds a better form of `core`, if there is one.
fn pass(core: &Core, costs: Costs<'_>, rules: &[&Rule], rewrites: &mut Rewrites) -> Result<Pass> {
    let rewriter = Rewriter::new(core, costs, rules, rewrites)?;
    let mut egraph = EGraph::new(Typing::new(rewriter.cost_analysis.clone()));
    let Loaded { classes, mut findings } = load(&mut egraph, &rewriter);
    findings.extend(saturate(&mut egraph, rules, costs));

    let class = |node: NodeId| egraph.find(classes[node.index()]);
    let written: Vec<_> = rewriter.written.iter().map(|&node| (class(node), &rewriter[node])).collect();
    let written = written.iter().map(|(id, it)| (*id, Term::new(&it.kind, it.args.iter().map(|&arg| class(arg)))));
    let mut choice = extract::Choice::best(&egraph, written.collect(), rewriter.core.results().map(class), costs);
    let is_chosen = |Witness { class, term }: &Witness| {
        choice.term(egraph.find(*class)) == Some(&term.clone().map_children(|arg| egraph.find(arg)))
    };
    findings.retain(|it| it.witness.as_ref().map_or(choice.term(egraph.find(it.class)).is_some(), is_chosen));
    choice.pass_savings_on(&findings.iter().map(|it| egraph.find(it.class)).collect());
    for Finding { rule, class, witness, spared, absorbed } in &findings {
        note(rewrites, rule, if witness.is_some() { choice.take_saving(egraph.find(*class)) } else { *spared });
        for &[kept, gone] in absorbed {
            rewrites.entry(rule).or_default().absorbed.entry(kept).or_default().insert(gone);
        }
    }
    Ok(Pass { core: choice.to_core(&rewriter.core, class)?, has_moved: !findings.is_empty() })
}

/// Adds the written nodes and the proposals to `egraph`.
fn load(egraph: &mut EGraph, rewriter: &Rewriter<'_>) -> Loaded {
    let core = &rewriter.core;
    let proposed = rewriter.proposals.iter().flat_map(|proposal| [proposal.old, proposal.new]);
    let is_written = core.reachable(core.results());
    let is_wanted = core.reachable(proposed);
    let others = core.ids().filter(|id| is_wanted[id.index()] && !is_written[id.index()]);
    let mut classes = vec![Id::from(0); is_written.len()];
    let term =
        |classes: &[Id], id: NodeId| Term::new(&core[id].kind, core[id].args.iter().map(|it| classes[it.index()]));
    for id in rewriter.written.iter().copied().chain(others) {
        egraph.analysis.origin = core[id].origin;
        classes[id.index()] = egraph.add(term(&classes, id));
    }
    let mut findings = Vec::new();
    for &rewriter::Proposal { rule, old, new, ref absorbed } in &rewriter.proposals {
        if egraph.union(classes[old.index()], classes[new.index()]) {
            // The views on top may merge with others.
            let witness = rewriter.layers(new, Casts::None).take_while(|node| !is_written[node.index()]).last();
            let witness = witness.map(|node| Witness { class: classes[node.index()], term: term(&classes, node) });
            findings.push(Finding {
                rule,
                class: classes[old.index()],
                witness,
                spared: rewriter.price(old),
                absorbed: absorbed.clone(),
            });
        }
    }
    egraph.rebuild();
    Loaded { classes, findings }
}

/// Applies the identities until they find nothing new or the budget is spent.
fn saturate(egraph: &mut EGraph, rules: &[&Rule], costs: Costs<'_>) -> Vec<Finding> {
    let limit = 2 * egraph.total_size() + EXTRA_TERMS;
    let mut findings = Vec::new();
    for _ in 0..MAX_ROUNDS {
        let known = findings.len();
        let matches: Vec<_> =
            rules.iter().flat_map(|rule| rule.search(egraph).into_iter().map(move |found| (rule, found))).collect();
        for (rule, found) in matches {
            if egraph.total_size() > limit {
                break;
            }
            let spared = egraph[found.class].nodes[0].price(egraph, found.class, costs);
            if let Some(Added { class: equal, term }) = found.build(egraph)
                && egraph.union(found.class, equal)
            {
                let witness = term.map(|term| Witness { class: found.class, term });
                findings.push(Finding { rule: rule.name, class: found.class, witness, spared, absorbed: Vec::new() });
            }
        }
        egraph.rebuild();
        if findings.len() == known {
            break;
        }
    }
    findings
}
