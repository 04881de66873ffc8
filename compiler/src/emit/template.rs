//! Spells the arguments of a template in CUDA, and renders it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use tera::{Context, Tera};

use super::kernel_writer::KernelWriter;
use super::slot_writer::SlotWriter;
use super::syntax;
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::schedule::{Argument, Arguments, Instance, Kernel, Known, Position, Slot, parameters};

/// Stands for a kernel's name until the rest of its text is known.
pub const NAME_PLACEHOLDER: &str = "@name@";

/// CUDA that the emitter has written, as an argument of a template.
#[derive(Clone, Default)]
pub struct Code(pub String);

impl From<Code> for Argument {
    fn from(code: Code) -> Argument {
        Argument::Text(code.0)
    }
}

parameters! {
    /// The variables that every template has, besides those of its own struct.
    struct Signature => {
        name: Code,
        threads: u32,
        /// The type of the indices.
        index: DType,
        /// The parameter list.
        parameters: Code,
        /// The statements that name the symbols.
        sizes: Code,
    }
}

/// A template with its arguments as Tera takes them.
pub struct Spelled {
    pub template: &'static str,
    context: Context,
}

impl Spelled {
    pub fn new(writer: &KernelWriter<'_>, instance: &Instance) -> Result<Spelled> {
        let signature = Arguments::from(Signature {
            name: Code(NAME_PLACEHOLDER.into()),
            threads: writer.kernel.threads,
            index: if writer.kernel.wide_indices { DType::I64 } else { DType::I32 },
            parameters: Code(writer.parameter_list()),
            sizes: Code(writer.symbol_declarations()),
        });
        if cfg!(debug_assertions) {
            check_variables(instance, &signature)?;
        }
        let mut context = Context::new();
        for (name, argument) in signature.iter().chain(&instance.arguments) {
            context.insert_value(*name, spell(writer, argument)?);
        }
        Ok(Spelled { template: instance.template.name, context })
    }

    pub fn render(&self) -> Result<String> {
        Ok(tera()?.render(self.template, &self.context).map_err(Error::internal)?.trim().into())
    }

    fn render_block(&self, block: &str) -> Result<String> {
        Ok(tera()?.render_block(self.template, block, &self.context).map_err(Error::internal)?.trim().into())
    }
}

fn tera() -> Result<&'static Tera> {
    static TERA: LazyLock<tera::TeraResult<Tera>> = LazyLock::new(|| {
        let mut tera = Tera::new();
        tera.add_raw_templates(symfuse_templates::SKELETONS.iter().copied())?;
        Ok(tera)
    });
    TERA.as_ref().map_err(Error::internal)
}

/// The variables that a template sets for those that it includes, which Tera takes for its own.
const SET_BY_INCLUDERS: [&str; 2] = ["decoder", "source"];

/// Fails unless the arguments of `instance` are exactly the variables that its template uses beyond the `signature`.
/// Tera itself takes a missing variable in a condition for false, and ignores a spare one.
fn check_variables(instance: &Instance, signature: &Arguments) -> Result<()> {
    let names = |arguments: &Arguments| BTreeSet::from_iter(arguments.iter().map(|(name, _)| *name));
    let template = instance.template.name;
    let fields = names(&instance.arguments);
    let mut used = BTreeSet::from_iter(tera()?.get_template_variables(template).map_err(Error::internal)?);
    used.retain(|name| !names(signature).contains(name) && (fields.contains(name) || !SET_BY_INCLUDERS.contains(name)));
    if used == fields {
        return Ok(());
    }
    let missing = &used - &fields;
    let unused = &fields - &used;
    Err(Error::internal(format!(
        "the parameters of the template `{template}` lack {missing:?}, and it ignores {unused:?}"
    )))
}

fn spell(writer: &KernelWriter<'_>, argument: &Argument) -> Result<tera::Value> {
    Ok(match argument {
        Argument::Absent => false.into(),
        Argument::Number(number) => (*number).into(),
        Argument::Flag(flag) => (*flag).into(),
        Argument::Literal(value) => syntax::literal(*value).into(),
        Argument::DType(dtype) => dtype.name().into(),
        Argument::Size(size) | Argument::Position(Position(size)) => writer.size(size).into(),
        Argument::Tensor(tensor) => syntax::tensor(*tensor).into(),
        Argument::Variable(variable) => variable.to_string().into(),
        Argument::Condition(condition) => syntax::condition(condition).into(),
        Argument::Atomic(atomic) => syntax::atomic(*atomic).into(),
        Argument::Slot(slot) => spell_slot(writer, slot).into(),
        Argument::Kernel(kernel) => spell_lambda(kernel)?.into(),
        Argument::Text(text) => text.as_str().into(),
        Argument::List(items) => items.iter().map(|item| spell(writer, item)).collect::<Result<Vec<_>>>()?.into(),
        Argument::Record(fields) => {
            let fields = fields.iter().map(|(name, field)| Ok((*name, spell(writer, field)?)));
            fields.collect::<Result<BTreeMap<_, _>>>()?.into()
        }
    })
}

fn spell_slot(writer: &KernelWriter<'_>, slot: &Slot) -> String {
    let mut statements = SlotWriter::new(writer, slot.vector_width);
    for (value, known) in &slot.known {
        match known {
            Known::Variable(variable) => statements.assume(*value, variable.to_string()),
            Known::Truth(truth) => statements.assume(*value, truth.to_string()),
        }
    }
    for (target, value) in &slot.values {
        let value = statements.value(*value);
        statements.for_each_element(format!("{target} = {value};"));
    }
    for (target, index) in &slot.indices {
        statements.assign_index(target, index);
    }
    for &load in &slot.prefetches {
        statements.prefetch(load);
    }
    for (number, store) in slot.stores.iter().enumerate() {
        statements.store(store, slot.predicates.get(number));
    }
    if let Some(lambda) = &slot.during_loads {
        statements.once(format!("{lambda}();"));
    }
    statements.finish()
}

/// The pieces from which a template can make a lambda that does what `kernel` does.
fn spell_lambda(kernel: &Kernel) -> Result<BTreeMap<&'static str, String>> {
    let writer = KernelWriter::new(kernel);
    let spelled = super::spell(kernel)?;
    Ok(BTreeMap::from([
        ("ownership", spelled.render_block("ownership")?),
        ("parameters", writer.parameter_list()),
        ("sizes", writer.symbol_declarations()),
        ("body", spelled.render_block("body")?),
    ]))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::schedule::Template;

    parameters! {
        struct Misspelled for Template::new("elementwise/map") => {
            span: u32,
        }
    }

    #[test]
    fn a_struct_must_have_exactly_the_variables_of_its_template() {
        let error = check_variables(&Instance::of(Misspelled { span: 1 }), &Vec::new()).unwrap_err();
        assert!(error.message.contains(r#""spans""#) && error.message.contains(r#"ignores {"span"}"#), "{error}");
    }
}
