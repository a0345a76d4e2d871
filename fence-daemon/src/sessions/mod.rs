//! The live sessions: starting, attaching, driving, ending, and taking them back after a restart.

mod adopt;
mod attach;
mod bind_cache;
mod calls;
mod cgroup;
mod choice;
mod container;
mod environment;
mod follow;
mod followed;
mod gateway;
mod grants;
mod health;
mod launcher;
mod litter;
mod live;
mod own_cgroups;
mod policy_cache;
mod rebind;
mod recover;
mod request;
mod reselect;
mod rules;
mod saved;
mod sidecars;
mod site;
mod start;
mod subject;
mod tags;
mod traps;
mod unapplied;

pub(crate) use calls::{Calls, Output, Transferring};
pub use cgroup::Cgroup;
pub use site::Site;

use crate::journal::Journal;
use crate::kernel::Kernel;
use crate::metrics::Metrics;
use crate::pipeline::{Arrival, Owner, Pipeline, Watched};
use crate::service::{Action, Caller, Refusal, START_TIME, Sessions};
use anyhow::Result;
use fence_model::{End, ExecReply, ExecRequest, Labels, NewSession, Session, State, Time};
use fence_sandbox::confine::made::Made;
use live::{Live, Phase};
use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

const MAX_SESSIONS: usize = 4000;
const MAX_SESSIONS_FOR_A_USER: usize = 512;
/// How long to wait for a session that is ending.
const ENDING_PATIENCE: Duration = Duration::from_secs(10);
/// How long a daemon that stops waits for sessions that are starting.
const START_PATIENCE: Duration = Duration::from_secs(3);

pub struct Registry {
    site: Site,
    kernel: Arc<Kernel>,
    pipeline: Pipeline,
    journal: Arc<Journal>,
    metrics: Arc<Metrics>,
    cgroup_root: Cgroup,
    base: own_cgroups::Base,
    launcher: launcher::Launcher,
    bind_cache: bind_cache::BindCache,
    policy_cache: policy_cache::PolicyCache,
    rules: Mutex<Arc<[rules::Rule]>>,
    /// By cgroup.
    followed: Mutex<FxHashMap<PathBuf, Arc<followed::Followed>>>,
    tagger: tags::Tagger,
    /// By key.
    live: Mutex<FxHashMap<u64, Arc<Live>>>,
    /// The sessions that are on their way into `live`, by id.
    starting: Mutex<FxHashMap<String, Reservation>>,
    /// The ended sessions whose changes may still wait, by id.
    unapplied: Mutex<FxHashMap<String, Session>>,
    /// What ended sessions have left in their homes, by id.
    litter: Mutex<FxHashMap<String, Arc<Made>>>,
    /// Keeps two sessions from claiming one cgroup.
    attaching: Mutex<()>,
    last_change: Mutex<Instant>,
    table_check: Mutex<health::TableCheck>,
    is_stopping: AtomicBool,
    /// Read while a session starts.
    starts: RwLock<()>,
}

struct Reservation {
    owner: u32,
    name: Option<String>,
    since: Instant,
}

impl Registry {
    pub fn new(
        site: Site,
        cgroup_root: Cgroup,
        kernel: Arc<Kernel>,
        pipeline: Pipeline,
        journal: Arc<Journal>,
        metrics: Arc<Metrics>,
    ) -> Result<Arc<Self>> {
        start::make_folder(&site.state_dir.join("sessions"))?;
        Ok(Arc::new(Self {
            base: own_cgroups::Base::new(&cgroup_root, &site.instance, site.through_systemd),
            followed: Mutex::default(),
            tagger: tags::Tagger::default(),
            launcher: launcher::Launcher::new(site.through_systemd),
            bind_cache: bind_cache::BindCache::default(),
            policy_cache: policy_cache::PolicyCache::default(),
            rules: Mutex::new(Arc::new([])),
            live: Mutex::default(),
            starting: Mutex::default(),
            unapplied: Mutex::default(),
            litter: Mutex::default(),
            attaching: Mutex::default(),
            last_change: Mutex::new(Instant::now()),
            table_check: Mutex::default(),
            is_stopping: false.into(),
            starts: RwLock::default(),
            site,
            kernel,
            pipeline,
            journal,
            metrics,
            cgroup_root,
        }))
    }

