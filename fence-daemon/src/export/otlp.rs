//! OTLP logs, as JSON over HTTP.

use super::context::{Context, Described};
use super::cursor::{Cursor, Sink};
use super::fields::{self, Value};
use crate::config::{OtlpConfig, machine_name};
use anyhow::{Context as _, Result, anyhow, bail};
use bytes::Bytes;
use fence_cli::client::{host_and_port, tls};
use fence_model::{Conclusion, Event, Kind, Search, Time};
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::{Request, StatusCode, header};
use hyper_util::rt::TokioIo;
use serde_json::{Value as Json, json};
use std::collections::VecDeque;
use std::time::{Duration, Instant};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::JoinSet;

const LOGS_PATH: &str = "/v1/logs";
const PATIENCE: Duration = Duration::from_secs(10);
/// A collector acknowledges what it has only in memory. If it dies, this much is sent again.
const DOUBTFUL_FOR: Duration = Duration::from_secs(10);
/// A process that dies closes its connections a moment before its listener.
const PROBE_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_ASKED_PAUSE: Duration = Duration::from_secs(60);
const MAX_REQUEST_BYTES: usize = 1 << 20;
const MAX_ANSWER_BYTES: usize = 64 << 10;

pub struct Otlp {
    config: OtlpConfig,
    resource: Json,
    context: Context,
    /// When each of the last requests was acknowledged, and the `seq` before it.
    doubtful: VecDeque<(Instant, u64)>,
    /// Lowered when the collector finds a request too large.
    room: usize,
    /// From its `Retry-After`.
    not_before: Option<Instant>,
}

struct Connection {
    sender: SendRequest<Full<Bytes>>,
    /// Ends when the connection does, and ends that when it is dropped.
    task: JoinSet<()>,
}

/// The collector is there, and has said no.
#[derive(Debug)]
struct Refused(StatusCode, String);

impl std::fmt::Display for Refused {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "it answered {}: {:.300}", self.0, self.1.trim())
    }
}

impl std::error::Error for Refused {}

impl Sink for Otlp {
    const NAME: &'static str = "otlp";

    fn query(&self) -> Search {
        Search { skip_allowed_acts: true, ..Search::default() }
    }

    async fn send_all(&mut self, cursor: &mut Cursor) -> Result<()> {
        let sent = self.pump(cursor).await;
        // A proxy says so for a collector that has died.
        let proxied = [StatusCode::BAD_GATEWAY, StatusCode::GATEWAY_TIMEOUT];
        if sent.as_ref().is_err_and(|error| status_of(error).is_none_or(|it| proxied.contains(&it)))
        {
            self.doubtful.drain(..).next().inspect(|&(_, before)| cursor.mark_sent(before, 0));
        }
        sent.with_context(|| {
            format!("cannot send logs to {} at {}", self.path(), self.config.endpoint)
        })
    }
}

impl Otlp {
    /// Fails if the authority that it is to trust cannot be read.
    pub fn new(config: OtlpConfig) -> Result<Self> {
        config.ca_file.as_deref().map(|file| tls::client_config(Some(file))).transpose()?;
        let host = config.host.clone().unwrap_or_else(machine_name);
        let resource = [
            ("service.name", "fence"),
            ("service.version", env!("CARGO_PKG_VERSION")),
            ("host.name", &host),
        ];
        let resource = json!({"attributes": resource.map(|(key, value)| attribute((key.into(), Value::Text(value.into()))))});
        Ok(Self {
            config,
            resource,
            context: Context::default(),
            doubtful: VecDeque::new(),
            room: MAX_REQUEST_BYTES,
            not_before: None,
        })
    }

    async fn pump(&mut self, cursor: &mut Cursor) -> Result<()> {
        let mut open: Option<Connection> = None;
        self.room = MAX_REQUEST_BYTES;
        loop {
            let closed = async {
                open.as_mut()?.task.join_next().await;
                tokio::time::sleep(PROBE_PAUSE).await;
                Some(())
            };
            let next = tokio::select! {
                biased;
                Some(()) = closed => None,
                next = cursor.next() => Some(next?),
            };
            match next {
                Some(Some(events)) => self.send(&mut open, events, cursor).await?,
                Some(None) => return Ok(()),
                None => {
                    open = None;
                    self.forget_settled();
                    // One that has only closed an idle connection takes another.
                    if !self.doubtful.is_empty() {
                        open = Some(self.connect().await?);
                    }
                }
            }
        }
    }

