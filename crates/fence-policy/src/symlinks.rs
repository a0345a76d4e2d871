//! Resolving a path as the kernel would, over any view of a file system.

/// The kernel gives up with ELOOP after this many.
const MAX_LINKS: usize = 40;

pub trait Symlinks {
    /// The text of the link at `path`, in whose folders no link is left.
    fn read_link(&self, path: &[u8]) -> Option<Vec<u8>>;
}

/// A file system with no links.
pub struct NoSymlinks;

impl Symlinks for NoSymlinks {
    fn read_link(&self, _: &[u8]) -> Option<Vec<u8>> {
        None
    }
}

/// `path` with no link, `.` or `..` left. Names that do not exist are kept as they are.
pub fn resolve(links: &impl Symlinks, path: &[u8], follow_last: bool) -> Vec<u8> {
    resolve_in(links, b"", path, follow_last)
}

/// As [`resolve`], for a path from `folder`, which is resolved already.
pub fn resolve_in(links: &impl Symlinks, folder: &[u8], path: &[u8], follow_last: bool) -> Vec<u8> {
    let mut resolved = Vec::with_capacity(folder.len() + 1 + path.len());
    resolved.extend_from_slice(folder.strip_suffix(b"/").unwrap_or(folder));
    let mut pending = std::borrow::Cow::Borrowed(path);
    let (mut start, mut followed) = (0, 0);
    while start < pending.len() {
        let end = memchr::memchr(b'/', &pending[start..]).map_or(pending.len(), |at| start + at);
        let name = &pending[start..end];
        start = end + 1;
        match name {
            b"" | b"." => {}
            b".." => resolved.truncate(memchr::memrchr(b'/', &resolved).unwrap_or(0)),
            name => {
                let folder = resolved.len();
                resolved.push(b'/');
                resolved.extend_from_slice(name);
                if (follow_last || end < pending.len())
                    && followed < MAX_LINKS
                    && let Some(mut target) = links.read_link(&resolved)
                {
                    resolved.truncate(if target.starts_with(b"/") { 0 } else { folder });
                    target.extend_from_slice(&pending[end..]);
                    (pending, start) = (target.into(), 0);
                    followed += 1;
                }
            }
        }
    }
    if resolved.is_empty() {
        resolved.push(b'/');
    }
    resolved
}
