//! Arguments the templates of row and column reductions: divides the arithmetic into passes over the columns.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use serde::Serialize;
use tera::Context;

use super::section::{Section, accumulator, lane_loop};
use super::tile::Tile;
use super::writer::Writer;
use super::{render, syntax};
use crate::dtype::DType;
use crate::error::Result;
use crate::scalar::{Body, Expr, Func, Reducer, ValueId};
use crate::schedule::{COLUMN, Direction, ELEMENT, Hold, ROW, Reduction, WARP};
use crate::size::Size;

/// A loop is unrolled to about this many scalar expressions, so that several loads are in flight.
const UNROLLED_VALUES: usize = 512;

/// One walk over a thread's columns.
#[derive(Default, Serialize)]
struct Walk {
    comment: &'static str,
    declare: String,
    condition: &'static str,
    before: String,
    work: String,
    /// The same work for an element that is in no whole vector.
    edge: String,
    after: String,
}

struct Passes<'a> {
    reduction: &'a Reduction,
    /// Writes for a vector, and for an element at the edge of a row.
    vector: Writer<'a>,
    edge: Option<Writer<'a>>,
    /// For each value, the number of passes that must finish before it is known.
    depth: Vec<usize>,
    count: usize,
}

pub fn fill<'a>(writer: Writer<'a>, reduction: &'a Reduction, context: &mut Context) -> Result<&'static str> {
    let (tiling, mut passes) = (reduction.tiling, Passes::new(writer, reduction));
    let mut walks = passes.hold();
    let tile = if let Hold::Tiles(columns) = tiling.hold {
        Tile::hold(&mut passes.vector, columns, tiling.vector_width)
    } else {
        None
    };
    context.insert("tile", &tile);
    walks.extend((0..passes.count).map(|pass| passes.pass(pass)));
    if !reduction.across.is_empty() {
        let totals = passes.walk(|section| {
            let stores = reduction.across.iter().enumerate();
            stores.for_each(|(at, (_, store))| section.store_as(store, &passes.across(at)));
        });
        walks.push(Walk { comment: "After a team's last row.", condition: "wanted_row + parts >= rows", ..totals });
    }
    let (writer, along_rows) = (&passes.vector, tiling.direction == Direction::Row);
    let mut finish = writer.section(if along_rows { 1 } else { tiling.vector_width });
    reduction.row_stores.iter().for_each(|store| finish.store(store));
    context.insert("finish", &finish.finish());
    context.insert("walks", &walks);

    #[derive(Serialize)]
    struct Total {
        element: &'static str,
        identity: String,
    }
    let totals = reduction.across.iter().map(|(reducer, store)| {
        let dtype = writer.kernel.writes[store.slot];
        Total { element: dtype.name(), identity: syntax::literal(reducer.identity(dtype)) }
    });
    context.insert("across", &totals.collect::<Vec<_>>());
    context.insert("peeled", &passes.edge.is_some());
    // With more exchanges than one, no thread can get back to the first while another is still reading it.
    context.insert("lone_exchange", &(tiling.team > WARP && passes.depth.iter().max() == Some(&1)));
    let Reduction { rows, columns, length, parts, .. } = reduction;
    let extents = [("rows", rows), ("columns", columns), ("length", length), ("parts", parts)];
    extents.into_iter().for_each(|(name, size)| context.insert(name, &writer.extent(size)));
    let in_registers = tiling.items.is_some() && !matches!(tiling.hold, Hold::Shared(_));
    let unroll = (UNROLLED_VALUES / (passes.depth.len() * tiling.vector_width as usize).max(1)).clamp(1, 4) as u32;
    let unroll = if tiling.unroll > 0 { tiling.unroll } else { unroll };
    let constants = [
        ("vector_width", tiling.vector_width),
        ("team", tiling.team),
        ("cluster", tiling.cluster),
        ("block_rows", tiling.rows),
        ("items", tiling.items.unwrap_or(0)),
        ("resident", tiling.resident / tiling.threads()),
        ("unroll", if in_registers { 0 } else { unroll }),
    ];
    constants.into_iter().for_each(|(name, value)| context.insert(name, &value));
    context.insert("passes", render("reduce/passes", context)?.trim());
    Ok(match along_rows {
        _ if !reduction.across.is_empty() => "reduce/row_and_column",
        true => "reduce/row",
        false => "reduce/column",
    })
}

