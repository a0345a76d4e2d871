//! Making a tar archive of a folder here, and reading one whole.

use anyhow::{Context, Result, ensure};
use fence_model::text::printable;
use rustix::fs::{Mode, OFlags, ResolveFlags};
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::mem::ManuallyDrop;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use tar::{Archive, Builder, Entry, Header};

const BLOCK_BYTES: usize = 512;

/// Opens a path below `top` through no link at all, since a session may be changing that folder.
pub fn open_below(top: &File, path: &Path, flags: OFlags) -> io::Result<File> {
    let (path, resolve) =
        (Path::new(".").join(path), ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS);
    Ok(rustix::fs::openat2(top, path, flags | OFlags::CLOEXEC, Mode::empty(), resolve)?.into())
}

/// The path of an entry in a folder that is open.
pub fn within(folder: &File, name: impl AsRef<Path>) -> PathBuf {
    Path::new("/proc/self/fd").join(folder.as_raw_fd().to_string()).join(name)
}

/// Opens a real path, as [`open_below`] does.
pub fn open_real(folder: &Path) -> io::Result<File> {
    open_below(&File::open("/")?, folder.strip_prefix("/").unwrap_or(folder), OFlags::PATH)
}

/// `path` is a real one. Links are copied as links.
pub fn pack(path: &Path, out: &mut dyn Write) -> Result<()> {
    let top = open_real(path)?;
    // To drop it would end the archive as if it were whole.
    let mut archive = ManuallyDrop::new(Builder::new(out));
    let mut folders = vec![PathBuf::new()];
    while let Some(folder) = folders.pop() {
        let cannot = |name: &Path| format!("cannot read {}", path.join(name).display());
        let open = open_below(&top, &folder, OFlags::DIRECTORY).with_context(|| cannot(&folder))?;
        for entry in fs::read_dir(within(&open, ""))? {
            let entry = entry?;
            let name = folder.join(entry.file_name());
            append(&mut archive, &open, &entry, &name).with_context(|| cannot(&name))?;
            folders.extend(entry.file_type()?.is_dir().then_some(name));
        }
    }
    Ok(archive.finish()?)
}

fn append(
    archive: &mut Builder<impl Write>,
    folder: &File,
    entry: &fs::DirEntry,
    name: &Path,
) -> Result<()> {
    let (about, mut header) = (entry.metadata()?, Header::new_gnu());
    header.set_metadata(&about);
    if about.is_symlink() {
        archive.append_link(&mut header, name, fs::read_link(entry.path())?)?;
    } else if about.is_dir() {
        archive.append_data(&mut header, name, io::empty())?;
    } else if about.is_file() {
        let file = open_below(folder, entry.file_name().as_ref(), OFlags::NONBLOCK)?;
        let mut content = file.take(about.len());
        archive.append_data(&mut header, name, &mut content)?;
        ensure!(content.limit() == 0, "it became shorter while it was read");
    } else {
        let name = name.to_string_lossy();
        eprintln!("fence: left out {}, which is not a file, a folder or a link", printable(&name));
    }
    Ok(())
}

/// Fails unless the archive has its end, since a download that breaks off may just stop.
pub fn each_entry<R: Read>(
    source: R,
    mut take: impl FnMut(&mut Entry<R>) -> Result<()>,
) -> Result<()> {
    let mut archive = Archive::new(source);
    for entry in archive.entries()? {
        take(&mut entry.context(BROKEN)?)?;
    }
    // The first of its two empty blocks has been read.
    archive.into_inner().read_exact(&mut [0; BLOCK_BYTES]).context(BROKEN)
}

const BROKEN: &str = "the copy broke off; a file may have changed meanwhile, or the session ended";

/// Passes on all that is read.
pub struct Tee<R, W>(pub R, pub W);

impl<R: Read, W: Write> Read for Tee<R, W> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        self.1.write_all(&buffer[..length]).map(|()| length)
    }
}
