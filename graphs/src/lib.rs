//! Models and benchmark workloads written in symfuse.

mod activation;
pub mod bert;
pub mod checkpoint;
mod fields;
pub mod gguf;
pub mod gpt2;
#[cfg(feature = "hub")]
pub mod hub;
pub mod language;
pub mod llama;
pub mod pooling;
pub mod quantised;
pub mod resnet;
#[cfg(feature = "hub")]
pub mod sentences;
#[cfg(feature = "text")]
pub mod text;
pub mod workloads;

pub use activation::Activation;
