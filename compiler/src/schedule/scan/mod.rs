//! Schedules scans, each in one pass over memory: a team of threads to a row, or a chain of blocks if rows are few.

use super::lines::{Lanes, Lines, Steps, Stored, THREADS, combining, each_lane};
use super::{Builder, Instance, Job, Slot, Task, WARP, fills, map};
use crate::dtype::DType;
use crate::ir::Kind;
use crate::lower::Place;
use crate::scalar::{Expr, Reducer, ValueId};
use crate::size::Size;

/// The registers in which a thread holds its share of a tile.
const HELD_WORDS: u32 = 32;
/// Walking this many tiles is no slower than starting a chain.
const WALKED_TILES: f64 = 4.0;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    vector_width: Lanes,
    /// The rows that adjacent threads are spread over.
    across: u32,
    /// The threads that share a row.
    team: u32,
    /// The vectors that each holds.
    items: u32,
    /// Whether each tile has its own block.
    chained: bool,
}

impl Variant {
    /// For scanning `lines` of `dtype`.
    pub fn new(job: Job<'_>, lines: &Lines, dtype: DType) -> Variant {
        let stride = job.costs.count(&lines.stride());
        let across = (stride.min(WARP.into()) as u32).next_power_of_two();
        let most = if across == 1 { (16 / dtype.bytes() as u32).min(8) } else { 1 };
        let vector_width = Lanes::dividing(job, lines.length(), most);
        let columns = job.capacity(lines.length()).div_ceil(vector_width.count);

        // A warp's loads are coalesced first. Then come more of them to a thread, and only then barriers.
        let held = HELD_WORDS / vector_width.count / dtype.bytes().div_ceil(4) as u32;
        let items = columns.div_ceil(WARP / across).min(held);
        let team = (columns / items).min(THREADS / across);
        let mut variant = Variant { vector_width, across, team, items, chained: false };
        variant.chained = job.costs.count(&variant.tiles(lines)) > WALKED_TILES
            && job.costs.count(&variant.bands(lines)) < f64::from(job.per_multiprocessor(8));
        variant
    }

    /// The tiles in a row.
    fn tiles(&self, lines: &Lines) -> Size {
        lines.length().ceil_div(&(self.team * self.items * self.vector_width.count).into())
    }

    /// The sets of rows that share a block.
    fn bands(&self, lines: &Lines) -> Size {
        lines.rows().ceil_div(&(THREADS / self.team).into())
    }

    /// Adds the scan along `axis` of what `read` gives at each index of `result`.
    pub fn build<'a>(
        &self,
        steps: &mut Steps<'a>,
        (reducer, axis): (Reducer, usize),
        read: impl FnOnce(&mut Builder<'a>, &[Size]) -> ValueId,
        (place, ty): &Stored,
    ) {
        let Variant { ref vector_width, across, team, items, chained } = *self;
        let (mut builder, total) = (vector_width.assumed(steps.builder()), ty.dtype.computed_as());
        let lines = Lines { shape: ty.shape.iter().map(|size| builder.lowering.size(size)).collect(), axis };
        let (columns, column) = vector_width.split(lines.length());
        let index = lines.index(column);
        let read =
            Slot::new(vector_width.count).assign(each_lane("values", vector_width.count), read(&mut builder, &index));
        let within = if vector_width.count > 1 { "values[item][element]" } else { "values[item][0]" };
        let operands = ["before", within].map(|name| builder.given(name, total));
        let result = builder.lowering.body.add(Expr::Apply(reducer.func(), operands.into()), total);
        let write =
            Slot::new(vector_width.count).store([builder.store(*place, ty, lines.shape.flatten(&index), result)]);

        let mut fills = fills! { total, across, team, items, chained, columns, read, write, vector_width: vector_width.count, rows: lines.rows() };
        fills.extend(combining(&mut builder, reducer, total));
        let mut blocks = self.bands(&lines) * lines.length().minimum(&Size::ONE);
        if chained {
            // A counter, and then a mailbox for each node of each row's tree.
            let words = lines.rows() * self.tiles(&lines) * 2 * total.bytes().div_ceil(4) + 1;
            let (mail, mail_ty) = steps.scratch(DType::U64, words.clone());
            let mut clear = steps.builder();
            let filled = Instance::new("scan/clear", fills! { words: &words, mail: clear.writes(mail, &mail_ty) });
            steps.launch(clear, filled, words.ceil_div(&THREADS.into()), THREADS);
            fills.extend(fills! { mail: builder.writes(mail, &mail_ty) });
            blocks = self.bands(&lines) * self.tiles(&lines);
        }
        steps.launch(builder, Instance::new("scan/look_back", fills), blocks, THREADS);
    }
}

fn head(job: Job<'_>) -> (Reducer, usize) {
    let Kind::Scan(reducer, axis) = job.head().1.kind else { unreachable!("the fusion is a scan's") };
    (reducer, axis)
}

/// `None` if the rows have one element each, which makes the scan a copy.
pub fn choose(job: Job<'_>) -> Option<Variant> {
    let ty = &job.head().1.ty;
    let lines = Lines { shape: ty.shape.clone(), axis: head(job).1 };
    (job.costs.count(lines.length()) != 1.0).then(|| Variant::new(job, &lines, ty.dtype))
}

pub fn build(builder: Builder<'_>, variant: Option<&Variant>) -> Vec<Task> {
    let (job, mut steps) = (builder.job, Steps::new(builder));
    let (id, node) = job.head();
    let Some(variant) = variant else { return vec![map::build_copy(steps.builder(), node.args[0], Place::Node(id))] };
    let read = |builder: &mut Builder<'_>, index: &[Size]| builder.lowering.read(node.args[0], index);
    variant.build(&mut steps, head(job), read, &(Place::Node(id), node.ty.clone()));
    steps.tasks
}