    fn path(&self) -> String {
        let base = self.config.endpoint.path().trim_end_matches('/');
        format!("{}{LOGS_PATH}", base.strip_suffix(LOGS_PATH).unwrap_or(base))
    }

    fn forget_settled(&mut self) {
        while self.doubtful.pop_front_if(|(at, _)| at.elapsed() > DOUBTFUL_FOR).is_some() {}
    }

    async fn send(
        &mut self,
        open: &mut Option<Connection>,
        mut events: Vec<Event>,
        cursor: &mut Cursor,
    ) -> Result<()> {
        let (last, now) = (events.last().map_or(cursor.sent(), |last| last.seq), Time::now());
        let is_young = |event: &Event| {
            self.config
                .max_age
                .is_none_or(|age| i128::from(now.0 - event.time.0) < age.as_nanos() as i128)
        };
        events.retain(is_young);
        let described = self.context.describe(&cursor.journal, events).await?;
        let records: Vec<_> = described.iter().map(|it| (it, record(it).to_string())).collect();
        let (mut rest, mut most) = (&records[..], usize::MAX);
        while !rest.is_empty() {
            let fitting = rest.iter().take(most).scan(self.room, |room, (_, record)| {
                room.checked_sub(record.len()).map(|left| *room = left)
            });
            let (part, later) = rest.split_at(fitting.count().max(1));
            let body = self.envelope(part.iter().map(|(_, record)| &**record));
            let length = body.len();
            self.forget_settled();
            let posted = self.post(open, body).await;
            let posted = match (posted.as_ref().err().and_then(status_of), part) {
                // One record must not hold up all behind it.
                (Some(StatusCode::PAYLOAD_TOO_LARGE | StatusCode::BAD_REQUEST), [(only, _)]) => {
                    *open = None;
                    self.post(open, self.envelope([&*stand_in(only).to_string()])).await
                }
                (Some(StatusCode::PAYLOAD_TOO_LARGE), _) => {
                    (self.room, *open) = (length.min(self.room) / 2, None);
                    continue;
                }
                (Some(StatusCode::BAD_REQUEST), _) => {
                    most = part.len() / 2;
                    continue;
                }
                _ => posted,
            };
            if let Some(why) = posted? {
                let why = format!(
                    "the collector has dropped records; of its last request, {}",
                    fence_model::text::printable(&why)
                );
                log::warn!("{why}");
                cursor.metrics.export_errors.inc();
                cursor.metrics.exports.note_dropped(Self::NAME, why);
            }
            self.doubtful.push_back((Instant::now(), cursor.sent()));
            cursor.mark_sent(part[part.len() - 1].0.event.seq, part.len());
            rest = later;
        }
        cursor.mark_sent(last, 0);
        Ok(())
    }

