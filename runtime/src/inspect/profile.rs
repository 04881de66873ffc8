//! The measured times of a plan's steps, and their table.

use std::collections::HashMap;
use std::fmt;

use serde::Serialize;
use symfuse_compiler::error::printable;
use symfuse_compiler::source_lines;

use crate::{Bound, Device, Explanation, Origin};

/// The most lines of source that the table shows for one row.
const MAX_LINES: usize = 6;

/// Where the time of a run goes, from [`Program::profile`](crate::Program::profile). It prints as a table and
/// serialises as one object.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Profile {
    /// The name of the device.
    pub device: String,
    /// The time of a whole run. It is less than the sum of the steps' where streams overlap.
    pub microseconds: f64,
    /// The steps, the longest first. Remove some for a shorter table.
    pub timings: Vec<Timing>,
    /// The plan that was timed.
    #[serde(skip)]
    pub plan: Explanation,
    /// The microseconds of each step of the plan.
    #[serde(skip)]
    pub(super) durations: Vec<f64>,
    #[serde(skip)]
    pub(super) is_emulated: bool,
}

/// The time of one step, in all the trips of any loops around it, or the sum for [several](Profile::by_kernel).
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Timing {
    /// Their positions in the plan.
    pub steps: Vec<usize>,
    /// The kernel, the library, `copy`, or `loop` for what a loop does beside its body.
    pub name: String,
    /// The grid, the matmul's extents or the bytes copied.
    pub extent: String,
    /// Their time.
    pub microseconds: f64,
    /// The least traffic to and from device memory that they need.
    pub bytes: u64,
    /// Their arithmetic. A multiply-add counts 2.
    pub flops: u64,
    /// The time of those bytes or those flops at the device's peak, whichever is longer.
    pub roofline_microseconds: f64,
    /// Which that is.
    pub bound: Bound,
    /// The user's operations that they compute.
    pub operations: Vec<Origin>,
}

impl Timing {
    /// How near the device's peak it comes, where 1 is the peak. Data that stays in the cache can exceed that.
    pub fn roofline_share(&self) -> f64 {
        if self.microseconds > 0.0 { self.roofline_microseconds / self.microseconds } else { 0.0 }
    }
}

impl Profile {
    /// The times are in seconds. That of a step comes with how often it ran.
    pub(crate) fn new(device: &Device, mut plan: Explanation, run: f64, steps: &[(f64, f64)]) -> Profile {
        let durations: Vec<_> = steps.iter().map(|(seconds, _)| seconds * 1e6).collect();
        // Only a run tells the trips of a `while` loop.
        let in_loops = plan.steps.iter_mut().zip(steps).filter(|(step, _)| step.within.is_some());
        in_loops.for_each(|(step, &(_, runs))| step.runs = runs as u64);
        let timings = plan.steps.iter().zip(&durations).enumerate().map(|(at, (step, &microseconds))| Timing {
            steps: vec![at],
            name: step.name.clone(),
            extent: step.extent.clone(),
            microseconds,
            bytes: step.bytes.saturating_mul(step.runs),
            flops: step.flops.saturating_mul(step.runs),
            roofline_microseconds: step.roofline_microseconds * step.runs as f64,
            bound: step.bound,
            operations: step.operations.clone(),
        });
        let timings = worst_first(timings.collect());
        let is_emulated = device.to_string() == "emulated";
        Profile { device: device.name().into(), microseconds: run * 1e6, timings, plan, durations, is_emulated }
    }

