//! The flags of `symfuse run` that repeat a graph over batches, and that save and resume it.

use std::collections::BTreeMap;
use std::fmt;
use std::io::Write;
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use symfuse::files::Checkpoint;
use symfuse::{Array, Batches, Error, Feed, Mesh, Outputs, Program, Sizes, Value, World};

use crate::inputs::named_size;
use crate::remark;
use crate::signals::Stop;
use crate::used_files::{UsedFiles, is_same_file};

/// The notes in a checkpoint: the steps taken, the rows of data used, and the seed of the shuffle.
const STEPS: &str = "steps";
const POSITION: &str = "position";
const SHUFFLE: &str = "shuffle";

/// The longest wait for a line of progress, unless a step takes longer.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[command(next_help_heading = "Training")]
pub struct TrainArgs {
    /// Run this many times, showing the scalar outputs. After --resume, this many more
    #[arg(long, value_name = "N")]
    steps: Option<NonZeroU64>,
    /// Give each step the next N slices of the inputs, along their axes of that size
    #[arg(long, value_name = "SIZE=N", value_parser = named_size, requires = "steps")]
    batch: Option<(String, u64)>,
    /// Take the slices in a new order on each pass over the data, chosen by --seed
    #[arg(long, requires = "batch")]
    shuffle: bool,
    /// Write the variables to a safetensors checkpoint at the end, and on Ctrl-C, SIGTERM or SIGHUP
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Also save after every K steps
    #[arg(long, value_name = "K", requires = "save", requires = "steps")]
    save_every: Option<NonZeroU64>,
    /// Save the variables even if a step has made them NaN or infinite
    #[arg(long, requires = "save")]
    allow_non_finite: bool,
    /// Start from a checkpoint: its variables, its count of steps and its place in the data
    #[arg(long, value_name = "FILE")]
    pub resume: Option<PathBuf>,
}

/// A series of runs. With none of the flags, it is a series of one.
pub struct Training<'a> {
    args: &'a TrainArgs,
    /// The other ranks, if there are any.
    world: Option<&'a World>,
    batches: Option<Batches>,
    /// The notes that the next checkpoint inherits.
    notes: BTreeMap<String, String>,
    /// The steps taken, those before a checkpoint included.
    step: u64,
    /// The rows of data that those steps used.
    position: Option<u64>,
    /// The last step after which the variables were found to be finite.
    sound: u64,
}

/// The end of a series that a signal stopped, after this step.
#[derive(Debug)]
pub struct Interrupted(u64);

impl fmt::Display for Interrupted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "interrupted after step {}", self.0)
    }
}

impl std::error::Error for Interrupted {}

impl TrainArgs {
    /// The size that batches are cut along.
    pub fn batch_size(&self) -> Option<&str> {
        self.batch.as_ref().map(|(size, _)| &**size)
    }

    pub fn saves(&self) -> bool {
        self.save.is_some()
    }

    /// Reads the checkpoint to resume, if there is one, and finds out whether the next can be saved.
    pub fn open(&self, used: &mut UsedFiles) -> Result<Option<Checkpoint>> {
        match (&self.resume, &self.save) {
            // All that the file holds is saved again, so for the other files it counts as one that is only read.
            (Some(resume), Some(save)) if is_same_file(resume, save) => used.reads("--save", save)?,
            (resume, save) => {
                resume.iter().try_for_each(|path| used.reads("--resume", path))?;
                save.iter().try_for_each(|path| used.writes("--save", path))?;
            }
        }
        let checkpoint = self.resume.as_ref().map(Checkpoint::read).transpose()?;
        self.save.iter().try_for_each(|path| checkpoint.clone().unwrap_or_default().check_destination(path))?;
        Ok(checkpoint)
    }

    /// Refuses to save what is learnt from the random data that `drawn` describes.
    pub fn refuse_saving(&self, drawn: &str) -> Result<()> {
        let Some(path) = &self.save else { return Ok(()) };
        bail!(
            "{}: no data was given, so --save would keep what is learnt from {drawn}\n  \
             help: name the data after the graph, or leave out --save",
            path.display()
        )
    }

    /// Restores any `checkpoint`, and leaves `feed` with the data of the first step.
    pub fn start<'a>(
        &'a self,
        checkpoint: Option<Checkpoint>,
        feed: &mut Feed,
        program: &mut Program,
        seed: u64,
        ranks: Option<(&'a World, &Mesh)>,
    ) -> Result<Training<'a>> {
        if self.allow_non_finite {
            program.allow_non_finite();
        }
        let mut notes = BTreeMap::new();
        if let Some((path, checkpoint)) = self.resume.as_ref().zip(checkpoint) {
            program.restore_matched(&checkpoint).with_context(|| path.display().to_string())?;
            notes = checkpoint.notes;
        }
        let number = |key: &str| {
            let parsed = notes.get(key).map(|text| text.parse::<u64>()).transpose();
            parsed.with_context(|| format!("the checkpoint's note {key:?} is damaged"))
        };
        let step = number(STEPS)?.unwrap_or(0);
        let position = number(POSITION)?;
        let shuffled = number(SHUFFLE)?;

        let cut = |(size, rows): &(String, u64)| match ranks {
            Some((world, mesh)) => Batches::of_rank(feed, size, *rows as usize, mesh, world.rank()),
            None => Batches::new(feed, size, *rows as usize),
        };
        let mut batches = self.batch.as_ref().map(cut).transpose()?;
        if let Some(batches) = &mut batches {
            batches.seek(position.unwrap_or(0));
            if self.shuffle {
                let seed = shuffled.unwrap_or(seed);
                batches.shuffle(seed);
                notes.insert(SHUFFLE.into(), seed.to_string());
            } else if notes.remove(SHUFFLE).is_some() {
                remark("note", "the checkpoint's data was shuffled, but without --shuffle it is now taken in order");
            }
        }
        Ok(Training { args: self, world: ranks.map(|(world, _)| world), batches, notes, step, position, sound: step })
    }
}

