//! Schedules fusions whose elements are independent, or depend only on near neighbours.

pub mod blocked_gather;
pub mod map;
pub mod multi_tensor_apply;
mod stencil;
pub mod transpose;

use crate::fuse::FusionKind;
use crate::schedule::{Builder, Job, Task};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum ElementwiseStrategy {
    Map,
    Transpose(transpose::Variant),
    Stencil(stencil::Variant),
    /// A gather in this many passes, each over a part of the table that fits L2.
    BlockedGather(u32),
}

pub fn candidates(job: Job<'_>) -> Vec<ElementwiseStrategy> {
    let is_map = job.fusion.kind == FusionKind::Elementwise;
    let transposes = job.analysis.crossing.iter().map(|it| ElementwiseStrategy::Transpose(transpose::choose(job, it)));
    let gathers =
        blocked_gather::candidates(job).into_iter().filter(|_| is_map).map(ElementwiseStrategy::BlockedGather);
    let stencils = stencil::candidates(job).into_iter().map(ElementwiseStrategy::Stencil);
    transposes.chain(gathers).chain(stencils).chain(is_map.then_some(ElementwiseStrategy::Map)).collect()
}

pub fn build(builder: Builder<'_>, strategy: &ElementwiseStrategy) -> Vec<Task> {
    match strategy {
        ElementwiseStrategy::Map => vec![map::build(builder)],
        ElementwiseStrategy::Transpose(it) => {
            let crossing = builder.job.analysis.crossing.as_ref();
            Vec::from_iter(crossing.map(|crossing| transpose::build(builder, crossing, it)))
        }
        ElementwiseStrategy::Stencil(it) => vec![stencil::build(builder, it)],
        ElementwiseStrategy::BlockedGather(passes) => vec![blocked_gather::build(builder, *passes)],
    }
}
