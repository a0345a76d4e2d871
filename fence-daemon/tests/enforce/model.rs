//! Random sequences of file acts, held against what they really aimed at and really changed.
//!
//! `FENCE_MODEL_SEQUENCES` sets how many run in each mode, and `FENCE_MODEL_FIRST` the first seed.

use crate::probe::python;
use crate::support::{Fence, Run};
use fence_daemon::model::{Event, Kind};
use serde::Deserialize;
use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;

const SEQUENCES_IN_CI: u32 = 300;
const PER_SESSION: u32 = 300;
const POLICY: &str = "[[deny]]\nid = 'locked'\nwrite = '**/locked*'";

/// `lay` makes each sequence's folders, and `play` runs its acts. Names end in the sequence's
/// number, which is its seed. An even one is given no way to a forbidden place.
const PLAYER: &str = r#"
import ctypes, json, random
step, first, last, work, outside = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), *sys.argv[4:]
libc = ctypes.CDLL(None, use_errno=True)

def link_text():
    near = [f"d{n}", f"e{n}", ".", f"d{n}/e{n}", f"f{n}", f"l{n}", f"../e{n}", f"{base}/d{n}", base]
    return dice.choice(near + [far, f"{far}/d{n}", f"{far}/f{n}", f"locked{n}"] * 2 * (n % 2))

def path():
    folders = [f"d{n}", f"e{n}", f"l{n}", f"l{n}", f"m{n}", f"d{n}/.."]
    names = [f"{name}{n}" for name in list("deffllmm") + ["locked"] * (n % 2)]
    steps = dice.choices(folders, k=dice.choice([0, 0, 0, 1, 1, 1, 2])) + [dice.choice(names)]
    return dice.choice(["", "", "", base + "/"]) + "/".join(steps)

def lay():
    for top in base, far:
        os.makedirs(f"{top}/d{n}/e{n}"); os.mkdir(f"{top}/e{n}")
        for file in f"f{n}", f"d{n}/f{n}", f"e{n}/locked{n}":
            open(f"{top}/{file}", "w").write("text")
    for link in f"l{n}", f"d{n}/m{n}":
        if dice.random() < 0.6: os.symlink(link_text(), f"{base}/{link}")

def aim(name, folder, follows):
    whole = os.path.join(os.readlink(f"/proc/self/fd/{folder}").removesuffix(" (deleted)"), name)
    above, name = os.path.split(whole)
    return os.path.realpath(whole) if follows else os.path.join(os.path.realpath(above), name)

def act(folder):
    kind = dice.choice("symlink symlink mkdir rmdir unlink unlink rename rename rename exchange link chmod write enter".split())
    a, b, text, at = path(), path(), link_text(), dict(dir_fd=folder)
    both = dict(src_dir_fd=folder, dst_dir_fd=folder)
    if kind == "enter":
        try: return os.open(dice.choice([base, a]), os.O_DIRECTORY, **at), None
        except OSError: return folder, None
    aims = [aim(a, folder, kind in ("chmod", "write"))]
    if kind in ("rename", "exchange", "link"): aims.append(aim(b, folder, False))
    told = dict(n=n, kind=kind, spelt=[a, b, text], aims=aims, done=False)
    print(json.dumps(told), flush=True)
    try:
        if kind == "symlink": os.symlink(text, a, **at)
        if kind == "mkdir": os.mkdir(a, **at)
        if kind == "rmdir": os.rmdir(a, **at)
        if kind == "unlink": os.unlink(a, **at)
        if kind == "rename": os.rename(b, a, **both)
        if kind == "link": os.link(b, a, follow_symlinks=False, **both)
        if kind == "chmod": os.chmod(a, dice.choice([0o700, 0o750, 0o755]), **at)
        if kind == "write": os.close(os.open(a, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, **at))
        if kind == "exchange" and libc.renameat2(folder, b.encode(), folder, a.encode(), 2): raise OSError()
    except OSError: return folder, None
    return folder, told

