//! Telling the eBPF programs what only a supervisor knows.

use bytemuck::Zeroable;
use fence_common::gateway::DIRECT;
use fence_common::maps::{Effect, Name};
use fence_common::message::{PRCTL_MESSAGE, SupervisorMessage, Topic};
use std::net::{IpAddr, SocketAddr};

/// Sends messages about the session with this key.
#[derive(Clone, Copy)]
pub struct Messenger(pub u64);

impl Messenger {
    /// This process's next child starts that call.
    pub fn call(self, number: u32, is_tool_call: bool) {
        let topic = if is_tool_call { Topic::TOOL_CALL } else { Topic::AGENT };
        self.send(&SupervisorMessage { topic, number, ..SupervisorMessage::zeroed() });
    }

    /// This process's next child moves files for that call, and runs no program.
    pub(crate) fn transfer(self, number: u32) {
        self.send(&SupervisorMessage { topic: Topic::TOOL_CALL, number, ..named("fence-files") });
    }

    /// This process's next child is a lasting shell, which that call has started.
    pub(crate) fn shell(self, number: u32) {
        self.send(&SupervisorMessage { topic: Topic::SHELL, number, ..named("") });
    }

    /// This process's next child stands for a line of the shell with this pid on the host.
    pub(crate) fn line(self, number: u32, shell: u32) {
        self.send(&SupervisorMessage { topic: Topic::LINE, number, errno: shell, ..named("") });
    }

    /// The next child of the spawner with this pid on the host is that tool call.
    pub(crate) fn spawn(self, number: u32, spawner: u32) {
        self.send(&SupervisorMessage { topic: Topic::SPAWN, number, errno: spawner, ..named("") });
    }

    /// `generation` is that of the policy which has decided it.
    pub fn lookup(self, name: &str, asker: SocketAddr, errno: i32, generation: u32) {
        let (number, errno, effect) = (asker.port().into(), errno as u32, Effect(generation));
        self.send(&SupervisorMessage {
            topic: Topic::LOOKUP,
            number,
            errno,
            effect,
            ..named(name)
        });
    }

    pub fn grant(self, name: &str, peer: SocketAddr, effect: Effect, seconds: u32) {
        let peer = peer.into();
        self.send(&SupervisorMessage {
            topic: Topic::GRANT,
            number: seconds,
            effect,
            peer,
            ..named(name)
        });
    }

    pub fn forget(self, peer: SocketAddr) {
        let (topic, peer) = (Topic::FORGET, peer.into());
        self.send(&SupervisorMessage { topic, peer, ..SupervisorMessage::zeroed() });
    }

    /// `None` takes the mark back.
    pub fn mark_direct(self, address: IpAddr, seconds: Option<u32>) {
        let (topic, number) = seconds.map_or((Topic::FORGET, 0), |it| (Topic::GRANT, it));
        let peer = SocketAddr::new(address, 0).into();
        self.send(&SupervisorMessage { topic, number, peer, padding: [DIRECT, 0], ..named("") });
    }

    /// From a gateway.
    pub fn accepted(self, client: SocketAddr) {
        let (number, peer) = (client.port().into(), client.into());
        self.send(&SupervisorMessage { topic: Topic::ACCEPTED, number, peer, ..named("") });
    }

    /// From a gateway, about that process.
    pub fn request(self, pid: u32, report: &str, generation: u32, is_refusal: bool) {
        let (effect, padding) = (Effect(generation), [is_refusal.into(), 0]);
        let mut message =
            SupervisorMessage { topic: Topic::REQUEST, number: pid, effect, padding, ..named("") };
        message.name.bytes[..8]
            .copy_from_slice(&(report.as_ptr().expose_provenance() as u64).to_ne_bytes());
        message.name.length = report.len() as u32;
        self.send(&message);
    }

    fn send(self, message: &SupervisorMessage) {
        // SAFETY: the kernel rejects the option. The programs read the message before it returns.
        unsafe { libc::syscall(libc::SYS_prctl, PRCTL_MESSAGE, message, self.0, 0, 0) };
    }
}

fn named(name: &str) -> SupervisorMessage {
    let mut message = SupervisorMessage::zeroed();
    let length = name.len().min(Name::CAPACITY - 1);
    message.name.bytes[..length].copy_from_slice(&name.as_bytes()[..length]);
    message.name.length = length as u32;
    message
}
