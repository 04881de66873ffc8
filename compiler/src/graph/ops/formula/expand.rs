//! From a formula's tree to tensors.
//!
//! Every value is a tensor over the whole [`Scope`], so that it fuses as one map. Only a reduction has a scope of its
//! own, without the indices that it does not use, so it is not computed again for each value of those.

use super::Names;
use super::read::ends;
use super::syntax::{Binder, Expr, Formula, Kind, Mistake, NOT_AN_INDEX, Outcome};
use crate::dtype::DType::{self, Bool, F32, I64, U64};
use crate::error::{Error, suggest};
use crate::graph::expand::{common_dtype, without};
use crate::graph::ops::{activation, elementwise};
use crate::graph::param::{Form, Param};
use crate::graph::{Graph, Op, Tensor};
use crate::ir::View;
use crate::scalar::{Number, Reducer};
use crate::size::{Shape, Size};

/// Heavier arithmetic on indices is done on tensors, where it cannot multiply out.
const MAX_WEIGHT: usize = 64;

/// The activations that treat each element alone.
const ACTIVATIONS: [&str; 6] = ["Relu", "Sigmoid", "Silu", "Softplus", "Gelu", "GeluTanh"];

/// What holds throughout a formula.
pub struct Context<'a, 'g> {
    pub g: &'g Graph,
    pub tensors: &'a Names<Tensor<'g>>,
    sizes: &'a Names<Size>,
    /// The dtype that floats are computed in. Integers are computed in `I64`.
    real: DType,
}

/// Where an expression is evaluated.
#[derive(Clone, Default)]
pub struct Scope<'a, 'g> {
    /// The indices, one for each axis of `shape`.
    pub indices: Vec<&'a str>,
    pub shape: Shape,
    /// In a branch, where it is taken.
    pub guard: Option<Tensor<'g>>,
    /// Polynomials that are at least 0 there.
    pub facts: Vec<Size>,
}

/// The value of an expression.
#[derive(Clone)]
pub struct Term<'g> {
    /// It is `Bool`, `I64` or real, in the shape of the scope.
    pub tensor: Tensor<'g>,
    /// The same as a polynomial of the indices, if it is one.
    pub index: Option<Size>,
    /// Of a condition: polynomials that are at least 0 where it is false, and where it is true.
    facts: [Vec<Size>; 2],
}

impl<'g> From<Tensor<'g>> for Term<'g> {
    fn from(tensor: Tensor<'g>) -> Term<'g> {
        Term { tensor, index: None, facts: Default::default() }
    }
}

pub fn formula<'a, 'g>(
    g: &'g Graph,
    formula: &Formula<'a>,
    dtype: Option<DType>,
    tensors: &'a Names<Tensor<'g>>,
    sizes: &'a Names<Size>,
) -> Outcome<'a, Tensor<'g>> {
    let used = formula.free_names().into_iter().filter_map(|name| Some((name, *tensors.get(name)?)));
    let floats: Vec<_> = used.filter(|(_, tensor)| tensor.dtype().is_float()).collect();
    let float = match dtype.filter(|dtype| dtype.is_float()) {
        Some(dtype) => dtype,
        None => floats.iter().try_fold(F32, |_, &(name, tensor)| {
            common_dtype(&[floats[0].1, tensor]).map_err(|error| Mistake(name, error))
        })?,
    };
    let context = Context { g, tensors, sizes, real: float.computed_as() };
    let (scope, margins) = context.enter(Scope::default(), &Scope::default(), &formula.indices, &formula.value)?;
    if let Some(&(name, _)) = margins.first() {
        let help = "a tensor is a rectangle; fill the rest with a condition";
        return Err(Mistake::new(name, format!("the range of {name} cannot depend on another index"), help));
    }
    let value = context.term(&formula.value, &scope)?.tensor;
    Ok(value.cast(dtype.unwrap_or(if value.dtype().is_float() { float } else { value.dtype() })))
}

