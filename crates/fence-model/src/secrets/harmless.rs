//! Values that stand where a secret might, and are none.

use regex::Regex;
use std::sync::LazyLock;

/// How a shell reads a place in a text.
#[derive(Clone, Copy, PartialEq)]
pub enum Quoting {
    None,
    Single,
    Double,
    /// No shell will expand the text: it is an argument, or follows a quoted here-document.
    Expanded,
}

impl Quoting {
    pub fn after(mut self, text: &str) -> Self {
        let mut bytes = text.as_bytes().iter();
        while let Some(&byte) = bytes.next() {
            self = match (self, byte) {
                (Self::None | Self::Double, b'\\') => {
                    bytes.next();
                    self
                }
                (_, b'<') if bytes.as_slice().starts_with(b"<<") => {
                    bytes.nth(1);
                    self
                }
                (_, b'<') if opens_quoted_document(bytes.as_slice()) => Self::Expanded,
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

/// `rest` follows a `<`. A quote anywhere in the closing word keeps the document from being expanded.
fn opens_quoted_document(rest: &[u8]) -> bool {
    let Some(rest) = rest.strip_prefix(b"<") else { return false };
    let word = rest.strip_prefix(b"-").unwrap_or(rest).trim_ascii_start();
    let is_plain = |byte: &&u8| byte.is_ascii_alphanumeric() || b"_-.".contains(byte);
    word.iter().find(|byte| !is_plain(byte)).is_some_and(|byte| b"'\"\\".contains(byte))
}

struct Patterns {
    /// What puts its own text into a substitution.
    literal: Regex,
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
        literal: build(r"(?s).*(?:(?-u:\b)(?:echo|printf)(?-u:\b)|<<).*"),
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

/// If a value of this length at the start of `rest` spells its text out in a substitution, as
/// `$(echo text)` does: its length with all of that substitution.
pub fn spelled_out(rest: &str, length: usize) -> Option<usize> {
    /// Keeps a text of unclosed substitutions from taking quadratic time.
    const MAX_OVERHANG: usize = 1024;
    if !rest[..length].contains("$(") && !rest[..length].contains('`') {
        return None;
    }
    let (mut depth, mut in_backticks) = (0usize, false);
    let mut ends = rest.char_indices().filter(|&(at, char)| {
        let is_open = depth > 0 || in_backticks;
        match char {
            '(' => depth += 1,
            ')' => depth = depth.saturating_sub(1),
            '`' => in_backticks = !in_backticks,
            _ => {}
        }
        at >= length && !is_open || at >= length + MAX_OVERHANG
    });
    let end = ends.next().map_or(rest.len(), |(at, _)| at);
    PATTERNS.literal.is_match(&rest[..end]).then_some(end)
}

/// Whether the value is a switch. Names such as `key` also take fields, functions and files.
pub fn is_setting(name: &str, value: &str) -> bool {
    let last = name.rsplit(['-', '_']).next().unwrap_or_default();
    let is_weak = ["key", "auth", "sig"].iter().any(|weak| last.eq_ignore_ascii_case(weak));
    PATTERNS.word.is_match(value) || is_weak && PATTERNS.weak_value.is_match(value)
}
