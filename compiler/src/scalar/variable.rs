//! The variables that a template declares, and that generated statements read and assign.

use std::fmt;

/// A variable of a template's, or an element of one of its arrays.
///
/// `Variable::new("tile").numbered(1).at("x").at_element()` is the template's `tile1[x][element]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Variable {
    name: &'static str,
    /// Which of several it is, where their types differ and so they cannot be an array.
    number: Option<usize>,
    subscripts: Vec<Subscript>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Subscript {
    Constant(usize),
    /// An integer variable of the template's, such as a loop counter.
    Counter(&'static str),
    /// The position in the thread's vector, counted from a variable of the template's or from 0.
    Element {
        from: Option<&'static str>,
    },
    /// The same, counted from a constant.
    ElementPlus(usize),
}

impl Variable {
    /// The variable with this identifier.
    pub fn new(name: &'static str) -> Variable {
        debug_assert!(is_identifier(name), "{name:?} is no identifier");
        Variable { name, number: None, subscripts: Vec::new() }
    }

    /// The variable whose identifier ends in `number`.
    pub fn numbered(self, number: usize) -> Variable {
        Variable { number: Some(number), ..self }
    }

    /// Its element at a constant `position`.
    pub fn index(self, position: usize) -> Variable {
        self.subscripted(Subscript::Constant(position))
    }

    /// Its element at the template's variable `counter`.
    pub fn at(self, counter: &'static str) -> Variable {
        debug_assert!(is_identifier(counter), "{counter:?} is no identifier");
        self.subscripted(Subscript::Counter(counter))
    }

    /// Its element at the position in the thread's vector.
    pub fn at_element(self) -> Variable {
        self.subscripted(Subscript::Element { from: None })
    }

    /// As [`Variable::at_element`], for a vector that starts at the template's variable `start`.
    pub fn at_element_from(self, start: &'static str) -> Variable {
        debug_assert!(is_identifier(start), "{start:?} is no identifier");
        self.subscripted(Subscript::Element { from: Some(start) })
    }

    /// As [`Variable::at_element`], for a vector that starts at a constant position.
    pub fn at_element_plus(self, start: usize) -> Variable {
        self.subscripted(Subscript::ElementPlus(start))
    }

    /// Whether it differs between the elements of a vector.
    pub fn varies_by_element(&self) -> bool {
        self.subscripts
            .iter()
            .any(|subscript| matches!(subscript, Subscript::Element { .. } | Subscript::ElementPlus(_)))
    }

    fn subscripted(mut self, subscript: Subscript) -> Variable {
        self.subscripts.push(subscript);
        self
    }
}

fn is_identifier(name: &str) -> bool {
    name.chars().all(|letter| letter.is_ascii_lowercase() || letter == '_')
}

impl fmt::Display for Variable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)?;
        self.number.iter().try_for_each(|number| write!(f, "{number}"))?;
        self.subscripts.iter().try_for_each(|subscript| match subscript {
            Subscript::Constant(position) => write!(f, "[{position}]"),
            Subscript::Counter(counter) => write!(f, "[{counter}]"),
            Subscript::Element { from: None } => write!(f, "[element]"),
            Subscript::Element { from: Some(start) } => write!(f, "[{start} + element]"),
            Subscript::ElementPlus(start) => write!(f, "[element + {start}]"),
        })
    }
}
