//! Enums whose values are fixed words in JSON, on the command line and in labels.

/// Each value has a number too, which the store keeps and its SQL spells out. A number is never
/// changed or reused, and a new value takes the next one.
macro_rules! words {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $value:ident = $code:literal $word:literal,)+ }) => {
        $(#[$meta])*
        #[derive(
            Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash,
            serde::Serialize, serde::Deserialize, utoipa::ToSchema,
        )]
        #[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
        #[serde(rename_all = "lowercase")]
        #[repr(u8)]
        pub enum $name { $($(#[$doc])* $value = $code,)+ }

        impl $name {
            /// Indexed by the values' numbers.
            pub const ALL: &[Self] = &[$(Self::$value),+];

            pub fn as_str(self) -> &'static str {
                match self { $(Self::$value => $word,)+ }
            }
        }

        const _: () = { $(assert!($name::ALL[$code] as u8 == $code, "list the values by number");)+ };

        impl std::fmt::Display for $name {
            fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
                out.pad(self.as_str())
            }
        }
    };
}
pub(crate) use words;

#[cfg(test)]
mod tests {
    use crate::{Kind, Outcome, Verdict};

    #[test]
    fn the_stored_numbers_are_those_of_the_release() {
        let listed = |words: Vec<&str>, released: &str| words.join(" ").starts_with(released);
        assert!(listed(
            Kind::ALL.iter().map(|kind| kind.as_str()).collect(),
            "read write exec connect listen dns syscall command exit session lost"
        ));
        assert!(listed(
            Verdict::ALL.iter().map(|it| it.as_str()).collect(),
            "allow quiet violation"
        ));
        assert!(listed(
            Outcome::ALL.iter().map(|it| it.as_str()).collect(),
            "allowed blocked killed failed"
        ));
    }
}
