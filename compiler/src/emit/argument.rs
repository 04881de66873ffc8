//! Spells the arguments of a template.

use std::collections::BTreeMap;

use super::syntax;
use super::writer::Writer;
use crate::schedule::{Argument, Atomic, Known, Position, Slot, Tensor};

/// `argument` as its template sees it.
pub fn spell(writer: &Writer<'_>, argument: &Argument) -> tera::Value {
    match argument {
        Argument::Absent => false.into(),
        Argument::Number(number) => (*number).into(),
        Argument::Flag(flag) => (*flag).into(),
        Argument::Literal(value) => syntax::literal(*value).into(),
        Argument::DType(dtype) => dtype.name().into(),
        Argument::Size(size) | Argument::Position(Position(size)) => writer.extent(size).into(),
        Argument::Tensor(Tensor::Read(at)) => format!("in{at}").into(),
        Argument::Tensor(Tensor::Written(at)) => format!("out{at}").into(),
        Argument::Tensor(Tensor::Map(at)) => format!("map{at}").into(),
        Argument::Variable(variable) => variable.to_string().into(),
        Argument::Condition(condition) => syntax::condition(condition).into(),
        Argument::Atomic(Atomic::Add) => "atomicAdd".into(),
        Argument::Atomic(Atomic::Min) => "atomicMin".into(),
        Argument::Atomic(Atomic::Max) => "atomicMax".into(),
        Argument::Slot(slot) => statements(writer, slot).into(),
        Argument::Text(text) => text.as_str().into(),
        Argument::List(items) => items.iter().map(|item| spell(writer, item)).collect::<Vec<_>>().into(),
        Argument::Record(fields) => {
            fields.iter().map(|(name, field)| (*name, spell(writer, field))).collect::<BTreeMap<_, _>>().into()
        }
    }
}

fn statements(writer: &Writer<'_>, slot: &Slot) -> String {
    let mut section = writer.section(slot.vector_width);
    for (value, known) in &slot.known {
        match known {
            Known::Variable(variable) => section.assume(*value, &variable.to_string()),
            Known::Truth(truth) => section.assume(*value, &truth.to_string()),
        }
    }
    for (target, value) in &slot.values {
        section.statement([*value], |[value]| format!("{target} = {value};"));
    }
    for (target, index) in &slot.indices {
        section.locate(&target.to_string(), index);
    }
    for &value in &slot.prefetches {
        section.prefetch(value);
    }
    for (at, store) in slot.stores.iter().enumerate() {
        let predicate = slot.predicates.get(at).map(syntax::condition);
        section.condition = predicate.map(|predicate| format!("if ({predicate}) ")).unwrap_or_default();
        section.store(store);
    }
    if let Some(lambda) = &slot.during_loads {
        section.push(format!("{lambda}();"));
    }
    section.finish()
}
