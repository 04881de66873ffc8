//! The outputs that `print` and `check_finite` add, which the caller never sees.

use std::io::Write;
use std::sync::Arc;

use symfuse_compiler::error::printable;
use symfuse_compiler::ir::Output;

use super::{Outputs, Program};
use crate::{Array, DType, Result};

/// Those of `outputs` that are the caller's.
pub(super) fn visible(outputs: &[(Output, DType)]) -> Arc<[(String, DType)]> {
    outputs.iter().filter_map(|(output, dtype)| Some((output.name()?.into(), *dtype))).collect()
}

impl Program {
    /// Whether a run prints anything.
    pub(super) fn prints(&self) -> bool {
        self.outputs.len() > self.visible.len()
            && self.outputs.iter().any(|(output, _)| matches!(output, Output::Print(_)))
    }

    /// Prints those of a run's `values` that are to be printed, and returns those that are the caller's.
    pub(super) fn deliver<T>(&self, mut values: Vec<T>, fetch: impl Fn(&T) -> Result<Array>) -> Result<Outputs<T>> {
        let mut outputs = self.outputs.iter().map(|(output, _)| output);
        for (output, value) in outputs.clone().zip(&values) {
            if let Output::Print(label) = output {
                let label = printable(label);
                let array = fetch(value)?;
                // A closed standard error is no reason to fail the run.
                let _ = writeln!(std::io::stderr(), "{label}: {}{:?}\n{array}", array.dtype(), array.shape());
            }
        }
        values.retain(|_| outputs.next().and_then(Output::name).is_some());
        Ok(Outputs { names: self.visible.clone(), values })
    }
}
