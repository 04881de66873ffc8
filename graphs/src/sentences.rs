//! A model of sentence embeddings, as the files that Sentence Transformers saves describe it.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, from_value, json};
use symfuse::{DType, Graph};

use crate::fields::{only, unset};
use crate::pooling::{Mode, Pooling};
use crate::{bert, checkpoint, hub};

/// How a model turns a text into a vector.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Model {
    /// The encoder.
    pub config: bert::Config,
    /// What follows the encoder.
    pub pooling: Pooling,
    /// The tokens that a text is cut to, the special ones included.
    pub max_length: usize,
    lower_case: bool,
    prompt: String,
}

/// An entry of `modules.json`.
#[derive(Deserialize)]
struct Module {
    /// A Python class, with its module's path.
    #[serde(rename = "type")]
    class: String,
    /// The folder of its files.
    path: String,
}

/// The flags by which older files choose modes, in the order in which their vectors are joined.
const FLAGS: [(&str, Mode); 6] = [
    ("pooling_mode_cls_token", Mode::Cls),
    ("pooling_mode_max_tokens", Mode::Max),
    ("pooling_mode_mean_tokens", Mode::Mean),
    ("pooling_mode_mean_sqrt_len_tokens", Mode::MeanSqrtLenTokens),
    ("pooling_mode_weightedmean_tokens", Mode::WeightedMean),
    ("pooling_mode_lasttoken", Mode::LastToken),
];

impl Model {
    /// Reads the files of `source`, a folder or an id on the hub. Without `modules.json` it has the default [`Pooling`].
    pub fn read(source: &str) -> Result<Model> {
        let config: bert::Config = checkpoint::config(&hub::file(source, "config.json")?)?;
        let max_length = config.max_position_embeddings;
        let mut model =
            Model { config, pooling: Pooling::default(), max_length, lower_case: false, prompt: String::new() };
        let tokenizer_limit = follow(source, "tokenizer_config.json", tokenizer_limit)?;
        let mut own_limit = None;
        if let Some(path) = hub::optional_file(source, "modules.json")? {
            let modules: Vec<Module> = checkpoint::config(&path)?;
            let (pooling, normalizers) = split(&modules).with_context(|| format!("cannot use {}", path.display()))?;
            own_limit = follow(source, "sentence_bert_config.json", |file| model.follow_transformer(file))?;
            follow(source, "config_sentence_transformers.json", |file| model.follow_settings(file))?;

            // Unlike the others this file has no default, so its absence is an error.
            hub::file(source, &pooling.config())?;
            follow(source, &pooling.config(), |file| model.follow_pooling(file))?;
            model.pooling.normalize = !normalizers.is_empty();
        }
        model.max_length = own_limit.or(tokenizer_limit).map_or(max_length, |limit| limit.min(max_length));
        Ok(model)
    }

    /// `text` as the tokenizer is to see it: after the model's default prompt, and in lower case if the model asks.
    pub fn prepare(&self, text: &str) -> String {
        let whole = format!("{}{text}", self.prompt);
        if self.lower_case { whole.to_lowercase() } else { whole }
    }

    /// Its graph, which is that of [`bert::pooled_embeddings`].
    pub fn graph(&self, dtype: DType) -> Graph {
        bert::pooled_embeddings(&self.config, &self.pooling, dtype)
    }

    /// Follows `sentence_bert_config.json`, and gives its limit on tokens.
    fn follow_transformer(&mut self, file: &Value) -> Result<Option<usize>> {
        only(file, "transformer_task", json!("feature-extraction"))?;
        only(file, "module_output_name", json!("token_embeddings"))?;
        let text = json!({ "text": { "method": "forward", "method_output_name": "last_hidden_state" } });
        only(file, "modality_config", text)?;
        unset(file, &["query_length", "document_length", "query_expansion", "tokenizer_name_or_path"])?;
        unset(file, &["model_args", "tokenizer_args", "config_args"])?;
        unset(file, &["model_kwargs", "processor_kwargs", "config_kwargs", "processing_kwargs"])?;
        self.lower_case = field(file, "do_lower_case")?.unwrap_or(false);
        field(file, "max_seq_length")
    }

