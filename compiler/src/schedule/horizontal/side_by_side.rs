//! The form of horizontal fusion for unlike kernels: each becomes a lambda, and has its own range of the blocks.

use std::collections::BTreeMap;
use std::sync::Arc;

use indexmap::IndexSet;

use super::{SharedKernel, Sibling};
use crate::scalar::Body;
use crate::schedule::{Instance, Kernel, MAX_PARAMETERS, Template, Tensor, parameters};
use crate::size::Size;

/// The most kernels in one launch.
const MAX_PARTS: usize = 8;

parameters! {
    struct SideBySide for Template::new("horizontal/side_by_side").straight_line() => {
        parts: Vec<Part>,
    }

    struct Part => {
        kernel: Arc<Kernel>,
        first_block: u32,
        end_block: u32,
        /// Its arguments.
        tensors: Vec<Tensor>,
        symbols: Vec<Size>,
        faults: bool,
    }
}

/// The sets of `siblings` that each get a launch.
pub(super) fn sets(siblings: Vec<Sibling<'_>>) -> Vec<Vec<Sibling<'_>>> {
    let mut fitting = siblings.into_iter().filter(|Sibling { kernel, .. }| {
        kernel.reads.len() + kernel.writes.len() + kernel.symbols.len() < MAX_PARAMETERS / MAX_PARTS
    });
    let sets = std::iter::repeat_with(|| Vec::from_iter(fitting.by_ref().take(MAX_PARTS)));
    sets.take_while(|set| set.len() > 1).collect()
}

/// The kernel for `siblings`, each of which has its `tensors`.
pub(super) fn kernel(siblings: &[Sibling<'_>], tensors: Vec<Vec<Tensor>>) -> SharedKernel {
    let mut symbols = BTreeMap::new();
    let mut parameter = |value: &Size| {
        let name = format!("#argument{:03}", symbols.len());
        symbols.insert(name.as_str().into(), value.clone());
        Size::symbol(&name)
    };
    let mut blocks = 0;
    let mut parts = Vec::new();
    for (sibling, tensors) in siblings.iter().zip(tensors) {
        parts.push(Part {
            kernel: sibling.kernel.clone(),
            first_block: blocks,
            end_block: blocks + sibling.blocks,
            tensors,
            symbols: sibling.symbols.iter().map(&mut parameter).collect(),
            faults: sibling.kernel.faults,
        });
        blocks += sibling.blocks;
    }
    let labels: IndexSet<_> = siblings.iter().map(|sibling| sibling.kernel.label.as_str()).collect();
    let label = Vec::from_iter(labels.into_iter().take(2)).join("_beside_");
    SharedKernel {
        label,
        instance: Instance::of(SideBySide { parts }),
        body: Body::default(),
        blocks: blocks.into(),
        symbols,
    }
}
