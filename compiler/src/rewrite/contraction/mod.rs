//! A tensor contraction, as einsum writes one: the form in which all that is linear gets rearranged.
//!
//! `(A @ diag(d) @ B).sum(0)` is the sum over `i` and `k` of `A[i,k] * d[k] * B[k,j]`. Matmuls, sums along axes,
//! multiplications, gathers and the views between them dissolve into such a list of factors, each an element at an index.
//! An identity matrix dissolves altogether, by equating two variables. `open` does that, `order` finds the cheapest way
//! to multiply the factors, and `build` turns it back into nodes, here `(A.sum(0) * d) @ B`.

mod build;
mod open;
mod order;

pub use open::Reach;

use super::rewriter::Rewriter;
use crate::dtype::DType;
use crate::ir::{Element, NodeId, Type};
use crate::size::{Atom, Size, Var};

/// The longest stretch of a chain that is ordered at once.
const MAX_FACTORS: usize = 14;

/// A set of variables, one bit for each.
pub type Vars = u64;

/// One of the elements that are multiplied.
#[derive(Clone, Debug)]
pub struct Factor {
    pub at: Element,
    /// Whether it divides instead.
    pub is_inverted: bool,
    /// Whether the graph needs it anyway, for something outside the contraction.
    pub is_shared: bool,
}

/// A variable that stands for the value of an index tensor.
#[derive(Clone, Debug)]
struct Lookup {
    var: usize,
    ids: Element,
    /// Whether an index out of range gives 0, rather than a fault.
    is_lenient: bool,
}

/// A contraction, split into one of its factors and all the others.
pub struct Factored {
    pub factor: Element,
    pub cofactor: Contraction,
}

/// A variable that is `high * low_extent + low`.
struct Digits {
    var: usize,
    high_extent: Size,
    low_extent: Size,
}

/// The sum, over some variables, of the product of the factors.
#[derive(Clone, Debug)]
pub struct Contraction {
    /// The type of the result.
    ty: Type,
    extents: Vec<Size>,
    /// The value, at an element of the result, of each variable that is free. Those come first.
    places: Vec<Size>,
    pub summed: Vars,
    pub factors: Vec<Factor>,
    lookups: Vec<Lookup>,
    /// The multiply-adds of the nodes that were dissolved.
    pub written: f64,
    /// How many of them were sums or matmuls.
    sums: usize,
    /// Whether a factor is the number of terms in a sum of one value.
    has_count: bool,
    /// Whether one of them was a matmul.
    pub had_matmul: bool,
    /// Whether a node was left whole only because it is shared.
    pub was_held_back: bool,
}

impl Contraction {
    /// The contraction whose one factor is `node`.
    pub fn of(rw: &Rewriter<'_>, node: NodeId) -> Contraction {
        let ty = rw[node].ty.clone();
        Contraction {
            extents: ty.shape.to_vec(),
            places: ty.shape.indices(),
            ty,
            summed: 0,
            factors: vec![Factor { at: rw.element(node), is_inverted: false, is_shared: false }],
            lookups: Vec::new(),
            written: 0.0,
            sums: 0,
            has_count: false,
            had_matmul: false,
            was_held_back: false,
        }
    }

    /// Whether building the contraction, once it has been [ordered](Contraction::order), can make values that the graph
    /// never had. A single sum of products of two elements cannot, unless it is distributed over one of them.
    pub fn regroups(&self) -> bool {
        let is_plain = |factor: &Factor| !factor.is_inverted && self.summed & !vars(&factor.at) == 0;
        self.sums > 1 || self.factors.len() > 2 || !self.factors.iter().all(is_plain) || self.count_may_overflow()
    }

    fn count_may_overflow(&self) -> bool {
        self.has_count && self.ty.dtype.is_half()
    }

    /// Has every value computed in `dtype`, the result included.
    pub fn hold_in(&mut self, dtype: DType) {
        self.ty.dtype = dtype;
    }

