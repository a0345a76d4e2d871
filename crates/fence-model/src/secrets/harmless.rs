//! Values that stand where a secret might, and are none.

use regex::Regex;
use std::sync::LazyLock;

/// How a shell reads a place in a text.
#[derive(Clone, Copy, PartialEq)]
pub enum Quoting {
    None,
    Single,
    Double,
    /// The text is an argument, with which a shell has finished.
    Expanded,
}

impl Quoting {
    pub fn after(mut self, text: &str) -> Self {
        let mut bytes = text.bytes();
        while let Some(byte) = bytes.next() {
            self = match (self, byte) {
                (Self::None | Self::Double, b'\\') => {
                    bytes.next();
                    self
                }
                (Self::None, b'\'') => Self::Single,
                (Self::None, b'"') => Self::Double,
                (Self::Single, b'\'') | (Self::Double, b'"') => Self::None,
                _ => self,
            };
        }
        self
    }

    /// Whether `rest` only closes the quotes, as it does in `grep 'password=' file`.
    pub fn ends_word(self, rest: &str) -> bool {
        let closes = matches!(
            (self, rest.as_bytes()),
            (Self::Single, [b'\'', ..]) | (Self::Double, [b'"', ..])
        );
        closes && rest[1..].starts_with([' ', '\n', ';', '|', ')'])
    }
}

struct Patterns {
    reference: Regex,
    /// Where a `$` may be the first letter of a password, only the plainest forms count.
    plain_reference: Regex,
    word: Regex,
    weak_value: Regex,
}

static PATTERNS: LazyLock<Patterns> = LazyLock::new(|| {
    let build = |pattern: &str| {
        let pattern = pattern.replace(r"\w", "[0-9A-Za-z_]").replace(r"\d", "[0-9]");
        Regex::new(&format!("^(?:{pattern})$")).expect("the tests build every pattern")
    };
    // A value ends at a space, so it may hold only the start of a substitution.
    let references = |variable: &str| {
        let one = format!(r"\$(?:{variable}|\{{\w+(?::?[-?=](?:\$\w+)?)?\}}|\([^)]*\))|`[^`]*`");
        build(&format!(
            r"(?:(?:{one})[:,]?)*(?:(?:{one})(?:/[0-9A-Za-z_./-]*)?|\$\([^)]*|`[^`]*|\$\{{\{{.*)[)}}\\]*(?:[|<>].*)?"
        ))
    };
    const FIELD: &str = r"\d{1,2}(?:\.\d{1,2})?[bdfghiMnRrV]{0,3}";
    Patterns {
        reference: references(r"[A-Za-z_]\w*|[0-9@*]"),
        plain_reference: references("[A-Z_][0-9A-Z_]*"),
        word: build(
            r#"''|""|(?i:true|false|yes|no|on|off|none|null)[,)]*|(?:os\.environ|os\.getenv|process\.env)[.(\[].*"#,
        ),
        weak_value: build(&format!(
            r"{FIELD}(?:,{FIELD})?|(?:lambda|len|int|str|str\.lower)[,)]*|(?:\.\.?|~)/.*|[0-9A-Za-z_./-]+\.(?:pem|key|crt|pub|json)"
        )),
    }
});

pub fn prepare() {
    LazyLock::force(&PATTERNS);
}

/// Whether the value only says where to get one: `$NAME`, `${NAME}` or `$(command)`.
pub fn is_reference(value: &str, quoting: Quoting) -> bool {
    let pattern = match quoting {
        Quoting::None | Quoting::Double => &PATTERNS.reference,
        Quoting::Single | Quoting::Expanded => &PATTERNS.plain_reference,
    };
    let unquoted = value.strip_prefix('"').and_then(|value| value.strip_suffix('"'));
    pattern.is_match(unquoted.unwrap_or(value))
}

/// Whether the value is a switch. Names such as `key` also take fields, functions and files.
pub fn is_setting(name: &str, value: &str) -> bool {
    let last = name.rsplit(['-', '_']).next().unwrap_or_default();
    let is_weak = ["key", "auth", "sig"].iter().any(|weak| last.eq_ignore_ascii_case(weak));
    PATTERNS.word.is_match(value) || is_weak && PATTERNS.weak_value.is_match(value)
}
