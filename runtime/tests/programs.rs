//! Programs as users run them, on every device that this machine has.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::thread;

use symfuse::device::ErrorKind;
use symfuse::prelude::*;
use symfuse::{Error, FaultKind, Result};

fn devices() -> Vec<Device> {
    [Device::cpu(), Device::emulated().unwrap()].into_iter().chain(Device::cuda(0)).collect()
}

fn floats(values: &[f32]) -> Array {
    values.to_vec().into()
}

#[track_caller]
fn refused<T: std::fmt::Debug>(result: Result<T>, words: &str) {
    let error = result.unwrap_err();
    assert!(matches!(error, Error::Refused(_)) && error.to_string().contains(words), "{error}");
}

/// `y = x + step`, where `step` is 1 unless it is given.
fn increment(device: &Device) -> Program {
    let g = Graph::new();
    g.output("y", g.input("x", F32, [g.size("n")]) + g.input("step", F32, ()).default(1));
    device.compile(&g).unwrap()
}

/// Adds `scale * x` to `total`, and gives the total from before.
fn accumulator(device: &Device) -> Program {
    let g = Graph::new();
    let total = g.variable("total", F32, [g.size("n")]).init(Init::Zeros);
    g.output("before", total);
    g.update(total, total + g.weight("scale", F32, ()).init(Init::Ones) * g.input("x", F32, [g.size("n")]));
    device.compile(&g).unwrap()
}

fn lookup(device: &Device) -> Program {
    let g = Graph::new();
    g.output("y", g.constant(vec![10f32, 20., 30.]).take(g.input("i", I64, [1]), 0));
    device.compile(&g).unwrap()
}

#[test]
fn reruns_see_new_sizes_values_and_defaults() -> Result<()> {
    for device in devices() {
        let program = increment(&device);
        for n in [3, 0, 1000, 1, 3] {
            let x = floats(&vec![2.; n]);
            assert_eq!(program.run([("x", &x)])?["y"], floats(&vec![3.; n]));
            assert_eq!(program.run([("step", &5f32.into()), ("x", &x)])?["y"], floats(&vec![7.; n]));
        }
    }
    Ok(())
}

#[test]
fn a_launch_spares_earlier_results_and_fills_the_callers_buffers() -> Result<()> {
    for device in devices() {
        let program = increment(&device);
        let mut results = vec![device.upload(&floats(&[0.]))?];
        for _ in 0..40 {
            results.push(program.launch([("x", results.last().unwrap())])?.take("y")?);
        }
        for (count, result) in results.iter().enumerate() {
            assert_eq!(result.download()?, floats(&[count as f32]));
        }
        let mut y = device.alloc(F32, &[1])?;
        assert_eq!(y.download()?, floats(&[0.]));
        program.launch_into([("x", &results[5])], [("y", &mut y)])?;
        assert_eq!(y.download()?, floats(&[6.]));
        y.copy_from(&results[9])?;
        assert_eq!(y.download()?, floats(&[9.]));
    }
    Ok(())
}

#[test]
fn sizes_may_be_given_or_pinned() -> Result<()> {
    let g = Graph::new();
    g.output("y", g.arange(g.size("n")));
    let n = |n| Sizes::from([("n".into(), n)]);
    for device in devices() {
        let program = device.compile(&g)?;
        refused(program.run(NO_INPUTS), "\"n\" has no value");
        assert_eq!(program.prepare(&n(4))?.outputs, [("y".into(), I64, vec![4])]);
        for size in [2, 3] {
            assert_eq!(program.with_sizes(&n(size)).run(NO_INPUTS)?["y"], Vec::from_iter(0..size as i64).into());
        }
        let mut options = Options::default();
        options.pinned = n(2);
        let pinned = device.compile_with(&g, &options)?;
        assert_eq!(pinned.run(NO_INPUTS)?["y"], vec![0i64, 1].into());
        refused(pinned.with_sizes(&n(3)).run(NO_INPUTS), "pinned to 2");
    }
    Ok(())
}

