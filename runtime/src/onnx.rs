//! ONNX models as graphs. `docs/onnx.md` lists the operators and their limits.
//!
//! ```no_run
//! use symfuse::{onnx, prelude::*};
//!
//! let model = onnx::load("resnet.onnx")?;
//! let mut program = Device::best()?.compile(&model.graph)?;
//! for (name, weight) in &model.weights {
//!     program.set(name, weight)?;
//! }
//! let images = Array::new([1, 3, 224, 224], vec![0f32; 3 * 224 * 224])?;
//! println!("{}", program.run([("pixel_values", &images)])?["logits"]);
//! # Ok::<(), symfuse::Error>(())
//! ```

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::path::{Component, Path};

use bytes::Bytes;
pub use symfuse_onnx::{Model, Options};

use crate::files::{contents, invalid};
use crate::{Error, Refusal, Result};

/// The model in an `.onnx` file, with its dynamic axes as named sizes.
///
/// The file and those that hold its weights are mapped if they are large, as by [`files::read`](crate::files::read).
pub fn load(path: impl AsRef<Path>) -> Result<Model> {
    load_with(path, &Options::default())
}

/// As [`load`], in half precision, with some sizes fixed, or with inputs at hand that decide shapes.
pub fn load_with(path: impl AsRef<Path>, options: &Options) -> Result<Model> {
    let path = path.as_ref();
    let mapped = RefCell::new(HashMap::<String, Bytes>::new());
    let external = |name: &str| {
        if let Some(bytes) = mapped.borrow().get(name) {
            return Ok(bytes.clone());
        }
        let bytes = beneath(path, name).map_err(|cause| Refusal::new(format!("its file {name:?}: {cause}")))?;
        mapped.borrow_mut().insert(name.into(), bytes.clone());
        Ok(bytes)
    };
    let bytes = contents(path).map_err(Error::io(path))?;
    Ok(symfuse_onnx::import(&path.display().to_string(), bytes, &external, options)?)
}

/// The contents of the file `name`, which must be a regular one in or beneath the folder of `model`.
fn beneath(model: &Path, name: &str) -> io::Result<Bytes> {
    let outside = || invalid("it must be a file in or beneath the model's folder");
    if !Path::new(name).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Err(outside());
    }
    let target = model.with_file_name(name).canonicalize()?;
    // The model may be a link, whose data is then a link into the same folder.
    let folder = model.with_file_name(".").canonicalize()?;
    let model = model.canonicalize()?;
    let is_near = target.starts_with(&folder) || target.starts_with(model.with_file_name(""));
    if !(target.is_file() && (is_near || is_blob_of(&target, &folder, &model))) {
        return Err(outside());
    }
    contents(&target)
}

/// Whether `file` is where Hugging Face's cache keeps the contents of a file that lies in `folder`, beside `model`.
/// None of the paths has a link in it.
///
/// A file `CACHE/models--NAME/snapshots/COMMIT/..` is a link to `CACHE/models--NAME/blobs/ETAG`, which is the contents
/// or a link to the store that all repositories share, `CACHE/blobs/<2 hex>/<hash>`.
fn is_blob_of(file: &Path, folder: &Path, model: &Path) -> bool {
    let repositories = [folder, model].into_iter().flat_map(Path::ancestors).filter_map(|part| {
        let repository = part.parent().filter(|_| part.ends_with("snapshots") || part.ends_with("blobs"))?;
        repository.file_name()?.to_str()?.contains("--").then_some(repository)
    });
    let is_own = repositories.clone().any(|repository| file.parent() == Some(&repository.join("blobs")));
    let mut caches = repositories.filter_map(Path::parent).chain(cache_of_shared_blob(model));
    is_own || cache_of_shared_blob(file).is_some_and(|cache| caches.any(|known| known == cache))
}

/// `CACHE`, if `file` is `CACHE/blobs/<2 hex>/<hash>`.
fn cache_of_shared_blob(file: &Path) -> Option<&Path> {
    let hash = file.file_name()?.to_str()?;
    let prefix = file.parent()?.file_name()?.to_str()?;
    let is_hashed = prefix.len() == 2 && prefix.chars().chain(hash.chars()).all(|digit| digit.is_ascii_hexdigit());
    file.ancestors().nth(2).filter(|store| is_hashed && store.ends_with("blobs"))?.parent()
}
