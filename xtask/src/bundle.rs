//! `target/bundle`: everything that a GPU machine needs, small enough to carry there.
//!
//! The executables have most of their code in common, so one archive of them all is a fraction of their size. Each is
//! stood in for by `launch.sh`, which unpacks that archive the first time.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::{cargo, python, run};

const LIMIT: u64 = 48 << 20;

pub fn bundle(examples: &[String]) -> Result<()> {
    let mut arguments = vec!["build", "--release", "--workspace", "--exclude", "xtask", "--bins"];
    arguments.extend(examples.iter().flat_map(|name| ["--example", name]));
    let built = cargo::build(&arguments)?;
    let binaries = built.executables("bin").map(|(name, path)| (name.to_owned(), path));
    let examples = built.executables("example").map(|(name, path)| (format!("examples/{name}"), path));
    let mut executables: Vec<_> = binaries.chain(examples).collect();
    executables.sort();

    let target = cargo::target()?;
    let work = tempfile::tempdir_in(&target)?;
    let (packed, bundle) = (work.path().join("packed"), work.path().join("bundle"));
    for folder in [&packed, &bundle] {
        fs::create_dir_all(folder.join("examples"))?;
        copy(&cargo::root().join("graphs"), &folder.join("graphs"), &["ron", "safetensors"])?;
        copy(&cargo::root().join("tests/peers"), &folder.join("peers"), &["py", "json", "jsonl", "safetensors"])?;
        copy(&cargo::root().join("tests/operations"), &folder.join("operations"), &["jsonl"])?;
    }
    executables.iter().try_for_each(|(name, path)| fs::copy(path, packed.join(name)).map(drop))?;
    let archive = bundle.join("programs.tar.xz");
    let mut tar = Command::new("tar");
    // The fastest preset, with a dictionary that reaches back to the executable before.
    tar.env("XZ_OPT", "--threads=1 --lzma2=preset=0,dict=64MiB,mf=hc4,depth=2");
    run(tar.args(["--sort=name", "-cJf"]).arg(&archive).arg("-C").arg(&packed).arg("."))?;

    python::wheel(&bundle)?;
    copy(&cargo::root().join("python/tests"), &bundle.join("python/tests"), &["py"])?;
    copy(&cargo::root().join("tests/conformance"), &bundle.join("tests/conformance"), &["py"])?;

    let mut version = DefaultHasher::new();
    fs::read(&archive)?.hash(&mut version);
    for (name, _) in &executables {
        let script = include_str!("launch.sh")
            .replace("@UP@", &"/..".repeat(name.matches('/').count()))
            .replace("@VERSION@", &format!("{:x}", version.finish()))
            .replace("@NAME@", name);
        fs::write(bundle.join(name), script)?;
        fs::set_permissions(bundle.join(name), fs::Permissions::from_mode(0o755))?;
    }

    let bytes = size(&bundle)?;
    let mebibytes = bytes as f64 / f64::from(1 << 20);
    ensure!(bytes < LIMIT, "the bundle would take {mebibytes:.1} MiB, and must stay under {}", LIMIT >> 20);
    for old in ["bundle", "bundle.unpacked"].map(|name| target.join(name)).iter().filter(|old| old.exists()) {
        fs::remove_dir_all(old)?;
    }
    fs::rename(bundle, target.join("bundle"))?;
    println!("{}: {mebibytes:.1} MiB", target.join("bundle").display());
    Ok(())
}

/// Copies the files beneath `from` that have one of `extensions` and are not hidden.
fn copy(from: &Path, to: &Path, extensions: &[&str]) -> Result<()> {
    for entry in fs::read_dir(from)? {
        let (path, name) = entry.map(|entry| (entry.path(), entry.file_name()))?;
        if path.is_dir() && !name.as_encoded_bytes().starts_with(b".") {
            copy(&path, &to.join(name), extensions)?;
        } else if extensions.iter().any(|wanted| path.extension() == Some(wanted.as_ref())) {
            fs::create_dir_all(to)?;
            fs::copy(path, to.join(name))?;
        }
    }
    Ok(())
}

fn size(path: &Path) -> Result<u64> {
    if path.is_dir() { fs::read_dir(path)?.map(|entry| size(&entry?.path())).sum() } else { Ok(path.metadata()?.len()) }
}