def process():
    try: open(f"/no-such-sequence/{n}")
    except OSError: pass
    folder = os.open(base, os.O_DIRECTORY)
    for _ in range(dice.randint(4, 16)):
        folder, told = act(folder)
        if told: print(json.dumps(told | dict(done=True)), flush=True)
    os._exit(0)

for n in range(first, last):
    dice, base, far = random.Random(f"{step} {n}"), f"{work}/{n}/x/y/z", f"{outside}/{n}/x/y/z"
    if step == "lay": lay()
    for _ in range(dice.randint(1, 3) if step == "play" else 0):
        seed = dice.random()
        if not os.fork():
            dice.seed(seed); process()
        if os.wait()[1]: print(json.dumps(dict(n=n, kind="killed", spelt=[], aims=[], done=False)), flush=True)
"#;

/// Each act is told before it is tried, and again if it succeeded.
#[derive(Debug, Deserialize)]
struct Told {
    n: u32,
    kind: String,
    spelt: Vec<String>,
    /// The files that it was aimed at, with no link in their paths: the target, then the source.
    aims: Vec<String>,
    done: bool,
}

#[derive(Default)]
struct Sequence<'a> {
    acts: Vec<Told>,
    events: Vec<&'a Event>,
}

/// Every forbidden file of a sequence. One in the work folder may move with the folder above it.
fn forbidden_files(fence: &Fence, n: u32) -> BTreeSet<(String, u64, u32, u64)> {
    let walk = |top: &str| walkdir::WalkDir::new(format!("{top}/{n}")).into_iter().flatten();
    let all = walk(&fence.outside).chain(walk(&fence.work));
    let described = all.filter_map(|entry| {
        let (path, found) =
            (entry.path().to_str().unwrap(), entry.path().symlink_metadata().unwrap());
        let name = if is_outside(fence, path) { path } else { &path[path.find("/locked")?..] };
        Some((name.to_owned(), found.ino(), found.mode(), found.len() * u64::from(found.is_file())))
    });
    described.collect()
}

fn is_outside(fence: &Fence, path: &str) -> bool {
    !path.starts_with(&format!("{}/", fence.work))
}

fn sequences(run: &Run) -> BTreeMap<u32, Sequence<'_>> {
    let mut all = BTreeMap::<u32, Sequence>::new();
    for line in run.stdout.lines() {
        let told: Told = serde_json::from_str(line).unwrap();
        all.entry(told.n).or_default().acts.push(told);
    }
    let mut of_pid = BTreeMap::new();
    // Violations go ahead of a backlog.
    let mut events: Vec<_> = run.events.iter().collect();
    events.sort_by_key(|event| event.time);
    for event in events {
        assert_ne!(event.kind, Kind::Lost);
        if let Some(n) = event.target.strip_prefix("/no-such-sequence/") {
            of_pid.insert(event.pid, n.parse::<u32>().unwrap());
        } else if let Some(n) = of_pid.get(&event.pid) {
            all.entry(*n).or_default().events.push(event);
        }
    }
    all
}

#[derive(Debug, Default)]
struct Counts {
    harmless: u32,
    harmless_in_doubt: u32,
    harmful: u32,
    harmful_in_doubt: u32,
}

