//! A caller of the HTTP API, on one connection.

use std::io::{BufRead, BufReader};

use serde_json::Value;
use ureq::http::Response;
use ureq::{Agent, Body};

pub struct Api {
    pub url: String,
    pub credential: String,
    pub agent: Agent,
}

impl Api {
    /// `address` is any on the server, such as what `dunlin web` prints.
    pub fn new(address: &str, credential: &str) -> Self {
        let config = Agent::config_builder().http_status_as_error(false).proxy(None).max_redirects(0);
        let agent = config.timeout_global(Some(std::time::Duration::from_secs(120))).build().into();
        Self {
            url: address.split('/').take(3).collect::<Vec<_>>().join("/"),
            credential: credential.trim().into(),
            agent,
        }
    }

    /// Within the API, unless it begins with a slash.
    pub fn address(&self, path: &str) -> String {
        format!("{}{}{path}", self.url, if path.starts_with('/') { "" } else { "/api/v1/" })
    }

    /// With a body it is a POST.
    pub fn send(&self, path: &str, body: Option<&str>) -> Response<Body> {
        let (address, bearer) = (self.address(path), format!("Bearer {}", self.credential));
        match body {
            Some(body) => self.agent.post(address).header("authorization", bearer).send(body),
            None => self.agent.get(address).header("authorization", bearer).call(),
        }
        .unwrap()
    }

    #[track_caller]
    pub fn expect(&self, status: u16, path: &str, body: Option<&str>) -> String {
        let mut response = self.send(path, body);
        let text = response.body_mut().with_config().lossy_utf8(true).read_to_string().unwrap();
        assert_eq!(response.status(), status, "{path}: {text}");
        text
    }

    #[track_caller]
    pub fn text(&self, path: &str) -> String {
        self.expect(200, path, None)
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        serde_json::from_str(&self.text(path)).unwrap()
    }

    #[track_caller]
    pub fn post(&self, path: &str, body: Value) -> Value {
        serde_json::from_str(&self.expect(200, path, Some(&body.to_string()))).unwrap()
    }

    /// With a body of null it is a GET.
    #[track_caller]
    pub fn refuses(&self, status: u16, path: &str, body: Value, phrase: &str) {
        let text = self.expect(status, path, (!body.is_null()).then(|| body.to_string()).as_deref());
        let problem: Value = serde_json::from_str(&text).unwrap();
        assert!(problem["error"].as_str().unwrap().contains(phrase), "no {phrase:?} in {text}");
    }

    /// Of an answer that goes on.
    pub fn lines(&self, path: &str) -> impl Iterator<Item = String> + use<> {
        BufReader::new(self.send(path, None).into_body().into_reader()).lines().map_while(Result::ok)
    }

    /// Opens an address from `dunlin web`, and gives the cookie too.
    pub fn log_in(address: &str) -> (Self, String) {
        let api = Self::new(address, "");
        let mut page = api.agent.get(address.trim()).call().unwrap();
        let cookie = page.headers()["set-cookie"].to_str().unwrap().to_owned();
        let page = page.body_mut().read_to_string().unwrap();
        (
            Self { credential: page.split("data-key=\"").nth(1).unwrap().split('"').next().unwrap().into(), ..api },
            cookie,
        )
    }
}

/// One field of each item of a page.
pub fn column(page: &Value, field: &str) -> Value {
    page["items"].as_array().unwrap().iter().map(|item| item[field].clone()).collect()
}
