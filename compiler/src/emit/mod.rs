//! Stage 7: kernels as CUDA source.
//!
//! A Tera template holds a skeleton's structure, and `template` spells its arguments and renders it. The statements in
//! its slots are written by `slot_writer`, from the spellings in `syntax` and what `kernel_writer` knows of the whole
//! kernel. `reduce` divides the body of a reduction into passes.

mod kernel_writer;
mod reduce;
mod slot_writer;
pub(crate) mod syntax;
mod template;

use self::kernel_writer::KernelWriter;
use self::template::{NAME_PLACEHOLDER, Spelled};
use crate::error::Result;
use crate::hash::stable_hash;
use crate::schedule::{Kernel, Skeleton, Unit};

/// The CUDA source of one kernel, to be compiled after the prelude.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct KernelSource {
    /// Its `extern "C"` name. It ends in a hash of the text, so any kernels can share a translation unit.
    pub name: String,
    /// The template that it was made from, such as `sort/bitonic`.
    pub skeleton: &'static str,
    /// Its definition.
    pub text: String,
    /// Whether it needs a unit of its own, with the prelude of the user's kernels.
    pub alone: bool,
}

impl KernelSource {
    /// What stands for the kernel `name` where only its machine code is at hand.
    #[doc(hidden)]
    pub fn without_text(name: &str, alone: bool) -> KernelSource {
        KernelSource { name: name.into(), skeleton: "", text: String::new(), alone }
    }
}

/// Spells `kernel` in CUDA.
pub fn emit(kernel: &Kernel) -> Result<KernelSource> {
    let spelled = spell(kernel)?;
    let text = spelled.render()?;
    let name = format!("{}_{:012x}", kernel.label, stable_hash(&text) >> 16);
    Ok(KernelSource {
        text: text.replacen(NAME_PLACEHOLDER, &name, 1) + "\n",
        name,
        skeleton: spelled.template,
        alone: *kernel.skeleton.unit() != Unit::Shared,
    })
}

fn spell(kernel: &Kernel) -> Result<Spelled> {
    let writer = KernelWriter::new(kernel);
    match &kernel.skeleton {
        Skeleton::Instance(instance) => Spelled::new(&writer, instance),
        Skeleton::Reduce(reduction) => Spelled::new(&writer, &reduce::instance(kernel, reduction)?),
    }
}
