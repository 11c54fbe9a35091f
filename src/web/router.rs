//! The table of operations. The routes and the OpenAPI document are both made from it, so they cannot differ.

use std::collections::BTreeMap;
use std::rc::Rc;

use actix_web::http::{Method, StatusCode, header};
use actix_web::{HttpRequest, HttpResponse, ResponseError, web};
use futures_util::future::LocalBoxFuture;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::call::{Call, Handled, Problem};
use crate::model::limits::{BODY_BYTES, BODY_OBJECTS, BODY_VALUES};

pub const PREFIX: &str = "/api/v1";

type Describe = fn(&mut SchemaGenerator) -> Schema;
/// It gets the query of a GET, or the body of a POST.
type Handler = dyn for<'a> Fn(&'a mut Call, &'a [u8]) -> LocalBoxFuture<'a, Handled<HttpResponse>>;

pub struct Operation {
    pub method: Method,
    pub path: String,
    pub name: &'static str,
    pub summary: &'static str,
    pub input: Describe,
    pub output: (&'static str, Describe),
    handler: Rc<Handler>,
}

#[derive(Default)]
pub struct Router {
    pub operations: Vec<Operation>,
}

pub trait Answer: 'static {
    const MEDIA_TYPE: &str;

    fn describe(generator: &mut SchemaGenerator) -> Schema {
        generator.subschema_for::<String>()
    }

    fn respond(self) -> HttpResponse;
}

pub struct Json<T>(pub T);

impl<T: Serialize + JsonSchema + 'static> Answer for Json<T> {
    const MEDIA_TYPE: &str = "application/json";

    fn describe(generator: &mut SchemaGenerator) -> Schema {
        generator.subschema_for::<T>()
    }

    fn respond(self) -> HttpResponse {
        HttpResponse::Ok().json(self.0)
    }
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Nothing {}

/// A path is within the API, unless it begins with a slash.
type Naming = (&'static str, &'static str, &'static str);

impl Router {
    pub fn get<I, O>(&mut self, naming: Naming, handle: impl AsyncFn(&mut Call, I) -> Handled<O> + Copy + 'static)
    where
        I: DeserializeOwned + JsonSchema + 'static,
        O: Answer,
    {
        let parse = |query: &[u8]| match web::Query::from_query(&String::from_utf8_lossy(query)) {
            Ok(web::Query(input)) => Ok(input),
            Err(error) => Err(error.to_string().replace("Query deserialize error", "in the query")),
        };
        self.add(Method::GET, naming, parse, handle);
    }

    pub fn post<I, O>(&mut self, naming: Naming, handle: impl AsyncFn(&mut Call, I) -> Handled<O> + Copy + 'static)
    where
        I: DeserializeOwned + JsonSchema + 'static,
        O: Answer,
    {
        let parse = |body: &[u8]| match body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body).trim_ascii_start() {
            [] => serde_json::from_str("{}").map_err(|error| format!("the body is empty: {error}")),
            body @ [b'{', ..] => {
                check_value_count(body)?;
                serde_json::from_slice(body).map_err(|error| format!("in the body: {error}"))
            }
            _ => Err("the body must be a JSON object, in UTF-8".into()),
        };
        self.add(Method::POST, naming, parse, handle);
    }

    fn add<I: JsonSchema + 'static, O: Answer>(
        &mut self,
        method: Method,
        (path, name, summary): Naming,
        parse: fn(&[u8]) -> Result<I, String>,
        handle: impl AsyncFn(&mut Call, I) -> Handled<O> + Copy + 'static,
    ) {
        let handler: Rc<Handler> = Rc::new(move |call, input| {
            Box::pin(async move { Ok(handle(call, parse(input).map_err(Problem::invalid)?).await?.respond()) })
        });
        let path = if path.starts_with('/') { path.into() } else { format!("{PREFIX}/{path}") };
        self.operations.push(Operation {
            method,
            path,
            name,
            summary,
            input: I::json_schema,
            output: (O::MEDIA_TYPE, O::describe),
            handler,
        });
    }

    pub fn mount(self, app: &mut web::ServiceConfig) {
        let mut by_path: BTreeMap<String, Vec<Operation>> = BTreeMap::new();
        self.operations
            .into_iter()
            .for_each(|operation| by_path.entry(operation.path.clone()).or_default().push(operation));
        let to = |operations: Vec<Operation>| {
            let operations = Rc::new(operations);
            web::to(move |request, body| serve(operations.clone(), request, body))
        };
        for (path, operations) in by_path {
            app.service(web::resource(path).route(to(operations)));
        }
        app.default_service(to(Vec::new()));
    }
}

/// Before any value is built.
fn check_value_count(json: &[u8]) -> Result<(), String> {
    let (mut objects, mut values, mut in_string, mut is_escaped) = (0, 0, false, false);
    for byte in json {
        match byte {
            _ if is_escaped => is_escaped = false,
            b'\\' => is_escaped = true,
            b'"' => in_string = !in_string,
            _ if in_string => {}
            b'{' => objects += 1,
            b'[' | b',' => values += 1,
            _ => {}
        }
    }
    if objects > BODY_OBJECTS || values > BODY_VALUES {
        return Err(format!("a body may have {BODY_OBJECTS} objects and {BODY_VALUES} values at most"));
    }
    Ok(())
}

/// Nothing is read or said until the caller is known.
async fn serve(operations: Rc<Vec<Operation>>, request: HttpRequest, body: web::Payload) -> Handled<HttpResponse> {
    let mut call = Call::begin(&request).await?;
    let answer = match operations.iter().find(|operation| operation.method == request.method()) {
        Some(operation) if operation.method == Method::GET => {
            (operation.handler)(&mut call, request.query_string().as_bytes()).await
        }
        // Or `?state=waiting` would be overlooked, and more be cancelled than was meant.
        Some(_) if !request.query_string().is_empty() => {
            Err(Problem::invalid("a POST takes its options in the body, as JSON"))
        }
        Some(operation) if call.is_monitor() && operation.name != "logout" => {
            Err(Problem::new(StatusCode::FORBIDDEN, "a monitor's token can change nothing"))
        }
        Some(operation) => post(operation, &mut call, &request, body).await,
        None if operations.is_empty() => {
            Err(Problem::new(StatusCode::NOT_FOUND, format!("no such path; {PREFIX}/openapi.json lists them")))
        }
        None => Ok(wrong_method(&operations)),
    };
    call.keep(&request);
    answer
}

async fn post(
    operation: &Operation,
    call: &mut Call,
    request: &HttpRequest,
    body: web::Payload,
) -> Handled<HttpResponse> {
    let _turn = call.turn_for(request).await;
    let too_large =
        |_| Problem::new(StatusCode::PAYLOAD_TOO_LARGE, format!("a body may have {} MiB at most", BODY_BYTES >> 20));
    let body = body.to_bytes_limited(BODY_BYTES).await.map_err(too_large)?;
    (operation.handler)(call, &body.map_err(|error| Problem::invalid(error.to_string()))?).await
}

fn wrong_method(operations: &[Operation]) -> HttpResponse {
    let allowed = operations.iter().map(|operation| operation.method.as_str()).collect::<Vec<_>>().join(", ");
    let mut response =
        Problem::new(StatusCode::METHOD_NOT_ALLOWED, format!("this path takes {allowed}")).error_response();
    response.headers_mut().insert(header::ALLOW, allowed.try_into().expect("methods are plain words"));
    response
}
