//! The digits that an index takes an axis apart into. `[i / 8, i % 8]` takes an axis of 24 apart into 3 by 8.

use std::collections::BTreeSet;

use crate::size::{Atom, Shape, Size, Var};

/// The extents of the digits that `index` takes `var` apart into, which runs over `extent`.
pub fn digits_of(extent: &Size, var: Var, index: &[Size]) -> Option<Shape> {
    let is_var = |size: &Size| matches!(size.as_atom(), Some(Atom::Index(found, _)) if *found == var);
    let mut units = BTreeSet::from([Size::ONE, extent.clone()]);
    let mut pending = Vec::from_iter(index);
    while let Some(size) = pending.pop() {
        for atom in size.terms().iter().flat_map(|term| &term.factors) {
            let (Atom::Div(whole, divisor) | Atom::Mod(whole, divisor)) = atom else { continue };
            match whole.as_atom() {
                Some(Atom::Div(inner, unit)) if is_var(inner) => units.extend([unit.clone(), unit * divisor]),
                _ if is_var(whole) => units.extend([divisor.clone()]),
                _ => pending.push(whole),
            }
        }
    }
    let mut sorted = Vec::from_iter(&units);
    sorted.sort_by_cached_key(|unit| units.iter().filter(|other| other.exact_div(unit).is_some()).count());
    sorted.windows(2).map(|pair| pair[0].exact_div(pair[1])).collect()
}

/// `size`, where `var` counts runs of `run` and `within` counts in one.
pub fn in_runs(size: &Size, var: Var, within: Var, run: &Size) -> Size {
    size.substitute(&|leaf| match leaf {
        Atom::Index(found, extent) if *found == var => {
            Some(Size::index(var, &extent.ceil_div(run)) * run + Size::index(within, run))
        }
        _ => None,
    })
}

/// A variable that is neither in `sizes` nor `var`.
pub fn spare_var<'a>(sizes: impl IntoIterator<Item = &'a Size>, var: Var) -> Var {
    Var::new(sizes.into_iter().flat_map(Size::vars).fold(var, Var::max).index() + 1)
}

/// Whether `size` stays the same while `var` moves within an aligned run.
pub fn is_constant_in_runs(size: &Size, var: Var, run: u32) -> bool {
    let within = spare_var([size], var);
    !in_runs(size, var, within, &run.into()).uses(within)
}
