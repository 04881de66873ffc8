//! What the steps of a random graph are written with: choices, sizes, and tensors old and new.

use std::cell::{Cell, RefCell};

use symfuse::prelude::*;
use symfuse::{Operand, Shape, Size};

use crate::generator::magnitudes;
use crate::generator::recipe::Tape;
use crate::generator::steps::{self, Family};

/// A step is dropped if it needs a larger tensor than this.
const MAX_SOURCE_BYTES: u64 = 1 << 28;

const SHORT: &[usize] = &[2, 3, 4, 5, 6, 7, 8, 8, 12, 1];
/// Around the edges of vectors, warps and tiles.
const MIDDLING: &[usize] = &[16, 9, 15, 17, 24, 31, 32, 33, 40, 48, 63, 64, 65, 72, 96, 127, 128, 129, 136];
const LONG: &[usize] = &[256, 200, 255, 257, 264, 513, 520, 1024, 1027, 2048, 4099, 8192, 8193, 20_000, 70_001];

const AWKWARD: [f64; 5] = [f64::INFINITY, f64::NEG_INFINITY, f64::NAN, 0.0, -0.0];

pub struct Maker<'g> {
    pub g: &'g Graph,
    tape: Cell<&'g Tape>,
    /// The float and the integer that a step turns to when it needs one.
    pub float: DType,
    pub integer: DType,
    /// A graph has few families of steps and few extents, so that like things meet.
    families: Vec<Family>,
    extents: Vec<Dim<'g>>,
    /// An extent with a large hint, whose square about fits the budget.
    large: Dim<'g>,
    sizes: Sizes,
    budget: usize,
    options: Options,
    tuning: u64,
    /// Whether the data holds infinities, NaNs and zeros.
    awkward: bool,
    /// Whether each float tensor has a magnitude and an offset of its own. Otherwise all are standard normal.
    scaled: bool,
    /// The results so far, and whether each is used.
    pool: RefCell<Vec<(Tensor<'g>, bool)>>,
    /// The float sources.
    pub sources: RefCell<Vec<Tensor<'g>>>,
    names: Cell<usize>,
    /// How many steps are open around this one.
    depth: Cell<usize>,
}

impl<'g> Maker<'g> {
    /// Chooses what holds for the whole graph, and its first tensor.
    pub fn new(g: &'g Graph, tape: &'g Tape, elements: usize) -> Maker<'g> {
        let mut m = Maker {
            g,
            tape: Cell::new(tape.rewound()),
            float: F32,
            integer: I32,
            families: Vec::new(),
            extents: Vec::new(),
            large: g.dim(1),
            sizes: Sizes::new(),
            budget: 0,
            options: Options::default(),
            tuning: 0,
            awkward: false,
            scaled: false,
            pool: RefCell::default(),
            sources: RefCell::default(),
            names: Cell::new(0),
            depth: Cell::new(0),
        };
        m.float = m.pick([F32, F32, F32, F64, F64, F16, BF16]);
        m.integer = m.pick([I32, I32, I32, I64, I64, I16, I8, U8, U16, U32, U64]);
        m.budget = elements >> m.pick([9, 9, 8, 8, 7, 7, 6, 6, 5, 5, 5, 4, 4, 3, 2, 0]);
        m.families = (0..4).map(|_| m.pick(steps::FAMILIES)).collect();
        (0..4).for_each(|at| m.add_extent(at));
        m.large = g.size("large").hint(m.pick([4096, 1 << 14]));
        m.sizes.insert("large".into(), m.pick(MIDDLING).min(m.budget.isqrt().max(8)) as u64);
        m.choose_options();

