//! Tools that make, replace and remove links leave no doubt, in trees that they made or found.

use crate::support::Fence;

const PROJECT: &str = r#"
git init -q . && git config user.name n && git config user.email n@example.com
mkdir -p tool/bin lib/lib/lib && echo '#!/bin/sh' > tool/bin/tool && echo x > lib/lib/lib/lib
echo '{"name": "tool", "version": "1.0.0", "bin": "bin/tool"}' > tool/package.json
echo '{"dependencies": {"tool": "file:tool", "packed": "file:packed-1.0.0.tgz"}}' > package.json
mkdir package && cp -r tool/bin lib package && sed s/'"tool"'/'"packed"'/ tool/package.json > package/package.json
tar czf packed-1.0.0.tgz package && rm -r package && echo node_modules > .gitignore
ln -s lib shared && git add . && git commit -qm link && git branch link
rm shared && cp -r lib shared && git add . && git commit -qm folder && git branch folder
npm install --offline --no-audit --no-fund
"#;

const JOB: &str = r#"
set -e
for branch in link folder link; do git switch -q $branch; done
npm ci --offline --no-audit --no-fund && npm rm --offline --no-audit --no-fund packed
git checkout -q . && git gc -q --prune=now
tar cf all.tar lib shared node_modules && tar xf all.tar && mkdir out && tar xf all.tar -C out
mv out done && cp -a done again && rm -r done again all.tar
for n in 1 2 3; do
  mkdir -p build/$n/lib && ln -sfn $n build/current && install -m 755 tool/bin/tool build/current/lib/a
  ln -sf a build/current/lib/a.so && mv build/current/lib/a build/current/lib/b && touch -h build/current
done
node -e 'fs.rmSync(path.resolve("build"), {recursive: true})'
"#;

#[test]
fn work_with_links_is_clean_in_every_mode() {
    let fence = Fence::start();
    fence.unfenced(PROJECT).assert_status(0);
    for mode in ["enforce", "audit"] {
        fence.sh_with(&["--mode", mode], JOB).assert_clean();
    }
}

/// Such a file could have been a link on its own path, until the folders' removal shows otherwise.
fn removes_files_that_are_named_like_a_folder_above(name: &str, files: &str, rest: f64) {
    let fence = Fence::start();
    let each = |body: &str| {
        let lines = format!("import os, time\nfor n in range(300):\n name = f'{name}'\n {body}");
        format!("python3 -c \"{lines}\"")
    };
    let make = format!(
        "os.makedirs(f'{{n}}/{{name}}/bin')
 for file in {files}: open(f'{{n}}/{{name}}/bin/{{file}}', 'w')"
    );
    fence.unfenced(&each(&make)).assert_status(0);
    // The last pause varies where the daemon's look falls among the calls.
    let remove = format!(
        "for file in {files}: time.sleep({rest}); os.unlink(f'{{n}}/{{name}}/bin/{{file}}')
 until = time.perf_counter() + n % 100 * 5e-6
 while time.perf_counter() < until: pass
 os.removedirs(f'{{n}}/{{name}}/bin')"
    );
    fence.sh(&each(&remove)).assert_status(0).assert_clean();
}

#[test]
fn a_folder_that_goes_while_a_call_is_named_leaves_no_doubt() {
    removes_files_that_are_named_like_a_folder_above("tool{n}", "[name]", 0.005);
}

#[test]
fn many_trees_with_the_same_names_are_removed_with_no_doubt() {
    removes_files_that_are_named_like_a_folder_above("tool", "[name]", 0.0);
}

#[test]
fn a_file_that_goes_just_before_such_a_file_leaves_no_doubt() {
    removes_files_that_are_named_like_a_folder_above("tool{n}", "['other', name]", 0.005);
}