#[test]
fn variables_last_and_weights_freeze() -> Result<()> {
    for device in devices() {
        let mut program = accumulator(&device);
        refused(program.get("total"), "sizes are known");
        program.set("scale", &Array::from(3f32))?;
        program.set("scale", &device.upload(&2f32.into())?)?;
        program.prepare(&Sizes::from([("n".into(), 2)]))?;
        for before in [0., 2., 4.] {
            assert_eq!(program.run([("x", &floats(&[1., 1.]))])?["before"], floats(&[before; 2]));
        }
        assert_eq!(program.get("total")?, floats(&[6., 6.]));
        refused(program.set("scale", &Array::from(4f32)), "frozen");

        program.set("total", &floats(&[5.]))?;
        refused(program.run([("x", &floats(&[1., 1.]))]), "makes n = 1");
        program.launch([("x", &floats(&[1.]))])?;
        assert_eq!(program.get("total")?, floats(&[7.]));
    }
    Ok(())
}

#[test]
fn programs_share_state_and_threads_lose_no_update() -> Result<()> {
    for device in devices() {
        let (first, mut second) = (accumulator(&device), accumulator(&device));
        assert_eq!(second.share(&first)?, 2);
        let x = device.upload(&floats(&[1.; 3000]))?;
        thread::scope(|scope| {
            for program in [&first, &second].repeat(4) {
                scope.spawn(|| (0..10).for_each(|_| drop(program.launch([("x", &x)]).unwrap())));
            }
        });
        assert_eq!(first.get("total")?, floats(&[80.; 3000]));
        refused(second.set("total", &floats(&[0.])), "is shared");

        let g = Graph::new();
        g.output("y", g.weight("total", F32, [3000]));
        refused(device.compile(&g)?.share(&first), "a weight of");
    }
    Ok(())
}

#[test]
fn a_bad_index_fails_only_its_own_run() {
    for device in devices() {
        let program = lookup(&device);
        let run = |index: i64| match program.run([("i", &Array::from(vec![index]))]) {
            Ok(out) => assert_eq!(out["y"], floats(&[10. * (index + 1) as f32])),
            Err(Error::Fault(fault)) => assert_eq!(fault.kind, FaultKind::IndexOutOfRange { index, size: 3 }),
            Err(other) => panic!("{other}"),
        };
        thread::scope(|scope| (0..8).for_each(|_| drop(scope.spawn(|| (0..30).for_each(|at| run(at % 5))))));

        // Without a wait, the fault comes from the launch on `cpu` and from the next wait elsewhere, once.
        let launch = |index: i64| program.launch([("i", &device.upload(&vec![index].into())?)])?["y"].download();
        assert!(matches!(launch(3), Err(Error::Fault(_))));
        assert_eq!(launch(-1).unwrap(), floats(&[30.]));

        // A thread that has gone leaves its fault to its own results, not to the thread that inherits its stream.
        let orphan = thread::scope(|scope| scope.spawn(|| program.launch([("i", &Array::from(vec![3i64]))])).join());
        let heir = || increment(&device).run([("x", &floats(&[1.]))]).unwrap();
        thread::scope(|scope| scope.spawn(heir).join().unwrap());
        assert!(matches!(orphan.unwrap().and_then(|out| out["y"].download()), Err(Error::Fault(_))));

        // Another thread's wait does not hide it from the thread that launched the run.
        if let Ok(out) = program.launch([("i", &Array::from(vec![3i64]))]) {
            let elsewhere = thread::scope(|scope| scope.spawn(|| device.synchronize()).join().unwrap());
            assert!(matches!((elsewhere, out["y"].download()), (Err(Error::Fault(_)), Err(Error::Fault(_)))));
        }
        device.synchronize().unwrap();
    }
}

