//! Recurrent networks.

use anyhow::Result;
use symfuse::prelude::*;

use super::Builder;
use super::parameters::{matrix, normal};

/// The hidden state of one LSTM layer at every step, from a state of zeros.
pub(super) fn lstm(b: Builder<'_>) -> Result<Vec<Tensor<'_>>> {
    let (seq, batch, d) = (b.size("seq")?, b.size("batch")?, b.count("d")?);
    let xs = b.g.input("x", F16, (seq, batch, d));
    let [wx, wh] = ["wx", "wh"].map(|name| b.g.weight(name, F16, [4 * d, d]).init(matrix(d)));
    let bias = b.g.weight("b", F16, [4 * d]).init(normal(0.0, 0.1));
    let (_, [states]) = b.g.scan([b.g.zeros(F16, (batch, d)); 2], [xs], |[h, c], [x]| {
        let [input, forget, cell, output] = (x.linear(wx, bias) + h.linear(wh, None)).chunk(-1);
        let c = forget.sigmoid() * c + input.sigmoid() * cell.tanh();
        let h = output.sigmoid() * c.tanh();
        ([h, c], [h])
    });
    Ok(vec![states])
}
