//! The page of `explain --html`, used in a real browser.

mod browser;
mod usability;

use std::process::ExitCode;

use anyhow::{Context, Result};
use libtest_mimic::{Arguments, Trial};
use symfuse::prelude::*;
use symfuse::{Explanation, Target};
use symfuse_tests::peers;

use crate::browser::Browser;

fn main() -> ExitCode {
    let (arguments, is_missing) = (Arguments::from_args(), browser::find().is_none());
    let trial = Trial::test("the_report_works_in_a_browser", || visit().map_err(|error| format!("{error:#}").into()));
    let conclusion = libtest_mimic::run(&arguments, vec![trial.with_ignored_flag(is_missing)]);
    if is_missing && !arguments.list {
        eprintln!("not run: the report in a browser, because neither chromium nor google-chrome is on the path");
    }
    conclusion.exit_code()
}

/// Starting the browser takes longer than all the pages do, so they share one.
fn visit() -> Result<()> {
    let browser = &mut Browser::start()?;
    a_model_leads_from_steps_to_lines_and_back(browser).context("gpt2_train")?;
    names_stay_text(browser).context("names")?;
    a_loop_is_profiled(browser).context("a loop")?;
    a_graph_that_computes_nothing_has_a_page(browser).context("nothing")?;
    usability::visit(browser)
}

fn explain(g: &Graph) -> Result<Explanation> {
    Ok(symfuse::explain(g, &Options::default(), &Target::typical(90)?, &Sizes::new())?)
}

#[track_caller]
fn has(texts: Vec<String>, part: &str) {
    assert!(texts.iter().any(|text| text.contains(part)), "{part:?} is not in {texts:?}");
}

/// The number of pairs of the elements that `selector` finds which share more than a sliver of the screen.
fn overlaps(browser: &mut Browser, selector: &str) -> Result<u64> {
    let script = format!(
        "{{ const all = [...document.querySelectorAll({selector:?})].map((it) => it.getBoundingClientRect());
            const meet = (a, b) => a.left + 1 < b.right && b.left + 1 < a.right && a.top + 1 < b.bottom && b.top + 1 < a.bottom;
            return all.flatMap((a, at) => all.slice(0, at).filter((b) => meet(a, b))).length; }}"
    );
    browser.evaluate(&script)?.as_u64().context("no count")
}

fn a_model_leads_from_steps_to_lines_and_back(browser: &mut Browser) -> Result<()> {
    let workload = peers::suite("small")?.into_iter().find(|it| it.name == "gpt2_train").context("no such workload")?;
    let plan = explain(&symfuse_models::workloads::build(&workload.function, &workload.settings)?)?;
    browser.open(&symfuse::html(&plan))?;
    has(browser.texts("#totals div")?, &format!("launches{}", plan.launches));
    assert_eq!(browser.texts(".track.stream .step")?.len(), plan.steps.len());
    assert_eq!(browser.texts("#tracks .stream")?.len(), plan.streams);
    assert!(browser.texts(".tenant")?.len() >= plan.boundaries.len() / 2);
    assert_eq!(overlaps(browser, ".step")?, 0);

    // The page opens on the costliest step, which heads the table.
    let costliest = plan.steps.iter().rev().max_by(|a, b| a.roofline_microseconds.total_cmp(&b.roofline_microseconds));
    has(browser.texts("#details h2")?, &costliest.context("no steps")?.name);

    // A step leads to its line of source, its CUDA, and from there to a node and the reason that it is in memory.
    browser.click("#filter", "")?;
    browser.write("gradient of gelu_tanh")?;
    let is_gelu = |it: &symfuse::Origin| it.gradient && it.op == "gelu_tanh";
    let gelus: Vec<_> = plan.steps.iter().enumerate().filter(|(_, step)| step.operations.iter().any(is_gelu)).collect();
    assert_eq!(browser.texts("#steps tbody tr")?.len(), gelus.len());
    browser.click("#steps th", "Step")?;
    browser.click("#steps tbody tr", "")?;
    let (at, step) = gelus[0];
    has(browser.texts("#details h2")?, &format!("{at}: {}", step.name));
    has(browser.texts("#details .quote")?, ".gelu_tanh();");
    let kernel = plan.sources.iter().find(|kernel| kernel.name == step.name).context("no such kernel")?;
    assert_eq!(browser.texts(".cuda")?, [kernel.text.as_str()]);
    has(browser.texts(".cuda .keyword")?, "__global__");
    browser.click("[data-tab]", "Graphs")?;
    has(browser.texts("#fused .frame.chosen")?, &format!("step {at}"));
    has(browser.texts("#written .node.related")?, "gelu_tanh");
    browser.click(".cuda a", "out0")?;
    assert!(!browser.texts("#fused .node.chosen.stored")?.is_empty());
    has(browser.texts("#details section:first-child .why")?, "In memory because");

    // A node as it was written leads to its line, and that to its steps.
    browser.click("#written .node.related:not(.stub)", "")?;
    browser.click("#details section:first-child a", "training.rs:")?;
    browser.click("[data-tab]", "Source")?;
    assert_eq!(browser.texts("#details section:first-child h3")?, ["Steps"]);
    browser.evaluate("{ filter.value = ''; filter.dispatchEvent(new Event('input')); }")?;
    assert_eq!(browser.texts("#source .line.chosen")?.len(), 1);

    browser.click("[data-tab]", "Rules")?;
    assert_eq!(browser.texts("#rules tbody tr")?.len(), plan.rewrites.len());
    browser.click("[data-tab]", "Boundaries")?;
    assert_eq!(browser.texts("#boundaries tbody tr")?.len(), plan.boundaries.len().min(200));
    browser.click("[data-tab]", "Graphs")?;
    browser.click(".step[data-step='0']", "")?;
    has(browser.texts("#details h2")?, &format!("0: {}", plan.steps[0].name));
    for _ in 0..3 {
        let before = browser.texts("#fused .node")?;
        browser.click("#fused button", "›")?;
        assert_ne!(browser.texts("#fused .node")?, before);
        assert_eq!(overlaps(browser, "#fused .node rect")? + overlaps(browser, "#fused .frame rect:not(.tab)")?, 0);
    }
    Ok(())
}

