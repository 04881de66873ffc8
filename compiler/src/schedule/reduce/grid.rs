//! A tiling laid over a domain, while the members of a reduction's kernel are lowered.

use super::{Direction, Reduction, Tiling};
use crate::fuse::{Domain, Level, Member};
use crate::schedule::{Builder, COLUMN, ROW, Skeleton, Task, vector_element};
use crate::size::Size;

pub struct Grid {
    pub reduction: Reduction,
    /// The element of the domain that a thread is at.
    pub row: Size,
    pub column: Size,
}

impl Tiling {
    /// The extents of [`ROW`] and [`COLUMN`], one of which counts vectors, in a `domain` of elements.
    pub(super) fn extents(&self, domain: &Domain) -> Domain {
        let vector_width = Size::from(self.vector_width);
        match self.direction {
            Direction::Row => Domain { rows: domain.rows.clone(), columns: domain.columns.floor_div(&vector_width) },
            Direction::Column => Domain { rows: domain.rows.ceil_div(&vector_width), columns: domain.columns.clone() },
        }
    }
}

impl Grid {
    pub fn new(tiling: Tiling, domain: &Domain) -> Grid {
        let Domain { rows, columns } = tiling.extents(domain);
        let is_row_reduction = tiling.direction == Direction::Row;
        let length = if is_row_reduction { &domain.columns } else { &domain.rows };
        let along_vectors = |var, vectors: &Size| {
            if tiling.is_unaligned {
                Size::index(var, length)
            } else {
                vector_element(var, vectors, tiling.vector_width)
            }
        };
        Grid {
            row: if is_row_reduction { Size::index(ROW, &rows) } else { along_vectors(ROW, &rows) },
            column: if is_row_reduction { along_vectors(COLUMN, &columns) } else { Size::index(COLUMN, &columns) },
            reduction: Reduction {
                tiling,
                column_tile: None,
                rows,
                columns,
                length: length.clone(),
                parts: Size::ONE,
                element_stores: Vec::new(),
                row_stores: Vec::new(),
                column_totals: Vec::new(),
            },
        }
    }

    /// Computes `member`, and keeps its store if it has one.
    pub fn lower(&mut self, builder: &mut Builder<'_>, member: &Member) {
        let store = builder.member(member, &self.row, &self.column);
        if member.level == Level::Row || member.reduces(builder.core()) {
            self.reduction.row_stores.extend(store);
        } else {
            self.reduction.element_stores.extend(store);
        }
    }

    pub fn lower_members(&mut self, builder: &mut Builder<'_>) {
        builder.job.fusion.members.iter().for_each(|member| self.lower(builder, member));
    }

    pub fn finish(self, builder: Builder<'_>) -> Task {
        let Reduction { tiling, rows, columns, length, parts, column_totals, .. } = &self.reduction;
        let blocks = if column_totals.is_empty() {
            rows.ceil_div(&tiling.block_rows.into()) * parts * tiling.cluster_size
        } else {
            parts.floor_div(&tiling.block_rows.into())
        };
        let points = length * if tiling.direction == Direction::Row { rows } else { columns };
        let threads = tiling.threads();
        builder.finish(Skeleton::Reduce(self.reduction), blocks, threads, &points)
    }
}
