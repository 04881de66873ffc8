//! The proof that two fusions can be one kernel.
//!
//! Members may read each other only at the element that the same thread has just computed. That is checked by comparing
//! index polynomials, so it holds whatever views lie between them.

use std::collections::BTreeSet;

use super::gates::MAX_GATES;
use super::group::Access;
use super::{Boundary, COLUMN, Fusion, FusionKind, Level, Member, ROW};
use crate::ir::{Core, Kind, Node, NodeId};
use crate::size::Size;

/// The most totals that a block can keep in registers for the reductions across its rows.
const MAX_TOTALS: i64 = 24 * 1024;

/// A fusion, and the reads from memory that the two fusions which made it turn out to share.
pub(super) type Joined = (Fusion, Vec<NodeId>);

impl Fusion {
    /// The fusion that does the work of both.
    pub(super) fn joined(&self, other: &Fusion, core: &Core) -> Result<Joined, Boundary> {
        let rank = |fusion: &Fusion| (fusion.kind, fusion.is_row_major());
        let (host, guest) = if rank(self) >= rank(other) { (self, other) } else { (other, self) };
        let (here, there) = (&host.domain, &guest.domain);
        // The ways to lay the guest over our domain: at a level if not its own, and across or not.
        let ways = match (host.kind, guest.kind) {
            (FusionKind::Elementwise | FusionKind::Matmul, FusionKind::Elementwise) => {
                vec![(there.rows == here.rows, None, false)]
            }
            (FusionKind::Matmul, FusionKind::Matmul) if host.shares_left_operand(guest, core) => {
                vec![(true, None, false)]
            }
            (FusionKind::Stencil, _) => return host.stencil_with(guest, core),
            (FusionKind::Reduction, FusionKind::Elementwise) => vec![
                (there.rows == here.rows, None, false),
                (there.rows == &here.rows * &here.columns, Some(Level::Element), false),
                (there.rows == here.columns && host.column_reductions(core).next().is_some(), None, true),
            ],
            (FusionKind::Reduction, FusionKind::Reduction) => {
                let is_crosswise = (&there.rows, &there.columns) == (&here.columns, &here.rows) && here.rows != 1;
                let is_simple = !guest.is_chained(core) && guest.column_reductions(core).next().is_none();
                vec![(here == there, None, false), (is_crosswise && is_simple && host.is_row_major(), None, true)]
            }
            _ => return Err(Boundary::NoSkeleton),
        };
        if !ways.iter().any(|(fits, ..)| *fits) {
            return Err(Boundary::Shapes);
        }
        let orders = host.orders_for(guest, core);
        let ways = ways.into_iter().filter(|(fits, ..)| *fits).flat_map(|way| orders.iter().map(move |it| (way, it)));
        let attempts = ways.filter_map(|((_, level, across), order)| {
            let laid = |member: &Member| Member {
                level: level.unwrap_or(member.level),
                order: order.clone().unwrap_or_else(|| member.order.clone()),
                is_transposed: across || member.is_transposed,
                ..member.clone()
            };
            host.with_members(guest, guest.members.iter().map(laid).collect(), core)
        });
        match attempts.min_by_key(|(_, shared)| std::cmp::Reverse(shared.len())) {
            Some(joined) => Ok(joined),
            None if host.kind == FusionKind::Elementwise => host.stencil_with(guest, core),
            None => Err(Boundary::OtherThreads),
        }
    }

    /// Whether the two fusions are products of the same halves with others, which one kernel could compute side by side.
    fn shares_left_operand(&self, other: &Fusion, core: &Core) -> bool {
        let nodes = self.members.iter().chain(&other.members).map(|member| &core[member.node]);
        let products: Vec<_> = nodes.filter(|node| matches!(node.kind, Kind::Matmul | Kind::Attention(_))).collect();
        let first = products[0];
        let is_alike = |node: &&Node| node.kind == Kind::Matmul && node.args[0] == first.args[0] && node.ty == first.ty;
        products.len() <= MAX_GATES && first.ty.dtype.is_half() && products.iter().all(is_alike)
    }

