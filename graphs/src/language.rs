//! Generating text with a language model: the cache of keys and values, the sampling, and the two programs.
//!
//! A model says only how to get from tokens to logits. One graph serves a prompt of any length, and a second, built by
//! the same code for exactly one token, serves each step after it. They share their weights and the cache.

use std::path::Path;

use anyhow::{Result, ensure};
use serde::Deserialize;
use symfuse::Shape;
use symfuse::files::Tensors;
use symfuse::prelude::*;

use crate::{checkpoint, gpt2, llama};

/// A model that predicts the next token.
pub trait LanguageModel {
    /// What a checkpoint may put before the names of the weights, such as `model.`.
    fn prefix(&self) -> &str;

    /// The most tokens in a text.
    fn context(&self) -> usize;

    /// The name of the table of tokens, if the model's config says that it gives the logits too.
    fn tied_table(&self) -> Option<&str> {
        None
    }

    /// The logits of the token that follows those of `pass`.
    fn logits<'g>(&self, pass: Pass<'g>) -> Tensor<'g>;
}

/// The model that a `config.json` describes.
pub fn model(config: &Path) -> Result<Box<dyn LanguageModel>> {
    #[derive(Deserialize)]
    #[serde(tag = "model_type", rename_all = "lowercase")]
    enum Known {
        Gpt2(gpt2::Config),
        Llama(llama::Config),
    }
    Ok(match checkpoint::config(config)? {
        Known::Gpt2(config) => Box::new(config),
        Known::Llama(config) => Box::new(config),
    })
}

/// One pass through a model, over the tokens that follow those in the cache.
#[derive(Clone, Copy, Debug)]
pub struct Pass<'g> {
    /// The graph.
    pub g: &'g Graph,
    /// The dtype of the matrices and of the cache.
    pub dtype: DType,
    /// The dtype of the residuals, the norms and the logits, for which halves are too coarse.
    pub wide: DType,
    /// The new tokens, `[length]`.
    pub ids: Tensor<'g>,
    /// The place of each in the text, `[length]`.
    pub positions: Tensor<'g>,
    /// Whether the checkpoint stores an `lm_head.weight` that differs from the [tied table](LanguageModel::tied_table).
    /// As in Transformers, that then gives the logits.
    pub has_own_head: bool,
    start: Tensor<'g>,
    capacity: Dim<'g>,
}

impl<'g> Pass<'g> {
    /// Declares a weight in the model's dtype.
    #[track_caller]
    pub fn weight(self, name: impl AsRef<str>, shape: impl Into<Shape>) -> Tensor<'g> {
        self.g.weight(name, self.dtype, shape)
    }

    /// Adds `k` and `v` to the cache of the layer `name`, and lets each of `q` attend to its own place and those before.
    ///
    /// Each is `[length, heads, width]`, where `k` and `v` may have fewer heads. It gives `[length, heads * width]`.
    pub fn attend(self, name: &str, [q, k, v]: [Tensor<'g>; 3], options: Attention<'g>) -> Tensor<'g> {
        let _blame = self.g.blame_model("the cached attention");
        let [keys, values] = [("keys", k), ("values", v)].map(|(part, new)| {
            let shape = [new.dim(1), self.capacity, new.dim(2)];
            let cache = self.g.variable(format!("{name}.{part}"), self.dtype, shape).init(Init::Zeros);
            let written = cache.write_slice(1, self.start, new.transpose(0, 1));
            self.g.update(cache, written);
            written
        });
        let seen = self.g.arange(self.capacity).le(self.positions.unsqueeze(1));
        let mixed = q.transpose(0, 1).attention_with(keys, values, options.mask(seen).grouped());
        mixed.transpose(0, 1).flatten_axes(1, 2)
    }

    /// The product of the vector `x` with each row of `table`. GPT-2's are near -130, where `BF16` counts in ones.
    #[track_caller]
    pub fn scores(self, x: Tensor<'g>, table: Tensor<'g>) -> Tensor<'g> {
        x.cast(self.wide).linear(table.cast(self.wide), None)
    }
}

/// How a [`Generator`] computes, and chooses tokens.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// The dtype of the matrices and of the cache.
    pub dtype: DType,
    /// The tokens that the cache has room for.
    pub capacity: usize,
    /// What the logits are divided by before a token is drawn. At 0, the default, the likeliest is taken.
    pub temperature: f64,
    /// Chooses the draws.
    pub seed: i64,
}

impl Settings {
    /// Greedy decoding of at most `capacity` tokens, the prompt included.
    pub fn new(dtype: DType, capacity: usize) -> Settings {
        Settings { dtype, capacity, temperature: 0.0, seed: 0 }
    }
}

