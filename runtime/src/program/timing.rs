//! Timing each step of a plan.
//!
//! A run is one CUDA graph, which tells nothing of its parts. So the steps are also queued one by one, with an event
//! after each. An event costs about as much as a small kernel; the same steps as a graph on one stream tell how much.

use std::rc::Rc;

use super::arguments::Arguments;
use super::{Engine, Program};
use crate::device::Queue;
use crate::device::driver::{Command, Operation, Recording};
use crate::{Buffer, Error, Profile, Result, Sizes, Value};

/// The steps are timed this many times, or fewer if that would take longer than [`BUDGET_SECONDS`].
const ROUNDS: f64 = 9.0;
const BUDGET_SECONDS: f64 = 1.0;
/// A whole run is repeated for about this long, and timed as one.
const BATCH_SECONDS: f64 = 2e-3;
/// More than the host takes to queue a step and its event.
const QUEUEING_SECONDS: f64 = 20e-6;
/// The most runs in one batch.
const MAX_REPEATS: f64 = 200.0;

impl Program {
    /// Times each step of a run on `inputs`. The variables are left as they are. `cpu` has no steps, and refuses.
    ///
    /// ```
    /// use symfuse::prelude::*;
    ///
    /// let g = Graph::new();
    /// g.output("y", g.input("x", F32, [4, 256]).softmax(-1));
    /// let x = Array::new([4, 256], vec![0f32; 1024])?;
    /// let profile = Device::emulated()?.compile(&g)?.profile([("x", &x)])?;
    /// println!("{profile}");
    /// assert_eq!(profile.timings[0].operations[0].op, "softmax");
    /// # Ok::<(), symfuse::Error>(())
    /// ```
    #[track_caller]
    pub fn profile<'a>(
        &mut self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Value<'a>>)>,
    ) -> Result<Profile> {
        self.profile_at(&Sizes::new(), inputs)
    }

    /// As [`Program::profile`], with the sizes that no tensor's shape tells.
    #[track_caller]
    pub fn profile_at<'a>(
        &mut self,
        sizes: &Sizes,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Value<'a>>)>,
    ) -> Result<Profile> {
        self.on_trial(inputs, |program, inputs| program.time_steps(sizes, inputs))
    }

    fn time_steps(&self, given: &Sizes, inputs: &[(&str, &Buffer)]) -> Result<Profile> {
        let Engine::Planned { runner, compiled } = &self.engine else {
            return Err(Error::refused("the cpu device has no steps to time", "use cuda or emulated"));
        };
        let compiled = compiled.as_ref().ok_or_else(super::built::has_no_report)?;
        let call = self.with_sizes(given);
        let arguments = Arguments::new(self, inputs.iter().copied())?;
        if let Some(uncut) = self.uncut()? {
            let measured = call.in_stages(&arguments, |_, _| Ok(()), |last, _| Ok(last.sizes.clone()))?;
            return uncut.time_steps(&measured, inputs);
        }
        runner.on_stream(|context| {
            context.run_for_timing(runner, call, &arguments, |prepared, commands, stream| {
                let _span = tracing::info_span!("timing the steps").entered();
                let plan = compiled.report(prepared.executable(), &prepared.sizes);
                // SAFETY: the stream's context vouches for the commands until this returns, and `measure` waits for them.
                let times = unsafe { measure(stream, commands, plan.steps.len())? };
                Ok(Profile::new(&self.device, plan, times.run, &times.steps))
            })
        })
    }
}

/// What the steps of a plan took.
struct Times {
    /// The seconds of a whole run.
    run: f64,
    /// For each step, its seconds in all, when the steps run one after another, and how often it ran.
    steps: Vec<(f64, f64)>,
}

/// The time between the events around one command.
#[derive(Clone, Copy)]
struct Interval {
    step: usize,
    seconds: f64,
    /// How many times the command runs.
    times: f64,
}

/// Times `commands`, which are those of so many `steps`.
///
/// # Safety
/// The commands must be fit to be queued on `stream` any number of times.
unsafe fn measure(stream: &Queue, commands: Vec<Command>, steps: usize) -> Result<Times> {
    let in_line = commands.iter().filter(|command| !is_idle(command));
    let in_line =
        Vec::from_iter(in_line.map(|command| Command { step: command.step, ..command.operation.clone().into() }));
    let mut times = Times { run: 0.0, steps: vec![(0.0, 0.0); steps] };
    if in_line.is_empty() {
        return Ok(times);
    }
    let driver = &stream.context().driver;
    // SAFETY: the caller vouches for the commands, and their own order satisfies every wait.
    let (whole, intervals) = unsafe {
        let mut graph = driver.record(in_line.clone())?;
        let whole = time_graph(stream, &mut *graph)?;
        let intervals = time_apart(stream, &in_line, &mut *graph, whole)?;
        let has_branches = commands.iter().any(|command| command.branch > 0);
        times.run = if has_branches { time_graph(stream, &mut *driver.record(commands)?)? } else { whole };
        (whole, intervals)
    };
    for (interval, seconds) in intervals.iter().zip(without_overhead(&intervals, whole)) {
        times.steps[interval.step].0 += seconds * interval.times;
        times.steps[interval.step].1 += interval.times;
    }
    Ok(times)
}

fn is_idle(command: &Command) -> bool {
    matches!(command.operation, Operation::Copy { bytes: 0, .. })
}

