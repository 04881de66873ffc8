//! Telling a wrong result from one that rounding alone can change: a sum that cancels, a floor of a sine.
//!
//! The reference is evaluated again with a small random error wherever the compiler may round in its own way. Elements
//! that are only moved, compared or chosen stay exact, so a wrong index or a wrong tie is never excused.

use anyhow::Result;
use symfuse::{Array, DType, Reference};
use symfuse_compiler::error;
use symfuse_compiler::ir::{Core, Kind, NodeId, OriginId};
use symfuse_compiler::scalar::{Func, Reducer, Scalar};

use symfuse_tests::generator::mix;

const TRIES: u64 = 8;

/// Whether each of `got` is right, or is as near as one of the noisy evaluations, or must be exact and is not so in them.
pub fn is_within_noise(reference: &Reference, got: &[Array]) -> Result<bool> {
    let mut excused: Vec<_> = reference.judge(got).iter().map(|verdict| verdict.is_right()).collect();
    for seed in 0..TRIES {
        // Noise can move an index out of range, or make a matrix singular.
        let Ok(noisy) = reference.evaluate(&with_noise(&reference.core, seed)?) else { return Ok(true) };
        let (beside, itself) = (reference.judge_beside(got, &noisy), reference.judge(&noisy));
        for (at, excused) in excused.iter_mut().enumerate() {
            *excused |= beside[at].is_right() || itself[at].mismatch.is_some();
        }
        if !excused.contains(&false) {
            return Ok(true);
        }
    }
    Ok(false)
}

fn with_noise(core: &Core, seed: u64) -> error::Result<Core> {
    let mut streams = (0..).map(|at| mix(seed, at));
    core.map_bodies(|body| with_noise(body, seed + 1))?.transform(|new, node, args| {
        let mut shake = |new: &mut Core, id| shaken(new, id, streams.next().unwrap_or(0), node.origin);
        match &node.kind {
            // A sum's error is relative to its terms.
            Kind::Map(Func::Add | Func::Sub)
            | Kind::Reduce(Reducer::Sum | Reducer::Prod, _)
            | Kind::Scan(Reducer::Sum | Reducer::Prod, _)
            | Kind::Scatter(Some(Reducer::Sum | Reducer::Prod), _)
            | Kind::Matmul
            | Kind::Attention(_)
            | Kind::Factor(_)
            | Kind::Solve(_) => {
                let args = args.iter().map(|&arg| shake(new, arg)).collect::<error::Result<Vec<_>>>()?;
                let sum = new.add(node.kind.clone(), &args, node.origin)?;
                // The errors of many terms cancel, and would seldom move a half to its neighbour.
                if matches!(node.kind, Kind::Reduce(..) | Kind::Matmul) { shake(new, sum) } else { Ok(sum) }
            }
            Kind::Map(func) if rounds(*func) => {
                new.add(node.kind.clone(), args, node.origin).and_then(|id| shake(new, id))
            }
            kind => new.add(kind.clone(), args, node.origin),
        }
    })
}

fn rounds(func: Func) -> bool {
    use Func::*;
    !matches!(func, Neg | Abs | Sign | Floor | Ceil | Round | Trunc | FloorDiv | Rem | Fmod | Min | Max | Select)
        && !matches!(func, Cast(_) | Bitcast(_))
}

/// The dtype of the product of halves that `id` only widens. A sum of it may be reordered, which skips its rounding.
fn product_behind(core: &Core, id: NodeId) -> Option<DType> {
    match core[id].kind {
        Kind::View(_) | Kind::Map(Func::Cast(DType::F32)) => product_behind(core, core[id].args[0]),
        Kind::Matmul => Some(core[id].ty.dtype).filter(|dtype| dtype.is_half()),
        _ => None,
    }
}

/// A float, with each element moved by up to about two units in its last place.
fn shaken(core: &mut Core, id: NodeId, stream: u64, origin: OriginId) -> error::Result<NodeId> {
    let ty = core[id].ty.clone();
    let unit = match product_behind(core, id).unwrap_or(ty.dtype) {
        DType::BF16 => 2f64.powi(-7),
        DType::F16 => 2f64.powi(-10),
        DType::F32 => f32::EPSILON.into(),
        DType::F64 => f64::EPSILON,
        _ => return Ok(id),
    };
    let mut add = |kind, args: &[NodeId]| core.add(kind, args, origin);
    let fill = |value| Kind::Fill(value, ty.shape.clone());
    let position = add(Kind::Iota(ty.shape.flatten(&ty.shape.indices()), ty.shape.clone()), &[])?;
    let words =
        [add(Kind::Map(Func::Cast(DType::U64)), &[position])?, add(fill(Scalar::new(DType::U64, stream)), &[])?];
    let bits = add(Kind::Map(Func::Philox), &words)?;
    let signed = add(Kind::Map(Func::Cast(DType::I64)), &[bits])?;
    let [scale, one] = [1.5 * unit / 2f64.powi(63), 1.0].map(|value| add(fill(Scalar::new(DType::F64, value)), &[]));
    let [noise, wide] = [signed, id].map(|it| add(Kind::Map(Func::Cast(DType::F64)), &[it]));
    let noise = add(Kind::Map(Func::Mul), &[noise?, scale?])?;
    let factor = add(Kind::Map(Func::Add), &[noise, one?])?;
    let moved = add(Kind::Map(Func::Mul), &[wide?, factor])?;
    add(Kind::Map(Func::Cast(ty.dtype)), &[moved])
}
