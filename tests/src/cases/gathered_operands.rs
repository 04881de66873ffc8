//! Experts and paged caches: operands that are gathered as they are loaded.

use anyhow::ensure;
use symfuse::prelude::*;

use super::quantised::{int4, plan};
use crate::suite::Suite;

/// A gated feed-forward block of which each token takes two experts.
fn experts<'g>(g: &'g Graph, x: Tensor<'g>, choices: Tensor<'g>, table: impl Fn(&str, [usize; 2]) -> Tensor<'g>) -> Tensor<'g> {
    let [gate, up] = ["gate", "up"].map(|name| g.einsum("td,tkfd->tkf", [x, table(name, [96, 64]).take(choices, 0)]));
    g.einsum("tkdf,tkf->tkd", [table("down", [64, 96]).take(choices, 0), gate.silu() * up]).sum(1)
}

/// One query of each head of each sequence, which attends to `lengths` of the keys in its `pages`.
fn paged<'g>(g: &'g Graph, q: Tensor<'g>, caches: [Tensor<'g>; 2], pages: Tensor<'g>, lengths: Tensor<'g>) -> Tensor<'g> {
    let [k, v] = caches.map(|cache| cache.take(pages, 0).transpose(1, 2).flatten_axes(2, 3));
    let seen = g.arange(k.dim(2)).lt(lengths.reshape((-1, 1, 1, 1)));
    q.attention_with(k, v, Attention::new().mask(seen).grouped())
}

pub fn cases(s: &mut Suite) {
    for (name, tokens) in [("one_token", 1), ("a_few_tokens", 9), ("many_tokens", 70)] {
        s.twins(format!("experts_of_{name}"), move |t| {
            let choices = t.random(I64, [tokens, 2]).range(-5, 5);
            let table = |name: &str, [n, k]: [usize; 2]| t.random_weight(name, [5, n, k]);
            t.is_right(experts(t, t.random(BF16, [tokens, 64]), choices, table));
        });
    }
    s.twins("quantised_experts_of_any_number_of_tokens", |t| {
        let tokens = t.size("tokens");
        let table = |name: &str, [n, k]: [usize; 2]| int4(t, name, BF16, [3 * n, k]).reshape([3, n, k]);
        t.is_right(experts(t, t.random(BF16, (tokens, 64)), t.random(I64, (tokens, 2)).range(0, 3), table));
        [0, 1, 50].into_iter().for_each(|tokens| t.at([("tokens", tokens)]));
    });
    s.case("one_expert_may_get_every_token", |t| {
        let table = |name: &str, [n, k]: [usize; 2]| t.random_weight(name, [4, n, k]).cast(F32);
        t.is_right(experts(t, t.random(F32, [37, 64]), t.filled(I64, &[37, 2], 2), table));
    });
    for tokens in [1, 20] {
        s.twins(format!("no_expert_for_{tokens}_tokens_is_a_fault"), move |t| {
            let table = |name: &str, [n, k]: [usize; 2]| t.random_weight(name, [4, n, k]);
            t.faults(experts(t, t.random(BF16, [tokens, 64]), t.filled(I64, &[tokens, 2], 4), table), 4, 4);
        });
    }

    for (name, page, stored, queries) in [("pages", 16, BF16, 1), ("slots", 1, BF16, 3), ("fp8_pages", 32, F8E4M3, 1), ("whole_sequences", 200, BF16, 70)] {
        s.twins(format!("attention_reads_{name}"), move |t| {
            let caches = [(); 2].map(|()| t.random(stored, [50, 2, page, 64]).cast(BF16));
            let pages = t.random(I32, [3, if page == 200 { 1 } else { 608 / page }]).range(0, 50);
            t.is_right(paged(t, t.random(BF16, [3, 4, queries, 64]), caches, pages, t.list(I64, [1, 150, 600])));
        });
    }
    s.case("attention_reads_pages_in_f32", |t| {
        let caches = [(); 2].map(|()| t.random(F32, [9, 2, 8, 16]));
        t.is_right(paged(t, t.random(F32, [2, 4, 1, 16]), caches, t.random(I64, [2, 5]).range(0, 9), t.list(I64, [3, 40])));
    });

    let copies_nothing = |_: &_| {
        for tokens in [1, 4096] {
            let plan = plan(|g| {
                let table = |name: &str, [n, k]: [usize; 2]| g.weight(name, BF16, [64, n, k]);
                g.output("y", experts(g, g.input("x", BF16, [tokens, 64]), g.input("choices", I64, [tokens, 2]), table));
            })?;
            ensure!(plan.arena_bytes < (tokens * 2 * 96 * 64 / 4) as u64, "{plan}");
        }
        for stored in [BF16, F8E4M3] {
            let plan = plan(|g| {
                let caches = ["k", "v"].map(|name| g.input(name, stored, [4096, 8, 16, 128]).cast(BF16));
                let q = g.input("q", BF16, [32, 32, 1, 128]);
                g.output("y", paged(g, q, caches, g.input("pages", I32, [32, 128]), g.input("lengths", I64, [32])));
            })?;
            ensure!(plan.launches == 1 && plan.arena_bytes == 0, "{plan}");
        }
        Ok(())
    };
    s.add("nothing_that_is_gathered_is_copied", copies_nothing).too_large_for(&["emulated", "assemble", "cuda"]);
}
