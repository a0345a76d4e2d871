//! Where the real key goes, and where it never is.

use crate::stage::{CURL, KEY, SECRET, Stage, assert_lacks_key, refused};
use crate::support::finish;
use base64::prelude::{BASE64_STANDARD, Engine};
use memchr::memmem;
use serde_json::json;
use std::os::unix::fs::FileExt;

fn has_key(bytes: &[u8]) -> bool {
    memmem::find(bytes, KEY.as_bytes()).is_some()
}

fn memory_has_key(pid: u32) -> bool {
    let memory = std::fs::File::open(format!("/proc/{pid}/mem")).unwrap();
    let maps = std::fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    maps.lines().filter(|line| line.contains(" rw")).any(|line| {
        let mut bounds = line.split(['-', ' ']).map(|it| u64::from_str_radix(it, 16).unwrap());
        let (start, end) = (bounds.next().unwrap(), bounds.next().unwrap());
        let mut bytes = vec![0; (end - start) as usize];
        memory.read_exact_at(&mut bytes, start).is_ok() && has_key(&bytes)
    })
}

#[test]
fn no_process_file_output_or_event_of_the_session_has_the_key() {
    let stage = Stage::start();
    let mut start = stage.fence.ctl(&["start", SECRET, "--env=COPY"]);
    let started = finish(start.env("API_KEY", KEY).env("COPY", format!("https://a:{KEY}@b")));
    let id = started.assert_status(0).stdout.trim();
    let script = format!(
        "env; cat /proc/*/environ /proc/*/cmdline; find /tmp -type f -exec cat {{}} +
         for route in echo drip; do {CURL} -i https://api.test/$route; done
         curl -sSi -u me:$API_KEY https://api.test/echo; sleep 600 >/dev/null 2>&1 &"
    );
    let run = stage.fence.exec(id, &script);
    assert_lacks_key(run.assert_stdout_has("COPY=https://a:sk-fence_placeholder_"));
    let decoded = run.stdout.split_whitespace().filter_map(|it| BASE64_STANDARD.decode(it).ok());
    let decoded = decoded.flatten().collect::<Vec<_>>();
    assert!(memmem::find(&decoded, b"placeholder").is_some() && !has_key(&decoded));
    assert_eq!(stage.server.take().iter().filter(|it| it.text().contains(KEY)).count(), 3);

    let lists = walkdir::WalkDir::new(stage.cgroup_of(id)).into_iter().flatten();
    let lists = lists.filter(|it| it.file_name() == "cgroup.procs");
    let pids = String::from_iter(lists.map(|it| std::fs::read_to_string(it.path()).unwrap()));
    let pids = Vec::from_iter(pids.lines().map(|it| it.parse::<u32>().unwrap()));
    let holders = Vec::from_iter(pids.iter().copied().filter(|&pid| memory_has_key(pid)));
    assert!(pids.len() >= 3 && holders == [stage.gateway_of(id)], "{holders:?} of {pids:?}");

    assert_lacks_key(stage.fence.fencectl(&["show", id, "--json"]).assert_stdout_has("API_KEY"));
    let files = walkdir::WalkDir::new(&stage.fence.root).into_iter().flatten();
    for file in files.filter(|it| it.file_type().is_file() && it.metadata().unwrap().len() > 0) {
        assert!(!has_key(&std::fs::read(file.path()).unwrap()), "{file:?}");
    }
}

#[test]
fn the_gateway_has_no_privilege() {
    let stage = Stage::start();
    let status =
        stage.fence.read(&format!("/proc/{}/status", stage.gateway_of(&stage.session(&[SECRET]))));
    for line in ["CapEff:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2"] {
        assert!(status.contains(line), "{status}");
    }
    assert!(!status.contains("Uid:\t0"), "{status}");
}

#[test]
fn the_key_goes_only_into_its_own_headers_for_its_own_host_over_tls() {
    let stage = Stage::start();
    let policy = stage.policy(
        "allow = { env = 'API_KEY', connect = ['api.test', 'shared.test'], http = 'apart.test' }
         secret = [{ env = 'API_KEY', hosts = ['api.test', 'api.test:80'], headers = 'x-own' }]",
    );
    let send = |options: &str| {
        let run = stage.sh(&[&policy], &format!("curl -sS {options}"));
        (run, String::from_iter(stage.server.take().iter().map(|it| it.line.clone() + &it.text())))
    };
    assert!(send("-H x-own:$API_KEY https://api.test/").1.contains(KEY));
    for options in [
        "-H x-other:$API_KEY -H authorization:$API_KEY https://api.test/$API_KEY?a=$API_KEY",
        "-H x-own:$API_KEY https://apart.test/",
        "-H x-own:$API_KEY -k https://shared.test/",
    ] {
        let (run, seen) = send(options);
        assert!(seen.contains("fence_placeholder") && !seen.contains(KEY), "{seen} {run:?}");
    }
    let (run, seen) = send("-H x-own:$API_KEY http://api.test/");
    run.assert_stdout_has("only over TLS");
    assert_eq!(seen, "");
}

