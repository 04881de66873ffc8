//! The ways to write a rule.
//!
//! An identity looks at a term or two, and runs inside the e-graph: it is a pair of patterns, or a function. A wide rule
//! looks at a stretch of the [`Rewriter`]'s graph of any length, and either proposes another form of it or replaces it
//! outright.

use egg::{ENodeOrVar, Id, Language, Pattern, PatternAst, Searcher, Subst, Var};

use super::language::{EGraph, Facts, Term};
use super::rewriter::Rewriter;
use crate::dtype::DType;
use crate::ir::{Kind, NodeId, Type};
use crate::scalar::{Func, Scalar};

/// A way to compute a class: a tree of new nodes over classes that exist.
#[derive(Clone, Debug)]
pub enum Form {
    Class(Id),
    Node(Kind, Vec<Form>),
}

/// A form, once it is in the e-graph.
pub struct Added {
    pub class: Id,
    /// Its top node, unless it is only a class that existed.
    pub term: Option<Term>,
}

impl Form {
    pub fn node<T: Into<Form>>(kind: Kind, args: impl IntoIterator<Item = T>) -> Form {
        Form::Node(kind, args.into_iter().map(Into::into).collect())
    }

    pub fn fill(value: Scalar, ty: &Type) -> Form {
        Form::Node(Kind::Fill(value, ty.shape.clone()), Vec::new())
    }

    /// Adds the form to the e-graph, unless it is not legal.
    fn add(&self, egraph: &mut EGraph) -> Option<Added> {
        match self {
            Form::Class(class) => Some(Added { class: *class, term: None }),
            Form::Node(kind, args) => {
                let args = args.iter().map(|arg| Some(arg.add(egraph)?.class)).collect::<Option<_>>()?;
                let term = Term { kind: kind.clone(), args };
                term.ty(egraph).map(|_| Added { class: egraph.add(term.clone()), term: Some(term) })
            }
        }
    }
}

impl From<Id> for Form {
    fn from(class: Id) -> Form {
        Form::Class(class)
    }
}

/// A class and an equal form.
pub struct Match {
    pub class: Id,
    form: Form,
}

impl Match {
    /// Adds the form, if it is legal and of the class's type.
    pub fn build(&self, egraph: &mut EGraph) -> Option<Added> {
        egraph.analysis.origin = egraph[self.class].data.origin;
        self.form.add(egraph).filter(|added| egraph[added.class].data.ty == egraph[self.class].data.ty)
    }
}

/// One term of one class, as a rule written as a function sees it.
#[derive(Clone, Copy)]
pub struct Site<'a> {
    pub egraph: &'a EGraph,
    pub kind: &'a Kind,
    pub args: &'a [Id],
    pub ty: &'a Type,
}

impl<'a> Site<'a> {
    /// What is known of the argument at `position`.
    pub fn arg(&self, position: usize) -> &'a Facts {
        &self.egraph[self.args[position]].data
    }

    /// The first answer that `pick` gives for a term of the argument at `position`.
    pub fn find<T>(&self, position: usize, mut pick: impl FnMut(&'a Kind, &'a [Id]) -> Option<T>) -> Option<T> {
        self.egraph[self.args[position]].nodes.iter().find_map(|term| pick(&term.kind, &term.args))
    }
}

