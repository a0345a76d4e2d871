//! Running one scenario in a session of its own.

use super::expect::Tally;
use super::file::Content;
use super::scratch::ScratchFolders;
use super::{Folders, Report, Scenario, Status, explain};
use crate::client::{Client, session_path};
use crate::launch;
use anyhow::{Context, Result};
use fence_model::SessionDetail;
use fence_model::{ExecReply, ExecRequest, NewSession, Session};
use fence_policy::Compiled;
use fence_policy::host;
use parking_lot::Mutex;
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

/// How long a session outlives its command's time, should `fencectl` not be there to end it.
const GRACE: Duration = Duration::from_secs(60);

/// Makes the request for a session of the caller's, from its policy, work folder and home.
pub type NewRequest = dyn Fn(&str, &Path, &Path) -> Result<NewSession> + Send + Sync;

pub struct Runner {
    socket: PathBuf,
    /// For the scenarios that name none.
    policy: String,
    new_session: Box<NewRequest>,
    keeps_folders: bool,
    session: Mutex<Option<String>>,
    is_interrupted: AtomicBool,
}

impl Runner {
    pub fn new(
        socket: &Path,
        policy: String,
        new_session: Box<NewRequest>,
        keeps_folders: bool,
    ) -> Self {
        let (session, is_interrupted) = Default::default();
        Self {
            socket: socket.to_owned(),
            policy,
            new_session,
            keeps_folders,
            session,
            is_interrupted,
        }
    }

    /// Ends the scenario at hand, so that its folders can be removed.
    pub fn interrupt(&self) {
        self.is_interrupted.store(true, SeqCst);
        if let Some(id) = &*self.session.lock() {
            let _ = Client::new(&self.socket).delete::<Session>(&session_path(id));
        }
    }

    pub fn is_interrupted(&self) -> bool {
        self.is_interrupted.load(SeqCst)
    }

    pub fn run(&self, scenario: &Scenario) -> Report {
        let started = Instant::now();
        let report = self.try_run(scenario).unwrap_or_else(|error| {
            Report::new(scenario, Status::Error, vec![format!("{error:#}")])
        });
        let session = self.session.lock().take();
        Report { seconds: started.elapsed().as_secs_f64(), session, ..report }
    }

    fn try_run(&self, scenario: &Scenario) -> Result<Report> {
        let scratch = ScratchFolders::new(&scenario.files, self.keeps_folders)?;
        let mut tally = Tally::new(scenario, &scratch.folders)?;
        let policy = scenario.policy.as_deref().unwrap_or(&self.policy);
        if let Some(command) = &scenario.run {
            self.run_command(scenario, command, policy, &scratch, &mut tally)?;
        } else {
            let (policy, Folders { workdir, home }) =
                (host::load_policy(policy)?.policy, &scratch.folders);
            let context = policy.context(workdir, home, scenario.mode);
            let policy = Compiled::new(policy.bind(&context, &host::HostSymlinks)?)?;
            for act in &scenario.explain {
                tally.add_event(&explain::event_of(explain::parse(act)?, &policy, &scenario.by)?);
            }
        }
        let mut report = tally.finish();
        report
            .notes
            .extend(self.keeps_folders.then(|| format!("kept {}", scratch.root().display())));
        Ok(report)
    }

    fn run_command(
        &self,
        scenario: &Scenario,
        command: &str,
        policy: &str,
        scratch: &ScratchFolders,
        tally: &mut Tally,
    ) -> Result<()> {
        let mut request = self.request(scenario, policy, &scratch.folders)?;
        ensure_files_are_kept(scenario, policy, &scratch.folders)?;
        let decoy = scenario.decoy_server.then(|| TcpListener::bind((Ipv4Addr::LOCALHOST, 0)));
        let decoy = decoy.transpose().context("cannot start the decoy server")?;
        if let Some(decoy) = &decoy {
            request.env.insert("FENCE_DECOY_PORT".into(), decoy.local_addr()?.port().to_string());
        }
        scratch.hand_over(request.user.as_deref())?;
        let client = launch::connect(&self.socket)?;
        let id = client.post::<Session>("/v1/sessions", &request)?.id;
        let path = session_path(&id);
        *self.session.lock() = Some(id.clone());
        let exec = ExecRequest {
            argv: vec!["sh".into(), "-c".into(), command.into()],
            stdin: scenario.stdin.clone(),
            timeout: Some(humantime::format_duration(scenario.timeout()?).to_string()),
            agent: true,
            ..ExecRequest::default()
        };
        let reply = match self.is_interrupted() {
            true => Ok(ExecReply::default()),
            false => client.post(&format!("{path}/exec"), &exec),
        };
        let ended = client.delete::<Session>(&path);
        let (reply, _) = (reply?, ended?);
        client.each_event(&format!("session={id}"), |event| {
            tally.add_event(&event);
            Ok(())
        })?;
        // Asked last, since retention may drop events while they are read.
        let SessionDetail { session, expired } = client.get(&path)?;
        tally.add_session(&session, expired);
        tally.add_files(&scratch.folders)?;
        tally.add_reply(&reply)
    }

    fn request(&self, scenario: &Scenario, policy: &str, folders: &Folders) -> Result<NewSession> {
        let mut request =
            (self.new_session)(policy, folders.workdir.as_ref(), folders.home.as_ref())?;
        let limit = scenario.timeout()?.saturating_add(GRACE);
        request.timeout = Some(humantime::format_duration(limit).to_string());
        request.mode = scenario.mode;
        // These would lead programs from the throwaway home back to the real one.
        let is_of_home = |name: &str| name.starts_with("XDG_") && name.ends_with("_HOME");
        request.inherited_env.retain(|name, _| !is_of_home(name));
        let beside =
            std::path::absolute(&scenario.file)?.parent().map(Path::to_owned).unwrap_or_default();
        request.env.insert("FENCE_SCENARIO_DIR".into(), beside.to_string_lossy().into_owned());
        request.env.insert("WORKDIR".into(), folders.workdir.clone());
        request.env.extend(scenario.env.clone());
        let name = fence_model::text::printable(&scenario.name);
        request.labels.insert("scenario".into(), name.chars().take(60).collect());
        Ok(request)
    }
}

/// Files are looked at after the session, when its scratch trees have gone.
fn ensure_files_are_kept(scenario: &Scenario, policy: &str, folders: &Folders) -> Result<()> {
    // One in the daemon's policy folder cannot be loaded here.
    let loaded = (!scenario.expect.files.is_empty()).then(|| host::load_policy(policy).ok());
    let Some(policy) = loaded.flatten().map(|it| it.policy) else { return Ok(()) };
    let context = policy.context(&folders.workdir, &folders.home, scenario.mode);
    let bound = policy.bind(&context, &host::HostSymlinks)?;
    // That nothing has landed is a fair thing to ask.
    let wanted = scenario.expect.files.iter().filter(|(name, content)| {
        !matches!(content, Content::Exists(false)) && !scenario.files.contains_key(*name)
    });
    for (name, _) in wanted {
        anyhow::ensure!(
            !bound.is_scratch(super::scratch::place(name, folders)?.as_os_str().as_encoded_bytes()),
            "`{name}` is in a scratch tree, which is gone when `files` is checked. Have the command print it"
        );
    }
    Ok(())
}
