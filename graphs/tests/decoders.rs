//! The decoder's families against Transformers, their quantised checkpoints, and batches.

mod common;

use std::collections::BTreeMap;

use anyhow::Result;
use common::{assert_near, decoder, floats, noise, references, seeded};
use serde_json::{Value, from_value, json};
use symfuse::files::Tensors;
use symfuse::prelude::*;
use symfuse_models::language::{self, Batch, Generator, Lora, Request, Settings, Tuning, Weights};
use symfuse_models::llama::Config;
use symfuse_models::quantised::Quantisation;

const TEXT: [u32; 4] = [3, 28, 17, 9];

fn logits(config: &Value, stored: &Tensors, change: impl FnOnce(&mut Settings)) -> Result<Vec<f64>> {
    let mut settings = Settings::new(F64, 4);
    change(&mut settings);
    let mut generator = Generator::new(&Device::cpu(), &from_value::<Config>(config.clone())?, stored, settings)?;
    Ok(floats(&generator.feed(&TEXT)?.logits.download()?))
}

#[test]
fn each_family_has_the_logits_of_transformers() -> Result<()> {
    for case in references("decoders") {
        let (text, expected): (Vec<u32>, Vec<Vec<f64>>) =
            (from_value(case["text"].clone())?, from_value(case["logits"].clone())?);
        // As people write a config, and as Transformers saves it.
        for config in case["configs"].as_array().unwrap() {
            println!("{config}");
            let config: Config = from_value(config.clone())?;
            let mut generator =
                Generator::new(&Device::cpu(), &config, &seeded(&case), Settings::new(F32, text.len()))?;
            for (start, end) in [(0, 6), (6, 7), (7, 8), (8, 10)] {
                assert_near(
                    &floats(&generator.feed(&text[start..end])?.logits.download()?)[..6],
                    &expected[end - 1],
                    1e-4,
                );
            }

            let (g, weights) = (Graph::new(), Weights::new(&config, &seeded(&case), None)?);
            let ids = g.constant(text.clone()).unsqueeze(0);
            g.output("logits", language::logits(&config, &weights, ids, F32, Tuning::Full).narrow(2, 0, 6));
            let mut program = Device::cpu().compile(&g)?;
            weights.load(&mut program, &g)?;
            assert_near(&floats(&program.run(NO_INPUTS)?["logits"]), &expected.concat(), 1e-4);
        }
    }
    Ok(())
}

/// Fields of `bits` bits, one after another in words.
fn packed(fields: impl Iterator<Item = usize>, bits: usize) -> Vec<i32> {
    let stream = Vec::from_iter(fields.flat_map(|field| (0..bits).map(move |bit| (field >> bit & 1) as u32)));
    stream.chunks(32).map(|word| word.iter().rev().fold(0, |all, bit| all << 1 | bit) as i32).collect()
}

/// `stored` with the layer `name` of `[outputs, inputs]` in the scheme of `config`, and the matrix that that stands for.
fn quantise(config: &Value, name: &str, [outputs, inputs]: [usize; 2], stored: &mut Tensors) -> Result<Array> {
    let mut put = |part: &str, array: Array| stored.insert(format!("{name}.{part}"), array);
    let matrix = |value: &dyn Fn(usize, usize) -> f32| {
        Array::new([outputs, inputs], Vec::from_iter((0..outputs * inputs).map(|at| value(at / inputs, at % inputs))))
    };
    let numbers = |part: &str, count| Vec::from_iter(noise(&format!("{name}.{part}"), count));
    let scales = Vec::from_iter(numbers("scales", 2 * outputs).into_iter().map(|it| (1 + it) as f32 / 8192.0));

    let Some(bits) = config["bits"].as_u64().map(|bits| bits as usize) else {
        let block = from_value(config["weight_block_size"].clone()).unwrap_or([1, inputs]);
        let shape = [outputs.div_ceil(block[0]), inputs.div_ceil(block[1])];
        let codes = numbers("codes", outputs * inputs);
        let codes = matrix(&|output, input| codes[output * inputs + input] as f32 / 4.0 - 31.0)?.cast(F8E4M3)?;
        let values = codes.cast(F32)?.to_vec::<f32>()?;
        put("weight", codes);
        put(
            if config["quant_method"] == "fp8" { "weight_scale_inv" } else { "weight_scale" },
            Array::new(shape, &scales[..shape[0] * shape[1]])?,
        );
        return Ok(matrix(&|output, input| {
            values[output * inputs + input] * scales[output / block[0] * shape[1] + input / block[1]]
        })?);
    };
    let [codes, zeros] = [("codes", inputs), ("zeros", 2)]
        .map(|(part, rows)| Vec::from_iter(numbers(part, rows * outputs).into_iter().map(|it| it % (1 << bits))));
    let group = |input: usize| if config["desc_act"] == true { input % 2 } else { input / (inputs / 2) };
    put("scales", Array::new([2, outputs], scales.clone())?.cast(F16)?);
    if config["quant_method"] == "awq" {
        let shuffled =
            |fields: &[usize]| packed(fields.chunks(8).flat_map(|word| [0, 2, 4, 6, 1, 3, 5, 7].map(|at| word[at])), 4);
        put("qweight", Array::new([inputs, outputs / 8], shuffled(&codes))?);
        put("qzeros", Array::new([2, outputs / 8], shuffled(&zeros))?);
    } else {
        let by_output = packed((0..outputs * inputs).map(|at| codes[at % inputs * outputs + at / inputs]), bits);
        put("qweight", Array::from(Array::new([outputs, inputs * bits / 32], by_output)?.as_ndarray::<i32>()?.t()));
        let lowering = usize::from(config["checkpoint_format"] != "gptq_v2");
        put(
            "qzeros",
            Array::new([2, outputs * bits / 32], packed(zeros.iter().map(|zero| zero.wrapping_sub(lowering)), bits))?,
        );
        put("g_idx", Array::from(Vec::from_iter((0..inputs).map(|input| group(input) as i32))));
    }
    let of_group = |output: usize, input: usize| group(input) * outputs + output;
    Ok(matrix(&|output, input| {
        (codes[input * outputs + output] as f32 - zeros[of_group(output, input)] as f32)
            * scales[of_group(output, input)]
    })?)
}

