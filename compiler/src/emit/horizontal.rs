//! Spells whole kernels as the parts of one.

use serde::Serialize;
use tera::{Context, Value};

use super::{filled, templates};
use crate::error::{Error, Result};
use crate::schedule::Guest;

#[derive(Serialize)]
struct Part {
    first_block: u32,
    end: u32,
    ownership: String,
    parameters: Option<Value>,
    sizes: Option<Value>,
    body: String,
    arguments: String,
}

/// Adds the variables of the template, and returns its name.
pub fn fill(guests: &[Guest], context: &mut Context) -> Result<&'static str> {
    let (mut written, mut first_block) = (Vec::new(), 0);
    let [mut writes, mut symbols] = ["out", "size"].map(|prefix| (0..).map(move |at| format!("{prefix}{at}")));
    for Guest { kernel, blocks, reads } in guests {
        let (template, own) = filled(kernel)?;
        let block = |name| templates()?.render_block(template, name, &own).map_err(Error::internal);
        let mut arguments: Vec<_> = reads.iter().map(|slot| format!("in{slot}")).collect();
        arguments.extend(writes.by_ref().take(kernel.writes.len()));
        arguments.extend(symbols.by_ref().take(kernel.symbols.len()));
        arguments.extend(kernel.faults.then(|| "status".into()));
        written.push(Part {
            first_block,
            end: first_block + blocks,
            ownership: block("ownership")?,
            parameters: own.get("parameters").cloned(),
            sizes: own.get("sizes").cloned(),
            body: block("body")?,
            arguments: arguments.join(", "),
        });
        first_block += blocks;
    }
    context.insert("parts", &written);
    // Each part names its own symbols.
    context.insert("sizes", "");
    Ok("horizontal")
}