        let mut shape = Vec::new();
        for _ in 0..m.pick([2, 2, 2, 2, 1, 1, 3, 3, 3, 4, 0]) {
            shape.insert(m.below(shape.len() + 1), m.extent(m.budget / m.count(&shape).max(1)));
        }
        let mut first =
            m.source(m.pick([m.float, m.float, m.float, m.float, m.integer, m.integer, m.integer, Bool]), &shape);
        if m.one_in(16) && first.rank() > 0 {
            // Whatever reads this needs indices of 64 bits.
            m.sizes.insert("far".into(), 100_003);
            first = first.roll(m.axis(first), g.size("far") * g.size("far"));
        }
        m.keep(first);
        m
    }

    fn add_extent(&mut self, at: usize) {
        let choices = self.pick([[SHORT; 3], [SHORT, SHORT, MIDDLING], [MIDDLING; 3], [MIDDLING, LONG, LONG]][at]);
        let value = Some(self.pick(choices)).filter(|&value| value <= self.budget).unwrap_or(self.pick(SHORT));
        let value = if self.one_in(50) { 0 } else { value };
        if !self.one_in(3) {
            return self.extents.push(self.g.dim(value));
        }
        // The hint decides what is rewritten and fused, so a small run can take the path of a large one.
        let (name, hint) = (["p", "q", "m", "n"][at], self.pick([value.max(1) as u64, 64, 2048, 2048, 1 << 13]));
        let (size, (factor, extra)) =
            (self.g.size(name).hint(hint), self.pick([(1, 0), (1, 0), (8, 0), (2, 0), (1, 1)]));
        self.sizes.insert(name.into(), (value.saturating_sub(extra)).div_ceil(factor) as u64);
        self.extents.push(size * factor + extra);
    }

    fn choose_options(&mut self) {
        self.awkward = self.one_in(14);
        self.scaled = !self.awkward && self.below(3) > 0;
        // It may overflow and cancel as it likes, which it has little occasion to near 1.
        self.options.reassociate = !self.scaled && self.flag();
        self.tuning = if self.one_in(4) { 1 + self.below(1000) as u64 } else { 0 };
        self.options.strict = self.one_in(12) | self.awkward;
        self.options.rewrite = !self.one_in(12);
        self.options.fuse = !self.one_in(25);
        self.options.deterministic = self.one_in(5);
        self.options.libraries = !self.one_in(2);
        self.options.architecture = self.one_in(3).then_some(80);
        if self.one_in(12) {
            self.options.pinned = self.sizes.clone();
        }
    }

    /// Adds one step, or says why it cannot be.
    pub fn step(&self, tape: &'g Tape) -> Result<(), String> {
        self.tape.set(tape.rewound());
        let (last, is_output) = (self.pool.borrow().len() - 1, self.one_in(8));
        let x = self.earlier(if self.one_in(5) { self.below(last + 1) } else { last });
        let y = self.any_step(x);
        self.keep(y);
        if is_output {
            self.output(x);
        }
        // A size's constraints are checked only when it is bound.
        let probe = self.g.clone();
        probe.output("probe", probe.zeros(F32, ()));
        let interface = probe.core().map_err(|refusal| refusal.to_string())?.interface;
        let sizes = interface.bind(&self.sizes, &[]).map_err(|refusal| refusal.to_string())?;
        let fits = |bytes: u64| bytes <= MAX_SOURCE_BYTES;
        let is_small = self.elements(y) <= 4 * self.budget
            && y.rank() <= 6
            && interface.sources.iter().all(|source| source.ty.bytes(&sizes).is_some_and(fits));
        is_small.then_some(()).ok_or_else(|| "too large".into())
    }

    /// Makes an output of each result that nothing uses. Returns the options, the sizes and the seed for tuning.
    pub fn finish(self) -> (Options, Sizes, u64) {
        self.pool.take().into_iter().filter(|(_, is_used)| !is_used).for_each(|(x, _)| self.output(x));
        (self.options, self.sizes, self.tuning)
    }

    /// Some step on `x`, mostly of the graph's own families.
    pub fn any_step(&self, x: Tensor<'g>) -> Tensor<'g> {
        let family = if self.one_in(4) { self.pick(steps::FAMILIES) } else { self.pick(&self.families) };
        self.step_of(if self.depth.get() > 2 { steps::UNARY } else { family }, x)
    }

    pub fn step_of(&self, family: Family, x: Tensor<'g>) -> Tensor<'g> {
        self.depth.set(self.depth.get() + 1);
        let y = self.pick(family)(self, x);
        self.depth.set(self.depth.get() - 1);
        y
    }

    /// Whether this step is inside no other, and so may have results of its own.
    pub fn is_outermost(&self) -> bool {
        self.depth.get() <= 1
    }

    /// Offers `x` to later steps. If none takes it, it is an output.
    pub fn keep(&self, x: Tensor<'g>) {
        if self.is_outermost() {
            self.pool.borrow_mut().push((x, false));
        }
    }

    fn earlier(&self, at: usize) -> Tensor<'g> {
        let (x, is_used) = &mut self.pool.borrow_mut()[at];
        *is_used = true;
        *x
    }

    pub fn output(&self, x: Tensor<'g>) {
        self.g.output(self.name("y"), x);
    }

    fn name(&self, letter: &str) -> String {
        format!("{letter}{}", self.names.replace(self.names.get() + 1))
    }
}

