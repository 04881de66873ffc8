//! Broadcasting along axes whose sizes are computed from dynamic ones.
//!
//! A model often spells one size in two ways, as the two paths of a U-Net do. A graph that allows for either being 1 has
//! a result whose size names both, twice, and every later size carries that. So one of the two is taken for the result,
//! which is checked when the sizes are bound.

use symfuse_compiler::graph::{Dim, Tensor};
use symfuse_compiler::size::{Atom, Size};

use crate::node::Node;

/// `x`, ready to broadcast with `shape`.
pub fn lined_up<'g>(n: &Node<'_, 'g>, x: Tensor<'g>, shape: &[Dim<'g>]) -> Tensor<'g> {
    let mut respelled = x.shape();
    let mut stretched = x.shape();
    for (axis, &other) in (0..x.rank()).rev().zip(shape.iter().rev()) {
        match meeting(n, x.dim(axis), other) {
            Meeting::Left => {}
            Meeting::Stretched => stretched[axis] = other,
            Meeting::Equal => (respelled[axis], stretched[axis]) = (other, other),
        }
    }
    let x = if respelled == x.shape() { x } else { x.expect_shape(respelled, "an operand") };
    if stretched == x.shape() { x } else { x.broadcast_to(stretched) }
}

/// The tensors, each [`lined_up`] with the others.
pub fn aligned<'g, const N: usize>(n: &Node<'_, 'g>, mut tensors: [Tensor<'g>; N]) -> [Tensor<'g>; N] {
    for (own, other) in (0..N).flat_map(|own| (0..N).map(move |other| (own, other))) {
        tensors[own] = lined_up(n, tensors[own], &tensors[other].shape());
    }
    tensors
}

/// What becomes of a size that meets another.
enum Meeting {
    /// Nothing: it is the result, or the graph allows for either.
    Left,
    /// It must be the other, or 1.
    Stretched,
    /// It must be the other, which is simpler.
    Equal,
}

fn meeting<'g>(n: &Node<'_, 'g>, own: Dim<'g>, other: Dim<'g>) -> Meeting {
    let at_hand = n.at_hand(own).zip(n.at_hand(other));
    let own = Size::from(own);
    let other = Size::from(other);
    let is_name = |size: &Size| matches!(size.as_atom(), Some(Atom::Symbol(_)));
    let rank = |size: &Size| (!is_name(size), size.weight(), size.clone());
    // As `min(n, 1)` does to anything, and `new` to `past + new`.
    let gives_way = |a: &Size, b: &Size| a.at_most(b) || (a.at_most(&Size::ONE) && !b.at_most(&Size::ONE));
    if own == other || own.as_constant().or(other.as_constant()).is_some() {
        Meeting::Left
    } else if gives_way(&own, &other) {
        if at_hand == Some((0, 1)) { Meeting::Left } else { Meeting::Stretched }
    } else if gives_way(&other, &own) || is_name(&own) || at_hand.is_some_and(|(own, other)| own != other) {
        Meeting::Left
    } else if rank(&other) < rank(&own) {
        Meeting::Equal
    } else {
        Meeting::Left
    }
}
