//! Factorisation and substitution on generated kernels, a panel of columns at a time.
//!
//! A matrix that is one panel wide takes one launch. In a wider one, each panel is then eliminated from the rest by a
//! product that the whole GPU shares. The panels differ only in an argument, so their kernels are compiled once.

use super::matrices::Matrices;
use super::{Problem, THREADS};
use crate::ir::{Triangle, Type};
use crate::lower::Place;
use crate::schedule::{Builder, fills};
use crate::size::{Size, Sizes};

const WIDTH: u32 = 32;
/// The kernels' name for the first column of their panel.
const START: &str = "#start";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    count: u64,
    /// The threads that factor one panel of one matrix.
    team: u32,
}

pub fn choose(n: f64) -> Variant {
    let team = match n as u64 {
        ..=4 => 1,
        5..=12 => 8,
        13..=96 => 32,
        _ => THREADS,
    };
    Variant { count: (n as u64).div_ceil(WIDTH.into()), team }
}

/// The columns from `start` to `end`, which are polynomials of [`START`] unless there is only one panel.
struct Panel {
    start: Size,
    end: Size,
    first_column: u64,
    is_last: bool,
}

impl Variant {
    fn panels(self, n: Size) -> impl Iterator<Item = Panel> {
        let start = if self.count == 1 { Size::ZERO } else { Size::symbol(START) };
        let end = if self.count == 1 { n } else { (&start + WIDTH).minimum(&n) };
        (0..self.count).map(move |at| Panel {
            start: start.clone(),
            end: end.clone(),
            first_column: at * u64::from(WIDTH),
            is_last: at + 1 == self.count,
        })
    }
}

/// Overwrites `a` with its Cholesky factor or, if there is a place for its `swaps`, with its LU factors.
pub fn factor(problem: &mut Problem<'_>, variant: Variant, a: &Matrices, swaps: Option<&(Place, Type)>) {
    let n = problem.n.clone();
    for panel in variant.panels(n.clone()) {
        let (Panel { start, end, .. }, mut builder) = (&panel, panel.builder(problem));
        // Only the search for a pivot needs one team to see a whole column.
        let (rows, team) = if swaps.is_some() { (&n, variant.team) } else { (end, variant.team.min(WIDTH)) };
        let teams = THREADS / team;
        let fills = fills! {
            start, end, rows, team, teams,
            batch: &problem.batch,
            matrices: Matrices::named(&mut builder, [("a", a)]),
            swaps: swaps.map(|(place, ty)| builder.writes(*place, ty)),
        };
        problem.launch(builder, "linalg/factor", fills, problem.batch.ceil_div(&teams.into()), THREADS);
        if panel.is_last {
            break;
        }
        let (below, left) = (a.corner(end, start), &n - end);
        let beside = if swaps.is_some() { a.corner(start, end) } else { below.clone().transposed() };
        panel.substitute(problem, [&a.corner(start, start), &beside], swaps.is_some(), &left);
        // Transposed, since the elements of a column are adjacent.
        let [beside, below, rest] = [beside, below, a.corner(end, end)].map(Matrices::transposed);
        panel.eliminate(problem, [&beside, &below, &rest], &left, swaps.is_none());
    }
}

/// Overwrites `x` with the solution for `triangle` of `a`.
pub fn solve(problem: &mut Problem<'_>, variant: Variant, triangle: Triangle, mut a: Matrices, mut x: Matrices) {
    let (n, k) = (problem.n.clone(), problem.k.clone());
    // An upper triangle is a lower one with its rows and columns in reverse.
    if !triangle.lower {
        (a, x) = (a.upside_down(&n).transposed().upside_down(&n).transposed(), x.upside_down(&n));
    }
    for panel in variant.panels(n) {
        let Panel { start, end, .. } = &panel;
        let [solved, rest] = [start, end].map(|row| x.corner(row, &Size::ZERO));
        panel.substitute(problem, [&a.corner(start, start), &solved], triangle.unit, &k);
        if !panel.is_last {
            panel.eliminate(problem, [&a.corner(end, start), &solved, &rest], &k, false);
        }
    }
}

impl Panel {
    /// Solves the panel's own lower triangle of `a` for the `columns` columns of `x`.
    fn substitute(&self, problem: &mut Problem<'_>, [a, x]: [&Matrices; 2], unit: bool, columns: &Size) {
        let (mut builder, count) = (self.builder(problem), &problem.batch * columns);
        let fills = fills! {
            columns, unit,
            rows: &self.end - &self.start,
            count: &count,
            panel: WIDTH,
            matrices: Matrices::named(&mut builder, [("a", a), ("x", x)]),
        };
        problem.launch(builder, "linalg/substitute", fills, self.bound(&count).ceil_div(&THREADS.into()), THREADS);
    }

    /// `c -= a @ b`, where `c` has a row for each one after the panel.
    fn eliminate(&self, problem: &mut Problem<'_>, [a, b, c]: [&Matrices; 3], columns: &Size, upper_only: bool) {
        let (mut builder, rows) = (self.builder(problem), &problem.n - &self.end);
        let squares = [&rows, columns].map(|size| self.bound(size).ceil_div(&WIDTH.into()));
        let fills = fills! {
            rows, columns, upper_only,
            panel: WIDTH,
            step: THREADS / WIDTH,
            matrices: Matrices::named(&mut builder, [("a", a), ("b", b), ("c", c)]),
        };
        problem.launch(builder, "linalg/eliminate", fills, &problem.batch * squares.iter().product::<Size>(), THREADS);
    }

    fn builder<'a>(&self, problem: &Problem<'a>) -> Builder<'a> {
        let mut builder = problem.builder();
        builder.locals.push((START.into(), self.first_column.into()));
        builder
    }

    /// `size` for this panel, in the user's sizes alone.
    fn bound(&self, size: &Size) -> Size {
        size.bind(&Sizes::from([(START.into(), self.first_column)]))
    }
}