/// Choices. The first is always the simplest.
impl Maker<'_> {
    pub fn below(&self, count: usize) -> usize {
        self.tape.get().below(count)
    }

    pub fn between(&self, least: i64, most: i64) -> i64 {
        least + self.below((most - least + 1).max(1) as usize) as i64
    }

    pub fn one_in(&self, count: usize) -> bool {
        self.below(count) == count - 1
    }

    pub fn flag(&self) -> bool {
        self.one_in(2)
    }

    pub fn pick<T: Copy>(&self, all: impl AsRef<[T]>) -> T {
        all.as_ref()[self.below(all.as_ref().len())]
    }

    /// An axis of `x`, which has one.
    pub fn axis(&self, x: Tensor<'_>) -> usize {
        x.rank().saturating_sub(1 + self.below(x.rank()))
    }

    /// At least one axis of `x`.
    pub fn axes(&self, x: Tensor<'_>) -> Vec<usize> {
        let first = self.axis(x);
        (0..x.rank()).filter(|&axis| axis == first || self.one_in(4)).collect()
    }

    pub fn shuffled<T>(&self, items: impl IntoIterator<Item = T>) -> Vec<T> {
        let mut all = Vec::new();
        items.into_iter().for_each(|item| all.insert(self.below(all.len() + 1), item));
        all
    }
}

/// Sizes.
impl<'g> Maker<'g> {
    /// What `size` is in the run.
    pub fn value(&self, size: Dim<'g>) -> i64 {
        Size::from(size).eval(&self.sizes).unwrap_or(0)
    }

    pub fn count(&self, shape: &[Dim<'g>]) -> usize {
        shape.iter().map(|&size| self.value(size).max(0) as usize).fold(1, usize::saturating_mul)
    }

    pub fn elements(&self, x: Tensor<'g>) -> usize {
        self.count(&x.shape())
    }

    /// One of the graph's extents, of at most `most` if it has one.
    pub fn extent(&self, most: usize) -> Dim<'g> {
        let fitting: Vec<_> = self.extents.iter().copied().filter(|&size| self.count(&[size]) <= most).collect();
        if fitting.is_empty() { self.g.dim(most.clamp(1, 2)) } else { self.pick(fitting) }
    }