    /// Whether the fusion reduces along rows that are adjacent in memory.
    pub(super) fn is_row_major(&self) -> bool {
        let (rows, columns) = (&self.domain.rows, &self.domain.columns);
        let dense = || Some(Size::index(ROW, rows) * columns + Size::index(COLUMN, columns));
        self.kind == FusionKind::Reduction && self.accesses.iter().any(|access| access.offset == dense())
    }

    /// The orders in which it is worth trying to walk the axes of `guest`. `None` leaves them as they are.
    fn orders_for(&self, guest: &Fusion, core: &Core) -> Vec<Option<Vec<usize>>> {
        let shape = &core[guest.members[0].node].ty.shape;
        let mut orders = BTreeSet::from([None]);
        if guest.kind == FusionKind::Elementwise
            && guest.members.iter().all(|member| core[member.node].ty.shape == *shape)
        {
            let alike = self.members.iter().filter(|member| core[member.walked(core)].ty.shape == *shape);
            orders.extend(alike.map(|member| Some(member.order.clone())));
            // A transposed read of one of our members is in step with it if the axes go by falling stride.
            for access in guest.members.iter().flat_map(|member| &member.accesses) {
                let offset = access.offset.as_ref().filter(|_| self.member(access.node).is_some());
                if let Some((_, strides)) = offset.and_then(|offset| offset.as_strided(shape.len())) {
                    let larger =
                        |axis: usize| strides.iter().filter(|it| it.exact_div(&strides[axis]).is_some()).count();
                    let mut order: Vec<_> = (0..shape.len()).collect();
                    order.sort_by_key(|&axis| larger(axis));
                    orders.insert(Some(order));
                }
            }
            orders.remove(&Some(guest.members[0].order.clone()));
        }
        orders.into_iter().collect()
    }

    /// This fusion with `added`, the members of `guest` laid over our domain, if each reads the others in step.
    pub(super) fn with_members(&self, guest: &Fusion, added: Vec<Member>, core: &Core) -> Option<Joined> {
        let is_unmoved =
            |(a, b): (&Member, &Member)| (a.level, &a.order, a.is_transposed) == (b.level, &b.order, b.is_transposed);
        let reads: BTreeSet<_> =
            match self.domain.rows == guest.domain.rows && added.iter().zip(&guest.members).all(is_unmoved) {
                true => guest.accesses.clone(),
                false => added.iter().flat_map(|member| member.placed(core, &self.domain).1).collect(),
            };
        let fusion = self.with(guest, added);
        let in_step = |access: &Access| {
            fusion.member(access.node).is_none_or(|read| access.offset == Some(read.placed(core, &self.domain).0))
        };
        let of_guest = self.accesses.iter().filter(|access| guest.member(access.node).is_some());
        (reads.iter().chain(of_guest).all(in_step) && fusion.can_defer(core)).then(|| fusion.reading(reads))
    }

    /// This fusion with more members, whose reads it does not know of yet.
    pub(super) fn with(&self, guest: &Fusion, added: Vec<Member>) -> Fusion {
        let mut fusion = Fusion { values: self.values + guest.values, ..self.clone() };
        fusion.members.extend(added);
        fusion.members.sort_by_key(|member| member.node);
        fusion
    }

    /// This fusion with more reads.
    pub(super) fn reading(mut self, reads: BTreeSet<Access>) -> Joined {
        let common = reads.intersection(&self.accesses).filter(|access| access.offset.is_some());
        let mut shared: Vec<_> = common.map(|access| access.node).filter(|&node| self.member(node).is_none()).collect();
        shared.dedup();
        self.accesses.extend(reads);
        (self, shared)
    }

    /// Whether the reductions across the rows fit in registers, and each kernel has the members that it reads.
    fn can_defer(&self, core: &Core) -> bool {
        let totals: usize =
            self.column_reductions(core).map(|member| core[member.node].ty.dtype.bytes().div_ceil(4)).sum();
        let has_what_it_reads = |member: &Member| {
            let is_late = member.is_transposed && member.level == Level::Row;
            let mut read = member.accesses.iter().filter_map(|access| self.member(access.node));
            read.all(|read| read.is_deferred(core) == is_late)
        };
        let fits = || (&self.domain.columns * totals).as_constant().is_some_and(|totals| totals <= MAX_TOTALS);
        totals == 0 || (fits() && self.members.iter().all(has_what_it_reads))
    }
}
