//! A kernel table that is full refuses with a clear error, or makes the session inconclusive.

use crate::attach::{connect_to, shell_in};
use crate::support::{Cgroup, Fence, Mock, Resolver, wait_until};
use aya::maps::{HashMap, Map, MapData};
use fence_common::automaton::MAX_CELLS;
use fence_common::maps::{MAX_PAGES, PAGE_CELLS, SessionRules};
use fence_common::record::Subject;
use fence_common::sockets::Attempt;
use serde_json::json;
use std::fs;
use std::os::unix::fs::MetadataExt;

/// One of the test's own daemon's pinned maps, with keys and values of these sizes.
struct Table<const KEY: usize, const VALUE: usize>(HashMap<MapData, [u8; KEY], [u8; VALUE]>);

impl<const KEY: usize, const VALUE: usize> Table<KEY, VALUE> {
    fn of(fence: &Fence, name: &str) -> Self {
        let pinned = MapData::from_pin(fence.pins().join("v1/maps").join(name)).unwrap();
        Self(Map::HashMap(pinned).try_into().unwrap())
    }

    /// No real pid or cgroup is this high.
    fn filler(number: u32) -> [u8; KEY] {
        let mut key = [0x40; KEY];
        key[..3].copy_from_slice(&number.to_le_bytes()[..3]);
        key
    }

    /// Until it takes no more, or if it evicts, until nothing else can be left in it.
    fn fill(&mut self) {
        let mut put = (0..300_000).map(|number| self.0.insert(Self::filler(number), [0; VALUE], 0));
        put.find(Result::is_err);
    }

    fn put(&mut self, key: &[u8], value: &[u8]) {
        let (key, value) = (<[u8; KEY]>::try_from(key), <[u8; VALUE]>::try_from(value));
        self.0.insert(key.unwrap(), value.unwrap(), 0).unwrap();
    }
}

type Sessions = Table<8, 152>;
type Pending = Table<4, 28>;

fn key_of(fence: &Fence, id: &str) -> [u8; 8] {
    fs::metadata(fence.describe(id)["cgroup"].as_str().unwrap()).unwrap().ino().to_ne_bytes()
}

fn assert_nearly_full(fence: &Fence, table: &str) {
    wait_until("the daemon to notice", || !fence.is_ready());
    fence.get("/readyz").assert_problem(503, &format!("table of {table} is"));
    assert!(fence.metric(&format!("fence_table_fill_ratio{{table=\"{table}\"}}")) >= 0.9);
}

#[test]
fn with_no_room_for_a_session_none_starts_and_a_match_is_inconclusive() {
    let cgroups = Cgroup::new();
    let fence = Fence::attaching(&cgroups, "");
    Sessions::of(&fence, "SESSIONS").fill();
    fence.sh("touch ran").assert_status(125).assert_stderr_has("table of sessions is full");
    assert!(!fence.exists("ran"));
    let by_hand = fence.try_create(json!({"cgroup": cgroups.child("other")}));
    by_hand.assert_problem(503, "table of sessions is full");
    assert_nearly_full(&fence, "sessions");

    cgroups.child("job-late");
    let id = fence.job("late");
    assert_eq!(fence.wait_for_end(&id), "broken");
    fence.assert_lost(&id, "kernel", "could not be followed");
}

#[test]
fn a_match_that_found_no_room_is_held_once_there_is_some() {
    let cgroups = Cgroup::new();
    let fence = Fence::attaching(&cgroups, "");
    let _keeps_the_pins = fence.session(&[]);
    fence.kill_daemon();
    let mut sessions = Sessions::of(&fence, "SESSIONS");
    sessions.fill();
    let mut shell = shell_in(&fence, &cgroups.child("job-late"));
    (0..4096).for_each(|number| drop(sessions.0.remove(&Sessions::filler(number))));
    fence.restart();
    let id = fence.job("late");
    assert_eq!(fence.describe(&id)["conclusion"], "inconclusive");
    let mock = Mock::tcp("127.0.0.1:0");
    assert_eq!((shell.obey(&connect_to(&mock)), mock.hits()), (1, 0));
}

#[test]
fn a_session_whose_rules_have_left_the_kernel_is_inconclusive() {
    let fence = Fence::start();
    let id = fence.session(&[]);
    Sessions::of(&fence, "SESSIONS").0.remove(&key_of(&fence, &id)).unwrap();
    fence.assert_lost(&id, "kernel", "did not have the session's rules");
}

fn start_unready(fence: &Fence) {
    fence.spawn_daemon();
    wait_until("the daemon", || fence.try_http("GET", "/healthz", "").is_ok());
}

