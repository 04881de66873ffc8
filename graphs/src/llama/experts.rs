//! A checkpoint's experts, stacked as the graph reads them: all of a layer's matrices of one kind are one, row after row.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use symfuse::Array;
use symfuse::files::Tensors;

const EXPERTS: &str = ".experts.";

/// Replaces `experts.N.up_proj.weight` and the like, with whatever a quantised one is stored as, by `experts.up_proj.weight`.
pub fn stack(stored: &mut Tensors, experts: usize) -> Result<()> {
    let mut stacks = BTreeMap::<String, BTreeMap<usize, Array>>::new();
    for (name, array) in std::mem::take(stored) {
        let Some((layer, rest)) = name.split_once(EXPERTS) else {
            stored.insert(name, array);
            continue;
        };
        let mut add = |part: &str, number: usize, rows: Array| {
            stacks.entry(format!("{layer}{EXPERTS}{part}")).or_default().insert(number, rows);
        };
        match (rest, rest.split_once('.').and_then(|(number, part)| Some((number.parse().ok()?, part)))) {
            (_, Some((number, part))) => add(part, number, array),
            // Transformers 5 holds them stacked, with each expert's gate before its `up_proj`.
            ("down_proj", _) => {
                pieces(&array, experts)?.into_iter().enumerate().for_each(|(at, it)| add("down_proj.weight", at, it))
            }
            ("gate_up_proj", _) => {
                for (at, piece) in pieces(&array, 2 * experts)?.into_iter().enumerate() {
                    add(["gate_proj.weight", "up_proj.weight"][at % 2], at / 2, piece);
                }
            }
            _ => drop(stored.insert(name.clone(), array)),
        }
    }
    for (name, matrices) in stacks {
        let matrices =
            Vec::from_iter(matrices.into_iter().zip(0..).filter(|((at, _), wanted)| at == wanted).map(|it| it.0.1));
        ensure!(matrices.len() == experts, "the checkpoint has {name:?} for {} of {experts} experts", matrices.len());
        let (dtype, shape) = (matrices[0].dtype(), matrices[0].shape());
        let are_alike = matrices.iter().all(|matrix| (matrix.dtype(), matrix.shape()) == (dtype, shape));
        ensure!(
            are_alike && shape.len() == 2,
            "the experts' {name:?} cannot be stacked: they must be matrices that are stored alike"
        );
        let bytes = Vec::from_iter(matrices.iter().map(Array::as_bytes)).concat();
        stored.insert(name, Array::from_bytes(dtype, [experts * shape[0], shape[1]], bytes)?);
    }
    Ok(())
}

/// The rows of `array`, as so many equal matrices.
fn pieces(array: &Array, count: usize) -> Result<Vec<Array>> {
    let columns = array.shape().last().copied().unwrap_or(0);
    ensure!(
        !array.is_empty() && (array.len() / columns).is_multiple_of(count),
        "{:?} is not {count} matrices",
        array.shape()
    );
    let piece =
        |bytes: &[u8]| Ok(Array::from_bytes(array.dtype(), [array.len() / columns / count, columns], bytes.to_vec())?);
    array.as_bytes().chunks(array.as_bytes().len() / count).map(piece).collect()
}
