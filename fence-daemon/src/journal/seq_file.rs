//! The last number given out, kept beside the store so that it survives the store's loss.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

/// It is overwritten in place, which works on a full disk too.
pub struct SeqFile {
    path: PathBuf,
    file: Option<File>,
    is_failing: bool,
}

impl SeqFile {
    pub fn new(state_dir: &Path) -> Self {
        Self { path: state_dir.join("seq"), file: None, is_failing: false }
    }

    pub fn read(&self) -> Option<u64> {
        let text = std::fs::read_to_string(&self.path).ok()?;
        text.strip_prefix("v1 ")?.trim().parse::<i64>().ok()?.try_into().ok()
    }

    /// A failure hides no loss, since the rings' positions show one too.
    pub fn write(&mut self, seq: u64) {
        let written = self.try_write(seq);
        if let (Err(error), false) = (&written, self.is_failing) {
            log::warn!("cannot write {}: {error}", self.path.display());
        }
        self.is_failing = written.is_err();
    }

    fn try_write(&mut self, seq: u64) -> io::Result<()> {
        let file = match self.file.take() {
            Some(file) => file,
            None => File::options()
                .write(true)
                .create(true)
                .truncate(false)
                .mode(0o600)
                .open(&self.path)?,
        };
        self.file.insert(file).write_all_at(format!("v1 {seq:020}\n").as_bytes(), 0)
    }
}
