//! Chooses one term for each class, counting a shared class once.
//!
//! egg's own extractor prices trees, and so overprices a residual network thousands of times. This one starts from
//! the user's program and makes only moves that lower the cost of the whole graph, which it keeps by counting
//! references. A move changes one class's term, or those of a group: all the users of a class leave it together, or
//! all that could use a class join it together.
//!
//! For example, with `(A @ B) @ x` and `(A @ B) @ y`, neither gains by regrouping while the other keeps `A @ B` alive.
//! Both do if they leave it together.

use std::collections::{BTreeMap, BTreeSet};

use egg::{Id, Language};

use super::language::{EGraph, Term};
use crate::cost::Costs;
use crate::error::Result;
use crate::ir::{Core, Kind, NodeId};

const MAX_SWEEPS: usize = 16;
/// Costs are whole femtoseconds, so that undoing a move restores the total exactly.
const TICKS_PER_SECOND: f64 = 1e15;

#[derive(Clone, Default)]
struct Class {
    /// The cost of each of its terms, arguments aside.
    costs: Vec<i128>,
    /// The position of the chosen term.
    chosen: usize,
    /// How many live classes and results use it.
    references: usize,
    /// No class has a lower rank than one that its chosen term uses, which bounds the search for a cycle.
    rank: usize,
    /// What the moves that changed its term have saved.
    saved: i128,
}

pub struct Choice<'a> {
    egraph: &'a EGraph,
    classes: Vec<Class>,
    /// The classes of the user's program in its order, each with the arguments that it was written with.
    written: Vec<(Id, Vec<Id>)>,
    total: i128,
}

