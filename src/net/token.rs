//! A token: one string with the server's addresses, the certificate that pins its identity, and a credential.

use std::path::Path;
use std::str::FromStr;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;

use crate::messages::wire::hello::{Secret, TokenKind};
use crate::messages::wire::raft::is_loopback;
use crate::model::Invalid;

const PREFIX: &str = "dunlin1";
const FAILS_OVER: &str = ".several";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Token {
    pub kind: TokenKind,
    /// `HOST:PORT`, any of which may work.
    pub addresses: Vec<String>,
    /// The cluster's CA certificate, in DER.
    pub authority: Vec<u8>,
    pub secret: Secret,
    /// Whether the cluster has several servers, so that one that falls silent is soon given up.
    pub fails_over: bool,
}

impl Token {
    pub fn is_for_this_host(&self) -> bool {
        self.addresses.iter().all(|address| is_loopback(address))
    }

    pub fn read(path: &Path) -> Result<Self, Invalid> {
        let text = std::fs::read_to_string(path).map_err(|error| Invalid(error.to_string()));
        text.and_then(|text| text.parse()).map_err(|error| Invalid(format!("{}: {error}", path.display())))
    }

    /// None if `DUNLIN_TOKEN` is unset or empty.
    pub fn from_environment() -> Result<Option<Self>, Invalid> {
        let text = std::env::var_os("DUNLIN_TOKEN").filter(|text| !text.is_empty());
        let token = text.map(|text| text.to_string_lossy().parse()).transpose();
        token.map_err(|error| Invalid(format!("DUNLIN_TOKEN: {error}")))
    }

    fn decode(text: &str) -> Option<Self> {
        let (text, fails_over) = text.strip_suffix(FAILS_OVER).map_or((text, false), |rest| (rest, true));
        let [PREFIX, kind, addresses, authority, secret] = text.split('.').collect::<Vec<_>>()[..] else { return None };
        let addresses = String::from_utf8(BASE64.decode(addresses).ok()?).ok()?;
        Some(Self {
            kind: kind.parse().ok()?,
            addresses: addresses.split(',').map(String::from).collect(),
            authority: BASE64.decode(authority).ok()?,
            secret: Secret::decode(secret)?,
            fails_over,
        })
    }
}

impl std::fmt::Display for Token {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let fields =
            [self.addresses.join(",").as_bytes(), &self.authority, &self.secret.0].map(|field| BASE64.encode(field));
        write!(f, "{PREFIX}.{}.{}{}", self.kind, fields.join("."), if self.fails_over { FAILS_OVER } else { "" })
    }
}

impl FromStr for Token {
    type Err = Invalid;

    /// Parses a token, ignoring what editors and mail add: a byte-order mark, quotes and line breaks.
    fn from_str(text: &str) -> Result<Self, Invalid> {
        Self::decode(&text.replace(|c: char| c.is_whitespace() || "\u{feff}\"'".contains(c), ""))
            .ok_or_else(|| Invalid("this is not a whole dunlin token; `dunlin token node` prints one".into()))
    }
}
