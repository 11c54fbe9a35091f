//! The cluster as a whole.

use actix_web::HttpResponse;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use super::call::{Call, Handled};
use super::router::{Answer, Json, Nothing, Router};
use crate::client::pick;
use crate::messages::findings::Finding;
use crate::messages::monitoring::{History, Profile, Span};
use crate::messages::views::StatusView;
use crate::messages::wire::client::Request;

pub fn route(router: &mut Router) {
    router.get(("status", "status", "Nodes, queue, problems and mailboxes at a glance"), status);
    router.get(("history", "history", "Throughput, start latency and use over time"), history);
    router.get(("doctor", "doctor", "What is wrong, the worst first. For admins"), doctor);
    router.get(("me", "me", "Who the caller is"), me);
    router.post(("logout", "logout", "End all of the caller's logins to the dashboard"), log_out);
    router.get(("openapi.json", "openapi", "This document"), openapi);
    router.get(("/metrics", "metrics", "Metrics for Prometheus"), metrics);
}

async fn status(call: &mut Call, _: Nothing) -> Handled<Json<StatusView>> {
    Ok(Json(*call.client.ask(&Request::Status, pick!(Status)).await?))
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct HistoryWanted {
    span: Span,
}

async fn history(call: &mut Call, HistoryWanted { span }: HistoryWanted) -> Handled<Json<History>> {
    Ok(Json(call.client.ask(&Request::History(span), pick!(History)).await?))
}

async fn doctor(call: &mut Call, _: Nothing) -> Handled<Json<Vec<Finding>>> {
    let mut findings = call.client.ask(&Request::Doctor(Vec::new()), pick!(Diagnosis)).await?.findings;
    findings.sort_by_key(|finding| finding.kind);
    Ok(Json(findings))
}

async fn me(call: &mut Call, _: Nothing) -> Handled<Json<Profile>> {
    Ok(Json(call.client.ask(&Request::Profile, pick!(Profile)).await?))
}

async fn log_out(call: &mut Call, _: Nothing) -> Handled<Json<Nothing>> {
    call.client.tell(&Request::LogOut).await?;
    Ok(Json(Nothing {}))
}

async fn openapi(call: &mut Call, _: Nothing) -> Handled<Json<Value>> {
    // The credential may have been revoked since the connection's last request.
    call.client.tell(&Request::Ping(Vec::new())).await?;
    Ok(Json(super::openapi::document(&super::router())))
}

struct Metrics(String);

impl Answer for Metrics {
    const MEDIA_TYPE: &str = "text/plain";

    fn respond(self) -> HttpResponse {
        HttpResponse::Ok().content_type(prometheus_client::encoding::prometheus_text::CONTENT_TYPE).body(self.0)
    }
}

async fn metrics(call: &mut Call, _: Nothing) -> Handled<Metrics> {
    Ok(Metrics(call.client.ask(&Request::Metrics, pick!(Metrics)).await?))
}
