//! Drives headless Chromium over the DevTools protocol, on a pair of pipes.

use crate::support::{isolate_network, patience};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError, mpsc};
use std::time::{Duration, Instant};

const FLAGS: &[&str] = &[
    "--headless",
    "--remote-debugging-pipe",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
];

pub struct Browser {
    process: Child,
    messages: mpsc::Receiver<Value>,
    notices: Vec<Value>,
    tab: Option<String>,
    sent: u64,
    mouse: Value,
    profile: tempfile::TempDir,
    _turn: MutexGuard<'static, ()>,
}

impl Browser {
    /// Starts in the test's own network namespace, from which nothing can leave.
    pub fn start() -> Self {
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        let turn = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
        isolate_network();
        let profile = tempfile::tempdir().unwrap();
        // Chromium takes its pipes on descriptors 3 and 4.
        let mut process = Command::new("sh")
            .args(["-c", r#"exec chromium "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1"#, "sh"])
            .args(FLAGS)
            .args(rustix::process::geteuid().is_root().then_some("--no-sandbox"))
            .arg(format!("--user-data-dir={}", profile.path().display()))
            .envs(["HOME", "TMPDIR"].map(|name| (name, profile.path())))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .process_group(0)
            .spawn()
            .unwrap();
        let replies = BufReader::new(process.stdout.take().unwrap()).split(0);
        let (sender, messages) = mpsc::channel();
        std::thread::spawn(move || {
            let parse = |bytes: std::io::Result<Vec<u8>>| serde_json::from_slice(&bytes.ok()?).ok();
            replies.map_while(parse).try_for_each(|message: Value| sender.send(message))
        });
        let (notices, tab) = (Vec::new(), None);
        let mut browser = Self {
            process,
            messages,
            notices,
            tab,
            sent: 0,
            mouse: Value::Null,
            profile,
            _turn: turn,
        };
        let target = browser.call("Target.createTarget", json!({ "url": "about:blank" }));
        let attach = json!({ "targetId": target["targetId"], "flatten": true });
        let attached = browser.call("Target.attachToTarget", attach);
        browser.tab = attached["sessionId"].as_str().map(str::to_owned);
        for domain in ["Page", "Runtime", "Log", "Network"] {
            browser.call(&format!("{domain}.enable"), json!({}));
        }
        browser.call("Emulation.setFocusEmulationEnabled", json!({ "enabled": true }));
        browser.call("Page.setLifecycleEventsEnabled", json!({ "enabled": true }));
        browser.resize(1200);
        browser
    }

    pub fn call(&mut self, method: &str, params: Value) -> Value {
        self.sent += 1;
        let mut request = json!({ "id": self.sent, "method": method, "params": params });
        if let Some(tab) = &self.tab {
            request["sessionId"] = json!(tab);
        }
        let pipe = self.process.stdin.as_mut().unwrap();
        pipe.write_all(format!("{request}\0").as_bytes()).expect("chromium is on PATH and runs");
        loop {
            let mut message = self.receive();
            if message["id"] == self.sent {
                assert!(message["error"].is_null(), "{method}: {message}");
                return message["result"].take();
            }
            self.notices.push(message);
        }
    }

    fn receive(&mut self) -> Value {
        self.messages.recv_timeout(patience()).expect("chromium is on PATH and answers")
    }

    /// Returns once the page has loaded.
    pub fn open(&mut self, url: &str) {
        let loader = self.call("Page.navigate", json!({ "url": url }))["loaderId"].take();
        let is_load = |step: &Value| step["name"] == "load" && step["loaderId"] == loader;
        while !self.noticed("Page.lifecycleEvent").any(is_load) {
            let notice = self.receive();
            self.notices.push(notice);
        }
    }

    /// Opens `html` from a file, as a reader of a report does.
    pub fn open_report(&mut self, html: &str) {
        let file = self.profile.path().join(format!("report-{}.html", self.sent));
        std::fs::write(&file, html).unwrap();
        self.open(&format!("file://{}", file.display()));
        self.wait_until(&query(".verdict"));
    }

    /// Checks that the page fits a wide and a narrow window, and follows the colour scheme.
    /// With `FENCE_SCREENSHOTS` set to a folder, saves a picture of each there.
    #[track_caller]
    pub fn check_looks(&mut self, name: &str) {
        for (scheme, width) in [("dark", 1200), ("light", 360), ("light", 1200)] {
            self.prefer(scheme);
            self.resize(width);
            if let Ok(folder) = std::env::var("FENCE_SCREENSHOTS") {
                self.photograph(width, &format!("{folder}/{name}-{scheme}-{width}.png"));
            }
            let spill =
                "document.documentElement.scrollWidth - document.documentElement.clientWidth";
            assert_eq!(self.eval(spill), 0, "{name} is wider than {width} pixels");
            let red = "parseInt(getComputedStyle(document.body).backgroundColor.slice(4))";
            assert_eq!(self.eval(red).as_u64().unwrap() < 128, scheme == "dark");
        }
    }

    fn photograph(&mut self, width: u32, path: &str) {
        let height = self.eval("Math.min(document.documentElement.scrollHeight, 2600)");
        let clip = json!({ "x": 0, "y": 0, "width": width, "height": height, "scale": 1 });
        let params = json!({ "clip": clip, "captureBeyondViewport": true });
        let picture = self.call("Page.captureScreenshot", params);
        let png = BASE64_STANDARD.decode(picture["data"].as_str().unwrap()).unwrap();
        std::fs::write(path, png).unwrap();
    }

    /// What matches `selector` shows each of `parts`.
    #[track_caller]
    pub fn assert_shows(&mut self, selector: &str, parts: &[&str]) {
        let text = self.text(selector);
        for part in parts {
            assert!(text.contains(part), "{selector} lacks {part:?}:\n{text}");
        }
    }

    fn resize(&mut self, width: u32) {
        let size =
            json!({ "width": width, "height": 900, "deviceScaleFactor": 1, "mobile": false });
        self.call("Emulation.setDeviceMetricsOverride", size);
    }

    fn prefer(&mut self, scheme: &str) {
        let features = json!([{ "name": "prefers-color-scheme", "value": scheme }]);
        self.call("Emulation.setEmulatedMedia", json!({ "features": features }));
    }

    pub fn eval(&mut self, expression: &str) -> Value {
        let params =
            json!({ "expression": expression, "awaitPromise": true, "returnByValue": true });
        let mut reply = self.call("Runtime.evaluate", params);
        assert!(reply["exceptionDetails"].is_null(), "{expression}: {reply}");
        reply["result"]["value"].take()
    }

    /// Checks `condition` at each change of the page until it holds.
    pub fn wait_until(&mut self, condition: &str) {
        let shown = self.eval(&format!(
            "new Promise((done) => {{
                const check = () => ({condition}) && (watcher.disconnect(), done(null));
                const watcher = new MutationObserver(check);
                watcher.observe(document, {{ subtree: true, childList: true, attributes: true }});
                setTimeout(() => done(document.body.innerText), {});
                check();
            }})",
            patience().as_millis() / 2
        ));
        let shown = shown.as_str();
        assert!(shown.is_none(), "never: {condition}\n{:?}\n{}", self.errors(), shown.unwrap());
    }

    pub fn wait_for(&mut self, selector: &str, text: &str) {
        self.wait_until(&format!("{}?.innerText.includes({})", query(selector), json!(text)));
    }

    /// What a reader sees of each element that matches.
    pub fn texts(&mut self, selector: &str) -> Vec<String> {
        let all = format!("[...document.querySelectorAll({})]", json!(selector));
        serde_json::from_value(self.eval(&format!("{all}.map((part) => part.innerText)"))).unwrap()
    }

    pub fn text(&mut self, selector: &str) -> String {
        self.texts(selector).join("\n")
    }

    /// With the mouse, so the element must be in reach.
    pub fn click(&mut self, selector: &str) {
        self.press_on(selector);
        self.release();
    }

    /// The page then has what the mouse went down on as `pressed`.
    pub fn press_on(&mut self, selector: &str) {
        let element = query(selector);
        // A fold that has just opened gets its body in a later task, which moves what is below.
        self.wait_until(&format!("{element} && !{}", query("details[open] > summary:only-child")));
        // The made-up press holds a live page still, so that the real one lands where it was aimed.
        self.mouse = self.eval(&format!(
            "{{ dispatchEvent(new Event('pointerdown'));
                {element}.scrollIntoView({{ block: 'center' }});
                addEventListener('pointerdown', (event) => (window.pressed = event.target), {{ once: true }});
                const box = {element}.getBoundingClientRect();
                [box.x + box.width / 2, box.y + box.height / 2] }}"
        ));
        self.use_mouse("mousePressed");
    }

    pub fn release(&mut self) {
        self.use_mouse("mouseReleased");
    }

    fn use_mouse(&mut self, step: &str) {
        let (x, y) = (&self.mouse[0], &self.mouse[1]);
        let event = json!({ "type": step, "x": x, "y": y, "button": "left", "clickCount": 1 });
        self.call("Input.dispatchMouseEvent", event);
    }

    pub fn reload(&mut self) {
        self.notices.retain(|notice| notice["method"] != "Page.loadEventFired");
        self.call("Page.reload", json!({}));
        while self.noticed("Page.loadEventFired").next().is_none() {
            let notice = self.receive();
            self.notices.push(notice);
        }
    }

    /// For what changes no element, as a scroll does not.
    #[track_caller]
    pub fn await_value(&mut self, expression: &str, wanted: &Value) {
        let (guarded, began) = (format!("try {{ {expression} }} catch {{}}"), Instant::now());
        while let found = self.eval(&guarded)
            && found != *wanted
        {
            assert!(began.elapsed() < patience() / 2, "{found} is not {wanted}");
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    /// Replaces what a field holds.
    pub fn type_into(&mut self, selector: &str, text: &str) {
        self.click(selector);
        self.eval("document.activeElement.select()");
        self.call("Input.insertText", json!({ "text": text }));
    }

    /// `Tab`, `Enter` or a character.
    pub fn press(&mut self, key: &str) {
        let (code, text) = match key {
            "Tab" => (9, ""),
            "Enter" => (13, "\r"),
            character => (0, character),
        };
        for step in ["keyDown", "keyUp"] {
            let press =
                json!({ "type": step, "key": key, "text": text, "windowsVirtualKeyCode": code });
            self.call("Input.dispatchKeyEvent", press);
        }
    }

    /// The text of each row of the event list, once its search has finished.
    pub fn found_events(&mut self) -> Vec<String> {
        self.wait_until(&query("#events [aria-busy=false]"));
        self.texts("#events li")
    }

    /// The page has run without an error, and has asked for nothing that does not start with `own`.
    #[track_caller]
    pub fn assert_self_contained(&self, own: &str) {
        assert_eq!(self.errors(), [""; 0]);
        let urls = self.requested_urls();
        assert!(urls.iter().all(|url| url.starts_with(own) || url == "data:,"), "{urls:#?}");
    }

    pub fn requested_urls(&self) -> Vec<String> {
        let url = |sent: &Value| sent["request"]["url"].as_str().unwrap().to_owned();
        self.noticed("Network.requestWillBeSent").map(url).collect()
    }

    /// Uncaught exceptions, and complaints such as those of the content security policy.
    pub fn errors(&self) -> Vec<String> {
        let is_error = |log: &&Value| log["entry"]["level"] == "error";
        let logged = self.noticed("Log.entryAdded").filter(is_error);
        self.noticed("Runtime.exceptionThrown").chain(logged).map(Value::to_string).collect()
    }

    fn noticed(&self, method: &'static str) -> impl Iterator<Item = &Value> {
        let matching = self.notices.iter().filter(move |notice| notice["method"] == method);
        matching.map(|notice| &notice["params"])
    }
}

fn query(selector: &str) -> String {
    format!("document.querySelector({})", json!(selector))
}

impl Drop for Browser {
    fn drop(&mut self) {
        let group = rustix::process::Pid::from_child(&self.process);
        let _ = rustix::process::kill_process_group(group, rustix::process::Signal::KILL);
        let _ = self.process.wait();
    }
}
