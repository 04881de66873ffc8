//! The proof that two fusions can be one kernel.
//!
//! The members of one, the *guest*, are laid over the domain of the other, the *host*. Members may then read each other
//! only at the element that the same thread has just computed. A softmax's quotient reads the sum at `row`, which is where
//! the sum is computed, and so the two join. That is checked by comparing index polynomials, so it holds whatever views
//! lie between them.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::fusion::Access;
use super::{Boundary, Fusion, FusionKind, Level, Member};
use crate::ir::{Core, NodeId};
use crate::patterns::{is_over_windows, unrolled_length};

/// The most totals that a block can keep in registers for its column reductions.
const MAX_TOTALS: i64 = 24 * 1024;
const MAX_TAPS_IN_REDUCTION: i64 = 9;

/// Two fusions as one.
pub(super) struct Joined {
    pub fusion: Fusion,
    /// The tensors that the two turn out to read at the same places.
    pub shared: Vec<NodeId>,
}

/// A way to lay a guest over the host's domain.
#[derive(Clone, Copy)]
enum Placement {
    /// Its domain is the host's, or is the host's rows.
    Alike,
    /// Each of its rows is an element of the host's domain.
    PerElement,
    /// Its rows are the host's columns.
    Transposed,
}

impl Fusion {
    /// The fusion that does the work of both.
    pub(super) fn joined(&self, other: &Fusion, core: &Core) -> Result<Joined, Boundary> {
        let rank = |fusion: &Fusion| (fusion.kind.rank(), fusion.is_row_major());
        if rank(self) >= rank(other) { self.hosting(other, core) } else { other.hosting(self, core) }
    }

    fn hosting(&self, guest: &Fusion, core: &Core) -> Result<Joined, Boundary> {
        let kind = match (&self.kind, &guest.kind) {
            (FusionKind::Stencil, _) => return self.stencil_with(guest, core),
            (FusionKind::Matmul(ours), FusionKind::Matmul(theirs)) => {
                FusionKind::Matmul(ours.gated_with(theirs, core).ok_or(Boundary::NoSkeleton)?.into())
            }
            (FusionKind::Opaque, _) => return Err(Boundary::NoSkeleton),
            (FusionKind::Reduction, _) if guest.has_wide_windows(core) => return Err(Boundary::Slower),
            (_, FusionKind::Elementwise) | (FusionKind::Reduction, FusionKind::Reduction) => self.kind.clone(),
            _ => return Err(Boundary::NoSkeleton),
        };
        let placements = self.placements(guest, core);
        if placements.is_empty() {
            return Err(Boundary::Shapes);
        }
        let orders = self.orders_for(guest, core);
        let attempt = |placement: Placement, order: &Option<Vec<usize>>| {
            let laid = |member: &Member| Member {
                level: if matches!(placement, Placement::PerElement) { Level::Element } else { member.level },
                order: order.clone().unwrap_or_else(|| member.order.clone()),
                is_transposed: matches!(placement, Placement::Transposed) || member.is_transposed,
                ..member.clone()
            };
            self.with_members(kind.clone(), guest, guest.members.iter().map(laid).collect(), core)
        };
        let attempts = placements.iter().flat_map(|&placement| orders.iter().map(move |order| (placement, order)));
        let legal = attempts.filter_map(|(placement, order)| attempt(placement, order));
        match legal.min_by_key(|joined| Reverse(joined.shared.len())) {
            Some(joined) => Ok(joined),
            None if self.kind == FusionKind::Elementwise => self.stencil_with(guest, core),
            None => Err(Boundary::OtherThreads),
        }
    }

    /// Whether it unrolls windows that are too wide for a reduction, whose threads do not share their taps.
    fn has_wide_windows(&self, core: &Core) -> bool {
        let mut unrolled = self.members.iter().filter(|member| member.is_unrolled);
        unrolled
            .any(|it| is_over_windows(core, it.node) && unrolled_length(core, it.node) > Some(MAX_TAPS_IN_REDUCTION))
    }

    /// The ways in which the domain of `guest` fits ours.
    fn placements(&self, guest: &Fusion, core: &Core) -> Vec<Placement> {
        let ours = &self.domain;
        let theirs = &guest.domain;
        let has_column_reductions = |fusion: &Fusion| fusion.column_reductions(core).next().is_some();
        let ways = match (&self.kind, &guest.kind) {
            (FusionKind::Reduction, FusionKind::Reduction) => {
                let is_transpose = theirs.rows == ours.columns && theirs.columns == ours.rows && ours.rows != 1;
                let is_simple = !guest.is_multi_pass(core) && !has_column_reductions(guest);
                vec![
                    (Placement::Alike, ours == theirs),
                    (Placement::Transposed, is_transpose && is_simple && self.is_row_major()),
                ]
            }
            (FusionKind::Reduction, _) => vec![
                (Placement::Alike, theirs.rows == ours.rows),
                (Placement::PerElement, theirs.rows == &ours.rows * &ours.columns),
                (Placement::Transposed, theirs.rows == ours.columns && has_column_reductions(self)),
            ],
            _ => vec![(Placement::Alike, theirs.rows == ours.rows)],
        };
        ways.into_iter().filter_map(|(placement, fits)| fits.then_some(placement)).collect()
    }

