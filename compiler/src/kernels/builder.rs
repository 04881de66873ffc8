//! A kernel as it is being written: its parameters, its statements, and their control flow.

use std::cell::RefCell;
use std::fmt;

use super::{Argument, Elements, Local, Operand, Val, numbered};
use crate::array::Element;
use crate::dtype::DType;
use crate::error::{Error, Location, Result};

/// The most shared memory that a kernel may declare, on any GPU.
const MOST_SHARED_BYTES: usize = 48 << 10;

/// What a kernel is written with. Its parameters are in the order of their declarations.
///
/// Rust's own `if` and `for` run once, as the kernel is written, and so choose or unroll its code. [`Builder::when`],
/// [`Builder::for_each`] and [`Builder::while_true`] run in each thread. No method returns a `Result`: the first mistake
/// is recorded with its line, and reported when the kernel is finished.
pub struct Builder {
    name: String,
    state: RefCell<State>,
}

/// An index or an extent along each axis of a launch.
#[derive(Clone, Copy, Debug)]
pub struct Xyz<'k> {
    /// Along x.
    pub x: Val<'k, i64>,
    /// Along y.
    pub y: Val<'k, i64>,
    /// Along z.
    pub z: Val<'k, i64>,
}

#[derive(Default)]
struct State {
    functions: String,
    parameters: Vec<String>,
    /// The shared arrays, which outlast every block of statements.
    shared: String,
    shared_bytes: usize,
    body: String,
    /// How each value, variable and array is spelled, and the scope that it is known in.
    names: Vec<(String, Option<Scope>)>,
    open: Vec<Scope>,
    scopes: usize,
    mistake: Option<Error>,
}

/// A block of statements.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Scope {
    id: usize,
    is_loop: bool,
}

/// A spelling that a builder keeps.
#[derive(Clone, Copy)]
pub(super) struct Name<'k> {
    pub builder: &'k Builder,
    id: usize,
}

impl Builder {
    #[track_caller]
    pub(super) fn new(name: &str) -> Builder {
        let builder = Builder { name: name.into(), state: RefCell::default() };
        builder.identifier(name);
        builder
    }

    pub(super) fn finish(self) -> Result<String> {
        let State { functions, parameters, shared, body, mistake, .. } = self.state.into_inner();
        let name = self.name;
        let parameters = parameters.join(", ");
        let kernel = format!("__global__ void {name}({parameters}) {{\n  using namespace symfuse;\n{shared}{body}}}");
        mistake.map_or(Ok(functions + &numbered(&format!("{name}.cu"), &kernel)), Err)
    }

