//! Looking names up in the running kernel's type information (BTF).
//!
//! fence asks about a hundred of some 150,000 types. The libraries that can find a member decode
//! them all first, which was half of the daemon's start, so this only notes where each type lies.

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustc_hash::FxHashMap;
use std::ffi::CStr;

const VMLINUX: &str = "/sys/kernel/btf/vmlinux";
const MAGIC: u32 = 0xeb9f;
const HEADER_BYTES: usize = 12;
const MEMBER_BYTES: usize = 12;
/// Of typedefs and unnamed members. It ends the search in types that refer to themselves.
const MAX_DEPTH: u32 = 32;

const INT: u32 = 1;
const POINTER: u32 = 2;
const ARRAY: u32 = 3;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
const ENUM: u32 = 6;
const FORWARD: u32 = 7;
const TYPEDEF: u32 = 8;
const RESTRICT: u32 = 11;
const FUNCTION: u32 = 12;
const PROTOTYPE: u32 = 13;
const VARIABLE: u32 = 14;
const SECTION: u32 = 15;
const FLOAT: u32 = 16;
const DECLARATION_TAG: u32 = 17;
const TYPE_TAG: u32 = 18;
const ENUM64: u32 = 19;

pub fn read() -> Result<Vec<u8>> {
    let remedy = || {
        format!(
            "cannot read the kernel's type information (BTF) at {VMLINUX}; \
             use a kernel built with CONFIG_DEBUG_INFO_BTF, as those of Debian and Ubuntu are"
        )
    };
    let bytes = std::fs::read(VMLINUX).with_context(remedy)?;
    if bytes.is_empty() { Err(anyhow!("it is empty").context(remedy())) } else { Ok(bytes) }
}

pub struct Types<'a> {
    /// By id less one, since id 0 is `void`.
    all: Vec<Type<'a>>,
    strings: &'a [u8],
    /// Several structs may have one name.
    structs: FxHashMap<&'a [u8], Vec<u32>>,
}

#[derive(Clone, Copy)]
struct Type<'a> {
    name: u32,
    kind: u32,
    /// Of its members or parameters.
    count: u32,
    /// The type that a typedef, a qualifier or a function refers to.
    target: u32,
    members: &'a [u8],
}

fn word(bytes: &[u8], index: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(4 * index..)?.first_chunk()?))
}

impl<'a> Types<'a> {
    pub fn new(btf: &'a [u8]) -> Result<Self> {
        Self::index(btf).with_context(|| format!("cannot parse {VMLINUX}"))
    }

    fn index(btf: &'a [u8]) -> Result<Self> {
        ensure!(word(btf, 0).is_some_and(|first| first & 0xffff == MAGIC), "it is not BTF");
        let section = |field: usize| {
            let [header, start, length] = [1, field, field + 1].map(|at| word(btf, at));
            btf.get(header? as usize + start? as usize..)?.get(..length? as usize)
        };
        let (mut rest, strings) = section(2).zip(section(4)).context("it is cut short")?;
        let mut types = Self { all: Vec::new(), strings, structs: FxHashMap::default() };
        while !rest.is_empty() {
            let next = Type::split_off(&mut rest)?;
            types.all.push(next);
            if next.kind == STRUCT {
                let (name, id) = (types.string(next.name), types.all.len() as u32);
                types.structs.entry(name).or_default().push(id);
            }
        }
        Ok(types)
    }

    fn get(&self, id: u32) -> Option<&Type<'a>> {
        self.all.get((id as usize).checked_sub(1)?)
    }

    fn string(&self, start: u32) -> &'a [u8] {
        let rest = self.strings.get(start as usize..).unwrap_or_default();
        CStr::from_bytes_until_nul(rest).map_or(&[], CStr::to_bytes)
    }

    pub fn structs(&self, name: &str) -> &[u32] {
        self.structs.get(name.as_bytes()).map_or(&[], Vec::as_slice)
    }

    /// The ids of those of these functions that the kernel has.
    pub fn functions<const N: usize>(&self, names: [&str; N]) -> [Option<u32>; N] {
        let mut ids = [None; N];
        for (id, function) in (1..).zip(&self.all).filter(|(_, it)| it.kind == FUNCTION) {
            let name = self.string(function.name);
            if let Some(place) = names.iter().position(|wanted| wanted.as_bytes() == name) {
                ids[place].get_or_insert(id);
            }
        }
        ids
    }

    pub fn parameter_count(&self, function: u32) -> Option<u32> {
        Some(self.get(self.get(function)?.target)?.count)
    }

    /// In bytes, of a member such as `mnt.mnt_root`. A bit field has none.
    pub fn offset(&self, structure: u32, path: &str) -> Option<u32> {
        let step = |(outer, before): (u32, u32), name: &str| {
            let (inner, offset) = self.member(outer, name.as_bytes(), MAX_DEPTH)?;
            Some((inner, before.checked_add(offset)?))
        };
        Some(path.split('.').try_fold((structure, 0), step)?.1)
    }

    /// Its type and offset.
    fn member(&self, id: u32, name: &[u8], depth: u32) -> Option<(u32, u32)> {
        let (outer, depth) = (self.get(id)?, depth.checked_sub(1)?);
        match outer.kind {
            TYPEDEF..=RESTRICT | TYPE_TAG => self.member(outer.target, name, depth),
            STRUCT | UNION => outer.members.chunks(MEMBER_BYTES).find_map(|member| {
                let (inner, bits) = (word(member, 1)?, word(member, 2)?);
                // The top byte is a bit field's width.
                let offset = (bits >> 24 == 0 && bits % 8 == 0).then_some(bits / 8)?;
                match self.string(word(member, 0)?) {
                    [] => {
                        let (inner, within) = self.member(inner, name, depth)?;
                        Some((inner, offset + within))
                    }
                    own => (own == name).then_some((inner, offset)),
                }
            }),
            _ => None,
        }
    }
}

