//! Tensors that are matched to a graph's by name, and the signs that a weight was meant to be among them.
//!
//! A real file holds tensors that the graph does not use, and a graph may mean a weight to start from its initialiser.
//! Neither is a mistake alone. These are taken for one, since the run would silently use values that nobody trained:
//!
//! - a tensor is left over that has the shape of one that is left to its initialiser;
//! - some weights are supplied, and others are left to be drawn at random;
//! - a file of floats supplies nothing at all, and weights are left to be drawn at random.

use std::collections::HashMap;

use symfuse_compiler::ir::{Init, Interface, Role, Source, SourceId, Type};
use symfuse_compiler::size::Size;

use crate::files::Tensors;
use crate::{Refusal, Shape};

/// The most names that a message lists.
const LISTED: usize = 12;

/// The names and types of some tensors that come together, as a file's do.
#[derive(Clone, Debug)]
pub(crate) struct Offer {
    /// What messages call them.
    pub from: String,
    pub tensors: Vec<(String, Type)>,
}

impl Offer {
    pub fn new(from: &str, tensors: &Tensors) -> Offer {
        let types = tensors
            .iter()
            .map(|(name, array)| (name.clone(), Type { dtype: array.dtype(), shape: Shape::from(array.shape()) }));
        Offer { from: from.into(), tensors: types.collect() }
    }
}

/// A graph's tensors beside those that were offered for them.
pub(crate) struct Matching<'a> {
    interface: &'a Interface,
    /// For each source, whether a run updates it.
    updated: &'a [bool],
    offers: &'a [Offer],
    declared: HashMap<&'a str, SourceId>,
}

impl<'a> Matching<'a> {
    pub fn new(interface: &'a Interface, updated: &'a [bool], offers: &'a [Offer]) -> Matching<'a> {
        let declared = interface.sources.iter().enumerate().map(|(at, source)| (&*source.name, SourceId::new(at)));
        Matching { interface, updated, offers, declared: declared.collect() }
    }

    /// Whether an offered tensor is left over that looks like `id`, which has no value.
    pub fn is_misnamed(&self, id: SourceId) -> bool {
        let source = &self.interface[id];
        let resembles = |offer| self.unused(offer).any(|(name, ty)| is_alike(ty, &source.ty) && !self.is_state(name));
        // Biases and optimisers' state start from a constant, and have shapes that much else has.
        let holds_data = |offer| self.used(offer).any(|id| self.interface[id].role == Role::Input);
        let counts = |offer| is_random(source) || !(self.updated[id.index()] || holds_data(offer));
        self.offers.iter().any(|offer| counts(offer) && resembles(offer))
    }

    /// Whether `id`, which has no value, would be random for good although weights were offered.
    pub fn is_left_out(&self, id: SourceId) -> bool {
        let source = &self.interface[id];
        let is_peer = |other: SourceId| {
            let Source { role, ty, .. } = &self.interface[other];
            *role == source.role && !self.updated[other.index()] && !ty.shape.is_empty()
        };
        let has_weights = |offer: &Offer| match self.used(offer).next() {
            Some(_) => self.used(offer).any(is_peer),
            None => offer.tensors.iter().any(|(_, ty)| ty.dtype.is_float()),
        };
        is_random(source) && !self.updated[id.index()] && self.offers.iter().any(has_weights)
    }

    /// The error for the tensors `wanted`, which have no value. It lists what was supplied.
    pub fn refusal(&self, wanted: &[SourceId]) -> Refusal {
        let described = |(name, ty): (&String, &Type)| format!("{name:?}: {ty}");
        let names = wanted.iter().map(|&id| described((&self.interface[id].name, &self.interface[id].ty)));
        let mut message = format!("no value was given for {}", listed(names));
        for offer in self.offers {
            let used = listed(self.used(offer).map(|id| format!("{:?}", self.interface[id].name)));
            let unused = listed(self.unused(offer).map(|(name, ty)| described((name, ty))));
            if !used.is_empty() {
                message += &format!("\n    {} supplies {used}", offer.from);
            }
            if !unused.is_empty() {
                message += &format!("\n    {} holds {unused}, which the graph does not declare", offer.from);
            }
        }
        let refusal = Refusal::new(message);
        let origin = wanted.first().map(|&id| &self.interface.origins[self.interface[id].origin.index()]);
        origin.into_iter().fold(refusal, |refusal, origin| refusal.at(&origin.location))
    }

    /// Whether any offered tensor is left over.
    pub fn has_unused(&self) -> bool {
        self.offers.iter().any(|offer| self.unused(offer).next().is_some())
    }

    fn used(&self, offer: &'a Offer) -> impl Iterator<Item = SourceId> {
        offer.tensors.iter().filter_map(|(name, _)| self.declared.get(&**name).copied())
    }

    fn unused(&self, offer: &'a Offer) -> impl Iterator<Item = &'a (String, Type)> {
        offer.tensors.iter().filter(|(name, _)| !self.declared.contains_key(&**name))
    }

    /// Whether `name` is that of an optimiser's state for another offered tensor, as `adam.m.w` is for `w`.
    fn is_state(&self, name: &str) -> bool {
        let is_offered = |name: &str| self.offers.iter().flat_map(|offer| &offer.tensors).any(|(it, _)| it == name);
        let is_optimisers = ["sgd.", "rmsprop.", "adam.", "symfuse."].iter().any(|prefix| name.starts_with(prefix));
        is_optimisers && name.splitn(3, '.').nth(2).is_some_and(is_offered)
    }
}

/// Whether it is drawn at random if it has no value, as one without an initialiser is when no data is given.
pub(crate) fn is_random(source: &Source) -> bool {
    !matches!(source.init, Some(Init::Zeros | Init::Ones | Init::Full(_)))
}

/// Whether a tensor of one type could be meant for one of the other, if need be transposed or reshaped.
fn is_alike(a: &Type, b: &Type) -> bool {
    let may_equal = |(a, b): (&Size, &Size)| a.as_constant().zip(b.as_constant()).is_none_or(|(a, b)| a == b);
    let same_axes = a.shape.len() == b.shape.len() && a.shape.iter().zip(b.shape.iter()).all(may_equal);
    a.dtype.is_float() == b.dtype.is_float() && (same_axes || a.shape.elements() == b.shape.elements())
}

/// The items with commas between them, cut short if there are many.
pub(crate) fn listed(items: impl Iterator<Item = String>) -> String {
    let items: Vec<_> = items.collect();
    match items.split_at_checked(LISTED) {
        Some((first, rest @ [_, _, ..])) => format!("{} and {} more", first.join(", "), rest.len()),
        _ => items.join(", "),
    }
}
