//! The device layer's memory, copies, streams and errors.

use std::process::Command;

use anyhow::{Result, bail, ensure};
use bytemuck::{Pod, Zeroable};
use symfuse::device::cudarc::driver::CudaContext;
use symfuse::device::{self, DeviceVec, ErrorKind, Grid, Pinned, Pinning, Source, View, copy};
use symfuse::prelude::*;
use symfuse::{Error, FaultKind};

use crate::suite::{Runner, Suite};

/// Adds a case for the devices that have memory and streams.
pub(super) fn on_gpus(s: &mut Suite, name: &str, body: fn(&Device) -> Result<()>) {
    let body = move |runner: &Runner| if let Runner::Device(device) = runner { body(device) } else { Ok(()) };
    s.add(name, body).too_large_for(&["cpu", "assemble"]);
}

/// The device's error in `result`, which must name a line of the cases.
pub(super) fn failure<T>(result: symfuse::Result<T>) -> Result<device::Error> {
    match result {
        Err(Error::Device(error)) if error.location.is_some_and(|at| at.file().contains("cases")) => Ok(error),
        Err(other) => bail!("expected an error of the device's with its line, but got: {other}"),
        Ok(_) => bail!("expected an error"),
    }
}

/// Checks that `result` fails in the way `kind`, with `words` in its message.
pub(super) fn fails<T>(result: symfuse::Result<T>, kind: ErrorKind, words: &str) -> Result<()> {
    let error = failure(result)?;
    ensure!(error.kind == kind && error.to_string().contains(words), "expected {kind:?} and {words:?}: {error}");
    Ok(())
}

fn is_real(device: &Device) -> bool {
    device.to_string().starts_with("cuda")
}

/// This executable, set to run one case of this file on `device`.
fn child(device: &Device, case: &str) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    let runner = if is_real(device) { "cuda" } else { "emulated" };
    command.args(["--exact", &format!("{runner}::memory::{case}")]).env(CHILD, "1");
    Ok(command)
}

const CHILD: &str = "SYMFUSE_TEST_CHILD";

#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Colour([u8; 3]);

fn doubling(device: &Device) -> Result<Program> {
    let g = Graph::new();
    g.output("y", g.input("x", I32, [g.size("n")]) * 2);
    Ok(device.compile(&g)?)
}

pub fn cases(s: &mut Suite) {
    errors(s);
    copies(s);
    streams(s);
    lending(s);
}

