//! The rules, in tables by topic.
//!
//! A rule may round differently from the form that it replaces. Unless it is marked inexact, it must give the same
//! NaNs, infinities and signed zeros, and may never drop a cast that loses information. `docs/rewrites.md` lists them.

mod attention;
mod constants;
mod joined_codes;
mod linalg;
mod narrow;
mod products;
mod scalar;
mod siblings;
mod stable;
mod views;
mod weights;

use std::sync::LazyLock;

use super::rule::Rule;

pub fn all() -> &'static [Rule] {
    static RULES: LazyLock<Vec<Rule>> = LazyLock::new(|| {
        let tables = [
            constants::rules,
            scalar::rules,
            views::rules,
            stable::rules,
            attention::rules,
            products::rules,
            linalg::rules,
            narrow::rules,
            weights::rules,
            siblings::rules,
        ];
        tables.into_iter().flat_map(|table| table()).collect()
    });
    &RULES
}
