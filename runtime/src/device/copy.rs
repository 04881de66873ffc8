//! Copies between views, and fills.

use std::sync::Arc;

use bytemuck::Pod;

use super::driver::{Address, End, Operation, Space, Transfer};
use super::view::{Region, invalid};
use super::{Access, Memory, Queue, Stream, View, ViewMut};
use crate::Result;
use crate::error::located;

/// The longest pitch that a GPU's copy takes.
const MOST_PITCH: usize = i32::MAX as usize;

/// Copies elements to, from, within or between devices, and waits for that.
///
/// The shapes must be the same, unless one side's elements are adjacent and as many as the other's.
#[track_caller]
pub fn copy<'a, 'b, T: Pod>(from: impl Into<View<'a, T>>, to: impl Into<ViewMut<'b, T>>) -> Result<()> {
    let from = from.into().region;
    let to = to.into().region;
    located(|| between(None, from, to))
}

impl Stream {
    /// Queues a [`copy`]. It waits only if one side is a slice, or is out of this device's reach.
    #[track_caller]
    pub fn copy<'a, 'b, T: Pod>(&self, from: impl Into<View<'a, T>>, to: impl Into<ViewMut<'b, T>>) -> Result<()> {
        let from = from.into().region;
        let to = to.into().region;
        located(|| between(Some(&self.queue), from, to))
    }
}

fn between(on: Option<&Arc<Queue>>, from: Region<'_>, to: Region<'_>) -> Result<()> {
    let (from, to) = match (from.len() == to.len(), from.shape == to.shape) {
        (true, true) => (from, to),
        (true, false) if from.is_dense() => (from.reshape(&to.shape)?, to),
        (true, false) if to.is_dense() => (from.clone(), to.reshape(&from.shape)?),
        _ => return Err(invalid("copy", format!("cannot copy {from} to {to}: the shapes differ"))),
    };
    transfer(on, [from.memory, to.memory], |[source, target]| rectangles(&from, &to, [source, target]))
}

/// Does the transfers that `list` gives for the spaces of the two `ends`, which hold all that they touch. It waits for
/// them unless they can be left `on` a stream.
pub(super) fn transfer<I: IntoIterator<Item = Transfer>>(
    on: Option<&Arc<Queue>>,
    ends: [Option<&Memory>; 2],
    list: impl FnOnce([Space; 2]) -> I,
) -> Result<()> {
    // A GPU reaches the emulator's memory, which is the host's, but not the other way round.
    let contexts = on.map(|queue| queue.context()).into_iter().chain(ends.iter().flatten().map(|end| end.context()));
    let context = contexts.min_by_key(|context| context.driver.is_host());
    let context = context.ok_or_else(|| invalid("copy", "neither side is on a device or pinned"))?;
    let given = on.filter(|queue| queue.context() == context);
    let queue = given.map_or_else(|| context.stream(), |queue| Ok(queue.clone()))?;
    let is_hosted = |end: &Memory| end.context() != context && end.context().driver.is_host();
    let waits = given.is_none() || ends.iter().any(|end| end.is_none_or(is_hosted));

    let mut access = if waits { Access::on(&queue) } else { Access::marked(&queue) };
    let [from, to] = ends;
    from.map(|from| access.read(from)).transpose()?;
    to.map(|to| access.write(to)).transpose()?;
    let spaces = ends.map(|end| end.filter(|end| !is_hosted(end)).map_or(Space::Host(None), Memory::space));
    // SAFETY: the ranges are within the ends, whose other users the stream is behind. An end that cannot keep itself
    // alive until the stream is done with it is waited for here, whatever happens.
    let issue = |transfer| unsafe { context.driver.issue(queue.raw(), &Operation::Transfer(Box::new(transfer))) };
    let issued = list(spaces).into_iter().try_for_each(issue);
    if !waits {
        return issued.and_then(|()| access.finish());
    }
    queue.synchronize().and(issued)?;
    to.inspect(|to| to.forget_uses());
    from.map_or(Ok(()), Memory::settle)
}

/// An axis of a copy: its extent, and its stride in bytes on either side.
type Axis = (usize, [usize; 2]);

