//! The OpenAPI document.

use actix_web::http::Method;
use schemars::SchemaGenerator;
use schemars::generate::SchemaSettings;
use serde_json::{Map, Value, json};

use super::call::Problem;
use super::router::{Operation, Router};

const REFUSALS: [(&str, &str); 8] = [
    ("400", "The request is wrong, or cannot be carried out as things stand"),
    ("401", "No credential, or one that is not good"),
    ("403", "The caller may not do this"),
    ("404", "No such job, task or node"),
    ("410", "The cursor is no longer kept"),
    ("413", "The body is too large"),
    ("429", "The caller has too many connections"),
    ("503", "The server cannot do this now"),
];
const SUBJECTS: [(&str, &str, &str); 3] = [
    ("job", "As on the command line: 7, last, 7.42, 7.1-100, and where several may be named 3-9 or a flow", "1"),
    ("nodes", "One or more, as in n1,n2 or n[01-20]", "n1"),
    ("node", "Its name", "n1"),
];

pub fn document(router: &Router) -> Value {
    let settings =
        SchemaSettings::draft2020_12().with(|settings| settings.definitions_path = "/components/schemas".into());
    let mut inputs =
        settings.clone().with(|settings| settings.inline_subschemas = true).for_deserialize().into_generator();
    let mut outputs = settings.for_serialize().into_generator();
    let problem = json!({"application/json": {"schema": outputs.subschema_for::<Problem>()}});
    let refusals =
        REFUSALS.map(|(status, meaning)| (status.into(), json!({"description": meaning, "content": problem})));
    let health = json!({"get": {
        "operationId": "health", "summary": "Whether the server takes and answers submits", "security": [],
        "responses": {"200": {"description": "It does"}, "503": {"description": "An actor is stuck, or the disk is full"}},
    }});
    let mut paths = json!({"/healthz": health});
    for operation in &router.operations {
        paths[&operation.path][operation.method.as_str().to_lowercase()] =
            describe(operation, &mut inputs, &mut outputs);
    }
    json!({
        "openapi": "3.1.0",
        "info": {"title": "dunlin", "version": env!("CARGO_PKG_VERSION")},
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer", "description": "From `dunlin token client`"}},
            "responses": Map::from_iter(refusals),
            "schemas": outputs.take_definitions(true),
        },
    })
}

fn describe(operation: &Operation, inputs: &mut SchemaGenerator, outputs: &mut SchemaGenerator) -> Value {
    let (input, (media_type, output)) = ((operation.input)(inputs).to_value(), operation.output);
    let subjects = SUBJECTS.iter().filter(|(name, ..)| operation.path.contains(&format!("{{{name}}}")));
    let mut parameters: Vec<Value> = subjects
        .map(|(name, meaning, example)| {
            json!({"name": name, "in": "path", "required": true, "description": meaning, "example": example, "schema": {"type": "string"}})
        })
        .collect();
    let refusals =
        REFUSALS.map(|(status, _)| (status.into(), json!({"$ref": format!("#/components/responses/{status}")})));
    let mut described =
        json!({"operationId": operation.name, "summary": operation.summary, "responses": Map::from_iter(refusals)});
    described["responses"]["200"] =
        json!({"description": "Done", "content": {media_type: {"schema": output(outputs)}}});
    if operation.method == Method::GET {
        parameters.extend(
            input["properties"]
                .as_object()
                .into_iter()
                .flatten()
                .map(|(name, schema)| query_parameter(name, schema.clone())),
        );
    } else {
        described["requestBody"] = json!({"content": {"application/json": {"schema": input}}});
    }
    described["parameters"] = parameters.into();
    described
}

/// A query has no null.
fn query_parameter(name: &str, mut schema: Value) -> Value {
    if let Some(first) = schema["type"].get(0).cloned() {
        schema["type"] = first;
    }
    let meaning = schema["description"].take();
    schema.as_object_mut().into_iter().for_each(|schema| schema.retain(|_, value| !value.is_null()));
    json!({"name": name, "in": "query", "explode": false, "description": meaning.as_str().unwrap_or(name), "schema": schema})
}