    fn envelope<'a>(&self, records: impl IntoIterator<Item = &'a str>) -> String {
        let records = Vec::from_iter(records).join(",");
        let logs = format!(r#"{{"scope":{{"name":"fence"}},"logRecords":[{records}]}}"#);
        format!(r#"{{"resourceLogs":[{{"resource":{},"scopeLogs":[{logs}]}}]}}"#, self.resource)
    }

    /// Gives what the collector has dropped for good, if anything, and why.
    async fn post(
        &mut self,
        open: &mut Option<Connection>,
        body: String,
    ) -> Result<Option<String>> {
        if let Some(time) = self.not_before.take() {
            tokio::time::sleep_until(time.into()).await;
        }
        let is_ready = match open {
            Some(connection) => tokio::time::timeout(PATIENCE, connection.sender.ready())
                .await
                .is_ok_and(|it| it.is_ok()),
            None => false,
        };
        let connection = match open.take().filter(|_| is_ready) {
            Some(connection) => open.insert(connection),
            None => open.insert(self.connect().await?),
        };
        let endpoint = &self.config.endpoint;
        let mut request = Request::post(self.path())
            .header(header::HOST, endpoint.authority().map_or("", |it| it.as_str()))
            .header(header::CONTENT_TYPE, "application/json")
            .header(header::USER_AGENT, concat!("fence/", env!("CARGO_PKG_VERSION")))
            .body(Full::from(body))?;
        request.headers_mut().extend(self.config.headers.clone());
        let exchange = async {
            let answer = connection.sender.send_request(request).await?;
            let (head, body) = answer.into_parts();
            let body = Limited::new(body, MAX_ANSWER_BYTES).collect().await;
            anyhow::Ok((head, body.map(|it| it.to_bytes()).unwrap_or_default()))
        };
        let (head, body) = in_time(exchange).await?;
        let text = |name| head.headers.get(name).and_then(|value| value.to_str().ok());
        if text(header::CONTENT_TYPE).is_some_and(|it| it.contains("html"))
            && head.status.is_success()
        {
            bail!(Refused(head.status, "with a web page, so it is no collector".into()));
        } else if !head.status.is_success() {
            let pause =
                text(header::RETRY_AFTER).and_then(|it| it.parse().ok()).map(Duration::from_secs);
            self.not_before = pause.map(|pause| Instant::now() + pause.min(LONGEST_ASKED_PAUSE));
            let why =
                text(header::LOCATION).map_or_else(|| String::from_utf8_lossy(&body), Into::into);
            bail!(Refused(head.status, why.into()));
        }
        let partly = &serde_json::from_slice::<Json>(&body).unwrap_or_default()["partialSuccess"];
        let count = partly["rejectedLogRecords"].to_string().trim_matches('"').parse::<u64>().ok();
        Ok(count
            .filter(|&count| count > 0)
            .map(|count| format!("{count}: {:.300}", partly["errorMessage"].to_string())))
    }

    async fn connect(&self) -> Result<Connection> {
        let (host, port) = host_and_port(&self.config.endpoint);
        in_time(async {
            let stream = tokio::net::TcpStream::connect((host, port)).await?;
            stream.set_nodelay(true)?;
            if self.config.endpoint.scheme_str() != Some("https") {
                return handshake(stream).await;
            }
            let connector = tokio_rustls::TlsConnector::from(tls::client_config(
                self.config.ca_file.as_deref(),
            )?);
            let stream = connector.connect(host.to_owned().try_into()?, stream).await;
            handshake(stream.context("it does not speak TLS, or `ca_file` does not vouch for it")?)
                .await
        })
        .await
    }
}

async fn in_time<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let late = |_| anyhow!("it has not answered for {} s", PATIENCE.as_secs());
    tokio::time::timeout(PATIENCE, work).await.map_err(late)?
}

async fn handshake(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> Result<Connection> {
    let ((sender, connection), mut task) =
        (http1::handshake(TokioIo::new(stream)).await?, JoinSet::new());
    task.spawn(async { drop(connection.await) });
    Ok(Connection { sender, task })
}

fn status_of(error: &anyhow::Error) -> Option<StatusCode> {
    error.downcast_ref().map(|Refused(status, _)| *status)
}

/// For a record that the collector refuses: short, without labels, and dated now.
fn stand_in(Described { event, session, .. }: &Described) -> Json {
    let event = super::cut::bare(event);
    let mut record = record(&Described { event, session: session.clone(), command: None });
    record["timeUnixNano"] = Time::now().0.to_string().into();
    record
}

fn record(described: &Described) -> Json {
    let event = &described.event;
    let is_good = event.details().conclusion.is_none_or(|it| it == Conclusion::Clean);
    let (severity, text) = match event.kind {
        Kind::Command | Kind::Session if is_good => (9, "INFO"),
        _ => (13, "WARN"),
    };
    json!({
        "timeUnixNano": event.time.0.to_string(),
        "severityNumber": severity,
        "severityText": text,
        "eventName": fields::name(event),
        "body": {"stringValue": fields::message(described)},
        "attributes": fields::attributes(described).into_iter().map(attribute).collect::<Json>(),
    })
}

fn attribute((key, value): (String, Value)) -> Json {
    match value {
        Value::Text(text) => json!({"key": key, "value": {"stringValue": text}}),
        Value::Number(number) => json!({"key": key, "value": {"intValue": number.to_string()}}),
    }
}
