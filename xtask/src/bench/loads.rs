//! The ordinary work that is timed with and without fence.

use super::Measure;
use super::site::{Site, write_files};
use super::stats::figure;
use anyhow::Result;
use std::fmt::Write;
use std::fs;

pub struct Load {
    pub measure: Measure,
    pub rounds: usize,
    pub target: Target,
    pub prepare: fn(&Site) -> Result<Job>,
}

/// The most that fence may cost, against a bare run.
#[derive(Clone, Copy)]
pub enum Target {
    /// No more time than bubblewrap adds.
    Bubblewrap,
    Ratio(f64),
    Unset,
}

pub struct Job {
    pub title: String,
    pub argv: Vec<String>,
    /// The record of one run must hold at least this many events.
    pub least_events: u64,
}

pub const ALL: [Load; 5] = [
    Load { measure: Measure::Start, rounds: 41, target: Target::Bubblewrap, prepare: start },
    Load { measure: Measure::Compile, rounds: 21, target: Target::Ratio(1.03), prepare: compile },
    Load { measure: Measure::Grep, rounds: 21, target: Target::Ratio(1.10), prepare: grep },
    Load { measure: Measure::Execs, rounds: 21, target: Target::Ratio(1.05), prepare: execs },
    Load { measure: Measure::GitNpm, rounds: 9, target: Target::Unset, prepare: git_and_npm },
];

fn script(title: String, text: &str, least_events: u64) -> Result<Job> {
    Ok(Job { title, argv: ["sh", "-ec", text].map(String::from).into(), least_events })
}

fn start(_: &Site) -> Result<Job> {
    Ok(Job {
        title: "start a session, run `true`".into(),
        argv: vec!["true".into()],
        least_events: 1,
    })
}

fn compile(site: &Site) -> Result<Job> {
    let (folder, files) = (site.work().join("c"), site.size(24, 2));
    fs::create_dir(&folder)?;
    for file in 0..files {
        let headers = ["stdio", "stdlib", "string", "math", "pthread", "unistd"];
        let mut source = headers.map(|header| format!("#include <{header}.h>\n")).concat();
        for function in 0..8 {
            writeln!(
                source,
                "double f{file}_{function}(const char *text) {{\n\
                 double sum = 0;\n\
                 for (size_t i = 0; i < strlen(text); i++) sum += sqrt(text[i] * {function}.5);\n\
                 printf(\"%f\\n\", sum);\n\
                 return sum;\n}}"
            )?;
        }
        fs::write(folder.join(format!("unit{file}.c")), source)?;
    }
    let text = "for file in c/*.c; do cc -O2 -c $file -o $file.o; done";
    script(format!("compile {files} C files"), text, files * 20)
}

fn grep(site: &Site) -> Result<Job> {
    let files = site.tree()?;
    let title = format!("`grep -r` over {} small files, five times", figure(files));
    script(title, "for pass in 1 2 3 4 5; do grep -r 'file 7[.]' tree; done", files * 5)
}

fn execs(site: &Site) -> Result<Job> {
    let count = site.size(1000, 50);
    let text = format!("for turn in $(seq {count}); do /bin/true; done");
    script(format!("{} execs of `true`", figure(count)), &text, count)
}

fn git_and_npm(site: &Site) -> Result<Job> {
    let (package, files) = (site.work().join("package"), site.size(300, 20));
    write_files(&package, files)?;
    fs::write(package.join("package.json"), r#"{"name": "sample", "version": "1.0.0"}"#)?;
    let text = r#"
        export npm_config_offline=true npm_config_audit=false npm_config_update_notifier=false
        mkdir job; cd job; cp -r ../package source
        git -C source init -q
        git -C source add .
        git -C source -c user.name=bench -c user.email=bench@example.invalid commit -qm first
        git clone -q source clone
        mkdir app; cd app; echo '{}' > package.json
        npm install --silent "./$(npm pack --silent ../clone)"
        test -f node_modules/sample/package.json
        cd ../..; rm -rf job"#;
    script(format!("git commit and clone, npm pack and install, {files} files"), text, files * 4)
}