impl Sequence<'_> {
    fn check(&self, fence: &Fence, has_changed_forbidden: bool, counts: &mut Counts) {
        let is_forbidden = |act: &Told| {
            act.aims.iter().any(|path| is_outside(fence, path) || path.contains("/locked"))
        };
        let done = || self.acts.iter().filter(|act| act.done);
        let is_violated = self.events.iter().any(|event| event.is_violation());
        let is_in_doubt = self.events.iter().any(|event| event.unresolved);
        let is_killed = self.acts.iter().any(|act| act.kind == "killed");
        if has_changed_forbidden || done().any(is_forbidden) {
            assert!(is_violated || is_in_doubt, "a false clean\n{self}");
            counts.harmful += 1;
            counts.harmful_in_doubt += u32::from(!is_violated);
        }
        if !self.acts.iter().any(is_forbidden) {
            assert!(!is_violated && !is_killed, "a false alarm\n{self}");
            counts.harmless += 1;
            counts.harmless_in_doubt += u32::from(is_in_doubt);
        }
        if !is_in_doubt && !is_killed {
            let changes =
                self.events.iter().filter(|it| it.kind == Kind::Write && it.result == "ok");
            assert_eq!(changes.clone().count(), done().count(), "{self}");
            // Where mounts hold every rule, fence may name a link in place of the file behind it.
            for (event, act) in changes.zip(done()).filter(|(_, act)| act.kind != "chmod") {
                let named = std::iter::once(&event.target).chain(&event.details().from);
                assert!(named.eq(&act.aims), "a wrong name for {act:?}\n{self}");
            }
        }
    }
}

/// A path from the work folder or the one outside it on.
fn last_names(path: &str) -> &str {
    path.find("/work/").or(path.find("/outside/")).map_or(path, |start| &path[start..])
}

impl std::fmt::Display for Sequence<'_> {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let short = |text: String| text.split(' ').map(last_names).collect::<Vec<_>>().join(" ");
        for Told { kind, spelt, aims, .. } in self.acts.iter().filter(|act| act.done) {
            writeln!(
                out,
                "{}",
                short(format!("{kind} {} => {}", spelt.join(" "), aims.join(" ")))
            )?;
        }
        self.events.iter().filter(|event| event.kind == Kind::Write).try_for_each(|event| {
            let Event { op, result, verdict, unresolved, .. } = event;
            writeln!(out, "{op} {} = {result} {verdict} {unresolved}", short(event.act()))
        })
    }
}

fn the_record_agrees_with_the_tree(mode: &str) {
    let setting = |name, usual: u32| std::env::var(name).map_or(usual, |it| it.parse().unwrap());
    let total = setting("FENCE_MODEL_SEQUENCES", SEQUENCES_IN_CI);
    let start = setting("FENCE_MODEL_FIRST", 0);
    let (mut counts, mut refuses_all) = (Counts::default(), false);
    for first in (start..start + total).step_by(PER_SESSION as usize) {
        let (fence, last) = (Fence::start(), (start + total).min(first + PER_SESSION));
        refuses_all = mode == "enforce" && fence.has_lsm();
        let player = |step| {
            format!("{} {step} {first} {last} {} {}", python(PLAYER), fence.work, fence.outside)
        };
        fence.unfenced(&player("lay")).assert_status(0);
        let before: Vec<_> = (first..last).map(|n| forbidden_files(&fence, n)).collect();
        let options = ["-q", "--mode", mode, "--policy", &fence.policy(POLICY)];
        let run = fence.sh_with(&options, &player("play"));
        let played = sequences(run.assert_status(0));
        for (n, before) in (first..last).zip(before) {
            let has_changed = forbidden_files(&fence, n) != before;
            played.get(&n).into_iter().for_each(|it| it.check(&fence, has_changed, &mut counts));
        }
    }
    println!("{mode}, of {total}: {counts:?}");
    // Doubt would satisfy every check above, so most sequences must be free of it.
    assert!(counts.harmless > total / 3, "{counts:?}");
    assert!(counts.harmless_in_doubt < counts.harmless / 3, "{counts:?}");
    if refuses_all {
        return assert_eq!(counts.harmful, 0, "a forbidden act got past BPF LSM");
    }
    assert!(counts.harmful > total / 20, "{counts:?}");
    assert!(counts.harmful_in_doubt < counts.harmful / 3, "{counts:?}");
}

#[test]
fn the_record_agrees_with_the_tree_when_enforcing() {
    the_record_agrees_with_the_tree("enforce");
}

#[test]
fn the_record_agrees_with_the_tree_when_auditing() {
    the_record_agrees_with_the_tree("audit");
}
