//! A stand-in for an agent's service, which speaks HTTPS on loopback under the service's own names.
//! So the agent keeps its usual addresses, and only the add-on's entries can let it through.

use crate::support::Fence;
use fence_cli::client::tls::provider;
use parking_lot::Mutex;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::Value;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::Arc;

pub const ADDRESS: &str = "127.0.0.2";

pub struct Request {
    /// The host and the path, without the query.
    pub url: String,
    pub head: String,
    pub body: String,
}

pub enum Reply {
    Json(Value),
    /// Server-sent events, each named by its `type` if it has one.
    Events(Vec<Value>),
    Status(u16),
}

pub type Script = fn(&Request) -> Reply;

pub struct Service {
    /// The certificate that a client must trust.
    pub authority: String,
    requests: Arc<Mutex<Vec<Request>>>,
}

impl Service {
    pub fn start(fence: &Fence, hosts: &[&str], script: Script) -> Self {
        let (folder, names) = (&fence.outside, hosts.join(",DNS:"));
        let new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1";
        let make = format!(
            "cd {folder} && {new} -subj /CN=authority -keyout authority.key -out authority.pem &&
             {new} -subj /CN=service -CA authority.pem -CAkey authority.key -keyout key -out leaf \
             -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:{names}"
        );
        fence.unfenced(&make).assert_status(0);
        let leaf = CertificateDer::from_pem_file(format!("{folder}/leaf")).unwrap();
        let key = PrivateKeyDer::from_pem_file(format!("{folder}/key")).unwrap();
        let config = ServerConfig::builder_with_provider(provider());
        let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let config = Arc::new(config.with_single_cert(vec![leaf], key).unwrap());

        let listener = TcpListener::bind((ADDRESS, 443)).unwrap();
        let requests = Arc::<Mutex<Vec<Request>>>::default();
        let log = requests.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let (tls, log) = (ServerConnection::new(config.clone()).unwrap(), log.clone());
                std::thread::spawn(move || {
                    let mut stream = BufReader::new(StreamOwned::new(tls, stream));
                    while let Some(request) = read_request(&mut stream) {
                        let pieces = script(&request).pieces();
                        eprintln!("{}: {}", request.url, &pieces[0][9..12]);
                        log.lock().push(request);
                        for piece in pieces {
                            let _ = stream.get_mut().write_all(piece.as_bytes());
                        }
                    }
                });
            }
        });
        Self { authority: format!("{folder}/authority.pem"), requests }
    }

    /// Whether a request to a URL that starts so had this text in its head or body.
    pub fn got(&self, url: &str, text: &str) -> bool {
        let has_text = |it: &Request| it.head.contains(text) || it.body.contains(text);
        self.requests.lock().iter().any(|it| it.url.starts_with(url) && has_text(it))
    }
}

impl Reply {
    /// The head, and then each chunk of the body.
    fn pieces(&self) -> Vec<String> {
        let event = |event: &Value| match event["type"].as_str() {
            Some(name) => format!("event: {name}\ndata: {event}\n\n"),
            None => format!("data: {event}\n\n"),
        };
        let (status, kind, body) = match self {
            Self::Json(value) => (200, "application/json", vec![value.to_string()]),
            Self::Events(events) => (200, "text/event-stream", events.iter().map(event).collect()),
            Self::Status(status) => (*status, "application/json", vec!["{}".into()]),
        };
        let head = format!(
            "HTTP/1.1 {status} Mock\r\nContent-Type: {kind}\r\nTransfer-Encoding: chunked\r\n\r\n"
        );
        let chunks = body.into_iter().chain([String::new()]);
        [head].into_iter().chain(chunks.map(|it| format!("{:x}\r\n{it}\r\n", it.len()))).collect()
    }
}

fn read_request(stream: &mut impl BufRead) -> Option<Request> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        stream.read_line(&mut head).ok().filter(|&length| length > 0)?;
    }
    let header = |name| {
        let mut headers = head.lines().filter_map(|line| line.split_once(": "));
        Some(headers.find(|(key, _)| key.eq_ignore_ascii_case(name))?.1)
    };
    let mut body = vec![0; header("content-length").unwrap_or("0").parse().ok()?];
    stream.read_exact(&mut body).ok()?;
    let url = format!("{}{}", header("host")?, head.split([' ', '?']).nth(1)?);
    Some(Request { url, head, body: String::from_utf8_lossy(&body).into_owned() })
}
