//! Instants, written as RFC 3339 in UTC with nine decimals.

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use std::fmt;

/// Nanoseconds since the Unix epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, utoipa::ToSchema)]
#[schema(value_type = String, format = DateTime)]
pub struct Time(pub i64);

impl Time {
    pub fn now() -> Self {
        Self(jiff::Timestamp::now().as_nanosecond() as i64)
    }

    /// An instant in RFC 3339, or a span such as `15m` that ends now.
    pub fn parse_past(text: &str) -> Result<Self, String> {
        let ago = || {
            jiff::Timestamp::now()
                .checked_sub(
                    text.parse::<jiff::Span>()
                        .ok()?
                        .abs()
                        .to_duration(jiff::SpanRelativeTo::days_are_24_hours())
                        .ok()?,
                )
                .ok()
        };
        // In a query string, a plus sign that was not escaped has become a space.
        let instant = text.parse().or_else(|_| text.replace(' ', "+").parse()).ok().or_else(ago);
        let why = || {
            format!("`{text}` is not a time such as 2026-01-31T12:00:00Z, or a span such as 15m")
        };
        let instant: jiff::Timestamp = instant.ok_or_else(why)?;
        Ok(Self(instant.as_nanosecond().clamp(0, i64::MAX.into()) as i64))
    }
}

impl fmt::Display for Time {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let instant = jiff::Timestamp::from_nanosecond(self.0.into()).map_err(|_| fmt::Error)?;
        write!(out, "{instant:.9}")
    }
}

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Time {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        use serde::de::Error;
        let instant: jiff::Timestamp =
            String::deserialize(deserializer)?.parse().map_err(Error::custom)?;
        instant.as_nanosecond().try_into().map(Self).map_err(|_| Error::custom("time out of range"))
    }
}
