//! Gives one kernel to tasks whose kernels differ only in constant offsets, such as the steps of an unrolled loop.
//!
//! The *offset* of a polynomial is the part of it that no index variable enters. Kernels that are equal once their
//! offsets are blanked out form a family, and whatever differs within a large family becomes a parameter:
//!
//! ```text
//! in0[4 * row + element +   0]
//! in0[4 * row + element +  96]    become    in0[4 * row + element + 32 * offset0]    with offset0 = 0, 3, 6
//! in0[4 * row + element + 192]
//! ```
//!
//! The power of two that divides every difference stays in the kernel, so aligned vectors are still seen to be aligned.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};

use super::{Call, ELEMENT, Kernel, MAX_PARAMETERS, NARROW_LIMIT, Task};
use crate::dtype::DType;
use crate::scalar::{Body, Expr, Load};
use crate::size::{Atom, Size, Term};

/// A smaller family costs little to compile, and its kernels keep their constants.
const MIN_FAMILY: usize = 8;

/// One of a family's kernels.
struct Relative {
    kernel: Arc<Kernel>,
    /// Its offsets, in the order that [`map_offsets`] visits them.
    offsets: Vec<Size>,
}

/// What is launched in the place of a [`Relative`].
struct Replacement {
    kernel: Arc<Kernel>,
    /// The values of the new parameters, by name.
    offsets: HashMap<Arc<str>, Size>,
}

/// `tasks`, in which each large family of kernels has been replaced by one kernel.
pub fn share_kernels(mut tasks: Vec<Task>) -> Vec<Task> {
    let mut replacements = HashMap::new();
    for family in families(&tasks) {
        replacements.extend(family.iter().map(|relative| relative.kernel.clone()).zip(generalise(&family)));
    }
    for task in &mut tasks {
        if let Call::Kernel { kernel, symbols, .. } = &mut task.call
            && let Some(Replacement { kernel: shared, offsets }) = replacements.get(kernel)
        {
            let own: HashMap<_, _> = kernel.symbols.iter().zip(&*symbols).collect();
            // A symbol that only other relatives have is multiplied by 0 in this task.
            let value = |name| offsets.get(name).or(own.get(name).copied()).cloned().unwrap_or_default();
            *symbols = shared.symbols.iter().map(value).collect();
            *kernel = shared.clone();
        }
    }
    tasks
}

/// The large families among the kernels of `tasks`.
fn families(tasks: &[Task]) -> impl Iterator<Item = Vec<Relative>> + use<> {
    // Relatives have one label, which spares most graphs the rest of the work.
    let mut by_label = IndexMap::<&str, IndexSet<&Arc<Kernel>>>::new();
    for task in tasks {
        if let Call::Kernel { kernel, .. } = &task.call {
            by_label.entry(&kernel.label).or_default().insert(kernel);
        }
    }
    let mut families = IndexMap::<Option<Kernel>, Vec<Relative>>::new();
    for kernel in by_label.into_values().filter(|kernels| kernels.len() >= MIN_FAMILY).flatten() {
        let mut offsets = Vec::new();
        let blanked = map_offsets(kernel, &mut |offset, vector_width| {
            // Aligned and unaligned vectors are kept apart, so that the former are still loaded whole.
            let alignment = vector_width.filter(|width| offset.exact_div(width).is_some());
            offsets.push(offset);
            parameter(offsets.len()) * alignment.unwrap_or(&Size::ONE)
        });
        let pattern = blanked.map(|blanked| Kernel { symbols: Vec::new(), ..blanked });
        families.entry(pattern).or_default().push(Relative { kernel: kernel.clone(), offsets });
    }
    families.into_values().filter(|family| family.len() >= MIN_FAMILY)
}

/// The replacement of each kernel of `family`. There are none if the parameters would be too many or too large.
fn generalise(family: &[Relative]) -> Vec<Replacement> {
    // Each parameter, as its value for each relative. Offsets that advance in step share one.
    let mut parameters = IndexSet::<Vec<u64>>::new();
    let mut position = 0;
    let general = map_offsets(&family[0].kernel, &mut |_, _| {
        let offsets: Vec<_> = family.iter().map(|relative| &relative.offsets[position]).collect();
        position += 1;
        general_offset(&offsets, &mut parameters)
    });
    let Some(general) = general else { return Vec::new() };

    let names: Vec<_> = (0..parameters.len()).flat_map(|number| parameter(number).symbols()).collect();
    let symbols: BTreeSet<_> = family.iter().flat_map(|relative| &relative.kernel.symbols).chain(&names).collect();
    let fits = general.reads.len() + general.writes.len() + symbols.len() < MAX_PARAMETERS
        && parameters.iter().flatten().all(|&value| (value as f64) < NARROW_LIMIT);
    if !fits {
        return Vec::new();
    }
    let kernel = Arc::new(Kernel { symbols: symbols.into_iter().cloned().collect(), ..general });
    let replacement = |relative: usize| Replacement {
        kernel: kernel.clone(),
        offsets: names.iter().cloned().zip(parameters.iter().map(|values| values[relative].into())).collect(),
    };
    (0..family.len()).map(replacement).collect()
}

