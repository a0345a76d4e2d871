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
