//! What the runtime makes of NVIDIA's driver and libraries, with mocks in their place. No kernel runs.
//!
//! A process finds its libraries once, so each test starts itself again on a [`Machine`], where it runs only what it
//! gives to [`in_child`].

mod machine;

use std::ffi::c_void;
use std::{fs, ptr};

use machine::{Machine, has, in_child};
use symfuse::device::cudarc::driver::sys;
use symfuse::device::{self, DeviceVec, ErrorKind, Pinned};
use symfuse::prelude::*;
use symfuse::{Error, Feed, Result};

const NVRTC: &str = "first/libnvrtc.so.13";

/// No real NVRTC knows this architecture, so those that the machine has besides make no difference.
const FUTURE: &str = "129";

fn with_nvrtc(architectures: &str) -> Machine {
    let machine = Machine::new(architectures);
    machine.build("nvrtc", NVRTC, &["NEWEST=86"]);
    machine
}

fn negation(device: &Device) -> Result<Program> {
    let g = Graph::new();
    g.output("y", -g.input("x", F32, [4]));
    device.compile(&g)
}

/// Runs a program on the best device, and prints that, whether NVRTC was loaded for it, and what `doctor` says.
fn run_on_the_best_device() -> Result<()> {
    let device = Device::best()?;
    negation(&device)?.run([("x", &Array::from([1f32; 4]))])?;
    let loaded = fs::read_to_string("/proc/self/maps").unwrap().contains("libnvrtc");
    println!("ran on {}, NVRTC loaded: {loaded}\n{}", Device::best()?, symfuse::doctor::report());
    Ok(())
}

#[test]
fn the_first_nvrtc_that_knows_the_gpu_is_taken() {
    in_child(run_on_the_best_device);
    let machine = with_nvrtc(FUTURE);
    let unknown = "no NVRTC that was found knows sm_129: ";
    let printed = machine.run();
    has(&printed, &["ran on cpu", "is for sm_75 to sm_86", &format!("cuda:0: {unknown}")]);
    has(&printed, &[&format!("NVRTC         {unknown}")]);

    machine.build("nvrtc", "second/libnvrtc.so.13", &["NEWEST=129"]);
    let chosen = format!("NVRTC         13.0, {}", machine.path("second/libnvrtc.so.13").display());
    has(&machine.run(), &["ran on cuda:0, NVRTC loaded: true", &chosen]);
    has(&machine.run(), &["ran on cuda:0, NVRTC loaded: false"]);

    machine.build("nvrtc", NVRTC, &["NEWEST=129", "NO_BUILTINS"]);
    has(&machine.run(), &["ran on cuda:0", &chosen]);
    fs::write(machine.path(NVRTC), "not a library").unwrap();
    has(&machine.run(), &["ran on cuda:0", &chosen]);
    fs::remove_file(machine.path("second/libnvrtc.so.13")).unwrap();
    has(&machine.run(), &["ran on cpu", "NVRTC does not load"]);
}

#[test]
fn the_best_device_is_cpu_if_no_gpu_can_be_used() {
    in_child(run_on_the_best_device);
    let mut machine = with_nvrtc("86");
    for (variable, value, usual, reason) in [
        ("MOCK_GPUS", "61", "86", "sm_61 is not a supported architecture"),
        ("MOCK_CUDA", "11080", "13000", "driver is for CUDA 11.8"),
        ("MOCK_INIT", "803", "0", "until the next reboot"),
        ("MOCK_INIT", "999", "0", "CUDA_ERROR_UNKNOWN"),
        ("MOCK_RETAIN", "46", "0", "another process has the GPU"),
        ("MOCK_RETAIN", "2", "0", "out of memory"),
    ] {
        let printed = machine.set(variable, value).run();
        has(&printed, &["ran on cpu"]);
        let warnings: Vec<_> = printed.split("warning: symfuse cannot use a GPU").skip(1).collect();
        assert!(matches!(warnings[..], [warning] if warning.contains(reason)), "{printed}");
        machine.set(variable, usual);
    }
    for (gpus, outcome) in [("", "ran on cpu"), ("86", "ran on cuda:0"), ("61 86", "ran on cuda:1")] {
        let printed = machine.set("MOCK_GPUS", gpus).run();
        assert!(printed.contains(outcome) && !printed.contains("warning"), "{printed}");
        assert_eq!(printed.contains("sm_61, 1 GiB, not supported"), gpus.contains("61"), "{printed}");
    }
}

