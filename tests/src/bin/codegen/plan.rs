//! A plan as text. All that `codegen` knows of the compiler's back half is here.
//!
//! Dumps of different commits are compared, so the words that this writes stay as they are when the types change.

use std::iter;

use anyhow::Result;
use serde::Serialize;
use serde_json::Value;
use symfuse::{DType, KernelSource, Sizes};
use symfuse_compiler::plan::{Action, Arg, Buffer, LibraryCall, Range, Routine, Strided, Visit};
use symfuse_compiler::{Compiled, Executable};

use crate::BEFORE_HASH;

/// Saves a kernel, and gives its hash.
pub type Save<'a> = &'a dyn Fn(&KernelSource) -> Result<String>;

/// The plans of `compiled` at `sizes`: with each fusion's first candidate, then with each one's second, and so on.
/// That of the work on the weights alone follows them.
pub fn plans(compiled: &Compiled, sizes: &Sizes, save: Save<'_>) -> Result<Vec<String>> {
    let candidates = compiled.candidates(sizes)?;
    let mut lines = Vec::new();
    for rank in 0..candidates.values().map(Vec::len).max().unwrap_or(1) {
        let choices = candidates.iter().map(|(&fusion, all)| (fusion, if rank < all.len() { rank } else { 0 }));
        lines.push(format!("== candidate {rank} at {sizes:?}"));
        lines.extend(steps(&compiled.plan_with(sizes, &choices.collect())?, save)?);
    }
    if let Some(folding) = compiled.folding() {
        lines.push("== weights".into());
        lines.extend(steps(&folding.plan(&Sizes::new())?, save)?);
    }
    Ok(lines)
}

fn steps(executable: &Executable, save: Save<'_>) -> Result<Vec<String>> {
    let hashes = executable.kernels.iter().map(|kernel| save(kernel)).collect::<Result<Vec<_>>>()?;
    let plan = &executable.plan;
    let steps = plan.walk().into_iter().map(|Visit { step, .. }| {
        format!("stream {} after [{}]: {}", step.stream, values(&step.waits), action(&step.action, &hashes))
    });
    let summary = format!("arena {}, streams {}, outputs {:?}", plan.arena_bytes, plan.streams, plan.output_shapes);
    Ok(steps.chain(iter::once(summary)).collect())
}

fn action(action: &Action, hashes: &[String]) -> String {
    match action {
        Action::Launch(it) => format!(
            "launch <<<{}, {}, {}>>> [{}] ({}) texture [{}] tensor maps [{}] in place [{}]{BEFORE_HASH}{}",
            it.blocks,
            it.threads,
            it.shared_bytes,
            values(&it.dims),
            list(&it.args, argument),
            values(&it.texture),
            values(&it.tensor_maps),
            values(&it.in_place),
            hashes[it.kernel.index()],
        ),
        Action::Library(call) => library_call(call),
        Action::Loop(call) => format!(
            "loop of {} steps {:?} ({}) to ({}) in {}",
            call.body.steps.len(),
            call.layout,
            list(&call.arguments, range),
            list(&call.results, range),
            range(&call.workspace),
        ),
        Action::Copy { from, to } => format!("copy {} to {}", range(from), range(to)),
    }
}

fn argument(argument: &Arg) -> String {
    match argument {
        Arg::Read(it) => format!("read {}", range(it)),
        Arg::Write(it) => format!("write {}", range(it)),
        Arg::Int(it) => it.to_string(),
        Arg::Status => "status".into(),
    }
}

fn library_call(LibraryCall { routine, reads, writes }: &LibraryCall) -> String {
    match routine {
        Routine::Matmul(it) => format!(
            "matmul {} {:?} ({}, {}, {}) scale {} residual [{}] bias [{}] gelu {} tf32 {}",
            it.dtype,
            [it.batch, it.m, it.n, it.k],
            matrix(reads[0], it.dtype, &it.a),
            matrix(reads[1], it.dtype, &it.b),
            matrix(writes[0], it.dtype, &it.c()),
            it.epilogue.scale(),
            list(it.epilogue.residual, |at| range(&reads[at])),
            list(it.epilogue.bias, |at| range(&reads[at])),
            it.epilogue.gelu,
            it.tf32,
        ),
        Routine::Convolution(it) => {
            let geometry = values(&(it.batch, it.groups, it.inputs, it.outputs, &it.axes, it.channels_last, it.tf32));
            format!("{} {} [{geometry}] ({})", routine.name(), it.dtype, list(reads.iter().chain(writes), range))
        }
        Routine::Factorisation(it) => {
            let extents = [it.batch, it.n, it.n];
            format!("solver [{}] {} {extents:?} () ({})", values(&it.factor), it.dtype, list(writes, range))
        }
        Routine::Decomposing(_) | Routine::Fft(_) | Routine::Exchange(_) => {
            format!("{} {routine} ({})", routine.name(), list(writes, range))
        }
        Routine::Trsm(it) => format!(
            "solver [{}] {} {:?} ({}) ({})",
            values(&it.triangle),
            it.dtype,
            [it.batch, it.n, it.k],
            matrix(reads[0], it.dtype, &it.a),
            list(writes, range),
        ),
    }
}

fn matrix(tensor: Range, dtype: DType, layout: &Strided<u64>) -> String {
    let skipped = layout.start * dtype.bytes() as u64;
    let rest = Range { offset: tensor.offset + skipped, bytes: tensor.bytes.saturating_sub(skipped), ..tensor };
    let order = if layout.transposed { "columns" } else { "rows" };
    format!("{} {order} {} batch {}", range(&rest), layout.leading, layout.batch_stride)
}

fn range(range: &Range) -> String {
    let buffer = match range.buffer {
        Buffer::Arena => "arena".into(),
        Buffer::Source(id) => format!("source{id}"),
        Buffer::Output(at) => format!("output{at}"),
        Buffer::Constant(at) => format!("constant{at}"),
    };
    format!("{buffer}[{}+{}]", range.offset, range.bytes)
}

fn list<T>(items: impl IntoIterator<Item = T>, spell: impl Fn(T) -> String) -> String {
    Vec::from_iter(items.into_iter().map(spell)).join(", ")
}

/// The values in `data`, in order, without the names of its types and fields.
fn values(data: &impl Serialize) -> String {
    fn leaves(value: &Value) -> Vec<String> {
        match value {
            Value::Null => Vec::new(),
            Value::Array(items) => items.iter().flat_map(leaves).collect(),
            Value::Object(fields) => fields.values().flat_map(leaves).collect(),
            leaf => vec![leaf.to_string()],
        }
    }
    leaves(&serde_json::to_value(data).expect("a plan is plain data")).join(" ")
}
