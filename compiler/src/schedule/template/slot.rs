//! Template slots: the places where a template runs the arithmetic that was fused around it.

use crate::scalar::{Store, ValueId, Variable};
use crate::size::Size;

/// Statements that compute values of the kernel's body. They declare what they need, so each wants braces of its own.
///
/// The template declares the variables that they use: `row`, `column`, `part`, `inner` and any [`Variable`]. For a vector
/// they have their own loop over `element`, and load and store whole vectors where those are contiguous and aligned.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Slot {
    /// The extent of [`ELEMENT`](crate::schedule::ELEMENT).
    pub vector_width: u32,
    /// Assignments of values.
    pub values: Vec<(Variable, ValueId)>,
    /// Assignments of polynomials.
    pub indices: Vec<(Variable, Size)>,
    /// Values that need not be computed here.
    pub known: Vec<(ValueId, Known)>,
    /// What is written to memory.
    pub stores: Vec<Store>,
    /// The predicates of the first few stores. One may vary by element only if its store is not a whole vector.
    pub predicates: Vec<Condition>,
    /// Loads that are only started towards the cache.
    pub prefetches: Vec<ValueId>,
    /// A lambda of the template's, which is called while the loads of whole vectors are in flight.
    pub during_loads: Option<Variable>,
}

/// What a value is known to equal.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Known {
    /// A variable that the template has loaded or computed it into.
    Variable(Variable),
    /// `true` or `false`.
    Truth(bool),
}

/// A boolean formula of a template's variables.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Condition {
    /// `true` or `false`.
    Constant(bool),
    /// That a variable has this value.
    Is(Variable, bool),
    /// That both hold.
    And(Box<[Condition; 2]>),
    /// That either holds.
    Or(Box<[Condition; 2]>),
}

impl Condition {
    /// That this and `other` hold.
    pub fn and(self, other: Condition) -> Condition {
        Condition::And(Box::new([self, other]))
    }

    /// That this or `other` holds.
    pub fn or(self, other: Condition) -> Condition {
        Condition::Or(Box::new([self, other]))
    }

    /// The number of its variables and constants.
    pub fn leaves(&self) -> usize {
        match self {
            Condition::Constant(_) | Condition::Is(..) => 1,
            Condition::And(sides) | Condition::Or(sides) => sides.iter().map(Condition::leaves).sum(),
        }
    }
}

impl Slot {
    /// Statements that do nothing yet.
    pub fn new(vector_width: u32) -> Slot {
        Slot { vector_width, ..Slot::default() }
    }

    /// These statements and `target = value`.
    pub fn assign(mut self, target: Variable, value: ValueId) -> Slot {
        self.values.push((target, value));
        self
    }

    /// These statements and `target = index`.
    pub fn locate(mut self, target: Variable, index: Size) -> Slot {
        self.indices.push((target, index));
        self
    }

    /// These statements and `stores`.
    pub fn store(mut self, stores: impl IntoIterator<Item = Store>) -> Slot {
        self.stores.extend(stores);
        self
    }
}
