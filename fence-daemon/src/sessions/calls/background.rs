//! Calls that outlive their request and the daemon. Each is a folder, `calls/SESSION/NUMBER`, whose
//! spools and outcome the session's own processes write.

use super::Calls;
use super::order::{Order, Style};
use super::verdict::Baseline;
use crate::service::Refusal;
use crate::sessions::{Registry, unavailable};
use anyhow::{Context, Result, ensure};
use fence_model::exit_status::KILLED;
use fence_model::{CallList, CallState, ExecReply, ExecRequest, Time};
use fence_sandbox::client::once_shell_is_free;
use fence_sandbox::protocol::{Background, Call, Outcome, StoredOutcome};
use fence_sandbox::spool::{self, Reader};
use rustix::fs::{FallocateFlags, MemfdFlags};
use serde::{Deserialize, Serialize};
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

pub const FOLDER: &str = "calls";
const ORDER: &str = "call.json";
const SPOOLS: [&str; 2] = ["stdout", "stderr"];
/// The supervisor holds a lock on it while the call runs.
const OUTCOME: &str = "outcome.json";
/// The answer without its output, from its first reading, so that it never changes.
const VERDICT: &str = "verdict.json";
const VERSION: u32 = 1;
const BROKEN: &str = "the session broke down before the call had ended";

/// Set aside at the start, so that a full disk cannot lose the outcome.
const OUTCOME_BYTES: u64 = 32 << 10;
const MAX_RUNNING: usize = 256;
const MAX_ENDED: usize = 1000;
const MAX_ENDED_BYTES: u64 = 1 << 30;
/// How long results outlast their session.
const LINGER_TIME: Duration = Duration::from_secs(600);

#[derive(Serialize, Deserialize)]
struct StoredOrder {
    version: u32,
    baseline: Baseline,
    style: Style,
}

/// What a reader of a call's output needs.
pub(crate) struct Output {
    /// Of stdout and stderr, if they are wanted.
    pub readers: [Option<Reader>; 2],
    outcome: File,
}

impl Output {
    pub fn has_ended(&self) -> io::Result<bool> {
        has_ended(&self.outcome)
    }

    /// Once it has ended: why the end of the output may be missing, if it may.
    pub fn flaw(self) -> Option<String> {
        let Ok(outcome) = read_outcome(self.outcome) else { return Some(BROKEN.into()) };
        outcome.notices.into_iter().find(|notice| notice.starts_with(spool::UNKEPT))
    }
}

fn has_ended(outcome: &File) -> io::Result<bool> {
    match outcome.try_lock_shared() {
        Err(TryLockError::WouldBlock) => Ok(false),
        locked => Ok(locked.map(|()| true)?),
    }
}

impl Calls {
    pub(crate) fn start(&self, request: ExecRequest) -> Result<u32, Refusal> {
        let has_open_input = request.open_stdin;
        if request.tied || (has_open_input && request.stdin.is_some()) {
            let why = "a background call takes no `tied`, and `open_stdin` takes no `stdin`";
            return Err(Refusal::Invalid(why.into()));
        }
        let (live, baseline) = (self.ready()?, self.baseline());
        let Order { call, input, style } = Order::of(request)?;
        let CallList { running, ended } = self.list()?;
        if running.len() >= MAX_RUNNING {
            let why = format!("the session already has {MAX_RUNNING} calls in the background");
            return Err(Refusal::TooMany(why));
        }
        self.drop_oldest(ended);
        let order = StoredOrder { version: VERSION, baseline, style };
        let (draft, files) = make_files(&self.folder(), &order, &input)
            .context("cannot make the call's files in the state folder")
            .map_err(unavailable)?;
        let call = Call { background: Some(Background { has_open_input }), ..call };
        let start =
            || live.control()?.call_in_background(call.clone(), files.each_ref().map(AsFd::as_fd));
        let number = once_shell_is_free(start).map_err(|error| self.refusal(error))?;
        if let Err(error) = fs::rename(draft.path(), self.folder_of(number)) {
            let _ = self.cancel(number);
            return Err(Refusal::Unavailable(format!("cannot keep the call's files: {error}")));
        }
        Ok(number)
    }

