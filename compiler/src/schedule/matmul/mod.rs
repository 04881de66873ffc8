//! Schedules matmuls and convolutions with their epilogues.

mod cublaslt;
mod cudnn;
mod dots;
mod epilogue;
mod gemv;
mod simt;
mod split_k;
mod tensor_core;
pub mod tiles;
pub mod windows;

use std::collections::HashMap;

pub use cublaslt::in_memory;

use crate::schedule::{Assumptions, Builder, Job, Task};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum MatmulStrategy {
    Simt(simt::Variant),
    Gemv(gemv::Variant),
    TensorCore(tensor_core::Variant),
    CublasLt,
    Cudnn(cudnn::Variant),
}

impl MatmulStrategy {
    /// Whether its epilogue may be an elementwise kernel of its own.
    pub fn has_elementwise_epilogue(&self) -> bool {
        *self == MatmulStrategy::CublasLt
    }
}

/// The candidates found so far at one set of sizes, by signature. Like layers share them, since they are slow to find.
pub type CandidateCache = HashMap<u64, Vec<MatmulStrategy>>;

pub fn candidates(job: Job<'_>, cache: &mut CandidateCache) -> Vec<MatmulStrategy> {
    let others = cache.entry(job.analysis.signature).or_insert_with(|| products(job));
    let mut cudnn = cudnn::candidates(job).into_iter().map(MatmulStrategy::Cudnn).peekable();
    let first = cudnn.next_if(|_| cudnn::is_default(job, others));
    first.into_iter().chain(others.iter().cloned()).chain(cudnn).collect()
}

fn products(job: Job<'_>) -> Vec<MatmulStrategy> {
    let builder = Builder::new(job, &Assumptions::default());
    let mut library = cublaslt::is_worthwhile(job).then_some(MatmulStrategy::CublasLt);
    let Some(dots) = dots::Dots::of(&builder) else {
        let generated = simt::candidates(job).into_iter().map(MatmulStrategy::Simt);
        let first = library.take_if(|_| !simt::is_small(job));
        return first.into_iter().chain(generated).chain(library).collect();
    };
    let skinny = gemv::candidates(&builder, &dots);
    if gemv::prologue(&builder, &dots).is_some() {
        return skinny.into_iter().map(MatmulStrategy::Gemv).collect();
    }
    let (tiled, seconds) = tensor_core::candidates(&builder, &dots);
    library = library.filter(|_| dots.nodes.len() == 1 && job.fused.core[dots.nodes[0]].ty.dtype == dots.dtype);
    let first = library.take_if(|_| skinny.is_empty() && cublaslt::is_quicker(&builder, seconds));
    // A wide product has tiles enough for the whole GPU, and those read the left operand less often.
    let [_, m, n, _] = dots.typical(job.costs);
    let is_wide = m > 8.0 && n * dots.nodes.len() as f64 >= 96.0 * f64::from(job.costs.target.multiprocessors);
    let mut generated: Vec<_> = skinny
        .iter()
        .copied()
        .map(MatmulStrategy::Gemv)
        .chain(tiled.into_iter().map(MatmulStrategy::TensorCore))
        .collect();
    generated.rotate_left(if is_wide { skinny.len() } else { 0 });
    first.into_iter().chain(generated).chain(library).collect()
}

pub fn build(builder: Builder<'_>, strategy: &MatmulStrategy) -> Vec<Task> {
    match strategy {
        MatmulStrategy::Simt(it) => simt::build(builder, it),
        MatmulStrategy::Gemv(it) => gemv::build(builder, it),
        MatmulStrategy::TensorCore(it) => tensor_core::build(builder, it),
        MatmulStrategy::CublasLt => cublaslt::build(|| builder.restarted()),
        MatmulStrategy::Cudnn(it) => cudnn::build(|| builder.restarted(), *it),
    }
}
