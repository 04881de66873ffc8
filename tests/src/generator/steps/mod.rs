//! The steps that random graphs are made of, in families. A step takes any tensor, and first makes it one that it can use.

mod elementwise;
mod indexing;
mod networks;
mod numerics;
mod products;
mod reductions;
mod regions;
mod regroupings;
mod specialised;
mod views;

pub use elementwise::UNARY;
use symfuse::Tensor;
pub use views::SAME_SHAPE;

use crate::generator::maker::Maker;

pub type Step = for<'g> fn(&Maker<'g>, Tensor<'g>) -> Tensor<'g>;

pub type Family = &'static [Step];

/// A family that is here twice is twice as likely.
pub const FAMILIES: &[Family] = &[
    elementwise::BINARY,
    elementwise::BINARY,
    elementwise::UNARY,
    elementwise::IDENTITIES,
    elementwise::MADE,
    views::VIEWS,
    views::VIEWS,
    views::VIEWS,
    views::SAME_SHAPE,
    views::JOINS,
    reductions::REDUCTIONS,
    reductions::REDUCTIONS,
    reductions::ORDERS,
    reductions::NAIVE_FORMS,
    products::PRODUCTS,
    products::PRODUCTS,
    regroupings::REGROUPINGS,
    regroupings::REGROUPINGS,
    products::ATTENTION,
    products::SYSTEMS,
    specialised::SPECIALISED,
    indexing::GATHERS,
    indexing::SCATTERS,
    indexing::FORMULAS,
    networks::NORMS_AND_LOSSES,
    networks::WINDOWS,
    numerics::SPECTRA,
    numerics::SPECIAL,
    numerics::SELECTIONS,
    regions::LOOPS,
    regions::CONTROL,
    regions::GRADIENTS,
    regions::GRADIENTS,
    regions::UPDATES,
];

/// Lets a step name a value.
fn with<T, R>(value: T, body: impl FnOnce(T) -> R) -> R {
    body(value)
}

/// `x` with at least one axis, and one of its axes.
fn along<'g>(m: &Maker<'g>, x: Tensor<'g>) -> (Tensor<'g>, usize) {
    with(m.ranked(x, 1, 5), |x| (x, m.axis(x)))
}

/// Floats of at least a half.
fn positive<'g>(m: &Maker<'g>, x: Tensor<'g>) -> Tensor<'g> {
    m.as_float(x).abs() + 0.5
}

/// Floats whose exponentials are modest.
fn tame<'g>(m: &Maker<'g>, x: Tensor<'g>) -> Tensor<'g> {
    m.as_float(x).clip(-4.0, 4.0)
}
