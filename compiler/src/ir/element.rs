//! Following an element through views and casts.
//!
//! The element `[i, j]` of `x.t().cast(F32)` is the element `[j, i]` of `x`.

use super::{Core, Kind, Node, NodeId};
use crate::scalar::Func;
use crate::size::{Size, Var};

/// The element of `node` at `index`, whose variables belong to some frame of the rule's choosing.
///
/// Rules match on these rather than on nodes, so no transpose, reshape or broadcast can hide a pattern or fake one.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Element {
    pub node: NodeId,
    pub index: Vec<Size>,
}

/// The casts between floats that a rule looks through.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Casts {
    None,
    Widening,
    All,
}

impl Element {
    /// The element of `node`, which has the same shape, at the same index.
    pub fn of(&self, node: NodeId) -> Element {
        Element { node, index: self.index.clone() }
    }

    /// The same element, where variable `k` is `values[k]`.
    pub fn at(&self, values: &[Size]) -> Element {
        Element { node: self.node, index: self.index.iter().map(|at| at.at(values)).collect() }
    }
}

impl Core {
    /// An arbitrary element of `node`, in the frame of its own shape.
    pub(crate) fn element(&self, node: NodeId) -> Element {
        Element { node, index: self[node].ty.shape.indices() }
    }

    /// The argument of `node`, if `node` only moves its elements or is one of `casts`.
    pub(crate) fn beneath(&self, node: NodeId, casts: Casts) -> Option<NodeId> {
        let Node { kind, ty, args, .. } = &self[node];
        let &arg = args.first()?;
        let from = self[arg].ty.dtype;
        let is_transparent = match kind {
            Kind::View(view) => view.mask.is_empty(),
            Kind::Map(Func::Cast(_)) if from.is_float() && ty.dtype.is_float() => {
                casts == Casts::All || (casts == Casts::Widening && from.bytes() < ty.dtype.bytes())
            }
            _ => false,
        };
        is_transparent.then_some(arg)
    }

    /// `node` and then each node [beneath](Self::beneath) the last.
    pub(crate) fn layers(&self, node: NodeId, casts: Casts) -> impl Iterator<Item = NodeId> {
        std::iter::successors(Some(node), move |&node| self.beneath(node, casts))
    }

    /// The last of the [layers](Self::layers). It is a cheap test before the arithmetic of [`Core::peel`].
    pub(crate) fn bottom(&self, node: NodeId, casts: Casts) -> &Node {
        &self[self.layers(node, casts).last().unwrap_or(node)]
    }

    /// The same element, found beneath any views and `casts`.
    pub(crate) fn peel(&self, mut at: Element, casts: Casts) -> Element {
        while let Some(node) = self.beneath(at.node, casts) {
            at = match &self[at.node].kind {
                Kind::View(view) => {
                    Element { node, index: view.index.iter().map(|index| index.at(&at.index)).collect() }
                }
                _ => Element { node, index: at.index },
            };
        }
        at
    }

    /// The operands of the element `at`, if beneath views and `casts` it is a `func` of them.
    pub(crate) fn operands<const N: usize>(&self, at: &Element, func: Func, casts: Casts) -> Option<[Element; N]> {
        let node = self.bottom(at.node, casts);
        let args = <[NodeId; N]>::try_from(&node.args[..]).ok().filter(|_| node.kind == Kind::Map(func))?;
        let at = self.peel(at.clone(), casts);
        Some(args.map(|arg| at.of(arg)))
    }

    /// Whether the element depends on the frame's variable for `axis`.
    pub(crate) fn varies(&self, at: &Element, axis: usize) -> bool {
        let at = self.peel(at.clone(), Casts::All);
        !matches!(self[at.node].kind, Kind::Fill(..)) && at.index.iter().any(|index| index.uses(Var::new(axis)))
    }

    /// Whether every element of `node` is `value`.
    pub(crate) fn is_filled(&self, node: NodeId, value: f64) -> bool {
        matches!(self[node].kind, Kind::Fill(scalar, _) if scalar.number().to_f64() == value)
    }
}
