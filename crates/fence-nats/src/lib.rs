//! What the daemon's export and `fencectl events --nats` share: the settings, the connection and
//! the subjects. The reader is here too; the publisher is the daemon's `export`.

#![forbid(unsafe_code)]

mod config;
mod connection;
mod fleet;

pub use config::NatsConfig;
pub use connection::{HOST_HEADER, connect, shown, token, until_lost};
pub use fleet::read_fleet;