    /// A parameter for a buffer that is only read.
    #[track_caller]
    pub fn input<T: Element>(&self, name: &str) -> Elements<'_, T, false> {
        self.span(name, "const ")
    }

    /// A parameter for a buffer that may be written too.
    #[track_caller]
    pub fn output<T: Element>(&self, name: &str) -> Elements<'_, T, true> {
        self.span(name, "")
    }

    #[track_caller]
    fn span<T: Element, const MUTABLE: bool>(&self, name: &str, qualifier: &str) -> Elements<'_, T, MUTABLE> {
        let span = self.parameter(&format!("symfuse::Span<{qualifier}{}>", T::DTYPE), name);
        self.elements(name, format!("{span}.data"), format!("{span}.len"))
    }

    /// A parameter for one number.
    #[track_caller]
    pub fn scalar<T: Element>(&self, name: &str) -> Val<'_, T> {
        let scalar = self.parameter(T::DTYPE.name(), name);
        Val::new(self.everywhere(if T::DTYPE.is_half() { format!("widen({scalar})") } else { scalar }))
    }

    #[track_caller]
    fn parameter(&self, ty: &str, name: &str) -> String {
        let spelled = self.identifier(name);
        self.state.borrow_mut().parameters.push(format!("{ty} {spelled}"));
        spelled
    }

    /// An array that the threads of a block share. It starts with any contents.
    #[track_caller]
    pub fn shared<T: Element>(&self, name: &str, len: usize) -> Elements<'_, T, true> {
        let spelled = self.identifier(name);
        let bytes = self.state.borrow().shared_bytes.saturating_add(len.saturating_mul(size_of::<T>()));
        if len == 0 || bytes > MOST_SHARED_BYTES {
            let message = format!("the shared array {name:?} cannot have {len} elements");
            self.fail(
                Error::new(message)
                    .help(format!("give it at least one, and all of them {MOST_SHARED_BYTES} bytes at most")),
            );
        }
        self.state.borrow_mut().shared_bytes = bytes;
        self.state.borrow_mut().shared += &format!("  __shared__ {} {spelled}[{len}];\n", T::DTYPE);
        self.elements(name, spelled, format!("i64({len})"))
    }

    fn elements<T: Element, const MUTABLE: bool>(
        &self,
        name: &str,
        data: String,
        len: String,
    ) -> Elements<'_, T, MUTABLE> {
        Elements::new(self.everywhere(data), Val::new(self.everywhere(len)), self.everywhere(format!("\"`{name}`\"")))
    }

    /// A variable of each thread's own.
    #[track_caller]
    pub fn local<T: Element>(&self, initial: impl Operand<T>) -> Local<'_, T> {
        Local::new(self.declare("", T::DTYPE, &initial.spelled(self)))
    }

    /// A number as a value.
    #[track_caller]
    pub fn constant<T: Element>(&self, value: T) -> Val<'_, T> {
        Val::new(self.everywhere(Argument::spelled(&value, self)))
    }

    /// The thread's position in its block.
    pub fn thread_index(&self) -> Xyz<'_> {
        self.axes("(i64)threadIdx.#")
    }

    /// The block's position in the grid.
    pub fn block_index(&self) -> Xyz<'_> {
        self.axes("(i64)blockIdx.#")
    }

    /// The thread's position among all the threads.
    pub fn global_index(&self) -> Xyz<'_> {
        self.axes("(i64)blockIdx.# * blockDim.# + threadIdx.#")
    }

    /// The threads in a block.
    pub fn block_dim(&self) -> Xyz<'_> {
        self.axes("(i64)blockDim.#")
    }

    /// The blocks in the grid.
    pub fn grid_dim(&self) -> Xyz<'_> {
        self.axes("(i64)gridDim.#")
    }

    /// The threads in the grid.
    pub fn global_dim(&self) -> Xyz<'_> {
        self.axes("(i64)gridDim.# * blockDim.#")
    }

    fn axes(&self, pattern: &str) -> Xyz<'_> {
        let [x, y, z] =
            ["x", "y", "z"].map(|axis| Val::new(self.everywhere(format!("({})", pattern.replace('#', axis)))));
        Xyz { x, y, z }
    }

    /// Does `then` in the threads where `condition` holds.
    #[track_caller]
    pub fn when(&self, condition: impl Operand<bool>, then: impl FnOnce()) {
        self.block(&format!("if ({})", condition.spelled(self)), false, then);
    }

    /// Does `then` in the threads where `condition` holds, and `otherwise` in the rest.
    #[track_caller]
    pub fn either(&self, condition: impl Operand<bool>, then: impl FnOnce(), otherwise: impl FnOnce()) {
        self.when(condition, then);
        self.block("else", false, otherwise);
    }

    /// Does `body` for `start`, `start + step` and so on, while that is below `end`. `step` must be positive.
    #[track_caller]
    pub fn for_each<'k>(
        &'k self,
        start: impl Operand<i64>,
        end: impl Operand<i64>,
        step: impl Operand<i64>,
        body: impl FnOnce(Val<'k, i64>),
    ) {
        let start = start.spelled(self);
        let end = end.spelled(self);
        let step = step.spelled(self);
        let at = format!("at{}", self.state.borrow().names.len());
        let head = format!("for (i64 {at} = {start}; {at} < {end}; {at} += {step})");
        self.block(&head, true, || body(Val::new(self.scoped(at))));
    }

    /// Does `body` for as long as `condition`, which is computed before each time, holds.
    #[track_caller]
    pub fn while_true<'k>(&'k self, condition: impl FnOnce() -> Val<'k, bool>, body: impl FnOnce()) {
        self.block("for (;;)", true, || {
            self.line(&format!("if (!{}) break;", condition().spelled(self)));
            body();
        });
    }

    /// Leaves the innermost loop.
    #[track_caller]
    pub fn break_loop(&self) {
        self.jump("break");
    }

    /// Goes on to the innermost loop's next turn.
    #[track_caller]
    pub fn continue_loop(&self) {
        self.jump("continue");
    }

    #[track_caller]
    fn jump(&self, keyword: &str) {
        if !self.state.borrow().open.iter().any(|scope| scope.is_loop) {
            self.fail(Error::new(format!("`{keyword}_loop` is outside any loop")).help("`exit` ends the thread"));
        }
        self.line(&format!("{keyword};"));
    }

    /// Ends the thread.
    pub fn exit(&self) {
        self.line("return;");
    }

    /// Waits until every thread of the block that has not ended is here, and shows each what the others have written.
    pub fn barrier(&self) {
        self.line("__syncthreads();");
    }

    /// Adds CUDA source before the kernel, such as the `__device__` functions that it [calls](Builder::call).
    #[track_caller]
    pub fn include(&self, source: &str) {
        self.state.borrow_mut().functions += &numbered(&format!("source at {}", Location::caller()), source);
    }

    /// The result of one of CUDA's functions, or of one that was [included](Builder::include). Halves are `float` there.
    #[track_caller]
    pub fn call<T: Element>(&self, function: &str, args: &[&dyn Argument]) -> Val<'_, T> {
        let mut spelled = Vec::new();
        for arg in args {
            spelled.push(arg.spelled(self));
        }
        self.value(&format!("{function}({})", spelled.join(", ")))
    }

    /// The value that `expression` has at this point.
    pub(super) fn value<T: Element>(&self, expression: &str) -> Val<'_, T> {
        Val::new(self.declare("const ", T::DTYPE, expression))
    }

    fn declare(&self, qualifier: &str, dtype: DType, expression: &str) -> Name<'_> {
        let name = format!("v{}", self.state.borrow().names.len());
        self.line(&format!("{qualifier}{} {name} = {expression};", dtype.computed_as()));
        self.scoped(name)
    }

    pub(super) fn line(&self, statement: &str) {
        let state = &mut *self.state.borrow_mut();
        state.body += &format!("{}{statement}\n", "  ".repeat(state.open.len() + 1));
    }

    fn block(&self, head: &str, is_loop: bool, body: impl FnOnce()) {
        self.line(&format!("{head} {{"));
        {
            let state = &mut *self.state.borrow_mut();
            state.scopes += 1;
            state.open.push(Scope { id: state.scopes, is_loop });
        }
        body();
        self.state.borrow_mut().open.pop();
        self.line("}");
    }

    fn scoped(&self, spelling: String) -> Name<'_> {
        let scope = self.state.borrow().open.last().copied();
        self.keep(spelling, scope)
    }

    fn everywhere(&self, spelling: String) -> Name<'_> {
        self.keep(spelling, None)
    }

    fn keep(&self, spelling: String, scope: Option<Scope>) -> Name<'_> {
        let names = &mut self.state.borrow_mut().names;
        names.push((spelling, scope));
        Name { builder: self, id: names.len() - 1 }
    }

    /// How `name` is spelled, if it is known here.
    #[track_caller]
    pub(super) fn spell(&self, name: Name<'_>) -> String {
        let (spelling, scope) = name.builder.state.borrow().names[name.id].clone();
        if !std::ptr::eq(self, name.builder) {
            self.fail(Error::new("a value belongs to another kernel").help("compute it again in this one"));
        } else if scope.is_some_and(|scope| !self.state.borrow().open.contains(&scope)) {
            let error = Error::new("a value is used outside the branch or loop that computed it");
            self.fail(error.help("make a `local` before that, and `set` it inside"));
        }
        spelling
    }

    /// A spelling for the user's `name` that is no keyword and no other name.
    #[track_caller]
    fn identifier(&self, name: &str) -> String {
        let legal = |letter: char| letter.is_ascii_alphanumeric() || letter == '_';
        if !name.starts_with(|first: char| !first.is_ascii_digit()) || !name.chars().all(legal) {
            self.fail(
                Error::new(format!("{name:?} cannot be a name in CUDA")).help("use ASCII letters, digits and `_`"),
            );
        }
        format!("{name}_{}", self.state.borrow().names.len())
    }

    #[track_caller]
    pub(super) fn fail(&self, error: Error) {
        self.state.borrow_mut().mistake.get_or_insert(error.at(&Location::caller()));
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("name", &self.name).finish_non_exhaustive()
    }
}

impl fmt::Debug for Name<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.builder.state.borrow().names[self.id].0)
    }
}
