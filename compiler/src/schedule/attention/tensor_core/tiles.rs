//! The tiles of a flash attention's operands in shared memory, and how the producers load them.

use super::config::{head_dim, tile_bytes};
use crate::patterns::RUN;
use crate::schedule::matmul::decode::RunDecoder;
use crate::schedule::matmul::matrices::{AlignedMatrices, CHUNK, MatrixRequest, MatrixSource};
use crate::schedule::{Builder, SharedMemory, TensorMap, parameters};
use crate::size::Size;

parameters! {
    /// An operand's tile, among the stationary ones or in a stage.
    pub struct HeadTile => {
        offset: u32,
        /// The runs of 64 halves in a head.
        chunks: u32,
        source: MatrixSource,
    }

    /// The same for one that is decoded.
    pub struct DecodedTile => {
        offset: u32,
        /// The runs of 32 halves in a head.
        runs: u32,
        decoder: RunDecoder,
    }
}

/// Where a tile comes from.
#[derive(Clone, PartialEq)]
pub enum Supply {
    Copied(AlignedMatrices),
    Decoded(MatrixRequest),
}

/// Operands that are in shared memory together. One that several matmuls need, as `q` is for dK, is there once.
pub struct TileSet {
    rows: u32,
    pub memory: SharedMemory,
    tiles: Vec<(Supply, u32)>,
}

impl TileSet {
    pub fn new(rows: u32) -> TileSet {
        TileSet { rows, memory: SharedMemory::default(), tiles: Vec::new() }
    }

    /// The offset of the tile of each of `pieces`.
    pub fn place_all(&mut self, pieces: Vec<Supply>) -> Vec<u32> {
        pieces.into_iter().map(|supply| self.place(supply)).collect()
    }

    fn place(&mut self, supply: Supply) -> u32 {
        if let Some((_, offset)) = self.tiles.iter().find(|(known, _)| *known == supply) {
            return *offset;
        }
        let (Supply::Copied(AlignedMatrices { columns, .. }) | Supply::Decoded(MatrixRequest { columns, .. })) =
            &supply;
        let offset = self.memory.allocate(tile_bytes(head_dim(columns), self.rows));
        self.tiles.push((supply, offset));
        offset
    }

    /// What the producers need to copy the tiles: by TMA, if there are `maps` to add to.
    pub fn copies(&self, builder: &mut Builder<'_>, mut maps: Option<&mut Vec<TensorMap<Size>>>) -> Vec<HeadTile> {
        let copy = |(supply, offset): &(Supply, u32)| {
            let Supply::Copied(matrices) = supply else { return None };
            let source = match &mut maps {
                Some(maps) => matrices.tma_source(builder, self.rows, maps),
                None => matrices.source(builder),
            };
            Some(HeadTile { offset: *offset, chunks: head_dim(&matrices.columns).div_ceil(CHUNK), source })
        };
        self.tiles.iter().filter_map(copy).collect()
    }

    /// What they need to decode the others.
    pub fn decoded(&self, builder: &mut Builder<'_>) -> Vec<DecodedTile> {
        let decoded = |(supply, offset): &(Supply, u32)| {
            let Supply::Decoded(request) = supply else { return None };
            let runs = head_dim(&request.columns) / RUN;
            Some(DecodedTile { offset: *offset, runs, decoder: request.run_decoder(builder, None) })
        };
        self.tiles.iter().filter_map(decoded).collect()
    }
}
