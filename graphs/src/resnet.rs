//! ResNet. Weights have the names that timm and torchvision give them.

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::{Value, json};
use symfuse::prelude::*;

use crate::fields::{self, vetted};

/// The parts of a timm checkpoint's `config.json` that decide the graph.
/// Reading refuses any other that would change it.
#[derive(Clone, Debug, Deserialize)]
#[serde(remote = "Self")]
#[non_exhaustive]
pub struct Config {
    /// The depth.
    pub architecture: Architecture,
    /// The number of classes.
    pub num_classes: usize,
}

vetted!(Config by vet);

fn vet(config: &mut Value) -> Result<()> {
    fields::only(config, "global_pool", json!("avg"))?;
    fields::only(&config["pretrained_cfg"], "label_offset", json!(0)).context("\"pretrained_cfg\"")?;
    // timm passes these to the model's constructor.
    let arguments = &config["model_args"];
    let vet_argument = |name: &String| match name.as_str() {
        "drop_rate" | "drop_path_rate" | "drop_block_rate" | "zero_init_last" => Ok(()),
        "num_classes" => fields::only(arguments, name, config["num_classes"].clone()),
        "global_pool" => fields::only(arguments, name, json!("avg")),
        "in_chans" => fields::only(arguments, name, json!(3)),
        _ => fields::unset(arguments, &[name]),
    };
    arguments.as_object().iter().flat_map(|all| all.keys()).try_for_each(vet_argument).context("\"model_args\"")
}

/// The values of [`Config::architecture`] that this module builds.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Architecture {
    /// 8 blocks of two convolutions.
    Resnet18,
    /// 16 blocks of two convolutions.
    Resnet34,
    /// 16 bottlenecks.
    Resnet50,
    /// 33 bottlenecks.
    Resnet101,
    /// 50 bottlenecks.
    Resnet152,
}

/// A graph that classifies normalised `images`, `F32` and `[batch, 3, height, width]`, of any size.
///
/// It gives their `logits`, `[batch, classes]`, in `F32` whatever the model's `dtype`.
pub fn classifier(config: &Config, dtype: DType) -> Graph {
    let (blocks, bottleneck) = match config.architecture {
        Architecture::Resnet18 => ([2, 2, 2, 2], false),
        Architecture::Resnet34 => ([3, 4, 6, 3], false),
        Architecture::Resnet50 => ([3, 4, 6, 3], true),
        Architecture::Resnet101 => ([3, 4, 23, 3], true),
        Architecture::Resnet152 => ([3, 8, 36, 3], true),
    };
    let g = Graph::new();
    let blame = g.blame_model("the ResNet model");
    let shape = (g.size("batch").hint(1), 3, g.size("height").hint(224), g.size("width").hint(224));
    let images = g.input("images", F32, shape).cast(dtype);

    let mut x = norm("bn1", conv("conv1", images, 64, 7, 2)).relu().max_pool(Pool::new(3).stride(2).padding(1));
    for (stage, count) in blocks.into_iter().enumerate() {
        for at in 0..count {
            let stride = if stage > 0 && at == 0 { 2 } else { 1 };
            x = block(&format!("layer{}.{at}", stage + 1), x, 64 << stage, stride, bottleneck);
        }
    }
    let logits = nn::linear("fc", config.num_classes).frozen(dtype).apply(x.mean([2, 3]));
    g.output("logits", logits.cast(F32));
    drop(blame);
    g
}

/// Adds two or three convolutions of `x` to `x` itself, which is projected if its shape differs.
fn block<'g>(name: &str, x: Tensor<'g>, width: usize, stride: usize, bottleneck: bool) -> Tensor<'g> {
    let layer = |at: usize, x, outputs, side, stride| {
        norm(&format!("{name}.bn{at}"), conv(&format!("{name}.conv{at}"), x, outputs, side, stride))
    };
    let outputs = if bottleneck { 4 * width } else { width };
    let branch = if bottleneck {
        let narrow = layer(1, x, width, 1, 1).relu();
        layer(3, layer(2, narrow, width, 3, stride).relu(), outputs, 1, 1)
    } else {
        layer(2, layer(1, x, width, 3, stride).relu(), outputs, 3, 1)
    };
    let projected =
        || norm(&format!("{name}.downsample.1"), conv(&format!("{name}.downsample.0"), x, outputs, 1, stride));
    (branch + if stride == 1 && x.dim(1) == outputs { x } else { projected() }).relu()
}

fn conv<'g>(name: &str, x: Tensor<'g>, outputs: usize, side: usize, stride: usize) -> Tensor<'g> {
    let options = Conv::new().stride(stride).padding(side / 2);
    nn::conv(name, outputs, [side; 2], options).without_bias().frozen(x.dtype()).apply(x)
}

/// Variances span too many powers of ten for `F16`, so a norm's weights are never halves.
fn norm<'g>(name: &str, x: Tensor<'g>) -> Tensor<'g> {
    nn::batch_norm(name).frozen(if x.dtype() == F64 { F64 } else { F32 }).apply(x)
}
