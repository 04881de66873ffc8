//! Downloads through `hf-hub`.
//!
//! It finds the endpoint and the token, trusts the system's certificates and retries a request that fails. But it sets no
//! time limit, and its `download_file` starts again from the first byte, so files are taken from its ranged streams.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;
use std::{env, fmt, panic, thread};

use anyhow::{Context, Result, ensure};
use futures_util::StreamExt;
use hf_hub::{HFClient, HFError, HFRepository, HFResult, RepoTypeModel};

use super::cache::Snapshot;
use crate::checkpoint;

/// How long the hub may be silent, unless `HF_HUB_DOWNLOAD_TIMEOUT` says otherwise. It is `huggingface_hub`'s default.
const PATIENCE_SECONDS: u64 = 10;

/// How many tries in a row may be interrupted without getting any further.
const FRUITLESS_TRIES: u32 = 3;

/// Marks the errors that another try may get past.
#[derive(Debug)]
struct Interrupted;

impl fmt::Display for Interrupted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the connection broke")
    }
}

/// A model on the hub.
pub(super) struct Remote {
    repository: HFRepository<RepoTypeModel>,
    patience: Duration,
}

impl Remote {
    pub fn new(model: &str) -> Result<Remote> {
        let (owner, name) = hf_hub::split_id(model);
        let seconds = env::var("HF_HUB_DOWNLOAD_TIMEOUT").ok().and_then(|text| text.parse().ok()).filter(|&it| it > 0);
        let patience = Duration::from_secs(seconds.unwrap_or(PATIENCE_SECONDS));
        Ok(Remote { repository: HFClient::new()?.model(owner, name), patience })
    }

    /// The latest commit, if it has the file `name`.
    pub fn latest_commit(&self, name: &str) -> Result<Option<String>> {
        persevering(async || self.latest(name).await, || 0)
    }

    async fn latest(&self, name: &str) -> Result<Option<String>> {
        match self.in_time(self.repository.get_file_metadata().filepath(name).send()).await? {
            // A large file is served by another host, whose answer does not name the commit.
            Err(HFError::MalformedResponse { .. }) => {
                let info = self.in_time(self.repository.info().send()).await??;
                info.sha.context("the hub does not name the model's commit").map(Some)
            }
            answer => Ok(if_found(answer)?.map(|metadata| metadata.commit_hash)),
        }
    }

    /// The path of the file `name` in `snapshot`, if the hub has one.
    pub fn download(&self, snapshot: &Snapshot, name: &str) -> Result<Option<PathBuf>> {
        snapshot.fill(name, |file| {
            persevering(async || self.append(&snapshot.commit, name, file).await, || length(file).unwrap_or(0))
        })
    }

    /// Appends to `file` what it lacks of `name`, and says whether there is such a file.
    async fn append(&self, commit: &str, name: &str, mut file: &File) -> Result<bool> {
        let request = |range| {
            let stream = self.repository.download_file_stream().filename(name).revision(commit).maybe_range(range);
            self.in_time(stream.send())
        };
        let answer = request(None).await?;
        if let Err(HFError::EntryNotFound { context: Some(context), .. }) = &answer
            && context.error_code.as_deref() != Some("EntryNotFound")
        {
            // It may be the commit that is missing, as on a mirror that keeps only the latest.
            let advice = "run `hf download` for the model, or delete its folder in the cache";
            ensure!(self.latest(name).await?.is_none(), "the hub no longer has the cached commit {commit}: {advice}");
        }
        let Some((total, mut stream)) = if_found(answer)? else { return Ok(false) };
        let mut start = length(file)?;
        match total.filter(|total| (1..*total).contains(&start)) {
            Some(total) => {
                let (sent, rest) = request(Some(start..total)).await??;
                // A server that ignores ranges sends the whole file again.
                if sent == Some(total - start) {
                    stream = rest;
                } else {
                    start = 0;
                }
            }
            None => start = 0,
        }
        file.set_len(start)?;

        eprintln!("downloading {name} of {}", self.repository.repo_path());
        let bar = checkpoint::progress("downloading", total).with_position(start);
        while let Some(chunk) = self.in_time(stream.next()).await? {
            let chunk = chunk.context(Interrupted)?;
            file.write_all(&chunk)?;
            bar.inc(chunk.len() as u64);
        }
        let received = length(file)?;
        ensure!(total.is_none_or(|total| total == received), "the hub sent {received} bytes, not what it announced");
        Ok(true)
    }

    async fn in_time<T>(&self, answer: impl Future<Output = T>) -> Result<T> {
        let silence = || format!("the hub was silent for {:?}, which HF_HUB_DOWNLOAD_TIMEOUT sets", self.patience);
        tokio::time::timeout(self.patience, answer).await.ok().with_context(silence).context(Interrupted)
    }
}

fn length(file: &File) -> Result<u64> {
    Ok(file.metadata()?.len())
}

/// `None` for a file that the model does not have.
fn if_found<T>(answer: HFResult<T>) -> Result<Option<T>> {
    match answer {
        Ok(found) => Ok(Some(found)),
        Err(HFError::EntryNotFound { .. }) => Ok(None),
        Err(error @ (HFError::AuthRequired { .. } | HFError::Forbidden { .. })) => Err(error)
            .context("the id is wrong, or the model is private or gated and needs `hf auth login` or HF_TOKEN"),
        Err(error) => Err(error.into()),
    }
}

/// Does `attempt` until it is not [`Interrupted`], or until its `progress` has stopped growing.
///
/// It has a thread of its own because the caller's may be one of another runtime's, on which this one could not block.
fn persevering<T: Send>(attempt: impl AsyncFn() -> Result<T> + Sync, progress: impl Fn() -> u64 + Sync) -> Result<T> {
    let run = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (mut furthest, mut fruitless) = (progress(), 0);
        loop {
            let outcome = runtime.block_on(attempt());
            fruitless = if progress() > furthest { 0 } else { fruitless + 1 };
            furthest = furthest.max(progress());
            if fruitless == FRUITLESS_TRIES || !outcome.as_ref().is_err_and(|error| error.is::<Interrupted>()) {
                return outcome;
            }
        }
    };
    thread::scope(|scope| scope.spawn(run).join()).unwrap_or_else(|cause| panic::resume_unwind(cause))
}
