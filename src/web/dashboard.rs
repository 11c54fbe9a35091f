//! The dashboard's files, logging in to it, and `/healthz`.
//!
//! A login has a key, which the page keeps and sends itself. Its cookie is only the key's hash, and opens only these files.

use actix_web::http::header;
use actix_web::{HttpRequest, HttpResponse, web};
use serde::Deserialize;

use super::call::{Call, Shared};
use crate::messages::wire::hello::Secret;
use crate::model::ids::Digest;

const PAGE: &str = include_str!("assets/index.html");
const LOCKED: &str = include_str!("assets/locked.html");
const HTML: &str = "text/html; charset=utf-8";
const SCRIPT: &str = "text/javascript; charset=utf-8";

macro_rules! files {
    ($($name:literal: $media_type:expr),+ $(,)?) => {
        [("/", HTML, PAGE), $((concat!("/assets/", $name), $media_type, include_str!(concat!("assets/", $name)))),+]
    };
}

const FILES: [(&str, &str, &str); 13] = files! {
    "icon.svg": "image/svg+xml",
    "style.css": "text/css; charset=utf-8",
    "api.js": SCRIPT,
    "app.js": SCRIPT,
    "charts.js": SCRIPT,
    "dom.js": SCRIPT,
    "format.js": SCRIPT,
    "health.js": SCRIPT,
    "job.js": SCRIPT,
    "jobs.js": SCRIPT,
    "nodes.js": SCRIPT,
    "overview.js": SCRIPT,
};

pub fn mount(app: &mut web::ServiceConfig) {
    app.service(web::resource("/healthz").get(health).head(health)).service(web::resource("/login").get(log_in));
    for (path, media_type, text) in FILES {
        app.service(web::resource(path).get(move |request: HttpRequest| async move {
            let is_let_in = has_login(&request) || Call::begin(&request).await.is_ok();
            if is_let_in { HttpResponse::Ok().content_type(media_type).body(text) } else { locked() }
        }));
    }
}

async fn health(request: HttpRequest) -> HttpResponse {
    match Shared::of(&request).server.is_serving().await {
        true => HttpResponse::Ok().content_type("text/plain").body("ok\n"),
        false => HttpResponse::ServiceUnavailable().content_type("text/plain").body("unwell; see `dunlin doctor`\n"),
    }
}

/// A browser sends a host's cookies to all of its ports, and so to every cluster there.
fn cookie_name(shared: &Shared) -> String {
    format!("dunlin-{}=", shared.port)
}

fn has_login(request: &HttpRequest) -> bool {
    let shared = Shared::of(request);
    let (name, lines) =
        (cookie_name(shared), request.headers().get_all(header::COOKIE).filter_map(|line| line.to_str().ok()));
    let mut hashes =
        lines.flat_map(|line| line.split(';')).filter_map(|cookie| Secret::decode(cookie.trim().strip_prefix(&name)?));
    hashes.any(|hash| shared.server.logins.is_open(Digest(hash.0)))
}

fn locked() -> HttpResponse {
    HttpResponse::Unauthorized()
        .insert_header((header::WWW_AUTHENTICATE, "Bearer"))
        .insert_header((
            header::CONTENT_SECURITY_POLICY,
            "default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'",
        ))
        .content_type(HTML)
        .body(LOCKED)
}

#[derive(Deserialize)]
struct Invitation {
    code: String,
}

async fn log_in(request: HttpRequest, invitation: Option<web::Query<Invitation>>) -> HttpResponse {
    let shared = Shared::of(&request);
    match invitation.and_then(|invitation| shared.server.logins.redeem(Secret::decode(&invitation.code)?)) {
        Some(key) => {
            let (name, hash, secure) =
                (cookie_name(shared), Secret(key.digest().0).encode(), if shared.is_secure { "; Secure" } else { "" });
            HttpResponse::Ok()
                .insert_header((
                    header::SET_COOKIE,
                    format!("{name}{hash}; Path=/; Max-Age=31536000; HttpOnly; SameSite=Lax{secure}"),
                ))
                .content_type(HTML)
                .body(PAGE.replace("data-key=\"\"", &format!("data-key=\"{}\"", key.encode())))
        }
        // The same address, opened again in the same browser.
        None if has_login(&request) => HttpResponse::SeeOther().insert_header((header::LOCATION, "/")).finish(),
        None => locked(),
    }
}