fn errors(s: &mut Suite) {
    on_gpus(s, "devices_are_listed_and_chosen", |device| {
        let (listed, properties) = (device::list()?, device.properties()?);
        ensure!(properties.name == device.name() && properties.threads_per_block == 1024);
        ensure!(listed.contains(&properties) == is_real(device));
        ensure!((1..=properties.memory_bytes).contains(&device.free_bytes()?));
        let absent = if listed.is_empty() { ErrorKind::NoDevice } else { ErrorKind::InvalidDevice };
        fails(Device::cuda(listed.len()), absent, "help:")?;
        ensure!(Device::cpu().new_stream().is_err_and(|error| error.to_string().contains("use emulated")));
        if is_real(device) && std::env::var_os(CHILD).is_none() {
            let hidden = child(device, "devices_are_listed_and_chosen")?.env("CUDA_VISIBLE_DEVICES", "-1").output()?;
            ensure!(String::from_utf8_lossy(&hidden.stderr).contains(&ErrorKind::NoDevice.to_string()), "{hidden:?}");
        }
        Ok(())
    });
    on_gpus(s, "the_device_works_after_running_out_of_memory", |device| {
        for len in [1 << 48, usize::MAX] {
            let error = failure(DeviceVec::<u16>::zeros(device, len))?;
            let ErrorKind::OutOfMemory { requested, free: Some(free), .. } = error.kind else { bail!("{error}") };
            ensure!(requested == Some(len.saturating_mul(2)) && free <= device.properties()?.memory_bytes);
        }
        ensure!(DeviceVec::filled(device, 3, 7u16)?.to_vec()? == [7; 3]);
        Ok(())
    });
    on_gpus(s, "every_call_after_a_crash_says_so", |device| {
        if std::env::var_os(CHILD).is_none() {
            let ran = child(device, "every_call_after_a_crash_says_so")?.output()?;
            let said = String::from_utf8_lossy(&ran.stdout);
            ensure!(ran.status.success() && said.contains("1 passed"), "{said}");
            return Ok(());
        }
        let kernel = device.kernel(&Source::new("__global__ void crash() { __trap(); }"), "crash")?;
        let (survivor, stream) = (DeviceVec::<u8>::zeros(device, 1)?, device.new_stream()?);
        // SAFETY: the kernel touches no memory.
        let crash = unsafe { kernel.launch(Grid::new(1, 1), []) }.and_then(|()| device.synchronize());
        let later = [survivor.to_vec().map(drop), device.alloc(F32, &[1]).map(drop), stream.synchronize()];
        for result in [crash].into_iter().chain(later) {
            let error = failure(result)?;
            ensure!(matches!(error.kind, ErrorKind::LaunchFailed(_)), "{error}");
        }
        Ok(())
    });
    on_gpus(s, "an_empty_buffer_has_a_shape_that_can_be_counted", |device| {
        let shaped = |shape: &[usize]| DeviceVec::<f32>::zeros(device, 0)?.into_buffer(shape);
        ensure!(shaped(&[5, 0])?.bytes() == 0);
        ensure!(shaped(&[usize::MAX, 0]).is_err_and(|error| error.to_string().contains("more bytes")));
        Ok(())
    });
    on_gpus(s, "bounds_are_checked", |device| {
        let mut ten = DeviceVec::<f32>::zeros(device, 10)?;
        let invalid = ErrorKind::InvalidValue;
        fails(ten.view().range(4..11), invalid.clone(), "4..11 is not within axis 0 of f32[10]")?;
        fails(ten.view().range(..=usize::MAX), invalid.clone(), "is not within")?;
        fails(ten.view().slice(1, ..), invalid.clone(), "no axis 1")?;
        fails(ten.view().reshape([3, 3]), invalid.clone(), "the counts differ")?;
        fails(ten.view().strided([2, 4], [7, 1]), invalid.clone(), "too small")?;
        fails(ten.view().strided([3], [usize::MAX / 2 + 1]), invalid.clone(), "too small")?;
        fails(ten.view().strided([5], [2])?.strided([5], [1]), invalid.clone(), "not adjacent")?;
        fails(copy(&[0f32; 11], &mut ten), invalid.clone(), "cannot copy f32[11] to f32[10]")?;
        fails(copy(&[0f32; 2], &mut [0f32; 2]), invalid, "neither side")?;
        ensure!(ten.view().range(10..)?.to_vec()?.is_empty() && DeviceVec::<u8>::zeros(device, 0)?.to_vec()?.is_empty());
        Ok(())
    });
}

