//! `fencectl flush`: waiting until the record has left the machine.

use super::session_options::duration;
use super::table::write_json;
use crate::client::{Address, Client, is_unreachable, status_of};
use anyhow::Result;
use fence_model::ExportList;
use fence_model::text::{counted, printable};

/// The statuses for events that will never arrive, and for those that have yet to.
const INCOMPLETE: [Option<u16>; 2] = [Some(502), Some(503)];

#[derive(clap::Args)]
pub struct Args {
    /// Exit with 1 if they have not caught up after this long
    #[arg(long, value_name = "DURATION", default_value = "1m")]
    timeout: String,
    /// Print how far each export has got, as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args, daemon: &Address) -> Result<i32> {
    let route = format!("/v1/exports?wait={}ms", duration(&args.timeout)?.as_millis());
    let list: ExportList = match Client::at(daemon.clone()).get(&route) {
        Err(error) if is_unreachable(&error) || INCOMPLETE.contains(&status_of(&error)) => {
            eprintln!("fence: {}", printable(&format!("{error:#}")));
            return Ok(1);
        }
        answer => answer?,
    };
    if list.live_sessions > 0 {
        eprintln!(
            "fence: the exports have caught up, but {} may yet add to the record",
            counted(list.live_sessions, "live session")
        );
    }
    args.json.then(|| write_json(&list)).transpose().map(|_| 0)
}
