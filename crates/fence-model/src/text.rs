//! Turning an agent's bytes into text that stays text.

use std::borrow::Cow;
use std::fmt::Write;

/// UTF-8 as it is. Anything else has each stray byte written `\xNN` and each backslash doubled,
/// and comes back owned: the event is then marked `escaped`.
pub fn from_bytes(bytes: &[u8]) -> Cow<'_, str> {
    if let Ok(text) = str::from_utf8(bytes) {
        return Cow::Borrowed(text);
    }
    let mut text = String::with_capacity(bytes.len() + 8);
    for chunk in bytes.utf8_chunks() {
        text.push_str(&chunk.valid().replace('\\', r"\\"));
        for byte in chunk.invalid() {
            let _ = write!(text, r"\x{byte:02x}");
        }
    }
    Cow::Owned(text)
}

/// Text for one line of a terminal: control codes and marks that reorder text are spelt out.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.chars().any(steers_display) {
        return Cow::Borrowed(text);
    }
    let mut shown = String::with_capacity(text.len() + 8);
    for character in text.chars() {
        if steers_display(character) {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    Cow::Owned(shown)
}

/// JSON with the same meaning, in which what JSON itself leaves raw cannot steer a terminal.
pub fn printable_json(json: String) -> String {
    let is_raw = |character: char| character > '~' && steers_display(character);
    if !json.contains(is_raw) {
        return json;
    }
    let spelt = |c: char| if is_raw(c) { format!("\\u{:04x}", c as u32) } else { c.into() };
    json.chars().map(spelt).collect()
}

fn steers_display(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// An argument list as one would type it to a shell.
pub fn command_line<S: AsRef<str>>(argv: &[S]) -> String {
    let is_plain = |c: char| c.is_alphanumeric() || "_-+=%@:,./".contains(c);
    let quote = |word: &str| match !word.is_empty() && word.chars().all(is_plain) {
        true => word.to_owned(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    };
    argv.iter().map(|word| quote(word.as_ref())).collect::<Vec<_>>().join(" ")
}

/// A command in at most `most` characters. It is cut in the middle, since agents put a long
/// preamble of their own before what the model asked for.
pub fn abridged(command: &str, most: usize) -> String {
    let length = command.chars().count();
    if length <= most {
        return command.to_owned();
    }
    let (start, end) = (most / 3, most.saturating_sub(most / 3 + 3));
    command
        .chars()
        .take(start)
        .chain("...".chars())
        .chain(command.chars().skip(length - end))
        .collect()
}

/// The first `most` characters, and `...` if there were more.
pub fn shortened(text: &str, most: usize) -> String {
    match text.char_indices().nth(most) {
        Some((cut, _)) => format!("{}...", &text[..cut]),
        None => text.to_owned(),
    }
}

/// `1 violation`, `2 violations`.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stray_bytes_are_spelt_out_without_ambiguity() {
        assert_eq!(from_bytes("caf\u{e9}\\".as_bytes()), "caf\u{e9}\\");
        assert_eq!(from_bytes(b"a\xff\\xff"), r"a\xff\\xff");
    }

    #[test]
    fn escape_codes_and_reordering_marks_stay_text() {
        assert_eq!(printable("a\x1b[2J\n\u{202e}\u{e9}"), "a\\u{1b}[2J\\n\\u{202e}\u{e9}");
    }

    #[test]
    fn a_long_command_keeps_its_end() {
        assert_eq!(abridged("pr\u{e9}amble; more; ls -l", 12), "pr\u{e9}a...ls -l");
        assert_eq!(abridged("ls -l", 5), "ls -l");
    }

    #[test]
    fn a_command_line_quotes_only_what_needs_it() {
        assert_eq!(command_line(&["git", "-m", "it's", ""]), r"git -m 'it'\''s' ''");
    }
}
