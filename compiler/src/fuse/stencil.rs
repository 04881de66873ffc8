//! Maps that read each other at small shifts, as a pipeline that moves down the rows.
//!
//! At each tick every stage produces one row, some ticks behind the stages that it reads, and keeps its last few rows in
//! a window of registers. So any number of steps of a stencil share one pass over memory.

use std::collections::BTreeMap;

use super::join::Joined;
use super::{Boundary, Fusion, FusionKind};
use crate::ir::{Core, NodeId};
use crate::size::{Shape, Size};

/// The adjacent elements of a row that one thread owns, and so the farthest that it can look sideways.
pub const STENCIL_LANES: i64 = 4;
const MAX_REGISTERS: i64 = 192;
/// The most elements at the two ends of a warp's strip that are computed only for their neighbours' sake.
const MAX_MARGINS: i64 = 32;

/// The stages of a stencil: the tensors that it reads at a shift, and then its members.
pub struct Pipeline(pub BTreeMap<NodeId, Stage>);

/// One tensor's part in a [`Pipeline`].
#[derive(Clone, Debug, Default)]
pub struct Stage {
    /// The stages that it reads, each at a shift down and to the right. There are none if it is loaded.
    pub reads: Vec<(NodeId, [i64; 2])>,
    /// At tick `t` it produces row `t - lag`.
    pub lag: i64,
    /// The ticks that pass before its rows are right.
    pub warm_up: i64,
    /// The rows in its window.
    pub depth: i64,
    /// How far beyond a thread's own elements its window reaches, to the left and to the right.
    pub reach: [i64; 2],
    /// How many elements at each end of a strip are wrong.
    pub margins: [i64; 2],
}

/// How far `index` is from the reader's own along the last two axes, if it is near and the same along the others.
pub(super) fn shift(shape: &Shape, index: &[Size]) -> Option<[i64; 2]> {
    let mut distances = index.iter().zip(shape.indices()).map(|(at, own)| (at - own).as_constant()).rev();
    let (right, down) = (distances.next()??, distances.next().unwrap_or(Some(0))?);
    let is_near = down.abs().max(right.abs()) <= STENCIL_LANES;
    (is_near && distances.all(|distance| distance == Some(0))).then_some([down, right])
}

impl Pipeline {
    /// Which row of the window of `read` is `down` from the one that `reader` produces.
    pub fn age(&self, reader: &Stage, read: NodeId, down: i64) -> i64 {
        reader.lag - down - self.0[&read].lag
    }

    /// The widest margins of any stage.
    pub fn margins(&self) -> [i64; 2] {
        [0, 1].map(|side| self.0.values().map(|stage| stage.margins[side]).max().unwrap_or(0))
    }
}

impl Fusion {
    /// The fusion as a pipeline, if it can be one.
    pub fn pipeline(&self, core: &Core) -> Option<Pipeline> {
        let shape = &core[self.members[0].node].ty.shape;
        let mut pipeline = Pipeline(BTreeMap::new());
        for member in &self.members {
            let is_plain = core[member.node].ty.shape == *shape && member.order.is_sorted();
            // Beyond the edges the stages hold rubbish, which must not choose an address or raise a fault.
            let in_reach = |access: &super::group::Access| match &access.offset {
                _ if access.shift.is_some() => true,
                Some(at) => self.member(access.node).is_none() && at.vars().iter().all(|it| it.index() < shape.len()),
                None => false,
            };
            if shape.is_empty() || !is_plain || member.faults || !member.accesses.iter().all(in_reach) {
                return None;
            }
            let reads: Vec<_> = member.accesses.iter().filter_map(|it| Some((it.node, it.shift?))).collect();
            let behind = reads.iter().filter_map(|(read, [down, _])| Some(pipeline.0.get(read)?.lag + down));
            pipeline.0.insert(member.node, Stage { lag: behind.max().unwrap_or(0), reads, ..Stage::default() });
        }
        for member in &self.members {
            let Stage { reads, lag, .. } = pipeline.0[&member.node].clone();
            for (read, [down, _]) in reads.into_iter().filter(|(read, _)| self.member(*read).is_none()) {
                let loaded = pipeline.0.entry(read).or_insert(Stage { lag: i64::MAX, ..Stage::default() });
                loaded.lag = loaded.lag.min(lag - down);
            }
        }
        for member in &self.members {
            let mut reader = pipeline.0[&member.node].clone();
            for (read, [down, right]) in reader.reads.clone() {
                let age = pipeline.age(&reader, read, down);
                let read = pipeline.0.get_mut(&read)?;
                read.depth = read.depth.max(age + 1);
                reader.warm_up = reader.warm_up.max(read.warm_up + age);
                for (side, outwards) in [-right, right].into_iter().enumerate() {
                    read.reach[side] = read.reach[side].max(outwards);
                    reader.margins[side] = reader.margins[side].max(read.margins[side] + outwards.max(0));
                }
            }
            pipeline.0.insert(member.node, Stage { depth: 1, ..reader });
        }
        let registers = pipeline.0.iter().map(|(&node, Stage { depth, reach, .. })| {
            depth * (reach[0] + STENCIL_LANES + reach[1]) * core[node].ty.dtype.bytes().div_ceil(4) as i64
        });
        let fits = registers.sum::<i64>() <= MAX_REGISTERS && pipeline.margins().iter().sum::<i64>() <= MAX_MARGINS;
        fits.then_some(pipeline)
    }

    /// The stencil that does the work of both fusions.
    pub(super) fn stencil_with(&self, guest: &Fusion, core: &Core) -> Result<Joined, Boundary> {
        let fusion = Fusion { kind: FusionKind::Stencil, ..self.with(guest, guest.members.clone()) };
        fusion.pipeline(core).ok_or(Boundary::OtherThreads)?;
        Ok(fusion.reading(guest.accesses.clone()))
    }
}
