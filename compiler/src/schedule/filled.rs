//! A template with what fills it. A skeleton that is described this way needs no code in the emitter.

use crate::dtype::DType;
use crate::ir::Grid;
use crate::scalar::{Store, ValueId};
use crate::size::{Shape, Size};

/// A template's variables, by name.
pub type Fills = Vec<(&'static str, Fill)>;

/// A kernel whose structure is all in its template.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Filled {
    /// The template's name.
    pub template: &'static str,
    /// Its variables.
    pub fills: Fills,
    /// The dynamic shared memory of a block, in bytes.
    pub shared_bytes: u32,
    /// Whether a thread has made every read at an offset that it stores to before it stores there, and no other
    /// thread reads there. The kernel may then work in place.
    pub pointwise: bool,
    /// What it is compiled with.
    pub unit: Unit,
    /// The last parameters, which are called `map0`, `map1` and so on.
    pub tensor_maps: Vec<TensorMap<Size>>,
}

/// How the copy engine of `sm_90` sees one of a kernel's read tensors. It copies a box at a time to shared memory, as
/// rows of 128 bytes in the tensor cores' swizzled order, and gives zeros beyond the extents.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct TensorMap<N> {
    /// Which of the read tensors.
    pub slot: usize,
    /// The bytes of an element.
    pub element_bytes: u32,
    /// For each axis, from the one whose elements are adjacent: its extent, its stride in elements, and the box's side.
    pub axes: Vec<(N, N, u32)>,
}

/// The translation unit of a kernel. One that is not shared has all of CUDA, and the helpers in the namespace `symfuse`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Unit {
    /// One with any other generated kernels.
    Shared,
    /// Its own, since it is the user's and has this grid.
    Users(Grid),
    /// Its own, since its last parameter is a texture of its first tensor, which has this shape.
    Sampling(Shape),
}

/// The value of one of a template's variables.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Fill {
    /// A number, which the template may test and compute with.
    Number(i64),
    /// A condition.
    Flag(bool),
    /// Source text, which holds nothing of the user's unless the unit is theirs.
    Text(String),
    /// A polynomial, as an expression of the `index` type in the kernel's symbols and the skeleton's variables.
    Size(Size),
    /// Statements.
    Hole(Hole),
    /// Several fills, to loop over.
    List(Vec<Fill>),
    /// Several fills, by name.
    Record(Fills),
}

/// Statements that compute values of the kernel's body. They declare what they need, so each wants braces of its own.
///
/// The template declares the variables that they use: `row`, `column`, `part`, `inner` and whatever is
/// [given](crate::scalar::Expr::Given). With several lanes they have their own loop over `lane`, and move whole vectors
/// where those are adjacent and aligned.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Hole {
    /// The extent of [`LANE`](super::LANE).
    pub lanes: u32,
    /// Assignments of values, each to a target such as `elements[lane]`.
    pub values: Vec<(String, ValueId)>,
    /// Assignments of polynomials.
    pub indices: Vec<(String, Size)>,
    /// Values that need not be computed here, because they are known to equal these expressions.
    pub known: Vec<(ValueId, String)>,
    /// What is written to memory.
    pub stores: Vec<Store>,
    /// The conditions under which the first few of those are, which may mention `lane` if the lanes are not a vector.
    pub conditions: Vec<String>,
    /// Loads that are only started towards the cache.
    pub prefetches: Vec<ValueId>,
    /// A statement of the template's that goes after the loads of whole vectors, and before the loop over lanes.
    pub meanwhile: &'static str,
}

impl Hole {
    /// Statements that do nothing yet.
    pub fn new(lanes: u32) -> Hole {
        Hole {
            lanes,
            values: Vec::new(),
            indices: Vec::new(),
            known: Vec::new(),
            stores: Vec::new(),
            conditions: Vec::new(),
            prefetches: Vec::new(),
            meanwhile: "",
        }
    }

    /// These statements and `target = value`.
    pub fn assign(mut self, target: impl Into<String>, value: ValueId) -> Hole {
        self.values.push((target.into(), value));
        self
    }

    /// These statements and `target = index`.
    pub fn locate(mut self, target: impl Into<String>, index: Size) -> Hole {
        self.indices.push((target.into(), index));
        self
    }

    /// These statements and `stores`.
    pub fn store(mut self, stores: impl IntoIterator<Item = Store>) -> Hole {
        self.stores.extend(stores);
        self
    }
}

impl Filled {
    /// `template` with these variables, no dynamic shared memory, and no work in place.
    pub fn new(template: &'static str, fills: Fills) -> Filled {
        Filled { template, fills, shared_bytes: 0, pointwise: false, unit: Unit::Shared, tensor_maps: Vec::new() }
    }

    /// The fills that hold no others.
    fn leaves(&self) -> Vec<&Fill> {
        let (mut pending, mut leaves): (Vec<_>, _) = (self.fills.iter().map(|(_, fill)| fill).collect(), Vec::new());
        while let Some(fill) = pending.pop() {
            match fill {
                Fill::List(fills) => pending.extend(fills),
                Fill::Record(fills) => pending.extend(fills.iter().map(|(_, fill)| fill)),
                leaf => leaves.push(leaf),
            }
        }
        leaves
    }

    pub(super) fn stores(&self) -> Vec<&Store> {
        self.leaves()
            .into_iter()
            .flat_map(|fill| if let Fill::Hole(hole) = fill { &hole.stores[..] } else { &[] })
            .collect()
    }

    pub(super) fn sizes(&self) -> Vec<&Size> {
        let sizes = self.leaves().into_iter().flat_map(|fill| match fill {
            Fill::Size(size) => vec![size],
            Fill::Hole(hole) => hole.indices.iter().map(|(_, index)| index).collect(),
            _ => Vec::new(),
        });
        sizes.collect()
    }
}

macro_rules! conversions {
    ($($from:ty => $convert:expr),* $(,)?) => {$(
        impl From<$from> for Fill {
            fn from(value: $from) -> Fill {
                $convert(value)
            }
        }
    )*};
}
conversions! {
    i64 => Fill::Number,
    u32 => |number: u32| Fill::Number(number.into()),
    usize => |number: usize| Fill::Number(number as i64),
    bool => Fill::Flag,
    String => Fill::Text,
    &str => |text: &str| Fill::Text(text.into()),
    DType => |dtype: DType| Fill::Text(dtype.name().into()),
    Size => Fill::Size,
    &Size => |size: &Size| Fill::Size(size.clone()),
    Hole => Fill::Hole,
    Fills => Fill::Record,
}

impl<T: Into<Fill>> FromIterator<T> for Fill {
    fn from_iter<I: IntoIterator<Item = T>>(fills: I) -> Fill {
        Fill::List(fills.into_iter().map(Into::into).collect())
    }
}

/// Named fills, written as the fields of a struct are: `fills! { side: 2 * square, square }`.
macro_rules! fills {
    (@value $name:ident) => { $name };
    (@value $name:ident $value:expr) => { $value };
    ($($name:ident $(: $value:expr)?),* $(,)?) => {
        vec![$((stringify!($name), $crate::schedule::Fill::from(fills!(@value $name $($value)?)))),*]
    };
}
pub(super) use fills;
