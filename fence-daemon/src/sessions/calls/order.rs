//! Checking a request for a call, and spelling its answer as it asks.

use crate::service::Refusal;
use crate::sessions::{invalid, request};
use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use fence_model::{Encoding, ExecReply, ExecRequest};
use fence_sandbox::capture;
use fence_sandbox::excerpt::Excerpt;
use fence_sandbox::protocol::{Call, Work};
use fence_sandbox::spool::END_BYTES;
use serde::{Deserialize, Serialize};

const OUTPUT_BYTES: u32 = 8 << 20;
const MAX_OUTPUT_BYTES: u32 = 2 * END_BYTES as u32;
/// What the kernel takes as one argument.
const MAX_LINE_BYTES: usize = 128 << 10;
const MAIN_SHELL: &str = "main";

pub struct Order {
    pub call: Call,
    pub input: Vec<u8>,
    pub style: Style,
}

#[derive(Serialize, Deserialize)]
pub struct Style {
    /// The bytes to keep of each output.
    pub limit: usize,
    encoding: Encoding,
    plain_stderr: bool,
}

impl Order {
    pub fn of(request: ExecRequest) -> Result<Self, Refusal> {
        Self::check(request).map_err(invalid)
    }

    fn check(request: ExecRequest) -> Result<Self> {
        let ExecRequest { argv, line, shell, encoding, plain_stderr, agent, .. } = request;
        let mut words = argv.iter().chain(&line).chain(&request.cwd);
        ensure!(
            !words.any(|word| word.contains('\0')),
            "`argv`, `line` and `cwd` can hold no zero byte"
        );
        let work = match (line, shell) {
            (None, Some(_)) => bail!("`shell` goes with `line`"),
            (None, None) if argv.is_empty() => {
                bail!("`argv` must name a program, or give a `line`")
            }
            (None, None) => Work::Program,
            (Some(_), _) if !argv.is_empty() || agent => bail!("`line` takes no `argv` or `agent`"),
            (Some(line), shell) => {
                let shell = shell.unwrap_or(MAIN_SHELL.into());
                request::check_name("the shell's name", &shell)?;
                let why =
                    "a line must be under 128 KiB; write a longer one to a file, and source that";
                ensure!(line.len() < MAX_LINE_BYTES, why);
                Work::Line { shell, line }
            }
        };
        request::check_variables(&request.env)?;
        request.user.iter().try_for_each(|user| request::check_name("`user`", user))?;
        let limit = request.max_output.unwrap_or(OUTPUT_BYTES);
        ensure!(limit <= MAX_OUTPUT_BYTES, "`max_output` is at most {MAX_OUTPUT_BYTES}");
        let stdin = request.stdin.unwrap_or_default();
        let input = match encoding {
            Encoding::Text => stdin.into_bytes(),
            // `base64` breaks its lines.
            Encoding::Base64 => BASE64_STANDARD
                .decode(stdin.replace(['\r', '\n'], ""))
                .context("`stdin` is not base64")?,
        };
        let call = Call {
            timeout: request::timeout(request.timeout.as_deref())?,
            argv: argv.into_iter().map(Into::into).collect(),
            cwd: request.cwd.map(Into::into),
            env: request.env.into_iter().map(|(name, value)| (name.into(), value.into())).collect(),
            tool_call: !agent,
            takes_outcome: true,
            user: request.user,
            work,
            ..Call::default()
        };
        Ok(Self { call, input, style: Style { limit: limit as usize, encoding, plain_stderr } })
    }
}

impl Style {
    /// Gives an answer its output.
    pub fn complete(&self, mut reply: ExecReply, outputs: [Excerpt; 2]) -> ExecReply {
        let notices = |reply: &ExecReply, stderr: &[u8]| match self.plain_stderr {
            true => String::new(),
            false => reply.notices_after(stderr.last()),
        };
        if self.encoding == Encoding::Text {
            capture::add_text(&mut reply, outputs);
            let lines = notices(&reply, reply.stderr.as_bytes());
            reply.stderr += &lines;
            return reply;
        }
        [reply.stdout_omitted, reply.stderr_omitted] = outputs.each_ref().map(Excerpt::omitted);
        reply.truncated |= reply.stdout_omitted + reply.stderr_omitted > 0;
        let [stdout, mut stderr] = outputs.map(Excerpt::into_bytes);
        stderr.extend(notices(&reply, &stderr).into_bytes());
        [reply.stdout, reply.stderr] = [stdout, stderr].map(|bytes| BASE64_STANDARD.encode(bytes));
        reply
    }
}
