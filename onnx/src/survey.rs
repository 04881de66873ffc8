//! Finds all that a model needs and the importer lacks, before anything is imported.

use std::collections::{BTreeMap, HashSet};
use std::ops::RangeInclusive;

use symfuse_compiler::error::{Error, Result, printable};

use crate::{ops, proto};

/// The versions of the standard's operators that are understood.
pub const OPSETS: RangeInclusive<i64> = 7..=29;

/// Refuses a model of another opset, or one that uses operators which are not in the table.
pub fn check(model: &proto::Model, graph: &proto::Graph) -> Result<()> {
    let mut missing = BTreeMap::<String, usize>::new();
    let mut called = HashSet::new();
    let mut waiting = vec![(&graph.nodes, &model.opsets)];
    while let Some((nodes, opsets)) = waiting.pop() {
        for node in nodes {
            let inner = node.attributes.iter().filter_map(|attribute| attribute.graph.as_ref());
            waiting.extend(inner.map(|graph| (&graph.nodes, opsets)));
            match (model.function(node), ops::find(&node.full_operator())) {
                (Some(function), _) if called.insert(std::ptr::from_ref(function)) => {
                    waiting.push((&function.nodes, &function.opsets));
                }
                (Some(_), _) => {}
                (None, Some(operator)) => check_opset(node, operator, opsets)?,
                (None, None) => *missing.entry(node.full_operator()).or_default() += 1,
            }
        }
    }
    if missing.is_empty() {
        return Ok(());
    }
    let counted = |(name, count): (&String, &usize)| {
        format!("{} ({count} node{})", printable(name), if *count == 1 { "" } else { "s" })
    };
    let list: Vec<_> = missing.iter().map(counted).collect();
    let help = match missing.keys().any(|name| name.starts_with("com.microsoft")) {
        true => {
            "docs/onnx.md lists those that are; for the others of com.microsoft, use the model as it was before onnxruntime optimised it"
        }
        false => "docs/onnx.md lists those that are",
    };
    Err(Error::new(format!("the model needs operators that are not supported: {}", list.join(", "))).help(help))
}

fn check_opset(node: &proto::Node, operator: &ops::Operator, opsets: &[proto::Opset]) -> Result<()> {
    let (oldest, newest) = OPSETS.into_inner();
    match proto::standard_version(opsets) {
        _ if !proto::is_standard(&node.domain) => Ok(()),
        Some(version) if version > newest || (version < oldest && !operator.is_ageless()) => {
            Err(Error::new(format!("the model uses opset {version}, and only {oldest} to {newest} are supported"))
                .help("export it again, or convert it with `onnx.version_converter`"))
        }
        Some(_) => Ok(()),
        None => Err(Error::new("the file is damaged: it names no opset").help("download or export it again")),
    }
}
