//! The reference pages that are made from the code. `FENCE_WRITE_DOCS=1` writes them anew.

use crate::support::{Fence, repository};
use clap::{Arg, Command, CommandFactory, Id};
use serde_json::Value;
use std::fmt::Write;

const NOTE: &str =
    "<!-- Generated: FENCE_WRITE_DOCS=1 cargo xtask test --test deploy reference -->";
/// The document's name for a map of labels.
const LABELS: &str = "BTreeMap";
const SESSION_OPTIONS: &str = "Session options";

fn assert_current(page: &str, text: &str) {
    let (path, text) = (repository().join("docs").join(page), format!("{NOTE}\n\n{text}"));
    if std::env::var_os("FENCE_WRITE_DOCS").is_some() {
        std::fs::write(&path, &text).unwrap();
    }
    assert!(std::fs::read_to_string(path).unwrap() == text, "{page} is out of date. {NOTE}");
}

fn cell(text: &str) -> String {
    Vec::from_iter(text.split_whitespace()).join(" ").replace('|', "\\|")
}

fn table(head: [&str; 2], rows: impl Iterator<Item = [String; 2]>) -> String {
    let rows = String::from_iter(rows.map(|[a, b]| format!("| {} | {} |\n", cell(&a), cell(&b))));
    if rows.is_empty() { rows } else { format!("\n| {} |\n|---|---|\n{rows}", head.join(" | ")) }
}

fn options<'a>(all: impl Iterator<Item = &'a Arg>) -> String {
    let row = |it: &Arg| {
        let short = it.get_short().map(|short| format!("`-{short}`, ")).unwrap_or_default();
        let mut help = it.get_help().map(ToString::to_string).unwrap_or_default();
        if it.get_action().takes_values() {
            let values = it.get_possible_values();
            let values = Vec::from_iter(values.iter().map(|it| format!("`{}`", it.get_name())));
            help.extend((!values.is_empty()).then(|| format!(" [one of: {}]", values.join(", "))));
            let defaults = it.get_default_values().iter();
            help.extend(defaults.map(|it| format!(" [default: {}]", it.display())));
        }
        help.extend(it.get_env().map(|name| format!(" [or `{}`]", name.display())));
        [format!("{short}`{it}`"), help]
    };
    let is_shown =
        |it: &&Arg| !it.is_hide_set() && !["help", "version"].contains(&it.get_id().as_str());
    table(["Argument", "Meaning"], all.filter(is_shown).map(row))
}

fn is_for_sessions(argument: &&Arg) -> bool {
    argument.get_help_heading() == Some(SESSION_OPTIONS)
}

fn describe(command: &Command, inherited: &[&Id], page: &mut String) {
    let name = command.get_bin_name().unwrap_or(command.get_name());
    let about = command.get_long_about().or(command.get_about()).unwrap().to_string();
    writeln!(page, "\n## {name}\n\n{}.", about.trim_end_matches('.')).unwrap();
    let own = command.get_arguments().filter(|it| !inherited.contains(&it.get_id()));
    *page += &options(own.filter(|it| !is_for_sessions(it)));
    if command.get_arguments().any(|it| is_for_sessions(&it)) {
        *page += "\nIt also takes the [session options](#session-options).\n";
    }
    let global =
        Vec::from_iter(command.get_arguments().filter(|it| it.is_global_set()).map(Arg::get_id));
    *page += &paragraph(&command.get_after_help().map(ToString::to_string).unwrap_or_default());
    command
        .get_subcommands()
        .filter(|it| !it.is_hide_set())
        .for_each(|it| describe(it, &global, page));
}

#[test]
fn the_page_of_commands_is_current() {
    let mut page =
        "# Commands\n\nEvery command and option. `--help` and the man pages have the same.\n"
            .to_owned();
    let programs = [fence_daemon::cli::Cli::command(), fence_daemon::daemon::Options::command()];
    let [mut fencectl, mut daemon] = programs.map(|it| it.disable_help_subcommand(true));
    fencectl.build();
    daemon.build();
    describe(&fencectl, &[], &mut page);
    let shared = fencectl.find_subcommand("run").unwrap().get_arguments().filter(is_for_sessions);
    write!(page, "\n## {SESSION_OPTIONS}\n{}", options(shared)).unwrap();
    describe(&daemon, &[], &mut page);
    assert_current("commands.md", &page);
}

