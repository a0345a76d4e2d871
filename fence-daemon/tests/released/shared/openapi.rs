//! Reading routes and schemas from an OpenAPI document.

use super::names::Names;
use serde_json::Value;

pub fn names(document: &Value) -> Names {
    let schemas = &document["components"]["schemas"];
    let mut reader = Reader { schemas, requests: Names::new(), names: Names::new() };
    for (path, methods) in members(&document["paths"]) {
        for (method, operation) in members(methods) {
            reader.route(format!("{} {path}", method.to_uppercase()), operation);
        }
    }
    for (name, schema) in members(schemas) {
        reader.schema(name, schema);
    }
    reader.names
}

struct Reader<'a> {
    schemas: &'a Value,
    /// The schemas that callers send.
    requests: Names,
    names: Names,
}

impl Reader<'_> {
    fn route(&mut self, route: String, operation: &Value) {
        for parameter in items(&operation["parameters"]) {
            let name = format!("{route} {} {}", text(&parameter["in"]), text(&parameter["name"]));
            if parameter["required"] != true {
                self.names.insert(format!("{name} is optional"));
            }
            self.schema(&name, &parameter["schema"]);
        }
        for (media, body) in members(&operation["requestBody"]["content"]) {
            self.requests.extend(referent(&body["schema"]).map(String::from));
            self.schema(&format!("{route} body {media}"), &body["schema"]);
        }
        for (status, response) in members(&operation["responses"]) {
            self.names.insert(format!("{route} {status}"));
            for (media, body) in members(&response["content"]) {
                self.schema(&format!("{route} {status} {media}"), &body["schema"]);
            }
        }
    }

    fn schema(&mut self, name: &str, schema: &Value) {
        let types = items(&schema["type"]).chain([&schema["type"]]).filter_map(Value::as_str);
        let types = types.filter(|kind| *kind != "null").chain(referent(schema));
        self.names.extend(types.map(|kind| format!("{name}: {kind}")));
        self.names.extend(items(&schema["enum"]).map(|value| format!("{name} = {value}")));
        for (field, below) in members(&schema["properties"]) {
            // A caller relies on what it may leave out, and on what it always gets.
            let is_required = items(&schema["required"]).any(|required| required == field);
            self.names.extend(match (self.requests.contains(name), is_required) {
                (true, false) => Some(format!("{name}.{field} is optional")),
                (false, true) => Some(format!("{name}.{field} is always there")),
                _ => None,
            });
            self.names.insert(format!("{name}.{field}"));
            self.schema(&format!("{name}.{field}"), below);
        }
        for (key, suffix) in [("items", "[]"), ("additionalProperties", ".*")] {
            if let Some(below) = schema.get(key) {
                self.schema(&format!("{name}{suffix}"), below);
            }
        }
        for choice in items(&schema["oneOf"]).chain(items(&schema["anyOf"])) {
            self.schema(name, choice);
        }
        // A flattened part's fields are the whole's own.
        let schemas = self.schemas;
        for part in items(&schema["allOf"]) {
            self.schema(name, referent(part).map_or(part, |part| &schemas[part]));
        }
    }
}

fn referent(schema: &Value) -> Option<&str> {
    schema["$ref"].as_str()?.rsplit('/').next()
}

fn members(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

fn items(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}
