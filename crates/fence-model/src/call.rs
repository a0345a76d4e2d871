//! Tool calls, and their answers.

use super::words::words;
use super::{CallTally, Conclusion, Event};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use utoipa::ToSchema;

words! {
    /// How a call's input and output are spelt in JSON.
    #[derive(Default)]
    Encoding {
        /// As text. Output that is not UTF-8 gets U+FFFD in its place.
        #[default]
        Text = 0 "text",
        /// As any bytes, exactly.
        Base64 = 1 "base64",
    }
}

/// So that a daemon of an earlier release takes a request that needs nothing new.
fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// One tool call. Give `argv` or `line`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ExecRequest {
    pub argv: Vec<String>,
    /// Run by a lasting bash, whose folder, variables and jobs carry over to its next line.
    #[serde(skip_serializing_if = "is_default")]
    pub line: Option<String>,
    /// With `line`: which lasting shell, if the session is to have several.
    #[serde(skip_serializing_if = "is_default")]
    pub shell: Option<String>,
    pub stdin: Option<String>,
    /// For a background call: its input comes through `PUT …/stdin`.
    #[serde(skip_serializing_if = "is_default")]
    pub open_stdin: bool,
    /// Where it starts; by default the work folder.
    pub cwd: Option<String>,
    pub env: BTreeMap<String, String>,
    /// A name or uid. Only a policy with `sudo` has users other than the session's.
    #[serde(skip_serializing_if = "is_default")]
    pub user: Option<String>,
    /// How long the command may take, such as `30s`. It then exits with 124.
    pub timeout: Option<String>,
    /// The command is a whole agent, so each shell that it starts is a command of its own.
    pub agent: bool,
    /// Of `stdin`, `stdout` and `stderr`.
    #[serde(skip_serializing_if = "is_default")]
    pub encoding: Encoding,
    /// The bytes to keep of each output, half from each end. By default 8 MiB; at most 32 MiB.
    #[serde(skip_serializing_if = "is_default")]
    pub max_output: Option<u32>,
    /// Leave fence's own lines out of `stderr`. They are in `notices` either way.
    #[serde(skip_serializing_if = "is_default")]
    pub plain_stderr: bool,
    /// For `exec`: kill the command if the client hangs up.
    #[serde(skip_serializing_if = "is_default")]
    pub tied: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct ExecReply {
    /// What its events have as their `call`.
    #[serde(default)]
    #[schema(required)]
    pub call: u32,
    pub exit_code: i32,
    pub stdout: String,
    /// The command's own and then, unless `plain_stderr` was set, the `notices`.
    pub stderr: String,
    /// fence's own lines, for the model: each refusal, and anything else that made the command fail.
    #[serde(default)]
    #[schema(required)]
    pub notices: Vec<String>,
    /// fence killed it, since its time or the session's ran out.
    #[serde(default)]
    #[schema(required)]
    pub timed_out: bool,
    #[serde(default)]
    #[schema(required)]
    pub cancelled: bool,
    /// Why the command never ran. The exit code is then 125, 126 or 127.
    #[serde(default)]
    #[schema(required)]
    pub start_error: Option<String>,
    pub violations: Vec<Event>,
    /// How many violations other calls and their background jobs made while this one ran.
    #[serde(default)]
    #[schema(required)]
    pub other_violations: u64,
    /// The output or the list of violations was cut at its limit.
    pub truncated: bool,
    /// How many bytes are left out of the middle of `stdout`.
    #[serde(default)]
    #[schema(required)]
    pub stdout_omitted: u64,
    #[serde(default)]
    #[schema(required)]
    pub stderr_omitted: u64,
    /// Some output was not UTF-8, and has U+FFFD in its place.
    #[serde(default)]
    #[schema(required)]
    pub invalid_utf8: bool,
    /// Events were lost meanwhile, so `violations` may lack some.
    pub inconclusive: bool,
    /// Of this call alone.
    #[serde(default)]
    #[schema(required)]
    pub conclusion: Conclusion,
}

impl ExecReply {
    /// Call it once `violations` is set.
    pub fn conclude(&mut self, tally: &CallTally) {
        self.inconclusive = tally.has_gaps();
        self.other_violations = tally.others();
        self.conclusion =
            tally.conclusion().max(Conclusion::of(self.violations.len() as u64, false));
    }

    /// The `notices`, as they are added to a command's stderr that ends with this byte.
    pub fn notices_after(&self, last: Option<&u8>) -> String {
        let is_mid_line = !self.notices.is_empty() && last.is_some_and(|last| *last != b'\n');
        let lines = self.notices.iter().map(|notice| format!("fence: {notice}\n"));
        is_mid_line.then(|| "\n".to_owned()).into_iter().chain(lines).collect()
    }
}

/// A background call.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(tag = "state", rename_all = "lowercase")]
pub enum CallState {
    Running {
        call: u32,
        /// Always null.
        exit_code: Option<i32>,
    },
    Ended(ExecReply),
}

impl CallState {
    pub fn running(call: u32) -> Self {
        Self::Running { call, exit_code: None }
    }
}

/// The numbers of a session's background calls, oldest first.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct CallList {
    pub running: Vec<u32>,
    /// Those whose results are still kept.
    pub ended: Vec<u32>,
}

/// A file or folder that has been put into a session.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Uploaded {
    /// What its events have as their `call`.
    pub call: u32,
    /// The size of the request's body.
    pub bytes: u64,
    /// Those that did not stop it, as in audit mode.
    pub violations: Vec<Event>,
    /// fence's own lines, such as on a change that could not be saved to the host.
    pub notices: Vec<String>,
    pub conclusion: Conclusion,
}
