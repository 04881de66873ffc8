//! Blocked LU, Cholesky and TRSM on generated kernels, one *panel* of columns at a time.
//!
//! These are LAPACK's right-looking algorithms. One step of the LU splits what is left of the matrix after the panel's
//! last row and column, and takes three kernels:
//!
//! ```text
//! | A11 A12 |    1. factor the panel     A11 = L11 U11 and A21 = L21 U11, with partial pivoting
//! | A21 A22 |    2. TRSM                 U12 = L11⁻¹ A12
//!                3. trailing update      A22 -= L21 U12
//! ```
//!
//! Cholesky does the same with `U = Lᵀ`. It factors only `A11` in the first kernel, and gets `L21` from the TRSM. A
//! triangular system needs just the last two. Most of the work is in the trailing update, a matmul that the whole GPU
//! shares. Steps differ only in the argument that says where their panel starts, so each kernel is compiled once.

use super::LinalgProblem;
use super::matrices::{Matrices, MatrixAccess};
use crate::dtype::DType;
use crate::ir::Triangle;
use crate::schedule::opaque::{THREADS, TaskSequence};
use crate::schedule::{Builder, Instance, Stored, Template, Tensor, parameters};
use crate::size::{Size, Sizes};

const PANEL_WIDTH: u32 = 32;
/// The symbol that stands for the first column of the panel in the kernels.
const PANEL_START: &str = "#start";

