//! What can be wrong with a request, or go wrong with it, apart from the policy's rules.

use crate::builtin::{AMBIGUOUS_REQUEST, CONFINEMENT, OTHER_CREDENTIALS};
use crate::judge::Judgement;
use fence_model::{Mode, Outcome, Verdict};

macro_rules! faults {
    ($($name:ident $rule:ident $reason:literal)+) => {
        /// A record holds its number, so new ones come last.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Fault { $($name),+ }

        impl Fault {
            pub(super) const ALL: &[Self] = &[$(Self::$name),+];

            fn rule(self) -> &'static str {
                match self { $(Self::$name => $rule),+ }
            }

            pub fn reason(self) -> &'static str {
                match self { $(Self::$name => $reason),+ }
            }
        }
    };
}

faults! {
    Path AMBIGUOUS_REQUEST "Its path has `.` or `..` for a name, a backslash or a control code, which servers read in different ways."
    Host AMBIGUOUS_REQUEST "Its Host header, its TLS name and the address that it was sent to do not agree."
    Framing AMBIGUOUS_REQUEST "It is not valid HTTP, or gives its length in two ways."
    Method AMBIGUOUS_REQUEST "It has a header that overrides its method, host or path."
    Tunnel AMBIGUOUS_REQUEST "A tunnel would go round the rules on requests."
    TooLarge AMBIGUOUS_REQUEST "Its path is over 4 KiB, or its head over 64 KiB or 128 headers."
    TooMany AMBIGUOUS_REQUEST "The session has 512 connections to its gateway already."
    Foreign OTHER_CREDENTIALS "This host takes only the session's own key. Send the placeholder from its variable, and no other key or cookie."
    Unencrypted CONFINEMENT "A secret is sent only over TLS. Use https."
    Distrusted CONFINEMENT "The program broke off TLS, so it may pin its certificates or carry its own roots. Such a host needs a plain `connect` entry, with no secret or `http` rule."
    Certificate CONFINEMENT "The server's certificate cannot be verified. If a private authority signs it, name that as `upstream_ca` in the daemon's config."
    Unreachable CONFINEMENT "The server cannot be reached, or broke off."
    Compressed CONFINEMENT "The server compressed its answer though it was asked not to, so the secret cannot be taken out of it."
    Unread AMBIGUOUS_REQUEST "It is not valid HTTP/2, its head is far over 64 KiB, or its connection has 100 requests open already."
    Dropped CONFINEMENT "Its HTTP/2 connection ended before the gateway had read it, and nothing of it was sent on."
}

impl Fault {
    /// It replaces the policy's own judgement, unless that is a refusal already.
    pub fn judge(self, mode: Mode, by_policy: Judgement) -> Judgement {
        let is_violation = self.rule() != CONFINEMENT;
        let stops = self != Self::Foreign || mode != Mode::Audit;
        let outcome = match self {
            Self::Distrusted | Self::Unreachable | Self::Dropped => Outcome::Failed,
            _ if stops => Outcome::Blocked,
            _ => Outcome::Allowed,
        };
        let is_outranked = match self.rule() {
            AMBIGUOUS_REQUEST => false,
            OTHER_CREDENTIALS => by_policy.stops,
            _ => {
                by_policy.verdict != Verdict::Allow
                    && !matches!(self, Self::Distrusted | Self::Dropped)
            }
        };
        if is_outranked {
            let (outcome, stops) = (if by_policy.stops { Outcome::Blocked } else { outcome }, true);
            return Judgement { outcome, stops, ..by_policy };
        }
        Judgement {
            verdict: if is_violation { Verdict::Violation } else { Verdict::Quiet },
            outcome,
            rule: Some(self.rule().into()),
            reason: Some(self.reason().into()),
            ends_session: is_violation && (by_policy.ends_session || mode == Mode::Kill),
            stops,
            ..Judgement::default()
        }
    }
}
