//! Plans and profiles, to print or to show in a notebook.

use pyo3::prelude::*;
use symfuse::{Explanation, Profile};

use crate::error::Error;

/// What `explain` or `profile` found. It prints as text, and shows as a page in a notebook.
#[pyclass(frozen, module = "symfuse")]
pub struct Report(Subject);

enum Subject {
    Plan(Box<Explanation>),
    Profile(Box<Profile>),
}

impl From<Explanation> for Report {
    fn from(plan: Explanation) -> Report {
        Report(Subject::Plan(Box::new(plan)))
    }
}

impl From<Profile> for Report {
    fn from(profile: Profile) -> Report {
        Report(Subject::Profile(Box::new(profile)))
    }
}

#[pymethods]
impl Report {
    /// A web page that needs no network.
    fn html(&self, py: Python<'_>) -> String {
        py.detach(|| match &self.0 {
            Subject::Plan(plan) => symfuse::html(plan),
            Subject::Profile(profile) => profile.html(),
        })
    }

    /// What the command prints with `--json`, as dicts and lists.
    fn data<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let json = match &self.0 {
            Subject::Plan(plan) => serde_json::to_string(plan),
            Subject::Profile(profile) => serde_json::to_string(profile),
        };
        py.import("json")?.call_method1("loads", (json.map_err(|error| Error::new_err(error.to_string()))?,))
    }

    fn __repr__(&self) -> String {
        match &self.0 {
            Subject::Plan(plan) => plan.to_string(),
            Subject::Profile(profile) => profile.to_string(),
        }
    }

    /// The page has styles and scripts of its own, so it goes in a frame.
    fn _repr_html_(&self, py: Python<'_>) -> PyResult<String> {
        let page = py.import("html")?.call_method1("escape", (self.html(py),))?;
        Ok(format!(
            r#"<iframe sandbox="allow-scripts" style="width:100%;height:40em;border:0" srcdoc="{page}"></iframe>"#
        ))
    }
}
