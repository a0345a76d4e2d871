//! `fencectl exec` on another machine. The command gets no input, and its output comes at its end.

use super::ExecArgs;
use crate::client::{Client, session_path};
use crate::commands::session_options::{duration, variables};
use anyhow::{Result, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use fence_model::{Conclusion, Encoding, ExecReply, ExecRequest};
use std::ffi::OsString;
use std::io::Write;

pub fn exec(args: ExecArgs, client: &Client) -> Result<i32> {
    ensure!(
        args.report.events.is_none(),
        "with --url, use `fencectl events ID --json` in place of --events"
    );
    args.timeout.as_deref().map(duration).transpose()?;
    let text = |word: OsString| {
        word.into_string().map_err(|word| anyhow!("with --url, {word:?} must be UTF-8"))
    };
    let request = ExecRequest {
        argv: args.command.into_iter().map(text).collect::<Result<_>>()?,
        cwd: args.cwd.map(|cwd| text(cwd.into())).transpose()?,
        env: variables(&args.env)?,
        timeout: args.timeout,
        user: args.user,
        encoding: Encoding::Base64,
        ..ExecRequest::default()
    };
    let reply: ExecReply = client.post(&format!("{}/exec", session_path(&args.id)), &request)?;
    std::io::stdout().write_all(&BASE64_STANDARD.decode(&reply.stdout)?)?;
    std::io::stderr().write_all(&BASE64_STANDARD.decode(&reply.stderr)?)?;
    if reply.stdout_omitted + reply.stderr_omitted > 0 {
        let omitted = reply.stdout_omitted + reply.stderr_omitted;
        eprintln!(
            "fence: the output was cut at its limit: {omitted} bytes are left out of its middle"
        );
    }
    let fails = args.report.fail_on_violation && reply.conclusion != Conclusion::Clean;
    Ok(if fails { reply.conclusion.exit_status() } else { reply.exit_code })
}