/// The graphs that take any number of tokens, and exactly one.
///
/// Each takes `ids`, and the number of tokens before them as `start`. It gives the `logits` of the next token, and its
/// choice of `token`. The size `capacity` is that of the cache. The head is as the config says, whereas a
/// [`Generator`] looks at the checkpoint too.
pub fn graphs(model: &dyn LanguageModel, settings: Settings) -> [Graph; 2] {
    graphs_with(model, settings, false)
}

fn graphs_with(model: &dyn LanguageModel, settings: Settings, has_own_head: bool) -> [Graph; 2] {
    let Settings { dtype, temperature, seed, .. } = settings;
    [false, true].map(|single| {
        let g = Graph::new();
        let blame = g.blame_model("the language model's inputs");
        let length = if single { g.dim(1) } else { g.size("length").hint(32) };
        let (ids, start) = (g.input("ids", I64, [length]), g.input("start", I64, ()).default(0));
        let (positions, capacity) = (g.arange(length) + start, g.size("capacity").hint(256));
        let wide = if dtype == F64 { F64 } else { F32 };
        drop(blame);
        let mut logits = model.logits(Pass { g: &g, dtype, wide, ids, positions, has_own_head, start, capacity });
        let blame = g.blame_model("the choice of a token");
        g.output("logits", logits);
        if temperature > 0.0 {
            // With Gumbel noise on each logit, the greatest is a draw from their softmax.
            g.seed(seed);
            logits -= (-g.uniform(wide, [logits.dim(0)], 0.0, 1.0).log()).log() * temperature;
        }
        g.output("token", logits.argmax(0));
        drop(blame);
        g
    })
}

/// Whether `stored` has a head that differs from the table that `model` ties it to. A head that is stored instead of the
/// table becomes the table.
fn settle_head(model: &dyn LanguageModel, stored: &mut Tensors) -> bool {
    let find = |name: &str| stored.get(name).or_else(|| stored.get(&format!("{}{name}", model.prefix())));
    let Some((name, head)) = model.tied_table().zip(find("lm_head.weight").cloned()) else { return false };
    match find(name) {
        Some(table) => (table.dtype(), table.as_bytes()) != (head.dtype(), head.as_bytes()),
        None => {
            stored.insert(name.into(), head);
            false
        }
    }
}

/// A model on a device, with the text that it has read so far.
#[derive(Debug)]
pub struct Generator {
    prefill: Program,
    decode: Program,
    sizes: Sizes,
    capacity: usize,
    used: usize,
}

/// What a model expects to come next.
#[derive(Debug)]
#[non_exhaustive]
pub struct Next {
    /// The token that was chosen.
    pub token: u32,
    /// The logit of every token, still on the device.
    pub logits: Buffer,
}

impl Generator {
    /// Compiles `model`, and gives it the weights in `stored`.
    pub fn new(device: &Device, model: &dyn LanguageModel, stored: &Tensors, settings: Settings) -> Result<Generator> {
        let Settings { dtype, capacity, temperature, .. } = settings;
        ensure!(dtype.is_float(), "a model cannot compute in {dtype}: use f16, bf16, f32 or f64");
        ensure!((0.0..f64::INFINITY).contains(&temperature), "the temperature must be 0 or more, not {temperature}");
        ensure!(capacity <= model.context(), "the model reads at most {} tokens, not {capacity}", model.context());

        let mut stored = stored.clone();
        let has_own_head = settle_head(model, &mut stored);
        let [many, one] = graphs_with(model, settings, has_own_head);
        let (mut prefill, mut decode) = (device.compile(&many)?, device.compile(&one)?);
        checkpoint::load(&mut prefill, &many, &stored, model.prefix())?;
        decode.share(&prefill)?;
        let sizes = Sizes::from([("capacity".into(), capacity as u64)]);
        decode.prepare(&sizes)?;
        Ok(Generator { prefill, decode, sizes, capacity, used: 0 })
    }

    /// Appends `ids` to the text, and predicts the token after them. Feed that one back to go on.
    pub fn feed(&mut self, ids: &[u32]) -> Result<Next> {
        let room = self.capacity - self.used;
        ensure!(!ids.is_empty(), "the model needs at least one token to go on from");
        ensure!(ids.len() <= room, "the cache has room for {room} more tokens, not {}", ids.len());

        let program = if ids.len() == 1 { &self.decode } else { &self.prefill };
        let tokens = Array::from(Vec::from_iter(ids.iter().copied().map(i64::from)));
        let start = Array::from(self.used as i64);
        let outputs = program.with_sizes(&self.sizes).launch([("ids", &tokens), ("start", &start)])?;
        let token = outputs["token"].download()?.as_slice::<i64>()?[0].try_into()?;
        self.used += ids.len();
        Ok(Next { token, logits: outputs.take("logits")? })
    }

    /// Forgets the text, so that another can start.
    pub fn clear(&mut self) {
        self.used = 0;
    }
}
