//! Reductions and matmuls so short that one thread computes each result in straight-line code.

use crate::ir::{Core, Kind, Node, NodeId};
use crate::size::{Atom, Shape, Size};

/// The most elements that one thread combines in straight-line code.
const MAX_UNROLLED: i64 = 32;
/// The same for a window, which shares most of them with the thread's other windows.
const MAX_TAPS: i64 = 81;
/// The most nodes that are searched for the view that makes the windows.
const MAX_SEARCHED: usize = 16;

/// How many elements a reduction or a matmul combines for each result, if that is a constant.
pub fn reduced_length(core: &Core, id: NodeId) -> Option<i64> {
    let shape = &core[*core[id].args.first()?].ty.shape;
    let length = match &core[id].kind {
        Kind::Reduce(_, axes) => shape.select(axes).elements(),
        Kind::Matmul(_) => shape.last()?.clone(),
        _ => return None,
    };
    length.as_constant()
}

/// The same, if they are few enough to be unrolled.
pub fn unrolled_length(core: &Core, id: NodeId) -> Option<i64> {
    reduced_length(core, id)
        .filter(|&length| length <= MAX_UNROLLED || (length <= MAX_TAPS && is_over_windows(core, id)))
}

/// Whether `id` reduces windows that overlap, as a depthwise convolution does. It is then a stencil in all but name.
pub fn is_over_windows(core: &Core, id: NodeId) -> bool {
    let (Kind::Reduce(_, axes), &[terms]) = (&core[id].kind, &core[id].args[..]) else { return false };
    let shape = &core[terms].ty.shape;
    let slides = |index: &Size| overlaps(index, shape, axes.iter().copied(), |_, place| !axes.contains(&place));
    let mut pending = vec![terms];
    for _ in 0..MAX_SEARCHED {
        match pending.pop().map(|node| &core[node]) {
            Some(Node { kind: Kind::View(view), .. }) if view.index.iter().any(slides) => return true,
            Some(Node { kind: Kind::Map(_), args, .. }) => pending.extend(args),
            _ => {}
        }
    }
    false
}

/// Whether `id` is a view in which two axes move along the same one, as the position and the tap of a window do.
pub fn slides_windows(core: &Core, id: NodeId) -> bool {
    let Kind::View(view) = &core[id].kind else { return false };
    let rank = view.shape.len();
    view.index.iter().any(|index| overlaps(index, &view.shape, 0..rank, |tap, place| tap != place))
}

/// Whether, in `index` over `shape`, one of `taps` and an axis that `is_place` for it reach the same elements.
fn overlaps(
    index: &Size,
    shape: &Shape,
    mut taps: impl Iterator<Item = usize>,
    is_place: impl Fn(usize, usize) -> bool,
) -> bool {
    let Some((_, strides)) = undivided(index).as_strided(shape.len()) else { return false };
    // The windows of a gradient run backwards.
    let strides = Vec::from_iter(strides.into_iter().map(|it| if it.is_nonnegative() { it } else { -it }));
    let steps_over = |a: usize, b: usize| (&strides[b] * &shape[b]).at_most(&strides[a]);
    taps.any(|tap| {
        (0..shape.len()).any(|place| is_place(tap, place) && !steps_over(tap, place) && !steps_over(place, tap))
    })
}

/// The dividend of `index`, if that is a quotient plus a constant, as an index into an enlarged image is.
fn undivided(index: &Size) -> &Size {
    match index.terms() {
        [term] if let [Atom::Div(dividend, _)] = &term.factors[..] => dividend,
        _ => index,
    }
}
