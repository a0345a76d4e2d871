//! A server that speaks HTTP/1.1 and HTTP/2, with and without TLS, and remembers each request.

use crate::stage::KEY;
use crate::support::Fence;
use axum::body::{Body, Bytes};
use axum::http::{HeaderMap, Request, Response, Version, request::Parts};
use base64::prelude::{BASE64_STANDARD, Engine};
use fence_cli::client::tls::provider;
use futures_util::{StreamExt, stream};
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto::Builder;
use parking_lot::Mutex;
use rustls::ServerConfig;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use std::convert::Infallible;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio::sync::Notify;

const NAMES: &str = "DNS:api.test,DNS:shared.test,DNS:apart.test,DNS:localhost,DNS:github.com,\
                     DNS:api.github.com,IP:127.0.0.2";

#[derive(Clone, Debug)]
pub struct Seen {
    /// The method, and the path with its query.
    pub line: String,
    pub version: Version,
    pub headers: HeaderMap,
}

pub struct Server {
    /// The certificate that a direct client must trust.
    pub authority: String,
    state: Arc<State>,
    _runtime: tokio::runtime::Runtime,
}

#[derive(Default)]
struct State {
    /// Holds `files` and `git`, which only the real key opens.
    folder: String,
    seen: Mutex<Vec<Seen>>,
    release: Notify,
    uploaded: Mutex<usize>,
}

impl Seen {
    /// Every header, with Basic's Base64 undone as well.
    pub fn text(&self) -> String {
        let line = |(name, value): (_, &axum::http::HeaderValue)| {
            let value = value.to_str().unwrap();
            let basic = value.strip_prefix("Basic ").map(|it| BASE64_STANDARD.decode(it).unwrap());
            format!("{name}: {value} {}\n", String::from_utf8(basic.unwrap_or_default()).unwrap())
        };
        self.headers.iter().map(line).collect()
    }
}

impl Server {
    /// On ports 443 and 80 of 127.0.0.1, 127.0.0.2 and 127.0.0.3.
    pub fn start(fence: &Fence) -> Self {
        let folder = fence.outside.clone();
        let new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1";
        let make = format!(
            "cd {folder} && {new} -subj /CN=authority -keyout authority.key -out authority.pem &&
             {new} -subj /CN=service -CA authority.pem -CAkey authority.key -keyout key -out leaf \
             -addext basicConstraints=CA:FALSE -addext subjectAltName={NAMES}"
        );
        fence.unfenced(&make).assert_status(0);
        let leaf = CertificateDer::from_pem_file(format!("{folder}/leaf")).unwrap();
        let key = PrivateKeyDer::from_pem_file(format!("{folder}/key")).unwrap();
        let config = ServerConfig::builder_with_provider(provider());
        let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let mut config = config.with_single_cert(vec![leaf], key).unwrap();
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        let tls = tokio_rustls::TlsAcceptor::from(Arc::new(config));

        let authority = format!("{folder}/authority.pem");
        let state = Arc::new(State { folder, ..State::default() });
        let runtime = tokio::runtime::Runtime::new().unwrap();
        for (host, port) in [1, 2, 3].into_iter().flat_map(|host| [(host, 443), (host, 80)]) {
            let listener = runtime.block_on(TcpListener::bind(format!("127.0.0.{host}:{port}")));
            let (listener, state, tls) = (listener.unwrap(), state.clone(), tls.clone());
            runtime.spawn(async move {
                while let Ok((stream, _)) = listener.accept().await {
                    let (state, tls) = (state.clone(), tls.clone());
                    stream.set_nodelay(true).unwrap();
                    tokio::spawn(async move {
                        if port == 80 {
                            serve(state, stream).await;
                        } else if let Ok(stream) = tls.accept(stream).await {
                            serve(state, stream).await;
                        }
                    });
                }
            });
        }
        Self { authority, state, _runtime: runtime }
    }

    /// The requests since the last look.
    pub fn take(&self) -> Vec<Seen> {
        std::mem::take(&mut self.state.seen.lock())
    }

    pub fn take_lines(&self) -> Vec<String> {
        self.take().into_iter().map(|it| it.line).collect()
    }

    /// The bytes that `/count` has had.
    pub fn uploaded(&self) -> usize {
        *self.state.uploaded.lock()
    }

    pub fn take_uploaded(&self) -> usize {
        std::mem::take(&mut self.state.uploaded.lock())
    }

    /// Lets `/events` go on.
    pub fn release(&self) {
        self.state.release.notify_one();
    }
}

async fn serve(state: Arc<State>, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) {
    let service = hyper::service::service_fn(|request| {
        let state = state.clone();
        async move { Ok::<_, Infallible>(answer(state, request).await) }
    });
    let builder = Builder::new(TokioExecutor::new());
    let _ = builder.serve_connection_with_upgrades(TokioIo::new(stream), service).await;
}

fn streamed(pieces: impl stream::Stream<Item = Bytes> + Send + 'static) -> Body {
    Body::from_stream(pieces.map(Ok::<_, Infallible>))
}

