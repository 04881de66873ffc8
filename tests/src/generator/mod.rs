//! Seeded random graphs, which `fuzz` runs and `codegen` compiles.

mod magnitudes;
mod maker;
mod recipe;
mod steps;

pub use recipe::{Made, Recipe, Tape};
