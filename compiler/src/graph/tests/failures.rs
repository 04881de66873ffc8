//! An expansion runs on to its end after one of its steps has failed, and must not panic on the placeholders that it then
//! gets. This fails each node of each operation in turn.

use std::cell::Cell;

use super::*;
use crate::error::Error;
use crate::graph::read;
use crate::ir::Host;

thread_local! {
    /// How many more nodes may be added before one fails.
    static NODES_LEFT: Cell<Option<usize>> = const { Cell::new(None) };
}

/// Called for each node that an expansion adds.
pub fn inject_failure() -> Result<()> {
    let left = NODES_LEFT.get();
    NODES_LEFT.set(left.and_then(|left| left.checked_sub(1)));
    if left == Some(0) { Err(Error::new("injected")) } else { Ok(()) }
}

/// Fails each node of each operation in `text`, and returns how many there were.
fn fail_each_node(text: &str) -> usize {
    let whole = read(text, "g.ron", Some(Host(|_| Err(Error::new("no kernel is run"))))).unwrap();
    let g = Graph::new();
    // Some operations also expand a gradient of their own.
    g.state.borrow_mut().marks = whole.state.borrow().marks.for_replay();
    let mut failures = 0;
    let replayed = g.replay(&whole, |op, args, _| {
        for position in 0.. {
            let trial = g.clone();
            NODES_LEFT.set(Some(position));
            let results = trial.apply(op, args.clone(), None);
            if NODES_LEFT.take().is_some() {
                break;
            }
            assert!(results.is_empty() && trial.check().unwrap_err().message.contains("injected"), "{}", op.name);
            failures += 1;
        }
        Ok(g.apply(op, args, None))
    });
    replayed.unwrap();
    failures
}

#[test]
fn any_step_of_any_operation_may_fail() {
    let folder = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/format1")).unwrap();
    // Between them these files use every operation. `saved.ron` is the same graph as `written.ron`.
    let paths = folder.map(|entry| entry.unwrap().path()).filter(|path| !path.ends_with("saved.ron"));
    let graphs = paths.filter(|path| path.extension().is_some_and(|extension| extension == "ron"));
    assert!(graphs.map(|path| fail_each_node(&std::fs::read_to_string(path).unwrap())).sum::<usize>() > 1000);
}
