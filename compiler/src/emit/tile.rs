//! Holds what a reduction over a broadcast loads: the columns' values in shared memory, and the rows' in registers.

use std::cmp::Reverse;

use serde::Serialize;

use super::writer::Writer;
use crate::scalar::Expr;
use crate::schedule::COLUMN;

/// The values of some columns, which a block shares.
#[derive(Serialize)]
pub struct Tile {
    columns: u32,
    /// The structure that has one column's values, each in at least a word.
    alignment: usize,
    fields: String,
    /// The statements that put those of `column` in `tile[at]`.
    fetch: String,
    /// The statements that load the values of a thread's rows. NVRTC would load them again after each barrier.
    rows: String,
}

impl Tile {
    /// The tile for the loads that depend on the column alone, if there are any. From now on, `writer` finds them held.
    pub fn hold(writer: &mut Writer<'_>, columns: u32, vector_width: u32) -> Option<Tile> {
        let loads = writer.body.iter().filter_map(|(id, value)| match &value.expr {
            Expr::Load(load) if value.expr.operands().is_empty() => Some((id, load, value.dtype)),
            _ => None,
        });
        let (mut shared, own): (Vec<_>, Vec<_>) = loads.partition(|(id, ..)| writer.varies(*id).column);
        shared.retain(|(_, load, _)| load.offset.vars().into_iter().eq([COLUMN]));
        // A check may keep a team from its pass, and so from the barriers.
        if shared.is_empty() || writer.body.iter().any(|(_, value)| value.expr.is_check()) {
            return None;
        }
        shared.sort_by_key(|(.., dtype)| Reverse(dtype.bytes()));
        let fields = Vec::from_iter(shared.iter().map(|(id, _, dtype)| format!("Vector<{dtype}, 1> v{id};"))).join(" ");
        let alignment =
            shared.iter().map(|(.., dtype)| dtype.bytes().max(4)).sum::<usize>().next_power_of_two().min(16);
        let mut fetch = writer.section(1);
        let calls = Vec::from_iter(shared.iter().map(|(_, load, dtype)| fetch.load(load, *dtype, &load.offset, 1)));
        fetch.push(format!("tile[at] = {{{}}};", calls.join(", ")));

        let mut held = Vec::from_iter(shared.iter().map(|(id, ..)| (*id, format!("held.v{id}"))));
        let (mut declarations, mut rows) = (String::new(), writer.section(vector_width));
        for (id, _, dtype) in own.into_iter().filter(|(id, ..)| writer.varies(*id).element) {
            declarations += &format!("Vector<{}, {vector_width}> own{id};\n", dtype.computed_as());
            rows.statement([id], |[value]| format!("own{id}.elements[element] = {value};"));
            held.push((id, format!("own{id}")));
        }
        let rows = format!("{declarations}{{\n  {}\n}}", rows.finish().replace('\n', "\n  "));
        let tile = Tile { columns, alignment, fields, fetch: fetch.finish(), rows };
        writer.held = held.into_iter().collect();
        Some(tile)
    }
}
