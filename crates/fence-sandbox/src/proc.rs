//! The kernel's tables of mounts and unix sockets, as this thread sees them.

use anyhow::{Context, Result};
use procfs::process::MountInfo;
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

const MOUNTS: &str = "/proc/thread-self/mountinfo";
const UNIX_SOCKETS: &str = "/proc/thread-self/net/unix";
const UNIX_LISTENING: &[u8] = b"00010000";
const UNIX_DATAGRAM: &[u8] = b"0002";

pub fn mounts() -> Result<Vec<MountInfo>> {
    read_mounts(MOUNTS)
}

pub fn mounts_of(pid: u32) -> Result<Vec<MountInfo>> {
    read_mounts(&format!("/proc/{pid}/mountinfo"))
}

fn read_mounts(table: &str) -> Result<Vec<MountInfo>> {
    let text = std::fs::read(table).with_context(|| format!("cannot read {table}"))?;
    let lines = text.split(|&byte| byte == b'\n').filter(|line| !line.is_empty());
    lines.map(parse_mount).collect::<Result<_>>().with_context(|| format!("cannot parse {table}"))
}

/// procfs takes text and splits it at any white space, while the kernel escapes only four bytes.
/// So the others are escaped in the same way first.
fn parse_mount(line: &[u8]) -> Result<MountInfo> {
    let mut text = String::with_capacity(line.len() + 2);
    for &byte in line {
        match byte {
            b' '..=b'~' => text.push(byte.into()),
            _ => text += &format!("\\{byte:03o}"),
        }
    }
    // The extra word keeps a mount whose source is empty from being a field short.
    let mount = MountInfo::from_line(&(text + " -"))?;
    Ok(MountInfo { mount_point: unescape(&mount.mount_point).context("bad escape")?, ..mount })
}

fn unescape(path: &Path) -> Option<PathBuf> {
    let (mut rest, mut plain) = (path.as_os_str().as_bytes(), Vec::new());
    while let Some(&byte) = rest.split_off_first() {
        plain.push(match byte {
            b'\\' => u8::from_str_radix(str::from_utf8(rest.split_off(..3)?).ok()?, 8).ok()?,
            byte => byte,
        });
    }
    Some(OsString::from_vec(plain).into())
}

pub struct BoundSocket {
    /// An absolute path, or `@` and an abstract name.
    pub name: Vec<u8>,
    /// It listens, or takes datagrams.
    pub is_server: bool,
}

/// Not by procfs, which cuts a name at its first space.
pub fn unix_sockets() -> Result<Vec<BoundSocket>> {
    let table =
        std::fs::read(UNIX_SOCKETS).with_context(|| format!("cannot read {UNIX_SOCKETS}"))?;
    Ok(table.split(|&byte| byte == b'\n').filter_map(parse_socket).collect())
}

fn parse_socket(line: &[u8]) -> Option<BoundSocket> {
    let (mut fields, mut rest) = ([&b""[..]; 7], line);
    for field in &mut fields {
        let mut parts = rest.trim_ascii_start().splitn(2, |&byte| byte == b' ');
        (*field, rest) = (parts.next()?, parts.next()?);
    }
    let is_server = fields[3] == UNIX_LISTENING || fields[4] == UNIX_DATAGRAM;
    matches!(rest, [b'/' | b'@', ..]).then(|| BoundSocket { name: rest.to_vec(), is_server })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_point_is_unescaped() {
        let line = br"36 27 0:32 / /mnt/a\040b\134c rw shared:1 master:2 - cgroup2 none rw";
        let mount = parse_mount(line).unwrap();
        assert_eq!((mount.mount_point.to_str(), &*mount.fs_type), (Some(r"/mnt/a b\c"), "cgroup2"));
    }

    #[test]
    fn odd_bytes_and_an_empty_source_are_read() {
        let mount = parse_mount(b"36 27 0:32 / /mnt/\xff\r\xc2\xa0x rw - proc  rw").unwrap();
        assert_eq!(mount.mount_point.as_os_str().as_bytes(), b"/mnt/\xff\r\xc2\xa0x");
        assert_eq!(mount.fs_type, "proc");
    }

    #[test]
    fn only_absolute_and_abstract_names_are_taken_from_the_table() {
        let name = |end: &str| {
            let line = format!("0000000000000000: 00000002 00000000 00010000 0001 01   812{end}");
            parse_socket(line.as_bytes()).map(|socket| String::from_utf8(socket.name).unwrap())
        };
        assert_eq!(name(" /run/a b@1.sock"), Some("/run/a b@1.sock".into()));
        assert_eq!(name(" @/tmp/.X11-unix/X0"), Some("@/tmp/.X11-unix/X0".into()));
        assert_eq!([name(""), name(" run/x")], [None, None]);
    }
}