impl<'a> Choice<'a> {
    /// The best choice found, where `written` has the class and the term of each node of the user's program.
    pub fn best(
        egraph: &'a EGraph,
        written: Vec<(Id, Term)>,
        results: impl Iterator<Item = Id>,
        costs: Costs<'_>,
    ) -> Choice<'a> {
        let mut choice = Choice::original(egraph, written, costs);
        results.for_each(|class| choice.refer(class, true));
        for _ in 0..MAX_SWEEPS {
            let before = choice.total;
            choice.move_singly();
            choice.leave_together();
            choice.join_together();
            if choice.total == before {
                break;
            }
        }
        choice
    }

    /// Credits what was saved on a class that has since gone to the one that it led to, unless it is among `claimed`.
    pub fn pass_savings_on(&mut self, claimed: &BTreeSet<Id>) {
        for (class, args) in &self.written {
            for &arg in args.iter().filter(|arg| !claimed.contains(arg)) {
                if self.classes[usize::from(arg)].references == 0 {
                    self.classes[usize::from(*class)].saved +=
                        std::mem::take(&mut self.classes[usize::from(arg)].saved);
                }
            }
        }
    }

    /// The seconds that changing the term of `class` has saved. They are told only once.
    pub fn take_saving(&mut self, class: Id) -> f64 {
        std::mem::take(&mut self.at_mut(class).saved) as f64 / TICKS_PER_SECOND
    }

    /// The term chosen for `class`, if the result uses the class.
    pub fn term(&self, class: Id) -> Option<&'a Term> {
        (self.at(class).references > 0).then(|| self.chosen(class))
    }

    fn at(&self, class: Id) -> &Class {
        &self.classes[usize::from(class)]
    }

    fn at_mut(&mut self, class: Id) -> &mut Class {
        &mut self.classes[usize::from(class)]
    }

    fn chosen(&self, class: Id) -> &'a Term {
        &self.egraph[class].nodes[self.at(class).chosen]
    }

    /// The user's own term for each class that has one, and the cheapest way down to those for each that does not.
    fn original(egraph: &'a EGraph, written: Vec<(Id, Term)>, costs: Costs<'_>) -> Choice<'a> {
        let classes = vec![Class::default(); egraph.nodes().len()];
        let mut choice = Choice { egraph, classes, written: Vec::new(), total: 0 };
        for class in egraph.classes() {
            choice.at_mut(class.id).costs =
                class.nodes.iter().map(|term| cost(egraph, class.id, term, costs)).collect();
        }
        // What a class adds to the user's program.
        let mut extra: BTreeMap<Id, i128> = BTreeMap::new();
        for (rank, (class, term)) in written.into_iter().enumerate() {
            if extra.insert(class, 0).is_none() {
                choice.at_mut(class).chosen = egraph[class].nodes.iter().position(|other| *other == term).unwrap_or(0);
                choice.at_mut(class).rank = rank;
                choice.written.push((class, term.args));
            }
        }
        let added: Vec<_> = egraph.classes().filter(|class| !extra.contains_key(&class.id)).collect();
        added.iter().for_each(|class| choice.at_mut(class.id).rank = usize::MAX);
        let mut improved = true;
        while std::mem::take(&mut improved) {
            for (class, (at, term)) in
                added.iter().flat_map(|class| class.nodes.iter().enumerate().map(|term| (class.id, term)))
            {
                let own = choice.at(class).costs[at];
                let price = term.args.iter().try_fold(own, |sum, arg| Some(sum.saturating_add(*extra.get(arg)?)));
                if let Some(price) = price.filter(|price| extra.get(&class).is_none_or(|best| price < best)) {
                    extra.insert(class, price);
                    choice.at_mut(class).chosen = at;
                    improved = true;
                }
            }
        }
        choice
    }

    /// Adds a reference to `class` or drops one, bringing to life or killing whatever depends on that.
    fn refer(&mut self, class: Id, add: bool) {
        let mut pending = vec![class];
        while let Some(class) = pending.pop() {
            let state = self.at_mut(class);
            state.references = if add { state.references + 1 } else { state.references - 1 };
            if state.references == usize::from(add) {
                let cost = state.costs[state.chosen];
                self.total += if add { cost } else { -cost };
                pending.extend(&self.chosen(class).args);
            }
        }
    }

    /// Chooses the term at `position` for `class`, unless that would close a cycle. Returns the old position.
    fn switch(&mut self, class: Id, position: usize) -> Option<usize> {
        let rank = self.at(class).rank;
        let term = &self.egraph[class].nodes[position];
        let mut above = BTreeSet::new();
        let mut pending = term.args.clone();
        while let Some(next) = pending.pop() {
            if next == class {
                return None;
            }
            if self.at(next).rank >= rank && above.insert(next) {
                pending.extend(&self.chosen(next).args);
            }
        }
        above.into_iter().for_each(|below| self.at_mut(below).rank = rank);

        let old = self.chosen(class);
        let was = std::mem::replace(&mut self.at_mut(class).chosen, position);
        if self.at(class).references > 0 {
            self.total += self.at(class).costs[position] - self.at(class).costs[was];
            term.args.iter().for_each(|&arg| self.refer(arg, true));
            old.args.iter().for_each(|&arg| self.refer(arg, false));
        }
        Some(was)
    }

    /// Switches `class` to the best of its terms that are `allowed`, even if that is worse than its present one.
    fn switch_to_best(&mut self, class: Id, allowed: impl Fn(&Term) -> bool) -> Option<usize> {
        let mut best = None;
        let present = self.at(class).chosen;
        for (position, _) in self.egraph[class].nodes.iter().enumerate().filter(|(_, term)| allowed(term)) {
            if let Some(was) = self.switch(class, position) {
                best = best.into_iter().chain([(self.total, position != present, position)]).min();
                self.switch(class, was);
            }
        }
        self.switch(class, best?.2)
    }

    fn live_with_choices(&self) -> Vec<Id> {
        let classes = self.egraph.classes().filter(|class| class.nodes.len() > 1 && self.at(class.id).references > 0);
        let mut classes: Vec<_> = classes.map(|class| class.id).collect();
        classes.sort_by_key(|&class| self.at(class).rank);
        classes
    }

    /// Tries each class in turn, and then the new ones that a move has led to.
    fn move_singly(&mut self) {
        let mut pending: Vec<_> = self.live_with_choices().into_iter().rev().collect();
        while let Some(class) = pending.pop() {
            let before = self.total;
            if self.at(class).references > 0 && self.switch_to_best(class, |_| true).is_some() && self.total < before {
                self.at_mut(class).saved += before - self.total;
                let args = &self.chosen(class).args;
                pending.extend(args.iter().flat_map(|&arg| self.chosen(arg).args.iter().copied().chain([arg])));
            }
        }
    }

    /// Finds the savings that appear only when the last user of something lets go of it.
    fn leave_together(&mut self) {
        let mut users: BTreeMap<Id, Vec<Id>> = BTreeMap::new();
        for class in self.live_with_choices() {
            self.chosen(class).for_each(|arg| users.entry(arg).or_default().push(class));
        }
        // What is read through views is let go of only when they are.
        let mut through: BTreeMap<Id, Vec<Id>> = BTreeMap::new();
        for (&view, users) in users.iter().filter(|(class, _)| matches!(self.chosen(**class).kind, Kind::View(_))) {
            through.entry(self.chosen(view).args[0]).or_default().extend(users);
        }
        through.into_iter().for_each(|(shared, more)| users.entry(shared).or_default().extend(more));
        for (shared, users) in users {
            if users.len() >= self.at(shared).references.max(2) && self.at(shared).references > 0 {
                let is_view = |term: &Term| matches!(term.kind, Kind::View(_)) && term.args[0] == shared;
                let egraph = self.egraph;
                let needs = |arg: &Id| *arg == shared || egraph[*arg].nodes.iter().all(is_view);
                self.move_group(users, |term| !term.args.iter().any(needs));
            }
        }
    }

    /// Finds the savings that appear only when several share the cost of something new.
    fn join_together(&mut self) {
        let mut takers: BTreeMap<Id, Vec<Id>> = BTreeMap::new();
        for class in self.live_with_choices() {
            let args = self.egraph[class].nodes.iter().flat_map(|term| &term.args);
            args.filter(|&&arg| self.at(arg).references == 0)
                .for_each(|&arg| takers.entry(arg).or_default().push(class));
        }
        for (shared, takers) in takers.into_iter().filter(|(_, takers)| takers.len() > 1) {
            self.move_group(takers, |term| term.args.contains(&shared));
        }
    }

    /// Switches each of `group` to its best term that is `allowed`, if that pays on the whole.
    fn move_group(&mut self, mut group: Vec<Id>, allowed: impl Fn(&Term) -> bool) {
        group.sort();
        group.dedup();
        let before = self.total;
        let switch = |class: Id| Some((class, self.switch_to_best(class, &allowed)?));
        let moved: Vec<_> = group.into_iter().filter_map(switch).collect();
        let share = (before - self.total) / moved.len().max(1) as i128;
        if self.total < before {
            moved.into_iter().for_each(|(class, _)| self.at_mut(class).saved += share);
        } else {
            for (class, was) in moved.into_iter().rev() {
                self.switch(class, was);
            }
        }
    }

    /// The chosen terms as a graph, as near to the order of `old` as they can be.
    pub fn to_core(&self, old: &Core, class: impl Fn(NodeId) -> Id) -> Result<Core> {
        let mut core = old.emptied();
        let mut built: Vec<Option<NodeId>> = vec![None; self.classes.len()];
        let live = self.written.iter().map(|(class, _)| *class).filter(|&class| self.at(class).references > 0);
        let mut pending: Vec<_> = live.rev().collect();
        while let Some(&class) = pending.last() {
            let term = self.chosen(class);
            match term.args.iter().map(|&arg| built[usize::from(arg)]).collect::<Option<Vec<_>>>() {
                Some(args) => {
                    built[usize::from(class)] =
                        Some(core.add(term.kind.clone(), &args, self.egraph[class].data.origin)?);
                    pending.pop();
                }
                None => pending.extend(term.args.iter().rev().filter(|&&arg| built[usize::from(arg)].is_none())),
            }
        }
        let moved = |node: NodeId| built[usize::from(class(node))];
        core.adopt_results(old, |node| moved(node).expect("results are live"));
        Ok(core)
    }
}

/// What `term` costs by itself. Nothing is free, so the smaller of two otherwise equal graphs wins.
fn cost(egraph: &EGraph, class: Id, term: &Term, costs: Costs<'_>) -> i128 {
    1 + i128::from(!term.is_leaf()) + (term.price(egraph, class, costs) * TICKS_PER_SECOND).min(1e30) as i128
}