    /// An extent that is hinted to be in the thousands, so that the compiler looks for cheaper forms.
    pub fn large(&self) -> Dim<'g> {
        self.large
    }

    /// An extent that can multiply so many elements.
    pub fn extent_beside(&self, elements: usize) -> Dim<'g> {
        self.extent(self.budget / elements.max(1))
    }

    /// An extent that can take the place of an axis of `x`, and can make a matrix with that axis.
    pub fn extent_for(&self, x: Tensor<'g>, axis: usize) -> Dim<'g> {
        let mut others = x.shape();
        let own = if axis < others.len() { self.count(&[others.remove(axis)]) } else { 1 };
        self.extent_beside(self.count(&others).max(own))
    }

    /// `x`, with each axis cut to the side of the largest square that fits.
    pub fn squarable(&self, x: Tensor<'g>) -> Tensor<'g> {
        let most = (4 * self.budget).isqrt();
        (0..x.rank()).fold(x, |x, axis| if self.count(&[x.dim(axis)]) > most { x.narrow(axis, 0, most) } else { x })
    }
}

/// Tensors.
impl<'g> Maker<'g> {
    /// A new input, weight, variable or constant.
    pub fn source(&self, dtype: DType, shape: &[Dim<'g>]) -> Tensor<'g> {
        let x = match (self.below(16), Shape::from(shape).eval(&Sizes::new())) {
            (11..=13, _) => self.ranged(self.g.weight(self.name("w"), dtype, shape)),
            (14, _) => self.variable(dtype, shape),
            (15, Some(shape)) if shape.iter().product::<usize>() <= 64 => {
                let step = 1 + self.below(10);
                let values = (0..shape.iter().product()).map(|at: usize| ((at + 1) * step % 11) as f64 * 0.75 - 3.0);
                return self.g.constant(Array::from_numbers(dtype, shape, values).expect("they fill the shape"));
            }
            _ => self.ranged(self.g.input(self.name("x"), dtype, shape)),
        };
        if !dtype.is_float() {
            return x;
        }
        self.sources.borrow_mut().push(x);
        if self.awkward { x.gt(self.pick([2.5, 1.5, 0.0])).select(self.pick(AWKWARD), x) } else { x }
    }

    pub fn weight(&self, dtype: DType, shape: &[Dim<'g>]) -> Tensor<'g> {
        self.ranged(self.g.weight(self.name("w"), dtype, shape))
    }

    pub fn variable(&self, dtype: DType, shape: &[Dim<'g>]) -> Tensor<'g> {
        self.ranged(self.g.variable(self.name("v"), dtype, shape))
    }

    /// A new weight or input, whose elements are from `low` up to `high`.
    pub fn uniform(&self, dtype: DType, shape: &[Dim<'g>], low: f64, high: f64) -> Tensor<'g> {
        let name = self.name("u");
        if self.one_in(4) { self.g.input(name, dtype, shape) } else { self.g.weight(name, dtype, shape) }
            .range(low, high)
    }

    /// Says how a source's elements are drawn.
    fn ranged(&self, source: Tensor<'g>) -> Tensor<'g> {
        let dtype = source.dtype();
        if dtype.is_float() && self.scaled {
            return source.init(magnitudes::distribution(self, dtype));
        }
        if !dtype.is_integer() {
            return source;
        }
        let high = self.pick([10.0, 10.0, 3.0, 120.0, 2f64.powi(8 * dtype.bytes() as i32 - 1) - 1.0]).min(1e15);
        source.range(if dtype.is_signed() { -high } else { 0.0 }, high)
    }

    /// An earlier tensor of this shape, or else a new one.
    pub fn tensor(&self, dtype: DType, shape: &[Dim<'g>]) -> Tensor<'g> {
        let turned: Vec<_> = shape.iter().rev().copied().collect();
        let fits = |x: Tensor<'g>| x.dtype() == dtype && (x.shape() == shape || x.shape() == turned);
        let known: Vec<_> = self.pool.borrow().iter().enumerate().filter(|(_, it)| fits(it.0)).map(|it| it.0).collect();
        if self.flag() && !known.is_empty() {
            let x = self.earlier(self.pick(known));
            return if x.shape() == shape { x } else { x.permute(Vec::from_iter((0..x.rank()).rev())) };
        }
        match (self.below(8), shape) {
            (7, [batch @ .., rows, columns]) => self.source(dtype, &[batch, &[*columns, *rows]].concat()).t(),
            _ => self.source(dtype, shape),
        }
    }

    pub fn like(&self, x: Tensor<'g>) -> Tensor<'g> {
        self.tensor(x.dtype(), &x.shape())
    }

    /// A tensor that broadcasts to `x`.
    pub fn beside(&self, x: Tensor<'g>) -> Tensor<'g> {
        let shape = x.shape();
        match self.below(7) {
            3 | 4 => self.tensor(x.dtype(), &shape[self.below(shape.len() + 1)..]),
            5 => self.tensor(x.dtype(), &Vec::from_iter(shape.iter().map(|&size| self.pick([size, self.g.dim(1)])))),
            6 => self.step_of(steps::SAME_SHAPE, x),
            _ => self.like(x),
        }
    }

    /// A tensor that broadcasts to `x`, or a number.
    pub fn operand(&self, x: Tensor<'g>) -> Operand<'g> {
        match (self.one_in(4), x.dtype()) {
            (true, dtype) if dtype.is_float() => self.pick([2.0, 1.0, 0.5, -1.5, 3.0, 0.1]).into(),
            (true, dtype) if dtype.is_integer() => self.pick([2, 1, 3, 7, 64, 0]).into(),
            _ => self.beside(x).into(),
        }
    }

    /// Positions along an axis of `size`, some of which count from its end.
    pub fn indices(&self, size: Dim<'g>, shape: &[Dim<'g>]) -> Tensor<'g> {
        let (size, dtype) = (self.value(size).max(1) as f64, self.pick([I64, I64, I32]));
        let (low, high) = self.pick([(0.0, size), (-size, size), (0.0, size.min(3.0))]);
        self.g.input(self.name("i"), dtype, shape).range(low, high)
    }

    pub fn labels(&self, classes: Dim<'g>, shape: &[Dim<'g>]) -> Tensor<'g> {
        self.g.input(self.name("i"), I64, shape).range(0, self.value(classes).max(1) as f64)
    }

    pub fn as_float(&self, x: Tensor<'g>) -> Tensor<'g> {
        match x.dtype() {
            dtype if dtype.is_float() => x,
            Bool => x.cast(self.float),
            _ => (x % 7).cast(self.float) * 0.5,
        }
    }

    pub fn as_integer(&self, x: Tensor<'g>) -> Tensor<'g> {
        match x.dtype() {
            dtype if dtype.is_float() => (x * 4.0).cast(self.integer),
            Bool => x.cast(self.integer),
            _ => x,
        }
    }

    pub fn as_number(&self, x: Tensor<'g>) -> Tensor<'g> {
        if x.dtype() == Bool { x.cast(self.integer) } else { x }
    }

    /// `x` with `least` to `most` axes.
    pub fn ranked(&self, mut x: Tensor<'g>, least: usize, most: usize) -> Tensor<'g> {
        for _ in x.rank()..least {
            let (axis, size) = (self.below(x.rank() + 1), self.extent_beside(self.elements(x)));
            let mut shape = vec![self.g.dim(1); x.rank() + 1];
            shape[axis] = size;
            let other = self.source(x.dtype(), &shape);
            x = if x.dtype() == Bool { x.unsqueeze(axis) ^ other } else { x.unsqueeze(axis) + other };
        }
        if x.rank() > most { x.flatten_axes(0, x.rank() - most) } else { x }
    }

    /// `y`, brought into the dtype and the shape of `x`.
    pub fn fitted(&self, y: Tensor<'g>, x: Tensor<'g>) -> Tensor<'g> {
        let y = if x.dtype().is_float() { self.as_float(y) } else { y }.cast(x.dtype());
        let elements = |x: Tensor<'g>| Shape::from(x.shape()).elements();
        match x.dtype() {
            _ if elements(y) == elements(x) => y.reshape(x.shape()),
            Bool => x ^ y.any(..),
            dtype if dtype.is_float() => x + y.sum(..).sin(),
            _ => x + y.sum(..),
        }
    }
}
