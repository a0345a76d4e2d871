//! The session's gateway. It ends TLS for the hosts that have a secret or a rule on requests, judges
//! each request, and puts the real secret in place of its placeholder.

mod authority;
mod body;
mod connection;
mod credentials;
mod exchange;
mod head;
mod link;
mod raw_heads;
mod scrub;
mod unread;
mod upstream;

pub use credentials::{Hidden, placeholder_for};

use crate::System;
use crate::resolver::gated::GatedAddresses;
use anyhow::{Context, Result};
use authority::Authority;
use credentials::Credentials;
use fence_common::gateway::GATEWAY_ADDRESS;
use fence_policy::requests::{Fault, Report};
use fence_policy::{Bound, PeerPattern};
use link::Link;
use rustls::RootCertStore;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::Semaphore;

const MAX_CONNECTIONS: usize = 512;
/// Further requests wait, which bounds the memory for their buffers.
const MAX_OPEN_REQUESTS: usize = 256;
const MAX_LOOKUP_THREADS: usize = 4;

#[expect(deprecated, reason = "ring has no post-quantum algorithms, but the daemon has it anyway")]
fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

/// What the kernel knows of a connection that it has turned to the gateway.
#[derive(Clone, Debug)]
pub struct Origin {
    /// Where it was bound. The rules on addresses have let that pass.
    pub peer: SocketAddr,
    /// The name that was last looked up for that address; empty if none.
    pub host: String,
    pub pid: u32,
    pub command: u32,
    pub call: u32,
}

/// The policy of the moment, with the number by which the record knows it.
pub type Policy = (Arc<Bound>, u32);

/// The rest of the session, as its gateway sees it.
pub trait Session: Send + Sync {
    fn id(&self) -> &str;

    /// `None` for a client that is not the session's. It answers once for each connection.
    fn origin_of(&self, client: SocketAddr) -> Option<Origin>;

    fn policy(&self) -> Policy;

    fn record(&self, pid: u32, report: &Report, generation: u32, is_refusal: bool);
}

pub struct Gateway {
    listener: TcpListener,
    shared: Arc<Shared>,
}

struct Shared {
    session: Box<dyn Session>,
    hosts: Vec<PeerPattern>,
    addresses: GatedAddresses,
    system: System,
    authority: Authority,
    credentials: Credentials,
    verifier: upstream::Verifier,
    turns: Arc<Semaphore>,
}

impl Gateway {
    /// `bound` is the policy that the session starts with. Upstream servers are verified by `roots`.
    pub fn open(
        session: Box<dyn Session>,
        bound: &Bound,
        secrets: Vec<Hidden>,
        roots: RootCertStore,
        system: System,
    ) -> Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::from(GATEWAY_ADDRESS), 0));
        let listener = listener.context("cannot listen on loopback")?;
        rustix::net::listen(&listener, MAX_CONNECTIONS as i32)?;
        listener.set_nonblocking(true)?;
        let hosts = bound.gated_hosts();
        let shared = Shared {
            authority: Authority::new(session.id(), &hosts)
                .context("cannot make the session's CA")?,
            credentials: Credentials::new(&bound.secrets, secrets),
            verifier: upstream::Verifier::new(roots)?,
            addresses: GatedAddresses::default(),
            turns: Semaphore::new(MAX_OPEN_REQUESTS).into(),
            session,
            hosts,
            system,
        };
        Ok(Self { listener, shared: shared.into() })
    }

    pub fn port(&self) -> u16 {
        self.listener.local_addr().map_or(0, |own| own.port())
    }

    /// That of the session's CA, as PEM.
    pub fn certificate(&self) -> String {
        self.shared.authority.certificate()
    }

    pub fn socket(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }

    /// `seal` runs once all is set up, before the first packet is read. When what it gives is ready, the
    /// open requests are cut off and recorded, and this returns.
    pub fn serve<End: Future<Output = ()>>(self, seal: impl FnOnce() -> Result<End>) -> Result<()> {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime =
            runtime.enable_io().enable_time().max_blocking_threads(MAX_LOOKUP_THREADS).build()?;
        let served = runtime.block_on(async {
            let listener = tokio::net::TcpListener::from_std(self.listener)?;
            let end = seal()?;
            tokio::spawn(accept(listener, self.shared));
            end.await;
            Ok(())
        });
        runtime.shutdown_background();
        served
    }
}

async fn accept(listener: tokio::net::TcpListener, shared: Arc<Shared>) {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let Ok((stream, client)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(20)).await;
            continue;
        };
        let Some(origin) = shared.session.origin_of(client) else { continue };
        let link = Link::new(shared.clone(), origin, places.clone().try_acquire_owned().ok());
        match link.place {
            Some(_) => drop(tokio::spawn(connection::serve(link, stream))),
            None => link.refuse_connection(&link.usual_host(), true, Fault::TooMany),
        }
    }
}