/// The median seconds of a replay.
///
/// # Safety
/// As for [`measure`].
unsafe fn time_graph(stream: &Queue, graph: &mut dyn Recording) -> Result<f64> {
    let mut batch = |runs: f64| -> Result<f64> {
        let start = stream.mark(true)?;
        // SAFETY: the caller vouches for the graph.
        (0..runs as u32).try_for_each(|_| unsafe { graph.replay(stream.raw()) })?;
        Ok(stream.mark(true)?.since(&start)?.as_secs_f64() / runs)
    };
    // The first replay of a graph uploads it.
    let guess = batch(1.0).and_then(|first| if first > BUDGET_SECONDS { Ok(first) } else { batch(1.0) })?;
    let runs = (BATCH_SECONDS / guess).clamp(1.0, MAX_REPEATS).floor();
    Ok(median((0..rounds(guess)).map(|_| batch(runs)).collect::<Result<_>>()?))
}

/// For each of `commands`, the median interval. `graph` does them all in `whole` seconds.
///
/// # Safety
/// As for [`measure`].
unsafe fn time_apart(
    stream: &Queue,
    commands: &[Command],
    graph: &mut dyn Recording,
    whole: f64,
) -> Result<Vec<Interval>> {
    // The GPU is kept busy while the host queues the steps, or short ones would take as long as their queueing.
    let head_start = (commands.len() as f64 * QUEUEING_SECONDS / whole).ceil().min(MAX_REPEATS) as u32;
    let mut samples: Vec<Vec<Interval>> = Vec::new();
    for _ in 0..rounds(whole) {
        // SAFETY: the caller vouches for the graph and the commands.
        samples.push(unsafe {
            (0..head_start).try_for_each(|_| graph.replay(stream.raw()))?;
            time_each(stream, commands)?
        });
    }
    // Runs that update their variables may take different branches.
    let first = samples[0].clone();
    samples.retain(|sample| sample.iter().map(|it| it.step).eq(first.iter().map(|it| it.step)));
    let typical =
        |at: usize| Interval { seconds: median(samples.iter().map(|it| it[at].seconds).collect()), ..first[at] };
    Ok((0..first.len()).map(typical).collect())
}

/// Queues `commands` with an event after each, and waits. Of a loop that the device repeats, the first turn stands for all.
///
/// # Safety
/// As for [`measure`].
unsafe fn time_each(stream: &Queue, commands: &[Command]) -> Result<Vec<Interval>> {
    let driver = &*stream.context().driver;
    let mut intervals = Vec::new();
    let mut marked = Vec::new();
    let mut last = Rc::new(stream.mark(true)?);
    // SAFETY: the caller vouches for the commands.
    let issue = |command: &Command| unsafe { driver.issue(stream.raw(), &command.operation) };
    for command in commands.iter().filter(|command| !is_idle(command)) {
        if let Operation::Repeat(repeat) = &command.operation {
            let mut first_turn = None;
            let turn = || match first_turn {
                // SAFETY: the caller vouches for the commands.
                None => unsafe { time_each(stream, &repeat.commands) }.map(|timed| first_turn = Some(timed)),
                Some(_) => repeat.commands.iter().try_for_each(issue),
            };
            // SAFETY: as above.
            let turns = unsafe { repeat.drive(driver, stream.raw(), turn)? };
            intervals
                .extend(first_turn.into_iter().flatten().map(|it| Interval { times: it.times * turns as f64, ..it }));
            last = Rc::new(stream.mark(true)?);
        } else {
            issue(command)?;
            let start = std::mem::replace(&mut last, Rc::new(stream.mark(true)?));
            marked.push((command.step, start, last.clone()));
        }
    }
    for (step, start, end) in marked {
        intervals.push(Interval { step, seconds: end.since(&start)?.as_secs_f64(), times: 1.0 });
    }
    Ok(intervals)
}

fn rounds(seconds: f64) -> u32 {
    (BUDGET_SECONDS / seconds).clamp(1.0, ROUNDS) as u32
}

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

/// The seconds of `intervals`, made to add up to `whole`. Each loses the same time, which leaves at least a tenth of the
/// shortest, and what that does not explain is shared in proportion.
fn without_overhead(intervals: &[Interval], whole: f64) -> Vec<f64> {
    let count = intervals.iter().map(|it| it.times).sum::<f64>();
    let sum = intervals.iter().map(|it| it.seconds * it.times).sum::<f64>();
    let shortest = intervals.iter().map(|it| it.seconds).fold(f64::INFINITY, f64::min);
    let overhead = ((sum - whole) / count).max(0.0).min(0.9 * shortest);
    let scale = whole / (sum - count * overhead).max(f64::MIN_POSITIVE);
    intervals.iter().map(|it| (it.seconds - overhead) * scale).collect()
}

#[test]
fn the_cost_of_events_is_taken_from_each_step_alike() {
    let each = |times, all: &[f64]| Vec::from_iter(all.iter().map(|&seconds| Interval { step: 0, seconds, times }));
    assert_eq!(without_overhead(&each(1.0, &[4.0, 13.0, 103.0]), 111.0), [1.0, 10.0, 100.0]);
    assert_eq!(without_overhead(&each(2.0, &[4.0, 13.0, 103.0]), 222.0), [1.0, 10.0, 100.0]);
    assert_eq!(without_overhead(&each(1.0, &[1.0, 3.0]), 8.0), [2.0, 6.0]);
    assert_eq!(without_overhead(&each(1.0, &[10.0, 12.0]), 2.0), [0.5, 1.5]);
}
