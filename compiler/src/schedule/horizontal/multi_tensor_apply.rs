//! Multi-tensor apply: the form of horizontal fusion for maps that do the same arithmetic on tensors of any lengths.
//!
//! The kernel has the body once, and takes every map's tensors and length as parameters. A block finds the map that it
//! belongs to, and points the body at that map's tensors. So an optimiser's step takes only a few launches.

use std::collections::BTreeMap;

use indexmap::IndexMap;

use super::{SharedKernel, Sibling};
use crate::dtype::DType;
use crate::fuse::FusionKind;
use crate::scalar::{Body, Expr, Store};
use crate::schedule::map::THREADS;
use crate::schedule::{
    Assumptions, Builder, COLUMN, Instance, Job, MAX_PARAMETERS, ROW, Slot, Template, Tensor, parameters,
    vector_element,
};
use crate::size::Size;

/// Fewer maps than this run as well each with a body of its own.
const MIN_MAPS: usize = 4;
/// A block tries the maps one by one. For every so many of them it takes one more turn at its own, which repays the search.
const MAPS_PER_TURN: usize = 12;
/// It does so only while that leaves this many blocks to a multiprocessor.
const MIN_BLOCKS: u32 = 32;

parameters! {
    struct MultiTensorApply for Template::new("horizontal/multi_tensor_apply") => {
        vector_width: u32,
        /// The vectors of each thread.
        turns: u32,
        /// The parameters that the body names, which stand for the tensors of whichever map a block belongs to.
        operands: Vec<Tensor>,
        maps: Vec<MapOperands>,
        /// Computes and stores vector `row`.
        work: Slot,
        /// Computes and stores element `column`, which comes after the last whole vector.
        tail: Slot,
    }

    struct MapOperands => {
        length: Size,
        /// Its tensor for each of the operands.
        tensors: Vec<Tensor>,
    }
}

/// A map, lowered for an unknown length. Maps are alike if these are equal.
#[derive(Clone, PartialEq, Eq, Hash)]
struct FlatMap {
    body: Body,
    reads: Vec<DType>,
    work: Slot,
    tail: Slot,
}

/// Like maps that share a launch.
pub(super) struct Batch<'a> {
    pub maps: Vec<Sibling<'a>>,
    flat: FlatMap,
}

/// Divides `siblings` into batches, and the others in their order.
pub(super) fn batches(siblings: Vec<Sibling<'_>>) -> (Vec<Batch<'_>>, Vec<Sibling<'_>>) {
    if siblings.len() < MIN_MAPS {
        return (Vec::new(), siblings);
    }
    let mut alike = IndexMap::<_, Vec<_>>::new();
    for sibling in siblings {
        alike.entry(FlatMap::of(sibling.job)).or_default().push(sibling);
    }
    let mut batches = Vec::new();
    let mut others = Vec::new();
    for (flat, mut maps) in alike {
        let Some(flat) = flat.filter(|_| maps.len() >= MIN_MAPS) else {
            others.extend(maps);
            continue;
        };
        let parameters_per_map = flat.reads.len() + flat.work.stores.len() + 1;
        let launches = maps.len().div_ceil(MAX_PARAMETERS / parameters_per_map);
        let maps_per_launch = maps.len().div_ceil(launches);
        while !maps.is_empty() {
            batches.push(Batch { maps: maps.drain(..maps_per_launch.min(maps.len())).collect(), flat: flat.clone() });
        }
    }
    others.sort_by_key(|sibling| sibling.position);
    (batches, others)
}

impl FlatMap {
    /// `None` unless `job` is a map that reads only scalars and the elements at the position that it writes.
    fn of(job: Job<'_>) -> Option<FlatMap> {
        if job.fusion.kind != FusionKind::Elementwise {
            return None;
        }
        let mut builder = Builder::new(job, &Assumptions::default());
        let unknown = Size::symbol("#length");
        let in_vector = vector_element(ROW, &unknown, job.analysis.vector_width);
        let in_tail = Size::index(COLUMN, &unknown);
        let work = Slot::new(job.analysis.vector_width).store(builder.stores_at(&in_vector));
        let tail = Slot::new(1).store(builder.stores_at(&in_tail));

        let is_own = |offset: &Size| *offset == in_vector || *offset == in_tail;
        let reads_flat = builder.lowering.body.iter().all(|(_, value)| match &value.expr {
            Expr::Load(load) => load.offset == 0 || is_own(&load.offset),
            other => other.sizes().is_empty(),
        });
        let is_scalar = job.fusion.domain.rows == 1;
        let writes_flat =
            is_scalar || work.stores.iter().chain(&tail.stores).all(|Store { offset, .. }| is_own(offset));
        let reads = builder.lowering.reads.values().map(|ty| ty.dtype).collect();
        (reads_flat && writes_flat).then_some(FlatMap { body: builder.lowering.body, reads, work, tail })
    }
}

impl Batch<'_> {
    /// The kernel, where each map has its `tensors`. Those of the first are the first parameters, which the body names.
    pub(super) fn kernel(&self, tensors: Vec<Vec<Tensor>>) -> SharedKernel {
        let FlatMap { body, work, tail, .. } = self.flat.clone();
        let vector_width = work.vector_width;
        let operands = tensors[0].clone();
        let mut symbols = BTreeMap::new();
        let mut maps = Vec::new();
        for (number, (map, tensors)) in self.maps.iter().zip(tensors).enumerate() {
            let name = format!("#length{number}");
            maps.push(MapOperands { length: Size::symbol(&name), tensors });
            symbols.insert(name.into(), map.job.fusion.domain.rows.clone());
        }
        let blocks = |turns: u32| -> Size {
            symbols.values().map(|length: &Size| length.ceil_div(&(turns * THREADS * vector_width).into())).sum()
        };
        let job = self.maps[0].job;
        let affordable = job.costs.count(&blocks(1)) as u32 / job.per_multiprocessor(MIN_BLOCKS);
        let turns = (maps.len().div_ceil(MAPS_PER_TURN) as u32).min(affordable).max(1);
        let blocks = blocks(turns);
        let instance = Instance::of(MultiTensorApply { vector_width, turns, operands, maps, work, tail });
        SharedKernel { label: self.maps[0].kernel.label.clone(), instance, body, blocks, symbols }
    }
}
