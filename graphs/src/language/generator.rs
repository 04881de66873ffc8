//! The two programs that generate text, and the cache that they share.

use anyhow::{Result, ensure};
use symfuse::files::Tensors;
use symfuse::prelude::*;

use super::pass::Cache;
use super::sampling::{self, Draws};
use super::{LanguageModel, Pass, Settings, Tuning, Weights};

/// With several sequences a prompt is read in pieces that are padded to these lengths, so that joining compiles nothing.
const PIECES: [usize; 3] = [16, 128, 1024];

/// The graph that takes any number of tokens of one sequence, and the one that takes one token of each.
///
/// Each takes `ids`, and the number of tokens before them as `start`. It gives the `logits` of the next token, and its choice of
/// `token`. The size `capacity` is that of the cache. The matrices are floats and the head is as the config says, whereas a
/// [`Generator`] looks at the checkpoint too.
pub fn graphs(model: &dyn LanguageModel, settings: Settings) -> [Graph; 2] {
    Weights::default().graphs(model, settings)
}

impl Weights {
    /// The [`graphs`] of `model` for these weights, however they are stored.
    pub fn graphs(&self, model: &dyn LanguageModel, settings: Settings) -> [Graph; 2] {
        [false, true].map(|is_step| graph(model, self, settings, is_step))
    }
}

fn graph(model: &dyn LanguageModel, weights: &Weights, settings: Settings, is_step: bool) -> Graph {
    let g = Graph::new();
    let blame = g.blame_model("the language model's inputs");
    let has_several = settings.sequences > 1;
    let [batch, length] =
        if is_step { [g.dim(settings.sequences), g.dim(1)] } else { [g.dim(1), g.size("length").hint(32)] };
    let ids = g.input("ids", I64, [batch * length]).reshape([batch, length]);
    let start = g.input("start", I64, if is_step && has_several { vec![batch] } else { Vec::new() }).default(0);
    let positions = start.reshape((batch, 1)) + g.arange(length);

    // Padding past the end is written to a spare place.
    let capacity = g.size("capacity").hint(settings.capacity.max(256) as u64);
    let mut cache =
        Cache { shape: [g.dim(settings.sequences), capacity + usize::from(has_several)], places: None, last: None };
    if has_several && !is_step {
        cache.places = Some([g.input("sequence", I64, [1]), positions.minimum(g.size_value(I64, capacity))]);
        cache.last = Some(g.input("last", I64, ()));
    }
    drop(blame);

    let tuning = settings.adapters.map_or(Tuning::Frozen, Tuning::Lora);
    let logits = model.logits(Pass::new(ids, positions, settings.dtype, weights, tuning, Some(cache)));
    let blame = g.blame_model("the choice of a token");
    let logits = logits.reshape((batch, -1));
    let tokens = sampling::choose(logits, settings);
    for (name, rows) in [("logits", logits), ("token", tokens)] {
        g.output(name, if batch == 1 { rows.squeeze(0) } else { rows });
    }
    drop(blame);
    g
}

/// A model on a device, with the text that it has read so far.
#[derive(Debug)]
pub struct Generator {
    prefill: Program,
    decode: Program,
    sizes: Sizes,
    pub(super) settings: Settings,
    pub(super) slots: Vec<Slot>,
}

