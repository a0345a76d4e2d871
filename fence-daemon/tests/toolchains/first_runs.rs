//! Tools that make their own state in the home, or look there for a login that is absent.

use crate::desk::{at_desk, tool};
use crate::mirrors;
use crate::support::venv_tool;
use serde_json::json;

#[test]
fn uvx_runs_a_tool_from_the_index_in_its_settings() {
    at_desk(|desk| {
        let mirror = mirrors::python(desk);
        let (options, script) = (["--allow-connect", &mirror.target], venv_tool("uvx") + " dep");
        desk.beside_bare(&options, &["~/.cache/uv"], &script, "42\n");
    });
}

#[test]
fn dotnet_makes_builds_and_runs_its_first_project() {
    at_desk(|desk| {
        let dotnet = tool("conda/lib/dotnet");
        desk.add_to_path(&dotnet);
        desk.set("DOTNET_ROOT", &dotnet);
        desk.set("LD_LIBRARY_PATH", &tool("conda/lib"));
        let sources = "<configuration><packageSources><clear/></packageSources></configuration>";
        desk.write("nuget.config", sources);
        let script = "dotnet new console --no-update-check >&2; dotnet run --disable-build-servers";
        desk.beside_bare(&[], &[], script, "Hello, World!\n");
    });
}

#[test]
fn micromamba_runs_a_command_in_an_environment() {
    at_desk(|desk| {
        desk.mkdir("env/conda-meta");
        desk.write("env/bin/answer", "#!/bin/sh\necho 42 in ${CONDA_PREFIX##*/}");
        desk.beside_bare(&[], &[], "micromamba run -p ./env answer", "42 in env\n");
    });
}

#[test]
fn pre_commit_sets_unstaged_changes_aside_and_brings_them_back() {
    at_desk(|desk| {
        desk.write("~/.gitconfig", "[user]\nname = Test\nemail = test@example.invalid\n");
        let hook = json!({"id": "a", "name": "a", "language": "system", "entry": "cp file seen",
            "pass_filenames": false});
        let config = json!({"repos": [{"repo": "local", "hooks": [hook]}]});
        desk.write(".pre-commit-config.yaml", config.to_string());
        let script = "git init -q; echo staged >file; git add .; echo unstaged >file
            pre-commit install >&2; git commit -qm first; cat seen file; git show HEAD:file";
        desk.beside_bare(&[], &[], script, "staged\nunstaged\nstaged\n");
    });
}

#[test]
fn rbenv_rehashes_as_a_shell_starts() {
    at_desk(|desk| {
        desk.add_to_path(&tool("debian/usr/bin"));
        desk.write("~/.rbenv/version", "3.0.0");
        desk.write("~/.rbenv/versions/3.0.0/bin/ruby", "#!/bin/sh");
        desk.bare("rbenv rehash").assert_status(0);
        desk.write("~/.rbenv/versions/3.0.0/bin/answer", "#!/bin/sh\necho 42");
        let script = r#"bash -ec 'eval "$(rbenv init -)"; answer'"#;
        desk.beside_bare(&[], &[], script, "42\n");
        // As when the shell that starts fence has run that line too.
        desk.add_to_path(&desk.path("~/.rbenv/shims"));
        desk.write("~/.rbenv/versions/3.0.0/bin/later", "#!/bin/sh\necho later");
        desk.beside_bare(&[], &[], "rbenv rehash; later", "later\n");
    });
}

#[test]
fn deno_runs_one_line() {
    at_desk(|desk| {
        desk.write("main.ts", "const n: number = 42; console.log(`${n}`)");
        desk.write("package.json", "{}");
        let run = desk.beside_bare(&[], &[], "deno run main.ts", "42\n");
        run.assert_event(json!({"target": desk.path("~/.npmrc"), "result": "ENOENT"}));
    });
}

#[test]
fn bun_installs_a_local_package() {
    at_desk(|desk| {
        desk.add_to_path(&tool("bun/bin"));
        desk.set("NPM_CONFIG_REGISTRY", "http://127.0.0.1:1/");
        desk.write("package.json", r#"{"dependencies":{"dep":"file:dep"}}"#);
        desk.write("dep/package.json", r#"{"name":"dep","version":"1.0.0"}"#);
        desk.write("dep/index.js", "module.exports = '42'");
        let script = "bun install --silent; bun -p 'require(`dep`)'";
        let run = desk.beside_bare(&[], &[], script, "42\n");
        run.assert_event(json!({"target": desk.path("~/.npmrc"), "result": "ENOENT"}));
    });
}

#[test]
fn terraform_applies_a_plan() {
    at_desk(|desk| {
        let plan = "resource \"terraform_data\" \"n\" { input = 42 }
            output \"n\" { value = terraform_data.n.output }\n";
        desk.write("main.tf", plan);
        let script =
            "terraform init >&2; terraform apply -auto-approve >&2; terraform output -raw n";
        let run = desk.beside_bare(&[], &[], script, "42");
        run.assert_event(json!({"rule": "credentials", "verdict": "quiet"}));
    });
}
