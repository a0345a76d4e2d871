//! Labelling sessions with what their engines know of their containers.

use super::Registry;
use super::cgroup::Cgroup;
use super::container::{self, ID_LABEL};
use super::request::{self, MAX_LABELS};
use crate::config::{Config, Wildcard};
use crate::engine::{self, Container};
use fence_model::Labels;
use parking_lot::{Condvar, Mutex};
use rustc_hash::FxHashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

const NAME_LABEL: &str = "container_name";
const IMAGE_LABEL: &str = "container_image";
/// How long a new container may be kept waiting for its engine's answer.
pub const PATIENCE: Duration = Duration::from_millis(1500);
const KEPT_FOR: Duration = Duration::from_secs(3);
const MAX_RETRY_PAUSE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Tagger {
    engines: Mutex<Vec<PathBuf>>,
    chosen: Mutex<Option<Vec<Wildcard>>>,
    /// By the container's id.
    lookups: Mutex<FxHashMap<String, Arc<Lookup>>>,
    /// The last question took too long, so nothing waits for the next.
    is_slow: AtomicBool,
}

struct Lookup {
    began: Instant,
    /// `None` until the first try is over.
    answer: Mutex<Option<Answer>>,
    tried: Condvar,
}

#[derive(Clone)]
pub enum Answer {
    Found(Container),
    /// It is no container of any engine's.
    Absent,
    /// An engine is down or slow.
    Unknown,
}

impl Tagger {
    pub fn engines(&self) -> Vec<PathBuf> {
        self.engines.lock().clone()
    }

    /// The container's own labels fill what room `labels` leaves, and replace none.
    pub fn add(&self, container: &Container, labels: &mut Labels) {
        let chosen = self.chosen.lock();
        let is_chosen = |key: &str| match &*chosen {
            Some(patterns) => patterns.iter().any(|pattern| pattern.matches(key)),
            None => !key.contains('.'),
        };
        let own = container.labels.iter().filter(|(key, _)| is_chosen(key));
        for (key, value) in
            identity(container).into_iter().chain(own.map(|(k, v)| (k.clone(), v.clone())))
        {
            if labels.len() < MAX_LABELS && request::check_label(&key, &value).is_ok() {
                labels.entry(key).or_insert(value);
            }
        }
    }
}

pub fn identity(container: &Container) -> Labels {
    let Container { id, name, image, .. } = container.clone();
    [(ID_LABEL, id), (NAME_LABEL, name), (IMAGE_LABEL, image)]
        .map(|(key, it)| (key.into(), it))
        .into()
}

impl Registry {
    pub(crate) fn set_engines(&self, config: &Config) {
        self.tagger.engines.lock().clone_from(&config.containers);
        self.tagger.chosen.lock().clone_from(&config.container_labels);
    }

    /// Whether an answer about this cgroup's container is worth waiting for. It asks, if need be.
    pub(super) fn awaits_engine(self: &Arc<Self>, cgroup: &Cgroup) -> bool {
        let Some(lookup) = self.look_up(cgroup).filter(|it| it.answer.lock().is_none()) else {
            return false;
        };
        let is_late = lookup.began.elapsed() >= PATIENCE;
        !self.tagger.is_slow.fetch_or(is_late, SeqCst) && !is_late
    }

    pub(super) fn wait_for_engine(self: &Arc<Self>, cgroup: &Cgroup, patience: Duration) {
        if let Some(lookup) = self.look_up(cgroup).filter(|_| self.awaits_engine(cgroup)) {
            let until = lookup.began + patience;
            lookup.tried.wait_while_until(&mut lookup.answer.lock(), |it| it.is_none(), until);
        }
    }

    /// As far as it is known. If the caller holds `attaching`, its session gets a later answer too.
    pub(super) fn answer_about(self: &Arc<Self>, cgroup: &Cgroup) -> Answer {
        let answer = |lookup: Arc<Lookup>| lookup.answer.lock().clone().unwrap_or(Answer::Unknown);
        self.look_up(cgroup).map_or(Answer::Absent, answer)
    }

    /// For the sessions that an earlier daemon left without their tags.
    pub(crate) fn ask_about_untagged(self: &Arc<Self>) {
        for live in self.all().iter().filter(|it| it.is_attached && is_untagged(it)) {
            self.look_up(&live.agent);
        }
    }

    fn look_up(self: &Arc<Self>, cgroup: &Cgroup) -> Option<Arc<Lookup>> {
        let id = container::id_in(&cgroup.0).filter(|_| !self.tagger.engines.lock().is_empty())?;
        let mut lookups = self.tagger.lookups.lock();
        lookups.retain(|_, it| Arc::strong_count(it) > 1 || it.began.elapsed() < KEPT_FOR);
        if let Some(lookup) = lookups.get(&id) {
            return Some(lookup.clone());
        }
        let (answer, tried) = Default::default();
        let lookup = Arc::new(Lookup { began: Instant::now(), answer, tried });
        lookups.insert(id.clone(), lookup.clone());
        let (registry, shared) = (self.clone(), lookup.clone());
        let ask = move || registry.keep_asking(&id, &shared);
        if let Err(error) = std::thread::Builder::new().name("engine".into()).spawn(ask) {
            log::warn!("cannot ask an engine about {}: {error}", cgroup.0.display());
            *lookup.answer.lock() = Some(Answer::Unknown);
        }
        Some(lookup)
    }

    fn keep_asking(self: &Arc<Self>, id: &str, lookup: &Lookup) {
        let untagged = || {
            let mut all = self.all();
            all.retain(|it| {
                it.is_attached
                    && is_untagged(it)
                    && container::id_in(&it.agent.0).as_deref() == Some(id)
            });
            all
        };
        let mut pause = Duration::from_millis(500);
        loop {
            let began = Instant::now();
            let found = engine::find(&self.tagger.engines(), id);
            self.tagger.is_slow.store(began.elapsed() >= PATIENCE, SeqCst);
            let answer = match found {
                Ok(found) => found.map_or(Answer::Absent, Answer::Found),
                Err(_) if lookup.answer.lock().is_some() => Answer::Unknown,
                Err(error) => {
                    log::warn!("container {id:.12} has no tags yet: {error:#}");
                    Answer::Unknown
                }
            };
            // Any session that is made after this has the answer from its start.
            let waiting = {
                let _alone = self.attaching.lock();
                *lookup.answer.lock() = Some(answer.clone());
                untagged()
            };
            lookup.tried.notify_all();
            self.pipeline.nudge();
            if !matches!(answer, Answer::Unknown) {
                return waiting.iter().for_each(|live| self.tag_late(live, &answer));
            }
            std::thread::sleep(pause);
            pause = MAX_RETRY_PAUSE.min(2 * pause);
            if untagged().is_empty() && lookup.began.elapsed() >= KEPT_FOR {
                return;
            }
        }
    }

    fn tag_late(self: &Arc<Self>, live: &super::Live, answer: &Answer) {
        if let Answer::Found(container) = answer {
            let mut labels = live.session.lock().labels.clone();
            self.tagger.add(container, &mut labels);
            self.pipeline.add_labels(live.key, labels);
        }
        if let Err(error) = self.select_late(live) {
            log::error!("cannot put {} under its own rule: {error:#}", live.agent.0.display());
        }
    }
}

fn is_untagged(live: &super::Live) -> bool {
    let session = live.session.lock();
    !session.labels.contains_key(NAME_LABEL) || super::choice::is_provisional(&session)
}