/// Has the next daemon take these cells for those of policies.
fn restart_with_cells_taken(fence: &Fence, ranges: &[(u32, u32)]) {
    let ids: Vec<_> = ranges.iter().map(|_| key_of(fence, &fence.session(&[]))).collect();
    fence.kill_daemon();
    let mut sessions = Sessions::of(fence, "SESSIONS");
    for (key, &(table, end)) in ids.iter().zip(ranges) {
        let rules: SessionRules = bytemuck::pod_read_unaligned(&sessions.0.get(key, 0).unwrap());
        let rules = SessionRules { table, table_length: end - table, ..rules };
        sessions.put(key, bytemuck::bytes_of(&rules));
    }
    start_unready(fence);
}

const ALL_CELLS: u32 = MAX_CELLS + MAX_PAGES * PAGE_CELLS;

#[test]
fn with_no_room_for_a_policy_no_session_starts() {
    let fence = Fence::start();
    restart_with_cells_taken(&fence, &[(0, MAX_CELLS), (MAX_CELLS, ALL_CELLS)]);
    fence.sh("touch ran").assert_status(125).assert_stderr_has("table of policies is full");
    assert!(!fence.exists("ran"));
    assert_nearly_full(&fence, "policies");
}

#[test]
fn a_policy_holds_in_the_last_pages_where_no_large_one_may_go() {
    let fence = Fence::start();
    restart_with_cells_taken(&fence, &[(0, MAX_CELLS), (MAX_CELLS, ALL_CELLS - 8_000_000)]);
    let paths: Vec<_> = (0..2000).map(|n| format!("/srv/{n}/secret-{n}")).collect();
    let large = fence.policy(&format!("[[deny]]\nid = 'many'\nread = {paths:?}"));
    fence.sh_with(&["--policy", &large], "true").assert_stderr_has("table of policies is full");

    let (open, closed) = (Mock::http("127.0.0.1:0"), Mock::http("127.0.0.1:0"));
    let rule = fence.policy("[[deny]]\nid = 'no-id'\nexec = 'id -u'");
    let id = fence.session(&["--policy", &rule, "--allow-connect", &open.target]);
    let check = || {
        let allowed = fence.call(&id, &format!("id -g > file && curl -sS {}", open.target));
        assert!(allowed["exit_code"] == 0 && allowed["conclusion"] == "clean", "{allowed}");
        let denied = fence.call(&id, &format!("id -u; curl -s {}", closed.target));
        let rules = [0, 1].map(|n| &denied["violations"][n]["rule"]);
        assert!(rules == ["no-id", "default-connect"] && denied["stdout"] == "", "{denied}");
        assert_eq!(closed.hits(), 0);
    };
    check();
    fence.restart();
    check();
    let pages = || Table::<4, 4000>::of(&fence, "PAGES").0.keys().count();
    assert!(pages() > 0);
    fence.fencectl(&["stop", &id]).assert_status(0);
    assert_eq!(pages(), 0);
}

#[test]
fn a_full_table_of_processes_is_a_loss_and_rules_still_hold() {
    let fence = Fence::start();
    let mut forks = fence.agent(&["--name=forks"]);
    let (innocent, guilty) = (fence.session(&[]), fence.session(&[]));
    let mut processes = Table::<4, 296>::of(&fence, "PROCESSES");
    processes.fill();
    assert_eq!(forks.obey("(true)"), 0);
    assert_eq!(fence.call(&innocent, "true")["conclusion"], "inconclusive");
    // The violation has lost the number of its call.
    let script = "cat ~/.ssh/key; true";
    fence.fencectl(&["exec", &guilty, "--fail-on-violation", "sh", "-c", script]).assert_status(1);
    assert_eq!(fence.call(&guilty, script)["conclusion"], "violated");
    for id in ["forks", &innocent] {
        fence.assert_lost(id, "kernel", "table of processes");
    }
}

#[test]
fn a_full_table_of_shells_is_a_loss_that_a_restart_counts_once() {
    let fence = Fence::start();
    let (id, neighbour) = (fence.session(&[]), fence.session(&[]));
    Table::<4, 8232>::of(&fence, "SHELLS").fill();
    fence.exec(&id, "echo echo unlisted | sh").assert_stdout("unlisted\n");
    fence.stop_daemon();
    start_unready(&fence);
    assert_eq!(fence.describe(&id)["lost"], 1);
    fence.exec(&id, "echo true | sh");
    fence.assert_lost(&id, "kernel", "table of shells");
    fence.exec(&neighbour, "true").assert_clean();
}

