//! Downloads from a mock of the hub. Settings are read from the environment, so each download is a process of its own.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::{env, fs, thread};

use symfuse_models::hub;

/// What goes wrong with one GET.
#[derive(Clone, Copy, PartialEq)]
enum Trouble {
    Unavailable,
    Silence,
    /// It sends ten bytes of the body, and then hangs up.
    Cut,
    /// It sends ten bytes of the body, and then nothing.
    Stall,
}

#[derive(Default)]
struct State {
    /// The digit that the latest commit repeats.
    latest: u8,
    /// For the next GETs, last first.
    troubles: Vec<Option<Trouble>>,
    ignores_ranges: bool,
    /// Whether it has only the latest commit.
    is_mirror: bool,
    /// Each request, with its headers.
    log: Vec<String>,
}

struct Hub {
    state: Arc<Mutex<State>>,
    endpoint: String,
    home: tempfile::TempDir,
}

fn commit(digit: u8) -> String {
    digit.to_string().repeat(40)
}

fn contents(name: &str, commit: &str) -> String {
    format!("{name} at {commit}")
}

/// Serves the model `a/b`, which has every file but `absent`. Like the hub, it redirects to its large file, `large`.
fn answer(mut socket: TcpStream, state: &Mutex<State>) -> std::io::Result<()> {
    let lines = BufReader::new(&socket).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let request = lines.collect::<Vec<_>>().join("\n");
    let (path, is_get) = (request.split(' ').nth(1).unwrap_or_default(), request.starts_with("GET"));
    let mut state = state.lock().unwrap();
    state.log.push(request.clone());
    let (latest, ignores_ranges, is_mirror) = (commit(state.latest), state.ignores_ranges, state.is_mirror);
    let trouble = if is_get { state.troubles.pop().flatten() } else { None };
    drop(state);

    let (status, headers, body) = match path.replace("main", &latest).splitn(6, '/').collect::<Vec<_>>()[1..] {
        _ if trouble == Some(Trouble::Unavailable) => (503, String::new(), String::new()),
        ["api", ..] => (200, String::new(), format!(r#"{{"id": "a/b", "sha": "{latest}"}}"#)),
        ["a", "b", "resolve", at, _] if is_mirror && at != latest => (404, String::new(), String::new()),
        ["a", "b", "resolve", at, "large"] => (302, format!("location: /cdn/{at}\r\n"), String::new()),
        ["cdn", at] => (200, "etag: \"1\"\r\n".into(), contents("large", at)),
        ["a", "b", "resolve", _, "absent"] => (404, String::new(), String::new()),
        ["a", "b", "resolve", at, name] => (200, format!("etag: \"1\"\r\nx-repo-commit: {at}\r\n"), contents(name, at)),
        _ => (401, String::new(), String::new()),
    };
    let start = request.split_once("range: bytes=").and_then(|(_, range)| range.split('-').next()?.parse().ok());
    let (status, body) = match start.filter(|_| status == 200 && !ignores_ranges) {
        Some(start) => (206, &body[start..]),
        None => (status, &body[..]),
    };
    if trouble != Some(Trouble::Silence) {
        write!(socket, "HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {}\r\n{headers}\r\n", body.len())?;
        let sent = if matches!(trouble, Some(Trouble::Cut | Trouble::Stall)) { 10 } else { body.len() };
        socket.write_all(&body.as_bytes()[..if is_get { sent } else { 0 }])?;
    }
    if matches!(trouble, Some(Trouble::Silence | Trouble::Stall)) {
        socket.read_to_end(&mut Vec::new())?;
    }
    Ok(())
}

impl Hub {
    /// Starts one, unless this process was started by [`Hub::get`]. Then it prints the files that it was asked for.
    fn new() -> Hub {
        if let Ok(wanted) = env::var("SYMFUSE_TEST_FILES") {
            for (model, name) in wanted.split(' ').filter_map(|file| file.split_once(':')) {
                match hub::optional_file(model, name) {
                    Ok(path) => println!("> {}", path.map_or("none".into(), |path| fs::read_to_string(path).unwrap())),
                    Err(error) => println!("> {error:#}"),
                }
            }
            std::process::exit(0);
        }
        let (listener, state) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(Mutex::new(State::default())));
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let hub = Hub { state: state.clone(), endpoint, home: tempfile::tempdir().unwrap() };
        thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let state = state.clone();
                thread::spawn(move || answer(socket, &state));
            }
        });
        hub
    }

    /// The contents of each `MODEL:FILE`, or the error, as a new process with the `settings` finds them.
    fn get(&self, files: &str, settings: &[(&str, &str)]) -> Vec<String> {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--exact", thread::current().name().unwrap(), "--nocapture"]).env_clear();
        command.env("SYMFUSE_TEST_FILES", files).env("HF_HOME", self.home.path()).env("HF_ENDPOINT", &self.endpoint);
        let output = command.envs(settings.iter().copied()).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let printed = String::from_utf8(output.stdout).unwrap();
        printed.lines().filter_map(|line| Some(line.split_once("> ")?.1.into())).collect()
    }

    fn suffer(&self, troubles: &[Option<Trouble>]) {
        self.state.lock().unwrap().troubles = troubles.iter().rev().copied().collect();
    }

    fn take_log(&self) -> String {
        std::mem::take(&mut self.state.lock().unwrap().log).join("\n")
    }

    fn cached(&self, path: &str) -> PathBuf {
        self.home.path().join("hub/models--a--b").join(path)
    }
}

