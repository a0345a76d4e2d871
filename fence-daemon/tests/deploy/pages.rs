//! Every page of the manual: its links, its TOML and its `fencectl` commands.

use crate::support::manual::Page;
use crate::support::{Fence, repository};
use clap::Parser;
use fence_daemon::config::Config;
use std::path::Path;

/// Lines with these need a container, a broker, another machine or a second terminal. They are only
/// parsed here, and the tests of those features run their like.
const NEEDS_MORE: [&str; 6] =
    ["--container", "--cgroup-parent", "--nats", "--url", "--follow", "flush"];
/// Lines with these belong to scripts, which other tests run whole, as one does the tutorial.
const IN_SCRIPTS: [&str; 2] = ["$id", "$job"];

/// As GitHub makes it.
fn anchor(heading: &str) -> String {
    let kept = heading.trim().chars().filter(|it| it.is_alphanumeric() || " -_".contains(*it));
    String::from_iter(kept).to_lowercase().replace(' ', "-")
}

#[test]
fn every_link_leads_somewhere_and_the_readme_lists_every_page() {
    let (pages, mut broken) = (Page::all(), Vec::new());
    for page in &pages {
        let prose = page.prose();
        let links = prose.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
        for link in links.filter(|link| !link.starts_with("https://")) {
            let (file, wanted) = link.split_once('#').unwrap_or((link, ""));
            let own = Path::new(&page.path);
            let path = if file.is_empty() { own.into() } else { own.with_file_name(file) };
            let has_heading = || {
                let prose = Page::read(path.to_str().unwrap()).prose();
                let mut headings = prose.lines().filter(|line| line.starts_with('#'));
                headings.any(|line| anchor(line.trim_start_matches('#')) == wanted)
            };
            if !repository().join(&path).exists() || (!wanted.is_empty() && !has_heading()) {
                broken.push(format!("{}: {link}", page.path));
            }
        }
    }
    let unlisted =
        pages[1..].iter().filter(|it| !pages[0].text.contains(&format!("({})", it.path)));
    broken.extend(unlisted.map(|page| format!("README.md lacks {}", page.path)));
    assert_eq!(broken, [""; 0]);
}

#[test]
fn every_policy_is_valid_every_scenario_passes_and_every_config_loads() {
    let (fence, mut kinds) = (Fence::start(), [0; 3]);
    for page in Page::all() {
        for block in page.blocks("toml") {
            let file = fence.write(&fence.fresh("example", "toml"), block);
            let is_config = ["[otlp]", "[store]", "[metrics]", "[tls]", "[[attach]]"]
                .iter()
                .any(|table| block.contains(table));
            let (kind, command) = match block.contains("[[scenario]]") {
                true => (0, vec!["test", &file]),
                false if is_config => (1, Vec::new()),
                false => (2, vec!["policy", "check", &file]),
            };
            kinds[kind] += 1;
            let failure = match is_config {
                true => Config::load(&file).err().map(|it| format!("{it:#}")),
                false => Some(fence.fencectl(&command))
                    .filter(|run| run.status != 0)
                    .map(|run| run.stdout + &run.stderr),
            };
            assert_eq!(failure, None, "{}:\n{block}", page.path);
        }
    }
    assert!(kinds.iter().all(|&count| count >= 3), "{kinds:?}");
}

/// Those that start with `fencectl`, without a prompt or `sudo`.
fn commands(page: &Page) -> Vec<String> {
    let typed = page.blocks("console").into_iter().flat_map(str::lines);
    let typed = Vec::from_iter(typed.filter_map(|line| line.strip_prefix("$ "))).join("\n");
    let text = (page.blocks("sh").concat() + &typed).replace("\\\n", " ");
    let command = |line: &str| {
        let (before, rest) = line.split_once("fencectl ")?;
        (before.is_empty() || before.starts_with("sudo ")).then(|| format!("fencectl {rest}"))
    };
    text.lines().filter_map(command).collect()
}

/// The files and sessions that the examples take for granted.
fn set_the_stage(fence: &Fence) {
    for agent in ["agent", "../bin/claude", "../bin/codex", "../bin/my-agent"] {
        fence.write(agent, "#!/bin/sh\n");
    }
    fence.write("agent.toml", "version = 1\nextends = 'default'");
    for file in ["old.txt", "notes", "project/a", "results/a", "build.log"] {
        fence.write(file, "one\n");
    }
    let stage = "strace -f -o strace.log true && cp strace.log trace.log &&
        fencectl run --name web --events events.jsonl -- true && fencectl run --name fix-build -- true &&
        fencectl start --name ID";
    fence.as_reader("sh", &["-c", stage]).assert_status(0);
}

#[test]
fn every_command_runs() {
    let (fence, mut ran, mut failed) = (Fence::start(), 0, Vec::new());
    set_the_stage(&fence);
    for page in Page::all().into_iter().filter(|page| page.path != "docs/tutorial.md") {
        for line in commands(&page) {
            let words = shlex::split(&line.replace("; ", " && ")).unwrap();
            let words = words.iter().take_while(|word| !["&&", "|"].contains(&word.as_str()));
            let words = words.take_while(|word| !word.starts_with('>'));
            let parsed = fence_daemon::cli::Cli::try_parse_from(words).map(drop);
            assert_eq!(parsed.map_err(|it| it.to_string()), Ok(()), "{}: {line}", page.path);
            if NEEDS_MORE.iter().chain(&IN_SCRIPTS).any(|word| line.contains(word)) {
                continue;
            }
            let before = match &line {
                line if line.contains("--name job") => "fencectl stop job",
                line if line.contains(" job") => "fencectl start --name job",
                line if line.contains("diff trial --summary") => {
                    "fencectl run --ephemeral --name trial -- touch new"
                }
                _ => "true",
            };
            let script = format!(
                "export API_KEY=made-up-key GH_TOKEN=made-up-token; {before} >/dev/null 2>&1\n{line}"
            );
            let run = fence.as_reader("bash", &["-c", &script]);
            // That is how `explain` says "denied", and how `cat` fails at a mask.
            let may_refuse = line.contains("explain") || line.contains("_history");
            let is_fine = run.status == 0 || (run.status == 1 && may_refuse);
            failed.extend((!is_fine).then(|| format!("{}: {line}: {}", page.path, run.stderr)));
            ran += 1;
        }
    }
    assert!(failed.is_empty(), "{}", failed.join("\n"));
    assert!(ran >= 35, "only {ran} commands were found");
}
