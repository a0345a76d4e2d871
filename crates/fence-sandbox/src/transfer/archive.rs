//! A folder's content as a tar archive, in both directions.

use super::draft::{Draft, Litter};
use super::{BUFFER_BYTES, Opened, announce, cannot, open_regular, shrank};
use anyhow::{Context, Result, bail, ensure};
use fence_policy::Bound;
use rustix::fs::Access;
use std::fs::{self, DirBuilder, File};
use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::mem::ManuallyDrop;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};
use tar::{Archive, Builder, Entry, EntryType, Header};

const MAX_ENTRIES: usize = 2_000_000;
const MAX_OMITTED_NAMES: usize = 10;

/// What the policy or the user may not read is left out unopened, so that a copy of a project that
/// holds a denied file is no violation.
pub fn send(bound: &Bound, path: &Path, out: &mut File) -> Result<()> {
    let open = || fs::read_dir(path).and_then(|_| path.canonicalize());
    let top = open().with_context(|| cannot("read", path))?;
    ensure!(
        !top.starts_with("/proc"),
        "{} is in /proc, which only a command can use",
        path.display()
    );
    let (names, opened) = survey(bound, &top)?;
    announce(&opened, out)?;
    // To drop it would end the archive as if it were whole.
    let mut archive = ManuallyDrop::new(Builder::new(BufWriter::with_capacity(BUFFER_BYTES, out)));
    for name in names {
        match append(&mut archive, &top.join(&name), &name) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            added => added.with_context(|| cannot("read", &top.join(&name)))?,
        }
    }
    archive.finish()?;
    Ok(archive.get_mut().flush()?)
}

/// The names below `top`, with each folder before its content.
fn survey(bound: &Bound, top: &Path) -> Result<(Vec<PathBuf>, Opened)> {
    let (mut names, mut opened) = (Vec::new(), Opened::default());
    let mut folders = vec![PathBuf::new()];
    while let Some(folder) = folders.pop() {
        let entries = match fs::read_dir(top.join(&folder)) {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            entries => entries.and_then(Iterator::collect::<io::Result<Vec<_>>>),
        };
        let mut entries = entries.with_context(|| cannot("read", &top.join(&folder)))?;
        entries.sort_by_key(fs::DirEntry::file_name);
        for entry in entries {
            let (name, kind) = (folder.join(entry.file_name()), entry.file_type()?);
            if !is_copied(bound, &top.join(&name), kind) {
                opened.omitted += 1;
                let has_room = opened.omitted_names.len() < MAX_OMITTED_NAMES;
                opened.omitted_names.extend(has_room.then(|| name.to_string_lossy().into()));
                continue;
            }
            ensure!(
                names.len() < MAX_ENTRIES,
                "{} holds over {MAX_ENTRIES} entries",
                top.display()
            );
            folders.extend(kind.is_dir().then(|| name.clone()));
            names.push(name);
        }
    }
    Ok((names, opened))
}

fn is_copied(bound: &Bound, path: &Path, kind: fs::FileType) -> bool {
    let needed = if kind.is_dir() { Access::READ_OK | Access::EXEC_OK } else { Access::READ_OK };
    let is_readable = || {
        (kind.is_file() || kind.is_dir())
            && bound.allows_read(path.as_os_str().as_bytes())
            && rustix::fs::access(path, needed).is_ok()
    };
    kind.is_symlink() || (is_readable() && !path.starts_with("/proc") && !path.starts_with("/sys"))
}

