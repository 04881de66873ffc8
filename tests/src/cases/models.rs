//! The language models at a reduced size, with seeded weights.

use anyhow::{Result, ensure};
use serde_json::{from_value, json};
use symfuse::files::Tensors;
use symfuse::prelude::*;
use symfuse::{Feed, Verdict};
use symfuse_models::language::{self, Batch, Generator, LanguageModel, Request, Settings};
use symfuse_models::quantised::Quantisation;
use symfuse_models::{checkpoint, gpt2, llama};

use crate::suite::{Runner, Suite, assemble};

const TEXT: [u32; 16] = [3, 96, 41, 0, 17, 17, 58, 80, 9, 33, 72, 5, 64, 21, 90, 12];
/// Where each pass ends: a prompt, three steps, a second prompt and a last step.
const ENDS: [usize; 6] = [7, 8, 9, 10, 15, 16];

fn gpt2() -> Result<Box<dyn LanguageModel>> {
    Ok(Box::new(from_value::<gpt2::Config>(json!({
        "vocab_size": 97, "n_positions": 512, "n_embd": 64, "n_layer": 2, "n_head": 2,
        "layer_norm_epsilon": 1e-5, "activation_function": "gelu_new",
    }))?))
}

fn llama() -> Result<Box<dyn LanguageModel>> {
    Ok(Box::new(from_value::<llama::Config>(json!({
        "vocab_size": 97, "max_position_embeddings": 512, "hidden_size": 64, "intermediate_size": 96,
        "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64,
        "rms_norm_eps": 1e-5, "hidden_act": "silu", "rope_theta": 1e5,
    }))?))
}

fn family(name: &str) -> Result<Box<dyn LanguageModel>> {
    Ok(Box::new(from_value::<llama::Config>(json!({
        "model_type": name, "vocab_size": 97, "max_position_embeddings": 512, "hidden_size": 64, "intermediate_size": 96,
        "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "rms_norm_eps": 1e-5,
        "hidden_act": "silu", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "sliding_window": 5,
    }))?))
}

pub fn cases(s: &mut Suite) {
    for (name, dtype) in [("qwen3_moe", F32), ("gemma2", BF16), ("gemma3_text", F16)] {
        s.add(format!("{name}_in_{dtype}"), move |runner| matches_cpu(runner, &*family(name)?, dtype, None))
            .too_large_for(&["emulated", "assemble"]);
    }
    for quantisation in [Quantisation::Int4, Quantisation::Int8] {
        let matches = move |runner: &Runner| matches_cpu(runner, &*family("qwen3")?, BF16, Some(quantisation));
        s.add(format!("qwen3_in_{quantisation:?}").to_lowercase(), matches).too_large_for(&["emulated", "assemble"]);
    }
    s.add("sequences_in_a_batch_get_the_tokens_that_they_get_alone", |runner| match runner {
        Runner::Device(device) => batches(device),
        Runner::Assembler => Ok(()),
    })
    .too_large_for(&["assemble"]);
    for (name, model) in [("gpt2", gpt2 as fn() -> _), ("llama", llama)] {
        for dtype in [F32, F16, BF16] {
            let case = s.add(format!("{name}_in_{dtype}"), move |runner| matches_cpu(runner, &*model()?, dtype, None));
            case.too_large_for(match (name, dtype) {
                ("gpt2", F32) => &[],
                ("llama", BF16) => &["assemble"],
                _ => &["emulated", "assemble"],
            });
        }
    }
    s.add("draws_follow_the_softmax", |runner| match runner {
        Runner::Device(device) => draws(device),
        Runner::Assembler => assemble(&language::graphs(&Fixed, hot(0))[1], &Options::default(), &Sizes::new()),
    });
}

/// Weights that keep activations near unit size, and that `dtype` holds exactly.
fn seeded(model: &dyn LanguageModel, dtype: DType) -> Result<Tensors> {
    let [graph, _] = language::graphs(model, Settings::new(F64, 1));
    let (mut feed, mut program) = (Feed::new(&graph)?, Device::cpu().compile(&graph)?);
    feed.randomize(0)?;
    feed.load(&mut program)?;
    let scaled = |(name, array): (String, Array)| {
        let mean = if array.shape().len() == 1 && name.ends_with("weight") { 1.0 } else { 0.0 };
        let values = Vec::from_iter(array.as_slice::<f64>()?.iter().map(|value| mean + value / 8.0));
        Ok((name, Array::new(array.shape(), values)?.cast(dtype)?))
    };
    checkpoint::weights(&program)?.into_iter().map(scaled).collect()
}