/// Runs work for each library, and prints how often each was called.
fn count_library_calls() -> Result<()> {
    let g = Graph::new();
    let input = |name: &str, shape: &[usize]| g.input(name, F64, shape);
    let x = input("x", &[512, 256]);
    g.output("usual", x.matmul(input("w", &[256, 1024])));
    g.output("without_algorithm", input("z", &[512, 256]).matmul(input("v", &[256, 1000])));
    g.output("conv", input("image", &[4, 64, 64, 64]).conv(input("filters", &[64, 64, 3, 3]), None, Conv::new()));
    g.output("factor", input("matrix", &[256, 256]).cholesky());
    let (mut program, mut feed) = (Device::best()?.compile(&g)?, Feed::new(&g)?);
    feed.randomize(0)?;
    feed.run(&mut program)?;
    let steps = program.explain(&Sizes::new())?.steps;
    let calls =
        ["cublasLt", "cudnn", "cuSOLVER"].map(|name| steps.iter().filter(|it| it.name.starts_with(name)).count());
    println!("calls: {calls:?}\n{}", symfuse::doctor::report());
    Ok(())
}

#[test]
fn a_library_that_cannot_do_a_call_gives_way_to_generated_kernels() {
    in_child(count_library_calls);
    let mut machine = with_nvrtc("86");
    let file = |name: &str| format!("first/lib{name}");
    machine.build("optional", "whole.so", &[]);
    let restore =
        |machine: &Machine, name: &str| fs::copy(machine.path("whole.so"), machine.path(&file(name))).unwrap();
    let cudnn = ["cudnn.so.9", "cudnn_graph.so.9", "cudnn_ops.so.9", "cudnn_cnn.so.9"];
    for name in cudnn.iter().chain(&["cublasLt.so.13", "cublas.so.13", "cusolver.so.12"]) {
        restore(&machine, name);
    }
    let printed = machine.run();
    assert!(printed.contains("calls: [1, 1, 1]") && !printed.contains("warning"), "{printed}");

    // Without cuDNN the convolution is one more product.
    for (name, calls, library) in [
        ("cublasLt.so.13", "calls: [0, 0, 0]", "cuBLASLt"),
        ("cudnn.so.9", ", 0, 1]", "cuDNN"),
        ("cudnn_cnn.so.9", ", 0, 1]", "cuDNN"),
        ("cublas.so.13", "calls: [1, 1, 0]", "cuBLAS"),
        ("cusolver.so.12", "calls: [1, 1, 0]", "cuSOLVER"),
    ] {
        fs::write(machine.path(&file(name)), "not a library").unwrap();
        let (printed, problem) = (machine.run(), format!("{library} does not load"));
        has(&printed, &[calls, &format!("  {problem}"), &format!("generated kernels, because {problem}")]);
        assert_eq!(printed.matches("warning").count(), 1, "{printed}");
        restore(&machine, name);
    }

    fs::copy(machine.path(NVRTC), machine.path(&file("cudnn.so.9"))).unwrap();
    has(&machine.run(), &[", 0, 1]", "undefined symbol: cudnn"]);
    restore(&machine, "cudnn.so.9");
    machine.build("optional", &file("cublasLt.so.13"), &["UNRESOLVED"]);
    has(&machine.run(), &["calls: [0, 0, 0]", "undefined symbol: absent"]);
    restore(&machine, "cublasLt.so.13");

    for (failing, calls) in [
        ("cublasLtCreate", "calls: [0, 1, 1]"),
        ("cudnnCreate", ", 0, 1]"),
        ("cusolverDnCreate", "calls: [1, 1, 0]"),
        ("cudnnGetConvolutionForwardWorkspaceSize cublasLtMatmulAlgoGetHeuristic", "calls: [0, 0, 1]"),
    ] {
        has(&machine.set("MOCK_FAILING", failing).run(), &[calls]);
    }
}

