//! `fencectl cp`: files and folders into and out of a session.

mod archive;
mod destination;

use crate::client::{self, Address, Client, Download, Route};
use crate::launch;
use anyhow::{Context, Result, bail};
use archive::{Tee, each_entry, pack};
use destination::Destination;
use fence_model::text::{counted, printable};
use fence_policy::host::{input_folder, open_to_read};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

#[derive(clap::Args)]
pub struct Args {
    /// A path here, `ID:PATH` in a session, or `-` for stdin. `FOLDER/.` is a folder's content
    from: String,
    /// The same, or `-` for stdout. If it is a folder already, the copy goes inside
    to: String,
    /// Act in the session as this user, if its policy has `sudo`
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
}

struct Session<'a> {
    client: Client,
    id: &'a str,
    user: Option<&'a str>,
}

pub fn run(args: Args, daemon: &Address) -> Result<i32> {
    let session =
        |id| anyhow::Ok(Session { client: launch::reach(daemon)?, id, user: args.user.as_deref() });
    let copied = match (in_session(&args.from), in_session(&args.to)) {
        (None, Some((id, path))) => session(id)?.copy_in(&args.from, path),
        (Some((id, path)), None) => session(id)?.copy_out(path, &args.to),
        _ => bail!("give one side as ID:PATH, and the other as a path here; `./a:b` is one here"),
    };
    match copied {
        Err(error) if !client::violations_of(&error).is_empty() => {
            error.to_string().lines().for_each(|line| eprintln!("fence: {}", printable(line)));
            Ok(1)
        }
        copied => copied.map(|()| 0),
    }
}

fn in_session(place: &str) -> Option<(&str, &str)> {
    let is_id = |(id, _): &(&str, _)| !id.is_empty() && !id.starts_with(['/', '.']);
    place
        .split_once(':')
        .filter(is_id)
        .map(|(id, path)| (id, if path.is_empty() { "." } else { path }))
}

/// What a copy is called inside a folder. `None` if only its content is meant.
fn own_name(path: &str) -> Option<&str> {
    let name = path.trim_end_matches('/').rsplit('/').next();
    name.filter(|name| !matches!(*name, "" | "." | ".." | "~"))
}

impl Session<'_> {
    fn file(&self, path: &str) -> Route {
        Route::file(self.id, path).with("user", self.user)
    }

    fn folder(&self, path: &str) -> Route {
        Route::folder(self.id, path).with("user", self.user)
    }

    /// An upload that names a folder's `.` opens nothing, so asking is never a violation.
    fn is_folder(&self, path: &str) -> bool {
        let probe = self.client.upload(&self.file(&format!("{path}/.")), |_| Ok(()));
        probe.is_err_and(|error| client::errno_of(&error) == Some("EISDIR"))
    }

    fn copy_in(&self, from: &str, to: &str) -> Result<()> {
        let cannot = || format!("cannot read {from} on this side");
        let inside = own_name(from).map_or(to.to_owned(), |name| format!("{to}/{name}"));
        let send = |route: Route, source: &mut dyn Read| {
            self.client.upload(&route, |out| io::copy(source, out).map(drop).with_context(cannot))
        };
        let uploaded = if from == "-" {
            send(self.file(to), &mut io::stdin().lock())?
        } else if Path::new(from).is_dir() {
            let top = input_folder(from.as_ref()).with_context(cannot)?;
            let to = if inside != to && self.is_folder(to) { &inside } else { to };
            self.client.upload(&self.folder(to), |out| pack(&top, out))?
        } else {
            let mut file = open_to_read(from.as_ref()).with_context(cannot)?.file;
            let about = file.metadata()?;
            let mode = about.is_file().then(|| format!("{:o}", about.mode() & 0o777));
            let to = if to.ends_with('/') || self.is_folder(to) { &inside } else { to };
            send(self.file(to).with("mode", mode), &mut file)?
        };
        uploaded.notices.iter().for_each(|notice| eprintln!("fence: {}", printable(notice)));
        Ok(())
    }

    fn copy_out(&self, from: &str, to: &str) -> Result<()> {
        let (mut download, is_folder) = match self.client.download(&self.file(from)) {
            Err(error) if client::errno_of(&error) == Some("EISDIR") => {
                (self.client.download(&self.folder(from))?, true)
            }
            download => (download?, false),
        };
        tell_omitted(&download);
        if to == "-" {
            let out = &mut io::stdout().lock();
            return match is_folder {
                true => each_entry(Tee(download, out), |_| Ok(())),
                false => Ok(io::copy(&mut download, out).map(drop)?),
            };
        }
        let goes_inside = Path::new(to).is_dir() || (to.ends_with('/') && !is_folder);
        let target =
            own_name(from).filter(|_| goes_inside).map_or(to.into(), |it| Path::new(to).join(it));
        let is_content = goes_inside && own_name(from).is_none();
        let (folder, name) = match target.file_name().filter(|_| !is_content) {
            Some(name) => (Path::new(".").join(target.with_file_name("")), Path::new(name)),
            None => (target.clone(), Path::new("")),
        };
        let write = || {
            let top = Destination::open(&folder)?;
            if !is_folder {
                let mode =
                    download.header("fence-mode").and_then(|it| u32::from_str_radix(it, 8).ok());
                return top.write(name, &mut download, mode.unwrap_or(0o644), None);
            }
            top.make_folder(name, 0o755)?;
            each_entry(download, |entry| top.unpack(name, entry))
        };
        write().with_context(|| format!("cannot copy to {}", target.display()))
    }
}

fn tell_omitted(download: &Download) {
    let count = download.header("fence-omitted").and_then(|it| it.parse().ok()).unwrap_or(0);
    let names = download.header("fence-omitted-names").unwrap_or_default().replace(',', ", ");
    if count > 0 {
        let names = percent_encoding::percent_decode_str(&names).decode_utf8_lossy();
        let count = counted(count, "path");
        eprintln!(
            "fence: left out {count} that the session may not read or copy: {}",
            printable(&names)
        );
    }
}