parameters! {
    struct FactorPanel for Template::new("linalg/factor_panel") => {
        dtype: DType,
        batch: Size,
        /// The panel is the columns from `start` to `end`, and the rows from `start` to `rows`.
        start: Size,
        end: Size,
        rows: Size,
        /// The threads that share a matrix.
        team: u32,
        a: MatrixAccess,
        /// LAPACK's `ipiv`, for an LU. Without it the kernel is a Cholesky factorisation.
        pivot_rows: Option<Tensor>,
    }

    struct Trsm for Template::new("linalg/trsm") => {
        dtype: DType,
        /// The extents of `x`. It has at most `panel_width` rows.
        rows: Size,
        columns: Size,
        panel_width: u32,
        /// The columns of the whole batch.
        count: Size,
        has_unit_diagonal: bool,
        a: MatrixAccess,
        x: MatrixAccess,
    }

    struct TrailingUpdate for Template::new("linalg/trailing_update") => {
        dtype: DType,
        /// The extents of `c`.
        rows: Size,
        columns: Size,
        panel_width: u32,
        /// Whether the tiles below the diagonal of `c` may be left as they are.
        is_upper_only: bool,
        a: MatrixAccess,
        b: MatrixAccess,
        c: MatrixAccess,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Blocked {
    panels: u64,
    /// The threads that factor one panel of one matrix.
    team: u32,
}

impl Blocked {
    /// The blocking for matrices of `n` rows.
    pub fn new(n: u64) -> Blocked {
        let team = match n {
            ..=4 => 1,
            5..=12 => 8,
            13..=96 => 32,
            _ => THREADS,
        };
        Blocked { panels: n.div_ceil(PANEL_WIDTH.into()), team }
    }

    /// Overwrites `a` with its LU factors if there is a place for its `pivot_rows`, or else with its Cholesky factor.
    pub(super) fn factor(
        self,
        sequence: &mut TaskSequence<'_>,
        problem: &LinalgProblem<'_>,
        a: &Matrices,
        pivot_rows: Option<&Stored>,
    ) {
        let is_lu = pivot_rows.is_some();
        for panel in self.panels(problem) {
            panel.factor(sequence, a, pivot_rows, self.team);
            if panel.is_last {
                break;
            }
            let Panel { start, end, .. } = &panel;
            let a11 = a.corner(start, start);
            let a21 = a.corner(end, start);
            let a12 = if is_lu { a.corner(start, end) } else { a21.clone().transposed() };
            let a22 = a.corner(end, end);
            let trailing_columns = &problem.n - end;
            panel.trsm(sequence, &a11, &a12, &trailing_columns, is_lu);
            // The matrices are column-major, so the update coalesces when it is transposed: `A22ᵀ -= A12ᵀ A21ᵀ`.
            let operands = [a12, a21, a22].map(Matrices::transposed);
            panel.update_trailing(sequence, operands, &trailing_columns, !is_lu);
        }
    }

    /// Overwrites the right-hand sides in `x` with the solution for `triangle` of `a`.
    pub(super) fn solve(
        self,
        sequence: &mut TaskSequence<'_>,
        problem: &LinalgProblem<'_>,
        triangle: Triangle,
        mut a: Matrices,
        mut x: Matrices,
    ) {
        let LinalgProblem { n, k, .. } = problem;
        // An upper triangle is a lower one with its rows and its columns in reverse.
        if !triangle.lower {
            a = a.rows_reversed(n).transposed().rows_reversed(n).transposed();
            x = x.rows_reversed(n);
        }
        for panel in self.panels(problem) {
            let Panel { start, end, .. } = &panel;
            let x1 = x.corner(start, &Size::ZERO);
            panel.trsm(sequence, &a.corner(start, start), &x1, k, triangle.unit);
            if !panel.is_last {
                panel.update_trailing(sequence, [a.corner(end, start), x1, x.corner(end, &Size::ZERO)], k, false);
            }
        }
    }

    fn panels<'p>(self, problem: &'p LinalgProblem<'p>) -> impl Iterator<Item = Panel<'p>> {
        let start = if self.panels == 1 { Size::ZERO } else { Size::symbol(PANEL_START) };
        let end = if self.panels == 1 { problem.n.clone() } else { (&start + PANEL_WIDTH).minimum(&problem.n) };
        (0..self.panels).map(move |number| Panel {
            problem,
            start: start.clone(),
            end: end.clone(),
            start_value: number * u64::from(PANEL_WIDTH),
            is_last: number + 1 == self.panels,
        })
    }
}

/// One step of a blocked algorithm.
struct Panel<'p> {
    problem: &'p LinalgProblem<'p>,
    /// Its columns, as polynomials of [`PANEL_START`] unless it is the only panel.
    start: Size,
    end: Size,
    /// The value of that symbol.
    start_value: u64,
    is_last: bool,
}

impl Panel<'_> {
    fn factor(&self, sequence: &mut TaskSequence<'_>, a: &Matrices, pivot_rows: Option<&Stored>, max_team: u32) {
        // Only the search for a pivot needs one team to see a whole column.
        let rows = if pivot_rows.is_some() { &self.problem.n } else { &self.end };
        let team = if pivot_rows.is_some() { max_team } else { max_team.min(PANEL_WIDTH) };
        let mut builder = self.builder(sequence);
        let parameters = FactorPanel {
            dtype: self.problem.ty.dtype,
            batch: self.problem.batch.clone(),
            start: self.start.clone(),
            end: self.end.clone(),
            rows: rows.clone(),
            team,
            a: a.used_by(&mut builder),
            pivot_rows: pivot_rows.map(|pivot_rows| pivot_rows.written_by(&mut builder)),
        };
        let blocks = self.problem.batch.ceil_div(&(THREADS / team).into());
        sequence.launch(builder, Instance::of(parameters), blocks, THREADS);
    }

    /// Solves the lower triangle at the corner of `a` for the panel's rows of `x`, which has `columns`.
    fn trsm(
        &self,
        sequence: &mut TaskSequence<'_>,
        a: &Matrices,
        x: &Matrices,
        columns: &Size,
        has_unit_diagonal: bool,
    ) {
        let count = &self.problem.batch * columns;
        let mut builder = self.builder(sequence);
        let parameters = Trsm {
            dtype: self.problem.ty.dtype,
            rows: &self.end - &self.start,
            columns: columns.clone(),
            panel_width: PANEL_WIDTH,
            count: count.clone(),
            has_unit_diagonal,
            a: a.used_by(&mut builder),
            x: x.used_by(&mut builder),
        };
        sequence.launch_for_each(builder, parameters, &self.bind(&count));
    }

    /// `c -= a @ b`, where `c` has `columns`, and a row for each one after the panel.
    fn update_trailing(
        &self,
        sequence: &mut TaskSequence<'_>,
        [a, b, c]: [Matrices; 3],
        columns: &Size,
        is_upper_only: bool,
    ) {
        let rows = &self.problem.n - &self.end;
        let tiles = |extent| self.bind(extent).ceil_div(&PANEL_WIDTH.into());
        let blocks = &self.problem.batch * tiles(&rows) * tiles(columns);
        let mut builder = self.builder(sequence);
        let parameters = TrailingUpdate {
            dtype: self.problem.ty.dtype,
            rows,
            columns: columns.clone(),
            panel_width: PANEL_WIDTH,
            is_upper_only,
            a: a.used_by(&mut builder),
            b: b.used_by(&mut builder),
            c: c.used_by(&mut builder),
        };
        sequence.launch(builder, Instance::of(parameters), blocks, THREADS);
    }

    fn builder<'a>(&self, sequence: &TaskSequence<'a>) -> Builder<'a> {
        let mut builder = sequence.builder();
        builder.locals.insert(PANEL_START.into(), self.start_value.into());
        // The last panel takes a single kernel, which completes the matrices.
        if self.is_last {
            builder.flops = self.problem.flops.clone();
        }
        builder
    }

    /// `size` for this panel, in the user's symbols alone.
    fn bind(&self, size: &Size) -> Size {
        size.bind(&Sizes::from([(PANEL_START.into(), self.start_value)]))
    }
}
