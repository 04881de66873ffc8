//! A plan as one web page.
//!
//! The page is a fixed frame, style and script, and one block of JSON that holds all that comes from the graph. The
//! script puts that in the document only as text.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::{env, fs};

use serde_json::{Value, json};
use symfuse_compiler::target::Architecture;

use super::{Profile, sheets, starts};
use crate::{Explanation, Location, StepReport};

const SCRIPTS: [&str; 6] = [
    include_str!("model.js"),
    include_str!("timeline.js"),
    include_str!("graphs.js"),
    include_str!("tables.js"),
    include_str!("details.js"),
    include_str!("start.js"),
];

/// The most steps that a page shows.
const MAX_STEPS: usize = 20_000;
/// How many lines are shown before and after each that has an operation.
const CONTEXT: usize = 2;

/// `plan` as one HTML page that works offline, with its graphs, fusions, streams, arena and kernels.
///
/// Its times are estimates; [`Profile::html`] has measured ones. It quotes the lines that built the graph, if their
/// files are found from the current folder or one above it.
///
/// ```
/// use symfuse::{Target, prelude::*};
///
/// let g = Graph::new();
/// g.output("y", g.input("x", F16, [4096, 1024]).softmax(-1));
/// let plan = symfuse::explain(&g, &Options::default(), &Target::typical(90)?, &Sizes::new())?;
/// assert!(symfuse::html(&plan).starts_with("<!doctype html>"));
/// # Ok::<(), symfuse::Error>(())
/// ```
pub fn html(plan: &Explanation) -> String {
    let launch = 1e6 * Architecture::of(plan.arch).calibration.launch_seconds;
    // A kernel is never done within its launch: it waits for memory at least once.
    let estimate = |step: &StepReport| {
        if step.bytes == 0 { 0.0 } else { (step.roofline_microseconds + 2.0 * launch) * step.runs as f64 }
    };
    page(plan, &Vec::from_iter(plan.steps.iter().map(estimate)), Value::Null)
}

impl Profile {
    /// As [`html`], with the measured times.
    pub fn html(&self) -> String {
        page(
            &self.plan,
            &self.durations,
            json!({"device": self.device, "emulated": self.is_emulated, "microseconds": self.microseconds}),
        )
    }
}

fn page(plan: &Explanation, durations: &[f64], measured: Value) -> String {
    let _span = tracing::info_span!("drawing the graphs").entered();
    let diagram = &*plan.diagram;
    let kernels: HashMap<_, _> = plan.sources.iter().enumerate().map(|(at, kernel)| (&kernel.name, at)).collect();
    let steps = plan.steps.iter().zip(&diagram.steps).zip(starts(&plan.steps, durations).into_iter().zip(durations));
    let steps = steps.take(MAX_STEPS).map(|((step, nodes), (start, time))| {
        json!({
            "name": step.name, "extent": step.extent, "kernel": kernels.get(&step.name),
            "within": step.within, "runs": step.runs,
            "stream": step.stream, "waits": step.waits, "start": start, "time": time,
            "bytes": step.bytes, "flops": step.flops, "roofline": step.roofline_microseconds, "bound": step.bound.to_string(),
            "groups": nodes.fusions, "operations": nodes.operations, "reads": nodes.reads, "writes": nodes.writes,
        })
    });
    let data = json!({
        "arch": plan.arch, "sizes": Vec::from_iter(&plan.sizes), "measured": measured,
        "launches": plan.launches, "streams": plan.streams, "flops": plan.flops, "arenaBytes": plan.arena_bytes,
        "foldedBytes": plan.folded_bytes, "rules": plan.rewrites,
        "steps": Vec::from_iter(steps), "stepCount": plan.steps.len(),
        "tenants": Vec::from_iter(diagram.allocations.iter().filter(|allocation| allocation.steps[0] < MAX_STEPS)),
        "groups": diagram.fusions,
        "written": {"nodes": diagram.written, "sheets": sheets::written(diagram)},
        "fused": {"nodes": diagram.rewritten, "sheets": sheets::fused(diagram)},
        "operations": diagram.operations,
        "quoted": quoted(diagram.operations.iter().map(|it| &it.origin.location)),
        "kernels": Vec::from_iter(plan.sources.iter().map(|kernel| &kernel.text)),
    });
    // Only `<` can end a script's element early, and JSON has it nowhere but in strings.
    let data = data.to_string().replace('<', "\\u003c");
    let frame = include_str!("frame.html");
    let style = include_str!("style.css");
    let script = SCRIPTS.join("\n");
    format!(
        "{frame}<style>\n{style}</style>\n<script id=\"data\" type=\"application/json\">{data}</script>\n\
         <script type=\"module\">\n{script}</script>\n"
    )
}

/// For each file that can be read, the number and text of the lines at `places`, and of those around them.
fn quoted<'a>(places: impl Iterator<Item = &'a Location>) -> Vec<(&'a str, Vec<(usize, String)>)> {
    let mut wanted: BTreeMap<&str, BTreeSet<usize>> = BTreeMap::new();
    for location in places.filter(|location| location.line > 0) {
        let line = location.line as usize;
        wanted.entry(&location.file).or_default().extend(line.saturating_sub(CONTEXT)..=line + CONTEXT);
    }
    // Rust names a file from the root of its workspace, which may be above the folder that a program runs in.
    let here = env::current_dir().unwrap_or_default();
    let quote = |(file, numbers): (_, BTreeSet<usize>)| {
        let path = here.ancestors().map(|folder| folder.join(file)).find(|path| path.is_file())?;
        let text = fs::read_to_string(path).ok()?;
        let lines = (1..).zip(text.lines()).filter(|(number, _)| numbers.contains(number));
        Some((file, lines.map(|(number, line)| (number, line.chars().take(400).collect())).collect()))
    };
    wanted.into_iter().filter_map(quote).collect()
}
