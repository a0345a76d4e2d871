//! Folders that the session's variables name, and that its own `/run` and temp folders would hide.

use super::scan;
use crate::spec::Spec;
use std::path::{Path, PathBuf};

const TEMP_VARIABLES: [&str; 3] = ["TMPDIR", "TMP", "TEMP"];

#[derive(Default)]
pub struct Named {
    /// Folders on PATH, which are shown read-only.
    pub shown: Vec<PathBuf>,
    /// The links on the way to those, with their text.
    pub links: Vec<(PathBuf, PathBuf)>,
    /// Temp folders to make.
    pub temp: Vec<PathBuf>,
}

impl Named {
    /// The caller has the user's rights.
    pub fn find(spec: &Spec) -> Self {
        let (bound, mut named) = (&spec.bound, Self::default());
        let is_private = |path: &Path| bound.is_private(super::mounts::bytes(path));
        let is_hidden = |path: &Path| path.starts_with("/run") || is_private(path);
        let is_readable = |path: &Path| scan::any_matches(&bound.read, path);
        let path = spec.env.get("PATH").map_or("", String::as_str);
        for folder in path.split(':').map(Path::new).filter(|it| is_hidden(it) && is_readable(it)) {
            let link = |above: &Path| {
                let place = above.parent()?.canonicalize().ok()?.join(above.file_name()?);
                Some((place, above.read_link().ok()?)).filter(|(place, _)| is_hidden(place))
            };
            named.links.extend(folder.ancestors().filter_map(link));
            let real = folder.canonicalize().ok();
            named.shown.extend(real.filter(|it| it.is_dir() && is_hidden(it) && is_readable(it)));
        }
        let temp = TEMP_VARIABLES.iter().filter_map(|name| spec.env.get(*name));
        named.temp = temp
            .map(|it| Path::new(it).components().collect())
            .filter(|it: &PathBuf| is_private(it))
            .collect();
        named
    }
}
