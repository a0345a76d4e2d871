//! Taking the secrets out of a settings file, and leaving the rest as it is.
//!
//! A secret is removed rather than masked, since a tool would send the mask to its server.

use super::{PATTERNS, is_secret_name};
use regex::{Captures, Regex};
use std::sync::LazyLock;

/// Maven's and NuGet's elements that hold only logins, and the secret ones that stand elsewhere.
const SECRET_ELEMENTS: [&str; 6] =
    ["servers", "packageSourceCredentials", "apikeys", "password", "passphrase", "privateKey"];

struct Syntax {
    /// `user:password@` or `token@`, and conda's `/t/TOKEN`.
    login: Regex,
    /// The indent and the key of a line of INI, TOML, YAML, properties or `.yarnrc`.
    key: Regex,
    /// A pair within a TOML table on one line.
    inline_pair: Regex,
    /// An element with only text in it, or NuGet's `<add key=… />`.
    element: Regex,
    blocks: Regex,
    reference: Regex,
}

static SYNTAX: LazyLock<Syntax> = LazyLock::new(|| {
    let build = |pattern: &str| Regex::new(pattern).expect("the tests build every pattern");
    let blocks = SECRET_ELEMENTS.map(|name| format!(r"<{name}(?:\s[^>/]*)?>.*?</{name}\s*>"));
    Syntax {
        login: build(r#"(https?:\\?/\\?/)[^\s/'"<>]+@|(https?://[^\s/]+)/t/[\w-]{16,}"#),
        key: build(r#"^(\s*)(?:[#;]\s*)?["']?([^\s="']+?)["']?(?:\s*=|:(?:\s|$)|\s)"#),
        inline_pair: build(r#"[{,]\s*([\w-]+)\s*=\s*(?:"[^"]*"|'[^']*')"#),
        element: build(r#"<([\w.-]+)>[^<]*</[\w.-]+>|<add\s+key="([^"]*)"[^>]*>"#),
        blocks: build(&format!("(?s){}", blocks.join("|"))),
        reference: build(r#"^["']?\$\{([\w]+)\}["']?$"#),
    }
});

/// A value that only names a variable stays if `is_set` has that, since the tool dies otherwise.
pub fn redact_settings(text: &str, is_set: impl Fn(&str) -> bool) -> String {
    let text = SYNTAX.login.replace_all(text, "${1}${2}");
    let is_xml = text.trim_start_matches('\u{feff}').trim_start().starts_with('<');
    let rest = if is_xml { of_xml(&text) } else { of_lines(&text, is_set) };
    PATTERNS.tokens.replace_all(&rest, "").into_owned()
}

fn is_secret_key(key: &str) -> bool {
    // npm puts a registry before the name, and Yarn has `npmAuthIdent`.
    let name = key.rsplit(':').next().unwrap_or(key);
    let is_camel = ["AuthIdent", "AlwaysAuth", "Key", "Pass"].iter().any(|it| name.ends_with(it));
    is_camel || is_secret_name(name)
}

fn of_xml(text: &str) -> String {
    let text = SYNTAX.blocks.replace_all(text, "");
    let keep = |found: &Captures| {
        let name = found.get(1).or(found.get(2)).map_or("", |it| it.as_str());
        if is_secret_key(name) { String::new() } else { found[0].to_owned() }
    };
    SYNTAX.element.replace_all(&text, keep).into_owned()
}

fn of_lines(text: &str, is_set: impl Fn(&str) -> bool) -> String {
    let (mut kept, mut lines) = (String::new(), text.split_inclusive('\n').peekable());
    while let Some(line) = lines.next() {
        let secret = SYNTAX.key.captures(line.trim_start_matches('\u{feff}')).filter(|found| {
            let value = line.trim_start_matches('\u{feff}')[found[0].len()..].trim();
            let is_passed = SYNTAX.reference.captures(value).is_some_and(|it| is_set(&it[1]));
            is_secret_key(&found[2]) && !is_passed
        });
        let Some(found) = secret else {
            kept += &without_inline_secrets(line);
            continue;
        };
        // Its value may go on: indented, as a list, or after a backslash.
        let (indent, mut last) = (found[1].len(), line);
        while let Some(more) = lines.next_if(|next| {
            let own = next.len() - next.trim_start().len();
            let is_inside = own > indent || (own == indent && next.trim_start().starts_with("- "));
            (is_inside && !next.trim().is_empty()) || last.trim_end().ends_with('\\')
        }) {
            last = more;
        }
    }
    kept
}

fn without_inline_secrets(line: &str) -> String {
    let keep = |found: &Captures| match is_secret_key(&found[1]) {
        true if found[0].starts_with('{') => "{\0".to_owned(),
        true => String::new(),
        false => found[0].to_owned(),
    };
    SYNTAX.inline_pair.replace_all(line, keep).replace("{\0,", "{").replace("{\0", "{")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_format_keeps_its_mirror_and_loses_its_secret() {
        let cases = [
            (
                "registry=http://m.test/\r\n//m.test/:_authToken=S3\r\n",
                "registry=http://m.test/\r\n",
            ),
            ("\u{feff}_auth = S3\n; _password=S3\nalways-auth=true\nfund=false", "fund=false"),
            ("//a/:_authToken=${SET}\n//b/:_authToken=${UNSET}\n", "//a/:_authToken=${SET}\n"),
            (
                "registry \"http://m.test\"\n\"//m.test/:_authToken\" \"S3\"\n",
                "registry \"http://m.test\"\n",
            ),
            (
                "npmScopes:\n  a:\n    npmAuthIdent: >\n      S3\n    b: 1\n",
                "npmScopes:\n  a:\n    b: 1\n",
            ),
            ("index-url = https://me:S@3@m.test/simple\n", "index-url = https://m.test/simple\n"),
            ("r = { token = \"S3\", url = \"u\", password = 'S3' }\n", "r = { url = \"u\" }\n"),
            (
                "repoPassword=S\\\n3\nsigningKey=S3\norg.gradle.daemon=false\n",
                "org.gradle.daemon=false\n",
            ),
            (
                "<settings><servers><server><id>S3</id></server></servers><url>u</url><my.token>S3</my.token></settings>",
                "<settings><url>u</url></settings>",
            ),
        ];
        for (text, expected) in cases {
            assert_eq!(redact_settings(text, |name| name == "SET"), expected);
        }
    }
}
