//! Times the parts of today's language models, and prints one JSON line for each. `peers/language.py` sets PyTorch beside them.

use std::collections::HashMap;
use std::time::Instant;

use anyhow::{Result, bail};
use clap::Parser;
use serde_json::json;
use symfuse::Feed;
use symfuse::files::Tensors;
use symfuse::prelude::*;
use symfuse_models::language::{self, Generator, LanguageModel, Settings, Weights};
use symfuse_models::llama;
use symfuse_models::quantised::Quantisation;
use symfuse_tests::timing::microseconds;

const OUTPUTS: usize = 14336;
const INPUTS: usize = 4096;
const GROUP: usize = 128;
/// Those over which a model is timed.
const TOKENS: u32 = 256;

/// Time quantised matmuls, experts and paged attention
#[derive(Parser)]
struct Arguments {
    /// Each is one of: bf16:ROWS, int8:ROWS, int4:ROWS, table4:ROWS, fp8:SIDE, fp8_blocks:SIDE, bytes:SIDE, experts:TOKENS,
    /// cache:PAGE and fp8_cache:PAGE, where a page of 0 is a contiguous cache, and llama:LAYERS
    problems: Vec<String>,
    /// Also time the other candidates
    #[arg(long)]
    tune: bool,
}

/// Several layers, so that their weights do not fit the L2 cache. Returns how many.
fn linear(g: &Graph, format: &str, rows: usize) -> usize {
    let layers = if rows > 256 { 2 } else { 32 };
    let inputs = g.input("x", BF16, [layers, rows, INPUTS]);
    let mut outputs = Vec::new();
    for layer in 0..layers {
        let codes = |dtype, columns| g.weight(format!("codes{layer}"), dtype, [OUTPUTS, columns]);
        let scales = |groups| g.weight(format!("scales{layer}"), BF16, [OUTPUTS, groups, 1]);
        let nibbles = || {
            let bytes = codes(U8, INPUTS / 2);
            g.stack([bytes & 15, bytes >> 4], -1).reshape([OUTPUTS, INPUTS / GROUP, GROUP])
        };
        let weights = match format {
            "int8" => codes(I8, INPUTS).unsqueeze(1).cast(BF16) * scales(1),
            "int4" => (nibbles().cast(BF16) - 8) * scales(INPUTS / GROUP),
            "table4" => g.weight(format!("table{layer}"), BF16, [16]).take(nibbles(), 0) * scales(INPUTS / GROUP),
            _ => codes(BF16, INPUTS),
        };
        outputs.push(inputs.at(0, layer).linear(weights.reshape([OUTPUTS, INPUTS]), None));
    }
    g.output("y", g.concat(outputs, 0));
    layers
}

/// With a scale for each `block` of rows and of terms of each operand.
fn scaled(g: &Graph, codes: DType, side: usize, blocks: [[usize; 2]; 2]) {
    let [a, b] = [("a", blocks[0]), ("b", blocks[1])].map(|(name, [rows, terms])| {
        let values = g.input(name, codes, [side, side]).reshape([side / rows, rows, side / terms, terms]);
        let scales = g.input(format!("{name}.scales"), F32, [side / rows, 1, side / terms, 1]);
        (values.cast(F32) * scales).reshape([side, side])
    });
    g.output("y", a.linear(b, None).cast(BF16));
}

fn experts(g: &Graph, tokens: usize) {
    let x = g.input("x", BF16, [tokens, 2048]);
    let [scores, choices] = x.linear(g.weight("router", BF16, [64, 2048]), None).cast(F32).top_k(4, -1);
    let hidden = g.einsum("td,tkfd->tkf", [x, g.weight("up", BF16, [64, 768, 2048]).take(choices, 0)]).silu();
    let outputs = g.einsum("tkf,tkdf->tkd", [hidden, g.weight("down", BF16, [64, 2048, 768]).take(choices, 0)]);
    g.output("y", (outputs * scores.softmax(-1).cast(BF16).unsqueeze(-1)).sum(1));
}

/// One query for each of 32 heads of 64 sequences of 2,048 tokens.
fn cache(g: &Graph, stored: DType, page: usize) {
    let [sequences, tokens] = [64, 2048];
    let [k, v] = ["k", "v"].map(|name| {
        if page == 0 {
            return g.input(name, stored, [sequences, 8, tokens, 128]).cast(BF16);
        }
        let count = sequences * tokens / page;
        let pages = g.constant(Vec::from_iter((0..count).map(|at| (at * 2_654_435_761 % count) as i32)));
        let cache = g.input(name, stored, [count, 8, page, 128]).cast(BF16);
        cache.take(pages.reshape((sequences, -1)), 0).transpose(1, 2).flatten_axes(2, 3)
    });
    let seen = g.arange(tokens).lt(g.constant(vec![tokens as i64 - 3; sequences]).reshape((-1, 1, 1, 1)));
    g.output(
        "y",
        g.input("q", BF16, [sequences, 32, 1, 128]).attention_with(k, v, Attention::new().mask(seen).grouped()),
    );
}

/// The graph of a problem, and how many times over it has its work.
fn graph(problem: &str) -> Result<(Graph, usize)> {
    let Some((kind, size)) = problem.split_once(':') else { bail!("{problem:?} is not KIND:SIZE") };
    let (g, size) = (Graph::new(), size.parse()?);
    let mut repeats = 1;
    match kind {
        "bf16" | "int8" | "int4" | "table4" => repeats = linear(&g, kind, size),
        "fp8" => scaled(&g, F8E4M3, size, [[size; 2]; 2]),
        "fp8_blocks" => scaled(&g, F8E4M3, size, [[1, GROUP], [GROUP; 2]]),
        "bytes" => scaled(&g, I8, size, [[1, size]; 2]),
        "experts" => experts(&g, size),
        "cache" => cache(&g, BF16, size),
        "fp8_cache" => cache(&g, F8E4M3, size),
        _ => bail!("there is no problem called {kind:?}"),
    }
    Ok((g, repeats))
}

