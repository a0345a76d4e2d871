//! Sizes in bytes, as policies and the config spell them.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BadSize {
    Malformed,
    TooLarge,
}

/// A number and perhaps a unit, in any case. `4GiB` and `4G` count in 1024s, as cgroups do, and
/// `4GB` in 1000s.
pub fn parse(text: &str) -> Result<u64, BadSize> {
    let digits = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, unit) = text.split_at(digits);
    let unit = unit_bytes(unit).ok_or(BadSize::Malformed)?;
    if let Ok(whole) = number.parse::<u64>() {
        return whole.checked_mul(unit).ok_or(BadSize::TooLarge);
    }
    let bytes = number.parse::<f64>().map_err(|_| BadSize::Malformed)? * unit as f64;
    if bytes < u64::MAX as f64 { Ok(bytes as u64) } else { Err(BadSize::TooLarge) }
}

fn unit_bytes(unit: &str) -> Option<u64> {
    let (prefix, base): (u8, u64) = match unit.trim().to_ascii_lowercase().as_bytes() {
        [] | [b'b'] => return Some(1),
        [prefix] | [prefix, b'i'] | [prefix, b'i', b'b'] => (*prefix, 1024),
        [prefix, b'b'] => (*prefix, 1000),
        _ => return None,
    };
    let power = b"kmgt".iter().position(|&known| known == prefix)? + 1;
    Some(base.pow(power as u32))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_count_in_1024s_unless_they_are_decimal() {
        let sizes = ["7", "7 B", "2K", "2ki", "2KiB", "2kB", "0.5 gib", "1TB"].map(parse);
        assert_eq!(sizes, [7, 7, 2048, 2048, 2048, 2000, 1 << 29, 1_000_000_000_000].map(Ok));
    }

    #[test]
    fn what_is_no_size_is_told_from_what_is_too_large() {
        for text in ["", "MiB", "1.2.3M", "-1", "1 PiB", "1e3"] {
            assert_eq!(parse(text), Err(BadSize::Malformed), "{text}");
        }
        for text in ["99999999999TiB", "99999999999999999999999"] {
            assert_eq!(parse(text), Err(BadSize::TooLarge), "{text}");
        }
    }
}
