//! The operations, one file to a family. [`operations!`](super::op::operations) says how to add one.

mod activation;
mod associative_scan;
mod branch;
mod collective;
mod complex;
mod convolution;
mod create;
mod custom;
mod debug;
mod decompose;
mod diagonal;
mod einsum;
mod elementwise;
mod formula;
mod fourier;
mod gradient;
mod index;
mod interpolate;
mod join;
mod linalg;
mod loops;
mod loss;
mod matmul;
mod network;
mod normalise;
mod operators;
mod optimisers;
mod pooling;
mod random;
mod reduce;
mod resize;
mod scan_and_sort;
mod scatter;
mod select;
mod shape;
mod slice;
mod sources;
mod special;
mod statistics;
mod tile;
mod window;

pub use convolution::Conv;
pub use interpolate::{Between, Outside};
pub use loops::{Loop, Step};
pub use loss::{ClassLoss, Reduction};
pub use network::Attention;
pub use optimisers::{Optimizer, Schedule};
pub use pooling::Pool;
pub(super) use random::Draws;
pub use resize::Resampling;
pub use scatter::Combine;
pub use window::PerAxis;

pub(super) use self::formula::free_names;
pub use custom::CustomCall;

use super::Op;

/// Whether `op` updates the variables that nothing before it has.
pub(super) fn is_optimiser(op: &Op) -> bool {
    optimisers::FAMILY.iter().any(|optimiser| optimiser.name == op.name)
}

/// Each family with its title, in the order of docs/operations.md.
pub(super) const FAMILIES: &[(&str, &[&Op])] = &[
    ("Inputs, variables and weights", sources::FAMILY),
    ("Constants", create::FAMILY),
    ("Operators", operators::FAMILY),
    ("Elementwise functions", elementwise::FAMILY),
    ("Special functions", special::FAMILY),
    ("Complex numbers", complex::FAMILY),
    ("Activations", activation::FAMILY),
    ("Shapes", shape::FAMILY),
    ("Slices and padding", slice::FAMILY),
    ("Repeating", tile::FAMILY),
    ("Diagonals and triangles", diagonal::FAMILY),
    ("Joining and splitting", join::FAMILY),
    ("Reductions", reduce::FAMILY),
    ("Running totals and sorting", scan_and_sort::FAMILY),
    ("Searching and statistics", statistics::FAMILY),
    ("Indexing", index::FAMILY),
    ("Scattering", scatter::FAMILY),
    ("Sizes that depend on data", select::FAMILY),
    ("Index formulas", formula::FAMILY),
    ("Loops", loops::FAMILY),
    ("Branches", branch::FAMILY),
    ("Associative scans", associative_scan::FAMILY),
    ("Gradients", gradient::FAMILY),
    ("Interpolation", interpolate::FAMILY),
    ("Resizing", resize::FAMILY),
    ("Random numbers", random::FAMILY),
    ("Debugging", debug::FAMILY),
    ("Products", matmul::FAMILY),
    ("Einstein notation", einsum::FAMILY),
    ("Linear algebra", linalg::FAMILY),
    ("Decompositions", decompose::FAMILY),
    ("Fourier transforms", fourier::FAMILY),
    ("Networks", network::FAMILY),
    ("Convolution", convolution::FAMILY),
    ("Pooling", pooling::FAMILY),
    ("Norms over channels", normalise::FAMILY),
    ("Losses", loss::FAMILY),
    ("Optimisers", optimisers::FAMILY),
    ("Collectives", collective::FAMILY),
    ("Your own kernels", custom::FAMILY),
];
