//! The page blames the right lines, shows any script, and works with the keyboard and in a small window.

use anyhow::{Context, Result};
use symfuse::prelude::*;

use crate::browser::Browser;
use crate::{explain, has};

pub fn visit(browser: &mut Browser) -> Result<()> {
    lines_lead_to_their_own_steps(browser).context("blame")?;
    names_of_any_script_fit(browser).context("scripts")?;
    browser.resize(1024)?;
    a_long_plan_works_without_a_mouse(browser).context("keyboard")
}

fn open(browser: &mut Browser, name: &str) -> Result<()> {
    let (graph, _) = symfuse::files::load_graph(format!("{}/../graphs/{name}", env!("CARGO_MANIFEST_DIR")))?;
    browser.open(&symfuse::html(&explain(&graph)?))
}

/// Whether the first element that `inner` finds lies within the first that `outer` does.
fn is_within(browser: &mut Browser, inner: &str, outer: &str) -> Result<bool> {
    let script = format!(
        "{{ const [a, b] = [{inner:?}, {outer:?}].map((it) => document.querySelector(it).getBoundingClientRect());
            return a.width > 0 && a.left >= b.left - 1 && a.right <= b.right + 1 && a.top >= b.top - 1 && a.bottom <= b.bottom + 1; }}"
    );
    Ok(browser.evaluate(&script)? == true)
}

fn lines_lead_to_their_own_steps(browser: &mut Browser) -> Result<()> {
    let mut steps_of = |file: &str, line: &str| {
        open(browser, file)?;
        has(browser.texts("#subject")?, file);
        browser.click("[data-tab]", "Source")?;
        browser.click("#source .line[data-line]", line)?;
        browser.texts("#details section:first-child li")
    };
    let dropout = steps_of("train_digits.ron", "Dropout(")?;
    assert!(!dropout.is_empty() && dropout.iter().all(|step| !step.contains("adam_w")), "{dropout:?}");
    let heard = steps_of("recurrent.ron", "\"heard\": Linear(")?;
    assert!(matches!(&heard[..], [step] if step.contains("0: linear")), "{heard:?}");

    // Each of several matmuls that became one leads to it. A weight is found though the step reads their concat.
    let g = Graph::new();
    let x = g.input("x", F32, [64, 64]);
    let q = x.linear(g.weight("for_queries", F32, [64, 64]), None);
    let k = x.linear(g.weight("for_keys", F32, [64, 64]), None);
    g.output("y", q.matmul(k.t()));
    g.output("same", x);
    let plan = explain(&g)?;
    let merged = plan.steps.iter().find(|step| step.name.starts_with("linear")).context("no linear")?;
    assert_eq!(merged.operations.iter().filter(|it| it.op == "linear").count(), 2, "{plan}");
    browser.open(&symfuse::html(&plan))?;
    browser.click("#filter", "")?;
    browser.write("for_keys")?;
    assert_eq!(browser.texts("#steps tbody .key")?, ["linear"]);
    browser.click(".step.copy", "")?;
    has(browser.texts("#details p")?, "from \"x\" to output \"same\"");
    Ok(())
}

fn names_of_any_script_fit(browser: &mut Browser) -> Result<()> {
    let g = Graph::new();
    let [marked, wide, arabic] = ["नमस्ते", "漢字漢字漢字漢字漢字漢字", "اسم"].map(|name| g.input(name, F32, [3]));
    g.output("y", marked + wide + arabic);
    browser.open(&symfuse::html(&explain(&g)?))?;
    has(browser.texts("#written .node text")?, "\"नमस्ते\"");
    has(browser.texts("#written .node text")?, "\"\u{2068}اسم\u{2069}\"");
    let overflowing = "[...document.querySelectorAll('.node text')]
        .filter((it) => it.getBBox().width > it.parentNode.querySelector('rect').getBBox().width).length";
    assert_eq!(browser.evaluate(overflowing)?, 0);
    Ok(())
}

fn a_long_plan_works_without_a_mouse(browser: &mut Browser) -> Result<()> {
    let g = Graph::new();
    g.output("y", (0..230).fold(g.input("x", F32, [64, 64]), |x, _| x.matmul(x)));
    browser.open(&symfuse::html(&explain(&g)?))?;
    for pane in ["#written", "#fused"] {
        assert!(is_within(browser, &format!("{pane} [title='Zoom in']"), pane)?, "{pane}");
    }
    browser.press("#written .node", "Enter")?;
    assert_eq!(browser.texts("#written .node.chosen")?.len(), 1);

    browser.click("[data-tab]", "Steps")?;
    browser.press("#steps th", "Enter")?;
    assert_eq!(browser.texts("#steps th[aria-sort]:focus")?, ["Step"]);
    browser.press("#steps tbody tr", "ArrowDown")?;
    browser.press("#steps tr:focus", " ")?;
    has(browser.texts("#details h2")?, "1: ");
    browser.press(".step[data-step='225']", "Enter")?;
    assert!(is_within(browser, "#steps tr.chosen[data-row='225']", "#steps")?);

    let width = |browser: &mut Browser| browser.evaluate("document.querySelector('.cuda').offsetWidth");
    let narrow = width(browser)?.as_u64();
    browser.press("#divider", "ArrowLeft")?;
    assert!(width(browser)?.as_u64() > narrow);

    let place = "document.querySelector('#details section:last-child').scrollTop";
    browser.evaluate(&format!("{place} = 500"))?;
    browser.evaluate("document.querySelector('.cuda a').click()")?;
    assert_eq!((browser.texts("#details section")?.len(), browser.evaluate(place)?), (2, 500.into()));

    browser.click("[data-tab]", "Source")?;
    browser.press("#source .line[data-line]", "Enter")?;
    has(browser.texts("#details h2")?, "usability.rs:");
    Ok(())
}
