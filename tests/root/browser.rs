//! Chromium, through ChromeDriver.

use crate::common::*;

pub struct Browser {
    api: Api,
    session: String,
    _driver: Process,
}

impl Browser {
    pub fn start(cluster: &Cluster) -> Self {
        let driver = Process::start(cluster.program("chromedriver").arg("--port=0"));
        let port = eventually("the driver listens", || {
            Some(driver.stdout().split_once("successfully on port ")?.1.split_once('.')?.0.to_owned())
        });
        let flags = "--headless --disable-gpu --disable-quic --disable-background-networking --disable-component-update --window-size=1400,1000";
        let flags: Vec<&str> = flags.split(' ').chain(is_root().then_some("--no-sandbox")).collect();
        let wanted = json!({"goog:chromeOptions": {"args": flags}, "goog:loggingPrefs": {"browser": "ALL"}});
        let api = Api::new(&format!("http://127.0.0.1:{port}"), "");
        let started = api.post("/session", json!({"capabilities": {"alwaysMatch": wanted}}));
        Self { session: format!("/session/{}", started["value"]["sessionId"].as_str().unwrap()), api, _driver: driver }
    }

    fn post(&self, command: &str, body: Value) -> Value {
        self.api.post(&format!("{}/{command}", self.session), body)["value"].take()
    }

    pub fn open(&self, address: &str) {
        self.post("url", json!({"url": address.trim()}));
    }

    pub fn evaluate(&self, expression: &str) -> Value {
        self.post("execute/sync", json!({"script": format!("return {expression}"), "args": []}))
    }

    #[track_caller]
    pub fn expect(&self, selector: &str, phrase: &str) {
        let text = format!(
            "[...document.querySelectorAll({selector:?})].map(one => one.innerText ?? '').join('|') || '|'.repeat(!!document.querySelector({selector:?}))"
        );
        until(&format!("{selector} has {phrase:?}"), || {
            self.evaluate(&text).as_str().is_some_and(|text| !text.is_empty() && text.contains(phrase))
        });
    }

    /// A tab and a line end stand for their keys.
    pub fn press(&self, keys: &str) {
        let keys = keys.replace('\t', "\u{e004}").replace('\n', "\u{e007}");
        let strokes = keys.chars().flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({"type": kind, "value": key})));
        self.post(
            "actions",
            json!({"actions": [{"type": "key", "id": "keyboard", "actions": strokes.collect::<Vec<_>>()}]}),
        );
    }

    /// What the page has logged, or has been refused, since the last call.
    pub fn complaints(&self) -> Value {
        self.post("se/log", json!({"type": "browser"}))
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        self.api.agent.delete(self.api.address(&self.session)).call().unwrap();
    }
}