impl<'a, 'g> Context<'a, 'g> {
    pub fn term(&self, expr: &Expr<'a>, scope: &Scope<'a, 'g>) -> Outcome<'a, Term<'g>> {
        let Expr { word, args, .. } = expr;
        match &expr.kind {
            Kind::Number(Number::Int(whole)) => Ok(self.polynomial(Size::from(*whole as i64), scope)),
            Kind::Number(number) => Ok(self.g.full(self.real, scope.shape.clone(), *number).into()),
            Kind::Name => match (scope.indices.iter().position(|index| index == word), self.sizes.get(*word)) {
                (Some(axis), _) => Ok(self.polynomial(scope.shape.indices().swap_remove(axis), scope)),
                (None, Some(size)) if !self.tensors.contains_key(*word) => Ok(self.polynomial(size.clone(), scope)),
                _ => self.read(expr, scope),
            },
            Kind::Read => self.read(expr, scope),
            Kind::Reduce(reducer, binders) => self.reduction(expr, *reducer, binders, scope).map(Term::from),
            Kind::Call => match (*word, &args[..]) {
                ("if" | "where", [condition, yes, no]) => {
                    let condition = self.condition(condition, scope)?;
                    let yes = self.term(yes, &scope.given(&condition, true))?;
                    let no = self.term(no, &scope.given(&condition, false))?;
                    let dtype = if yes.tensor.dtype() == no.tensor.dtype() {
                        yes.tensor.dtype()
                    } else {
                        self.common([&yes, &no])
                    };
                    Ok(condition.tensor.select(yes.tensor.cast(dtype), no.tensor.cast(dtype)).into())
                }
                ("and" | "or", [a, b]) => {
                    // The second is a branch: it matters only where the first does not decide.
                    let both = *word == "and";
                    let a = self.condition(a, scope)?;
                    let b = self.condition(b, &scope.given(&a, both))?;
                    let mut joined = Term::from(if both { a.tensor & b.tensor } else { a.tensor | b.tensor });
                    joined.facts[usize::from(both)] = [a, b].map(|it| it.facts[usize::from(both)].clone()).concat();
                    Ok(joined)
                }
                ("not", [a]) => {
                    let Term { tensor, facts: [no, yes], .. } = self.condition(a, scope)?;
                    Ok(Term { tensor: !tensor, index: None, facts: [yes, no] })
                }
                ("size", [x, axis]) if matches!(x.kind, Kind::Name) => {
                    let shape = self.tensor(x, scope)?.extents();
                    let axis = self.term(axis, scope)?.index.and_then(|axis| axis.as_constant());
                    let axis =
                        axis.ok_or_else(|| Mistake::new(word, "an axis must be a number", "write size(x, 0)"))?;
                    let axis = crate::graph::Axis(axis).of(&shape).map_err(|error| Mistake(word, error))?;
                    Ok(self.polynomial(shape[axis].clone(), scope))
                }
                ("if" | "where" | "size", _) => {
                    let usage = if *word == "size" { "x, axis" } else { "condition, a, b" };
                    Err(Mistake::new(word, format!("{word} cannot take these"), format!("write {word}({usage})")))
                }
                _ => {
                    let args = args.iter().map(|arg| self.term(arg, scope)).collect::<Outcome<'a, Vec<_>>>()?;
                    match self.index_arithmetic(word, &args, scope)? {
                        Some(index) => Ok(self.polynomial(index, scope)),
                        None => self.call(word, &args),
                    }
                }
            },
        }
    }

