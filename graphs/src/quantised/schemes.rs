//! The quantised checkpoints of Transformers: GPTQ, AWQ and FP8.

use anyhow::{Context, Result, bail, ensure};
use rayon::prelude::*;
use serde::Deserialize;
use serde_json::{Value, json};
use symfuse::files::Tensors;
use symfuse::prelude::*;

use super::store_codes;
use crate::fields;

/// For each of 8 adjacent columns, the field of AWQ's word that holds it.
const AWQ_FIELDS: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

/// A `quantization_config`. Reading refuses any other scheme by its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Value")]
#[non_exhaustive]
pub enum Scheme {
    /// GPTQ, with or without its columns in the order of their activations.
    Gptq {
        /// Those of a code: 2, 3, 4 or 8.
        bits: usize,
        /// Whether the zero points are stored less 1, as in the first version of the format.
        has_lowered_zeros: bool,
    },
    /// AWQ's GEMM format, of 4 bits.
    Awq,
    /// FP8 weights, of `compressed-tensors` or `fp8`. Activations are never quantised.
    Fp8 {
        /// The rows and the columns that share a scale, if it is not a row, a group or the whole matrix that does.
        block: Option<[usize; 2]>,
    },
}

impl TryFrom<Value> for Scheme {
    type Error = anyhow::Error;

    fn try_from(config: Value) -> Result<Scheme> {
        let block = |shape: &Value| Option::<[usize; 2]>::deserialize(shape).context("a block has rows and columns");
        let lower_case = |field: &str| config[field].as_str().map(str::to_lowercase);
        match lower_case("quant_method").as_deref() {
            Some("gptq") => {
                fields::unset(&config, &["dynamic", "adapter"])?;
                fields::only(&config, "is_marlin_format", json!(false))?;
                let Some(bits @ (2 | 3 | 4 | 8)) = config["bits"].as_u64() else {
                    bail!("GPTQ of {} bits is not supported", config["bits"])
                };
                match lower_case("checkpoint_format").or(lower_case("format")).as_deref() {
                    format @ (None | Some("gptq" | "gptq_v2")) => {
                        Ok(Scheme::Gptq { bits: bits as usize, has_lowered_zeros: format != Some("gptq_v2") })
                    }
                    Some(other) => bail!("GPTQ's format {other:?} is not supported"),
                }
            }
            Some("awq") => {
                fields::only(&config, "bits", json!(4))?;
                fields::only(&config, "zero_point", json!(true))?;
                let version = lower_case("version").or(lower_case("format")).unwrap_or("gemm".into());
                ensure!(version == "gemm", "AWQ's version {version:?} is not supported: only \"gemm\" is");
                Ok(Scheme::Awq)
            }
            Some("fp8") => Ok(Scheme::Fp8 { block: block(&config["weight_block_size"])? }),
            Some("compressed-tensors") => {
                fields::unset(&config, &["transform_config"])?;
                fields::only(&config["sparsity_config"], "format", json!("dense"))?;
                if config["format"] != "naive-quantized" {
                    fields::only(&config, "format", json!("float-quantized"))?;
                }
                let mut blocks = Vec::new();
                for group in config["config_groups"].as_object().into_iter().flat_map(|groups| groups.values()) {
                    let weights = &group["weights"];
                    let usual = [
                        ("type", json!("float")),
                        ("num_bits", json!(8)),
                        ("symmetric", json!(true)),
                        ("actorder", json!(false)),
                    ];
                    usual.into_iter().try_for_each(|(field, usual)| fields::only(weights, field, usual))?;
                    blocks.push(block(&weights["block_structure"])?);
                }
                blocks.dedup();
                ensure!(blocks.len() <= 1, "\"config_groups\" with different blocks are not supported");
                Ok(Scheme::Fp8 { block: blocks.pop().flatten() })
            }
            _ => bail!(
                "the scheme {} is not supported: use gptq, awq, fp8 or compressed-tensors",
                config["quant_method"]
            ),
        }
    }
}

impl Scheme {
    /// Replaces the tensors of each quantised layer in `stored` by the parts of its matrix.
    pub fn unpack(self, stored: &mut Tensors) -> Result<()> {
        let layer_of = |(name, array): (&String, &Array)| match self {
            Scheme::Fp8 { .. } => name.strip_suffix(".weight").filter(|_| array.dtype().is_fp8()).map(String::from),
            _ => name.strip_suffix(".qweight").map(String::from),
        };
        for layer in Vec::from_iter(stored.iter().filter_map(layer_of)) {
            let unpacked = match self {
                Scheme::Fp8 { block } => unpack_fp8(&layer, block, stored),
                Scheme::Gptq { bits, has_lowered_zeros } => {
                    unpack_words(&layer, bits, Some(has_lowered_zeros.into()), stored)
                }
                Scheme::Awq => unpack_words(&layer, 4, None, stored),
            };
            unpacked.with_context(|| format!("cannot use the quantised layer {layer:?}"))?;
        }
        Ok(())
    }
}

fn take(layer: &str, part: &str, stored: &mut Tensors) -> Result<Array> {
    stored.remove(&format!("{layer}.{part}")).with_context(|| format!("it has no {part}"))
}

