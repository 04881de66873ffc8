//! Errors as Python's exceptions.

use pyo3::exceptions::{PyException, PyOSError};
use pyo3::prelude::*;

pyo3::create_exception!(symfuse, Error, PyException, "A mistake in a graph or its data, or a device that failed.");
pyo3::create_exception!(symfuse, Fault, Error, "A mistake that only the data revealed, such as an index out of range.");

pub trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T, E: Into<symfuse::Error>> OrRaise<T> for Result<T, E> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(|error| match error.into() {
            error @ symfuse::Error::Fault(_) => Fault::new_err(error.to_string()),
            // Given the number, Python picks the subclass, such as `FileNotFoundError`.
            symfuse::Error::Io { path, cause, .. } if let Some(number) = cause.raw_os_error() => {
                PyOSError::new_err((number, cause.kind().to_string(), path.into_os_string()))
            }
            // The line that called the device is one of this crate's, and the traceback has the user's.
            symfuse::Error::Device(mut failure) => {
                failure.location = None;
                Error::new_err(failure.to_string())
            }
            error => Error::new_err(error.to_string()),
        })
    }
}
