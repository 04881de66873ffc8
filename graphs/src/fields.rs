//! The fields of a model's JSON files that change its result, but that are not implemented: reading refuses them by name.

use anyhow::{Result, anyhow, ensure};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};
use serde_path_to_error::Track;

/// The fields that no model of Transformers' may have.
pub const GENERAL: [&str; 3] = ["auto_map", "per_layer_config", "pruned_heads"];

/// Refuses `field` if it has a value other than `usual`. Null and an empty list or object are as good as no value.
pub fn only(object: &Value, field: &str, usual: Value) -> Result<()> {
    let value = &object[field];
    let is_unset = [Value::Null, json!([]), json!({})].contains(value);
    let is_usual = *value == usual || (value.is_number() && value.as_f64() == usual.as_f64());
    let others = if usual.is_null() { String::new() } else { format!(": only {usual} is") };
    ensure!(is_unset || is_usual, "{field:?}: {value} is not supported{others}");
    Ok(())
}

/// Refuses each of `fields` that has a value.
pub fn unset(object: &Value, fields: &[&str]) -> Result<()> {
    fields.iter().try_for_each(|field| only(object, field, Value::Null))
}

/// Refuses a `config.json` of Transformers' that is not of a plain model of the type `model_type`.
pub fn plain(config: &Value, model_type: &str) -> Result<()> {
    only(config, "model_type", model_type.into())?;
    unset(config, &GENERAL)?;
    unset(config, &["quantization_config"])
}

/// What a derived `deserialize` reads from: the vetted JSON, with the path to a field that it cannot read.
type Tracked<'a> = serde_path_to_error::Deserializer<'a, 'a, Value>;

/// Reads JSON, lets `vet` refuse or amend it, and gives it to `derived`.
pub fn read_vetted<'de, D: Deserializer<'de>, T>(
    source: D,
    vet: fn(&mut Value) -> Result<()>,
    derived: impl FnOnce(Tracked<'_>) -> serde_json::Result<T>,
) -> Result<T, D::Error> {
    let (mut object, mut track) = (Value::Object(Deserialize::deserialize(source)?), Track::new());
    vet(&mut object).map_err(|error| D::Error::custom(format_args!("{error:#}")))?;
    let read = derived(serde_path_to_error::Deserializer::new(object, &mut track));
    let named = |error| match track.path() {
        path if path.iter().len() == 0 => anyhow!("{error}"),
        path => anyhow!("\"{path}\": {error}"),
    };
    read.map_err(named).map_err(D::Error::custom)
}

/// Implements `Deserialize` for a struct that derives it with `#[serde(remote = "Self")]`, so that `$vet` comes first
/// however the struct is read.
macro_rules! vetted {
    ($config:ident by $vet:ident) => {
        impl<'de> serde::Deserialize<'de> for $config {
            fn deserialize<D: serde::Deserializer<'de>>(source: D) -> Result<$config, D::Error> {
                $crate::fields::read_vetted(source, $vet, |vetted| $config::deserialize(vetted))
            }
        }
    };
}

pub(crate) use vetted;
