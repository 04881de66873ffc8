//! Writes the loads that a reduction makes ahead of its passes, which then find them in registers or shared memory.

use std::cmp::Reverse;

use super::ColumnLoop;
use super::passes::Passes;
use crate::emit::kernel_writer::VectorLoad;
use crate::emit::slot_writer::SlotWriter;
use crate::emit::template::Code;
use crate::scalar::{Expr, ValueId};
use crate::schedule::{ColumnTile, ROW, RowCache, SharedMemory, parameters};

parameters! {
    pub struct ColumnTileCode => {
        columns: u32,
        /// The struct that holds one column's values.
        alignment: usize,
        fields: Code,
        /// Puts those of `column` in `tile[at]`.
        fetch: Code,
        /// Declare and load the values of a thread's rows. NVRTC would load them again after each barrier.
        row_declarations: Code,
        row_loads: Code,
    }
}

/// The vector loads of what belongs to one row and column, from the widest, so that all are aligned in shared memory.
fn row_loads(passes: &Passes<'_>) -> Vec<(ValueId, VectorLoad)> {
    let writer = &passes.writer;
    let reduction = passes.reduction;
    let loads = writer.body.iter().filter_map(|(id, _)| {
        let vector = writer.vector_load(id, reduction.tiling.vector_width)?;
        let is_of_row = vector.first.offset.uses(ROW) || reduction.rows == 1;
        (is_of_row && writer.variance(id).by_column && !passes.waits(id)).then_some((id, vector))
    });
    let mut loads: Vec<_> = loads.collect();
    loads.sort_by_key(|(id, vector)| Reverse((writer.variance(*id).by_element, vector.dtype.bytes())));
    loads
}

/// Whether `value` is a load that has no guard, and whose address depends on no data.
fn is_direct_load(passes: &Passes<'_>, value: ValueId) -> bool {
    let expr = &passes.writer.body[value].expr;
    matches!(expr, Expr::Load(_)) && expr.operands().is_empty()
}

/// The loop that fills the row cache with what several passes need.
pub fn cache_row(passes: &mut Passes<'_>) -> Option<ColumnLoop> {
    let tiling = passes.reduction.tiling;
    let columns = tiling.columns_per_thread?;
    let computed: Vec<_> = (0..passes.count).map(|pass| passes.values(pass)).collect();
    let is_reused = |id: &ValueId| computed.iter().filter(|values| values.contains(id)).count() > 1;

    let mut slot = SlotWriter::new(&passes.writer, tiling.vector_width);
    let mut shared = SharedMemory::default();
    let mut declarations = Vec::new();
    let mut cached = Vec::new();
    for (id, vector) in row_loads(passes).into_iter().filter(|(id, _)| is_reused(id)) {
        let ty = vector.ty();
        match tiling.row_cache {
            RowCache::Registers => {
                declarations.push(format!("{ty} cached{id}[{columns}];"));
                let call = slot.load(&vector);
                slot.once(format!("cached{id}[item] = {call};"));
                cached.push((id, format!("cached{id}[item]")));
            }
            RowCache::Shared(_) if is_direct_load(passes, id) && vector.width == tiling.vector_width => {
                let offset = shared.allocate(columns * tiling.threads() * vector.width * vector.dtype.bytes() as u32);
                declarations.push(format!("auto* cached{id} = ({ty}*)(dynamic_shared() + {offset}) + threadIdx.x;"));
                let place = format!("cached{id}[item * {}]", tiling.threads());
                let address = slot.address(&vector);
                slot.once(format!("cp_async_vector({place}, {address});"));
                cached.push((id, place));
            }
            _ => {}
        }
    }
    let work = slot.finish();
    passes.writer.cached.extend(cached);
    (!work.is_empty()).then(|| ColumnLoop {
        comment: Code("What several passes need is loaded once.".into()),
        declarations: Code(declarations.join("\n")),
        work: Code(work),
        after: Code(if shared.bytes() > 0 { "cp_async_wait_all();" } else { "" }.into()),
        ..ColumnLoop::default()
    })
}

/// The loop that starts a team's next row towards the L2 cache, if teams take the rows in turn.
pub fn prefetch_next_row(passes: &Passes<'_>) -> Option<ColumnLoop> {
    if passes.reduction.column_totals.is_empty() {
        return None;
    }
    let mut slot = SlotWriter::new(&passes.writer, passes.reduction.tiling.vector_width);
    row_loads(passes).into_iter().filter(|(id, _)| is_direct_load(passes, *id)).for_each(|(id, _)| slot.prefetch(id));
    let work = slot.finish();
    (!work.is_empty()).then(|| ColumnLoop {
        condition: Code("wanted_row + parts < rows".into()),
        hoisted: Code("const index row = wanted_row + parts;".into()),
        work: Code(work),
        ..ColumnLoop::default()
    })
}

/// Stages the loads of `tile` in shared memory, and keeps those of a thread's rows in registers.
pub fn stage_columns(passes: &mut Passes<'_>, tile: &ColumnTile) -> ColumnTileCode {
    let writer = &passes.writer;
    let vector_width = passes.reduction.tiling.vector_width;
    let mut cached = Vec::new();

    let mut staged = Vec::from_iter(tile.loads.iter().filter_map(|&id| Some((id, writer.vector_load(id, 1)?))));
    staged.sort_by_key(|(_, load)| Reverse(load.dtype.bytes()));
    let fields = Vec::from_iter(staged.iter().map(|(id, load)| format!("{} v{id};", load.ty())));
    // Each field counts as a word at least, so that a narrow column is still read by one instruction.
    let bytes: usize = staged.iter().map(|(_, load)| load.dtype.bytes().max(4)).sum();
    let mut fetch = SlotWriter::new(writer, 1);
    let calls = Vec::from_iter(staged.iter().map(|(_, load)| fetch.load(load)));
    fetch.once(format!("tile[at] = {{{}}};", calls.join(", ")));
    cached.extend(staged.iter().map(|(id, _)| (*id, format!("staged.v{id}"))));

    let mut row_declarations = Vec::new();
    let mut row_loads = SlotWriter::new(writer, vector_width);
    for (id, value) in writer.body.iter().filter(|(id, _)| is_direct_load(passes, *id)) {
        if writer.variance(id).by_element && !writer.variance(id).by_column {
            row_declarations.push(format!("Vector<{}, {vector_width}> of_rows{id};", value.dtype.computed_as()));
            let element = row_loads.value(id);
            row_loads.for_each_element(format!("of_rows{id}.elements[element] = {element};"));
            cached.push((id, format!("of_rows{id}")));
        }
    }

    let code = ColumnTileCode {
        columns: tile.columns,
        alignment: bytes.next_power_of_two().min(16),
        fields: Code(fields.join("\n")),
        fetch: Code(fetch.finish()),
        row_declarations: Code(row_declarations.join("\n")),
        row_loads: Code(row_loads.finish()),
    };
    passes.writer.cached.extend(cached);
    code
}
