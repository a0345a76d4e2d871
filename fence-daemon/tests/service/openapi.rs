//! The API against its own description.

use crate::common::isolate_mounts;
use crate::support::{Fence, finish, venv_tool};
use rustix::mount::MountFlags;
use serde_json::json;

/// Generated requests name any path, so all but the scratch folders become read-only.
fn make_mounts_throwaway() {
    isolate_mounts();
    let table = std::fs::read_to_string("/proc/thread-self/mounts").unwrap();
    rustix::mount::mount_bind("/var/tmp", "/var/tmp").unwrap();
    for mount in table.lines().map(|line| line.split(' ').collect::<Vec<_>>()) {
        if mount[1] != "/var/tmp" && !["proc", "cgroup2", "bpf"].contains(&mount[2]) {
            // One that lies under another cannot be reached, by this or by anything else.
            let _ =
                rustix::mount::mount_remount(mount[1], MountFlags::BIND | MountFlags::RDONLY, "");
        }
    }
    let flags = rustix::fs::statvfs("/").unwrap().f_flag;
    assert!(flags.contains(rustix::fs::StatVfsMountFlags::RDONLY));
}

#[test]
fn soak_schemathesis_finds_no_server_error_and_no_answer_off_the_document() {
    make_mounts_throwaway();
    let (fence, address) = Fence::listening();
    let mut document = fence.get("/openapi.json").ok();
    let mut leave_out = |pointer: &str, key: &str| {
        document.pointer_mut(pointer).unwrap().as_object_mut().unwrap().remove(key).unwrap();
    };
    leave_out("/paths", "/v1/sessions/{id}/exec");
    leave_out("/paths/~1v1~1sessions~1{id}~1calls", "post");
    for field in ["cgroup", "container", "created", "cgroup_parent"] {
        leave_out("/components/schemas/NewSession/properties", field);
    }
    // It never finishes its answer. It takes the same filters as `/v1/events`.
    leave_out("/paths", "/v1/events/stream");

    // So that some requests meet a real session, with real events.
    let id = fence.create(json!({"name": "example", "labels": {"team": "red"}}));
    fence.call(&id, "cat ~/.ssh/key");
    for path in document["paths"].as_object_mut().unwrap().values_mut() {
        for operation in path.as_object_mut().unwrap().values_mut() {
            let parameters = operation.get_mut("parameters").and_then(|list| list.as_array_mut());
            for parameter in parameters.into_iter().flatten().filter(|p| p["name"] == "id") {
                parameter["example"] = json!("example");
            }
        }
    }

    let checks = "not_a_server_error,status_code_conformance,content_type_conformance,\
        response_schema_conformance";
    let mut command = fence.command(venv_tool("schemathesis"));
    command.args(["run", &fence.write("openapi.json", document.to_string()), "--checks", checks]);
    command.args(["--url", &format!("http://{address}"), "--seed=3", "--no-color", "--no-shrink"]);
    command.args(["-H", &format!("Authorization: Bearer {}", fence.token())]);
    command.args(["--suppress-health-check=all", "--generation-database=none"]);
    command.arg(format!("--max-examples={}", crate::common::sized(10, 40)));
    let run = finish(command.env("TMPDIR", &fence.outside));
    assert!(run.status == 0, "{}\n{}", run.stdout, run.stderr);
    let paths = document["paths"].as_object().unwrap().values();
    let operations: usize = paths.map(|path| path.as_object().unwrap().len()).sum();
    run.assert_stdout_has(&format!("Tested: {operations}\n"));
}