fn names_stay_text(browser: &mut Browser) -> Result<()> {
    let names =
        ["</script><script>alert(1)</script>", "<img src=x onerror=alert(1)>", "<!--<script>", "a\"b' */\n{{c}} ${d}"];
    let g = Graph::new();
    for name in names {
        let x = g.input(name, F32, [g.size(name)]);
        g.output(format!("{name}!"), x.exp().named(format!("{name}?")).cumsum(0));
    }
    browser.open(&symfuse::html(&explain(&g)?))?;
    assert_eq!(browser.evaluate("document.querySelectorAll('script, img').length")?, 2);
    for name in names {
        has(browser.texts("#subject")?, name);
        browser.click("#fused .node.given", &format!("{name:?}"))?;
        has(browser.texts("#details h2")?, &format!("{name:?} f32["));
    }
    Ok(())
}

fn a_loop_is_profiled(browser: &mut Browser) -> Result<()> {
    let g = Graph::new();
    let w = g.input("w", F32, [16, 16]);
    let [y] = g.repeat(Loop::times(5), |step| {
        let h = step.carry(w);
        step.next(h, h.matmul(h).tanh());
        [step.last(h)]
    });
    g.output("y", y);
    let profile = Device::emulated()?.compile(&g)?.profile([("w", &Array::new([16, 16], vec![0.1f32; 256])?)])?;
    browser.open(&profile.html())?;
    has(browser.texts("#subject")?, &profile.device);
    has(browser.texts("#clock")?, "the host's times");
    has(browser.texts("#details h2")?, &format!("{}: ", profile.timings[0].steps[0]));
    has(browser.texts("#fused .node")?, "loop argument");
    has(browser.texts("#fused .node")?, "in loop 5 times");
    browser.click("#fused .node", "loop 5 times")?;
    has(browser.texts("#details h3")?, "Body");
    has(browser.texts("#details p")?, "100.0% of all");
    browser.click("[data-tab]", "Steps")?;
    has(browser.texts("#steps th")?, "Roofline");
    Ok(())
}

fn a_graph_that_computes_nothing_has_a_page(browser: &mut Browser) -> Result<()> {
    let g = Graph::new();
    g.output("y", g.input("x", F32, [0]));
    browser.open(&symfuse::html(&explain(&g)?))?;
    has(browser.texts("#written .node")?, "output \"y\"");
    browser.click("[data-tab]", "Steps")?;
    has(browser.texts("#steps")?, "nothing to do");
    Ok(())
}
