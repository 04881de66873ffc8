//! Codes that are quick to decode where they are, and so need no second copy.

use crate::dtype::DType;
use crate::ir::{Casts, Core, Element, Kind, NodeId};
use crate::patterns::{RUN, distance, in_runs, spare_var, vector_start};
use crate::scalar::{Func, Scalar};
use crate::size::{Size, Sizes, Var};

/// The most maps that compute a shift.
const MAX_DEPTH: u32 = 8;

/// Whether `code` lies along `axis` as bytes do, or in planes.
pub fn is_in_place(core: &Core, code: &Element, axis: usize) -> bool {
    let ty = &core[code.node].ty;
    let is_byte = is_stored(core, code.node) && ty.dtype.bytes() == 1;
    (is_byte && has_runs(&ty.shape.flatten(&code.index), Var::new(axis))) || is_in_planes(core, code.clone(), axis)
}

/// Whether `id` is a weight, or a concat of weights that will be prepacked as it stands.
fn is_stored(core: &Core, id: NodeId) -> bool {
    core.is_weight(id)
        || (matches!(core[id].kind, Kind::Concat(_)) && core[id].args.iter().all(|&arg| core.is_weight(arg)))
}

/// Whether `position` goes through aligned runs as `var` does.
pub fn has_runs(position: &Size, var: Var) -> bool {
    let within = spare_var([position], var);
    vector_start(&in_runs(position, var, within, &RUN.into()), within, RUN).is_some()
}

/// Whether `at` is made of fields of words that follow each other along `axis`, in which a pair is 16 bits apart.
fn is_in_planes(core: &Core, at: Element, axis: usize) -> bool {
    let at = core.peel(at, Casts::None);
    match (&core[at.node].kind, &core[at.node].args[..]) {
        (Kind::Map(Func::Cast(_) | Func::And | Func::Shl), &[inner, ..]) => is_in_planes(core, at.of(inner), axis),
        (Kind::Map(Func::Or), planes) => planes.iter().all(|&plane| is_in_planes(core, at.of(plane), axis)),
        (Kind::Map(Func::Shr), &[word, shift]) => {
            let word = core.peel(at.of(word), Casts::None);
            let offset = core[word.node].ty.shape.flatten(&word.index);
            let apart = |steps: i32| distance(&offset, Var::new(axis), steps, &Sizes::new());
            let shift_at = |position: i64| {
                let rank = spare_var(&at.index, Var::new(axis)).index();
                let point = Vec::from_iter((0..rank).map(|own| Size::from(if own == axis { position } else { 0 })));
                constant(core, at.of(shift).at(&point), MAX_DEPTH).map(Scalar::bits)
            };
            is_stored(core, word.node)
                && core[word.node].ty.dtype == DType::U32
                && apart(1) == Some(0)
                && apart(RUN as i32).is_some_and(|words| (1..=4).contains(&words))
                && (shift_at(0), shift_at(1)) == (Some(0), Some(16))
        }
        _ => false,
    }
}

/// The value of `at`, if it follows from its position alone.
fn constant(core: &Core, at: Element, depth: u32) -> Option<Scalar> {
    let at = core.peel(at, Casts::None);
    match &core[at.node].kind {
        Kind::Fill(value, _) => Some(*value),
        Kind::Iota(value, _) => Some(Scalar::new(DType::I64, value.at(&at.index).as_constant()?)),
        Kind::Map(func) => {
            let operand = |&arg| constant(core, at.of(arg), depth.checked_sub(1)?);
            Some(func.apply(&core[at.node].args.iter().map(operand).collect::<Option<Vec<_>>>()?))
        }
        _ => None,
    }
}
