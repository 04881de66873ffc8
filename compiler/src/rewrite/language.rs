//! Core nodes as egg's terms, and what is known of each class.

use std::mem::{Discriminant, discriminant};

use egg::{Analysis, DidMerge, FromOp, Id, Language};

use super::cost_analysis::{CostAnalysis, CostInfo, price};
use crate::cost::Costs;
use crate::ir::{Kind, OriginId, Type};
use crate::scalar::{Func, Scalar};

pub type EGraph = egg::EGraph<Term, Typing>;

/// A core node whose arguments are classes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Term {
    pub kind: Kind,
    pub args: Vec<Id>,
}

impl Term {
    pub fn new(kind: &Kind, args: impl Iterator<Item = Id>) -> Term {
        Term { kind: kind.clone(), args: args.collect() }
    }

    /// The seconds that it takes to compute `class` by this term, its arguments aside.
    pub fn price(&self, egraph: &EGraph, class: Id, costs: Costs<'_>) -> f64 {
        let args = self.cost_infos(egraph);
        price(
            &self.kind,
            &egraph.analysis.cost_analysis.cost_info(&self.kind, &egraph[class].data.ty, &args),
            &args,
            costs,
        )
    }

    fn cost_infos(&self, egraph: &EGraph) -> Vec<CostInfo> {
        self.args.iter().map(|&arg| egraph[arg].data.cost_info).collect()
    }

    /// The term's type, or `None` if it is not legal.
    pub fn ty(&self, egraph: &EGraph) -> Option<Type> {
        self.kind.result(&self.args.iter().map(|&arg| &egraph[arg].data.ty).collect::<Vec<_>>()).ok()
    }
}

impl Language for Term {
    type Discriminant = (Discriminant<Kind>, Option<Func>);

    fn discriminant(&self) -> Self::Discriminant {
        (discriminant(&self.kind), if let Kind::Map(func) = self.kind { Some(func) } else { None })
    }

    fn matches(&self, other: &Term) -> bool {
        self.kind == other.kind && self.args.len() == other.args.len()
    }

    fn children(&self) -> &[Id] {
        &self.args
    }

    fn children_mut(&mut self) -> &mut [Id] {
        &mut self.args
    }
}

/// Patterns can name the kinds that have no parameters: the plain functions.
impl FromOp for Term {
    type Error = String;

    fn from_op(op: &str, args: Vec<Id>) -> Result<Term, String> {
        let func = Func::PLAIN.iter().find(|func| func.name() == op && func.arity() == args.len());
        func.map(|&func| Term { kind: Kind::Map(func), args }).ok_or_else(|| format!("no node is called `{op}`"))
    }
}

/// What holds of every term in a class.
#[derive(Clone, Debug)]
pub struct Facts {
    pub ty: Type,
    /// The value of every element, if they are all one constant.
    pub fill: Option<Scalar>,
    /// The earliest of the user's operations that computes it.
    pub origin: OriginId,
    /// The cost information of its first term.
    pub cost_info: CostInfo,
    /// When that term was added.
    age: Id,
}

/// The analysis that keeps the [`Facts`].
#[derive(Debug)]
pub struct Typing {
    /// The origin that new classes get.
    pub origin: OriginId,
    cost_analysis: CostAnalysis,
}

impl Typing {
    pub fn new(cost_analysis: CostAnalysis) -> Typing {
        Typing { origin: OriginId::new(0), cost_analysis }
    }
}

impl Analysis<Term> for Typing {
    type Data = Facts;

    fn make(egraph: &mut EGraph, term: &Term, age: Id) -> Facts {
        let fill = if let Kind::Fill(value, _) = term.kind { Some(value) } else { None };
        let ty = term.ty(egraph).expect("only legal terms are added");
        let cost_info = egraph.analysis.cost_analysis.cost_info(&term.kind, &ty, &term.cost_infos(egraph));
        Facts { ty, fill, origin: egraph.analysis.origin, cost_info, age }
    }

    /// A class's facts are settled when it is made, and do not follow those of its arguments.
    fn remake(egraph: &mut EGraph, _: &Term, class: Id) -> Facts {
        egraph[class].data.clone()
    }

    fn merge(&mut self, kept: &mut Facts, gone: Facts) -> DidMerge {
        kept.fill = kept.fill.or(gone.fill);
        kept.origin = kept.origin.min(gone.origin);
        if gone.age < kept.age {
            kept.cost_info = gone.cost_info;
            kept.age = gone.age;
        }
        DidMerge(false, false)
    }
}