    /// Sums the steps that launch one kernel at one extent, as the layers of a model do.
    pub fn by_kernel(mut self) -> Profile {
        self.timings.sort_by_key(|timing| timing.steps.first().copied());
        let mut sums = Vec::<Timing>::new();
        let mut positions = HashMap::new();
        for timing in self.timings {
            let at = *positions.entry((timing.name.clone(), timing.extent.clone())).or_insert(sums.len());
            let Some(sum) = sums.get_mut(at) else {
                sums.push(timing);
                continue;
            };
            sum.steps.extend(timing.steps);
            sum.microseconds += timing.microseconds;
            sum.roofline_microseconds += timing.roofline_microseconds;
            (sum.bytes, sum.flops) = (sum.bytes.saturating_add(timing.bytes), sum.flops.saturating_add(timing.flops));
            let new: Vec<_> = timing.operations.into_iter().filter(|it| !sum.operations.contains(it)).collect();
            sum.operations.extend(new);
        }
        Profile { timings: worst_first(sums), ..self }
    }
}

fn worst_first(mut timings: Vec<Timing>) -> Vec<Timing> {
    timings.sort_by(|a, b| b.microseconds.total_cmp(&a.microseconds));
    timings
}

/// `count` to three digits, with the prefix for its power of a thousand.
fn rounded(count: u64) -> String {
    let power = (1..7).take_while(|&power| count as f64 >= 0.9995 * 1e3f64.powi(power)).count();
    let scaled = count as f64 / 1e3f64.powi(power as i32);
    let decimals = if power == 0 { 0 } else { usize::from(scaled < 99.95) + usize::from(scaled < 9.995) };
    format!("{scaled:.decimals$}{}", ["", "k", "M", "G", "T", "P", "E"][power])
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = self.durations.len();
        let total = self.durations.iter().fold(0.0, |sum, time| sum + time);
        let sizes: String =
            self.plan.sizes.iter().map(|(name, value)| format!(", {} = {value}", printable(name))).collect();
        write!(f, "{}{sizes}: a run takes {:.1} µs", self.device, self.microseconds)?;
        if self.plan.streams > 1 {
            write!(f, " on {} streams, and {total:.1} µs on one", self.plan.streams)?;
        }
        if self.is_emulated {
            write!(f, "\nThese are the host's times, and say little of a GPU's.")?;
        }
        write!(f, "\n\n{:>10} {:>6} {:>6} {:>6}  {:<16}  step", "µs", "share", "bytes", "flops", "roofline")?;
        for timing in &self.timings {
            let Timing { steps, name, extent, microseconds, .. } = timing;
            let share = 100.0 * microseconds / total.max(f64::MIN_POSITIVE);
            let bytes = rounded(timing.bytes);
            let flops = rounded(timing.flops);
            let reached = 100.0 * timing.roofline_share();
            let roofline = format!("{reached:3.0}% {}", timing.bound);
            let which = if let [step] = steps[..] { format!("{step}:") } else { format!("{} x", steps.len()) };
            write!(
                f,
                "\n{microseconds:10.1} {share:5.1}% {bytes:>6} {flops:>6}  {roofline:<16}  {which} {name}, {extent}"
            )?;
            let lines = source_lines(&timing.operations);
            lines.iter().take(MAX_LINES).try_for_each(|line| write!(f, "\n{:12}{line}", ""))?;
            if lines.len() > MAX_LINES {
                write!(f, "\n{:12}and {} more", "", lines.len() - MAX_LINES)?;
            }
        }
        let left_out = count.saturating_sub(self.timings.iter().map(|timing| timing.steps.len()).sum());
        if left_out > 0 {
            let rest = (total - self.timings.iter().map(|timing| timing.microseconds).sum::<f64>()).max(0.0);
            write!(f, "\n{rest:10.1} {:5.1}%  in the other {left_out}", 100.0 * rest / total.max(f64::MIN_POSITIVE))?;
        }
        Ok(())
    }
}

#[test]
fn counts_are_rounded_to_three_digits() {
    let counts = [0, 999, 1000, 9_996, 54_321, 999_600, 7_250_000_000, u64::MAX];
    assert_eq!(counts.map(rounded), ["0", "999", "1.00k", "10.0k", "54.3k", "1.00M", "7.25G", "18.4E"]);
}