impl<'a> Passes<'a> {
    fn new(writer: Writer<'a>, reduction: &'a Reduction) -> Passes<'a> {
        let Reduction { tiling, rows, columns, length, .. } = reduction;
        let depth = writer
            .kernel
            .body
            .fold(|value, operands| operands.max().unwrap_or(0) + usize::from(matches!(value.expr, Expr::Reduce(..))));
        let stores = reduction.walked_stores();
        let count = stores.map(|store| depth[store.value.index()] + 1).chain(depth.iter().copied()).max().unwrap_or(0);
        let (vector_width, row) = (Size::from(tiling.vector_width), Size::index(ROW, rows));
        let element = Size::index(ELEMENT, &vector_width);
        let (vector, edge) = match tiling.direction {
            _ if !tiling.ragged => (writer, None),
            Direction::Column => (writer.with(ROW, (row * &vector_width + element).minimum(&(length - 1))), None),
            Direction::Row => {
                let first = (&row * length).ceil_div(&vector_width) + Size::index(COLUMN, columns);
                (writer.with(COLUMN, first * vector_width - row * length + element), Some(writer))
            }
        };
        Passes { reduction, vector, edge, depth, count }
    }

    fn body(&self) -> &'a Body {
        &self.vector.kernel.body
    }

    /// The reductions that `pass` gathers.
    fn reductions(&self, pass: usize) -> impl Iterator<Item = (ValueId, Reducer, ValueId)> {
        self.body().iter().filter_map(move |(id, value)| match value.expr {
            Expr::Reduce(reducer, element) if self.depth[id.index()] == pass + 1 => Some((id, reducer, element)),
            _ => None,
        })
    }

    /// The values that `pass` computes. It finds earlier reductions finished.
    fn needs(&self, pass: usize) -> BTreeSet<ValueId> {
        let stores = self.reduction.walked_stores();
        let mut found: BTreeSet<_> = self.reductions(pass).map(|(.., element)| element).collect();
        found.extend(stores.filter(|_| pass + 1 == self.count).map(|store| store.value));
        for (id, value) in self.body().iter().rev() {
            if found.contains(&id) && !matches!(value.expr, Expr::Reduce(..)) {
                found.extend(value.expr.operands());
            }
        }
        found
    }

    fn walk(&self, write: impl Fn(&mut Section<'_>)) -> Walk {
        let mut section = self.vector.section(self.reduction.tiling.vector_width);
        write(&mut section);
        let edge = self.edge.iter().map(|writer| {
            let mut section = writer.section(1);
            write(&mut section);
            section.finish()
        });
        Walk { before: section.take_hoisted(), work: section.finish(), edge: edge.collect(), ..Walk::default() }
    }

    /// The walks that fetch a row before its passes. From now on, what they load is held.
    fn hold(&mut self) -> Vec<Walk> {
        let (Reduction { tiling, rows, across, .. }, writer) = (self.reduction, &self.vector);
        let needs: Vec<_> = (0..self.count).map(|pass| self.needs(pass)).collect();
        let (mut section, mut next) = (writer.section(tiling.vector_width), writer.section(tiling.vector_width));
        let (mut declare, mut held, mut used) = (Vec::new(), Vec::new(), 0);
        let items = tiling.items.unwrap_or(0);
        let mut loads: Vec<_> = writer.body.iter().collect();
        // In shared memory the widest go first, so that all are aligned.
        loads.sort_by_key(|(id, value)| Reverse((writer.varies(*id).element, value.dtype.bytes())));
        for (id, value) in loads {
            let (Expr::Load(load), Some((start, count))) = (&value.expr, writer.whole_load(id, tiling.vector_width))
            else {
                continue;
            };
            let is_own = writer.varies(id).column && (start.uses(ROW) || *rows == 1) && self.depth[id.index()] == 0;
            let (is_plain, vector) = (value.expr.operands().is_empty(), format!("Vector<{}, {count}>", value.dtype));
            if is_own && is_plain && !across.is_empty() {
                let address = next.address(load, value.dtype, &start);
                next.push(format!("prefetch({address});"));
            }
            match tiling.hold {
                _ if !is_own || needs.iter().filter(|needed| needed.contains(&id)).count() < 2 => {}
                Hold::Registers => {
                    declare.push(format!("{vector} held{id}[{items}];"));
                    let call = section.load(load, value.dtype, &start, count);
                    section.push(format!("held{id}[item] = {call};"));
                    held.push((id, format!("held{id}[item]")));
                }
                Hold::Shared(_) if is_plain && count == tiling.vector_width => {
                    declare.push(format!("auto* held{id} = ({vector}*)(dynamic_shared() + {used}) + threadIdx.x;"));
                    used += items * tiling.threads() * count * value.dtype.bytes() as u32;
                    let (place, address) =
                        (format!("held{id}[item * {}]", tiling.threads()), section.address(load, value.dtype, &start));
                    section.push(format!("fetch({place}, {address});"));
                    held.push((id, place));
                }
                _ => {}
            }
        }
        let after = if used > 0 { "await_copies();".into() } else { String::new() };
        let (comment, declare) = ("What several passes need is loaded once.", declare.join("\n"));
        let load = Walk { comment, declare, after, work: section.finish(), ..Walk::default() };
        let (condition, before) = ("wanted_row + parts < rows", "const index row = wanted_row + parts;".into());
        let prefetch = Walk { condition, before, work: next.finish(), ..Walk::default() };
        self.vector.held = held.into_iter().collect();
        [load, prefetch].into_iter().filter(|walk| !walk.work.is_empty()).collect()
    }

    fn pass(&self, pass: usize) -> Walk {
        let (Reduction { tiling, element_stores, across, .. }, writer) = (self.reduction, &self.vector);
        let walk = self.walk(|section| {
            for (id, reducer, element) in self.reductions(pass) {
                self.gather(section, &accumulator(id, writer.varies(id)), reducer, element);
            }
            if pass + 1 == self.count {
                for (at, (reducer, store)) in across.iter().enumerate() {
                    self.gather(section, &self.across(at), *reducer, store.value);
                }
                element_stores.iter().for_each(|store| section.store(store));
            }
        });
        let declare = self.reductions(pass).map(|(id, reducer, _)| {
            let dtype = self.body()[id].dtype.computed_as();
            let (identity, vector_width) = (syntax::literal(reducer.identity(dtype)), tiling.vector_width as usize);
            match writer.varies(id).element {
                true => format!("{dtype} total{id}[{vector_width}] = {{{}}};", vec![identity; vector_width].join(", ")),
                false => format!("{dtype} total{id} = {identity};"),
            }
        });
        // Checks are hoisted out of the walk, so one that has no columns must not start. The totals of a team without a
        // row are identities, and an empty row may have any index.
        let may_be_empty = !Size::ONE.at_most(&self.reduction.columns);
        let is_hasty = |&id: &ValueId| {
            self.body()[id].expr.is_check() && !writer.varies(id).column && (may_be_empty || self.depth[id.index()] > 0)
        };
        let has_columns = if self.edge.is_some() { "length > 0" } else { "columns > 0" };
        let condition = if self.needs(pass).iter().any(is_hasty) { has_columns } else { "" };
        let (declare, after) = (declare.collect::<Vec<_>>().join("\n"), self.exchange(pass).join("\n"));
        Walk { declare, condition, after, ..walk }
    }

    /// This thread's total of the reduction across the rows at `position`.
    fn across(&self, position: usize) -> String {
        format!("across{position}[item][{}]", if self.reduction.tiling.vector_width > 1 { "element" } else { "0" })
    }

    /// Adds the statement that combines `element` into `total`.
    fn gather(&self, section: &mut Section<'_>, total: &str, reducer: Reducer, element: ValueId) {
        let dtype = self.body()[element].dtype.computed_as();
        match &self.body()[element].expr {
            Expr::Apply(Func::Mul, factors) if reducer == Reducer::Sum && dtype.is_float() => {
                let fused = |[a, b]: [String; 2]| format!("{total} = {};", syntax::fma(dtype, [a, b, total.into()]));
                section.statement([factors[0], factors[1]], fused);
            }
            _ => section
                .statement([element], |[element]| format!("{total} = {};", combined(reducer, dtype, total, &element))),
        }
    }

    /// The statements that give every member of a team the totals of `pass`. Along a row, they share one barrier.
    fn exchange(&self, pass: usize) -> Vec<String> {
        let tiling = self.reduction.tiling;
        let (mut send, mut receive) = (Vec::new(), Vec::new());
        for (id, reducer, _) in self.reductions(pass).filter(|_| tiling.team > 1) {
            let (varies, dtype) = (self.vector.varies(id), self.body()[id].dtype.computed_as());
            let (total, result) = (accumulator(id, varies), combined(reducer, dtype, "a", "b"));
            send.push(format!("auto combine{id} = []({dtype} a, {dtype} b) -> {dtype} {{ return {result}; }};"));
            let (stride, size) = match tiling.direction {
                Direction::Row => (1, tiling.team.min(WARP)),
                Direction::Column => (tiling.rows, tiling.team),
            };
            let within = format!("{total} = reduce_team<{stride}, {size}>({total}, combine{id});");
            send.push(if varies.element { lane_loop(tiling.vector_width, &[within]) } else { within });
            if size < tiling.team {
                send.push(format!("__shared__ {dtype} warps{id}[{}];", tiling.team / WARP));
                send.push(match tiling.cluster {
                    1 => format!("if (member % 32 == 0) warps{id}[member / 32] = {total};"),
                    blocks => format!(
                        "if (member % 32 < {blocks}) *in_block(&warps{id}[member / 32], member % 32) = {total};"
                    ),
                });
                receive.push(format!("{total} = reduce_warps(warps{id}, combine{id});"));
            }
        }
        if tiling.cluster > 1 && pass == 0 {
            send.insert(0, "await_blocks();".into());
        }
        let barrier = if tiling.cluster > 1 { "sync_cluster();" } else { "__syncthreads();" };
        send.into_iter().chain(receive.first().map(|_| barrier.into())).chain(receive).collect()
    }
}

fn combined(reducer: Reducer, dtype: DType, a: &str, b: &str) -> String {
    syntax::apply(reducer.func(), dtype, &[a.into(), b.into()])
}