    /// From later sessions. Those that were hidden stay so.
    pub fn hide(&self, files: Vec<PathBuf>) {
        let mut later = self.site.later_secrets.lock();
        later.retain(|file| file.exists() && !files.contains(file));
        later.extend(files);
    }

    pub fn set_policy_dir(&self, folder: PathBuf) {
        *self.site.policy_dir.lock() = folder;
    }

    /// How long there has been no session, and no container that may start one.
    pub fn idle_for(&self) -> Duration {
        let has_none = self.live.lock().is_empty();
        if has_none && self.followed.lock().is_empty() {
            self.last_change.lock().elapsed()
        } else {
            Duration::ZERO
        }
    }

    /// Stores what is in the rings. With no session left, it also leaves the machine as it was.
    pub fn close(&self) -> Result<()> {
        self.is_stopping.store(true, SeqCst);
        // One that hangs on a mount is left for the next daemon to clean up.
        let has_no_start = self.starts.try_write_for(START_PATIENCE).is_some();
        let is_unused = || has_no_start && self.live.lock().is_empty();
        self.save_unsaved();
        self.pipeline.sync();
        for live in self.all().iter().filter(|live| live.is_ending()) {
            live.wait_for(Phase::Gone, ENDING_PATIENCE);
        }
        if is_unused() {
            self.kernel.set_attach_rules(&[]);
        }
        self.kernel.attachments.stop_answering().unwrap_or_else(|error| log::error!("{error:#}"));
        self.pipeline.stop();
        self.launcher.close();
        if is_unused() { self.remove_traces() } else { Ok(()) }
    }

    /// For a daemon that fails before it has read the rings, where adopted cgroups may wait.
    pub fn leave_unstarted(&self) {
        if self.kernel.is_unused() {
            let _ = self.remove_traces();
        }
    }

    fn remove_traces(&self) -> Result<()> {
        self.base.remove().and(self.kernel.remove())
    }

    /// False if the pipeline or the journal is stuck, but not if one session is.
    pub fn is_recording(&self) -> bool {
        !self.pipeline.is_stuck()
    }

    fn folder_of(&self, id: &str) -> PathBuf {
        self.site.state_dir.join("sessions").join(id)
    }

    fn all(&self) -> Vec<Arc<Live>> {
        self.live.lock().values().cloned().collect()
    }

    fn by_key(&self, key: u64) -> Option<Arc<Live>> {
        self.live.lock().get(&key).cloned()
    }

    fn by_id(&self, id: &str) -> Result<Arc<Live>, Refusal> {
        let found = self.live.lock().values().find(|live| live.id == id).cloned();
        found.ok_or_else(|| Refusal::Conflict(format!("session {id} has ended")))
    }

    fn by_id_or_name(&self, key: &str) -> Option<Arc<Live>> {
        let is_named = |live: &Arc<Live>| {
            let session = live.session.lock();
            session.name.as_deref() == Some(key) && session.state != State::Ended
        };
        self.by_id(key).ok().or_else(|| self.all().into_iter().find(is_named))
    }

    fn change_live(&self, change: impl FnOnce(&mut FxHashMap<u64, Arc<Live>>)) {
        let mut live = self.live.lock();
        change(&mut live);
        *self.last_change.lock() = Instant::now();
    }

