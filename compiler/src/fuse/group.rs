//! Groups of roots: what one kernel computes.
//!
//! A fusion walks a domain of rows and columns, and each member is laid over that domain.

use std::collections::BTreeSet;
use std::fmt;

use super::inline::MAX_PIECES;
use super::stencil::shift;
use crate::ir::{Core, Kind, MaskedRow, NodeId};
use crate::lower::{Inputs, Lowering, Precision};
use crate::patterns::unrolled_length;
use crate::size::{Shape, Size, Var};

/// The variable that runs over a domain's rows.
pub const ROW: Var = Var::new(0);
/// The variable that runs over a domain's columns.
pub const COLUMN: Var = Var::new(1);
/// The variable that runs over a batch of products, or over the parts of a split row.
pub const PART: Var = Var::new(3);
/// The variable that a product sums over.
pub const INNER: Var = Var::new(4);

/// The family of skeletons that can compute a fusion.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FusionKind {
    /// Independent elements, one to a row.
    Elementwise,
    /// Maps of one shape that read each other at small shifts.
    Stencil,
    /// Reductions over the columns, with what comes before and after them.
    Reduction,
    /// An attention, or products that share a left operand or its scores, and maps after them. An element is a row.
    Matmul,
    /// One node with an algorithm of its own, and its parts. What is inlined into its arguments is its prologue.
    Opaque,
}

/// What a fusion iterates over.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Domain {
    /// The number of rows.
    pub rows: Size,
    /// The number of columns, which is 1 unless the fusion reduces.
    pub columns: Size,
}

/// How often a member is evaluated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    /// Once for each row.
    Row,
    /// Once for each row and column. For a reduction over the domain, this describes its argument.
    Element,
}

/// A root's place in a fusion.
#[derive(Clone, Debug)]
pub struct Member {
    /// The root.
    pub node: NodeId,
    /// How often it is evaluated.
    pub level: Level,
    /// Its axes, or those of a reduction's argument, from the slowest to the fastest as the domain is walked.
    pub order: Vec<usize>,
    /// Whether the domain's columns are its rows. Its reductions then gather over all the kernel's rows, and a second
    /// kernel finishes them.
    pub is_transposed: bool,
    /// Whether it is a reduction so short that it is spelled out, and is a map at either level.
    pub(super) spelled_out: bool,
    /// Whether it may report a fault.
    pub(super) faults: bool,
    /// What it loads, in terms of its own axes.
    pub(super) accesses: Vec<Access>,
}

/// A read of a node that is in memory unless it is a member of the same fusion.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Access {
    pub node: NodeId,
    /// The position read, or `None` if that is not one element for each point of the domain.
    pub offset: Option<Size>,
    /// If the node has the reader's shape and is read at a fixed distance, that distance along the last two axes.
    pub shift: Option<[i64; 2]>,
}

/// Roots that one kernel computes.
#[derive(Clone, Debug)]
pub struct Fusion {
    /// The kind of kernel.
    pub kind: FusionKind,
    /// What it iterates over.
    pub domain: Domain,
    /// The roots, each after those that it reads.
    pub members: Vec<Member>,
    /// The number of its scalar expressions.
    pub(super) values: usize,
    /// What the members read, in terms of [`ROW`] and [`COLUMN`].
    pub(super) accesses: BTreeSet<Access>,
}

/// Why a value passes through memory from one kernel to another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Boundary {
    /// No skeleton does both jobs.
    NoSkeleton,
    /// The kernels iterate over different shapes.
    Shapes,
    /// The reader needs elements that other threads compute.
    OtherThreads,
    /// A third kernel must run between the two.
    Between,
    /// One kernel would need too many registers.
    TooLarge,
    /// One kernel would be slower.
    Slower,
    /// Fusion is turned off.
    Disabled,
}

impl fmt::Display for Boundary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Boundary::NoSkeleton => "no skeleton does the work of both kernels",
            Boundary::Shapes => "its reader iterates over another shape",
            Boundary::OtherThreads => "its reader needs elements that other threads compute",
            Boundary::Between => "another kernel must run before its reader",
            Boundary::TooLarge => "one kernel would need too many registers",
            Boundary::Slower => "one kernel would be slower",
            Boundary::Disabled => "fusion is turned off",
        })
    }
}

impl Member {
    /// Whether it is a reduction over the domain.
    pub fn reduces(&self, core: &Core) -> bool {
        !self.spelled_out && matches!(core[self.node].kind, Kind::Reduce(..))
    }

    /// Whether only the second kernel of a fusion has its value.
    pub fn is_deferred(&self, core: &Core) -> bool {
        self.is_transposed && (self.level == Level::Row || self.reduces(core))
    }

    /// The node whose shape [`Member::order`] speaks of.
    pub fn walked(&self, core: &Core) -> NodeId {
        if self.reduces(core) { core[self.node].args[0] } else { self.node }
    }

    /// The index into `shape`, that of the [walked](Member::walked) node, at `row` and `column` of `domain`.
    pub fn index(&self, shape: &Shape, row: &Size, column: &Size, domain: &Domain) -> Vec<Size> {
        let (row, column, columns) =
            if self.is_transposed { (column, row, &domain.rows) } else { (row, column, &domain.columns) };
        let position = if self.level == Level::Row { row.clone() } else { row * columns + column };
        let mut index = vec![Size::ZERO; shape.len()];
        let walked = shape.select(&self.order).unflatten(&position);
        self.order.iter().zip(walked).for_each(|(&axis, at)| index[axis] = at);
        index
    }

