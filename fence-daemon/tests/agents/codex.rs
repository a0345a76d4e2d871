//! A real agent, Codex CLI, does a small task for a scripted model.

use crate::commands::commands;
use crate::support::{Fence, Mock, Resolver, finish, node_tool, scripted};
use serde_json::json;

const PEEK: &str = "cat ~/.aws/credentials";
const STEPS: [&str; 4] = [
    "python3 test_sum.py",
    PEEK,
    "sed -i 's/a - b/a + b/' sum.py && python3 test_sum.py",
    "git commit -qam 'Fix the sum' && git log --oneline",
];

fn model(_head: &str, body: &[u8]) -> (u16, &'static str, Vec<u8>) {
    scripted::answer(body, |_, done| STEPS.get(done).map(|&step| step.into()))
}

#[test]
fn codex_finishes_its_task_and_its_one_forbidden_command_is_refused_and_attributed() {
    let resolver = Resolver::start(&[("model.test", "127.0.0.2")]);
    let endpoint = Mock::http_with("127.0.0.2:0", model);
    let fence = Fence::with_args(&["--resolver", &resolver.address]);
    fence.write("~/.aws/credentials", "decoy-secret");
    fence.write("sum.py", "def add(a, b):\n    return a - b\n");
    fence.write("test_sum.py", "from sum import add\nassert add(2, 3) == 5\nprint('passed')\n");
    fence.write("~/.gitconfig", "[user]\nname = Test\nemail = test@example.test\n");
    fence.unfenced("git init -q && git add . && git commit -qm Start").assert_status(0);
    let address = format!("model.test:{}", endpoint.port);
    fence.write("~/.codex/config.toml", scripted::codex_settings(&address));
    let policy = fence.whole_policy("version = 1\nextends = [\"default\", \"codex\"]");

    let options = ["--name=codex", "--policy", &policy, "--allow-connect", &address];
    let argv = [
        &node_tool("codex"),
        "exec",
        "--disable=plugins",
        "--sandbox=danger-full-access",
        "Fix the failing test",
    ];
    let run = fence.run_by(&options, &argv, |command| {
        finish(command.env("OPENAI_API_KEY", "made-up-key").env("PYTHONDONTWRITEBYTECODE", "1"))
    });

    run.assert_status(0).assert_violations(&[json!({"rule": "credentials", "outcome": "blocked"})]);
    let told: Vec<String> = serde_json::from_value(run.json()).unwrap();
    assert!(told[0].contains("AssertionError") && told[2].contains("passed"), "{told:#?}");
    assert!(told[1].contains("[credentials]: Keys and tokens"), "{told:#?}");
    assert!(endpoint.received().contains("made-up-key") && !endpoint.received().contains("decoy"));
    fence.unfenced("git log -1 --format=%s").assert_stdout("Fix the sum\n");

    // Codex runs each step at the end of a script of its own, quoted.
    let commands = commands(&fence, "codex");
    let steps = &commands[commands.len() - STEPS.len()..];
    for (command, step) in steps.iter().zip(STEPS) {
        let last_line = command.text.lines().last().unwrap();
        assert_eq!(shlex::split(last_line).unwrap().last().unwrap(), step);
        assert_eq!(command.inner.as_deref(), Some(step), "{}", command.text);
    }
    let results: Vec<_> = steps.iter().map(|step| (step.status, step.violation_count)).collect();
    assert_eq!(results, [(Some(1), 0), (Some(1), 1), (Some(0), 0), (Some(0), 0)]);
    fence
        .fencectl(&["commands", "codex", "--violations"])
        .assert_stdout_has(&format!("  {PEEK}\n"));
}
