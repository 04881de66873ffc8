//! The loads of a run that are *fetched* ahead: copied to shared memory by `cp.async`, so that no thread waits for them.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use indexmap::IndexMap;

use crate::lower::Lowering;
use crate::scalar::{Body, Expr, Load, Packed, ValueId};
use crate::schedule::{COLUMN, ROW};
use crate::size::Size;

/// What `cp.async` can copy, from the most.
const WIDTHS: [u32; 3] = [16, 8, 4];
/// The most that is fetched for one run. Any other loads are made when they are needed.
const MAX_BYTES: u32 = 80;

/// Adjacent elements that one instruction copies.
pub struct Chunk {
    /// The load of the first.
    pub first: Load,
    pub elements: u32,
    /// What they take in shared memory. A lone element of under 4 bytes comes with the word that it lies in.
    pub bytes: u32,
    /// The loads that it serves, each with its place among the elements.
    pub served: Vec<(ValueId, usize)>,
}

impl Chunk {
    /// The values of `body` that spread one of its pairs of bytes, each with that pair's number.
    pub fn spread_pairs(&self, body: &Body) -> Vec<(ValueId, usize)> {
        let place = |load: ValueId| self.served.iter().find(|(served, _)| *served == load).map(|&(_, at)| at);
        let pair = |expr: &Expr| {
            let Expr::Packed(Packed::Spread, bytes) = expr else { return None };
            let first = place(bytes[0])?;
            (first % 2 == 0 && place(bytes[1])? == first + 1).then_some(first / 2)
        };
        body.iter().filter_map(|(id, value)| Some((id, pair(&value.expr)?))).collect()
    }

    /// Whether it and `next` are as wide as can be, and one follows the other in memory.
    pub fn is_continued_by(&self, next: &Chunk) -> bool {
        let after = Load { offset: &self.first.offset + self.elements, ..self.first.clone() };
        [self.bytes, next.bytes] == [WIDTHS[0]; 2] && next.first == after
    }
}

/// The chunks that hold what `values` load for their own row and run, from the widest.
pub fn chunks(lowering: &Lowering<'_>, values: &[ValueId]) -> Vec<Chunk> {
    let mut by_start = IndexMap::<Load, Vec<(ValueId, i64)>>::new();
    for (id, load) in own_loads(lowering, values) {
        let position = load.offset.constant_term();
        by_start.entry(Load { offset: &load.offset - position, ..load }).or_default().push((id, position));
    }

    let mut chunks = Vec::new();
    for (start, mut loads) in by_start {
        let tensor = &lowering.reads[start.slot];
        let element_bytes = tensor.dtype.bytes() as u32;
        while let Some(&(_, position)) = loads.first() {
            let span = |elements: u32| {
                let first = position - position.rem_euclid(elements.into());
                first..first + i64::from(elements)
            };
            let is_aligned = |size: &Size, elements: u32| size.exact_div(&elements.into()).is_some();
            let is_worthwhile = |&elements: &u32| {
                let used = loads.iter().filter(|(_, at)| span(elements).contains(at)).count() as u32;
                is_aligned(&start.offset, elements)
                    && (used == elements || (2 * used > elements && is_aligned(&tensor.shape.elements(), elements)))
            };
            let elements = WIDTHS
                .map(|bytes| bytes / element_bytes)
                .into_iter()
                .filter(|&it| it > 0)
                .find(is_worthwhile)
                .unwrap_or(1);

            let span = span(elements);
            let served =
                loads.extract_if(.., |(_, at)| span.contains(at)).map(|(id, at)| (id, (at - span.start) as usize));
            chunks.push(Chunk {
                first: Load { offset: &start.offset + span.start, ..start.clone() },
                elements,
                bytes: (elements * element_bytes).max(4),
                served: served.collect(),
            });
        }
    }
    chunks.sort_by_key(|chunk| Reverse(chunk.bytes));
    chunks
}

/// Drops the chunks whose word could reach past the end of their tensor, and the last ones if they are too many.
pub fn keep_fetchable(lowering: &Lowering<'_>, chunks: &mut Vec<Chunk>) {
    chunks.retain(|chunk| {
        let tensor = &lowering.reads[chunk.first.slot];
        let fills_its_words = chunk.elements as usize * tensor.dtype.bytes() >= 4;
        fills_its_words || (tensor.shape.elements() * tensor.dtype.bytes()).exact_div(&4.into()).is_some()
    });
    let mut total = 0;
    chunks.retain(|chunk| {
        total += chunk.bytes;
        total <= MAX_BYTES
    });
}

/// The values that `values` need, themselves included.
pub fn needed(lowering: &Lowering<'_>, values: &[ValueId]) -> BTreeSet<ValueId> {
    let mut needed = BTreeSet::from_iter(values.iter().copied());
    let mut pending = values.to_vec();
    while let Some(id) = pending.pop() {
        pending.extend(lowering.body[id].expr.operands().into_iter().filter(|operand| needed.insert(*operand)));
    }
    needed
}

/// The loads that move with the row or the run, and whose place depends on no other such load.
fn own_loads(lowering: &Lowering<'_>, values: &[ValueId]) -> Vec<(ValueId, Load)> {
    let mut follows_own = BTreeSet::new();
    let mut own = Vec::new();
    for id in needed(lowering, values) {
        let value = &lowering.body[id];
        if value.expr.operands().iter().any(|operand| follows_own.contains(operand)) {
            follows_own.insert(id);
        } else if let Expr::Load(load) = &value.expr
            && (load.offset.uses(ROW) || load.offset.uses(COLUMN))
        {
            follows_own.insert(id);
            own.extend((lowering.reads[load.slot].dtype == value.dtype).then(|| (id, load.clone())));
        }
    }
    own
}