#[test]
fn a_quantised_checkpoint_gives_the_logits_of_its_values() -> Result<()> {
    let fp8 = json!({ "weights": { "type": "float", "num_bits": 8, "strategy": "channel", "symmetric": true } });
    for (family, scheme) in [
        ("qwen2", json!({ "quant_method": "gptq", "bits": 4, "desc_act": true })),
        ("qwen2", json!({ "quant_method": "gptq", "bits": 3, "checkpoint_format": "gptq_v2" })),
        ("qwen2", json!({ "quant_method": "gptq", "bits": 8 })),
        ("qwen3_moe", json!({ "quant_method": "awq", "bits": 4, "version": "GEMM" })),
        ("qwen3_moe", json!({ "quant_method": "fp8", "weight_block_size": [24, 16] })),
        (
            "llama",
            json!({ "quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": { "all": fp8 } }),
        ),
    ] {
        let case = decoder(family);
        let (mut quantised, mut plain) = (seeded(&case), seeded(&case));
        for (name, array) in seeded(&case).iter().filter(|(name, _)| name.ends_with("_proj.weight")) {
            quantised.remove(name);
            let layer = name.trim_end_matches(".weight");
            plain.insert(name.clone(), quantise(&scheme, layer, array.shape().try_into()?, &mut quantised)?);
        }
        let mut config = case["configs"][0].clone();
        let expected = logits(&config, &plain, |_| ())?;
        config["quantization_config"] = scheme;
        assert_near(&logits(&config, &quantised, |_| ())?, &expected, 1e-9);
    }
    Ok(())
}

#[test]
fn an_unknown_scheme_is_refused_by_name() {
    for (scheme, name) in [
        (json!({ "quant_method": "bitsandbytes" }), "bitsandbytes"),
        (json!({ "quant_method": "awq", "version": "gemv" }), "gemv"),
        (json!({ "quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin" }), "marlin"),
        (json!({ "quant_method": "compressed-tensors", "format": "pack-quantized" }), "pack-quantized"),
    ] {
        let mut config = decoder("llama")["configs"][0].clone();
        config["quantization_config"] = scheme;
        let error = from_value::<Config>(config).unwrap_err().to_string();
        assert!(error.contains(name), "{error}");
    }
}

#[test]
fn a_matrix_is_rounded_to_within_half_a_step() -> Result<()> {
    let values =
        Vec::from_iter(noise("w", 3 * 256).enumerate().map(|(at, value)| (value as f32 - 90.0) * (at / 256) as f32));
    for (quantisation, step, bytes) in
        [(Quantisation::Int8, 320.0 / 127.0, 774), (Quantisation::Int4, 500.0 / 15.0, 402)]
    {
        let mut stored = Tensors::from_iter([("w".into(), Array::new([3, 256], values.clone())?)]);
        quantisation.apply("w", &mut stored)?;
        assert_eq!(stored.values().map(|part| part.as_bytes().len()).sum::<usize>(), bytes);

        let g = Graph::new();
        g.output("w", symfuse_models::quantised::decoded(&g, "w", &stored, F64).unwrap());
        let mut program = Device::cpu().compile(&g)?;
        program.load_base(&stored)?;
        assert_near(&floats(&program.run(NO_INPUTS)?["w"]), &floats(&values.clone().into()), 0.505 * step);
    }
    Ok(())
}