    /// Splits off the factor at `position`. The variables that it is summed over become free in what remains, and are
    /// numbered right after the result's, so that contractions which share a factor agree on it.
    pub fn without(&self, position: usize) -> Option<Factored> {
        let rank = self.places.len();
        let factor = &self.factors[position];
        let joining = vars(&factor.at) & self.summed;
        if joining == 0 || factor.is_inverted || !self.lookups.is_empty() {
            return None;
        }
        let order: Vec<_> = (0..rank).chain(each(joining)).chain(each(self.summed & !joining)).collect();
        let mut rest =
            Contraction { extents: order.iter().map(|&var| self.extents[var].clone()).collect(), ..self.clone() };
        let mut values = vec![Size::ZERO; self.extents.len()];
        order.iter().enumerate().for_each(|(new, &old)| values[old] = rest.var(new));
        rest.substitute(&values);
        rest.summed = first(order.len()) & !first(rank + joining.count_ones() as usize);
        Some(Factored { factor: rest.factors.remove(position).at, cofactor: rest })
    }

    /// The inverse of [`Contraction::without`], with `rest` for all the other factors.
    pub fn rejoined(&self, factor: Element, rest: Element) -> Contraction {
        let summed = vars(&factor) & !first(self.places.len());
        let factors = [factor, rest].map(|at| Factor { at, is_inverted: false, is_shared: false }).into();
        Contraction { summed, factors, ..self.clone() }
    }

    /// Splits each variable that a reshape takes apart into its two digits, which can then go separate ways.
    fn split_digits(&mut self) {
        while self.extents.len() < Vars::BITS as usize
            && let Some(Digits { var, high_extent, low_extent }) =
                self.factors.iter().flat_map(|it| &it.at.index).find_map(|at| self.cut(at))
        {
            self.extents.splice(var..=var, [high_extent, low_extent.clone()]);
            let value = |old: usize| match old.cmp(&var) {
                std::cmp::Ordering::Less => self.var(old),
                std::cmp::Ordering::Equal => self.var(var) * &low_extent + self.var(var + 1),
                std::cmp::Ordering::Greater => self.var(old + 1),
            };
            self.substitute(&(0..self.extents.len() - 1).map(value).collect::<Vec<_>>());
            self.summed = (self.summed & first(var + 1)) | (self.summed & !first(var)) << 1;
            if let Some((high, low)) = self.places.get(var).map(|place| place.div_mod(&low_extent)) {
                self.places.splice(var..=var, [high, low]);
            }
        }
    }

    /// A variable that `index` divides evenly.
    fn cut(&self, index: &Size) -> Option<Digits> {
        index.terms().iter().flat_map(|term| &term.factors).find_map(|atom| {
            let (Atom::Div(dividend, low) | Atom::Mod(dividend, low)) = atom else { return None };
            let Some(Atom::Index(var, extent)) = dividend.as_atom() else { return self.cut(dividend) };
            let high = extent.exact_div(low).filter(|high| *high != 1 && low.vars().is_empty())?;
            Some(Digits { var: var.index(), high_extent: high, low_extent: low.clone() })
        })
    }

    fn substitute(&mut self, values: &[Size]) {
        let elements =
            self.factors.iter_mut().map(|it| &mut it.at).chain(self.lookups.iter_mut().map(|it| &mut it.ids));
        elements.for_each(|at| *at = at.at(values));
    }

    fn var(&self, var: usize) -> Size {
        Size::index(Var::new(var), &self.extents[var])
    }

    /// A new variable, which is not summed yet.
    fn fresh(&mut self, extent: &Size) -> usize {
        self.extents.push(extent.clone());
        self.extents.len() - 1
    }
}

/// The variables that an element depends on.
pub fn vars(at: &Element) -> Vars {
    at.index.iter().flat_map(Size::vars).fold(0, |all, var| all | 1 << var.index())
}

/// The members of a set, in ascending order.
fn each(set: u64) -> impl Iterator<Item = usize> + Clone {
    let rest = std::iter::successors(Some(set), |rest| Some(rest & rest.wrapping_sub(1)));
    rest.take_while(|&rest| rest != 0).map(|rest| rest.trailing_zeros() as usize)
}

/// The set of the first `count` members.
fn first(count: usize) -> u64 {
    1u64.checked_shl(count as u32).map_or(u64::MAX, |bit| bit - 1)
}
