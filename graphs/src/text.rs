//! A language model with all that turns text into its tokens and back.

use std::path::Path;

use anyhow::{Context, Error, Result};
use minijinja::{Environment, ErrorKind, context};
use serde::Serialize;
use serde_json::Value;
use symfuse::files::Tensors;
pub use tokenizers::Tokenizer;

use crate::gguf::{self, Gguf};
use crate::language::{self, LanguageModel};
use crate::{checkpoint, hub};

/// A model, its tensors and its tokenizer.
#[non_exhaustive]
pub struct Pretrained {
    /// The model.
    pub model: Box<dyn LanguageModel>,
    /// Its tensors.
    pub tensors: Tensors,
    /// Its tokenizer, with no padding and no truncation.
    pub tokenizer: Tokenizer,
    /// The tokens that end a text or a turn.
    pub stop_tokens: Vec<u32>,
    /// How it spells a conversation, if it says.
    pub chat_template: Option<ChatTemplate>,
}

/// A Jinja template that spells a conversation.
#[derive(Clone, Debug)]
pub struct ChatTemplate {
    /// The template.
    pub source: String,
    /// The texts of the tokens that start a text and that end one.
    pub ends: [String; 2],
}

/// One turn of a conversation.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Message<'a> {
    /// `system`, `user` or `assistant`.
    pub role: &'a str,
    /// What is said.
    pub content: &'a str,
}

impl Pretrained {
    /// Reads `source`: a GGUF file, a folder, or the id of a model on the hub.
    pub fn open(source: &str) -> Result<Pretrained> {
        let path = Path::new(source);
        let is_gguf =
            path.is_file() || (path.extension().is_some_and(|it| it.eq_ignore_ascii_case("gguf")) && !path.is_dir());
        if is_gguf { Pretrained::of_gguf(path) } else { Pretrained::of_hub(source) }
    }

    fn of_gguf(path: &Path) -> Result<Pretrained> {
        let Gguf { config, tensors, metadata } = Gguf::read(path)?;
        let tokenizer =
            gguf::tokenizer::json(&metadata).and_then(|json| json.to_string().parse().map_err(Error::from_boxed));
        let id = |token: &str| &metadata[format!("tokenizer.ggml.{token}_token_id")];
        let text =
            |token: &str| id(token).as_u64().and_then(|id| metadata["tokenizer.ggml.tokens"][id as usize].as_str());
        let ends = ["bos", "eos"].map(|token| text(token).unwrap_or_default().into());
        Ok(Pretrained {
            model: Box::new(config),
            tensors,
            tokenizer: tokenizer.with_context(|| format!("cannot use the tokenizer of {}", path.display()))?,
            stop_tokens: ["eos", "eot", "eom"].into_iter().flat_map(|token| token_ids(id(token))).collect(),
            chat_template: metadata["tokenizer.chat_template"]
                .as_str()
                .map(|source| ChatTemplate { source: source.into(), ends }),
        })
    }

    fn of_hub(source: &str) -> Result<Pretrained> {
        let model = language::model(&hub::file(source, "config.json")?)?;
        let path = hub::file(source, "tokenizer.json")?;
        let read = || {
            let mut tokenizer = Tokenizer::from_file(&path)?;
            // A file keeps the padding and truncation that it was trained with, which would change the prompt.
            tokenizer.with_padding(None).with_truncation(None)?;
            Ok(tokenizer)
        };
        let tokenizer = read().map_err(Error::from_boxed).with_context(|| format!("cannot use {}", path.display()))?;

        let json = |name: &str| {
            hub::optional_file(source, name)?.map_or(Ok(Value::Null), |path| checkpoint::config::<Value>(&path))
        };
        let configs = [json("config.json")?, json("generation_config.json")?];
        let spelling = json("tokenizer_config.json")?;
        let listed = spelling["chat_template"].as_array().and_then(|all| all.iter().find(|it| it["name"] == "default"));
        let template = match hub::optional_file(source, "chat_template.jinja")? {
            Some(path) => Some(std::fs::read_to_string(path)?),
            None => listed.map_or(&spelling["chat_template"], |it| &it["template"]).as_str().map(String::from),
        };
        let text = |token: &Value| token.as_str().or(token["content"].as_str()).unwrap_or_default().to_owned();
        let ends = ["bos_token", "eos_token"].map(|token| text(&spelling[token]));
        Ok(Pretrained {
            model,
            tensors: checkpoint::read(hub::shards(source)?)?,
            tokenizer,
            stop_tokens: configs.iter().flat_map(|config| token_ids(&config["eos_token_id"])).collect(),
            chat_template: template.map(|source| ChatTemplate { source, ends }),
        })
    }

    /// The tokens of `text`, after any that the tokenizer starts a text with.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.tokenizer.encode(text, true).map_err(Error::from_boxed)?.get_ids().to_vec())
    }

    /// The tokens of a conversation, up to where the model's answer begins.
    pub fn encode_chat(&self, messages: &[Message<'_>]) -> Result<Vec<u32>> {
        let text = self.chat_template.as_ref().context("the model has no chat template")?.render(messages)?;
        Ok(self.tokenizer.encode(text, false).map_err(Error::from_boxed)?.get_ids().to_vec())
    }
}

impl ChatTemplate {
    /// `messages`, and the start of the answer, as Transformers spells them.
    pub fn render(&self, messages: &[Message<'_>]) -> Result<String> {
        let mut jinja = Environment::new();
        jinja.set_trim_blocks(true);
        jinja.set_lstrip_blocks(true);
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_function("raise_exception", |why: String| {
            Err::<(), _>(minijinja::Error::new(ErrorKind::InvalidOperation, why))
        });
        let [bos_token, eos_token] = &self.ends;
        let variables = context! { messages, bos_token, eos_token, add_generation_prompt => true };
        jinja
            .render_str(self.source.trim_start_matches('\u{feff}'), variables)
            .context("the model's chat template fails")
    }
}

/// A model has none, one or a list.
fn token_ids(ids: &Value) -> Vec<u32> {
    let id = |id: &Value| id.as_u64()?.try_into().ok();
    ids.as_array().map_or_else(|| id(ids).into_iter().collect(), |ids| ids.iter().filter_map(id).collect())
}
