//! Sizes that are not numbers yet. One that is a number is an `int` in Python.

use pyo3::IntoPyObjectExt;
use pyo3::basic::CompareOp;
use pyo3::prelude::*;

use crate::error::{Error, OrRaise};

/// An extent that depends on named sizes, such as `2 * batch + 1`.
#[pyclass(frozen, module = "symfuse")]
pub struct Size(pub symfuse::Size);

/// A `Size` or an `int`.
pub struct AnySize(pub symfuse::Size);

impl FromPyObject<'_, '_> for AnySize {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<AnySize> {
        Ok(AnySize(if let Ok(size) = object.cast::<Size>() {
            size.get().0.clone()
        } else {
            object.extract::<i64>()?.into()
        }))
    }
}

impl<'py> IntoPyObject<'py> for AnySize {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.0.check_limits().or_raise()?;
        match self.0.as_constant() {
            Some(number) => number.into_bound_py_any(py),
            None => Size(self.0).into_bound_py_any(py),
        }
    }
}

fn divisor(size: &symfuse::Size) -> PyResult<&symfuse::Size> {
    size.check_divisor().or_raise().map(|()| size)
}

#[pymethods]
impl Size {
    #[new]
    fn named(name: &str) -> Size {
        Size(symfuse::Size::symbol(name))
    }

    fn __add__(&self, other: AnySize) -> AnySize {
        AnySize(&self.0 + other.0)
    }

    fn __radd__(&self, other: AnySize) -> AnySize {
        self.__add__(other)
    }

    fn __sub__(&self, other: AnySize) -> AnySize {
        AnySize(&self.0 - other.0)
    }

    fn __rsub__(&self, other: AnySize) -> AnySize {
        AnySize(other.0 - &self.0)
    }

    fn __mul__(&self, other: AnySize) -> AnySize {
        AnySize(&self.0 * other.0)
    }

    fn __rmul__(&self, other: AnySize) -> AnySize {
        self.__mul__(other)
    }

    fn __floordiv__(&self, other: AnySize) -> PyResult<AnySize> {
        Ok(AnySize(self.0.floor_div(divisor(&other.0)?)))
    }

    fn __rfloordiv__(&self, other: AnySize) -> PyResult<AnySize> {
        Ok(AnySize(other.0.floor_div(divisor(&self.0)?)))
    }

    fn __mod__(&self, other: AnySize) -> PyResult<AnySize> {
        Ok(AnySize(self.0.modulo(divisor(&other.0)?)))
    }

    fn __rmod__(&self, other: AnySize) -> PyResult<AnySize> {
        Ok(AnySize(other.0.modulo(divisor(&self.0)?)))
    }

    fn __neg__(&self) -> AnySize {
        AnySize(-self.0.clone())
    }

    /// The lesser of two sizes.
    #[staticmethod]
    fn min(first: AnySize, second: AnySize) -> AnySize {
        AnySize(first.0.minimum(&second.0))
    }

    /// The greater of two sizes.
    #[staticmethod]
    fn max(first: AnySize, second: AnySize) -> AnySize {
        AnySize(first.0.maximum(&second.0))
    }

    /// Sizes are equal if they are the same formula. An order must hold, or fail, at every value of the names.
    fn __richcmp__(&self, other: AnySize, comparison: CompareOp) -> PyResult<bool> {
        let (least, most) = match comparison {
            CompareOp::Eq => return Ok(self.0 == other.0),
            CompareOp::Ne => return Ok(self.0 != other.0),
            CompareOp::Le => (self.0.clone(), other.0),
            CompareOp::Lt => (&self.0 + 1, other.0),
            CompareOp::Ge => (other.0, self.0.clone()),
            CompareOp::Gt => (other.0 + 1, self.0.clone()),
        };
        let holds = least.at_most(&most);
        if holds || (most + 1).at_most(&least) { Ok(holds) } else { Err(self.unknown()) }
    }

    fn __hash__(&self) -> u64 {
        symfuse_compiler::hash::stable_hash(&self.0)
    }

    fn __bool__(&self) -> PyResult<bool> {
        Err(self.unknown())
    }

    fn __index__(&self) -> PyResult<i64> {
        Err(self.unknown())
    }

    fn __float__(&self) -> PyResult<f64> {
        Err(self.unknown())
    }

    fn __repr__(&self) -> String {
        self.0.to_source()
    }
}

impl Size {
    fn unknown(&self) -> PyErr {
        let help = "compute with it in the graph, or leave that axis unnamed";
        Error::new_err(format!("the size {} has no value until the program runs\n  help: {help}", self.0))
    }
}
