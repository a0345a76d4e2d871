//! Each client trusts the session's CA with no step by the user, and its requests get the real key.

use crate::stage::{KEY, SECRET, Stage};
use crate::support::{Run, venv_tool};
use axum::http::Version;
use serde_json::json;

const URL: &str = "https://api.test/echo";

#[track_caller]
fn reaches(stage: &Stage, script: &str) -> (Run, Version) {
    let run = stage.sh(&[SECRET], script);
    run.assert_status(0).assert_clean().assert_event(json!({"kind": "http", "status": 200}));
    let seen = stage.server.take();
    let last = seen.iter().find(|it| it.text().contains(KEY));
    (run, last.unwrap_or_else(|| panic!("{seen:?}")).version)
}

/// The script prints what the server echoes.
#[track_caller]
fn is_echoed(stage: &Stage, script: &str) -> Version {
    let (run, version) = reaches(stage, script);
    run.assert_stdout_has("sk-fence_placeholder_");
    version
}

#[test]
fn curl_with_either_version_and_with_basic_auth() {
    let stage = Stage::start();
    let curl = |options| is_echoed(&stage, &format!("curl -sSi {options} {URL}"));
    assert_eq!(curl("--http1.1 -H \"X-Api-Key: $API_KEY\""), Version::HTTP_11);
    assert_eq!(curl("--http2 -H \"Authorization: Bearer $API_KEY\""), Version::HTTP_2);
    curl("-u me:$API_KEY");
    curl("-u $API_KEY:");
}

#[test]
fn pythons_urllib_requests_and_httpx() {
    let stage = Stage::start();
    for call in [
        "urllib.request.urlopen(urllib.request.Request(url, headers=key)).read()",
        "requests.get(url, headers=key).text",
        "httpx.get(url, headers=key).text",
    ] {
        let module = call.rsplit_once(".get").map_or("urllib.request", |it| it.0);
        let code = format!(
            "import os, {module}\nurl, key = '{URL}', {{'x-api-key': os.environ['API_KEY']}}\n\
             print({call})"
        );
        is_echoed(&stage, &format!("{} -B -c \"{code}\"", venv_tool("python")));
    }
}

#[test]
fn nodes_fetch_https_and_http2() {
    let stage = Stage::start();
    for call in [
        "fetch(url, {headers}).then(it => it.text()).then(console.log)",
        "https.get(url, {headers}, it => it.pipe(process.stdout))",
        "const link = http2.connect(url); link.request({...headers, ':path': '/echo'})
           .on('end', () => link.close()).pipe(process.stdout)",
    ] {
        let code = format!("const url = '{URL}', headers = {{'x-api-key': process.env.API_KEY}};");
        is_echoed(&stage, &format!("node -e \"{code}{call}\""));
    }
}

#[test]
fn go() {
    let stage = Stage::start();
    let code = r#"package main
        import ("io"; "net/http"; "os")
        func main() {
            request, _ := http.NewRequest("GET", os.Args[1], nil)
            request.Header.Set("X-Api-Key", os.Getenv("API_KEY"))
            answer, err := http.DefaultClient.Do(request)
            if err != nil { panic(err) }
            io.Copy(os.Stdout, answer.Body)
        }"#;
    stage.fence.write("main.go", code);
    assert_eq!(is_echoed(&stage, &format!("go run main.go {URL}")), Version::HTTP_2);
}

#[test]
fn java() {
    let stage = Stage::start();
    let code = r#"import java.net.http.*;
        class Main { public static void main(String[] url) throws Exception {
            var request = HttpRequest.newBuilder(java.net.URI.create(url[0]))
                .header("X-Api-Key", System.getenv("API_KEY")).build();
            var text = HttpResponse.BodyHandlers.ofString();
            System.out.println(HttpClient.newHttpClient().send(request, text).body());
        } }"#;
    stage.fence.write("Main.java", code);
    for option in ["", "-Djavax.net.ssl.trustStorePassword=changeit"] {
        is_echoed(&stage, &format!("java {option} Main.java {URL}"));
    }
}

fn publish(stage: &Stage, name: &str, content: impl ToString) {
    stage.fence.write(&format!("{}/files/{name}", stage.fence.outside), content.to_string());
}

#[test]
fn pip() {
    let stage = Stage::start();
    publish(&stage, "simple/demo/index.html", "<a href='demo-4.2-py3-none-any.whl'>demo</a>");
    let index = "-i https://__token__:$API_KEY@api.test/files/simple/ --disable-pip-version-check";
    for pip in ["/usr/bin/pip3".into(), venv_tool("pip")] {
        reaches(&stage, &format!("{pip} index versions demo {index}")).0.assert_stdout_has("4.2");
    }
}

#[test]
fn npm() {
    let stage = Stage::start();
    let version = json!({"name": "@scope/demo", "version": "4.2.0"});
    let package = json!({"name": "@scope/demo", "dist-tags": {"latest": "4.2.0"}, "versions": {"4.2.0": version}});
    publish(&stage, "@scope%2fdemo", package);
    let registry = "--registry https://api.test/files/ --//api.test/files/:_authToken=$API_KEY";
    let script = format!("npm view --no-update-notifier {registry} @scope/demo version");
    reaches(&stage, &script).0.assert_stdout("4.2.0\n");
}

#[test]
fn cargo() {
    let stage = Stage::start();
    publish(&stage, "config.json", json!({"dl": "https://api.test/dl", "auth-required": true}));
    let sum = "0".repeat(64);
    let release =
        json!({"name": "demo", "vers": "4.2.0", "deps": [], "cksum": sum, "features": {}});
    publish(&stage, "de/mo/demo", release);
    let manifest =
        "[package]\nname = 'a'\n[dependencies]\ndemo = { version = '4', registry = 'own' }";
    let config = "[registries.own]\nindex = 'sparse+https://api.test/files/'\n\
                  credential-provider = 'cargo:token'";
    for (name, text) in
        [("Cargo.toml", manifest), (".cargo/config.toml", config), ("src/lib.rs", "")]
    {
        stage.fence.write(name, text);
    }
    let toolchain = std::path::Path::new(env!("CARGO")).parent().unwrap().display();
    let variables = format!("PATH={toolchain}:$PATH CARGO_REGISTRIES_OWN_TOKEN=$API_KEY");
    reaches(&stage, &format!("{variables} cargo generate-lockfile"));
    assert!(stage.fence.read("Cargo.lock").contains("4.2.0"));
}

#[test]
fn a_user_who_is_not_root_and_a_throwaway_machine_get_the_same() {
    let mut stage = Stage::start();
    let script = format!("curl -sS -u me:$API_KEY {URL}");
    let strict = stage.fence.whole_policy("extends = 'strict'\nallow.exec = 'curl'");
    let strict = format!("--policy={strict}");
    for policy in [&*strict, "--policy=machine", "--ephemeral"] {
        stage.sh(&[SECRET, policy], &script).assert_status(0).assert_stdout_has("placeholder");
    }
    stage.fence.set_user(crate::support::User::Nobody);
    is_echoed(&stage, &script);
}

#[test]
fn wget_whose_gnutls_is_strict_about_a_certificate_for_an_address() {
    let script = "wget -qO- --header x-api-key:$API_KEY https://127.0.0.2/echo";
    Stage::start().sh(&["--secret=API_KEY@127.0.0.2"], script).assert_stdout_has("placeholder");
}
