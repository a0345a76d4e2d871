//! The daemon's config file.

mod remote;

use anyhow::{Context, Result, anyhow, bail, ensure};
use fence_model::size::{self, BadSize};
use fence_model::{DEFAULT_SOCKET, DEFAULT_STATE_DIR, Labels, Mode};
use fence_policy::Glob;
use serde::{Deserialize, Deserializer, de::Error as _};
use std::collections::BTreeMap;
use std::io::Read;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use fence_nats::NatsConfig;
pub use remote::{MetricsConfig, OtlpConfig, TlsConfig, metric_label};

const MAX_FILE_BYTES: u64 = 1 << 20;
const MIB: u64 = 1 << 20;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    #[serde(deserialize_with = "version")]
    pub version: u32,
    #[serde(deserialize_with = "path")]
    pub socket: PathBuf,
    /// The group whose members may use the socket.
    pub socket_group: Option<String>,
    #[serde(deserialize_with = "path")]
    pub state_dir: PathBuf,
    #[serde(deserialize_with = "address")]
    pub listen: Option<SocketAddr>,
    /// See [`Config::token_path`] for the default.
    pub token_file: Option<PathBuf>,
    /// Its token may read everything, and change nothing.
    pub read_token_file: Option<PathBuf>,
    /// For `listen`.
    pub tls: Option<TlsConfig>,
    pub metrics: MetricsConfig,
    pub otlp: Option<OtlpConfig>,
    #[serde(deserialize_with = "address")]
    pub resolver: Option<SocketAddr>,
    /// Authorities that sessions' gateways trust, besides the system's.
    pub upstream_ca: Option<PathBuf>,
    #[serde(deserialize_with = "path")]
    pub policy_dir: PathBuf,
    /// Bytes for each ring.
    #[serde(deserialize_with = "ring_size")]
    pub ring_size: u32,
    pub bpf_lsm: BpfLsm,
    pub store: StoreConfig,
    #[serde(deserialize_with = "nats")]
    pub nats: Option<NatsConfig>,
    /// The sockets of the engines that are asked about containers.
    #[serde(deserialize_with = "engines")]
    pub containers: Vec<PathBuf>,
    /// Which of a container's labels its session gets. By default, those with no dot in their key.
    pub container_labels: Option<Vec<Wildcard>>,
    pub attach: Vec<AttachRule>,
    #[serde(skip)]
    pub places: Places,
}

/// The file and line of each key, such as `tls.cert`, for errors that show only later.
#[derive(Clone, Debug, Default)]
pub struct Places(BTreeMap<String, String>);

impl Places {
    pub fn of(&self, key: &str) -> String {
        self.0
            .get(key)
            .map_or_else(|| format!("in `{key}`"), |place| format!("{place}: in `{key}`"))
    }
}

/// They are no setting.
impl PartialEq for Places {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            version: 1,
            socket: DEFAULT_SOCKET.into(),
            socket_group: None,
            state_dir: DEFAULT_STATE_DIR.into(),
            listen: None,
            token_file: None,
            read_token_file: None,
            tls: None,
            metrics: MetricsConfig::default(),
            otlp: None,
            places: Places::default(),
            resolver: None,
            upstream_ca: None,
            policy_dir: "/etc/fence/policies".into(),
            ring_size: 16 << 20,
            bpf_lsm: BpfLsm::Auto,
            store: StoreConfig::default(),
            nats: None,
            containers: Vec::new(),
            container_labels: None,
            attach: Vec::new(),
        }
    }
}

/// Whether new sessions get the BPF LSM layer.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(variant_identifier, rename_all = "lowercase", expecting = "`auto` or `off`")]
pub enum BpfLsm {
    /// Where the kernel has it.
    Auto,
    Off,
}

/// How much of the record is kept.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct StoreConfig {
    #[serde(deserialize_with = "store_size")]
    pub max_size: u64,
    #[serde(deserialize_with = "duration")]
    pub max_age: Duration,
}

impl Default for StoreConfig {
    fn default() -> Self {
        Self { max_size: 1024 * MIB, max_age: Duration::from_secs(30 * 24 * 3600) }
    }
}

