//! Loopback mirrors. Each has one package, `dep`, which gives 42.

use crate::desk::{Desk, SECRET};
use crate::support::Mock;
use serde_json::json;
use std::fs;

/// Serves the files that the test puts in `../outside/mirror`.
fn serve(desk: &Desk) -> Mock {
    let folder = desk.mkdir(&format!("{}/mirror", desk.outside));
    Mock::http_with("127.0.0.1:0", move |head, _| {
        let path = head.split(' ').nth(1).unwrap();
        let (file, kind) = match path {
            _ if path.ends_with('/') => ("index.html", "text/html"),
            _ if path.contains('.') => ("", "application/octet-stream"),
            _ => (".json", "application/json"),
        };
        fs::read(format!("{folder}{path}{file}"))
            .map_or((404, kind, vec![]), |body| (200, kind, body))
    })
}

/// Writes these files in `../outside`, and runs the script there. Returns what it prints.
fn pack(desk: &Desk, files: &[(&str, &str)], script: &str) -> String {
    for (name, text) in files {
        desk.write(&format!("{}/{name}", desk.outside), text);
    }
    desk.bare(&format!("cd ../outside; {script}")).assert_status(0).stdout.clone()
}

/// Named in `~/.npmrc`, with a token. `dep` is there as `other` too.
pub fn npm(desk: &Desk) -> Mock {
    let mirror = serve(desk);
    let host = &mirror.target;
    for name in ["dep", "other"] {
        let mut manifest = json!({"name": name, "version": "1.0.0"});
        let files = [
            ("package/package.json", &*manifest.to_string()),
            ("package/index.js", "module.exports = '42'"),
        ];
        let script = format!("tar cz package | tee mirror/{name}.tgz | sha1sum");
        let sum = &pack(desk, &files, &script)[..40];
        manifest["dist"] = json!({"tarball": format!("http://{host}/{name}.tgz"), "shasum": sum});
        let listing = json!({
            "name": name,
            "dist-tags": {"latest": "1.0.0"},
            "versions": {"1.0.0": manifest},
            "time": {"1.0.0": "2020-01-01T00:00:00.000Z"},
        });
        desk.write(&format!("{}/mirror/{name}.json", desk.outside), listing.to_string());
    }
    let login = format!("//{host}/:_authToken={SECRET}\nalways-auth=true");
    desk.write("~/.npmrc", format!("registry=http://{host}/\n{login}\n"));
    desk.write("package.json", r#"{"name":"app","private":true}"#);
    mirror
}

/// Named in `~/.m2/settings.xml`, beside a password. The package is `test:dep:1`, with a class `Dep`.
pub fn maven(desk: &Desk) -> Mock {
    let mirror = serve(desk);
    let files = [
        ("Dep.java", "public class Dep { public static int answer() { return 42; } }"),
        ("mirror/test/dep/1/dep-1.pom", &*pom("dep", "")),
    ];
    let script = "javac Dep.java; jar cf mirror/test/dep/1/dep-1.jar Dep.class
        for file in mirror/test/dep/1/*; do sha1sum $file | cut -c-40 >$file.sha1; done";
    pack(desk, &files, script);
    let settings = format!(
        "<settings>
          <servers><server><id>corp</id><username>me</username><password>{SECRET}</password></server></servers>
          <mirrors><mirror><id>corp</id><mirrorOf>*</mirrorOf><url>http://{}/</url></mirror></mirrors>
        </settings>",
        mirror.target
    );
    desk.write("~/.m2/settings.xml", settings);
    mirror
}

pub fn pom(name: &str, rest: &str) -> String {
    format!(
        "<project><modelVersion>4.0.0</modelVersion>
        <groupId>test</groupId><artifactId>{name}</artifactId><version>1</version>{rest}</project>"
    )
}

/// Named in uv's settings, with a password. The package has a command, `dep`.
pub fn python(desk: &Desk) -> Mock {
    const WHEEL: &str = "dep-1.0-py3-none-any.whl";
    let mirror = serve(desk);
    let files = [
        ("dep.py", "def main(): print(42)"),
        ("dep-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: dep\nVersion: 1.0\n"),
        ("dep-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n"),
        ("dep-1.0.dist-info/entry_points.txt", "[console_scripts]\ndep = dep:main\n"),
        ("dep-1.0.dist-info/RECORD", "dep.py,,\n"),
        ("mirror/dep/index.html", &format!("<!DOCTYPE html><a href='/{WHEEL}'>{WHEEL}</a>")),
    ];
    pack(desk, &files, &format!("python3 -m zipfile -c mirror/{WHEEL} dep*"));
    let url = format!("http://me:{SECRET}@{}/", mirror.target);
    desk.write("~/.config/uv/uv.toml", format!("[[index]]\nurl = \"{url}\"\ndefault = true\n"));
    mirror
}