impl<'a> Type<'a> {
    fn split_off(bytes: &mut &'a [u8]) -> Result<Self> {
        let header = bytes.split_off(..HEADER_BYTES).context("it is cut short")?;
        let [name, info, target] = [0, 1, 2].map(|at| word(header, at).unwrap_or(0));
        let (kind, count) = (info >> 24 & 0x7f, info & 0xff_ffff);
        let length = match kind {
            POINTER | FORWARD..=FUNCTION | FLOAT | TYPE_TAG => 0,
            INT | VARIABLE | DECLARATION_TAG => 4,
            ARRAY => 12,
            ENUM | PROTOTYPE => 8 * count as usize,
            STRUCT | UNION | SECTION | ENUM64 => MEMBER_BYTES * count as usize,
            _ => bail!("it has a type of kind {kind}, which is newer than this fence"),
        };
        let members = bytes.split_off(..length).context("it is cut short")?;
        Ok(Self { name, kind, count, target, members })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use btfparse::{Offset, TypeInformation};
    use bytemuck::Zeroable;
    use fence_common::offsets::Offsets;

    struct Bytes<'a>(&'a [u8]);

    impl btfparse::Readable for Bytes<'_> {
        fn read(&self, offset: u64, buffer: &mut [u8]) -> btfparse::Result<()> {
            buffer.copy_from_slice(&self.0[offset as usize..][..buffer.len()]);
            Ok(())
        }
    }

    #[test]
    fn it_agrees_with_a_full_parser_on_this_kernel() {
        let bytes = read().unwrap();
        let types = Types::new(&bytes).unwrap();
        let full = TypeInformation::new(&Bytes(&bytes)).unwrap();
        assert_eq!(types.all.len(), full.get().len());
        let compare = |structure: &str, member: &str| {
            let agreed = |&id: &u32| {
                let expected = match full.offset_of(id, member) {
                    Ok((_, Offset::ByteOffset(bytes))) => Some(bytes),
                    _ => None,
                };
                assert_eq!(types.offset(id, member), expected, "{structure} {member}");
                expected
            };
            types.structs(structure).iter().find_map(agreed).ok_or(member.to_owned())
        };
        Offsets::zeroed().with_portable(compare).unwrap();
        for member in ["in_execve", "no_such_member", "tgid.below"] {
            compare("task_struct", member).unwrap_err();
        }
        let [rmdir, absent] = types.functions(["security_path_rmdir", "no_such_function"]);
        assert_eq!((rmdir, absent), (full.id_of("security_path_rmdir"), None));
        assert_eq!(types.parameter_count(rmdir.unwrap()), Some(2));
    }

    /// A struct `s` whose one member is unnamed, and of that same struct.
    fn circular() -> Vec<u8> {
        let words = [MAGIC, 24, 0, 24, 24, 3, 1, STRUCT << 24 | 1, 8, 0, 1, 0];
        [bytemuck::cast_slice(&words), &b"\0s\0"[..]].concat()
    }

    #[test]
    fn damage_is_an_error_or_a_missing_name() {
        let whole = circular();
        let types = Types::new(&whole).unwrap();
        assert_eq!((types.structs("s"), types.offset(1, "x")), (&[1][..], None));
        for at in 0..whole.len() {
            assert!(Types::new(&whole[..at]).is_err(), "cut at {at}");
            for byte in 0..=u8::MAX {
                let mut damaged = whole.clone();
                damaged[at] = byte;
                assert_eq!(Types::new(&damaged).ok().and_then(|it| it.offset(1, "x")), None);
            }
        }
    }
}