fn type_of(schema: &Value) -> String {
    let list = |all: &Vec<Value>, each: fn(&Value) -> String| {
        Vec::from_iter(all.iter().map(each).filter(|it| it != "null")).join(" or ")
    };
    if let Some(name) = schema["$ref"].as_str().and_then(|it| it.rsplit('/').next()) {
        if name == LABELS { "object".into() } else { format!("[{name}](#{})", name.to_lowercase()) }
    } else if let Some(words) = schema["enum"].as_array() {
        list(words, |word| format!("`{}`", word.as_str().unwrap_or_default()))
    } else if let Some(all) = schema["oneOf"].as_array().or(schema["allOf"].as_array()) {
        list(all, type_of)
    } else if schema["items"].is_object() {
        format!("list of {}", type_of(&schema["items"]))
    } else if let Some(types) = schema["type"].as_array() {
        list(types, |it| it.as_str().unwrap().into())
    } else {
        schema["type"].as_str().unwrap_or("any").into()
    }
}

fn description(of: &Value) -> &str {
    let inner = || of["oneOf"].as_array()?.iter().find_map(|it| it["description"].as_str());
    // A link of rustdoc's leads nowhere here.
    let text = of["description"].as_str().or_else(inner).unwrap_or_default();
    if text.contains("[`") { "" } else { text }
}

fn entries(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

fn paragraph(text: &str) -> String {
    if text.is_empty() { String::new() } else { format!("\n{text}\n") }
}

fn describe_route(path: &str, method: &str, route: &Value) -> String {
    let content = |of: &Value| {
        let each = entries(&of["content"]).map(|(kind, it)| match kind.as_str() {
            "application/json" => type_of(&it["schema"]),
            other => format!("`{other}`"),
        });
        Vec::from_iter(each).join(" or ")
    };
    let parameters = route["parameters"].as_array().into_iter().flatten();
    let parameters = parameters.filter(|it| it["in"] != "path").map(|it| {
        let name = it["name"].as_str().unwrap();
        [format!("`{name}`: {}", type_of(&it["schema"])), description(it).into()]
    });
    let body = route.get("requestBody").map(|it| ["the body".into(), content(it)]);
    let answers = entries(&route["responses"]).filter(|(status, _)| *status != "default");
    let answers = answers.map(|(status, it)| {
        let parts = [description(it).into(), content(it)].into_iter();
        [
            format!("answer {status}"),
            Vec::from_iter(parts.filter(|it: &String| !it.is_empty())).join(": "),
        ]
    });
    format!(
        "\n### {} {path}\n\n{}.\n{}{}",
        method.to_uppercase(),
        route["summary"].as_str().unwrap().trim_end_matches('.'),
        paragraph(description(route)),
        table(["Part", "Holds"], parameters.chain(body).chain(answers))
    )
}

/// What a schema is put together from.
fn parts_of(schema: &Value) -> Vec<&Value> {
    let all = schema["allOf"].as_array().or(schema["oneOf"].as_array());
    all.map_or(vec![schema], |all| all.iter().flat_map(parts_of).collect())
}

fn describe_type(name: &str, schema: &Value) -> String {
    let parts = parts_of(schema);
    let mut text = format!("\n### {name}\n{}", paragraph(description(schema)));
    for part in parts.iter().filter(|it| it.get("properties").is_none() && it["type"] != "null") {
        text += &paragraph(&match part.get("$ref") {
            Some(_) => format!("It also takes the fields of {}.", type_of(part)),
            None => format!("Type: {}.", type_of(part)),
        });
    }
    let fields = parts.iter().flat_map(|part| entries(&part["properties"]));
    let row = |(name, it)| [format!("`{name}`: {}", type_of(it)), description(it).into()];
    text + &table(["Field", "Holds"], fields.map(row))
}

#[test]
fn the_page_of_routes_is_current() {
    let document = Fence::start().get("/openapi.json").json();
    let mut page = "# Routes and fields\n\nWhat `GET /openapi.json` says. [API](api.md) explains callers, sessions \
        and events. `{id}` is a session's id or name, and any route may answer with a [Problem](#problem).\n\n## Routes\n"
        .to_owned();
    for (path, item) in entries(&document["paths"]) {
        page.extend(entries(item).map(|(method, route)| describe_route(path, method, route)));
    }
    page += "\n## Types\n";
    page.extend(
        entries(&document["components"]["schemas"])
            .filter(|it| it.0 != LABELS)
            .map(|(name, it)| describe_type(name, it)),
    );
    assert_current("routes.md", &page);
}
