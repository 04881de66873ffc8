//! The rotary position embedding, and its stretched forms.

use std::f64::consts::TAU;

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json};
use symfuse::prelude::*;

use crate::fields;
use crate::language::Pass;

/// The rotary position embedding.
#[derive(Clone, Debug, Default, Deserialize)]
#[non_exhaustive]
pub struct Rope {
    /// How the wavelengths are stretched. Reading refuses any other way.
    #[serde(default)]
    pub rope_type: RopeType,
    /// The base of the wavelengths.
    pub rope_theta: Option<f64>,
    /// What the longest are multiplied by.
    pub factor: Option<f64>,
    /// For Llama 3: the context that it was first trained with.
    pub original_max_position_embeddings: Option<f64>,
    /// The turns in that context up to which a wavelength is stretched in full.
    pub low_freq_factor: Option<f64>,
    /// Those from which it is left alone.
    pub high_freq_factor: Option<f64>,
    /// What each wavelength is multiplied by, where a file lists that.
    #[serde(skip)]
    pub stretches: Vec<f64>,
}

/// The values of [`Rope::rope_type`] that this module builds.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum RopeType {
    /// Wavelengths in a geometric series.
    #[default]
    Default,
    /// All are stretched alike.
    Linear,
    /// The long ones are stretched, as from Llama 3.1 on.
    Llama3,
}

/// Refuses what [`Rope`] would not follow.
pub(super) fn vet(rope: &mut Value) -> Result<()> {
    fields::only(rope, "partial_rotary_factor", json!(1))?;
    // These are the parameters of one type of layer.
    let mut nested = rope.as_object().into_iter().flatten().filter(|(_, value)| value.is_object());
    nested.try_for_each(|(name, _)| fields::unset(rope, &[name]))?;

    if rope["rope_type"].is_null() && !rope["type"].is_null() {
        rope["rope_type"] = rope["type"].clone();
    }
    let needed: &[&str] = match rope["rope_type"].as_str() {
        None | Some("default") => &[],
        Some("linear") => &["factor"],
        Some("llama3") => &["factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"],
        Some(_) => return fields::unset(rope, &["rope_type"]),
    };
    for field in needed {
        ensure!(rope[field].as_f64() > Some(0.0), "{field:?} must be a positive number");
    }
    Ok(())
}

impl Rope {
    /// The cosine and sine of the angle by which each pair of a head of `width` turns, `[batch, length, 1, width / 2]`.
    pub(super) fn turns<'g>(&self, p: Pass<'g>, width: usize) -> [Tensor<'g>; 2] {
        let pairs = width / 2;
        let speed = |pair: usize| {
            let plain = self.rope_theta.unwrap_or(10_000.0).powf(-(pair as f64) / pairs as f64);
            self.stretched(plain) / self.stretches.get(pair).unwrap_or(&1.0)
        };
        let speeds = p.g.constant(Vec::from_iter((0..pairs).map(speed))).cast(p.wide);
        let angles = p.positions.cast(p.wide).unsqueeze(-1).unsqueeze(-1) * speeds;
        [angles.cos(), angles.sin()]
    }

    fn stretched(&self, speed: f64) -> f64 {
        let [factor, context, low, high] =
            [self.factor, self.original_max_position_embeddings, self.low_freq_factor, self.high_freq_factor]
                .map(|it| it.unwrap_or(1.0));
        match self.rope_type {
            RopeType::Default => speed,
            RopeType::Linear => speed / factor,
            RopeType::Llama3 => {
                let kept = ((context * speed / TAU - low) / (high - low)).clamp(0.0, 1.0);
                speed * (kept + (1.0 - kept) / factor)
            }
        }
    }
}
