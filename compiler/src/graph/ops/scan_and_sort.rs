//! Operations that depend on the order along an axis: running totals and sorting.

use super::reduce::counted;
use crate::error::{Error, Result};
use crate::graph::op::{Results, operations};
use crate::graph::{Axis, Tensor};
use crate::ir::{self, Kind};
use crate::scalar::Reducer;
use crate::size::Size;

operations! {
    impl Tensor {
        /// The running sum along `axis`, from its end if `reverse`. If `exclusive`, each leaves out its own element.
        /// `Bool` is counted in `I64`. In Rust, `x.cumsum(axis)` or `x.cumsum_with(axis, exclusive, reverse)`.
        Cumsum: fn new_cumsum(x: Tensor<'g>, axis: Axis = -1, exclusive: bool = false, reverse: bool = false) {
            running(counted(x), Reducer::Sum, axis, exclusive, reverse)
        }

        /// The running product, likewise. In Rust, `x.cumprod(axis)` or `x.cumprod_with(axis, exclusive, reverse)`.
        Cumprod: fn new_cumprod(x: Tensor<'g>, axis: Axis = -1, exclusive: bool = false, reverse: bool = false) {
            running(counted(x), Reducer::Prod, axis, exclusive, reverse)
        }

        /// The least element so far along `axis`, and NaN from the first NaN on.
        Cummin: pub fn cummin(x: Tensor<'g>, axis: Axis = -1) { running(x, Reducer::Min, axis, false, false) }

        /// The greatest element so far along `axis`, and NaN from the first NaN on.
        Cummax: pub fn cummax(x: Tensor<'g>, axis: Axis = -1) { running(x, Reducer::Max, axis, false, false) }

        /// The elements in order along `axis`. NaN is greater than every number. In Rust, `x.sort(axis)` or
        /// `x.sort_descending(axis)`.
        Sort: fn new_sort(x: Tensor<'g>, axis: Axis = -1, descending: bool = false) {
            Ok(sorted(x, axis.of(&x.extents())?, descending, x.dim(axis).into())[0])
        }

        /// The `I64` positions that would sort `x` along `axis`. Equal elements keep their order. In Rust,
        /// `x.argsort(axis)` or `x.argsort_descending(axis)`.
        Argsort: fn new_argsort(x: Tensor<'g>, axis: Axis = -1, descending: bool = false) {
            Ok(sorted(x, axis.of(&x.extents())?, descending, x.dim(axis).into())[1])
        }

        /// Two results: the `k` greatest elements along `axis`, or the least, in order, and their `I64` positions. Of
        /// equal elements the earlier comes first. In Rust, `x.top_k(k, axis)` or `x.bottom_k(k, axis)`.
        TopK: fn new_top_k(x: Tensor<'g>, k: Size, axis: Axis = -1, largest: bool = true) -> [Tensor<'g>; 2] {
            let shape = x.extents();
            let axis = axis.of(&shape)?;
            let error = || {
                Error::new(format!("cannot choose {k} elements from axis {axis} of {shape}"))
                    .help(format!("k must be from 0 to {}", shape[axis]))
            };
            x.graph.require_at_most(&Size::ZERO, &k, error)?;
            x.graph.require_at_most(&k, &shape[axis], error)?;
            Ok(sorted(x, axis, largest, k))
        }
    }
}

impl<'g> Tensor<'g> {
    /// The running sum along `axis`.
    #[track_caller]
    pub fn cumsum(self, axis: impl Into<Axis>) -> Tensor<'g> {
        self.new_cumsum(axis, false, false)
    }

    /// The running sum along `axis`, from its end if `reverse`. If `exclusive`, each leaves out its own element.
    #[track_caller]
    pub fn cumsum_with(self, axis: impl Into<Axis>, exclusive: bool, reverse: bool) -> Tensor<'g> {
        self.new_cumsum(axis, exclusive, reverse)
    }

    /// The running product along `axis`.
    #[track_caller]
    pub fn cumprod(self, axis: impl Into<Axis>) -> Tensor<'g> {
        self.new_cumprod(axis, false, false)
    }

    /// The running product along `axis`, from its end if `reverse`. If `exclusive`, each leaves out its own element.
    #[track_caller]
    pub fn cumprod_with(self, axis: impl Into<Axis>, exclusive: bool, reverse: bool) -> Tensor<'g> {
        self.new_cumprod(axis, exclusive, reverse)
    }

    /// The elements along `axis` from the least to the greatest, and then any NaNs.
    #[track_caller]
    pub fn sort(self, axis: impl Into<Axis>) -> Tensor<'g> {
        self.new_sort(axis, false)
    }

    /// Any NaNs along `axis`, and then the elements from the greatest to the least.
    #[track_caller]
    pub fn sort_descending(self, axis: impl Into<Axis>) -> Tensor<'g> {
        self.new_sort(axis, true)
    }

    /// The `I64` positions from which [`sort`](Self::sort) takes its elements. Equal ones keep their order.
    #[track_caller]
    pub fn argsort(self, axis: impl Into<Axis>) -> Tensor<'g> {
        self.new_argsort(axis, false)
    }

    /// The `I64` positions from which [`sort_descending`](Self::sort_descending) takes its elements. Equal ones keep
    /// their order.
    #[track_caller]
    pub fn argsort_descending(self, axis: impl Into<Axis>) -> Tensor<'g> {
        self.new_argsort(axis, true)
    }

    /// The `k` greatest elements along `axis`, greatest first, and their `I64` positions.
    #[track_caller]
    pub fn top_k(self, k: impl Into<Size>, axis: impl Into<Axis>) -> [Tensor<'g>; 2] {
        self.new_top_k(k, axis, true)
    }

    /// The `k` least elements along `axis`, least first, and their `I64` positions.
    #[track_caller]
    pub fn bottom_k(self, k: impl Into<Size>, axis: impl Into<Axis>) -> [Tensor<'g>; 2] {
        self.new_top_k(k, axis, false)
    }
}

fn running(x: Tensor<'_>, reducer: Reducer, axis: Axis, exclusive: bool, reverse: bool) -> Result<Tensor<'_>> {
    let axis = axis.of(&x.extents())?;
    let mut terms = if reverse { x.flip(axis) } else { x };
    if exclusive {
        terms = terms.pad_with(axis, 1, 0, reducer.identity(x.dtype()).number()).narrow(axis, 0, x.dim(axis));
    }
    let totals = x.graph.node(Kind::Scan(reducer, axis), &[terms]);
    Ok(if reverse { totals.flip(axis) } else { totals })
}

/// The first `keep` elements in order, and their positions.
fn sorted(x: Tensor<'_>, axis: usize, descending: bool, keep: Size) -> [Tensor<'_>; 2] {
    let sort = ir::Sort { axis, descending, keep };
    Results::from_list(x.graph, x.graph.tuple(Kind::Sort(sort), &[x]))
}