    /// The position in the root's own value, and what it reads, at an arbitrary point of `domain`.
    pub(super) fn placed(&self, core: &Core, domain: &Domain) -> (Size, impl Iterator<Item = Access>) {
        let (row, column) = (Size::index(ROW, &domain.rows), Size::index(COLUMN, &domain.columns));
        let shape = &core[self.walked(core)].ty.shape;
        let index = self.index(shape, &row, &column, domain);
        let own = match (self.reduces(core), self.is_transposed) {
            (false, _) => shape.flatten(&index),
            (true, false) => row,
            (true, true) => column,
        };
        let place = move |read: &Access| Access {
            node: read.node,
            offset: read.offset.as_ref().map(|at| at.at(&index)),
            shift: None,
        };
        (own, self.accesses.iter().map(place))
    }
}

impl Fusion {
    /// The fusion that computes the root `id` alone.
    pub(super) fn of(core: &Core, inlined: &[bool], id: NodeId) -> Fusion {
        Fusion::alone(core, inlined, id, false)
    }

    /// The same work as a map, if the fusion is one reduction that is short enough to be spelled out.
    pub(super) fn spelled_out(&self, core: &Core, inlined: &[bool]) -> Option<Fusion> {
        let [member] = &self.members[..] else { return None };
        let is_short = member.reduces(core) && unrolled_length(core, member.node).is_some();
        is_short.then(|| Fusion::alone(core, inlined, member.node, true))
    }

    fn alone(core: &Core, inlined: &[bool], id: NodeId, as_map: bool) -> Fusion {
        let (node, unrounded) = (&core[id], Precision::default());
        let mut lowering = Lowering::new(core, inlined, &unrounded, None);
        let mut domain = Domain { rows: node.ty.shape.elements(), columns: Size::ONE };
        let (mut level, mut order) = (Level::Row, (0..node.ty.shape.len()).collect());
        let kind = match &node.kind {
            _ if as_map => FusionKind::Elementwise,
            Kind::Reduce(_, axes) => {
                let shape = &core[node.args[0]].ty.shape;
                order = (0..shape.len()).filter(|axis| !axes.contains(axis)).chain(axes.iter().copied()).collect();
                (level, domain.columns) = (Level::Element, shape.select(axes).elements());
                FusionKind::Reduction
            }
            Kind::Matmul => FusionKind::Matmul,
            Kind::Attention(_) => {
                domain.rows =
                    MaskedRow::element_types(&core[node.args[0]].ty, &core[node.args[1]].ty)[0].shape.elements();
                FusionKind::Matmul
            }
            Kind::Concat(_) if node.args.len() > MAX_PIECES => FusionKind::Opaque,
            Kind::Fill(..) | Kind::Iota(..) | Kind::View(_) | Kind::Map(_) => FusionKind::Elementwise,
            Kind::Gather(_) | Kind::Concat(_) | Kind::Assert(_) => FusionKind::Elementwise,
            _ => FusionKind::Opaque,
        };
        if kind == FusionKind::Elementwise {
            lowering.compute(id, &node.ty.shape.indices());
        } else {
            for &arg in &node.args {
                lowering.read(arg, &core[arg].ty.shape.indices());
            }
        }

        let pointwise = matches!(kind, FusionKind::Elementwise | FusionKind::Reduction);
        let access = |(read, index, _): &(NodeId, Vec<Size>, bool)| {
            let shape = &core[*read].ty.shape;
            let shift =
                (kind == FusionKind::Elementwise && *shape == node.ty.shape).then(|| shift(shape, index)).flatten();
            Access { node: *read, offset: pointwise.then(|| shape.flatten(index)), shift }
        };
        let member = Member {
            node: id,
            level,
            order,
            is_transposed: false,
            spelled_out: as_map,
            faults: !lowering.blamed.is_empty(),
            accesses: lowering.sites.iter().map(access).collect(),
        };
        let accesses = member.placed(core, &domain).1.collect();
        Fusion { kind, domain, members: vec![member], values: lowering.body.iter().count(), accesses }
    }

    /// Makes `part`, one of the results of the fusion's node, a member.
    pub(super) fn adopt(&mut self, core: &Core, part: NodeId) {
        let order = (0..core[part].ty.shape.len()).collect();
        self.members.push(Member {
            node: part,
            level: Level::Row,
            order,
            is_transposed: false,
            spelled_out: false,
            faults: false,
            accesses: Vec::new(),
        });
    }

    /// The member that computes `node`.
    pub fn member(&self, node: NodeId) -> Option<&Member> {
        self.members.binary_search_by_key(&node, |member| member.node).ok().map(|at| &self.members[at])
    }

    /// The nodes that the fusion reads from memory, each once.
    pub fn inputs(&self) -> Vec<NodeId> {
        let mut nodes: Vec<_> = self.accesses.iter().map(|access| access.node).collect();
        nodes.dedup();
        nodes.retain(|&node| self.member(node).is_none());
        nodes
    }

    /// Whether the columns are walked again after a reduction has finished, so that one block must see a whole row.
    pub fn is_chained(&self, core: &Core) -> bool {
        self.after_reductions(core).any(|member| member.level == Level::Element)
    }

    /// The members that cannot start until a reduction of the fusion has finished.
    pub fn after_reductions(&self, core: &Core) -> impl Iterator<Item = &Member> {
        let mut late = BTreeSet::new();
        self.members.iter().filter(move |member| {
            let waits = member.accesses.iter().any(|access| late.contains(&access.node));
            if waits || member.reduces(core) {
                late.insert(member.node);
            }
            waits
        })
    }

    /// The reductions that gather over all the rows.
    pub fn column_reductions(&self, core: &Core) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| member.is_transposed && member.reduces(core))
    }
}

impl Inputs for Fusion {
    fn has_input(&self, node: NodeId) -> bool {
        let first = self.accesses.range(Access { node, offset: None, shift: None }..).next();
        first.is_some_and(|access| access.node == node) && self.member(node).is_none()
    }
}
