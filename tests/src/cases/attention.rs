//! Attention without stored scores: on the tensor cores for halves, and otherwise in the plain kernel.

use symfuse::prelude::*;

use crate::suite::Suite;

pub fn cases(s: &mut Suite) {
    for (dtype, width, values) in [(BF16, 128, 128), (F16, 40, 64), (BF16, 256, 256)] {
        s.twins(format!("causal_with_heads_of_{width}"), move |t| {
            let (batch, queries, keys) = (t.size("batch").hint(1), t.size("queries"), t.size("keys"));
            let [q, k] = [queries, keys].map(|length| t.random(dtype, (batch, length, width)));
            t.is_right(q.attention_with(k, t.random(dtype, (batch, keys, values)), Attention::new().causal()));
            t.launches(1);
            [(1, 1, 1), (2, 70, 300), (1, 200, 130), (1, 3, 0)].into_iter().for_each(|(b, m, n)| t.at([("batch", b), ("queries", m), ("keys", n)]));
        });
    }
    s.large_twins("more_rows_than_the_gpu_takes_at_once", |t| {
        let [q, k, v] = [(); 3].map(|()| t.random(BF16, [150, 400, 32]));
        t.is_right(q.attention_with(k, v, Attention::new().causal()));
    });
    for dtype in [BF16, F32] {
        s.twins(format!("dropout_of_{dtype}_stores_neither_scores_nor_mask"), move |t| {
            let length = t.size("length").hint(150);
            let [q, k, v, dy] = [(); 4].map(|()| t.random(dtype, (3, length, 32)));
            let factors = t.attention_dropout(F32, (3, length, length), 0.25, t.list(I64, [7]).reshape(()));
            let mixed = q.attention_with(k, v, Attention::new().causal().factors(factors));
            mixed.vjp([q, k, v], dy).into_iter().chain([mixed]).for_each(|y| t.is_right(y));
            [150, 64].into_iter().for_each(|length| t.at([("length", length)]));
        });
    }
    s.twins("factors_have_a_gradient_and_survive_split_keys", |t| {
        let (q, [k, v]) = (t.random(F16, [4, 1, 32]), [(); 2].map(|()| t.random(F16, [2, 700, 32])));
        let factors = t.random(F32, [4, 1, 700]);
        let mixed = q.attention_with(k, v, Attention::new().grouped().factors(factors));
        mixed.cast(F32).square().sum(..).grads(vec![factors]).into_iter().chain([mixed]).for_each(|y| t.is_right(y));
    });
    s.twins("between_its_projections", |t| {
        let length = t.size("length").hint(150);
        let heads = t.random(F16, (2, length, 8, 32)).transpose(1, 2);
        let [q, k, v] = [(0, 4), (4, 2), (6, 2)].map(|(first, count)| heads.narrow(1, first, count));
        let mixed = q.attention_with(k, v, Attention::new().grouped().mask(t.random(F16, (2, 1, 1, length))));
        t.is_right(mixed.transpose(1, 2).reshape((2, length, 128)).linear(t.random(F16, [16, 128]), None));
        t.launches(2);
    });
    for dtype in [BF16, F32] {
        s.twins(format!("grouped_heads_of_{dtype}_with_one_query"), move |t| {
            let (q, [k, v]) = (t.random(dtype, [2, 6, 1, 32]), [(); 2].map(|()| t.random(dtype, [2, 600, 32])));
            let bias = t.random(dtype, [6, 1, 600]);
            let mixed = q.attention_with(k, v, Attention::new().grouped().causal().mask(bias));
            let [keys, values] = [k, v].map(|x| x.unsqueeze(1).broadcast_to([2, 3, 600, 32]).reshape([6, 600, 32]).cast(F32));
            let repeated = q.cast(F32).attention_with(keys, values, Attention::new().mask(bias));
            t.equals((mixed.cast(F32) - repeated).abs().max(..).lt(0.02), [true]);
            mixed.cast(F32).square().sum(..).grads(vec![q, k, v]).into_iter().chain([mixed]).for_each(|y| t.is_right(y));
        });
    }
    s.twins("under_a_window_with_transposed_keys", |t| {
        let ([q, v], k) = ([(); 2].map(|()| t.random(BF16, [520, 16])), t.random(BF16, [16, 520]));
        let behind = t.arange(520).unsqueeze(1) - t.arange(520);
        t.is_right(q.attention_with(k.t(), v, Attention::new().mask(behind.gt(5) & behind.lt(140))));
    });
    s.twins("as_pytorch_exports_it", |t| {
        let [q, k, v] = [(); 3].map(|()| t.random(F16, [2, 70, 32]).cast(F32));
        let scores = (q * 0.42).cast(F16).matmul((k.t() * 0.42).cast(F16)).cast(F32);
        // The first query sees nothing.
        let p = (scores + t.arange(70).lt(t.arange(70).unsqueeze(1)).select(0.0, f64::NEG_INFINITY)).softmax(-1);
        t.is_right(p.isnan().select(0, p).cast(F16).matmul(v.cast(F16)));
        t.launches(1);
    });
    s.twins("few_queries_split_their_keys", |t| {
        let (length, last) = (t.size("length").hint(2100), t.list(I64, [300]));
        let [q, dy] = [(); 2].map(|()| t.random(BF16, [4, 3, 40]));
        let [k, v] = [(); 2].map(|()| t.random(BF16, (4, length, 40)));
        let mixed = q.attention(k, v);
        t.is_right(mixed.tanh());
        mixed.vjp([q], dy).into_iter().for_each(|gradient| t.is_right(gradient));
        // The first query sees nothing, and the second only some of the first split.
        let seen = t.arange(length).lt(t.arange(3).unsqueeze(1) * last - 290);
        t.is_right(q.attention_with(k, v, Attention::new().mask(seen)));
        [2100, 515].into_iter().for_each(|length| t.at([("length", length)]));
    });
    for (dtype, width, values) in [(F32, 64, 64), (F32, 21, 7), (F64, 40, 256), (F32, 130, 100)] {
        s.case(format!("plain_{dtype}_with_heads_of_{width}"), move |t| {
            let (batch, queries, keys) = (t.size("batch").hint(1), t.size("queries"), t.size("keys"));
            let [q, k] = [queries, keys].map(|length| t.random(dtype, (batch, length, width)));
            t.is_right(q.attention_with(k, t.random(dtype, (batch, keys, values)), Attention::new().causal()));
            t.launches(1);
            [(1, 1, 1), (2, 250, 130), (1, 3, 0)].into_iter().for_each(|(b, m, n)| t.at([("batch", b), ("queries", m), ("keys", n)]));
        });
    }
    s.case("plain_gradients_with_transposed_operands", |t| {
        let length = t.size("length");
        let ([q, dy], [k, v]) = ([(); 2].map(|()| t.random(F32, (2, length, 24))), [(); 2].map(|()| t.random(F32, (2, 24, length))));
        let mixed = q.attention_with(k.t(), v.t(), Attention::new().causal());
        mixed.vjp([q, k, v], dy).into_iter().for_each(|gradient| t.is_right(gradient));
        [2, 150].into_iter().for_each(|length| t.at([("length", length)]));
    });
    s.case("one_key_takes_all_the_gradient_as_a_value", |t| {
        let [q, k, v, dy] = [(); 4].map(|()| t.random(F32, (2, t.size("length"), 24)));
        let [dq, dk, dv] = q.attention(k, v).vjp([q, k, v], dy).try_into().expect("three gradients");
        [dq, dk, dv - dy].into_iter().for_each(|zero| t.equals(zero.abs().max(..).lt(1e-5), [true]));
        t.at([("length", 1)]);
    });
    s.twins("spelled_out_with_few_queries_or_no_keys", |t| {
        let (queries, keys) = (t.size("queries"), t.size("keys"));
        for dtype in [F32, BF16] {
            let [q, k, v] = [queries, keys, keys].map(|length| t.random(dtype, (length, 16)));
            let e = (q.matmul(k.t()) * 0.25).cast(F32).exp();
            t.is_right((e / e.sum_keepdims(-1)).cast(dtype).matmul(v).tanh());
        }
        [(2, 700), (5, 0)].into_iter().for_each(|(m, n)| t.at([("queries", m), ("keys", n)]));
    });
    s.twins("bits_of_the_result", |t| {
        let [q, k, v] = [16, 5, 5].map(|length| t.random(BF16, [length, 8]));
        // Every result is far from 0, on the side of its column.
        let mixed = q.attention(k, (v.abs() + 1) * (t.arange(8) % 2 * 2 - 1).cast(BF16));
        t.is_right(mixed.signbit().select(mixed, mixed * 0.5));
    });
    s.twins("scaled_logits_of_any_size", |t| {
        for size in [30.0, 1e3, 1e12] {
            let [q, k, v] = [70, 200, 200].map(|length| t.random(BF16, [length, 16]));
            let logits = (q * size).cast(F32).matmul(k.cast(F32).t()) * 0.3;
            t.is_right(logits.softmax(-1).cast(BF16).matmul(v));
        }
    });
    for dtype in [F32, BF16] {
        s.twins(format!("gradients_of_{dtype}_rows_that_a_finite_mask_hides"), move |t| {
            let length = t.size("length");
            let [q, k, v, dy] = [(); 4].map(|()| t.random(dtype, (2, length, 32)));
            // Every third query has no key, so its logits are all the mask's, and its probabilities are all alike.
            let is_hidden = (t.arange(length) % 3).eq(0).unsqueeze(1);
            let bias = is_hidden.cast(dtype) * -1e38;
            let mixed = q.attention_with(k, v, Attention::new().mask(bias));
            mixed.vjp([q, k, v], dy).into_iter().for_each(|gradient| t.is_right(gradient));
            t.at([("length", 90)]);
        });
    }
    s.twins("gradients", |t| {
        let [q, k, v, dy] = [(); 4].map(|()| t.random(BF16, (2, t.size("length").hint(200), 64)));
        let gradients = q.attention_with(k, v, Attention::new().causal()).vjp([q, k, v], dy);
        gradients.into_iter().for_each(|gradient| t.is_right(gradient));
        t.launches(4);
    });
    s.twins("gradients_of_one_projection_with_grouped_heads", |t| {
        let joined = t.random(BF16, [2, 150, 4 * 64]);
        let heads = |first: usize, count: usize| joined.narrow(2, 64 * first, 64 * count).reshape([2, 150, count, 64]).transpose(1, 2);
        let mixed = heads(0, 2).attention_with(heads(2, 1), heads(3, 1), Attention::new().causal().grouped());
        t.is_right(mixed.vjp([joined], t.random(BF16, mixed.shape()))[0]);
    });
    s.twins("joined_gradients_need_no_kernel", |t| {
        let joined = t.random(BF16, [2, 150, 6 * 64]);
        let [q, k, v] = joined.chunk(-1).map(|part| part.reshape([2, 150, 2, 64]).transpose(1, 2));
        let mixed = q.attention(k, v);
        t.is_right(mixed.vjp([joined], t.random(BF16, mixed.shape()))[0].matmul(t.random(BF16, [6 * 64, 64])));
        t.launches(5);
    });
}
