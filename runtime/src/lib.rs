//! Compiles symbolic tensor expressions to fused CUDA kernels, and runs them.
//!
//! Describe a computation as a [`Graph`], compile it for a [`Device`], and run the [`Program`] on [`Array`]s from the
//! host or on [`Buffer`]s that stay on the device.
//!
//! ```
//! use symfuse::prelude::*;
//!
//! let g = Graph::new();
//! let x = g.input("x", F32, [g.size("n")]);
//! g.output("y", x * x + 1.0);
//!
//! let program = Device::best()?.compile(&g)?;
//! let out = program.run([("x", &Array::from(vec![1f32, 2., 3.]))])?;
//! assert_eq!(out["y"].as_slice::<f32>()?, [2., 5., 10.]);
//! # Ok::<(), symfuse::Error>(())
//! ```
//!
//! The features `onnx` and `html` add the import of ONNX models, and a plan as a web page.
//!
//! All that this documentation shows keeps working in later releases. What it hides serves the `symfuse` command, the
//! Python package and the project's tests, and may change in any.

mod batches;
mod buffer;
pub mod cache;
mod check;
mod conversion;
pub mod device;
#[doc(hidden)]
pub mod doctor;
mod error;
mod explain;
mod feed;
pub mod files;
mod host;
mod indices;
mod inspect;
pub mod nn;
mod offer;
#[cfg(feature = "onnx")]
pub mod onnx;
mod program;
mod sync;
mod threads;
mod toolchain;
mod warning;
mod world;

pub use batches::Batches;
pub use buffer::{Buffer, Value};
#[doc(hidden)]
pub use check::Reference;
pub use check::{Checked, Verdict, check};
pub use device::Device;
pub use error::{Error, Result};
pub use explain::explain;
#[doc(hidden)]
pub use explain::translation_unit;
pub use feed::Feed;
pub use half::{bf16, f16};
#[cfg(feature = "html")]
pub use inspect::html;
pub use inspect::{Profile, Timing};
pub use ndarray;
pub use program::{Build, Built, Call, Footprint, NO_INPUTS, Outputs, Program, Trial};
#[doc(hidden)]
pub use program::{LaunchPhase, Launcher};
pub use symfuse_compiler::array::{Array, ArrayElement, Complex, Element};
pub use symfuse_compiler::dtype::DType;
pub use symfuse_compiler::error::{Error as Refusal, Location};
#[doc(hidden)]
pub use symfuse_compiler::error::{printable, printable_lines};
pub use symfuse_compiler::fault::{Fault, FaultKind};
pub use symfuse_compiler::graph::{
    Attention, Axes, Axis, Between, Called, Callee, ClassLoss, Combine, Conv, Dim, Graph, Loop, Operand, Optimizer,
    Outside, PerAxis, Pool, Reduction, Resampling, Schedule, Span, Step, Tensor,
};
#[doc(hidden)]
pub use symfuse_compiler::hash::split_mix;
pub use symfuse_compiler::ir::{Init, Origin, Role};
pub use symfuse_compiler::mesh::Mesh;
pub use symfuse_compiler::options::Options;
pub use symfuse_compiler::scalar::Number;
pub use symfuse_compiler::size::{Shape, Size, Sizes};
pub use symfuse_compiler::target::Target;
pub use symfuse_compiler::{
    Bound, BoundaryReport, CollectiveReport, Communication, Explanation, KernelSource, RuleUse, StepReport,
};
#[doc(hidden)]
pub use toolchain::{assemble, ptx, search_site_packages};
pub use world::World;

/// What most programs need, the names of the dtypes included.
pub mod prelude {
    pub use crate::DType::{self, *};
    pub use crate::{
        Array, Attention, Between, Buffer, ClassLoss, Combine, Conv, Device, Dim, Graph, Init, Loop, NO_INPUTS,
        Optimizer, Options, Outputs, Outside, Pool, Program, Reduction, Resampling, Schedule, Sizes, Tensor, Value,
        bf16, f16, nn,
    };
}