const IMPATIENT: &[(&str, &str)] = &[("HF_HUB_DOWNLOAD_TIMEOUT", "2")];

#[test]
fn all_of_a_models_files_come_from_one_commit_and_only_once() {
    let (hub, first) = (Hub::new(), commit(0));
    assert_eq!(hub.get("a/b:large a/b:absent", &[]), [contents("large", &first), "none".into()]);
    hub.state.lock().unwrap().latest = 1;
    assert_eq!(hub.get("a/b:sub/small", &[]), [contents("sub/small", &first)]);
    assert_eq!(fs::read_to_string(hub.cached("refs/main")).unwrap(), first);
    assert!(hub.cached(&format!("snapshots/{first}/sub/small")).is_file());

    hub.take_log();
    assert_eq!(hub.get("a/b:large a/b:absent", &[]), [contents("large", &first), "none".into()]);
    assert_eq!(hub.take_log(), "");

    hub.state.lock().unwrap().is_mirror = true;
    let got = hub.get("a/b:other", &[]);
    assert!(got[0].contains("no longer has the cached commit"), "{got:?}");
}

#[test]
fn offline_mode_reads_the_cache_that_other_tools_wrote_and_never_asks() {
    let (hub, snapshot) = (Hub::new(), format!("snapshots/{}", commit(7)));
    ["refs", "blobs", &snapshot].iter().for_each(|folder| fs::create_dir_all(hub.cached(folder)).unwrap());
    fs::write(hub.cached("refs/main"), commit(7)).unwrap();
    fs::write(hub.cached("blobs/abc"), "theirs").unwrap();
    std::os::unix::fs::symlink("../../blobs/abc", hub.cached(&snapshot).join("small")).unwrap();

    let cache = hub.home.path().join("hub");
    let settings = [("HF_HUB_OFFLINE", "true"), ("HF_HOME", "unused"), ("HF_HUB_CACHE", cache.to_str().unwrap())];
    let got = hub.get("a/b:small a/b:other", &settings);
    assert!(got[0] == "theirs" && got[1].contains("HF_HUB_OFFLINE"), "{got:?}");
    assert_eq!(hub.take_log(), "");
}

#[test]
fn the_token_is_sent_and_refusals_are_explained() {
    let hub = Hub::new();
    fs::write(hub.home.path().join("token"), "stored\n").unwrap();
    hub.get("a/b:small", &[]);
    assert!(hub.take_log().contains("authorization: Bearer stored"));
    let got = hub.get("a/private:small a/b:../../escape", &[("HF_TOKEN", "given")]);
    assert!(got[0].contains("private or gated") && got[1].contains("not a path within"), "{got:?}");
    assert!(hub.take_log().contains("authorization: Bearer given"));
}

#[test]
fn a_download_is_tried_again_from_where_it_stopped() {
    let hub = Hub::new();
    for (name, trouble) in [("one", Trouble::Cut), ("two", Trouble::Stall)] {
        hub.suffer(&[Some(Trouble::Unavailable), Some(trouble)]);
        assert_eq!(hub.get(&format!("a/b:{name}"), IMPATIENT), [contents(name, &commit(0))]);
        assert!(hub.take_log().contains("range: bytes=10-"));
    }
    hub.state.lock().unwrap().ignores_ranges = true;
    hub.suffer(&[None, Some(Trouble::Cut)]);
    assert_eq!(hub.get("a/b:large", &[]), [contents("large", &commit(0))]);
}

#[test]
fn a_silent_hub_is_an_error_and_the_next_process_resumes() {
    let hub = Hub::new();
    hub.suffer(&[Trouble::Cut, Trouble::Silence, Trouble::Silence, Trouble::Silence].map(Some));
    let got = hub.get("a/b:small", IMPATIENT);
    assert!(got[0].contains("silent for 2s"), "{got:?}");
    assert!(!hub.cached(&format!("snapshots/{}/small", commit(0))).exists());
    assert_eq!(hub.get("a/b:small", &[]), [contents("small", &commit(0))]);
    assert!(hub.take_log().contains("range: bytes=10-"));
}
