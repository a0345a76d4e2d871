//! The files that something outside the session will run or obey, without being asked to.

use globset::{GlobBuilder, GlobSet};
use std::path::Path;
use std::sync::LazyLock;

/// What each is, and the ends of its paths.
const KINDS: [(&str, &str); 8] = [
    (
        "a git hook",
        ".git/hooks/* .git/modules/**/hooks/* .githooks/** .husky/** .pre-commit-config.yaml \
         {,.}lefthook.yml",
    ),
    (
        "git's settings, which can name commands",
        ".git/config .git/config.worktree .git/modules/**/config .git/commondir .gitconfig \
         .config/git/config .gitmodules",
    ),
    (
        "a shell reads it",
        ".envrc .bashrc .bash_{profile,login,logout,aliases} .profile .z{shrc,shenv,profile,login} \
         .config/fish/** {,.}mise.toml",
    ),
    (
        "CI runs it",
        ".github/workflows/* .github/actions/** .gitlab-ci.yml .circleci/config.yml Jenkinsfile",
    ),
    (
        "an editor may run it",
        ".vscode/{tasks,settings,launch}.json .devcontainer/** .idea/runConfigurations/* .exrc \
         .nvim.lua .vimrc .dir-locals.el",
    ),
    (
        "an agent's settings, which can name commands",
        ".claude/settings*.json .claude/hooks/** .mcp.json .codex/config.toml .gemini/settings.json \
         .cursor/{mcp,hooks}.json",
    ),
    (
        "a build or an install runs it",
        "package.json setup.py build.rs conftest.py .cargo/config{,.toml} .npmrc .yarnrc.yml",
    ),
    (
        "it runs at a start or a login",
        "*.pth {site,user}customize.py .config/{systemd,autostart}/** etc/{cron*,systemd,profile.d}/** \
         .ssh/{rc,config,authorized_keys}",
    ),
];

/// Only these count deep in a folder that git ignores, which is full of other projects' files.
const LAST: usize = KINDS.len() - 1;

static GLOBS: LazyLock<[GlobSet; KINDS.len()]> = LazyLock::new(|| {
    let glob = |end: &str| {
        let glob = format!("**/{end}");
        GlobBuilder::new(&glob).literal_separator(true).empty_alternates(true).build()
    };
    let set = |ends: &str| GlobSet::new(ends.split(' ').map(|end| glob(end).expect("it is valid")));
    KINDS.map(|(_, ends)| set(ends).expect("they are few"))
});

/// `ignored` is the folder above it that git ignores, and whether the session made that.
pub fn why(path: &Path, ignored: Option<(&Path, bool)>) -> Option<&'static str> {
    let kind = GLOBS.iter().position(|globs| globs.is_match(path))?;
    let counts = |(folder, is_new): (&Path, bool)| {
        let is_within = path.strip_prefix(folder).is_ok_and(|rest| GLOBS[kind].is_match(rest));
        !is_within || (kind == LAST && !is_new)
    };
    let is_sample = path.extension().is_some_and(|it| it == "sample");
    (!is_sample && ignored.is_none_or(counts)).then_some(KINDS[kind].0)
}
