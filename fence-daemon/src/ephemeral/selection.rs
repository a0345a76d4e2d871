//! The paths to which a `diff` or an `apply` is limited.

use std::path::{Path, PathBuf};

/// With none, everything is chosen.
#[derive(Default)]
pub struct Selection(pub Vec<PathBuf>);

impl Selection {
    /// A relative path starts from the work folder.
    pub fn new(workdir: &str, paths: &[String]) -> Self {
        let whole = |path: &String| {
            let path = Path::new(workdir).join(path).into_os_string().into_encoded_bytes();
            let path = fence_policy::resolve(&fence_policy::NoSymlinks, &path, false);
            PathBuf::from(&*String::from_utf8_lossy(&path))
        };
        Self(paths.iter().map(whole).collect())
    }

    pub fn has(&self, path: &Path) -> bool {
        self.0.is_empty() || self.0.iter().any(|chosen| path.starts_with(chosen))
    }

    /// Whether something at or below `folder` was asked for by name.
    pub fn looks_into(&self, folder: &Path) -> bool {
        self.0.iter().any(|chosen| chosen.starts_with(folder))
    }
}