#[test]
fn a_quantised_model_copies_only_the_codes_that_a_step_joins() -> Result<()> {
    let mut config = decoder("llama")["configs"][0].clone();
    config.as_object_mut().unwrap().extend([
        ("hidden_size".into(), json!(256)),
        ("intermediate_size".into(), json!(128)),
        ("head_dim".into(), json!(64)),
        ("attention_bias".into(), json!(false)),
    ]);
    let config: Config = from_value(config)?;
    let floats = language::graphs(&config, Settings::new(BF16, 4))[0].clone();
    let zeros = |weight: Tensor<'_>| {
        let shape = Vec::from_iter(weight.shape().iter().map(|extent| extent.as_constant().unwrap() as usize));
        (weight.name().unwrap(), Array::new(shape.clone(), vec![0f32; shape.iter().product()]).unwrap())
    };
    let stored: Tensors = floats.weights().into_iter().map(zeros).collect();
    for (quantisation, row_bytes) in [(Quantisation::Int4, 128 + 2 * 3), (Quantisation::Int8, 256 + 2)] {
        let weights = Weights::new(&config, &stored, Some(quantisation))?;
        // The queries, the keys and the values of two layers have 1,024 rows.
        for (tokens, joined_rows) in [(2, 1024), (40, 0)] {
            let g = Graph::new();
            g.output("y", language::logits(&config, &weights, g.input("ids", I64, [1, tokens]), BF16, Tuning::Frozen));
            let plan = symfuse::explain(&g, &Options::default(), &symfuse::Target::typical(90)?, &Sizes::new())?;
            assert!(plan.folded_bytes < joined_rows * row_bytes + 1024, "{plan}");
            assert!(plan.arena_bytes < (tokens as u64 * 8) << 10, "{plan}");
        }
    }
    Ok(())
}

#[test]
fn adapters_learn_and_then_serve() -> Result<()> {
    let case = decoder("qwen3");
    let (config, adapters) = (from_value::<Config>(case["configs"][0].clone())?, Lora::new(4, 8.0));
    let (g, weights) = (Graph::new(), Weights::new(&config, &seeded(&case), Some(Quantisation::Int4))?);
    let all = language::logits(&config, &weights, g.constant(TEXT).unsqueeze(0), F32, Tuning::Lora(adapters));
    Optimizer::adam(0.05).minimize(all.at(1, -1).cross_entropy(g.constant([7i64])));
    g.output("logits", all.at(1, -1));
    assert_eq!(g.variables_under("layers.1.").len(), 4);

    let mut program = Device::cpu().compile(&g)?;
    weights.load(&mut program, &g)?;
    let before = floats(&program.run(NO_INPUTS)?["logits"]);
    (0..10).try_for_each(|_| program.run(NO_INPUTS).map(drop))?;
    let mut stored = seeded(&case);
    let with_adapters = |settings: &mut Settings| {
        (settings.adapters, settings.quantisation) = (Some(adapters), Some(Quantisation::Int4))
    };
    assert!(logits(&case["configs"][0], &stored, with_adapters).unwrap_err().to_string().contains("lacks the adapter"));

    stored.extend(program.checkpoint()?.tensors);
    let after = floats(&program.run(NO_INPUTS)?["logits"]);
    assert!(after[7] > before[7] + 0.1);
    assert_near(&logits(&case["configs"][0], &stored, with_adapters)?, &after, 1e-4);
    Ok(())
}

#[test]
fn a_sequence_ends_at_a_stop_token_its_limit_or_the_end_of_the_cache() -> Result<()> {
    let case = decoder("mistral");
    let mut settings = Settings::new(F32, 6);
    settings.sequences = 3;
    let mut batch = Batch::new(Generator::new(
        &Device::cpu(),
        &from_value::<Config>(case["configs"][0].clone())?,
        &seeded(&case),
        settings,
    )?);
    let mut stopping = Request::new(TEXT, 9);
    stopping.stop_tokens = (0..31).collect();
    for request in [stopping, Request::new(TEXT, 2), Request::new(TEXT, 9)] {
        batch.join(request)?;
    }
    assert!(batch.join(Request::new(TEXT, 1)).is_err());
    let mut counts = BTreeMap::new();
    while !batch.is_empty() {
        batch.step()?.iter().for_each(|token| *counts.entry((token.sequence.0, token.is_stop)).or_insert(0) += 1);
    }
    assert_eq!(counts, BTreeMap::from([((0, true), 1), ((1, false), 2), ((2, false), 3)]));

    assert!(batch.join(Request::new([0; 7], 1)).is_err() && batch.is_empty());
    let leaving = batch.join(Request::new(TEXT, 9))?;
    batch.leave(leaving);
    assert!(batch.step()?.is_empty());
    Ok(())
}