/// Makes a session of each cgroup that matches.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AttachRule {
    /// A path below the cgroup root, where `{name}` captures a label.
    pub cgroup: String,
    #[serde(default = "default_policy")]
    pub policy: String,
    pub mode: Option<Mode>,
    pub workdir: Option<String>,
    pub home: Option<String>,
    #[serde(default)]
    pub labels: Labels,
    /// Labels that the cgroup or its container must have.
    #[serde(default)]
    pub select: BTreeMap<String, Wildcard>,
    /// Its file and line, for errors that show only once its policy is loaded.
    #[serde(skip)]
    pub place: String,
}

/// A text in which `*` stands for any run of characters.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Wildcard(Glob);

impl TryFrom<String> for Wildcard {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        Glob::text(&text).map(Self)
    }
}

impl Wildcard {
    pub fn matches(&self, text: &str) -> bool {
        self.0.matches(text.as_bytes())
    }
}

fn default_policy() -> String {
    "default".into()
}

#[derive(Deserialize)]
struct RulePlaces {
    #[serde(default)]
    attach: Vec<toml::Spanned<serde::de::IgnoredAny>>,
}

impl Config {
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let mut bytes = Vec::new();
        fence_policy::host::open_to_read(path)
            .and_then(|opened| opened.file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
            .with_context(|| format!("cannot read the config {}", path.display()))?;
        ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "{}: larger than 1 MiB", path.display());
        Self::parse(&bytes, path)
            .map_err(|(line, message)| anyhow!("{}:{line}: {message}", path.display()))
    }

    fn parse(bytes: &[u8], path: &Path) -> Result<Self, (usize, String)> {
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let line_at = |at| 1 + bytes.iter().take(at).filter(|&&byte| byte == b'\n').count();
        let text = str::from_utf8(bytes)
            .map_err(|error| (line_at(error.valid_up_to()), "the file is not UTF-8".to_owned()))?;
        let explain = |error: toml::de::Error| {
            (line_at(error.span().map_or(0, |span| span.start)), in_plain_words(error.message()))
        };
        let mut config: Self = toml::from_str(text).map_err(explain)?;
        for (key, value) in toml::de::DeTable::parse(text).map_err(explain)?.into_inner() {
            let below = value.get_ref().as_table().into_iter().flat_map(|table| table.keys());
            let below = below.map(|own| (format!("{key}.{own}"), own.span()));
            let place = |(key, span): (_, std::ops::Range<usize>)| {
                (key, format!("{}:{}", path.display(), line_at(span.start)))
            };
            config.places.0.extend(below.chain([(key.to_string(), key.span())]).map(place));
        }
        let RulePlaces { attach } = toml::from_str(text).map_err(explain)?;
        for (rule, place) in config.attach.iter_mut().zip(attach) {
            let line = line_at(place.span().start);
            rule.place = format!("{}:{line}", path.display());
            if !rule.select.is_empty() && config.containers.is_empty() {
                return Err((line, "`select` needs an engine to ask; set `containers`".into()));
            }
        }
        Ok(config)
    }

    pub fn token_path(&self) -> PathBuf {
        self.token_file.clone().unwrap_or_else(|| self.state_dir.join("token"))
    }

    /// Where a browser on another machine finds the live page, with no slash at the end.
    pub fn page_url(&self) -> Option<String> {
        let at_listen = |listen: SocketAddr| {
            let scheme = if self.tls.is_some() { "https" } else { "http" };
            match listen.ip().is_unspecified() {
                true => format!("{scheme}://{}:{}", machine_name(), listen.port()),
                false => format!("{scheme}://{listen}"),
            }
        };
        let given =
            self.metrics.page_url.as_ref().map(|url| url.to_string().trim_end_matches('/').into());
        given.or_else(|| self.listen.map(at_listen))
    }

    /// The files that no session may read. `own_file` is the one that this config came from.
    pub fn secret_files(&self, own_file: Option<PathBuf>) -> Vec<PathBuf> {
        let mut files = vec![self.token_path()];
        files.extend(
            self.read_token_file.clone().into_iter().chain(self.tls.clone().map(|tls| tls.key)),
        );
        files.extend(
            own_file
                .clone()
                .filter(|_| self.otlp.as_ref().is_some_and(|it| !it.headers.is_empty())),
        );
        if let Some(nats) = self.nats.clone() {
            let with_password = own_file.filter(|_| nats.url.contains('@'));
            let named = [nats.credentials_file, nats.token_file, nats.key_file, with_password];
            files.extend(named.into_iter().flatten());
        }
        let real = |file: PathBuf| file.canonicalize().or_else(|_| std::path::absolute(file)).ok();
        files.into_iter().filter_map(real).collect()
    }
}