/// The few transfers that copy between two regions of one shape.
fn rectangles(from: &Region<'_>, to: &Region<'_>, spaces: [Space; 2]) -> impl Iterator<Item = Transfer> + use<> {
    let item = from.item.bytes;
    let starts = [from.start, to.start];
    let is_empty = from.len() == 0 || item == 0;
    // From the bytes of an element outwards, with axes merged where one goes on from the other on both sides.
    let mut axes: Vec<Axis> = vec![(item, [1, 1])];
    let given = from.shape.iter().zip(from.strides()).zip(to.strides()).rev();
    for ((&extent, source), target) in given.filter(|((extent, _), _)| **extent > 1 && !is_empty) {
        let strides = [source * item, target * item];
        let last = axes.len() - 1;
        let (inner, steps) = &mut axes[last];
        if steps.map(|step| step * *inner) == strides { *inner *= extent } else { axes.push((extent, strides)) }
    }

    let bytes = axes.remove(0).0;
    let mut take =
        |fits: &dyn Fn([usize; 2]) -> bool| axes.iter().position(|axis| fits(axis.1)).map(|at| axes.remove(at));
    let lines = take(&|strides| strides.iter().all(|stride| (bytes..=MOST_PITCH).contains(stride)));
    let (rows, pitches) = lines.unwrap_or((1, [bytes; 2]));
    let stacks = |strides: [usize; 2]| {
        lines.is_some()
            && strides.iter().zip(pitches).all(|(stride, pitch)| stride % pitch == 0 && stride / pitch >= rows)
    };
    let (planes, gaps) = take(&stacks).unwrap_or((1, pitches.map(|pitch| pitch * rows)));

    let count = if is_empty { 0 } else { axes.iter().map(|(extent, _)| extent).product() };
    (0..count).map(move |position: usize| {
        let [from, to] = [0, 1].map(|side| {
            let step =
                |(rest, offset), (extent, strides): &Axis| (rest / extent, offset + rest % extent * strides[side]);
            let address = starts[side] + axes.iter().fold((position, 0), step).1 as Address;
            End { space: spaces[side], address, pitch: pitches[side], rows: gaps[side] / pitches[side] }
        });
        Transfer { from, to, extent: [bytes, rows, planes] }
    })
}

impl<T: Pod> ViewMut<'_, T> {
    /// Queues setting every element, which must be on a device.
    #[track_caller]
    pub fn fill(self, value: T) -> Result<()> {
        located(|| fill(self.region, bytemuck::bytes_of(&value)))
    }

    /// Queues setting every byte of the elements, which must be on a device.
    #[track_caller]
    pub fn fill_bytes(self, byte: u8) -> Result<()> {
        located(|| fill(self.region, &vec![byte; size_of::<T>()]))
    }
}

/// Sets every element of `region` to `value`.
pub(super) fn fill(region: Region<'_>, value: &[u8]) -> Result<()> {
    let memory = region.memory.filter(|memory| memory.space() == Space::Device);
    let memory = memory.ok_or_else(|| invalid("fill", "the elements are on the host: fill them as a slice"))?;
    let context = memory.context();
    let to = region.start;
    let queue = context.stream()?;
    let bytes = region.len().saturating_mul(value.len());
    if bytes == 0 {
        return Ok(());
    }
    if !region.is_dense() {
        let dense = Memory::new(context, bytes)?;
        let shape = region.shape.to_vec();
        let dense = Region::whole(&dense, region.item, &shape);
        return fill(dense.clone(), value).and_then(|()| between(Some(&queue), dense, region));
    }

    let mut access = Access::on(&queue);
    access.write(memory)?;
    let repeats =
        |period: usize| value.len().is_multiple_of(period) && value.chunks(period).all(|part| *part == value[..period]);
    // SAFETY: every range is within the region, which is borrowed exclusively, and the stream is behind its users.
    unsafe {
        let issue = |operation| context.driver.issue(queue.raw(), &operation);
        if repeats(1) {
            issue(Operation::Fill { to, byte: value[0], bytes })?;
        } else if repeats(4) && to.is_multiple_of(4) {
            issue(Operation::FillWords { to, word: bytemuck::pod_read_unaligned(&value[..4]), words: bytes / 4 })?;
        } else {
            // One element is written, and what is there is then doubled until it is enough.
            context.driver.write(queue.raw(), to, value)?;
            for done in (0..).map(|times| value.len() << times).take_while(|&done| done < bytes) {
                issue(Operation::Copy { from: to, to: to + done as Address, bytes: done.min(bytes - done) })?;
            }
        }
    }
    access.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rectangle_is_one_transfer() {
        let data = [0f32; 120];
        let extents = |shape: [usize; 3], strides| {
            let from = View::from(&data).strided(shape, strides).unwrap().region;
            let to = View::from(&data[..from.len()]).reshape(shape).unwrap().region;
            Vec::from_iter(rectangles(&from, &to, [Space::Device; 2]).map(|transfer| transfer.extent))
        };
        assert_eq!(extents([4, 5, 6], [30, 6, 1]), [[480, 1, 1]]);
        assert_eq!(extents([4, 5, 2], [30, 6, 1]), [[8, 20, 1]]);
        assert_eq!(extents([4, 3, 2], [30, 6, 1]), [[8, 3, 4]]);
        assert_eq!(extents([2, 3, 2], [31, 6, 1]), [[8, 3, 1]; 2]);
    }
}
