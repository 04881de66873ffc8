//! Reads an equation such as `...ij,jk->...ik`.

use crate::contraction_path::Labels;
use crate::error::{Error, Result};

/// What an axis is called: an ASCII letter, or for those under an ellipsis, how many of them follow it.
pub type Label = u8;

/// The labels of every axis.
pub struct Equation {
    pub operands: Vec<Vec<Label>>,
    pub result: Vec<Label>,
}

pub fn set_of(labels: &[Label]) -> Labels {
    labels.iter().fold(0, |set, label| set | 1 << label)
}

pub fn describe(label: Label) -> String {
    if label.is_ascii_alphabetic() { format!("`{}`", char::from(label)) } else { "`...`".into() }
}

impl Equation {
    /// The equation that `text` spells, for operands with these numbers of axes.
    pub fn new(text: &str, ranks: &[usize]) -> Result<Equation> {
        let refuse = |why: String| Error::new(format!("cannot use the equation {text:?}: {why}"));
        let text: String = text.split_whitespace().collect();
        let (left, right) = text.split_once("->").map_or((&*text, None), |(left, right)| (left, Some(right)));
        let terms: Vec<_> = left.split(',').collect();
        if terms.len() != ranks.len() {
            let error = refuse(format!("it has {} operand(s), but there are {} tensor(s)", terms.len(), ranks.len()));
            return Err(error.help("separate the operands with commas"));
        }

        let mut operands = Vec::new();
        let mut unnamed = 0;
        for (text, &rank) in terms.into_iter().zip(ranks) {
            let term = Term::new(text).map_err(refuse)?;
            let spare = rank.checked_sub(term.letters()).filter(|spare| *spare == 0 || term.after.is_some());
            let spare = spare.ok_or_else(|| {
                refuse(format!("{text:?} does not fit a tensor with {rank} axes"))
                    .help("give each axis a letter, or write `...` for the rest")
            })?;
            unnamed = unnamed.max(spare);
            operands.push(term.labels(spare));
        }

        let all = operands.concat();
        let count = |label: &Label, labels: &[Label]| labels.iter().filter(|other| *other == label).count();
        let result = match right {
            Some(text) => Term::new(text).map_err(refuse)?.labels(unnamed),
            None => {
                let once = (b'A'..=b'z').filter(|label| count(label, &all) == 1);
                (0..unnamed as Label).rev().chain(once).collect()
            }
        };
        match result.iter().find(|label| count(label, &all) == 0 || count(label, &result) > 1) {
            Some(&label) => Err(refuse(format!("the result cannot have {} there", describe(label)))
                .help("each of its letters must be in an operand, and in the result only once")),
            None => Ok(Equation { operands, result }),
        }
    }
}

/// The letters of one operand or of the result: those before its ellipsis, and those after if it has one.
struct Term<'a> {
    before: &'a str,
    after: Option<&'a str>,
}

impl Term<'_> {
    fn new(text: &str) -> Result<Term<'_>, String> {
        let (before, after) = text.split_once("...").map_or((text, None), |(before, after)| (before, Some(after)));
        match before.chars().chain(after.unwrap_or_default().chars()).find(|letter| !letter.is_ascii_alphabetic()) {
            Some(stray) => Err(format!("{stray:?} is neither a letter from a to z or A to Z, nor part of one `...`")),
            None => Ok(Term { before, after }),
        }
    }

    fn letters(&self) -> usize {
        self.before.len() + self.after.map_or(0, str::len)
    }

    /// The labels, where an ellipsis stands for `unnamed` axes. No tensor has enough axes to reach the letters.
    fn labels(&self, unnamed: usize) -> Vec<Label> {
        let rest = self.after.into_iter().flat_map(|after| (0..unnamed as Label).rev().chain(after.bytes()));
        self.before.bytes().chain(rest).collect()
    }
}