pub(crate) fn machine_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

fn in_plain_words(message: &str) -> String {
    // serde quotes the unknown key first, and then every valid one.
    let mut quoted = message.split('`').skip(1).step_by(2);
    if message.starts_with("unknown field")
        && let Some(unknown) = quoted.next()
        && let Some(nearest) = quoted.min_by_key(|key| strsim::damerau_levenshtein(unknown, key))
    {
        if unknown.starts_with("container") && !message.contains("`socket`") {
            return format!("`{unknown}` belongs at the top of the file, before any table");
        }
        return format!("unknown key `{unknown}`; the nearest is `{nearest}`");
    }
    // toml's words for a value of the wrong type where one of a few words belongs.
    message.replace("wanted string or table", "expected a word in quotes")
}

fn parse_size(text: &str) -> Result<u64> {
    match size::parse(text) {
        Ok(bytes) if !text.contains('.') => Ok(bytes),
        Err(BadSize::TooLarge) => bail!("`{text}` is not a size that fits in 64 bits"),
        _ => bail!("`{text}` is not a size; write a whole number and a unit, like \"16MiB\""),
    }
}

fn size<'de, D: Deserializer<'de>>(from: D) -> Result<u64, D::Error> {
    match toml::Value::deserialize(from)? {
        toml::Value::String(text) => parse_size(&text).map_err(D::Error::custom),
        toml::Value::Integer(bytes @ 0..) => Ok(bytes as u64),
        _ => Err(D::Error::custom("expected a size, like \"16MiB\"")),
    }
}

fn ring_size<'de, D: Deserializer<'de>>(from: D) -> Result<u32, D::Error> {
    match size(from)? {
        size @ 4096..=0x4000_0000 if size.is_power_of_two() => Ok(size as u32),
        _ => Err(D::Error::custom("ring_size must be a power of two from 4KiB to 1GiB")),
    }
}

fn store_size<'de, D: Deserializer<'de>>(from: D) -> Result<u64, D::Error> {
    match size(from)? {
        size @ MIB.. => Ok(size),
        _ => Err(D::Error::custom("max_size must be at least 1MiB")),
    }
}

fn duration<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
    let text = String::deserialize(from)?;
    humantime::parse_duration(&text).ok().filter(|age| age.as_secs() > 0).ok_or_else(|| {
        D::Error::custom(format!("`{text}` is not a duration of a second or more, like \"30d\""))
    })
}

fn path<'de, D: Deserializer<'de>>(from: D) -> Result<PathBuf, D::Error> {
    let path = PathBuf::deserialize(from)?;
    if path == Path::new("") { Err(D::Error::custom("a path cannot be empty")) } else { Ok(path) }
}

fn address<'de, D: Deserializer<'de>>(from: D) -> Result<Option<SocketAddr>, D::Error> {
    let text = String::deserialize(from)?;
    let why = |_| format!("`{text}` is not an address and port, like \"127.0.0.1:9477\"");
    text.parse().map(Some).map_err(why).map_err(D::Error::custom)
}

fn engines<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<PathBuf>, D::Error> {
    let socket = |text: String| match text.strip_prefix("unix://").or(text.strip_prefix("unix:")) {
        Some(path) if path.starts_with('/') => Ok(path.into()),
        _ => Err(format!("`{text}` is not an engine's socket, like \"unix:/run/docker.sock\"")),
    };
    Vec::deserialize(from)?
        .into_iter()
        .map(socket)
        .collect::<Result<_, _>>()
        .map_err(D::Error::custom)
}

fn nats<'de, D: Deserializer<'de>>(from: D) -> Result<Option<NatsConfig>, D::Error> {
    let config = NatsConfig::deserialize(from)?;
    config.check().map(|()| Some(config)).map_err(D::Error::custom)
}

fn version<'de, D: Deserializer<'de>>(from: D) -> Result<u32, D::Error> {
    match u32::deserialize(from)? {
        1 => Ok(1),
        other => Err(D::Error::custom(format!("this release reads version 1, not {other}"))),
    }
}