#[test]
fn other_credentials_are_refused_unless_the_policy_allows_them() {
    let stage = Stage::start();
    let other = "sk-other-0123456789abcdefghij";
    let tries = [
        format!("-H 'Authorization: Bearer {other}' https://api.test/"),
        format!("-H x-api-key:$API_KEY -u me:{other} https://api.test/"),
        format!("-u {other}:$API_KEY https://api.test/"),
        format!("-H x-api-key:$API_KEY https://api.test/?api_key={other}"),
        "-b session=theirs https://api.test/".into(),
    ];
    let script = String::from_iter(tries.iter().map(|it| format!("curl -sS {it}\n")));
    let run = stage.sh(&[SECRET], &script);
    run.assert_violations(&vec![
        refused("other-credentials", "GET https://api.test/");
        tries.len()
    ]);
    assert_eq!(stage.server.take().len(), 0);

    let own_cookie =
        "curl -sSf -c jar https://api.test/login && curl -sSf -b jar https://api.test/";
    stage.sh(&[SECRET], own_cookie).assert_status(0).assert_clean();
    assert!(stage.server.take()[1].text().contains("visit=1234"));
    let policy = stage.policy(
        "allow = { env = 'API_KEY', connect = 'api.test' }
         secret = [{ env = 'API_KEY', hosts = 'api.test', allow_others = true }]",
    );
    stage.sh(&[&policy], &script).assert_clean();
    assert_eq!(stage.server.take().len(), tries.len());
}

#[test]
fn an_answer_that_cannot_be_searched_for_the_key_is_not_passed_on() {
    let stage = Stage::start();
    let run = stage.sh(&[SECRET], &format!("{CURL} --compressed https://api.test/packed"));
    run.assert_stdout_has("compressed its answer").assert_stdout_has("502");
    assert_eq!(stage.server.take()[0].headers["accept-encoding"], "identity");
}

#[test]
fn a_secret_grants_nothing_and_one_that_is_not_passed_in_starts_no_gateway() {
    let stage = Stage::start();
    let secret = "secret = [{ env = 'API_KEY', hosts = 'api.test' }]";
    let passed = stage.policy(&format!("allow.env = 'API_KEY'\n{secret}"));
    let run = stage.sh(&[&passed], &format!("echo $API_KEY; {CURL} https://api.test/"));
    run.assert_stdout_has("placeholder").assert_event(json!({"rule": "default-connect"}));
    assert_eq!(stage.server.take().len(), 0);

    let unused = stage.policy(&format!("allow.connect = 'api.test'\n{secret}"));
    let script = format!(
        "echo ${{API_KEY-}}${{SSL_CERT_FILE-}}; curl -sS --cacert {} https://api.test/",
        stage.server.authority
    );
    stage.sh(&[&unused], &script).assert_stdout("\nok\n").assert_no_event(json!({"kind": "http"}));
}

#[test]
fn hidden_keys_binds_a_git_hosts_token() {
    let stage = Stage::start();
    let options = [
        "--policy=default",
        "--policy=hidden-keys",
        "--env=GH_TOKEN",
        "--allow-connect=api.github.com",
    ];
    let script = r#"curl -sS -H "Authorization: token $GH_TOKEN" https://api.github.com/echo"#;
    stage.sh(&options, script).assert_clean().assert_stdout_has("placeholder");
    assert!(stage.server.take()[0].text().contains(KEY));
}

#[test]
fn a_sessions_authority_is_trusted_nowhere_else_and_for_no_other_name() {
    let stage = Stage::start();
    let bundle = "/etc/ssl/certs/ca-certificates.crt";
    let before = stage.fence.read(bundle);
    let (first, second) = (stage.session(&[SECRET]), stage.session(&[SECRET]));
    let save =
        "openssl x509 -in $SSL_CERT_FILE | tee own.pem | openssl x509 -noout -ext nameConstraints";
    stage.fence.exec(&first, save).assert_stdout_has("critical").assert_stdout_has("DNS:api.test");
    let curl = "curl -sS --capath /none --cacert own.pem https://api.test/";
    stage.fence.exec(&first, curl).assert_status(0);
    stage.fence.exec(&second, curl).assert_status(60).assert_stderr_has("pin its certificates");
    assert_eq!(stage.fence.read(bundle), before);
}

#[test]
fn a_key_is_scrubbed_in_an_escape_that_fence_does_not_know() {
    let (stage, key) = (Stage::start(), KEY.replace("4Nr", "4+r"));
    let script = format!("{CURL} https://api.test/escaped");
    let run =
        stage.fence.run_by(&[SECRET], &["sh", "-c", &script], |it| finish(it.env("API_KEY", &key)));
    run.assert_stdout_has("***\\u002B***");
    assert!(key.split('+').all(|part| !run.stdout.contains(part)), "{run:?}");
}

#[test]
fn a_key_that_a_misspelt_secret_leaves_unhidden_is_pointed_out() {
    let stage = Stage::start();
    let policy =
        stage.policy("allow.env = 'API_KEY'\nsecret = [{ env = 'APIKEY', hosts = 'api.test' }]");
    stage.sh(&[&policy], "true").assert_stderr_has("it has their real values: API_KEY");
    assert!(!stage.sh(&[SECRET], "true").stderr.contains("real values"));
}
