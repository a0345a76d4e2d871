//! What a troubled session does, until its standard input ends. A copy of xtask runs it.

use anyhow::Result;
use clap::ValueEnum;
use std::ffi::CString;
use std::io::Read;
use std::net::UdpSocket;
use std::process::Command;

/// Below the work folder, where the benchmark mounts a file system that never answers.
pub const HUNG_MOUNT: &str = "hung";
/// The session's lookups are answered here.
const NAME_SERVER: &str = "127.70.69.78:53";
const FLOODERS: usize = 3;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Trouble {
    Nothing,
    Refusals,
    Opens,
    Execs,
    Lookups,
    DeepPaths,
    HungMount,
    /// The benchmark itself is the clients, and the session only gives them something to ask for.
    StalledClients,
}

impl Trouble {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Nothing => "an idle session",
            Self::Refusals => "a flood of refused opens",
            Self::Opens => "a flood of opens",
            Self::Execs => "a flood of execs",
            Self::Lookups => "a flood of lookups",
            Self::DeepPaths => "calls on paths of 600 folders",
            Self::HungMount => "a hung mount",
            Self::StalledClients => "500 stalled clients",
        }
    }

    pub fn make(self) -> Result<()> {
        let key = CString::new(format!("{}/.ssh/key", std::env::var("HOME")?))?;
        let act: Box<dyn Fn(u64) + Send + Sync> = match self {
            Self::Nothing => Box::new(|_| std::thread::park()),
            Self::Refusals => Box::new(move |_| open(&key)),
            Self::Opens => Box::new(|_| open(c"/etc/passwd")),
            Self::Execs => Box::new(|_| drop(Command::new("true").status())),
            Self::Lookups => Box::new(|number| drop(look_up(number))),
            Self::DeepPaths => {
                let deep = ["d"; 600].join("/");
                std::fs::create_dir_all(format!("/tmp/{deep}"))?;
                std::os::unix::fs::symlink(deep, "/tmp/deep")?;
                Box::new(|number| drop(std::fs::create_dir(format!("/tmp/deep/{}", number % 100))))
            }
            Self::HungMount => Box::new(|number| {
                let path = format!("{HUNG_MOUNT}/{number}");
                drop(Command::new("timeout").args(["0.1", "cat", &path]).status())
            }),
            Self::StalledClients => {
                (0..20_000).for_each(|n| drop(std::fs::File::open(format!("{n:0200}"))));
                Box::new(|_| std::thread::park())
            }
        };
        let act: &'static _ = Box::leak(act);
        for _ in 0..FLOODERS {
            std::thread::spawn(move || (0..u64::MAX).for_each(act));
        }
        println!("started");
        Ok(std::io::stdin().read_to_end(&mut Vec::new()).map(drop)?)
    }
}

/// Calls libc directly: xtask is built without optimisation.
fn open(path: &std::ffi::CStr) {
    // SAFETY: `path` ends in a zero byte, and the descriptor is no one else's.
    unsafe {
        let descriptor = libc::open(path.as_ptr(), libc::O_RDONLY);
        if descriptor >= 0 {
            libc::close(descriptor);
        }
    }
}

/// A name that the policy does not allow, from a new port.
fn look_up(number: u64) -> std::io::Result<()> {
    let label = format!("{number:020}");
    let header = [0, 1, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0, label.len() as u8];
    let question = [&header, label.as_bytes(), b"\x04test\0\0\x01\0\x01"].concat();
    let socket = UdpSocket::bind("0.0.0.0:0")?;
    socket.set_read_timeout(Some(std::time::Duration::from_secs(1)))?;
    socket.connect(NAME_SERVER)?;
    socket.send(&question)?;
    socket.recv(&mut [0; 512]).map(drop)
}
