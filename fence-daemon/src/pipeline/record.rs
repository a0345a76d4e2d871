//! One record of a ring, taken apart.

use crate::kernel::syscalls;
use fence_common::record::{Header, RecordFlags};
use fence_model::{Event, text};
use std::borrow::Cow;
use std::ops::Deref;

pub struct Record<'a> {
    header: Header,
    pub exe: &'a [u8],
    pub parts: [&'a [u8]; 3],
}

impl Deref for Record<'_> {
    type Target = Header;

    fn deref(&self) -> &Header {
        &self.header
    }
}

pub fn header(bytes: &[u8]) -> Option<Header> {
    bytes.get(..size_of::<Header>()).map(bytemuck::pod_read_unaligned)
}

impl<'a> Record<'a> {
    pub fn parse(header: Header, bytes: &'a [u8]) -> Option<Self> {
        let exe = bytes.get(size_of::<Header>()..)?.get(..header.exe_length.into())?;
        let mut rest = bytes.get(header.body.into()..)?;
        let [first, second, third] = header.parts.map(|length| rest.split_off(..length as usize));
        Some(Self { header, exe, parts: [first?, second?, third?] })
    }

    pub fn has(&self, flags: RecordFlags) -> bool {
        self.flags.has(flags)
    }

    pub fn error(&self) -> i32 {
        self.errno.into()
    }

    /// The hooks that run within a syscall do not know which it is.
    pub fn syscall_or(&self, otherwise: &'static str) -> &'static str {
        syscalls::name(self.syscall).unwrap_or(otherwise)
    }
}

/// The agent's bytes as text for `event`, which is marked if they had to be escaped.
pub fn text_for(event: &mut Event, bytes: &[u8]) -> String {
    let text = text::from_bytes(bytes);
    event.escaped |= matches!(text, Cow::Owned(_));
    text.into_owned()
}

/// Arguments as the kernel lays them out, each ended by a zero byte unless it was cut.
pub fn arguments(bytes: &[u8]) -> Vec<Vec<u8>> {
    let each = bytes.split_inclusive(|&byte| byte == 0);
    each.map(|argument| argument.strip_suffix(&[0]).unwrap_or(argument).to_vec()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    #[test]
    fn empty_and_cut_arguments_are_kept() {
        assert_eq!(arguments(b"a\0\0b"), [&b"a"[..], b"", b"b"]);
        assert_eq!(arguments(b"a\0\0"), [&b"a"[..], b""]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_record_parses_only_if_all_its_parts_are_there(
            body in 64u16..100,
            parts in [0u32..40, 0..40, 0..40],
            length in 64usize..220,
        ) {
            let header = Header { body, parts, ..bytemuck::Zeroable::zeroed() };
            let bytes = vec![0; length];
            let lengths = Record::parse(header, &bytes).map(|it| it.parts.map(|part| part.len() as u32));
            let fits = usize::from(body) + parts.iter().sum::<u32>() as usize <= length;
            prop_assert_eq!(lengths, fits.then_some(parts));
        }
    }
}