async fn answer(state: Arc<State>, mut request: Request<Incoming>) -> Response<Body> {
    let upgrade = hyper::upgrade::on(&mut request);
    let (head, body) = request.into_parts();
    let line = format!("{} {}", head.method, head.uri.path_and_query().unwrap());
    let seen = Seen { line, version: head.version, headers: head.headers.clone() };
    state.seen.lock().push(seen.clone());
    let (text, reply, path) = (seen.text(), Response::builder(), head.uri.path());
    let (route, rest) = path[1..].split_once('/').unwrap_or((&path[1..], ""));
    let made = match route {
        "echo" => {
            let reply = reply.header("x-echo", text.replace('\n', " "));
            let in_json = serde_json::json!(text);
            reply.body(format!("{text}{in_json}\n{}\n", BASE64_STANDARD.encode(&text)).into())
        }
        "drip" => reply.body(streamed(stream::iter(text.into_bytes()).then(|byte| async move {
            tokio::time::sleep(Duration::from_millis(1)).await;
            Bytes::from(vec![byte])
        }))),
        "events" => {
            let second = async move {
                state.release.notified().await;
                "data: second\n\n".into()
            };
            let events = stream::iter(["data: first\n\n".into()]).chain(stream::once(second));
            reply.header("content-type", "text/event-stream").body(streamed(events))
        }
        "mebibytes" => {
            let piece = Bytes::from(vec![b'x'; 1 << 20]);
            reply.body(streamed(stream::repeat(piece).take(rest.parse().unwrap())))
        }
        "count" => {
            let (mut pieces, mut sum) = (Body::new(body).into_data_stream(), 0);
            while let Some(Ok(piece)) = pieces.next().await {
                sum += piece.len();
                *state.uploaded.lock() += piece.len();
            }
            reply.body(sum.to_string().into())
        }
        "escaped" => reply.body(text.replace('+', "\\u002B").into()),
        "slow" => std::future::pending().await,
        "packed" => reply.header("content-encoding", "gzip").body(text.into()),
        "login" => reply.header("set-cookie", "visit=1234; Path=/").body("ok".into()),
        "socket" => {
            let accept = accept_socket(&head.headers["sec-websocket-key"]).await;
            tokio::spawn(echo_on_socket(upgrade, head.headers["authorization"].as_bytes().into()));
            let reply = reply.status(101).header("connection", "upgrade");
            let reply = reply.header("upgrade", "websocket").header("sec-websocket-accept", accept);
            reply.body(Body::empty())
        }
        _ if route != "files" && !path.contains(".git/") => reply.body("ok\n".into()),
        _ if !text.contains(KEY) => {
            reply.status(401).header("www-authenticate", "Basic realm=test").body(Body::empty())
        }
        "files" => {
            let (name, kind) = match path.ends_with('/') {
                true => ("index.html", "text/html"),
                false => ("", "application/json"),
            };
            match std::fs::read(format!("{}{path}{name}", state.folder)) {
                Ok(content) => reply.header("content-type", kind).body(content.into()),
                Err(_) => reply.status(404).body(Body::empty()),
            }
        }
        _ => return git_backend(&state.folder, &head, body).await,
    };
    made.unwrap()
}

async fn accept_socket(key: &axum::http::HeaderValue) -> String {
    let mut digest = tokio::process::Command::new("openssl");
    let input = [key.as_bytes(), b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"].concat();
    BASE64_STANDARD.encode(pipe(digest.args(["sha1", "-binary"]), &input).await)
}

/// Answers one short message with itself and `suffix`.
async fn echo_on_socket(upgrade: hyper::upgrade::OnUpgrade, suffix: Vec<u8>) {
    let (mut stream, mut head) = (TokioIo::new(upgrade.await.unwrap()), [0; 6]);
    stream.read_exact(&mut head).await.unwrap();
    let mut text = vec![0; usize::from(head[1] & 0x7f)];
    stream.read_exact(&mut text).await.unwrap();
    text.iter_mut().zip(head[2..].iter().cycle()).for_each(|(byte, mask)| *byte ^= mask);
    text.extend(suffix);
    stream.write_all(&[&[0x81, text.len() as u8], &*text, &[0x88, 0]].concat()).await.unwrap();
    stream.shutdown().await.unwrap();
}

async fn pipe(command: &mut tokio::process::Command, input: &[u8]) -> Vec<u8> {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input).await.unwrap();
    child.wait_with_output().await.unwrap().stdout
}

async fn git_backend(folder: &str, head: &Parts, body: Incoming) -> Response<Body> {
    let header = |name| head.headers.get(name).map_or("", |it| it.to_str().unwrap());
    let mut git = tokio::process::Command::new("git");
    git.arg("http-backend").envs([
        ("GIT_PROJECT_ROOT", &*format!("{folder}/git")),
        ("GIT_HTTP_EXPORT_ALL", "1"),
        ("GIT_PROTOCOL", header("git-protocol")),
        ("REMOTE_USER", "test"),
        ("REQUEST_METHOD", head.method.as_str()),
        ("PATH_INFO", head.uri.path()),
        ("QUERY_STRING", head.uri.query().unwrap_or_default()),
        ("CONTENT_TYPE", header("content-type")),
        ("HTTP_CONTENT_ENCODING", header("content-encoding")),
    ]);
    let input = axum::body::to_bytes(Body::new(body), usize::MAX).await.unwrap();
    let output = pipe(&mut git, &input).await;
    let end = memchr::memmem::find(&output, b"\r\n\r\n").unwrap();
    let headers =
        str::from_utf8(&output[..end]).unwrap().lines().flat_map(|it| it.split_once(": "));
    let reply = headers.fold(Response::builder(), |reply, (name, value)| reply.header(name, value));
    reply.body(output[end + 4..].to_vec().into()).unwrap()
}