    /// Claims the session's name, and its place within the limits.
    fn reserve(&self, new: &Session) -> Result<(), Refusal> {
        let mut starting = self.starting.lock();
        let live = self
            .all()
            .into_iter()
            .filter(|live| !live.has_ended() && !starting.contains_key(&live.id));
        let claim = |live: Arc<Live>| {
            let session = live.session.lock();
            (session.owner, session.name.clone())
        };
        // A start that hangs keeps its place, but has failed and so gives up its name.
        let reserved = |it: &Reservation| {
            (it.owner, it.name.clone().filter(|_| it.since.elapsed() < START_TIME))
        };
        let claims: Vec<_> = live.map(claim).chain(starting.values().map(reserved)).collect();
        let own = claims.iter().filter(|(owner, _)| *owner == new.owner).count();
        if let Some(name) =
            new.name.as_ref().filter(|_| claims.iter().any(|(_, name)| *name == new.name))
        {
            return Err(Refusal::Conflict(format!("a live session is already called `{name}`")));
        } else if claims.len() >= MAX_SESSIONS {
            return Err(Refusal::TooMany(format!(
                "there are already {MAX_SESSIONS} live sessions"
            )));
        } else if new.owner != 0 && own >= MAX_SESSIONS_FOR_A_USER {
            return Err(Refusal::TooMany(format!("you already have {own} live sessions")));
        }
        starting.insert(
            new.id.clone(),
            Reservation { owner: new.owner, name: new.name.clone(), since: Instant::now() },
        );
        Ok(())
    }
}

fn new_session(owner: Caller, name: Option<String>, labels: Labels, policy: &str) -> Session {
    Session {
        id: ulid::Ulid::generate().to_string(),
        owner: owner.uid,
        policy: policy.into(),
        started: Time::now(),
        name,
        labels,
        ..Session::default()
    }
}

fn invalid(error: anyhow::Error) -> Refusal {
    Refusal::Invalid(format!("{error:#}"))
}

fn unavailable(error: anyhow::Error) -> Refusal {
    Refusal::Unavailable(format!("{error:#}"))
}

impl Sessions for Arc<Registry> {
    fn create(&self, caller: Caller, request: NewSession) -> Result<Session, Refusal> {
        self.create_with_groups(caller, &[], request)
    }

    fn create_with_groups(
        &self,
        caller: Caller,
        groups: &[u32],
        mut request: NewSession,
    ) -> Result<Session, Refusal> {
        let attaches =
            request.cgroup.is_some() || request.container.is_some() || request.created.is_some();
        if attaches && !caller.is_root() {
            return Err(Refusal::Forbidden(
                "only root may attach to a cgroup or a container".into(),
            ));
        }
        request
            .name
            .iter()
            .try_for_each(|name| request::check_name("the name", name))
            .map_err(invalid)?;
        if request
            .name
            .as_ref()
            .is_some_and(|name| name.parse::<ulid::Ulid>().is_ok_and(|id| id.to_string() == *name))
        {
            let why = "the name has the form of an id, so it could pass for another session";
            return Err(Refusal::Invalid(why.into()));
        }
        request::check_labels(&request.labels).map_err(invalid)?;
        self.fill_in_from_rule(&mut request).map_err(invalid)?;
        let policy_dir = self.site.policy_dir.lock().clone();
        let named = request::policy(&request, caller, &policy_dir).map_err(invalid)?;
        let session =
            new_session(caller, request.name.clone(), request.labels.clone(), &named.name);
        let id = session.id.clone();

        let _starting = self.starts.read();
        if self.is_stopping.load(SeqCst) {
            return Err(Refusal::Unavailable("the daemon is stopping".into()));
        }
        self.reserve(&session)?;
        let made = match attaches {
            true => {
                let session = Session { policy_digest: named.digest(), ..session };
                self.attach(caller, &request, named, session)
            }
            false => self.start(caller, groups, &request, named, session).inspect_err(|_| {
                self.take_litter(&id);
                self.clean_up(&id, false);
            }),
        };
        self.starting.lock().remove(&id);
        if let Some(home) =
            made.is_err().then(|| Some(self.litter.lock().get(&id)?.home.clone())).flatten()
        {
            self.sweep(Some(&home));
        }
        made
    }

    fn live(&self) -> Vec<Session> {
        self.all()
            .iter()
            .map(|live| live.snapshot())
            .filter(|it| it.state != State::Ended)
            .collect()
    }