#[test]
fn a_library_is_called_in_every_phase_of_a_run_in_anothers_memory() {
    in_child(|| {
        let g = Graph::new();
        let saved = Vec::from_iter((0..6).map(|layer| g.input(format!("x{layer}"), F64, [2048, 2048])));
        let mut dy = g.input("dy", F64, [2048, 2048]);
        for (layer, x) in saved.into_iter().enumerate() {
            g.output(format!("dw{layer}"), x.matmul(dy));
            dy = dy.matmul(x).tanh();
        }
        let program = Device::cuda(0)?.compile(&g)?;
        let launcher = program.launcher(&Sizes::new(), &[0, 1, 2, 3, 4, 5])?;
        let buffers = vec![1 << 20; launcher.outputs.len() + launcher.scratch_bytes.len()];
        for phase in 0..launcher.phases.len() {
            // SAFETY: the mock touches no memory.
            unsafe { launcher.launch(phase, ptr::null_mut(), vec![1 << 20; 7], &buffers)? };
        }
        println!("several phases: {}\n{}", launcher.phases.len() > 1, program.explain(&Sizes::new())?);
        Ok(())
    });
    let machine = with_nvrtc("86");
    machine.build("optional", "first/libcublasLt.so.13", &[]);
    has(&machine.run(), &["several phases: true", "cublasLtMatmul"]);
}

#[test]
fn every_call_leaves_the_threads_context_as_it_was() {
    in_child(|| {
        for theirs in [ptr::null_mut::<c_void>(), ptr::dangling_mut()] {
            // SAFETY: the mock only stores the pointer.
            unsafe { sys::cuCtxSetCurrent(theirs.cast()) };
            let is_kept = |after: &str| {
                let mut current = ptr::null_mut();
                // SAFETY: the pointer is to a local.
                unsafe { sys::cuCtxGetCurrent(&mut current) };
                assert_eq!(current.cast(), theirs, "after {after}");
            };
            let (device, other) = (Device::cuda(1)?, Device::cuda(0)?);
            let (program, x) = (negation(&device)?, device.upload(&Array::from([1f32; 4]))?);
            is_kept("an upload");
            let y = program.launch([("x", &x)])?;
            is_kept("a launch");
            y["y"].download()?;
            is_kept("a download");
            let (stream, mut pinned) = (device.new_stream()?, Pinned::<u8>::zeros(&device, 4, Default::default())?);
            let (mut near, far) = (DeviceVec::<u8>::zeros(&device, 4)?, DeviceVec::<u8>::zeros(&other, 4)?);
            stream.copy(&far, &mut near)?;
            stream.copy(&near, &mut pinned)?;
            let event = stream.record()?;
            event.is_done()?;
            device.free_bytes().and(device.synchronize())?;
            is_kept("copies and waits");
            drop((program, x, y, stream, pinned, near, far, event));
            device.clear_memory_cache();
            is_kept("drops");
        }
        Ok(())
    });
    with_nvrtc("86 86").run();
}

#[test]
fn a_forked_child_gets_an_error_and_never_calls_the_driver() {
    in_child(|| {
        let device = Device::best()?;
        let (program, x) = (negation(&device)?, device.upload(&Array::from([1f32; 4]))?);
        let (stream, pinned) = (device.new_stream()?, Pinned::<u8>::zeros(&device, 4, Default::default())?);
        let (y, event) = (program.launch([("x", &x)])?, stream.record()?);
        // SAFETY: the only other thread is the harness's, which is waiting.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let outcomes = [
                Device::best().map(drop),
                Device::cuda(0).map(drop),
                device::list().map(drop),
                device.alloc(F32, &[4]).map(drop),
                device.synchronize(),
                program.prepare(&Sizes::new()).map(drop),
                program.run([("x", &x)]).map(drop),
                x.download().map(drop),
                pinned.as_slice().map(drop),
                event.is_done().map(drop),
            ];
            for outcome in outcomes {
                match outcome {
                    Err(Error::Device(error)) if error.kind == ErrorKind::Forked => println!("{error}"),
                    other => println!("not refused: {other:?}"),
                }
            }
            drop((program, x, y, stream, pinned, event));
            device.clear_memory_cache();
            std::process::exit(0);
        }
        let mut status = 0;
        // SAFETY: the pointer is to a local.
        assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
        program.run([("x", &x)]).map(drop)
    });
    let printed = with_nvrtc("86").run();
    assert_eq!(printed.matches("was forked after its parent had started CUDA").count(), 10, "{printed}");
}