/// Random elements that repeat after a prime number of them, which is much quicker than drawing billions.
fn noise(dtype: DType, shape: &[usize]) -> Result<Array> {
    let g = Graph::new();
    let drawn = g.input("drawn", dtype, [262_139]);
    g.output("noise", if dtype.is_integer() { drawn.range(0, 127) } else { drawn });
    let mut feed = Feed::new(&g)?;
    feed.randomize(0)?;
    let period = feed.run(&mut Device::cpu().compile(&g)?)?["noise"].clone();
    let length = shape.iter().product::<usize>() * dtype.bytes();
    let mut bytes = period.as_bytes().repeat(length.div_ceil(period.as_bytes().len()));
    bytes.truncate(length);
    Ok(Array::from_bytes(dtype, shape.to_vec(), bytes)?)
}

/// A token of Llama 3.1 8B with so many `layers`, after a prompt of 1,024. Its matrices have 4 bits, other than its table of tokens.
fn llama(device: &Device, layers: usize) -> Result<serde_json::Value> {
    let config: llama::Config = serde_json::from_value(json!({
        "vocab_size": 128_256, "max_position_embeddings": 8192, "hidden_size": INPUTS, "intermediate_size": OUTPUTS,
        "num_hidden_layers": layers, "num_attention_heads": 32, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "hidden_act": "silu",
    }))?;
    let settings = Settings::new(BF16, 2048);
    let mut made = HashMap::<(Vec<usize>, bool), Tensors>::new();
    let mut stored = Tensors::new();
    for weight in language::graphs(&config, settings)[1].weights() {
        let (name, shape) = (weight.name().unwrap_or_default(), shape_of(weight));
        let kind = (shape.clone(), config.quantises(&name) || name == "lm_head.weight");
        if !made.contains_key(&kind) {
            let mut parts = Tensors::from_iter([(String::new(), noise(weight.dtype(), &shape)?)]);
            if kind.1 {
                Quantisation::Int4.apply("", &mut parts)?;
            }
            made.insert(kind.clone(), parts);
        }
        stored.extend(made[&kind].iter().map(|(part, array)| (format!("{name}{part}"), array.clone())));
    }

    let mut generator = Generator::new(device, &config, &stored, settings)?;
    let mut token = generator.feed(&Vec::from_iter(0..1024))?.token;
    token = generator.feed(&[token])?.token;
    let started = Instant::now();
    (0..TOKENS).try_fold(token, |token, _| generator.feed(&[token]).map(|next| next.token))?;
    let us = 1e6 * started.elapsed().as_secs_f64() / f64::from(TOKENS);

    let weights = Weights::new(&config, &stored, None)?;
    let [_, step] = weights.graphs(&config, settings);
    let mut program = device.compile_with(&step, &settings.step_options())?;
    weights.load(&mut program, &step)?;
    let inputs = [("ids", Array::from([0i64])), ("start", Array::from(1024i64))];
    let inputs = || inputs.iter().map(|(name, array)| (name, array));
    let sizes = Sizes::from([("capacity".into(), settings.capacity as u64)]);
    let steps = program.profile_at(&sizes, inputs())?.timings;
    let kernels = Vec::from_iter(steps.iter().map(|step| json!([step.name, step.microseconds])));
    Ok(json!({ "problem": format!("llama:{layers}"), "us": us, "kernels": kernels }))
}

fn shape_of(source: Tensor<'_>) -> Vec<usize> {
    source.shape().iter().map(|extent| extent.as_constant().unwrap_or(0) as usize).collect()
}

fn time(device: &Device, problem: &str, tunes: bool) -> Result<serde_json::Value> {
    if let Some(layers) = problem.strip_prefix("llama:") {
        return llama(device, layers.parse()?);
    }
    let (graph, repeats) = graph(problem)?;
    let mut options = Options::default();
    options.streams = repeats == 1;
    let mut program = device.compile_with(&graph, &options)?;
    let filled = |source: Tensor<'_>| {
        anyhow::Ok((source.name().unwrap_or_default(), device.upload(&noise(source.dtype(), &shape_of(source))?)?))
    };
    for weight in graph.weights() {
        let (name, buffer) = filled(weight)?;
        program.set(&name, &buffer)?;
    }
    let inputs = graph.inputs().into_iter().map(filled).collect::<Result<Vec<_>>>()?;
    let inputs = || inputs.iter().map(|(name, buffer)| (name, buffer));
    let us = microseconds(device, || program.launch(inputs()).map(drop))? / repeats as f64;
    let steps = program.profile(inputs())?.timings;
    let kernels =
        Vec::from_iter(steps.iter().take(steps.len() / repeats).map(|step| json!([step.name, step.microseconds])));
    let mut others = Vec::new();
    if tunes {
        program.tune(inputs(), |trial| others.push(json!([trial.candidate, 1e6 * trial.seconds / repeats as f64])))?;
    }
    let plan = symfuse::explain(&graph, &options, &symfuse::Target::typical(90)?, &Sizes::new())?;
    Ok(
        json!({ "problem": problem, "us": us, "arena_mib": plan.arena_bytes >> 20, "kernels": kernels, "others": others }),
    )
}

fn main() -> Result<()> {
    let Arguments { problems, tune } = Arguments::parse();
    let device = Device::cuda(0)?;
    problems.iter().try_for_each(|problem| time(&device, problem, tune).map(|row| println!("{row}")))
}