fn copies(s: &mut Suite) {
    on_gpus(s, "fills_keep_to_their_views", |device| {
        let (black, teal) = (Colour([0; 3]), Colour([0, 128, 129]));
        let mut colours = DeviceVec::zeros(device, 1001)?;
        colours.view_mut().range(1..1000)?.fill(teal)?;
        ensure!(colours.to_vec()? == [&[black][..], &[teal; 999], &[black]].concat());

        let mut numbers = DeviceVec::filled(device, 9, 1.5f32)?;
        numbers.view_mut().reshape([3, 3])?.slice(1, 1..2)?.fill(-2.0)?;
        numbers.view_mut().range(8..)?.fill_bytes(0)?;
        ensure!(numbers.to_vec()? == [1.5, -2., 1.5, 1.5, -2., 1.5, 1.5, -2., 0.]);

        let mut buffer = device.alloc(F64, &[2, 2])?;
        buffer.view_mut::<f64>()?.range(1..)?.fill(0.1)?;
        ensure!(buffer.download()?.as_slice::<f64>()? == [0., 0., 0.1, 0.1] && buffer.view::<f32>().is_err());
        Ok(())
    });
    on_gpus(s, "rectangles_go_to_within_and_from_a_device", |device| {
        let all = Vec::from_iter(0..1000u16);
        let layouts = [[210, 21, 1], [200, 20, 1], [131, 13, 1], [35, 7, 1], [1, 4, 20], [3, 100, 12], [35, 7, 2]];
        let shape = [4, 5, 3];
        let offsets = |[a, b, c]: [usize; 3]| (0..60).map(move |at| at / 15 * a + at / 3 % 5 * b + at % 3 * c);
        for (&from, &to) in layouts.iter().zip(layouts.iter().cycle().skip(1)) {
            let [mut first, mut second] = [DeviceVec::zeros(device, 1000)?, DeviceVec::zeros(device, 1000)?];
            copy(View::from(&all).range(5..)?.strided(shape, from)?, first.view_mut().strided(shape, to)?)?;
            copy(first.view().strided(shape, to)?, second.view_mut().range(3..)?.strided(shape, from)?)?;
            let mut expected = vec![0; 1000];
            offsets(from).for_each(|at| expected[at + 3] = all[at + 5]);
            ensure!(second.to_vec()? == expected, "from {from:?} to {to:?}");
            ensure!(first.view().strided(shape, to)?.to_vec()? == Vec::from_iter(offsets(from).map(|at| all[at + 5])));
        }
        Ok(())
    });
    on_gpus(s, "copies_cross_devices", |device| {
        let others = (1..device::list()?.len()).map(Device::cuda).chain([Device::emulated()]);
        for other in others.filter_map(Result::ok) {
            let (here, mut there) = (DeviceVec::from_slice(device, &[1, 2, 3, 4, 5, 6])?, DeviceVec::zeros(&other, 4)?);
            other.new_stream()?.copy(here.view().reshape([2, 3])?.slice(1, 1..)?, &mut there)?;
            let mut back = DeviceVec::zeros(device, 4)?;
            copy(&there, &mut back)?;
            ensure!(back.to_vec()? == [2, 3, 5, 6]);
        }
        Ok(())
    });
    on_gpus(s, "pinned_memory_waits_for_its_copies", |device| {
        let (len, stream, plain) = (1 << 20, device.new_stream()?, Pinning::default());
        let (mut middle, mine) = (DeviceVec::zeros(device, len)?, vec![0u32; len]);
        let place = mine.as_ptr();
        let mut back = Pinned::register(device, mine, plain.portable())?;
        for (round, flags) in (1..).zip([plain, plain.portable().mapped(), plain.write_combined()]) {
            let mut out = Pinned::zeros(device, len, flags)?;
            out.as_mut_slice()?.fill(round);
            stream.copy(&out, &mut middle)?;
            out.as_mut_slice()?.fill(0);
            device.stream()?.copy(&middle, &mut back)?;
            ensure!(back.as_slice()?.iter().all(|&value| value == round));
        }
        let mine = back.into_vec()?;
        ensure!(mine.as_ptr() == place && mine[len - 1] == 3);
        fails(Pinned::register(device, mine, plain.write_combined()), ErrorKind::InvalidValue, "only new memory")
    });
}

