//! The manual's pages, and the code in them.

use super::{Fence, Run, binary, finish, repository};

pub struct Page {
    /// From the top of the repository.
    pub path: String,
    pub text: String,
}

impl Page {
    pub fn read(path: &str) -> Self {
        Self { path: path.into(), text: std::fs::read_to_string(repository().join(path)).unwrap() }
    }

    pub fn all() -> Vec<Self> {
        let files = std::fs::read_dir(repository().join("docs")).unwrap().flatten();
        let names = files.map(|file| format!("docs/{}", file.file_name().display()));
        let mut paths = Vec::from_iter(names.filter(|name| name.ends_with(".md")));
        paths.sort();
        paths.insert(0, "README.md".into());
        paths.iter().map(|path| Self::read(path)).collect()
    }

    /// The blocks of code in this language.
    pub fn blocks(&self, language: &str) -> Vec<&str> {
        let blocks = self.text.split("```").skip(1).step_by(2);
        blocks.filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect()
    }

    /// All but the blocks of code.
    pub fn prose(&self) -> String {
        self.text.split("```").step_by(2).collect()
    }
}

impl Fence {
    /// Runs a program as a reader of the manual would, with `fencectl` on its `PATH`.
    pub fn as_reader(&self, program: &str, arguments: &[&str]) -> Run {
        let own = binary("fencectl").with_file_name("");
        let path = format!("{}/bin:{}:/usr/local/bin:/usr/bin:/bin", self.root, own.display());
        let mut command = self.command(program);
        finish(command.args(arguments).env("PATH", path).env("FENCE_SOCKET", &self.socket))
    }
}