type Proposer = fn(&mut Rewriter<'_>, NodeId) -> Option<()>;
type Replacer = fn(&mut Rewriter<'_>, NodeId) -> Option<NodeId>;

enum Body {
    Proposal(Proposer),
    Replacement(Replacer),
    Patterns { from: Vec<Pattern<Term>>, to: PatternAst<Term>, on: fn(DType) -> bool },
    Function(fn(Site<'_>) -> Option<Form>),
}

/// A named equality.
pub struct Rule {
    pub name: &'static str,
    /// Whether it holds for NaN, infinities and signed zeros, and cannot change what overflows.
    pub exact: bool,
    /// Whether it waits until the graph has been differentiated.
    pub is_late: bool,
    body: Body,
}

/// The rule that `from` equals `to`, for every dtype.
///
/// A variable named by a number, as in `?1`, stands for that constant. The operands of a commutative function match
/// in either order.
pub fn rule(name: &'static str, from: &str, to: &str) -> Rule {
    let parse = |text: &str| text.parse::<PatternAst<Term>>().expect("the rules' patterns are well formed");
    let body = Body::Patterns { from: commuted(parse(from)), to: parse(to), on: |_| true };
    Rule { name, exact: true, is_late: false, body }
}

/// The rule that a term equals whatever `function` returns for it.
pub fn function(name: &'static str, function: fn(Site<'_>) -> Option<Form>) -> Rule {
    Rule { name, exact: true, is_late: false, body: Body::Function(function) }
}

/// The rule that calls `propose` for each node, to offer the extractor other forms.
pub fn proposal(name: &'static str, propose: Proposer) -> Rule {
    Rule { name, exact: true, is_late: false, body: Body::Proposal(propose) }
}

/// The rule that a node gives way to whatever `replace` returns for it. It cannot ask who uses a node.
pub fn replacement(name: &'static str, replace: Replacer) -> Rule {
    Rule { name, exact: true, is_late: false, body: Body::Replacement(replace) }
}

impl Rule {
    pub fn proposer(&self) -> Option<Proposer> {
        if let Body::Proposal(propose) = self.body { Some(propose) } else { None }
    }

    pub fn replacer(&self) -> Option<Replacer> {
        if let Body::Replacement(replace) = self.body { Some(replace) } else { None }
    }

    /// Limits a rule written as patterns to results of some dtypes.
    pub fn on(mut self, dtypes: fn(DType) -> bool) -> Rule {
        if let Body::Patterns { on, .. } = &mut self.body {
            *on = dtypes;
        }
        self
    }

    /// Puts the rule on the list that `strict` turns off.
    pub fn inexact(self) -> Rule {
        Rule { exact: false, ..self }
    }

    /// Holds the rule back until the graph has been differentiated, as the gradient of its form would be less accurate.
    pub fn late(self) -> Rule {
        Rule { is_late: true, ..self }
    }

    pub fn search(&self, egraph: &EGraph) -> Vec<Match> {
        let mut matches = Vec::new();
        match &self.body {
            Body::Proposal(_) | Body::Replacement(_) => {}
            Body::Function(function) => {
                for class in egraph.classes() {
                    let sites = class.nodes.iter().map(|term| Site {
                        egraph,
                        kind: &term.kind,
                        args: &term.args,
                        ty: &class.data.ty,
                    });
                    matches.extend(sites.filter_map(function).map(|form| Match { class: class.id, form }));
                }
            }
            Body::Patterns { from, to, on } => {
                for pattern in from {
                    let constants: Vec<_> =
                        pattern.vars().into_iter().filter_map(|var| Some((var, number(var)?))).collect();
                    for found in pattern.search(egraph) {
                        let ty = &egraph[found.eclass].data.ty;
                        let holds =
                            |subst: &&Subst| constants.iter().all(|&(var, value)| is(&egraph[subst[var]].data, value));
                        let forms = found.substs.iter().filter(|_| on(ty.dtype)).filter(holds);
                        matches.extend(
                            forms.map(|subst| Match {
                                class: found.eclass,
                                form: instantiate(to, to.root(), subst, ty),
                            }),
                        );
                    }
                }
            }
        }
        matches
    }
}

fn number(var: Var) -> Option<f64> {
    var.to_string()[1..].parse().ok()
}

fn is(facts: &Facts, value: f64) -> bool {
    let constant = Scalar::new(facts.ty.dtype, value);
    facts.fill == Some(constant) && constant.number().to_f64() == value
}

fn instantiate(pattern: &PatternAst<Term>, at: Id, subst: &Subst, ty: &Type) -> Form {
    match &pattern[at] {
        ENodeOrVar::ENode(term) => {
            Form::node(term.kind.clone(), term.args.iter().map(|&arg| instantiate(pattern, arg, subst, ty)))
        }
        ENodeOrVar::Var(var) => {
            number(*var).map_or_else(|| subst[*var].into(), |value| Form::fill(Scalar::new(ty.dtype, value), ty))
        }
    }
}

/// `pattern` with the operands of its commutative functions in every order.
fn commuted(pattern: PatternAst<Term>) -> Vec<Pattern<Term>> {
    use Func::*;
    let mut spellings = vec![pattern.clone()];
    for (at, node) in pattern.items() {
        if matches!(
            node,
            ENodeOrVar::ENode(Term { kind: Kind::Map(Add | Mul | Min | Max | And | Or | Xor | Eq | Ne), .. })
        ) {
            let mut swapped = spellings.clone();
            swapped.iter_mut().for_each(|spelling| spelling[at].children_mut().swap(0, 1));
            spellings.extend(swapped);
        }
    }
    spellings.into_iter().map(Pattern::new).collect()
}