fn append(archive: &mut Builder<impl Write>, path: &Path, name: &Path) -> io::Result<()> {
    let about = path.symlink_metadata()?;
    let mut header = Header::new_gnu();
    header.set_mode(about.mode() & 0o777);
    header.set_mtime(about.mtime().max(0) as u64);
    header.set_size(0);
    header.set_uid(0);
    header.set_gid(0);
    if about.is_symlink() {
        header.set_entry_type(EntryType::Symlink);
        archive.append_link(&mut header, name, fs::read_link(path)?)
    } else if about.is_dir() {
        header.set_entry_type(EntryType::Directory);
        archive.append_data(&mut header, name, io::empty())
    } else {
        let (file, about) = open_regular(path, File::options().read(true))?;
        header.set_entry_type(EntryType::Regular);
        header.set_size(about.len());
        let mut content = file.take(about.len());
        archive.append_data(&mut header, name, &mut content)?;
        if content.limit() == 0 { Ok(()) } else { Err(shrank()) }
    }
}

/// Adds to the folder. Each file is whole, but those before a failure stay.
pub fn receive(bound: &Bound, top: &Path, input: &mut impl Read, out: &mut File) -> Result<()> {
    let mut made = Litter::default();
    let open = made.make_folders(top).and_then(|()| fs::read_dir(top));
    open.with_context(|| cannot("write", top))?;
    announce(&Opened::default(), out)?;
    let mut start = Vec::new();
    input.take(2).read_to_end(&mut start)?;
    ensure!(start != b"\x1f\x8b", "the body is compressed with gzip; send a plain tar archive");
    let mut archive = Archive::new(start.chain(input));
    for entry in archive.entries()? {
        let mut entry = entry.context("cannot read the body as a plain tar archive")?;
        if entry.header().entry_type() != EntryType::XGlobalHeader {
            let path = below(top, &entry.path()?)?;
            unpack(bound, &mut entry, top, &path).with_context(|| cannot("write", &path))?;
        }
    }
    // The first of its two empty blocks has been read.
    let rest = io::copy(&mut archive.into_inner(), &mut io::sink())?;
    ensure!(rest >= 512, "the archive has no end, so files may be missing");
    made.keep();
    Ok(())
}

fn below(top: &Path, name: &Path) -> Result<PathBuf> {
    let stays = name.components().all(|it| matches!(it, Component::Normal(_) | Component::CurDir));
    ensure!(stays, "the archive's entry {} leads out of the folder", name.display());
    Ok(top.join(name).components().collect())
}

fn unpack(bound: &Bound, entry: &mut Entry<impl Read>, top: &Path, path: &Path) -> Result<()> {
    let (kind, mode) = (entry.header().entry_type(), entry.header().mode()? & 0o777);
    let folders = |mode, path| DirBuilder::new().recursive(true).mode(mode).create(path);
    let mut extensions = entry.pax_extensions()?.into_iter().flatten().flatten();
    let is_sparse = extensions.any(|it| it.key_bytes().starts_with(b"GNU.sparse."));
    ensure!(!is_sparse, "it is sparse in the pax format; use GNU's, or leave out `--sparse`");
    match kind {
        EntryType::Directory if path.is_dir() => {}
        // Its content has yet to be written.
        EntryType::Directory => folders(mode | 0o700, path)?,
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            let mut draft = Draft::begin(bound, path, Some(mode), true)?.fill(entry)?;
            ensure!(draft.length == entry.size(), "the archive ends within it");
            let age = Duration::from_secs(entry.header().mtime()?);
            draft.modified = SystemTime::UNIX_EPOCH.checked_add(age);
            draft.commit()?;
        }
        EntryType::Symlink | EntryType::Link => {
            let target = entry.link_name()?.context("the link leads nowhere")?;
            let original = (kind == EntryType::Link).then(|| below(top, &target)).transpose()?;
            if original.as_deref() == Some(path) {
                return Ok(());
            }
            let mut made = Litter::default();
            made.make_folders(path.parent().unwrap_or(top))?;
            if path.symlink_metadata().is_ok() {
                fs::remove_file(path)?;
            }
            match original {
                Some(original) => fs::hard_link(original, path)?,
                None => std::os::unix::fs::symlink(target, path)?,
            }
            made.keep();
        }
        _ => bail!("it is not a file, a folder or a link"),
    }
    Ok(())
}
