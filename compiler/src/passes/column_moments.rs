//! Takes the mean and the variance of each column of a matrix of halves in one pass, as a batch norm in training needs them.
//!
//! ```text
//! sum((x - c)^2)   becomes   sum(x^2) - c * (2 * sum(x) - rows * c)
//! ```
//!
//! In `f32` that would cancel. So only the sums over a warp's rows are in `f32`, which holds them exactly, or nearly so,
//! wherever the halves are alike. All the rest is in `f64`. The matmul that computes `x` can make those short sums in its epilogue.

use std::collections::BTreeSet;

use super::Graph;
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Builder, Casts, Core, Element, Kind, NodeId};
use crate::patterns::WARP_ROWS;
use crate::scalar::{Func, Reducer};
use crate::size::{Shape, Size};

/// Fewer rows than this are read twice by one kernel.
const MIN_ROWS: f64 = 512.0;

/// A sum over all the axes but the last of `x`, which is widened halves, or of its squared distances from a `centre` for each column.
struct Moment {
    x: NodeId,
    /// The shape of `x` with a warp's rows as an axis, before the columns.
    by_warp: Shape,
    centre: Option<Element>,
}

pub fn run(graph: &Graph<'_>) -> Result<Option<Core>> {
    let core = &graph.core;
    let moment = |id: NodeId| Moment::of(graph, id);
    let variances = core.ids().filter_map(moment).filter(|moment| moment.centre.is_some());
    let with_variance = BTreeSet::from_iter(variances.map(|moment| moment.x));
    graph.replace(
        |id| moment(id).filter(|moment| with_variance.contains(&moment.x)),
        |builder, site, Moment { x, by_warp, centre }| {
            let (rows, columns) = (&by_warp[0] * WARP_ROWS, &site.node.ty.shape);
            let x = builder.reshape(site.moved[x.index()], by_warp)?;
            let sums = add_column_sums(builder, x)?;
            let Some(centre) = centre else { return add_narrowed(builder, sums) };

            let squares = builder.map(Func::Mul, &[x, x])?;
            let squares = add_column_sums(builder, squares)?;
            let centre = site.add_element(builder, &centre, columns)?;
            let centre = builder.cast(centre, DType::F64)?;
            let rows = builder.add(Kind::Iota(rows, columns.clone()), &[])?;
            let rows = builder.cast(rows, DType::F64)?;
            let terms = [builder.map(Func::Add, &[sums, sums])?, builder.map(Func::Mul, &[rows, centre])?];
            let factor = builder.map(Func::Sub, &terms)?;
            let excess = builder.map(Func::Mul, &[centre, factor])?;
            let deviations = builder.map(Func::Sub, &[squares, excess])?;
            let zero = builder.fill(DType::F64, columns.clone(), 0.0)?;
            let deviations = builder.map(Func::Max, &[deviations, zero])?;
            add_narrowed(builder, deviations)
        },
    )
}

fn add_column_sums(builder: &mut Builder<'_>, by_warp: NodeId) -> Result<NodeId> {
    let short = builder.reduce(Reducer::Sum, by_warp, [1])?;
    let wide = builder.cast(short, DType::F64)?;
    builder.reduce(Reducer::Sum, wide, [0])
}

/// It is stored in `f32`, so that its readers do not each convert it.
fn add_narrowed(builder: &mut Builder<'_>, wide: NodeId) -> Result<NodeId> {
    let narrow = builder.cast(wide, DType::F32)?;
    builder.copy(narrow)
}

impl Moment {
    fn of(graph: &Graph<'_>, sum: NodeId) -> Option<Moment> {
        let core = &graph.core;
        let (Kind::Reduce(Reducer::Sum, axes), &[terms]) = (&core[sum].kind, &core[sum].args[..]) else { return None };
        let shape = &core[terms].ty.shape;
        let (columns, outer) = shape.split_last()?;
        let rows: Size = outer.iter().product();
        let is_over_rows = axes.iter().copied().eq(0..outer.len()) && graph.costs.count(&rows) >= MIN_ROWS;
        (is_over_rows && core[sum].ty.dtype == DType::F32).then_some(())?;
        let by_warp = [rows.exact_div(&WARP_ROWS.into())?, WARP_ROWS.into(), columns.clone()].into();

        let term = core.element(terms);
        let (x, centre) = match squared_difference(core, &term) {
            Some([x, centre]) if axes.iter().all(|&axis| !core.varies(&centre, axis)) => {
                let mut first_row = vec![Size::ZERO; outer.len()];
                first_row.extend(core[sum].ty.shape.indices());
                (x, Some(centre.at(&first_row)))
            }
            _ => (term.clone(), None),
        };
        let x = core.peel(x, Casts::None);
        let stored = &core[x.node].ty;
        let is_in_order =
            stored.shape.elements() == shape.elements() && stored.shape.flatten(&x.index) == shape.flatten(&term.index);
        (core.bottom(x.node, Casts::Widening).ty.dtype.is_half() && is_in_order).then_some(Moment {
            x: x.node,
            by_warp,
            centre,
        })
    }
}

/// The `a` and `b` for which `term` is `(a - b) * (a - b)`.
fn squared_difference(core: &Core, term: &Element) -> Option<[Element; 2]> {
    let [first, second] = core.operands(term, Func::Mul, Casts::None)?.map(|it| core.peel(it, Casts::None));
    core.operands(&first, Func::Sub, Casts::None).filter(|_| first == second)
}
