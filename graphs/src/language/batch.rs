//! Continuous batching: many sequences take their steps together, and join and leave between steps.

use anyhow::{Context, Result};

use super::Generator;
use super::generator::Slot;
use super::sampling::Draws;

/// A text to be continued.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    /// Its tokens so far.
    pub prompt: Vec<u32>,
    /// The most tokens to add. It also ends where the cache is full.
    pub max_tokens: usize,
    /// The tokens that end it sooner.
    pub stop_tokens: Vec<u32>,
    /// Chooses its draws.
    pub seed: i64,
}

impl Request {
    /// Up to `max_tokens` more tokens after `prompt`, with no stop tokens and a seed of 0.
    pub fn new(prompt: impl Into<Vec<u32>>, max_tokens: usize) -> Request {
        Request { prompt: prompt.into(), max_tokens, stop_tokens: Vec::new(), seed: 0 }
    }
}

/// A sequence of a [`Batch`]. They are numbered from 0 as they join.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SequenceId(pub usize);

/// What a step adds to one sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Token {
    /// The sequence.
    pub sequence: SequenceId,
    /// The token.
    pub id: u32,
    /// Whether it is one of the request's stop tokens.
    pub is_stop: bool,
    /// Whether the sequence has left with it.
    pub is_last: bool,
}

#[derive(Debug)]
struct Sequence {
    id: SequenceId,
    /// Its `max_tokens` count down.
    request: Request,
    /// The newest token, which the cache does not have yet, and whether a step has handed it out.
    newest: u32,
    is_reported: bool,
}

/// Up to [`Settings::sequences`](super::Settings::sequences) texts that are being continued. Each gets the tokens that it would alone.
#[derive(Debug)]
pub struct Batch {
    generator: Generator,
    /// By their slots in the cache.
    sequences: Vec<Option<Sequence>>,
    joined: usize,
}

impl Batch {
    /// A batch with no sequences.
    pub fn new(mut generator: Generator) -> Batch {
        generator.clear();
        Batch { sequences: generator.slots.iter().map(|_| None).collect(), generator, joined: 0 }
    }

    /// Whether another sequence can join.
    pub fn has_room(&self) -> bool {
        self.sequences.iter().any(Option::is_none)
    }

    /// Whether every sequence has left.
    pub fn is_empty(&self) -> bool {
        self.sequences.iter().all(Option::is_none)
    }

    /// Reads the prompt of `request`. Its first token comes with the next step.
    pub fn join(&mut self, request: Request) -> Result<SequenceId> {
        let slot = self
            .sequences
            .iter()
            .position(Option::is_none)
            .context("the batch is full: step until a sequence leaves")?;
        self.generator.slots[slot] = Slot { used: 0, draws: Draws::new(request.seed) };
        let newest = self.generator.read(slot, &request.prompt)?.token;
        let id = SequenceId(self.joined);
        self.joined += 1;
        self.sequences[slot] = (request.max_tokens > 0).then_some(Sequence { id, request, newest, is_reported: false });
        Ok(id)
    }

    /// Ends `sequence`, if it has not ended.
    pub fn leave(&mut self, sequence: SequenceId) {
        if let Some(slot) = self.sequences.iter().position(|it| it.as_ref().is_some_and(|it| it.id == sequence)) {
            self.vacate(slot);
        }
    }

    fn vacate(&mut self, slot: usize) {
        self.sequences[slot] = None;
        self.generator.slots[slot].used = 0;
    }

    /// The next token of every sequence. Those that end with it leave.
    pub fn step(&mut self) -> Result<Vec<Token>> {
        let due = |sequence: &Option<Sequence>| sequence.as_ref().filter(|it| it.is_reported).map(|it| it.newest);
        let due = Vec::from_iter(self.sequences.iter().map(due));
        let chosen = if due.iter().any(Option::is_some) { self.generator.step(&due)? } else { vec![0; due.len()] };

        let mut tokens = Vec::new();
        for (slot, chosen) in chosen.into_iter().enumerate() {
            let Some(sequence) = &mut self.sequences[slot] else { continue };
            if std::mem::replace(&mut sequence.is_reported, true) {
                sequence.newest = chosen;
            }
            sequence.request.max_tokens -= 1;
            let is_stop = sequence.request.stop_tokens.contains(&sequence.newest);
            let is_full = self.generator.slots[slot].used == self.generator.settings.capacity;
            let is_last = is_stop || is_full || sequence.request.max_tokens == 0;
            tokens.push(Token { sequence: sequence.id, id: sequence.newest, is_stop, is_last });
            if is_last {
                self.vacate(slot);
            }
        }
        Ok(tokens)
    }
}