#[test]
fn a_full_table_of_connections_in_progress_is_a_loss() {
    let fence = Fence::start();
    let mock = Mock::http("127.0.0.1:0");
    let id = fence.session(&["--allow-connect", &mock.target]);
    Pending::of(&fence, "PENDING").fill();
    let run = fence.exec(&id, &format!("curl -sS {}", mock.target));
    run.assert_status(0).assert_event(json!({"kind": "connect", "target": mock.target}));
    fence.assert_lost(&id, "kernel", "connections in progress");
}

#[test]
fn a_record_of_an_unknown_kind_is_a_loss() {
    let cgroups = Cgroup::new();
    let fence = Fence::attaching(&cgroups, "");
    let mut shell = shell_in(&fence, &cgroups.child("job-odd"));
    // The programs report this at the end of the shell's next `connect`.
    let attempt = Attempt { subject: Subject(999), ..bytemuck::Zeroable::zeroed() };
    Pending::of(&fence, "PENDING")
        .put(&shell.child.id().to_ne_bytes(), bytemuck::bytes_of(&attempt));
    assert_eq!(shell.obey("true < /dev/tcp/127.0.0.1/1"), 1);
    fence.assert_lost(&fence.job("odd"), "decode", "unknown kind");
}

#[test]
fn records_of_a_cgroup_that_is_no_session_yet_are_that_sessions_loss() {
    let cgroups = Cgroup::new();
    let fence = Fence::start();
    let known = fence.create(json!({"cgroup": cgroups.child("known")}));
    let early = cgroups.child("early");
    let mut sessions = Sessions::of(&fence, "SESSIONS");
    let rules = sessions.0.get(&key_of(&fence, &known), 0).unwrap();
    sessions.put(&fs::metadata(&early).unwrap().ino().to_ne_bytes(), &rules);
    assert_eq!(shell_in(&fence, &early).obey("cat /dev/null"), 0);
    fence.post("/v1/sync", json!({})).ok();
    let id = fence.create(json!({"cgroup": early}));
    fence.assert_lost(&id, "decode", "before their session was known");
}

fn with_names() -> (Resolver, Fence) {
    let resolver = Resolver::start(&[("api.test", "127.0.0.2")]);
    let fence = Fence::with_args(&["--resolver", &resolver.address]);
    (resolver, fence)
}

#[test]
fn a_grant_that_cannot_be_kept_is_a_loss() {
    let (_resolver, fence) = with_names();
    let mock = Mock::http("127.0.0.2:0");
    let target = format!("api.test:{}", mock.port);
    let id = fence.session(&["--allow-connect", &target]);
    Table::<32, 272>::of(&fence, "HOSTS").fill();
    fence.exec(&id, "getent hosts api.test").assert_status(0);
    fence.assert_lost(&id, "kernel", "host names");
    assert_nearly_full(&fence, "hosts");
}

#[test]
fn a_lookup_whose_asker_was_evicted_is_a_loss() {
    let (_resolver, fence) = with_names();
    let mut agent = fence.agent(&["--name=agent", "--allow-connect=api.test"]);
    let id = fence.describe("agent")["id"].as_str().unwrap().to_owned();
    let supervisor = fence.cgroup(&id).join("supervisor");
    fs::write(supervisor.join("cgroup.freeze"), "1").unwrap();
    let events = || fs::read_to_string(supervisor.join("cgroup.events")).unwrap();
    wait_until("the resolver to pause", || events().contains("frozen 1"));
    agent.say("getent hosts api.test");
    let mut askers = Table::<16, 4>::of(&fence, "ASKERS");
    wait_until("the question", || askers.0.keys().next().is_some());
    let asked: Vec<_> = askers.0.keys().flatten().collect();
    askers.fill();
    // Each CPU keeps its newest entries out of the others' reach.
    asked.iter().for_each(|key| drop(askers.0.remove(key)));
    fs::write(supervisor.join("cgroup.freeze"), "0").unwrap();
    assert_eq!(agent.hear(), "0");
    fence.assert_lost(&id, "kernel", "who had asked");
}

#[test]
fn a_socket_that_cannot_be_followed_is_refused_and_is_a_loss() {
    let fence = Fence::start();
    let mock = Mock::tcp("127.0.0.1:0");
    let id = fence.session(&["--allow-connect", &mock.target]);
    // From Linux 6.8 this limit on a socket's state is the network namespace's, which is the test's.
    fs::write("/proc/sys/net/core/optmem_max", "64").unwrap();
    let reply = fence.call(&id, &format!("bash -c '{}'", connect_to(&mock)));
    assert!(reply["exit_code"] == 1 && mock.hits() == 0, "{reply}");
    fence.assert_lost(&id, "kernel", "follow a socket");
}