impl Training<'_> {
    /// Takes the steps, and returns the outputs of the last. `inputs` are those of the feed.
    pub fn run(
        &mut self,
        program: &Program,
        sizes: &Sizes,
        inputs: &[(String, Array)],
        out: &mut impl Write,
    ) -> Result<Outputs> {
        let TrainArgs { steps, save, save_every, .. } = self.args;
        let stop = (steps.is_some() || save.is_some()).then(Stop::catch).transpose()?;
        let Some(steps) = steps.map(NonZeroU64::get) else {
            let outputs = self.step(program, sizes, inputs.iter().map(|(name, array)| (name, array.into())))?;
            return self.save(program).map(|()| outputs);
        };
        let mut batch = self.next_batch()?;
        let fixed = inputs.iter().filter(|(name, _)| batch.iter().all(|(sliced, _)| sliced != name));
        let fixed = fixed.map(|(name, array)| Ok((name, program.device().upload(array)?)));
        let fixed = fixed.collect::<Result<Vec<_>>>()?;

        let is_gpu = program.device().to_string().starts_with("cuda");
        let mut taken = 0;
        let mut shown = Instant::now();
        let mut were_finite = true;
        loop {
            taken += 1;
            let sliced = batch.iter().map(|(name, array)| (name, Value::from(array)));
            let all = sliced.chain(fixed.iter().map(|(name, buffer)| (*name, Value::from(buffer))));
            let outputs = self.step(program, sizes, all).map_err(|error| self.failed(program, error))?;

            let is_stopped = stop.as_ref().is_some_and(Stop::is_requested);
            let is_last = taken == steps || self.world.map_or(Ok(is_stopped), |world| world.any(is_stopped))?;
            let are_finite =
                scalars(&outputs).flat_map(|(_, array)| array.scalars()).all(|x| x.number().to_f64().is_finite());
            if is_last || save_every.is_some_and(|every| self.step % every == 0) {
                self.save(program)?;
            } else if save.is_some() && (!is_gpu || (were_finite && !are_finite)) {
                // On a GPU it costs a copy of the variables, so there it waits for a sign.
                self.examined(program.check_variables())?;
            }
            were_finite = are_finite;
            if is_last || taken == 1 || taken.is_multiple_of(steps.div_ceil(10)) || shown.elapsed() > PATIENCE {
                // A closed pipe must not cost the training.
                let _ = writeln!(out, "step {}{}", self.step, summary(&outputs));
                shown = Instant::now();
            }
            if is_last {
                return if taken == steps { Ok(outputs) } else { Err(Interrupted(self.step).into()) };
            }
            batch = self.next_batch().map_err(|error| self.failed(program, error))?;
        }
    }

    fn step<'v>(
        &mut self,
        program: &Program,
        sizes: &Sizes,
        inputs: impl Iterator<Item = (&'v String, Value<'v>)>,
    ) -> symfuse::Result<Outputs> {
        let outputs = program.with_sizes(sizes).run(inputs)?;
        self.step = self.step.saturating_add(1);
        self.position = self.batches.as_ref().map(Batches::position).or(self.position);
        Ok(outputs)
    }

    /// The error for a step that was not taken. If a file of its data has changed, and there is one rank, the steps before it are saved.
    fn failed(&mut self, program: &Program, error: Error) -> anyhow::Error {
        let place = format!("in step {}", self.step.saturating_add(1));
        if let (Error::Io { .. }, Some(path), None) = (&error, &self.args.save, self.world) {
            match self.save(program) {
                Ok(()) => remark("note", format_args!("step {} was saved to {}", self.step, path.display())),
                Err(failure) => remark("error", format_args!("{failure:#}")),
            }
        }
        anyhow::Error::from(error).context(place)
    }

    fn next_batch(&mut self) -> symfuse::Result<Vec<(String, Array)>> {
        Ok(self.batches.as_mut().map(Batches::next_batch).transpose()?.unwrap_or_default())
    }

    fn save(&mut self, program: &Program) -> Result<()> {
        let Some(path) = &self.args.save else { return Ok(()) };
        let mut checkpoint = self.examined(program.checkpoint())?;
        if self.world.is_some_and(|world| world.rank() > 0) {
            return Ok(());
        }
        checkpoint.notes = self.notes.clone();
        checkpoint.notes.insert(STEPS.into(), self.step.to_string());
        checkpoint.notes.extend(self.position.map(|position| (POSITION.into(), position.to_string())));
        Ok(checkpoint.write(path)?)
    }

    /// Takes the `outcome` of a look at the variables, and blames a failure on the steps since the last look.
    fn examined<T>(&mut self, outcome: symfuse::Result<T>) -> Result<T> {
        let first = std::mem::replace(&mut self.sound, self.step).saturating_add(1);
        outcome.with_context(|| match first < self.step {
            true => format!("in step {} or before, from step {first} on", self.step),
            false => format!("in step {}", self.step),
        })
    }
}

/// The outputs that hold one element.
fn scalars(outputs: &Outputs) -> impl Iterator<Item = (&str, &Array)> {
    outputs.iter().filter(|(_, array)| array.len() == 1)
}

/// The [`scalars`], each after two spaces.
fn summary(outputs: &Outputs) -> String {
    scalars(outputs)
        .flat_map(|(name, array)| array.scalars().map(move |x| format!("  {} {x}", symfuse::printable(name))))
        .collect()
}