    fn polynomial(&self, index: Size, scope: &Scope<'a, 'g>) -> Term<'g> {
        let tensor = match index.as_constant() {
            Some(whole) => self.g.full(I64, scope.shape.clone(), whole),
            None => self.g.iota(&scope.shape, |_| index.clone()),
        };
        Term { index: Some(index), ..tensor.into() }
    }

    fn condition(&self, expr: &Expr<'a>, scope: &Scope<'a, 'g>) -> Outcome<'a, Term<'g>> {
        let term = Some(self.term(expr, scope)?).filter(|term| term.tensor.dtype() == Bool);
        term.ok_or_else(|| {
            Mistake::new(expr.word, "a condition must be true or false", "compare it, as in `x[i] != 0`")
        })
    }

    /// The result of `function` as a polynomial, if it is one.
    fn index_arithmetic(
        &self,
        function: &'a str,
        args: &[Term<'g>],
        scope: &Scope<'a, 'g>,
    ) -> Outcome<'a, Option<Size>> {
        let Some(args) = args.iter().map(|arg| arg.index.as_ref()).collect::<Option<Vec<_>>>() else { return Ok(None) };
        let index = match (function, &args[..]) {
            ("-", &[a]) => -a.clone(),
            ("abs", &[a]) => a.maximum(&-a.clone()),
            ("+", &[a, b]) => a + b,
            ("-", &[a, b]) => a - b,
            ("*", &[a, b]) => a * b,
            ("^" | "**", &[a, b]) if *b == 2 => a * a,
            ("minimum", &[a, b]) => a.minimum(b),
            ("maximum", &[a, b]) => a.maximum(b),
            ("clip", &[a, low, high]) => a.maximum(low).minimum(high),
            ("//" | "%", &[a, b]) if b.vars().is_empty() && b.is_nonnegative() => {
                let zero = || Mistake::new(function, format!("cannot divide by {b}"), "the divisor must not be 0");
                self.demand(b - 1, scope, zero)?;
                if function == "%" { a.modulo(b) } else { a.floor_div(b) }
            }
            _ => return Ok(None),
        };
        if index.is_overflowed() {
            return Err(Mistake::new(function, "this does not fit in 63 bits", "write a factor as a float, as in 2.0"));
        }
        Ok(Some(index).filter(|index| index.weight() <= MAX_WEIGHT))
    }

    /// The dtype in which `terms` meet as numbers.
    fn common<'t>(&self, terms: impl IntoIterator<Item = &'t Term<'g>>) -> DType
    where
        'g: 't,
    {
        if terms.into_iter().any(|term| term.tensor.dtype().is_float()) { self.real } else { I64 }
    }

    fn call(&self, function: &'a str, terms: &[Term<'g>]) -> Outcome<'a, Term<'g>> {
        const ON_INTEGERS: &[&str] = &[
            "+", "-", "*", "//", "%", "==", "!=", "<", "<=", ">", ">=", "delta", "int", "abs", "sign", "square",
            "minimum", "maximum", "clip",
        ];
        let dtype = if ON_INTEGERS.contains(&function) { self.common(terms) } else { self.real };
        let args: Vec<_> = terms.iter().map(|term| term.tensor.cast(dtype)).collect();
        let tensor = match (function, &args[..]) {
            ("-", &[a]) => -a,
            ("int", &[a]) => a.cast(I64),
            ("+", &[a, b]) => a + b,
            ("-", &[a, b]) => a - b,
            ("*", &[a, b]) => a * b,
            ("/", &[a, b]) => a / b,
            ("%", &[a, b]) => a % b,
            ("//", &[a, b]) => a.floor_div(b),
            ("^" | "**", &[a, b]) => a.pow(b),
            ("delta", &[a, b]) => a.eq(b).cast(self.real),
            ("==", &[a, b]) => a.eq(b),
            ("!=", &[a, b]) => a.ne(b),
            ("<", &[a, b]) => a.lt(b),
            ("<=", &[a, b]) => a.le(b),
            (">", &[a, b]) => a.gt(b),
            (">=", &[a, b]) => a.ge(b),
            _ => self.operation(function, args)?,
        };
        let facts = match terms {
            [Term { index: Some(a), .. }, Term { index: Some(b), .. }] => facts(function, a - b),
            _ => Default::default(),
        };
        Ok(Term { tensor, index: None, facts })
    }

    /// An elementwise operation of the graph's, by its name in Rust.
    fn operation(&self, function: &'a str, args: Vec<Tensor<'g>>) -> Outcome<'a, Tensor<'g>> {
        let activations = activation::FAMILY.iter().filter(|op| ACTIVATIONS.contains(&op.name));
        let on_tensors = |op: &&Op| (op.fields)().iter().all(|field| field.form == Form::Tensor);
        let known: Vec<_> = elementwise::FAMILY.iter().chain(activations).copied().filter(on_tensors).collect();
        let names: Vec<_> = known.iter().map(|op| op.snake_name()).collect();
        let count = match names.iter().position(|name| name == function) {
            Some(at) if (known[at].fields)().len() == args.len() => {
                let args = args.into_iter().map(|arg| arg.into_value(self.g)).collect();
                return Ok(self.g.apply(known[at], args, None).pop().unwrap_or(self.g.placeholder()));
            }
            Some(at) => (known[at].fields)().len(),
            None if function == "int" => 1,
            None if function == "delta" => 2,
            None => {
                let help = match self.tensors.contains_key(function) {
                    true => Some("subscripts go in square brackets".into()),
                    false => suggest(function, names.iter().map(String::as_str).chain(["sum", "delta", "size"])),
                };
                return Err(Mistake(
                    function,
                    Error { help, ..Error::new(format!("there is no function called {function}")) },
                ));
            }
        };
        Err(Mistake(function, Error::new(format!("{function} takes {count} argument(s), not {}", args.len()))))
    }

    fn reduction(
        &self,
        expr: &Expr<'a>,
        reducer: Reducer,
        binders: &[Binder<'a>],
        outer: &Scope<'a, 'g>,
    ) -> Outcome<'a, Tensor<'g>> {
        let free = expr.free_names();
        let all = Vec::from_iter(0..outer.indices.len());
        let unused: Vec<_> = all.iter().copied().filter(|&axis| !free.contains(&outer.indices[axis])).collect();
        let kept = without(&all, &unused);
        let around =
            Scope { indices: without(&outer.indices, &unused), shape: outer.shape.select(&kept), ..Scope::default() };
        let (mut inner, margins) = self.enter(around, outer, binders, &expr.args[0])?;

        // The branch is taken if it is for any value of the indices that are left out.
        let guard = outer.guard.map(|guard| guard.reduce(Reducer::Max, &unused, false));
        inner.guard = guard.map(|it| it.view(View::new(inner.shape.clone(), |index| index[..kept.len()].to_vec())));
        let mut moved = vec![Size::ZERO; all.len()];
        kept.iter().zip(inner.shape.indices()).for_each(|(&axis, index)| moved[axis] = index);
        let facts = outer.facts.iter().filter(|fact| fact.vars().iter().all(|var| kept.contains(&var.index())));
        inner.facts = facts.map(|fact| fact.at(&moved)).collect();

        let mut in_range = Vec::new();
        for (_, margin) in margins {
            let holds = self.call(">=", &[margin, Size::ZERO].map(|side| self.polynomial(side, &inner)))?;
            inner = inner.given(&holds, true);
            in_range.push(holds.tensor);
        }

        let term = self.term(&expr.args[0], &inner)?;
        let adds = matches!(reducer, Reducer::Sum | Reducer::Prod);
        let value = if adds { term.tensor.cast(self.common([&term])) } else { term.tensor };
        let identity = reducer.identity(value.dtype()).number();
        let value = in_range.into_iter().fold(value, |value, holds| holds.select(value, identity));
        let reduced = value.reduce(reducer, &Vec::from_iter(kept.len()..inner.indices.len()), false);
        Ok(reduced.view(View::new(outer.shape.clone(), |index| without(&index, &unused))))
    }

    /// `scope` with new indices for `body`, which is written in `outer`.
    ///
    /// An index whose range depends on others gets the longest. It comes with a polynomial that is at least 0 within
    /// its true range.
    fn enter(
        &self,
        mut scope: Scope<'a, 'g>,
        outer: &Scope<'a, 'g>,
        binders: &[Binder<'a>],
        body: &Expr<'a>,
    ) -> Outcome<'a, (Scope<'a, 'g>, Vec<(&'a str, Size)>)> {
        let mut limits = Vec::new();
        for &Binder { name, ref extent, inclusive } in binders {
            if outer.indices.contains(&name) || scope.indices.contains(&name) {
                return Err(Mistake::new(name, format!("{name} is an index already"), NOT_AN_INDEX));
            }
            let axis = scope.indices.len();
            let extent = match extent {
                None => self.infer(name, body)?,
                Some(extent) => {
                    let message = format!("the range of {name} must be a size, or a sum of sizes and indices");
                    let wrong = || Mistake::new(extent.word, &message, "for any other range, use a condition");
                    let limit = self.term(extent, &scope)?.index.ok_or_else(wrong)? + i64::from(inclusive);
                    let (_, most) = ends(&limit, &scope.shape).ok_or_else(wrong)?;
                    limits.extend((limit != most).then_some((name, axis, limit)));
                    most.maximum(&Size::ZERO)
                }
            };
            scope.indices.push(name);
            scope.shape = scope.shape.iter().chain([&extent]).collect();
            self.g.require_shape(&scope.shape).map_err(|error| Mistake(name, error))?;
        }
        let index = scope.shape.indices();
        let margins = limits.into_iter().map(|(name, axis, limit)| (name, limit - 1 - &index[axis])).collect();
        Ok((scope, margins))
    }

    /// The tensor that `expr` names.
    pub fn tensor(&self, expr: &Expr<'a>, scope: &Scope<'a, 'g>) -> Outcome<'a, Tensor<'g>> {
        let name = expr.word;
        if scope.indices.contains(&name) {
            return Err(Mistake::new(name, format!("{name} is an index here, not a tensor"), "rename the index"));
        }
        self.tensors.get(name).copied().ok_or_else(|| {
            let known = self.tensors.keys().chain(self.sizes.keys()).map(String::as_str);
            let help = match expr.kind {
                Kind::Name => format!("an index must be on the left, or summed as in sum({name}, ..)"),
                _ => suggest(name, known).unwrap_or_else(|| "a formula reads the tensors that it is given".into()),
            };
            Mistake::new(name, format!("there is no tensor, size or index called {name:?}"), help)
        })
    }

    /// An element that `expr` has read, in the dtype that it is computed in.
    pub fn held(&self, expr: &Expr<'a>, element: Tensor<'g>) -> Outcome<'a, Term<'g>> {
        let dtype = match element.dtype() {
            U64 => return Err(Mistake::new(expr.word, "a formula cannot read U64", "`cast` it to I64 or F64")),
            Bool => Bool,
            dtype if dtype.is_float() => self.real,
            _ => I64,
        };
        Ok(element.cast(dtype).into())
    }
}

impl<'a, 'g> Scope<'a, 'g> {
    /// The branch in which `condition` is `truth`.
    fn given(&self, condition: &Term<'g>, truth: bool) -> Scope<'a, 'g> {
        let taken = if truth { condition.tensor } else { !condition.tensor };
        let facts = [&self.facts[..], &condition.facts[usize::from(truth)]].concat();
        Scope { guard: Some(self.guard.map_or(taken, |guard| guard & taken)), facts, ..self.clone() }
    }
}

/// What is at least 0 where a comparison is false, and where it is true. `excess` is its left side less its right.
fn facts(comparison: &str, excess: Size) -> [Vec<Size>; 2] {
    let signs = [-excess.clone(), excess];
    let [at_most, at_least] = signs.clone().map(|size| vec![size]);
    let [less, greater] = signs.clone().map(|size| vec![size - 1]);
    let unequal = signs.iter().filter(|size| size.is_nonnegative()).map(|size| size - 1).collect();
    match comparison {
        "<" => [at_least, less],
        "<=" => [greater, at_most],
        ">" => [at_most, greater],
        ">=" => [less, at_least],
        "==" => [unequal, signs.into()],
        "!=" => [signs.into(), unequal],
        _ => Default::default(),
    }
}