/// A polynomial that equals each of `offsets` at its own values of `parameters`, to which it adds those that it needs.
fn general_offset(offsets: &[&Size], parameters: &mut IndexSet<Vec<u64>>) -> Size {
    let coefficient = |offset: &Size, monomial: &[Atom]| match monomial {
        [] => offset.constant_term(),
        _ => offset.terms().iter().find(|term| term.factors == monomial).map_or(0, |term| term.coefficient),
    };
    let terms = offsets.iter().flat_map(|offset| offset.terms());
    let monomials: BTreeSet<_> = terms.map(|term| &term.factors[..]).chain([&[][..]]).collect();
    let mut general = Size::ZERO;
    for monomial in monomials {
        let coefficients = || offsets.iter().map(|offset| coefficient(offset, monomial));
        // A symbol is never negative, so the parameter counts from the least coefficient.
        let least = coefficients().min().unwrap_or(0);
        let distances = || coefficients().map(|coefficient| coefficient.abs_diff(least));
        let mut factor = Size::from(least);
        if let Some(shift) = distances().filter(|&distance| distance > 0).map(u64::trailing_zeros).min() {
            let (number, _) = parameters.insert_full(distances().map(|distance| distance >> shift).collect());
            factor = factor + parameter(number) * (1u64 << shift);
        }
        general = general + factor * Size::from(Term { factors: monomial.to_vec(), coefficient: 1 });
    }
    general
}

fn parameter(number: usize) -> Size {
    Size::symbol(&format!("#offset{number}"))
}

/// Gives the new value of an offset. If that is the offset of a vector, it is also told the vector's width.
type Change<'a> = dyn FnMut(Size, Option<&Size>) -> Size + 'a;

/// `kernel` with each of its offsets changed, unless two of its values would become one.
fn map_offsets(kernel: &Kernel, change: &mut Change<'_>) -> Option<Kernel> {
    let checked = kernel.body.iter().filter_map(|(_, value)| match value.expr {
        Expr::Checked { index, .. } => Some(index),
        _ => None,
    });
    let gathered_at: BTreeSet<_> = checked.collect();
    let mut body = Body::default();
    for (id, value) in kernel.body.iter() {
        let mut expr = value.expr.clone();
        match &mut expr {
            Expr::Index(size) | Expr::NonNegative(size) | Expr::Load(Load { offset: size, .. }) => {
                *size = map_polynomial(size, change);
            }
            // The constant index of a gather or a scatter is an offset too.
            Expr::Const(index) if gathered_at.contains(&id) && value.dtype == DType::I64 => {
                if let Ok(index) = i32::try_from(index.bits() as i64) {
                    expr = Expr::Index(change(index.into(), None));
                }
            }
            _ => {}
        }
        if body.add(expr, value.dtype) != id {
            return None;
        }
    }
    let mut mapped = Kernel { body, ..kernel.clone() };
    for position in mapped.skeleton.positions_mut() {
        *position = map_polynomial(position, change);
    }
    Some(mapped)
}

/// `size` with its offset changed, and the offsets within its quotients, remainders and bounds, as in `(row + 3) % n`.
fn map_polynomial(size: &Size, change: &mut Change<'_>) -> Size {
    let mut offset = Size::from(size.constant_term());
    let mut varying = Size::ZERO;
    let mut vector_width = None;
    for term in size.terms() {
        if let [Atom::Index(ELEMENT, width)] = &term.factors[..] {
            vector_width = Some(width);
        }
        if term.factors.iter().any(Atom::varies) {
            let factors = term.factors.iter().map(|atom| Size::from(map_atom(atom, change)));
            varying = varying + factors.product::<Size>() * term.coefficient;
        } else {
            offset = offset + Size::from(term.clone());
        }
    }
    varying + change(offset, vector_width)
}

fn map_atom(atom: &Atom, change: &mut Change<'_>) -> Atom {
    let mut mapped = atom.clone();
    if let Atom::Div(a, b) | Atom::Mod(a, b) | Atom::Min(a, b) | Atom::Max(a, b) = &mut mapped {
        for operand in [a, b].into_iter().filter(|operand| !operand.vars().is_empty()) {
            *operand = map_polynomial(operand, change);
        }
    }
    mapped
}