    /// Follows `config_sentence_transformers.json`.
    fn follow_settings(&mut self, file: &Value) -> Result<()> {
        only(file, "model_type", json!("SentenceTransformer"))?;
        self.pooling.truncate_dim = field(file, "truncate_dim")?;
        if let Some(name) = field::<String>(file, "default_prompt_name")? {
            let prompt = field(&file["prompts"], &name)?;
            self.prompt =
                prompt.with_context(|| format!("\"default_prompt_name\" is {name:?}, which \"prompts\" lacks"))?;
        }
        Ok(())
    }

    fn follow_pooling(&mut self, file: &Value) -> Result<()> {
        if !self.prompt.is_empty() {
            only(file, "include_prompt", json!(true))?;
        }
        let mut modes = Vec::new();
        match &file["pooling_mode"] {
            Value::Null => {
                for (flag, mode) in FLAGS {
                    modes.extend(field(file, flag)?.unwrap_or(false).then_some(mode));
                }
            }
            Value::Array(_) => modes = field(file, "pooling_mode")?.unwrap_or_default(),
            _ => modes.extend(field::<Mode>(file, "pooling_mode")?),
        }
        let flags = file.as_object().into_iter().flatten().filter(|(name, _)| name.starts_with("pooling_mode_"));
        let mut unknown = flags.filter(|(name, _)| FLAGS.iter().all(|(known, _)| known != name));
        unknown.try_for_each(|(name, _)| only(file, name, json!(false)))?;
        self.pooling.modes = if modes.is_empty() { vec![Mode::Mean] } else { modes };
        Ok(())
    }
}

impl Module {
    fn is(&self, name: &str) -> bool {
        self.class.starts_with("sentence_transformers.") && self.class.rsplit('.').next() == Some(name)
    }

    fn config(&self) -> String {
        if self.path.is_empty() { "config.json".into() } else { format!("{}/config.json", self.path) }
    }
}

/// The pooling module and the normalising ones, which are all that may follow the encoder.
fn split(modules: &[Module]) -> Result<(&Module, &[Module])> {
    for (at, module) in modules.iter().enumerate() {
        let (class, expected) = (&module.class, ["Transformer", "Pooling", "Normalize"][at.min(2)]);
        ensure!(
            module.is(expected),
            "the module {class:?} is not supported: only Transformer, Pooling and Normalize are, in that order"
        );
    }
    let [encoder, pooling, normalizers @ ..] = modules else { bail!("it has no Pooling module") };
    ensure!(matches!(&*encoder.path, "" | "."), "a Transformer in the folder {:?} is not supported", encoder.path);
    ensure!(hub::is_beneath(&pooling.config()), "{:?} is not a folder within the model", pooling.path);
    Ok((pooling, normalizers))
}

/// The limit on tokens in `tokenizer_config.json`, which writes 1e30 for none.
fn tokenizer_limit(file: &Value) -> Result<Option<usize>> {
    only(file, "truncation_side", json!("right"))?;
    only(file, "padding_side", json!("right"))?;
    Ok(field::<f64>(file, "model_max_length")?.map(|limit| limit as usize))
}

/// Gives `read` the JSON file `name` of `source`, or null if there is none.
fn follow<T>(source: &str, name: &str, read: impl FnOnce(&Value) -> Result<T>) -> Result<T> {
    let file = hub::optional_file(source, name)?.map(|path| checkpoint::config(&path)).transpose()?;
    read(&file.unwrap_or_default()).with_context(|| format!("cannot use {name} of {source}"))
}

fn field<T: serde::de::DeserializeOwned>(file: &Value, name: &str) -> Result<Option<T>> {
    from_value(file[name].clone()).with_context(|| format!("{name:?}"))
}
