//! Small jobs that must give the same output as without fence.

use crate::support::{Fence, finish, venv_tool};

#[track_caller]
fn assert_same(fence: &Fence, policy: &str, job: &str) {
    assert_same_with(fence, policy, &[], job);
}

#[track_caller]
fn assert_same_with(fence: &Fence, policy: &str, variables: &[(&str, String)], job: &str) {
    let script = format!("set -e; mkdir job; cd job; printf 'b\\na\\n' >f; {job}");
    let plain = finish(fence.command("sh").args(["-c", &script]).envs(variables.to_vec()));
    let reset = || std::fs::remove_dir_all(fence.path("job")).unwrap();
    println!("{job}");
    reset();
    fence
        .run_by(&["--policy", policy], &["sh", "-c", &script], |it| {
            finish(it.envs(variables.to_vec()))
        })
        .assert_clean()
        .assert_stdout(&plain.assert_status(0).stdout);
    reset();
}

const UNDER_STRICT: &[&str] = &[
    "mkdir d; cp -a f d; tar czf t.tgz --owner=1234 d; rm -r d; tar xzf t.tgz; find . -type f | sort; grep -r a d",
    "sed -i s/a/c/ f; sort f | uniq | awk '{ print NR, $1 }'; cp f g; echo d >>g; diff -u f g | patch -s f; cat f",
    "ln -s f l; chmod 600 l; touch -d 2020-01-01 f; stat -c '%a %y' f; t=$(mktemp); cp f $t; mv $t g; cat g",
    "git init -q; git add f; git -c user.name=a -c user.email=a@example.com commit -qm a; git log --format=%s",
    "python3 -c 'import json, sqlite3, ssl, subprocess, tempfile; tempfile.TemporaryFile(); print(subprocess.getoutput(\"echo 1\"))'",
    "node -p 'fs.readFileSync(\"f\") + os.cpus().length'",
    "bash -c 'cat <(echo a) - <<<b; echo c >/dev/stdout'",
];

#[test]
fn under_default() {
    let fence = Fence::start();
    let pytest = format!(
        "echo 'def test(tmp_path): pass' >test_a.py; {} -q | cut -c1-8",
        venv_tool("pytest")
    );
    let more = ["perl -MFile::Temp -pe 'BEGIN { File::Temp->new } y/a/c/' f", &pytest];
    UNDER_STRICT.iter().chain(&more).for_each(|job| assert_same(&fence, "default", job));
}

#[test]
fn under_strict() {
    let fence = Fence::start();
    UNDER_STRICT.iter().for_each(|job| assert_same(&fence, "strict", job));
}

/// Each reads settings from the home, or keeps a cache there.
fn assert_works_in_home(fence: &Fence, variables: &[(&str, String)]) {
    let uv = venv_tool("uv");
    let own = [
        "mkdir dep; echo '{\"name\":\"dep\",\"version\":\"1.0.0\"}' >dep/package.json; echo {} >package.json
         npm install --silent --no-audit ./dep; npm config get registry; ls node_modules",
        &format!("{uv} venv -q; .venv/bin/python -c 'print(1)'; {uv} cache dir"),
        "python3 -m pip config get global.index-url | sed 's|//.*@|//|'; python3 -m pip --version",
        "git init -q; git config user.name || :; git status -s; less f; bash -lc 'echo a'",
        "cache=${XDG_CACHE_HOME:-~/.cache}/new-tool; mkdir -p $cache; cp f $cache; cat $cache/f; rm -r $cache",
    ];
    for job in UNDER_STRICT.iter().chain(&own) {
        assert_same_with(fence, "default", variables, job);
    }
}

#[test]
fn in_a_linked_home() {
    let fence = Fence::start();
    let (link, disk) = (format!("{}/linked", fence.root), &fence.outside);
    fence.write(&format!("{disk}/dotfiles/gitconfig"), crate::git::GITCONFIG);
    let links = format!(
        "ln -s home {link}; cd {disk}; mkdir cache npm; ln -s $PWD/cache ~/.cache; ln -s $PWD/npm ~/.npm
         ln -s $PWD/dotfiles/gitconfig ~/.gitconfig; ln -s /absent ~/.m2; ln -s /dev/null ~/.bash_history
         echo registry=http://mirror.test/ >dotfiles/npmrc; ln -s ../outside/dotfiles/npmrc ~/.npmrc"
    );
    fence.unfenced(&links).assert_status(0);
    assert_works_in_home(&fence, &[("HOME", link)]);
}

#[test]
fn with_moved_xdg_folders() {
    let fence = Fence::start();
    let moved = |name| fence.mkdir(&format!("{}/{name}", fence.outside));
    fence.write(&format!("{}/git/config", moved("config")), crate::git::GITCONFIG);
    fence.write(
        &format!("{}/pip/pip.conf", moved("config")),
        "[global]\nindex-url = http://a:decoy@mirror.test",
    );
    let variables = [
        ("XDG_CONFIG_HOME", moved("config")),
        ("XDG_CACHE_HOME", moved("cache")),
        ("XDG_DATA_HOME", fence.path("~/absent/data")),
        ("XDG_STATE_HOME", moved("state") + "/"),
    ];
    assert_works_in_home(&fence, &variables);
}

#[test]
fn in_a_home_full_of_settings_and_logins() {
    let fence = Fence::start();
    for (name, text) in [
        (".gitconfig", &*format!("{}\n[credential]\nhelper = store\n", crate::git::GITCONFIG)),
        (".git-credentials", "https://a:decoy@git.test\n"),
        (".netrc", "machine git.test login a password decoy\n"),
        (".npmrc", "registry=http://mirror.test/\n//mirror.test/:_authToken=decoy\n"),
        (".config/pip/pip.conf", "[global]\nindex-url = http://a:decoy@mirror.test\n"),
        (".config/uv/uv.toml", "index-url = \"http://a:decoy@mirror.test\"\n"),
        (".pypirc", "[pypi]\npassword = decoy\n"),
        (".cargo/credentials.toml", "[registry]\ntoken = \"decoy\"\n"),
        (".config/gh/hosts.yml", "git.test:\n  oauth_token: decoy\n"),
        (".docker/config.json", "{}"),
        (".aws/credentials", "[default]\naws_secret_access_key = decoy\n"),
        (".ssh/id_ed25519", "decoy"),
        (".bash_history", "decoy\n"),
        (".python_history", "decoy\n"),
        (".lesshst", ".less-history-file:\n"),
        (".profile", "PATH=$HOME/.local/bin:$PATH\n"),
        (".cache/old-tool/data", "old"),
    ] {
        fence.write(&format!("~/{name}"), text);
    }
    assert_works_in_home(&fence, &[]);
}