fn unpack_fp8(layer: &str, block: Option<[usize; 2]>, stored: &mut Tensors) -> Result<()> {
    let codes = take(layer, "weight", stored)?;
    let scales = take(layer, "weight_scale_inv", stored).or_else(|_| take(layer, "weight_scale", stored))?;
    let &[rows @ (1..), columns @ (1..)] = codes.shape() else { bail!("its weight is no matrix") };
    let given = [scales.shape().first(), scales.shape().get(1)].map(|count| count.copied().unwrap_or(1).max(1));
    let block = block.unwrap_or([rows / given[0], columns / given[1]]).map(|side| side.max(1));
    let fits = given == [rows.div_ceil(block[0]), columns.div_ceil(block[1])] && scales.len() == given[0] * given[1];
    ensure!(
        fits && scales.dtype().is_float(),
        "its scales of {} {:?} do not fit {:?}",
        scales.dtype(),
        scales.shape(),
        codes.shape()
    );

    // The last blocks may be cut short, and then the scales are repeated for smaller ones that are all alike.
    let unit = |side: usize, block: usize| {
        (1..=block).rev().find(|&unit| side.is_multiple_of(unit) && block.is_multiple_of(unit)).unwrap_or(1)
    };
    let units = [unit(rows, block[0]), unit(columns, block[1])];
    let shape = [rows / units[0], columns / units[1]];
    let scales = scales.cast(F32)?.to_vec::<f32>()?;
    let scale =
        |at: usize| scales[at / shape[1] * units[0] / block[0] * given[1] + at % shape[1] * units[1] / block[1]];
    stored.insert(
        format!("{layer}.weight.scales"),
        Array::new(shape, Vec::from_iter((0..shape[0] * shape[1]).map(scale)))?,
    );
    stored.insert(format!("{layer}.weight.bytes"), codes);
    Ok(())
}

/// GPTQ packs its codes down the inputs, and has what is to be added to its zero points. AWQ packs them along the outputs.
fn unpack_words(layer: &str, bits: usize, gptq_raise: Option<u8>, stored: &mut Tensors) -> Result<()> {
    let [packed, zeros, scales] = ["qweight", "qzeros", "scales"].map(|part| take(layer, part, stored));
    let (packed, zeros, scales) = (packed?, zeros?, scales?);
    let (&[word_rows, _], &[groups @ (1..), outputs @ (1..)]) = (packed.shape(), scales.shape()) else {
        bail!("its tensors are not matrices")
    };
    let inputs = if gptq_raise.is_some() { word_rows * 32 / bits } else { word_rows };
    let row_words = outputs * bits / 32;
    let fits = inputs > 0
        && inputs % 32 == 0
        && inputs % groups == 0
        && (outputs * bits).is_multiple_of(32)
        && packed.len() * 32 == inputs * outputs * bits
        && zeros.shape() == [groups, row_words]
        && scales.dtype().is_float();
    ensure!(
        fits,
        "its shapes {:?}, {:?} and {:?} are not whole groups of {bits} bits",
        packed.shape(),
        zeros.shape(),
        scales.shape()
    );
    let (words, zero_words) = (packed.as_slice::<i32>()?, zeros.as_slice::<i32>()?);

    // The field at `position` of the words that are `stride` apart from `first` on. One of 3 bits may lie in two.
    let field = |words: &[i32], first: usize, stride: usize, position: usize| {
        let word = |at: usize| {
            words.get(first + (position * bits / 32 + at) * stride).map_or(0, |&word| u64::from(word as u32))
        };
        (((word(0) | word(1) << 32) >> (position * bits % 32)) & ((1 << bits) - 1)) as u8
    };
    let along_outputs = |words: &[i32], row: usize, output: usize| {
        let position = if gptq_raise.is_some() { output } else { output / 8 * 8 + AWQ_FIELDS[output % 8] };
        field(words, row * row_words, 1, position)
    };

    let order = sorted_by_group(take(layer, "g_idx", stored).ok(), inputs, groups)?;
    let code = |at: usize| match gptq_raise {
        Some(_) => field(words, at / inputs, outputs, order[at % inputs]),
        None => along_outputs(words, order[at % inputs], at / inputs),
    };
    let name = format!("{layer}.weight");
    store_codes(&name, &(0..outputs * inputs).into_par_iter().map(code).collect::<Vec<_>>(), bits, inputs, stored)?;

    let zero = |at: usize| {
        along_outputs(zero_words, at % groups, at / groups).wrapping_add(gptq_raise.unwrap_or(0))
            & (u8::MAX >> (8 - bits))
    };
    stored.insert(
        format!("{name}.zeros"),
        Array::new([outputs, groups], Vec::from_iter((0..outputs * groups).map(zero)))?,
    );
    let turned = Array::from(scales.cast(F32)?.as_ndarray::<f32>()?.t());
    stored.insert(format!("{name}.scales"), turned.cast(scales.dtype())?);
    if !order.is_sorted() {
        stored
            .insert(format!("{name}.order"), Array::from(Vec::from_iter(order.into_iter().map(|input| input as i32))));
    }
    Ok(())
}

/// The inputs, group by group, if `chosen` gives the group of each.
fn sorted_by_group(chosen: Option<Array>, inputs: usize, groups: usize) -> Result<Vec<usize>> {
    let mut order = Vec::from_iter(0..inputs);
    let Some(chosen) = chosen else { return Ok(order) };
    let chosen = chosen.cast(I64)?.to_vec::<i64>()?;
    ensure!(chosen.len() == inputs, "its g_idx has {} of {inputs} inputs", chosen.len());
    order.sort_by_key(|&input| chosen[input]);
    let is_even = order.iter().enumerate().all(|(at, &input)| chosen[input] == (at / (inputs / groups)) as i64);
    ensure!(is_even, "its g_idx does not make {groups} equal groups");
    Ok(order)
}