    fn find_live(&self, key: &str) -> Option<Session> {
        self.by_id_or_name(key).map(|live| live.snapshot()).filter(|it| it.state != State::Ended)
    }

    fn lately_ended(&self) -> Vec<Session> {
        self.pipeline.lately_ended()
    }

    fn unapplied(&self) -> Vec<Session> {
        let mut all = self.unapplied.lock();
        all.retain(|id, _| crate::ephemeral::has_changes(&self.folder_of(id)));
        all.values().cloned().collect()
    }

    fn act(&self, id: &str, action: Action) -> Result<Session, Refusal> {
        let live = self.by_id(id)?;
        let set = |state| {
            // A change of its policy may freeze it for a moment.
            let alone = live.grants.hold();
            let done = live.agent.set_frozen(state == State::Frozen);
            let now = if live.agent.is_frozen() { State::Frozen } else { State::Running };
            self.pipeline.queue_state(live.key, now);
            drop(alone);
            self.pipeline.sync_session(live.key);
            done
        };
        match action {
            Action::Freeze => set(State::Frozen),
            Action::Thaw => set(State::Running),
            Action::Kill => self.end(&live, End::Killed),
            Action::Stop => self.end(&live, End::Stopped),
        }
        .map_err(unavailable)?;
        Ok(live.snapshot())
    }

    fn relabel(&self, id: &str, labels: Labels) -> Result<Session, Refusal> {
        request::check_labels(&labels).map_err(invalid)?;
        let live = self.by_id(id)?;
        self.pipeline.relabel(live.key, labels);
        Ok(live.snapshot())
    }

    fn exec(&self, id: &str, request: ExecRequest) -> Result<ExecReply, Refusal> {
        Calls::new(self.clone(), self.by_id(id)?.snapshot())?.exec(request, None)
    }

    fn sync(&self) {
        self.pipeline.sync();
    }

    fn sync_session(&self, key: &str) {
        if let Some(live) = self.by_id_or_name(key) {
            self.pipeline.sync_session(live.key);
        }
    }

    fn await_ending(&self, id: &str) -> bool {
        let Ok(live) = self.by_id(id) else { return true };
        live.is_ending() && live.wait_for(Phase::Recorded, ENDING_PATIENCE)
    }

    fn holds_process(&self, pid: u32) -> bool {
        let Some(below) = cgroup::of_process(pid) else { return true };
        let path = self.cgroup_root.0.join(below);
        self.is_own(&path) || self.live.lock().values().any(|live| path.starts_with(&live.agent.0))
    }

    fn folder(&self, id: &str) -> PathBuf {
        self.folder_of(id)
    }

    fn trouble(&self) -> Option<String> {
        Some(self.troubles().join("; ")).filter(|troubles| !troubles.is_empty())
    }
}

impl Owner for Arc<Registry> {
    fn adopt(&self, key: u64, cgroup: &str) -> Option<Watched> {
        self.adopt_match(key, cgroup)
    }

    fn adopt_unannounced(&self, key: u64) -> Option<Watched> {
        self.adopt_by_losses(key)
    }

    fn awaits_labels(&self, cgroup: &str) -> bool {
        let cgroup = self.cgroup_root.child(cgroup.trim_start_matches('/'));
        let is_followed = self.followed.lock().contains_key(&cgroup.0);
        !is_followed && self.awaits_engine(&cgroup)
    }

    fn serve(&self, key: u64, arrival: Arrival) {
        self.by_key(key).inspect(|live| live.send(sidecars::Errand::Serve(arrival)));
    }

    fn check_cgroup(&self, key: u64) {
        if self.by_key(key).is_some_and(|live| live.is_attached && live.agent.is_gone(key)) {
            self.must_end(key, End::Exited);
        }
    }

    fn must_end(&self, key: u64, end: End) {
        if let Some(live) = self.by_key(key) {
            live.ask_to_end(end);
        }
    }
}
