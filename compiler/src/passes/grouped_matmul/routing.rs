//! The routing of a grouped matmul: a counting sort of the rows by their experts, in which each expert's rows fill whole tiles.

use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Builder, Kind, NodeId, Pick, View};
use crate::scalar::{Func, Reducer};
use crate::size::{Shape, Size};

pub struct Routing {
    /// Enough for any choice of experts.
    pub tiles: Size,
    /// For each row, its slot in the tiles.
    pub slots: NodeId,
    /// For each slot, its row. One that is left over has the first.
    pub rows: NodeId,
}

impl Routing {
    /// That of rows which have these `choices` among so many `experts`, in tiles of `tile_rows`.
    pub fn new(b: &mut Builder<'_>, choices: NodeId, experts: &Size, tile_rows: u32) -> Result<Routing> {
        let count = b[choices].ty.shape[0].clone();
        let tiles = (&count + experts * (tile_rows - 1)).floor_div(&tile_rows.into()).minimum(&count);
        let positions = |b: &mut Builder<'_>, shape: Shape| b.add(Kind::Iota(shape.indices()[0].clone(), shape), &[]);
        let with_number = |b: &mut Builder<'_>, func: Func, x: NodeId, number: u32| {
            let number = b.fill(b[x].ty.dtype, b[x].ty.shape.clone(), number)?;
            b.map(func, &[x, number])
        };

        // Looking each choice up checks it, and counts a negative one from the end.
        let every_expert = positions(b, [experts.clone()].into())?;
        let choices = b.add(Kind::Gather(vec![Pick::Index]), &[every_expert, choices])?;
        let pairs = Shape::from([experts.clone(), count.clone()]);
        let compared = [positions(b, pairs.clone())?, b.broadcast(choices, pairs)?];
        let is_chosen = b.map(Func::Eq, &compared)?;
        let is_chosen = b.cast(is_chosen, DType::I32)?;

        let counts = b.reduce(Reducer::Sum, is_chosen, [1])?;
        let rounded_up = with_number(b, Func::Add, counts, tile_rows - 1)?;
        let own_tiles = with_number(b, Func::Div, rounded_up, tile_rows)?;
        let own_slots = with_number(b, Func::Mul, own_tiles, tile_rows)?;
        let ends = b.add(Kind::Scan(Reducer::Sum, 0), &[own_slots])?;
        let starts = b.map(Func::Sub, &[ends, own_slots])?;

        let so_far = b.add(Kind::Scan(Reducer::Sum, 1), &[is_chosen])?;
        let rank = b.add(Kind::Gather(vec![Pick::Index, Pick::Axis(0)]), &[so_far, choices])?;
        let start = b.add(Kind::Gather(vec![Pick::Index]), &[starts, choices])?;
        let after = b.map(Func::Add, &[start, rank])?;
        let slots = with_number(b, Func::Sub, after, 1)?;
        let slots = b.cast(slots, DType::I64)?;

        let first_row = b.fill(DType::I64, [&tiles * tile_rows].into(), 0)?;
        let every_row = positions(b, [count].into())?;
        let rows = b.add(Kind::Scatter(None, vec![Pick::Index]), &[first_row, every_row, slots])?;
        Ok(Routing { tiles, slots, rows })
    }
}

/// The slices of `x` along its first axis, at the vector `indices`.
pub fn take(b: &mut Builder<'_>, x: NodeId, indices: NodeId) -> Result<NodeId> {
    let shape = b[x].ty.shape.with(0, b[indices].ty.shape[0].clone());
    let picks = [Pick::Index].into_iter().chain((1..shape.len()).map(Pick::Axis)).collect();
    let indices = b.view(indices, View::new(shape, |index| index[..1].to_vec()))?;
    b.add(Kind::Gather(picks), &[x, indices])
}
