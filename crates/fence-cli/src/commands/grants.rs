//! `fencectl allow`, `revoke` and `grants`.

use super::session_options::{anchored, anchored_peer, ensure_anchored};
use super::table::{Table, date_and_time, span, write_json};
use crate::client::{Address, session_path};
use crate::launch;
use anyhow::Result;
use fence_model::text::printable;
use fence_model::{Grant, GrantEnd, GrantList, NewGrant, Reach, State, Time};
use std::io::{self, Write};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("what").required(true).multiple(true))]
pub struct Args {
    /// The session's id or name
    id: String,
    /// Connecting to this host, address or unix:PATH
    #[arg(long, value_name = "HOST[:PORT]", group = "what")]
    connect: Vec<String>,
    /// Listening on this address
    #[arg(long, value_name = "ADDRESS[:PORT]", group = "what")]
    listen: Vec<String>,
    /// Reading this path
    #[arg(long, value_name = "PATH", group = "what")]
    read: Vec<String>,
    /// Writing this path
    #[arg(long, value_name = "PATH", group = "what")]
    write: Vec<String>,
    /// These requests, to a host that has a secret or an `http` rule
    #[arg(long, value_name = "METHOD HOST/PATH", group = "what")]
    http: Vec<String>,
    /// Only for this long, such as 10m [default: until the session ends]
    #[arg(long = "for", value_name = "DURATION")]
    duration: Option<String>,
    /// Print the change as JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct RevokeArgs {
    #[command(flatten)]
    change: Args,
    /// Every peer but the session itself, and listening for other machines
    #[arg(long, group = "what")]
    network: bool,
    /// Undo the grant or revoke that has this number in `grants`
    #[arg(long, value_name = "N", group = "what")]
    #[arg(conflicts_with_all = ["connect", "listen", "read", "write", "http", "network", "duration"])]
    grant: Option<u32>,
}

#[derive(clap::Args)]
pub struct ListArgs {
    /// The session's id or name
    id: String,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

impl Args {
    fn request(&self, daemon: &Address) -> Result<NewGrant> {
        if let Address::Remote(_) = daemon {
            ensure_anchored(self.read.iter().chain(&self.write))?;
        }
        let paths =
            |entries: &[String]| entries.iter().map(|it| anchored(it)).collect::<Result<_>>();
        Ok(NewGrant {
            connect: self.connect.iter().map(|it| anchored_peer(it)).collect::<Result<_>>()?,
            listen: self.listen.clone(),
            http: self.http.clone(),
            read: paths(&self.read)?,
            write: paths(&self.write)?,
            duration: self.duration.clone(),
            ..NewGrant::default()
        })
    }

    fn tell(&self, grant: &Grant) -> Result<i32> {
        if self.json {
            write_json(grant)?;
        } else {
            writeln!(io::stdout(), "{}", printable(&sentence(grant)))?;
        }
        grant.notes.iter().for_each(|note| eprintln!("fence: {}", printable(note)));
        Ok(0)
    }
}

fn route(id: &str) -> String {
    format!("{}/grants", session_path(id))
}

pub fn allow(args: Args, daemon: &Address) -> Result<i32> {
    let request = args.request(daemon)?;
    args.tell(&launch::reach(daemon)?.post(&route(&args.id), &request)?)
}

pub fn revoke(RevokeArgs { change, network, grant }: RevokeArgs, daemon: &Address) -> Result<i32> {
    let request = NewGrant { revoke: true, network, ..change.request(daemon)? };
    let (client, route) = (launch::reach(daemon)?, route(&change.id));
    change.tell(&match grant {
        Some(number) => client.delete(&format!("{route}/{number}"))?,
        None => client.post(&route, &request)?,
    })
}

fn sentence(grant: &Grant) -> String {
    let (number, subject) = (grant.grant, grant.subject());
    let (noun, verb) = if grant.revoke { ("revoke", "revoked") } else { ("grant", "allowed") };
    if let Some(end) = grant.end {
        let when = if end == GrantEnd::Withdrawn { "is" } else { "had already ended; it was" };
        return format!("#{number}, the {noun} of {subject}, {when} {end}");
    }
    let lasts = match grant.until {
        Some(until) => format!("for {}", span((until.0 - grant.made.0) as f64 / 1e6)),
        None => "until the session ends".into(),
    };
    let reach = match grant.reaches {
        Reach::Running => "it holds at once, for running processes too",
        Reach::Later => "its paths hold for later calls",
    };
    format!("{verb} #{number}: {subject}, {lasts}; {reach}")
}

pub fn list(args: ListArgs, daemon: &Address) -> Result<i32> {
    let client = launch::reach(daemon)?;
    let session = client.session(&args.id)?;
    let GrantList { grants } = client.get(&route(&session.id))?;
    if args.json {
        return write_json(&grants).map(|()| 0);
    }
    let mut table = Table::default();
    table.row(["#", "CHANGE", "BY", "MADE (UTC)", "UNTIL", "STATE", "REACHES", "WHAT"]);
    for grant in &grants {
        let left = |until: Time| span((until.0 - Time::now().0) as f64 / 1e6);
        table.row([
            grant.grant.to_string(),
            if grant.revoke { "revoke" } else { "allow" }.into(),
            grant.by.clone(),
            date_and_time(grant.made),
            grant.until.map_or("the end".into(), date_and_time),
            match (grant.end, grant.until) {
                (Some(end), _) => end.to_string(),
                _ if session.state == State::Ended => "ended".into(),
                (_, Some(until)) => format!("{} left", left(until)),
                _ => "in force".into(),
            },
            grant.reaches.to_string(),
            grant.subject(),
        ]);
    }
    let mut out = io::BufWriter::new(io::stdout().lock());
    table.write(&mut out)?;
    out.flush()?;
    Ok(0)
}
