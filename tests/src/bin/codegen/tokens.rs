//! CUDA and PTX without their comments, and with the names that they declare replaced by numbers.
//!
//! `f32 total = sinf(x);` and `f32 sum = sinf(x);` both become `f32 @0 = sinf ( x ) ;`. A name that is not plainly
//! declared stays as it is, so `sinf` is never taken for `cosf`.

use std::collections::{HashMap, HashSet};

use blake3::Hash;

/// Words that end a type, so that a new name after one is being declared.
const DECLARING: &str = "auto bool char class define double float ifndef int long short signed struct typename \
    unsigned using void __restrict__";
/// The other words that belong to C++ or to CUDA, or that stand before a type.
const RESERVED: &str = "HELPER alignas asm blockDim blockIdx break case const constexpr continue decltype default \
    defined do elif else endif extern false for goto gridDim if ifdef inline namespace nullptr operator pragma return \
    sizeof static switch template threadIdx true typedef undef union unroll volatile warpSize while";

fn is_among(words: &str, word: &str) -> bool {
    words.split(' ').any(|it| it == word)
}

fn is_word(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || matches!(letter, '_' | '$')
}

/// Whether `token` is a name that a program could have chosen.
fn is_name(token: &str) -> bool {
    let is_identifier = token.starts_with(|first: char| is_word(first) && !first.is_ascii_digit());
    is_identifier && !token.starts_with("__") && !is_among(DECLARING, token) && !is_among(RESERVED, token)
}

/// Words, strings and single marks.
fn tokens(mut text: &str) -> Vec<&str> {
    let mut tokens = Vec::new();
    while let Some(first) = text.chars().next() {
        let through = |end: &str| text[1..].find(end).map_or(text.len(), |at| 1 + at + end.len());
        let (length, counts) = match first {
            '/' if text.starts_with("//") => (through("\n"), false),
            '/' if text.starts_with("/*") => (through("*/"), false),
            '"' => (through("\""), true),
            _ if is_word(first) => (text.find(|letter| !is_word(letter)).unwrap_or(text.len()), true),
            _ => (first.len_utf8(), !first.is_whitespace()),
        };
        tokens.extend(counts.then_some(&text[..length]));
        text = &text[length..];
    }
    tokens
}

/// Whether the token `at`, which has not been seen before, is a name that is declared there.
fn is_declared(tokens: &[&str], at: usize) -> bool {
    let before = at.checked_sub(1).map_or("", |before| tokens[before]);
    is_name(tokens[at])
        && match tokens[at + 1..] {
            _ if is_name(before) || is_among(DECLARING, before) => true,
            ["=", next, ..] => next != "=" && before != ".",
            ["," | ")" | ";" | "[", ..] => matches!(before, "*" | "&" | ">"),
            _ => false,
        }
}

/// What kernels are compiled after.
pub struct Prelude {
    pub text: String,
    canonical: Hash,
    /// What stands for each name that it declares outside any braces or brackets.
    globals: HashMap<String, String>,
}

impl Prelude {
    pub fn new(text: String) -> Prelude {
        let (tokens, mut globals) = (tokens(&text), HashMap::new());
        let renamed = renamed(&tokens, HashMap::new(), "@@");
        let mut depth = 0;
        for (&token, new) in tokens.iter().zip(&renamed) {
            depth += i32::from(matches!(token, "{" | "(")) - i32::from(matches!(token, "}" | ")"));
            if depth == 0 {
                globals.insert(token.to_owned(), new.clone());
            }
        }
        Prelude { canonical: blake3::hash(renamed.join(" ").as_bytes()), globals, text }
    }

    /// A value that two kernels share if they and their preludes differ only in comments, spacing and declared names.
    pub fn canonical(&self, kernel: &str) -> (Hash, Vec<String>) {
        (self.canonical, renamed(&tokens(kernel), self.globals.clone(), "@"))
    }
}

/// `tokens`, where each that is not in `known` and is declared has become `mark` and a number.
fn renamed(tokens: &[&str], mut known: HashMap<String, String>, mark: &str) -> Vec<String> {
    let rename = |(at, &token): (usize, &&str)| {
        let first = || if is_declared(tokens, at) { format!("{mark}{at}") } else { token.to_owned() };
        known.entry(token.to_owned()).or_insert_with(first).clone()
    };
    tokens.iter().enumerate().map(rename).collect()
}

/// `ptx` with its registers, labels and symbols numbered in the order that they appear.
pub fn nameless_ptx(ptx: &str) -> String {
    let lines = ptx.lines().map(|line| line.split("//").next().unwrap_or("").trim());
    let declares_registers = |line: &str| line.starts_with(".reg") && line.ends_with(">;");
    let lines = Vec::from_iter(lines.filter(|line| !line.is_empty() && !declares_registers(line)));
    // Such as `.extern .shared .align 16 .b8 tiles[];`.
    let arrays = lines.iter().filter(|line| line.starts_with('.')).filter_map(|line| line.split_once('['));
    let arrays: HashSet<_> = arrays.filter_map(|(declaration, _)| declaration.rsplit(' ').next()).collect();

    let (mut numbers, mut nameless) = (HashMap::new(), String::new());
    for line in &lines {
        for piece in line.split_inclusive(|letter| !is_word(letter) && letter != '%') {
            let word = piece.trim_end_matches(|letter| !is_word(letter));
            let class = word.trim_end_matches(|letter: char| letter.is_ascii_digit());
            let is_register = class != word && matches!(class, "%p" | "%rs" | "%r" | "%rd" | "%f" | "%fd");
            if is_register || word.starts_with("_Z") || word.starts_with('$') || arrays.contains(word) {
                let next = numbers.len();
                let number = *numbers.entry(word).or_insert(next);
                nameless += &format!("{}{number}{}", if is_register { class } else { "@" }, &piece[word.len()..]);
            } else {
                nameless += piece;
            }
        }
        nameless.push('\n');
    }
    nameless
}