    pub(crate) fn list(&self) -> Result<CallList, Refusal> {
        let entries = match fs::read_dir(self.folder()) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(CallList::default()),
            entries => entries.map_err(|error| unavailable(error.into()))?,
        };
        let numbers = entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        let mut numbers: Vec<u32> = numbers.collect();
        numbers.sort_unstable();
        let is_running = |&number: &u32| matches!(self.has_ended(number), Ok(false));
        let (running, ended) = numbers.into_iter().partition(is_running);
        Ok(CallList { running, ended })
    }

    pub(crate) fn has_ended(&self, number: u32) -> Result<bool, Refusal> {
        has_ended(&self.open(number, OUTCOME)?).map_err(|error| unavailable(error.into()))
    }

    pub(crate) fn state(&self, number: u32) -> Result<CallState, Refusal> {
        if !self.has_ended(number)? {
            return Ok(CallState::running(number));
        }
        let order: StoredOrder = read_json(self.open(number, ORDER)?).map_err(unavailable)?;
        if order.version != VERSION {
            let why = format!("call {number} is stored in version {}", order.version);
            return Err(Refusal::Unavailable(why));
        }
        let stored = self.open(number, VERDICT).ok().and_then(|file| read_json(file).ok());
        let reply = stored.map_or_else(|| self.judge_first(number, &order.baseline), Ok)?;
        let [stdout, stderr] = SPOOLS.map(|name| {
            let excerpt = spool::excerpt(&self.open(number, name)?, order.style.limit);
            excerpt.map_err(|error| unavailable(error.into()))
        });
        Ok(CallState::Ended(order.style.complete(reply, [stdout?, stderr?])))
    }

    fn judge_first(&self, number: u32, baseline: &Baseline) -> Result<ExecReply, Refusal> {
        let outcome = read_outcome(self.open(number, OUTCOME)?).unwrap_or_else(|_| Outcome {
            status: KILLED,
            ended: Time::now(),
            notices: vec![BROKEN.into()],
            ..Outcome::default()
        });
        let mut reply = self.judge(number, baseline, &outcome)?;
        reply.truncated |= reply.notices.iter().any(|notice| notice.starts_with(spool::UNKEPT));
        // Without it, the next reading works the answer out again.
        let _ =
            fs::write(self.folder_of(number).join(VERDICT), serde_json::json!(reply).to_string());
        Ok(reply)
    }

    /// `offsets` says where each stream that is wanted starts.
    pub(crate) fn output(
        &self,
        number: u32,
        offsets: [Option<u64>; 2],
        holds_writer: bool,
    ) -> Result<Output, Refusal> {
        let [stdout, stderr] = [0, 1].map(|stream| {
            let open = |offset| {
                let reader = Reader::new(self.open(number, SPOOLS[stream])?, offset, holds_writer);
                reader.map_err(|error| unavailable(error.into()))
            };
            offsets[stream].map(open).transpose()
        });
        Ok(Output { readers: [stdout?, stderr?], outcome: self.open(number, OUTCOME)? })
    }

    /// For any call that is running, in the background or not.
    pub(crate) fn cancel(&self, number: u32) -> Result<(), Refusal> {
        self.ask(|supervisor| supervisor.cancel(number))
    }

    pub(crate) fn input(&self, number: u32) -> Result<OwnedFd, Refusal> {
        if self.has_ended(number)? {
            return Err(Refusal::Conflict(format!("call {number} has ended")));
        }
        self.ask(|supervisor| supervisor.input(number))
    }

    /// A call that has ended meanwhile has closed it.
    pub(crate) fn close_input(&self, number: u32) -> Result<(), Refusal> {
        let closed = self.ask(|supervisor| supervisor.close_input(number));
        closed.or_else(|refusal| self.has_ended(number)?.then_some(()).ok_or(refusal))
    }

    fn folder(&self) -> PathBuf {
        self.registry.site.state_dir.join(FOLDER).join(&self.session.id)
    }

    fn folder_of(&self, number: u32) -> PathBuf {
        self.folder().join(number.to_string())
    }

    fn open(&self, number: u32, name: &str) -> Result<File, Refusal> {
        File::open(self.folder_of(number).join(name)).map_err(|error| match error.kind() {
            ErrorKind::NotFound => Refusal::NotFound(format!(
                "session `{}` has no background call {number}, or no longer keeps its result",
                self.name()
            )),
            _ => Refusal::Unavailable(format!("cannot open the files of call {number}: {error}")),
        })
    }

    fn drop_oldest(&self, mut ended: Vec<u32>) {
        let end = |&number: &u32| self.folder_of(number).join(OUTCOME).metadata()?.modified();
        ended.sort_by_cached_key(|number| end(number).ok());
        let mut bytes = 0;
        for (newer, &number) in ended.iter().rev().enumerate() {
            let folder = self.folder_of(number);
            let size = |name| folder.join(name).metadata().map_or(0, |about| about.blocks() * 512);
            bytes += SPOOLS.map(size).iter().sum::<u64>();
            if newer >= MAX_ENDED || bytes > MAX_ENDED_BYTES {
                let _ = fs::remove_dir_all(folder);
            }
        }
    }
}

