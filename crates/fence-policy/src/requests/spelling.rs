//! The ways to write one path, and those that servers disagree on.

/// Each byte, and whether it was escaped.
fn bytes(path: &str) -> impl Iterator<Item = (u8, bool)> {
    let mut rest = path.as_bytes();
    std::iter::from_fn(move || {
        let digit = |byte: &u8| char::from(*byte).to_digit(16);
        if let [b'%', high, low, after @ ..] = rest
            && let Some((high, low)) = digit(high).zip(digit(low))
        {
            rest = after;
            return Some(((high * 16 + low) as u8, true));
        }
        rest.split_off_first().map(|&byte| (byte, false))
    })
}

/// As RFC 3986 has it: what needs no escape has none, and escapes are in capitals.
pub fn normal(path: &str) -> String {
    let spell = |(byte, is_escaped): (u8, bool)| {
        let is_unreserved = byte.is_ascii_alphanumeric() || b"-._~".contains(&byte);
        match is_unreserved || (!is_escaped && byte.is_ascii()) {
            true => char::from(byte).to_string(),
            false => format!("%{byte:02X}"),
        }
    };
    bytes(path).map(spell).collect()
}

/// Twice over, as by a proxy and then a server.
pub fn decoded(path: &str) -> String {
    let once = |path: &str| {
        String::from_utf8_lossy(&Vec::from_iter(bytes(path).map(|it| it.0))).into_owned()
    };
    once(&once(path))
}

/// In lower case, with no empty name, no last slash and no `;parameter`.
pub fn tidied(path: &str) -> String {
    let names = path.split('/').map(|name| name.split(';').next().unwrap_or_default().trim());
    format!("/{}", Vec::from_iter(names.filter(|name| !name.is_empty())).join("/")).to_lowercase()
}

/// What the most lenient server would make of it.
pub fn loose(path: &str) -> String {
    tidied(decoded(path).split(['?', '#']).next().unwrap_or_default())
}

/// Why a rule could not tell which path this is.
pub fn ambiguity(path: &str) -> Option<&'static str> {
    let plain = decoded(path);
    if !path.starts_with('/') {
        Some("the path does not start with `/`")
    } else if plain.contains(|it: char| it == '\\' || it.is_ascii_control()) {
        Some("the path has a backslash or a control code")
    } else {
        let has_dots = tidied(&plain).split('/').any(|name| [".", ".."].contains(&name));
        has_dots.then_some("the path has `.` or `..` for a name")
    }
}