/// The right answer to each pass is that of `cpu` in `F64`, reading the whole text so far afresh, so the cache is tested
/// on `cpu` too.
fn matches_cpu(runner: &Runner, model: &dyn LanguageModel, dtype: DType, quantisation: Option<Quantisation>) -> Result<()> {
    let settings = |dtype| {
        let mut settings = Settings::new(dtype, TEXT.len() + 3);
        settings.quantisation = quantisation;
        settings
    };
    let Runner::Device(device) = runner else {
        let graphs = language::graphs(model, settings(dtype));
        return graphs.iter().try_for_each(|graph| assemble(graph, &Options::default(), &Sizes::new()));
    };
    let stored = seeded(model, dtype)?;
    let generator = |device: &Device, dtype| Generator::new(device, model, &stored, settings(dtype));
    let (mut tested, mut trusted) = (generator(device, dtype)?, generator(&Device::cpu(), dtype)?);
    let mut exact = generator(&Device::cpu(), F64)?;

    let mut start = 0;
    for end in ENDS {
        trusted.clear();
        exact.clear();
        let passes = [tested.feed(&TEXT[start..end])?, trusted.feed(&TEXT[..end])?, exact.feed(&TEXT[..end])?];
        let logits = |at: usize| passes[at].logits.download()?.cast(F64)?.to_vec::<f64>().map_err(anyhow::Error::from);
        let (got, own, right) = (logits(0)?, logits(1)?, logits(2)?);
        let length = right.iter().fold(0f64, |length, &x| length.hypot(x));
        let error = |found: &[f64]| found.iter().zip(&right).fold(0f64, |sum, (x, y)| sum.hypot(x - y)) / length;
        let (error, allowed) = (error(&got), Verdict::allowance(error(&own)));
        ensure!(error <= allowed, "after {end} tokens the error is {error:.1e}, where {allowed:.1e} is allowed");
        ensure!(got.iter().all(|&logit| logit <= got[passes[0].token as usize]), "the token is not the likeliest");
        start = end;
    }
    ensure!(tested.feed(&TEXT[..4]).is_err(), "the cache took more than it has room for");
    Ok(())
}

/// Sixteen sequences of mixed lengths join at different steps, and some wait for a slot that another has used.
fn batches(device: &Device) -> Result<()> {
    let model = family("mistral")?;
    let stored = seeded(&*model, F32)?;
    let batch = |sequences: usize| {
        let mut settings = Settings::new(F32, 24);
        (settings.sequences, settings.temperature, settings.top_k, settings.top_p) = (sequences, 0.8, Some(20), 0.9);
        anyhow::Ok(Batch::new(Generator::new(device, &*model, &stored, settings)?))
    };
    let texts = |mut batch: Batch| {
        let (mut texts, mut waiting) = (vec![Vec::new(); 20], 0..20);
        while !waiting.is_empty() || !batch.is_empty() {
            for _ in 0..3 {
                let Some(number) = batch.has_room().then(|| waiting.next()).flatten() else { break };
                let mut request = Request::new(Vec::from_iter(TEXT.into_iter().cycle().skip(number).take(1 + number * 7 % 19)), 5 + number % 9);
                request.seed = number as i64;
                batch.join(request)?;
            }
            batch.step()?.iter().for_each(|token| texts[token.sequence.0].push(token.id));
        }
        anyhow::Ok(texts)
    };
    let (together, alone) = (texts(batch(16)?)?, texts(batch(1)?)?);
    ensure!(together == alone, "{together:?}\nis not\n{alone:?}");
    Ok(())
}

/// A model whose logits are always 0, 2 and 4.
struct Fixed;

impl LanguageModel for Fixed {
    fn prefix(&self) -> &str {
        ""
    }

    fn context(&self) -> usize {
        usize::MAX
    }

    fn logits<'g>(&self, pass: language::Pass<'g>) -> Tensor<'g> {
        (pass.g.arange(3).cast(pass.wide) * 2.0).broadcast_to((pass.ids.dim(0), 1, 3))
    }
}

fn hot(seed: i64) -> Settings {
    let mut settings = Settings::new(F32, 400);
    (settings.temperature, settings.seed) = (2.0, seed);
    settings
}

fn draws(device: &Device) -> Result<()> {
    let draw = |device: &Device, seed, count| -> Result<Vec<u32>> {
        let mut generator = Generator::new(device, &Fixed, &Tensors::new(), hot(seed))?;
        (0..count).map(|_| Ok(generator.feed(&[0])?.token)).collect()
    };
    let tokens = draw(device, 0, 400)?;
    // The softmax of 0, 1 and 2, to within three standard deviations.
    for (token, share) in [(0, 0.0900f64), (1, 0.2447), (2, 0.6652)] {
        let count = tokens.iter().filter(|&&drawn| drawn == token).count() as f64;
        ensure!((count - 400.0 * share).abs() < 3.0 * (400.0 * share * (1.0 - share)).sqrt(), "{count} of {token}");
    }
    for (top_k, top_p, least) in [(Some(2), 1.0, 1), (None, 0.9, 1), (None, 0.6, 2), (Some(2), 0.7, 2)] {
        let mut settings = hot(0);
        (settings.top_k, settings.top_p) = (top_k, top_p);
        let mut generator = Generator::new(device, &Fixed, &Tensors::new(), settings)?;
        let drawn = (0..40).map(|_| Ok(generator.feed(&[0])?.token)).collect::<Result<Vec<_>>>()?;
        ensure!(drawn.iter().min() == Some(&least), "{top_k:?} and {top_p} give {drawn:?}");
    }
    ensure!(tokens[..40] == draw(&Device::cpu(), 0, 40)? && tokens[..40] != draw(&Device::cpu(), 1, 40)?);
    Ok(())
}
