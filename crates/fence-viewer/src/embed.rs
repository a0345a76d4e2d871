//! JSON that can stand inside a `<script>` element, whatever its strings hold.

use serde::Serialize;
use std::fmt::Write;

/// Compact JSON with no `<`, so that it can neither end its element nor open a comment. Marks that
/// steer a terminal are escaped too, since a report is written to stdout.
pub fn json(value: &impl Serialize) -> String {
    let text = serde_json::to_string(value).expect("the viewer's maps have string keys");
    if text.is_ascii() && memchr::memchr3(b'<', b'>', 0x7f, text.as_bytes()).is_none() {
        return text;
    }
    let mut safe = String::with_capacity(text.len() + 32);
    for character in text.chars() {
        match character {
            '<' | '>' | '\u{7f}'..='\u{9f}' | '\u{61c}' | '\u{2000}'..='\u{206f}' => {
                let _ = write!(safe, "\\u{:04x}", character as u32);
            }
            plain => safe.push(plain),
        }
    }
    safe
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn any_text_comes_back_whole_and_holds_no_markup(
            text in "(</script>|<!--|\\\\|\"|\u{1b}|\u{9b}|\u{202e}|.){0,12}",
        ) {
            let json = super::json(&text);
            let is_active = |c: char| c.is_control() || "<>\u{202e}".contains(c);
            prop_assert!(!json.contains(is_active));
            prop_assert_eq!(serde_json::from_str::<String>(&json).unwrap(), text);
        }
    }
}
