//! Timing each step of a plan.
//!
//! A run is one CUDA graph, which tells nothing of its parts. So the steps are also queued one by one, with an event
//! after each. An event costs about as much as a small kernel; the same steps as a graph on one stream tell how much.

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
        let call = self.with_sizes(given);
        let arguments = Arguments::new(self, inputs.iter().copied())?;
        runner.on_stream(|context| {
            context.run_for_timing(runner, call, &arguments, |prepared, commands, stream| {
                let _span = tracing::info_span!("timing the steps").entered();
                let plan = compiled.report(prepared.executable(), &prepared.sizes);
                // SAFETY: the stream's context vouches for the commands until this returns, and `measure` waits for them.
                let (run, steps) = unsafe { measure(stream, commands)? };
                Ok(Profile::new(&self.device, plan, run, &steps))
            })
        })
    }
}

/// The seconds that `commands` take as a graph, and those that each takes when they run one after another.
///
/// # Safety
/// The commands must be fit to be queued on `stream` any number of times.
unsafe fn measure(stream: &Queue, commands: Vec<Command>) -> Result<(f64, Vec<f64>)> {
    let is_idle = |command: &Command| matches!(command.operation, Operation::Copy { bytes: 0, .. });
    let busy = commands.iter().filter(|command| !is_idle(command));
    let in_line = busy.map(|command| Command {
        operation: command.operation.clone(),
        branch: 0,
        waits: Vec::new(),
        dead_ranges: Vec::new(),
    });
    let in_line: Vec<_> = in_line.collect();
    if in_line.is_empty() {
        return Ok((0.0, vec![0.0; commands.len()]));
    }
    let driver = &stream.context().driver;
    // SAFETY: the caller vouches for the commands, and their own order satisfies every wait.
    let (run, whole, intervals) = unsafe {
        let mut graph = driver.record(in_line.clone())?;
        let whole = time_graph(stream, &mut *graph)?;
        let intervals = time_apart(stream, &in_line, &mut *graph, whole)?;
        let has_branches = commands.iter().any(|command| command.branch > 0);
        let run = if has_branches { time_graph(stream, &mut *driver.record(commands.clone())?)? } else { whole };
        (run, whole, intervals)
    };
    let mut steps = without_overhead(intervals, whole).into_iter();
    Ok((run, commands.iter().map(|it| if is_idle(it) { 0.0 } else { steps.next().unwrap_or(0.0) }).collect()))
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

/// For each of `commands`, the median seconds between the events around it. `graph` does them all in `whole` seconds.
///
/// # Safety
/// As for [`measure`].
unsafe fn time_apart(stream: &Queue, commands: &[Command], graph: &mut dyn Recording, whole: f64) -> Result<Vec<f64>> {
    // The GPU is kept busy while the host queues the steps, or short ones would take as long as their queueing.
    let head_start = (commands.len() as f64 * QUEUEING_SECONDS / whole).ceil().min(MAX_REPEATS) as u32;
    let mut samples = vec![Vec::new(); commands.len()];
    for _ in 0..rounds(whole) {
        // SAFETY: the caller vouches for the graph.
        (0..head_start).try_for_each(|_| unsafe { graph.replay(stream.raw()) })?;
        let mut marks = vec![stream.mark(true)?];
        for command in commands {
            // SAFETY: the caller vouches for the commands.
            unsafe { stream.context().driver.issue(stream.raw(), &command.operation)? };
            marks.push(stream.mark(true)?);
        }
        stream.synchronize()?;
        for (samples, pair) in samples.iter_mut().zip(marks.windows(2)) {
            samples.push(pair[1].since(&pair[0])?.as_secs_f64());
        }
    }
    Ok(samples.into_iter().map(median).collect())
}

fn rounds(seconds: f64) -> u32 {
    (BUDGET_SECONDS / seconds).clamp(1.0, ROUNDS) as u32
}

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

/// `intervals`, made to add up to `whole`. Each loses the same time, which leaves at least a tenth of the shortest, and
/// what that does not explain is shared in proportion.
fn without_overhead(intervals: Vec<f64>, whole: f64) -> Vec<f64> {
    let count = intervals.len() as f64;
    let sum = intervals.iter().sum::<f64>();
    let shortest = intervals.iter().copied().fold(f64::INFINITY, f64::min);
    let overhead = ((sum - whole) / count).clamp(0.0, 0.9 * shortest);
    let scale = whole / (sum - count * overhead).max(f64::MIN_POSITIVE);
    intervals.into_iter().map(|interval| (interval - overhead) * scale).collect()
}

#[test]
fn the_cost_of_events_is_taken_from_each_step_alike() {
    assert_eq!(without_overhead(vec![4.0, 13.0, 103.0], 111.0), [1.0, 10.0, 100.0]);
    assert_eq!(without_overhead(vec![1.0, 3.0], 8.0), [2.0, 6.0]);
    assert_eq!(without_overhead(vec![10.0, 12.0], 2.0), [0.5, 1.5]);
}
