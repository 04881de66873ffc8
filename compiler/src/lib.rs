//! The symfuse compiler: a tensor graph in, a plan of fused CUDA kernels out.
//!
//! It touches no GPU and no file. Programs use it through the `symfuse` crate; nothing here is a stable interface.

#![forbid(unsafe_code)]

// What every stage stands on.
pub mod array;
mod contraction_path;
pub mod cost;
pub mod dtype;
pub mod error;
pub mod fault;
pub mod hash;
mod id;
pub mod ir;
pub mod limits;
pub mod mesh;
pub mod options;
pub mod origin;
pub mod scalar;
pub mod size;
pub mod target;

// The stages, in order. None imports from a later one.
pub mod graph;
pub mod reference;

pub mod rewrite;

pub mod differentiate;

mod patterns;

pub mod passes;

pub mod lower;

pub mod fuse;

pub mod schedule;

pub mod plan;

pub mod emit;

// What users write their own kernels in.
pub mod kernels;

// What ties them together.
mod compile;
mod explain;
pub mod program;

pub use compile::{Compiled, Executable, PlanTable, compile};
pub use emit::KernelSource;
pub use explain::{
    Bound, BoundaryReport, CollectiveReport, Communication, Diagram, Explanation, RuleUse, StepReport, Vertex,
    VertexClass, source_lines,
};