fn streams(s: &mut Suite) {
    on_gpus(s, "a_pipeline_over_three_streams_keeps_its_order", |device| {
        let (program, len) = (doubling(device)?, 1 << 18);
        let [up, work, down] = [device.new_stream()?, device.new_stream()?, device.new_stream()?];
        let (mut x, mut y) = (device.alloc(I32, &[len])?, device.alloc(I32, &[len])?);
        let pinned = |value| Pinned::register(device, vec![value; len], Pinning::default());
        let mut batches = (0..8).map(pinned).collect::<symfuse::Result<Vec<Pinned<i32>>>>()?;
        let start = up.record()?;
        for batch in &mut batches {
            up.copy(&*batch, x.view_mut()?)?;
            work.enter(|| program.launch_into([("x", &x)], [("y", &mut y)]))?;
            down.copy(y.view()?, batch)?;
        }
        let end = down.record()?;
        work.wait_for(&end)?;
        while !work.is_idle()? {
            std::thread::yield_now();
        }
        ensure!(end.is_done()? && !end.since(&start)?.is_zero() && start.since(&end)?.is_zero());
        for (value, batch) in (0..).zip(&batches) {
            ensure!(batch.as_slice()?.iter().all(|&got| got == 2 * value));
        }
        Ok(())
    });
    on_gpus(s, "a_fault_reaches_the_reader_of_a_copy", |device| {
        let g = Graph::new();
        g.output("y", g.input("x", F32, [3]).take(g.input("at", I64, [1]), 0));
        let (program, x, at) = (device.compile(&g)?, device.alloc(F32, &[3])?, device.upload(&vec![3i64].into())?);
        let (work, mut result) = (device.new_stream()?, Pinned::<f32>::zeros(device, 1, Pinning::default())?);
        let outputs = work.enter(|| program.launch([("x", &x), ("at", &at)]))?;
        device.new_stream()?.copy(outputs["y"].view()?, &mut result)?;
        let expected = FaultKind::IndexOutOfRange { index: 3, size: 3 };
        ensure!(matches!(result.as_slice(), Err(Error::Fault(fault)) if fault.kind == expected));
        Ok(work.synchronize()?)
    });
}

fn lending(s: &mut Suite) {
    on_gpus(s, "a_program_runs_on_a_lent_pointer", |device| {
        let (program, mut theirs) = (doubling(device)?, DeviceVec::from_slice(device, &[1, 2, 3, 4, 5, 6, 7, 8])?);
        let default_stream = std::ptr::null_mut();
        // SAFETY: the buffers are the two halves of the vector, which outlives them.
        let run = |address: u64| unsafe {
            fails(Buffer::from_raw(device, address + 4, I32, &[1]), ErrorKind::InvalidValue, "multiple of 16")?;
            let (x, mut y) = (Buffer::from_raw(device, address, I32, &[4])?, Buffer::from_raw(device, address + 16, I32, &[4])?);
            device.on_foreign_stream(default_stream, || program.launch_into([("x", &x)], [("y", &mut y)]))??;
            anyhow::Ok(())
        };
        // SAFETY: the work is ordered on the stream that it is given.
        unsafe { theirs.view_mut().lend(default_stream, run)?? };
        ensure!(theirs.to_vec()? == [1, 2, 3, 4, 2, 4, 6, 8]);
        Ok(())
    });
    let with_cudarc = |runner: &Runner| {
        let Runner::Device(device) = runner else { return Ok(()) };
        // Its first stream makes cudarc wait for the whole context, which fails while another case records a run.
        let context = CudaContext::new(0)?;
        let (program, stream) = (doubling(device)?, context.new_stream().or_else(|_| context.new_stream())?);
        let x = DeviceVec::from_cudarc(device, stream.clone_htod(&[1, 2, 3])?)?.into_buffer(&[3])?;
        let mut y = program.launch([("x", &x)])?.take("y")?.into_vec::<i32>()?;
        let x = x.into_vec::<i32>()?.into_cudarc()?;
        y.lend_to_cudarc(&stream, |mut y| stream.memcpy_dtod(&x.slice(..1), &mut y.slice_mut(2..)))??;
        ensure!(y.to_vec()? == [2, 4, 1] && stream.clone_dtoh(&x)? == [1, 2, 3]);
        fails(y.into_cudarc(), ErrorKind::InvalidValue, "did not come from cudarc")?;
        fails(DeviceVec::from_cudarc(&Device::cpu(), x), ErrorKind::InvalidContext, "primary context of cpu")
    };
    s.add("memory_goes_to_and_from_cudarc", with_cudarc).too_large_for(&["cpu", "emulated", "assemble"]);
}
