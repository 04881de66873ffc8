//! What each multiplication of a contraction's factors costs, for the search that orders them.

use super::{Contraction, Vars, vars};
use crate::contraction_path::{Labels, Partial, Path, Problem, Subset};
use crate::rewrite::cost_analysis::{Known, ONCE, Supply};
use crate::rewrite::rewriter::Rewriter;

/// The multiply-adds that an element of an intermediate result counts for, which settles ties in favour of small ones.
const STORING: f64 = 0.01;
/// A matmul spelled by broadcasting is left as a reduction unless each element is used this often.
const MIN_REUSE: f64 = 4.0;
/// There is a search for nearly every matmul of a graph, so it is kept small: every order of any 8 factors, or of a chain.
const MAX_SUBSETS: usize = 1 << 8;

/// A way to compute a contraction.
pub struct Order {
    pub(super) path: Path,
    /// For each pair of the path, whether it is a matmul, rather than a multiplication and perhaps a sum.
    pub(super) is_matmul: Vec<bool>,
    /// Its multiply-adds.
    pub cost: f64,
}

struct Pricing<'a> {
    problem: Problem<'a>,
    had_matmul: bool,
    /// The factors that are known before a run.
    early: Subset,
    /// The factors that are in memory, and that no other kernel could have shared a read of.
    at_hand: Subset,
}

impl Order {
    pub(super) fn best(contraction: &Contraction, rw: &Rewriter<'_>) -> Order {
        let operands: Vec<Labels> = contraction.factors.iter().map(|factor| vars(&factor.at).into()).collect();
        let extents: Vec<_> = contraction.extents.iter().map(|extent| rw.costs.count(extent)).collect();
        let problem = Problem {
            operands: &operands,
            result: Vars::into(!contraction.summed),
            extents: &extents,
            tries_outer_products: false,
            max_subsets: MAX_SUBSETS,
        };
        let mut pricing = Pricing { problem, had_matmul: contraction.had_matmul, early: 0, at_hand: 0 };
        for (position, factor) in contraction.factors.iter().enumerate() {
            let cost_info = rw.cost_info(factor.at.node);
            pricing.early |= Subset::from(cost_info.known != Known::Late) << position;
            pricing.at_hand |= Subset::from(cost_info.supply == Supply::Stored && !factor.is_shared) << position;
        }

        let path = pricing.problem.path(&|pair, kept| pricing.cost(pair, kept));
        let products = path.pairs.iter().zip(&path.partials[operands.len()..]);
        let is_matmul = products.map(|(pair, it)| pricing.is_matmul(pair.map(|at| path.partials[at]), it.labels));
        // A factor is first summed over the variables that it alone has.
        let summed_alone = operands.iter().zip(&path.partials).filter(|(own, leaf)| **own != leaf.labels);
        let first_sums: f64 = summed_alone.map(|(own, _)| pricing.problem.elements(*own)).sum();
        Order { is_matmul: is_matmul.collect(), cost: first_sums + path.cost, path }
    }
}

impl Pricing<'_> {
    fn cost(&self, [a, b]: [Partial; 2], kept: Labels) -> f64 {
        let is_reduction = a.labels | b.labels != kept && !self.is_matmul([a, b], kept);
        let work = self.problem.elements(a.labels | b.labels) * if is_reduction { 2.0 } else { 1.0 };
        let share = if (a.members | b.members) & !self.early == 0 { ONCE } else { 1.0 };
        (work + self.problem.elements(kept) * STORING) * share
    }

    fn is_matmul(&self, [a, b]: [Partial; 2], kept: Labels) -> bool {
        let rows = self.problem.elements(a.labels & !b.labels);
        let columns = self.problem.elements(b.labels & !a.labels);
        let larger = if rows > columns { a.members } else { b.members };
        let is_at_hand = larger.is_power_of_two() && larger & self.at_hand != 0;
        a.labels | b.labels != kept
            && rows.max(columns) > 1.0
            && (self.had_matmul || rows.min(columns) >= MIN_REUSE || is_at_hand)
    }
}