/// The call's folder, which goes unless it is renamed, and the files for the supervisor.
fn make_files(
    parent: &Path,
    order: &StoredOrder,
    input: &[u8],
) -> Result<(tempfile::TempDir, [File; 4])> {
    DirBuilder::new().recursive(true).mode(0o700).create(parent)?;
    let folder = tempfile::tempdir_in(parent)?;
    fs::write(folder.path().join(ORDER), serde_json::to_vec(order)?)?;
    let make = |name| File::options().append(true).create_new(true).open(folder.path().join(name));
    let (stdout, stderr, outcome) = (make(SPOOLS[0])?, make(SPOOLS[1])?, make(OUTCOME)?);
    rustix::fs::fallocate(&outcome, FallocateFlags::KEEP_SIZE, 0, OUTCOME_BYTES)?;
    outcome.lock()?;
    let mut stdin = File::from(rustix::fs::memfd_create("stdin", MemfdFlags::CLOEXEC)?);
    stdin.write_all(input)?;
    Ok((folder, [stdin, stdout, stderr, outcome]))
}

fn read_json<T: serde::de::DeserializeOwned>(file: File) -> Result<T> {
    serde_json::from_reader(io::BufReader::new(file)).context("cannot read the call's files")
}

fn read_outcome(file: File) -> Result<Outcome> {
    let StoredOutcome { version, outcome } = read_json(file)?;
    ensure!(version == VERSION, "it has version {version}");
    Ok(outcome)
}

impl Registry {
    /// Starts the time for which an ended session's results are kept.
    pub(in crate::sessions) fn retire_calls(&self, id: &str) {
        let folder = File::open(self.site.state_dir.join(FOLDER).join(id));
        let _ = folder.and_then(|folder| folder.set_modified(SystemTime::now()));
    }

    pub(crate) fn sweep_calls(&self) {
        for entry in fs::read_dir(self.site.state_dir.join(FOLDER)).into_iter().flatten().flatten()
        {
            let age = entry.metadata().ok().and_then(|about| about.modified().ok()?.elapsed().ok());
            let is_over = || self.by_id(&entry.file_name().to_string_lossy()).is_err();
            if age.is_some_and(|age| age > LINGER_TIME) && is_over() {
                let _ = fs::remove_dir_all(entry.path());
            }
        }
    }
}
