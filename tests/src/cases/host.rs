//! A GPU in a process that is not ours alone: the host program's context, a fork, and libraries that do not work.
//! `runtime/tests/mock_gpu` has more of each, against mocks.

use std::process::Command;
use std::{env, fs, ptr};

use anyhow::{Result, ensure};
use symfuse::device::cudarc::driver::{CudaContext, sys};
use symfuse::device::{DeviceVec, ErrorKind};
use symfuse::prelude::*;
use symfuse::{Error, Feed};

use crate::suite::{Runner, Suite};

const CHILD: &str = "SYMFUSE_TEST_CHILD";

pub fn cases(s: &mut Suite) {
    alone(s, "the_threads_context_is_kept", &[], context_is_kept);
    alone(s, "a_forked_child_is_refused", &[], forked_child_is_refused);
    let cublaslt = &["libcublasLt.so.13", "libcublasLt.so.12"];
    alone(s, "a_broken_cublaslt_gives_way", cublaslt, |device| is_right_without(device, &["cublas", "cudnn", "cuSOLVER"]));
    let others = &["libcudnn.so.9", "libcusolver.so.12", "libcusolver.so.11"];
    alone(s, "a_broken_cudnn_and_cusolver_give_way", others, |device| is_right_without(device, &["cudnn", "cuSOLVER"]));
    alone(s, "a_broken_nvrtc_gives_way_to_the_next", &["libnvrtc.so.13", "libnvrtc.so.12"], |device| {
        ensure!(Device::best()? == *device);
        negates(&negation(device)?)
    });
}

/// Adds a case for a GPU that runs in a process of its own, in which the `broken` files are found before any others.
fn alone(s: &mut Suite, name: &'static str, broken: &'static [&str], body: fn(&Device) -> Result<()>) {
    let case = move |runner: &Runner| {
        if let (Runner::Device(device), Some(_)) = (runner, env::var_os(CHILD)) {
            return body(device);
        }
        let folder = tempfile::tempdir()?;
        broken.iter().try_for_each(|file| fs::write(folder.path().join(file), "not a library"))?;
        let others = env::var_os("SYMFUSE_CUDA_PATH").unwrap_or_default();
        let folders = env::join_paths([folder.path().to_owned()].into_iter().chain(env::split_paths(&others)))?;
        let mut child = Command::new(env::current_exe()?);
        child.args(["--exact", &format!("cuda::host::{name}")]).env(CHILD, "1").env("SYMFUSE_CUDA_PATH", folders);
        let output = child.output()?;
        let printed = String::from_utf8([output.stdout, output.stderr].concat())?;
        ensure!(output.status.success() && printed.contains("1 passed"), "{}\n{printed}", output.status);
        Ok(())
    };
    s.add(name, case).too_large_for(&["cpu", "emulated", "assemble"]);
}

fn negation(device: &Device) -> Result<Program> {
    let g = Graph::new();
    g.output("y", -g.input("x", I32, [2]));
    Ok(device.compile(&g)?)
}

fn negates(program: &Program) -> Result<()> {
    ensure!(program.run([("x", &Array::from([1, 2]))])?["y"] == Array::from([-1, -2]));
    Ok(())
}

/// Checks work that suits each library, and that no step's name starts with one of `libraries`.
fn is_right_without(device: &Device, libraries: &[&str]) -> Result<()> {
    let g = Graph::new();
    let input = |name: &str, shape: &[usize]| g.input(name, F64, shape);
    let x = input("x", &[256, 320]);
    g.output("product", x.matmul(input("w", &[320, 512])));
    g.output("conv", input("image", &[4, 64, 64, 64]).conv(input("filters", &[64, 64, 3, 3]), None, Conv::new()));
    g.output("factor", (x.matmul(x.t()) + g.eye(F64, 256)).cholesky());
    let (mut program, mut feed) = (device.compile(&g)?, Feed::new(&g)?);
    feed.randomize(0)?;
    let checked = symfuse::check(device, &Options::default(), &feed)?;
    ensure!(checked.passed(), "{checked}");
    feed.run(&mut program)?;
    let plan = program.explain(&Sizes::new())?;
    ensure!(!plan.steps.iter().any(|step| libraries.iter().any(|name| step.name.starts_with(name))), "{plan}");
    Ok(())
}

fn context_is_kept(device: &Device) -> Result<()> {
    let primary = CudaContext::new(0)?;
    let separate = CudaContext::new_non_primary(0, 0)?;
    for theirs in [ptr::null_mut(), separate.cu_ctx(), primary.cu_ctx()] {
        let (stream, mut current) = (primary.default_stream(), ptr::null_mut());
        let slice = stream.clone_htod(&[1, 2])?;
        for context in [ptr::null_mut(), ptr::null_mut(), theirs] {
            // SAFETY: the context is alive. Null pops one, and no more than two are on the thread's stack.
            unsafe { sys::cuCtxSetCurrent(context).result()? };
        }
        let mut is_kept = |after: &str| {
            // SAFETY: the pointer is to a local.
            unsafe { sys::cuCtxGetCurrent(&mut current).result()? };
            ensure!(current == theirs, "after {after} the context is {current:?}, not {theirs:?}");
            Ok(())
        };
        let program = negation(device)?;
        negates(&program)?;
        is_kept("a run")?;
        is_right_without(device, &[])?;
        is_kept("calls to the libraries")?;
        let mut adopted = DeviceVec::from_cudarc(device, slice)?;
        adopted.lend_to_cudarc(&stream, |mut view| stream.memset_zeros(&mut view))??;
        ensure!(adopted.to_vec()? == [0, 0]);
        is_kept("sharing with cudarc")?;
        drop((program, adopted));
        device.clear_memory_cache();
        is_kept("drops")?;
    }
    Ok(())
}

fn forked_child_is_refused(device: &Device) -> Result<()> {
    let (program, x) = (negation(device)?, device.upload(&Array::from([1, 2]))?);
    negates(&program)?;
    // SAFETY: no other thread is doing anything, and the child ends without returning.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let outcomes = [program.run([("x", &x)]).map(drop), x.download().map(drop), Device::best().map(drop)];
        let is_refused = |outcome| matches!(outcome, Err(Error::Device(error)) if error.kind == ErrorKind::Forked);
        let all_refused = outcomes.into_iter().all(is_refused);
        drop((program, x));
        device.clear_memory_cache();
        // SAFETY: it may always be called.
        unsafe { libc::_exit(i32::from(!all_refused)) };
    }
    let mut status = 0;
    // SAFETY: the pointer is to a local.
    ensure!(unsafe { libc::waitpid(child, &mut status, 0) } == child && status == 0, "the child's status is {status}");
    ensure!(x.download()? == Array::from([1, 2]));
    negates(&program)
}