    /// The orders in which it is worth trying to walk the axes of `guest`. `None` leaves them as they are.
    fn orders_for(&self, guest: &Fusion, core: &Core) -> BTreeSet<Option<Vec<usize>>> {
        let shape = &core[guest.members[0].node].ty.shape;
        let mut orders = BTreeSet::from([None]);
        if guest.kind != FusionKind::Elementwise
            || guest.members.iter().any(|member| core[member.node].ty.shape != *shape)
        {
            return orders;
        }
        let alike = self.members.iter().filter(|member| core[member.walked(core)].ty.shape == *shape);
        orders.extend(alike.map(|member| Some(member.order.clone())));
        // A transposed read of one of our members is in step with it if the axes go by falling stride.
        for access in guest.members.iter().flat_map(|member| &member.accesses) {
            let offset = access.offset.as_ref().filter(|_| self.member(access.node).is_some());
            if let Some((_, strides)) = offset.and_then(|offset| offset.as_strided(shape.len())) {
                let mut order: Vec<_> = (0..shape.len()).collect();
                order.sort_by_key(|&axis| strides.iter().filter(|it| it.exact_div(&strides[axis]).is_some()).count());
                orders.insert(Some(order));
            }
        }
        orders.remove(&Some(guest.members[0].order.clone()));
        orders
    }

    /// The fusion of `kind` that adds `laid`, the members of `guest` over our domain, if each reads the others in step.
    pub(super) fn with_members(
        &self,
        kind: FusionKind,
        guest: &Fusion,
        laid: Vec<Member>,
        core: &Core,
    ) -> Option<Joined> {
        let is_unmoved = |(now, before): (&Member, &Member)| {
            now.level == before.level && now.order == before.order && now.is_transposed == before.is_transposed
        };
        let reads: BTreeSet<_> =
            match self.domain.rows == guest.domain.rows && laid.iter().zip(&guest.members).all(is_unmoved) {
                true => guest.accesses.clone(),
                false => laid.iter().flat_map(|member| member.accesses_over(core, &self.domain)).collect(),
            };
        let fusion = self.extended(kind, laid);
        let is_in_step = |access: &Access| {
            fusion.member(access.node).is_none_or(|read| access.offset == Some(read.own_offset(core, &self.domain)))
        };
        let of_guest = self.accesses.iter().filter(|access| guest.member(access.node).is_some());
        let is_legal = reads.iter().chain(of_guest).all(is_in_step) && fusion.can_reduce_columns(core);
        is_legal.then(|| fusion.reading(reads))
    }

    /// This fusion with more members, whose reads it does not know of yet.
    pub(super) fn extended(&self, kind: FusionKind, laid: Vec<Member>) -> Fusion {
        let mut fusion = Fusion { kind, ..self.clone() };
        fusion.members.extend(laid);
        fusion.members.sort_by_key(|member| member.node);
        fusion
    }

    /// This fusion with more reads.
    pub(super) fn reading(mut self, reads: BTreeSet<Access>) -> Joined {
        let common = reads.intersection(&self.accesses).filter(|access| access.offset.is_some());
        let mut shared: Vec<_> = common.map(|access| access.node).filter(|&node| self.member(node).is_none()).collect();
        shared.dedup();
        self.accesses.extend(reads);
        Joined { fusion: self, shared }
    }

    /// Whether the totals of any column reductions fit in registers, and each of the two kernels has the members that it
    /// reads.
    fn can_reduce_columns(&self, core: &Core) -> bool {
        let words: usize =
            self.column_reductions(core).map(|member| core[member.node].ty.dtype.bytes().div_ceil(4)).sum();
        let has_what_it_reads = |member: &Member| {
            let is_in_second_kernel = member.is_transposed && member.level == Level::Row;
            let mut read = member.accesses.iter().filter_map(|access| self.member(access.node));
            read.all(|read| read.is_deferred(core) == is_in_second_kernel)
        };
        let fits = || (&self.domain.columns * words).as_constant().is_some_and(|totals| totals <= MAX_TOTALS);
        words == 0 || (fits() && self.members.iter().all(has_what_it_reads))
    }
}
