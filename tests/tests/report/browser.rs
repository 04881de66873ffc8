//! A headless Chromium, driven through the DevTools protocol over a pipe.

use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use tempfile::TempDir;

/// How long the browser may say nothing before it counts as hung.
const PATIENCE: Duration = Duration::from_secs(120);

/// The browser's executable, if it is on the path.
pub fn find() -> Option<PathBuf> {
    let folders = Vec::from_iter(env::split_paths(&env::var_os("PATH")?));
    let names = ["chromium", "chromium-browser", "google-chrome"].into_iter();
    names.flat_map(|name| folders.iter().map(move |folder| folder.join(name))).find(|path| path.is_file())
}

pub struct Browser {
    process: Child,
    commands: ChildStdin,
    messages: Receiver<Value>,
    session: Value,
    sent: u64,
    /// What the browser has said unasked since the page was opened.
    events: Vec<Value>,
    folder: TempDir,
}

impl Browser {
    pub fn start() -> Result<Browser> {
        let folder = tempfile::tempdir()?;
        // The protocol's pipes are descriptors 3 and 4. The sandbox cannot start as root, and no name resolves.
        let mut process = Command::new("sh")
            .args(["-c", r#"exec "$0" "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1"#])
            .arg(find().context("there is no browser")?)
            .args(["--headless", "--remote-debugging-pipe", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage"])
            .args(["--disable-background-networking", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND"])
            .args(["--window-size=1500,950", &format!("--user-data-dir={}", folder.path().display())])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let (commands, replies) = process.stdin.take().zip(process.stdout.take()).context("the pipes are missing")?;
        let (sender, messages) = mpsc::channel();
        thread::spawn(move || {
            let mut parsed =
                BufReader::new(replies).split(0).map_while(|text| serde_json::from_slice(&text.ok()?).ok());
            parsed.try_for_each(|message| sender.send(message))
        });
        let mut it = Browser { process, commands, messages, session: Value::Null, sent: 0, events: Vec::new(), folder };
        let target = it.call("Target.createTarget", json!({"url": "about:blank"}))?["targetId"].take();
        it.session =
            it.call("Target.attachToTarget", json!({"targetId": target, "flatten": true}))?["sessionId"].take();
        for domain in ["Page", "Runtime", "Network", "Log"] {
            it.call(&format!("{domain}.enable"), json!({}))?;
        }
        Ok(it)
    }

    fn call(&mut self, method: &str, params: Value) -> Result<Value> {
        self.sent += 1;
        let mut command = json!({"id": self.sent, "method": method, "params": params});
        if !self.session.is_null() {
            command["sessionId"] = self.session.clone();
        }
        self.commands.write_all(format!("{command}\0").as_bytes())?;
        loop {
            let mut message = self.receive()?;
            if message["id"] == self.sent {
                ensure!(message["error"].is_null(), "{method}: {}", message["error"]);
                return Ok(message["result"].take());
            }
            self.events.push(message);
        }
    }

    fn receive(&self) -> Result<Value> {
        let message = self.messages.recv_timeout(PATIENCE).context("the browser does not answer")?;
        // Each of these means that the page is broken, or that something in it ran or loaded which should not have.
        match message["method"].as_str() {
            Some("Runtime.exceptionThrown" | "Page.javascriptDialogOpening") => bail!("{message}"),
            Some("Log.entryAdded") if message["params"]["entry"]["level"] == "error" => bail!("{message}"),
            Some("Network.requestWillBeSent") if message["params"]["type"] != "Document" => bail!("{message}"),
            _ => Ok(message),
        }
    }

    /// Opens `html` from a file.
    pub fn open(&mut self, html: &str) -> Result<()> {
        let path = self.folder.path().join(format!("{}.html", self.sent));
        fs::write(&path, html)?;
        self.events.clear();
        self.call("Page.navigate", json!({"url": format!("file://{}", path.display())}))?;
        while !self.events.iter().any(|event| event["method"] == "Page.loadEventFired") {
            self.events.push(self.receive()?);
        }
        Ok(())
    }

    /// The value of a JavaScript expression, once the page has dealt with what is pending.
    pub fn evaluate(&mut self, expression: &str) -> Result<Value> {
        let expression =
            format!("new Promise((done) => requestAnimationFrame(() => setTimeout(done))).then(() => {expression})");
        let params = json!({"expression": expression, "awaitPromise": true, "returnByValue": true});
        let mut reply = self.call("Runtime.evaluate", params)?;
        ensure!(reply["exceptionDetails"].is_null(), "{expression}: {}", reply["exceptionDetails"]);
        Ok(reply["result"]["value"].take())
    }

    /// The text of each visible element that `selector` finds.
    pub fn texts(&mut self, selector: &str) -> Result<Vec<String>> {
        Ok(serde_json::from_value(self.evaluate(&format!("{}.map((it) => it.textContent)", visible(selector)))?)?)
    }

    /// Clicks with the mouse on the first visible element that `selector` finds and that holds `text`.
    pub fn click(&mut self, selector: &str, text: &str) -> Result<()> {
        let found = format!("{}.find((it) => it.textContent.includes({}))", visible(selector), json!(text));
        let middle = self.evaluate(&format!(
            "{{ const it = {found}; it.scrollIntoView({{block: 'center', inline: 'center'}}); const box = it.getClientRects()[0];
                return [box.x + box.width / 2, box.y + box.height / 2]; }}"
        ))?;
        ["mousePressed", "mouseReleased"].into_iter().try_for_each(|kind| {
            let event = json!({"type": kind, "x": middle[0], "y": middle[1], "button": "left", "clickCount": 1});
            self.call("Input.dispatchMouseEvent", event).map(drop)
        })
    }

    /// Presses `key` on the first visible element that `selector` finds, which must take the focus.
    pub fn press(&mut self, selector: &str, key: &str) -> Result<()> {
        let focus =
            format!("{{ const it = {}[0]; it.focus(); return it === document.activeElement; }}", visible(selector));
        ensure!(self.evaluate(&focus)? == true, "{selector} takes no focus");
        self.call("Input.dispatchKeyEvent", json!({"type": "keyDown", "key": key})).map(drop)
    }

    /// Makes the window so many pixels wide.
    pub fn resize(&mut self, width: u32) -> Result<()> {
        let metrics = json!({"width": width, "height": 860, "deviceScaleFactor": 1, "mobile": false});
        self.call("Emulation.setDeviceMetricsOverride", metrics).map(drop)
    }

    /// Types into whatever was last clicked.
    pub fn write(&mut self, text: &str) -> Result<()> {
        self.call("Input.insertText", json!({"text": text})).map(drop)
    }
}

fn visible(selector: &str) -> String {
    format!("[...document.querySelectorAll({})].filter((it) => it.checkVisibility())", json!(selector))
}

impl Drop for Browser {
    fn drop(&mut self) {
        self.session = Value::Null;
        if self.call("Browser.close", json!({})).is_err() {
            let _ = self.process.kill();
        }
        let _ = self.process.wait();
    }
}
