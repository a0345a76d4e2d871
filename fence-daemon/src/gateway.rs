//! `fence-daemon gateway`: `fence-gateway`'s proxy, in `fence-sandbox`'s process for it.

use crate::kernel::unpreempted;
use anyhow::{Context, Result};
use fence_common::gateway::OriginKey;
use fence_gateway::{Gateway, Hidden, Origin, Policy, Session, System};
use fence_policy::requests::Report;
use fence_policy::{Bound, History};
use fence_sandbox::Messenger;
use fence_sandbox::gatehouse;
use fence_sandbox::grant_log::{self, GrantLog};
use fence_sandbox::origins::{self, Origins};
use parking_lot::Mutex;
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io::Write;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use tokio::net::unix::pipe::Receiver;

/// In the session's folder. It is empty until the gateway has recorded all and left by itself.
pub const ENDED: &str = "gateway-ended";

/// It holds the real secrets, so it is only ever written to the gateway's stdin.
#[derive(Serialize, Deserialize)]
pub struct Job {
    pub id: String,
    pub key: u64,
    pub cgroup: PathBuf,
    pub folder: PathBuf,
    pub bound: Bound,
    /// Each variable's name, value and placeholder.
    pub secrets: Vec<[String; 3]>,
    /// The id of that map.
    pub origins: u32,
    pub resolver: Option<SocketAddr>,
    pub upstream_ca: Option<PathBuf>,
}

#[derive(Serialize, Deserialize)]
pub struct Started {
    pub port: u16,
    /// The session's CA, as PEM.
    pub certificate: String,
}

/// It never returns, and fails unless the process has one thread.
pub fn main() -> i32 {
    gatehouse::main(start)
}

pub fn read_authorities(file: &Path) -> Result<RootCertStore> {
    let read = || {
        let mut roots = RootCertStore::empty();
        for certificate in CertificateDer::pem_file_iter(file)? {
            roots.add(certificate?)?;
        }
        anyhow::ensure!(!roots.is_empty(), "it holds no certificate in PEM");
        Ok(roots)
    };
    read().with_context(|| format!("cannot use {} as `upstream_ca`", file.display()))
}

fn start(job: Job) -> Result<Started> {
    let mut roots =
        job.upstream_ca.as_deref().map_or(Ok(RootCertStore::empty()), read_authorities)?;
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    let (origins, reader) =
        origins::open(job.origins).context("cannot open the kernel's table of connections")?;
    let log = GrantLog::open(&job.folder, false)?;
    let mut kept =
        Vec::from_iter(log.iter().map(|it| it.file().as_raw_fd()).chain(reader.descriptors()));
    kept.push(origins.descriptor());
    let origins = origins.into();
    let base = Arc::new(job.bound);
    let changes = Changes { log, history: History::default(), current: (base.clone(), 0) }.into();
    let session =
        Box::new(KernelSession { id: job.id, key: job.key, origins, base: base.clone(), changes });
    let secrets =
        job.secrets.into_iter().map(|[env, value, placeholder]| Hidden { env, value, placeholder });
    let gateway =
        Gateway::open(session, &base, secrets.collect(), roots, System::read(job.resolver)?)?;
    let started = Started { port: gateway.port(), certificate: gateway.certificate() };
    let lifeline =
        gatehouse::make_lifeline(&job.folder).context("cannot write in the state folder")?;
    let ended = File::create(job.folder.join(ENDED)).ok();
    kept.extend([gateway.socket().as_raw_fd(), lifeline.as_raw_fd()]);
    kept.extend(ended.iter().map(File::as_raw_fd));
    let start_reader = || reader.start().context("cannot start a thread");
    gatehouse::detach(&job.cgroup, &job.folder, &kept, start_reader, |seal| {
        gateway.serve(|| {
            let lifeline = Receiver::from_owned_fd(lifeline)?;
            // Only a privileged thread can take that priority, and only a sealed one may hand it on.
            unpreempted(seal)?;
            Ok(async move { drop(lifeline.readable().await) })
        })?;
        Ok(ended.map_or(Ok(()), |mut it| it.write_all(b"1\n"))?)
    })?;
    Ok(started)
}

struct KernelSession {
    id: String,
    key: u64,
    origins: Mutex<Origins>,
    base: Arc<Bound>,
    changes: Mutex<Changes>,
}

struct Changes {
    log: Option<GrantLog>,
    history: History,
    current: Policy,
}

impl Session for KernelSession {
    fn id(&self) -> &str {
        &self.id
    }

    fn origin_of(&self, client: SocketAddr) -> Option<Origin> {
        let IpAddr::V4(address) = client.ip() else { return None };
        let key =
            OriginKey { session: self.key, address: address.octets(), port: client.port().into() };
        let found = self.origins.lock().get(&key).unwrap_or_else(|error| {
            log::error!("a connection is dropped, since its origin cannot be read: {error}");
            None
        })?;
        // Or another user, with the same port later, would pass for the session.
        Messenger(self.key).accepted(client);
        let host =
            String::from_utf8_lossy(found.host.bytes.get(..found.host.length as usize)?).into();
        let peer = (*found.peer.endpoint()).into();
        Some(Origin { peer, host, pid: found.pid, command: found.command, call: found.call })
    }

    fn policy(&self) -> Policy {
        let Changes { log, history, current } = &mut *self.changes.lock();
        if let Some(Err(error)) = log.as_mut().map(|log| log.read_into(history)) {
            log::error!("no request is allowed while the grants cannot be read: {error}");
            return (Arc::default(), current.1);
        }
        let generation = history.generation_at(grant_log::now());
        if generation != current.1 {
            *current = (
                self.base.amended(history.in_force(generation).iter().map(|it| &**it)).into(),
                generation,
            );
        }
        current.clone()
    }

    fn record(&self, pid: u32, report: &Report, generation: u32, is_refusal: bool) {
        Messenger(self.key).request(pid, &report.to_string(), generation, is_refusal);
    }
}
