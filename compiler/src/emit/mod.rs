//! Stage 6: kernels as CUDA source.
//!
//! A Tera template holds a skeleton's structure. The statements that fill its holes are written by `section`, from
//! the spellings in `syntax` and what `writer` knows of the whole kernel.

mod argument;
mod horizontal;
mod reduce;
mod section;
pub(crate) mod syntax;
mod tile;
mod writer;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::LazyLock;

use serde::Serialize;
use tera::{Context, Tera};

use self::writer::Writer;
use crate::error::{Error, Result};
use crate::schedule::{Kernel, Skeleton, Span, Unit};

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

static TEMPLATES: LazyLock<tera::TeraResult<Tera>> = LazyLock::new(|| {
    let mut tera = Tera::new();
    tera.add_raw_templates(symfuse_templates::SKELETONS.iter().copied())?;
    Ok(tera)
});

/// Stands for a kernel's name until the rest of its text is known.
const UNNAMED: &str = "@name@";

/// Spells `kernel` in CUDA.
pub fn emit(kernel: &Kernel) -> Result<KernelSource> {
    let (template, context) = filled(kernel)?;
    let text = render(template, &context)?;

    let mut hasher = DefaultHasher::new();
    text.hash(&mut hasher);
    let name = format!("{}_{:012x}", kernel.label, hasher.finish() >> 16);
    Ok(KernelSource {
        text: text.trim().replacen(UNNAMED, &name, 1) + "\n",
        name,
        skeleton: template,
        alone: *kernel.skeleton.unit() != Unit::Shared,
    })
}

/// The template of `kernel`, and its variables.
fn filled(kernel: &Kernel) -> Result<(&'static str, Context)> {
    let writer = Writer::new(kernel);
    let mut context = Context::new();
    context.insert("name", UNNAMED);
    context.insert("threads", &kernel.threads);
    context.insert("index", if kernel.wide { "i64" } else { "i32" });
    context.insert("parameters", &writer.parameters());
    context.insert("sizes", &writer.sizes());
    let template = match &kernel.skeleton {
        Skeleton::Map(spans) => map(&writer, spans, &mut context),
        Skeleton::Reduce(reduction) => reduce::fill(writer, reduction, &mut context)?,
        Skeleton::Horizontal(guests) => horizontal::fill(guests, &mut context)?,
        Skeleton::Instance(it) => {
            it.arguments.iter().for_each(|(name, fill)| context.insert_value(*name, argument::spell(&writer, fill)));
            it.template.name
        }
    };
    Ok((template, context))
}

fn templates() -> Result<&'static Tera> {
    TEMPLATES.as_ref().map_err(Error::internal)
}

fn render(template: &str, context: &Context) -> Result<String> {
    templates()?.render(template, context).map_err(Error::internal)
}

fn map(writer: &Writer<'_>, spans: &[Span], context: &mut Context) -> &'static str {
    #[derive(Serialize)]
    struct Written {
        count: String,
        vector_width: u32,
        work: String,
    }
    let written = |span: &Span| {
        let mut section = writer.section(span.vector_width);
        span.stores.iter().for_each(|store| section.store(store));
        Written { count: writer.extent(&span.count), vector_width: span.vector_width, work: section.finish() }
    };
    context.insert("spans", &spans.iter().map(written).collect::<Vec<_>>());
    "elementwise/map"
}