/// The state of one sequence's part of the cache.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Slot {
    pub used: usize,
    pub draws: Draws,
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
        let Settings { dtype, capacity, sequences, temperature, top_k, top_p, .. } = settings;
        ensure!(dtype.is_float(), "a model cannot compute in {dtype}: use f16, bf16, f32 or f64");
        ensure!((0.0..f64::INFINITY).contains(&temperature), "the temperature must be 0 or more, not {temperature}");
        ensure!(top_k != Some(0), "top-k must keep at least one token");
        ensure!(top_p > 0.0 && top_p <= 1.0, "top-p must be above 0 and at most 1, not {top_p}");
        ensure!(sequences > 0 && capacity > 0, "the cache needs room for at least one token of one sequence");
        ensure!(capacity <= model.context(), "the model reads at most {} tokens, not {capacity}", model.context());

        let weights = Weights::new(model, stored, settings.quantisation)?;
        let [many, one] = weights.graphs(model, settings);
        let mut adapters = many.variables().into_iter().filter_map(Tensor::name).filter(|name| name.contains(".lora_"));
        let missing = adapters.find(|name| !weights.tensors.contains_key(name));
        ensure!(missing.is_none(), "the checkpoint lacks the adapter {:?}", missing.unwrap_or_default());

        let (mut prefill, mut decode) = (device.compile(&many)?, device.compile_with(&one, &settings.step_options())?);
        weights.load(&mut prefill, &many)?;
        decode.share(&prefill)?;
        let sizes = Sizes::from([("capacity".into(), capacity as u64)]);
        decode.prepare(&sizes)?;
        for length in PIECES.into_iter().filter(|&length| sequences > 1 && length <= padded(capacity)) {
            prefill.prepare(&sizes.clone().into_iter().chain([("length".into(), length as u64)]).collect())?;
        }
        let slots = vec![Slot { used: 0, draws: Draws::new(settings.seed) }; sequences];
        Ok(Generator { prefill, decode, sizes, settings, slots })
    }

    /// Appends `ids` to the text, and predicts the token after them. Feed that one back to go on.
    pub fn feed(&mut self, ids: &[u32]) -> Result<Next> {
        self.read(0, ids)
    }

    /// Forgets the text, so that another can start.
    pub fn clear(&mut self) {
        self.slots[0].used = 0;
    }

    /// Appends `ids` to the sequence in `slot`.
    pub(super) fn read(&mut self, slot: usize, ids: &[u32]) -> Result<Next> {
        let Slot { used, mut draws } = self.slots[slot];
        let room = self.settings.capacity - used;
        ensure!(!ids.is_empty(), "the model needs at least one token to go on from");
        ensure!(ids.len() <= room, "the cache has room for {room} more tokens, not {}", ids.len());

        let draw = [draws.next()];
        let outputs = if self.slots.len() == 1 {
            let program = if ids.len() == 1 { &self.decode } else { &self.prefill };
            self.launch(program, ids, vec![("start", Array::from(used as i64))], &draw)?
        } else {
            let read_piece = |offset: usize| {
                let mut piece = ids[offset..ids.len().min(offset + padded(ids.len()))].to_vec();
                let places = vec![
                    ("start", Array::from((used + offset) as i64)),
                    ("sequence", Array::from([slot as i64])),
                    ("last", Array::from(piece.len() as i64 - 1)),
                ];
                piece.resize(padded(piece.len()), 0);
                self.launch(&self.prefill, &piece, places, &draw)
            };
            let last = (ids.len() - 1) / padded(ids.len()) * padded(ids.len());
            (0..last).step_by(padded(ids.len())).try_for_each(|offset| read_piece(offset).map(drop))?;
            read_piece(last)?
        };
        let token = tokens(&outputs)?[0];
        self.slots[slot] = Slot { used: used + ids.len(), draws };
        Ok(Next { token, logits: outputs.take("logits")? })
    }

    /// Appends a token to each sequence that is given one, and returns the token after it. The others' places are not yet in use.
    pub(super) fn step(&mut self, ids: &[Option<u32>]) -> Result<Vec<u32>> {
        let mut slots = self.slots.clone();
        let draws = Vec::from_iter(slots.iter_mut().map(|slot| slot.draws.next()));
        let starts = Vec::from_iter(slots.iter().map(|slot| slot.used.min(self.settings.capacity - 1) as i64));
        let start = if let [only] = starts[..] { Array::from(only) } else { Array::from(starts) };
        let filled = Vec::from_iter(ids.iter().map(|id| id.unwrap_or(0)));
        let tokens = tokens(&self.launch(&self.decode, &filled, vec![("start", start)], &draws)?)?;
        for at in (0..ids.len()).filter(|&at| ids[at].is_some()) {
            self.slots[at] = Slot { used: slots[at].used + 1, ..slots[at] };
        }
        Ok(tokens)
    }

    fn launch(
        &self,
        program: &Program,
        ids: &[u32],
        mut inputs: Vec<(&str, Array)>,
        draws: &[f64],
    ) -> Result<Outputs<Buffer>> {
        inputs.push(("ids", Array::from(Vec::from_iter(ids.iter().copied().map(i64::from)))));
        inputs.extend((self.settings.temperature > 0.0).then(|| ("draws", Array::from(draws))));
        Ok(program.with_sizes(&self.sizes).launch(inputs.iter().map(|(name, array)| (name, array)))?)
    }
}

/// The shortest piece that holds so many `tokens`, or else the longest.
fn padded(tokens: usize) -> usize {
    PIECES.into_iter().find(|&length| length >= tokens).unwrap_or(PIECES[PIECES.len() - 1])
}

fn tokens(outputs: &Outputs<Buffer>) -> Result<Vec<u32>> {
    outputs["token"].download()?.as_slice::<i64>()?.iter().map(|&token| Ok(token.try_into()?)).collect()
}