#[test]
fn mistakes_are_refused_with_their_cause() -> Result<()> {
    for device in devices() {
        let (program, mut stateful, x) = (increment(&device), accumulator(&device), floats(&[1.]));
        refused(program.run(NO_INPUTS), "\"x\", an input");
        refused(program.run([("x", &x), ("stpe", &x)]), "did you mean \"step\"?");
        refused(program.run([("x", &x), ("x", &x)]), "twice");
        refused(program.run([("x", &Array::from(vec![1f64]))]), "holds f32, but was given f64");
        refused(program.run([("x", &x)])?.get("z"), "no output named \"z\"");
        refused(program.launch_into([("x", &x)], [("y", &mut device.alloc(F32, &[2])?)]), "its buffer is f32[2]");
        refused(stateful.run([("x", &x), ("total", &x)]), "not an input");
        refused(stateful.set("x", &x), "is an input");
        refused(stateful.set("scale", &x), "was given [1]");
        refused(device.alloc(F32, &[usize::MAX, 2]), "more bytes");
        let other = if device == Device::cpu() { Device::emulated()? } else { Device::cpu() };
        refused(program.run([("x", &other.upload(&x)?)]), "but the program is on");
    }
    Ok(())
}

#[test]
fn a_device_that_ran_out_of_memory_names_the_line_and_still_works() -> Result<()> {
    for device in devices() {
        let (Err(Error::Device(error)), line) = (device.alloc(U8, &[1 << 60]), line!()) else { panic!() };
        assert!(matches!(error.kind, ErrorKind::OutOfMemory { requested: Some(0x1000_0000_0000_0000), .. }));
        assert_eq!(error.location.map(|at| (at.file(), at.line())), Some((file!(), line)));
        assert_eq!(device.alloc(U8, &[1])?.download()?, vec![0u8].into());
    }
    Ok(())
}

#[test]
fn devices_are_named_and_a_missing_gpu_is_an_error() {
    for device in devices() {
        assert_eq!(device.to_string().parse::<Device>().unwrap(), device);
    }
    refused("cuda:x".parse::<Device>(), "not a device");
    let Err(Error::Device(error)) = Device::cuda(1000) else { panic!() };
    let has_gpu = Device::best().unwrap() != Device::cpu();
    assert_eq!(error.kind, if has_gpu { ErrorKind::InvalidDevice } else { ErrorKind::NoDevice });
    assert!(error.to_string().contains("help:"));
    assert_eq!(symfuse::doctor::report().driver.is_found(), has_gpu);
}

#[test]
fn kernels_assemble_without_a_gpu_or_nvrtc_is_named_as_missing() -> Result<()> {
    let kernels = lookup(&Device::emulated()?).explain(&Sizes::new())?.sources;
    let has_nvrtc = symfuse::doctor::report().nvrtc.is_found();
    for arch in [75, 80, 90] {
        match symfuse::assemble(arch, &kernels) {
            Err(Error::Missing { help, .. }) => assert!(!has_nvrtc && help.contains("pip install")),
            result => assert!(result.is_ok() && has_nvrtc, "{result:?}"),
        }
    }
    refused(symfuse::assemble(12, &kernels), "sm_12");
    Ok(())
}

struct Counting;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_rerun_on_the_same_buffers_allocates_nothing() -> Result<()> {
    fn shareable<T: Send + Sync + 'static>(value: T) -> T {
        value
    }
    for device in &devices()[1..] {
        // The emulation of a kernel allocates, so this plan only copies.
        let g = Graph::new();
        g.output("y", g.input("x", F32, [g.size("n")]));
        let (program, x) = shareable((device.compile(&g)?, device.alloc(F32, &[100])?));
        let mut y = device.alloc(F32, &[100])?;
        program.launch_into([("x", &x)], [("y", &mut y)])?;
        let before = ALLOCATIONS.get();
        program.launch_into([("x", &x)], [("y", &mut y)])?;
        assert_eq!(ALLOCATIONS.get(), before);
    }
    Ok(())
}
