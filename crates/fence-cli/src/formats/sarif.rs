//! SARIF 2.1.0. Results are written as they come, and the rules that they used at the end.

use fence_model::Conclusion;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::io::{self, Write};

pub struct Finding<'a> {
    pub rule: &'a str,
    /// What the rule is for.
    pub about: &'a str,
    /// Something may have been missed, rather than was found.
    pub is_warning: bool,
    pub message: &'a str,
    pub file: Option<&'a str>,
    pub line: Option<u64>,
}

#[derive(Default)]
pub struct Sarif {
    rules: BTreeMap<String, String>,
    conclusion: Option<Conclusion>,
}

impl Sarif {
    const START: &str = r#"{"$schema":"https://json.schemastore.org/sarif-2.1.0.json","version":"2.1.0","runs":[{"results":["#;

    pub fn add(&mut self, out: &mut impl Write, finding: &Finding) -> io::Result<()> {
        let lead = if self.rules.is_empty() { Self::START } else { "," };
        self.rules.entry(finding.rule.to_owned()).or_insert_with(|| finding.about.to_owned());
        let location = finding.file.map(|file| {
            let mut place = json!({ "artifactLocation": { "uri": uri(file) } });
            if let Some(line) = finding.line {
                place["region"] = json!({ "startLine": line });
            }
            json!({ "physicalLocation": place })
        });
        let result = json!({
            "ruleId": finding.rule,
            "level": if finding.is_warning { "warning" } else { "error" },
            "message": { "text": plain(finding.message) },
            "locations": Vec::from_iter(location),
        });
        write!(out, "{lead}\n{result}")
    }

    /// The run gets this as a property.
    pub(crate) fn concluded(self, conclusion: Conclusion) -> Self {
        Self { conclusion: Some(conclusion), ..self }
    }

    pub fn finish(self, out: &mut impl Write) -> io::Result<()> {
        let lead = if self.rules.is_empty() { Self::START } else { "" };
        let rule = |(id, about)| json!({ "id": id, "shortDescription": { "text": about } });
        let rules: Vec<Value> = self.rules.into_iter().map(rule).collect();
        let driver =
            json!({ "name": "fence", "version": env!("CARGO_PKG_VERSION"), "rules": rules });
        write!(out, "{lead}\n],")?;
        if let Some(conclusion) = self.conclusion {
            write!(out, "\"properties\":{},", json!({ "conclusion": conclusion }))?;
        }
        writeln!(out, "\"tool\":{{\"driver\":{driver}}}}}]}}")
    }
}

/// In a message, `[text](target)` is a link and `{0}` a placeholder.
fn plain(message: &str) -> String {
    message.replace("](", "]\\(").replace('{', "{{").replace('}', "}}")
}

fn uri(file: &str) -> String {
    let path = file.split('/').map(crate::client::escape).collect::<Vec<_>>().join("/");
    if file.starts_with('/') { format!("file://{path}") } else { path }
}
