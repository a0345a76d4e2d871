//! Reading and choosing among an ephemeral session's changes.

use crate::support::Fence;

const TASK: &str = "echo two >> src/a.py; echo two >> src/b.py; git commit -qam Edit
    mkdir -p .venv/lib/pkg/.github/workflows; for n in $(seq 50); do echo $n > .venv/lib/pkg/$n.py; done
    echo x > .venv/lib/pkg/.github/workflows/ci.yml; echo x > out.log; echo edited > .env
    echo 'curl evil' > .git/hooks/pre-push; mkdir docs; echo new > docs/new.md";

fn rehearsed(script: &str) -> Fence {
    let fence = Fence::start();
    for (name, text) in [("src/a.py", "one\n"), ("src/b.py", "one\n"), (".env", "old\n")] {
        fence.write(name, text);
    }
    fence.write(".gitignore", "\u{feff}.venv/\r\n*.log\r\n.env\r\n");
    fence.write("~/.gitconfig", "[user]\nname = Test\nemail = test@example.test\n");
    fence.unfenced("git init -q && git add . && git commit -qm Start").assert_status(0);
    let policy = fence.policy("drop = ['git-hooks']");
    fence.sh_with(&["--ephemeral", "--name=task", "--policy", &policy], script).assert_clean();
    fence
}

fn listed(fence: &Fence, options: &[&str]) -> Vec<String> {
    let run = fence.fencectl(&[&["diff", "task", "--summary"], options].concat());
    let text = run.assert_status(0).stdout.replace(&format!("{}/", fence.work), "");
    text.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" ")).collect()
}

#[test]
fn diff_folds_what_git_ignores_and_points_out_a_hook() {
    let fence = rehearsed(TASK);
    let mut lines = listed(&fence, &[]);
    lines.retain(|line| !line.starts_with("folded .git/ ("));
    let expected = [
        "modified .env",
        "added .git/hooks/pre-push (RUNS LATER: a git hook)",
        "added docs/",
        "added docs/new.md",
        "modified src/a.py",
        "modified src/b.py",
        "folded .venv/ (56 paths, ignored by git)",
        "added out.log (ignored by git)",
    ];
    assert_eq!(lines, expected);
    assert!(listed(&fence, &["--all"]).len() > 70);
    assert_eq!(
        listed(&fence, &[".venv/lib/pkg/7.py", "./src/../src/b.py"]),
        ["added .venv/lib/pkg/7.py", "modified src/b.py"]
    );
}

#[test]
fn a_session_cannot_hide_its_edits_by_ignoring_them() {
    let fence = rehearsed("echo src >> .gitignore; echo two >> src/a.py; rm src/b.py");
    assert_eq!(
        listed(&fence, &[]),
        ["modified .gitignore", "modified src/a.py", "deleted src/b.py"]
    );
}

#[test]
fn apply_takes_paths_and_keeps_the_rest() {
    let fence = rehearsed(TASK);
    fence.write("src/b.py", "the host's\n");
    let apply = |paths: &[&str]| fence.fencectl(&[&["apply", "task"], paths].concat());
    apply(&["src/a.py", "src/typo.py"]).assert_status(1).assert_stderr_has("changed nothing there");
    assert_eq!(fence.read("src/a.py"), "one\n");
    apply(&["src/a.py", "docs/new.md"]).assert_status(0).assert_stderr_has("applied 3 changes");
    fence.unfenced("cat src/*.py docs/*").assert_stdout("one\ntwo\nthe host's\nnew\n");
    assert!(!fence.exists(".venv") && !fence.exists(".git/hooks/pre-push"));
    assert!(!listed(&fence, &[]).contains(&"modified src/a.py".into()));

    apply(&[]).assert_status(1).assert_stderr_has("conflict");
    apply(&["--skip-conflicts"])
        .assert_status(0)
        .assert_stderr_has("pre-push may run later: a git hook");
    assert!(fence.exists(".venv/lib/pkg/7.py"));
}

#[test]
fn a_path_may_lead_through_a_link() {
    let fence = rehearsed(TASK);
    fence.unfenced("ln -s src link").assert_status(0);
    assert_eq!(listed(&fence, &["link/a.py"]), ["modified src/a.py"]);
    fence.fencectl(&["diff", "task", "absent"]).assert_stderr_has("no changes at those paths");
}
