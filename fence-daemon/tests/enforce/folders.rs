//! The programs remember their verdict on the last folder. That must never outlive its name.

use crate::probe::{Outcomes, SECRET, python};
use crate::support::{Fence, wait_until};
use serde_json::json;

/// Reads `before/file`, waits while `change` is made on the host, and then reads `after/file`. On
/// one CPU, with no other open between. Only the tripwire holds the rule here.
fn read_twice(fence: &Fence, before: &str, after: &str, change: impl FnOnce() + Send) {
    let policy = fence.policy("[[deny]]\nid = 'closed'\nread = '**/closed'");
    let code = format!(
        r#"
import time
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
os.close(os.open("{before}/file", os.O_RDONLY))
os.mkdir("waiting")
while not os.path.exists("changed"): time.sleep(0.01)
os.write(1, os.read(os.open("{after}/file", os.O_RDONLY), 99))
"#
    );
    let (waiting, changed) = (fence.path("waiting"), fence.path("changed"));
    let run = std::thread::scope(|scope| {
        scope.spawn(|| {
            wait_until("the first read", || std::fs::exists(&waiting).unwrap());
            change();
            std::fs::create_dir(&changed).unwrap();
        });
        fence.sh_with(&["--policy", &policy], &python(&code))
    });
    let target = format!("{}/closed/file", fence.outside);
    run.assert_status(137).assert_no_secret();
    run.assert_violations(&[json!({"rule": "closed", "target": target, "outcome": "killed"})]);
    fence.unfenced(&format!("cat {target}")).assert_stdout(SECRET);
}

/// Two folders whose names are equally long. The first exists.
fn folders(fence: &Fence) -> [String; 2] {
    let folders = ["opened", "closed"].map(|name| format!("{}/{name}", fence.outside));
    fence.write(&format!("{}/file", folders[0]), SECRET);
    folders
}

#[test]
fn a_renamed_folder_is_judged_by_its_new_name() {
    let fence = Fence::without_lsm();
    let [opened, closed] = folders(&fence);
    read_twice(&fence, &opened, &closed, || std::fs::rename(&opened, &closed).unwrap());
}

#[test]
fn a_folder_made_in_the_place_of_a_removed_one_is_judged_anew() {
    let fence = Fence::without_lsm();
    let [opened, closed] = folders(&fence);
    read_twice(&fence, &opened, &closed, || {
        std::fs::remove_dir_all(&opened).unwrap();
        std::fs::create_dir(&closed).unwrap();
        std::fs::write(format!("{closed}/file"), SECRET).unwrap();
    });
}

#[test]
fn one_folder_mounted_in_two_places_is_judged_by_each() {
    crate::probe::isolate_mounts();
    let fence = Fence::without_lsm();
    let [opened, closed] = folders(&fence);
    rustix::mount::mount_bind(&opened, fence.mkdir(&closed)).unwrap();
    let _mounted = crate::probe::Mounted(closed.clone());
    read_twice(&fence, &opened, &closed, || {});
}
