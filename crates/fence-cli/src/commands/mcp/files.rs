//! The tools that read, write and edit a session's files.

use super::{Server, Site, answer};
use crate::client::Route;
use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use fence_sandbox::excerpt::whole_characters;
use rmcp::handler::server::tool::schema_for_type;
use rmcp::handler::server::wrapper::Parameters;
use rmcp::model::CallToolResult;
use rmcp::{schemars, tool, tool_router};
use serde::{Deserialize, Serialize};
use std::io::Read;

const MAX_EDITED_BYTES: u64 = 64 << 20;

#[derive(Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
struct ReadCall {
    /// Absolute, or from the work folder.
    path: String,
    /// The byte to start at: the `next_offset` of the part before.
    offset: Option<u64>,
}

#[derive(Serialize, schemars::JsonSchema)]
struct ReadAnswer {
    content: String,
    /// This part is not UTF-8, so `content` is base64.
    base64: bool,
    /// Of the whole file, in bytes.
    size: u64,
    /// Where the next part starts, if there is one.
    next_offset: Option<u64>,
}

#[derive(Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
struct WriteCall {
    /// Absolute, or from the work folder.
    path: String,
    content: String,
    /// `content` is base64.
    base64: Option<bool>,
}

#[derive(Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
struct EditCall {
    /// Absolute, or from the work folder.
    path: String,
    /// The exact text to replace.
    old: String,
    new: String,
    /// Replace every match. Otherwise there must be exactly one.
    all: Option<bool>,
}

#[derive(Serialize, schemars::JsonSchema)]
struct WriteAnswer {
    /// The file's size now.
    bytes: u64,
    /// The sandbox's own lines, such as on a rule that it only recorded.
    notices: Vec<String>,
}

#[tool_router(router = file_tools, vis = "pub(super)")]
impl Server {
    #[tool(
        description = "Read a file in the sandbox. A long one comes in parts.",
        annotations(read_only_hint = true),
        output_schema = schema_for_type::<ReadAnswer>()
    )]
    async fn read_file(&self, Parameters(call): Parameters<ReadCall>) -> CallToolResult {
        self.block_on(move |site| site.read(&call)).await
    }

    #[tool(
        description = "Write a whole file in the sandbox, and make the folders above it.",
        output_schema = schema_for_type::<WriteAnswer>()
    )]
    async fn write_file(&self, Parameters(call): Parameters<WriteCall>) -> CallToolResult {
        self.block_on(move |site| match call.base64 {
            Some(true) => {
                let content = BASE64_STANDARD.decode(call.content.replace(['\r', '\n'], ""));
                site.write(&call.path, &content.context("`content` is not base64")?)
            }
            _ => site.write(&call.path, call.content.as_bytes()),
        })
        .await
    }

    #[tool(
        description = "Replace a piece of text in a file in the sandbox.",
        output_schema = schema_for_type::<WriteAnswer>()
    )]
    async fn edit_file(&self, Parameters(call): Parameters<EditCall>) -> CallToolResult {
        self.block_on(move |site| site.edit(&call)).await
    }
}

impl Server {
    async fn block_on(
        &self,
        work: impl FnOnce(&Site) -> Result<CallToolResult> + Send + 'static,
    ) -> CallToolResult {
        let site = self.0.clone();
        let done = tokio::task::spawn_blocking(move || {
            let _turn = site.file_turn.lock();
            work(&site)
        });
        done.await.map_err(Into::into).flatten().unwrap_or_else(answer::failure)
    }
}

impl Site {
    /// Some bytes of a file, and its whole size.
    fn fetch(&self, path: &str, offset: u64, length: u64) -> Result<(Vec<u8>, u64)> {
        let route = Route::file(&self.session.id, path).with("offset", Some(offset));
        let mut download = self.client.download(&route.with("length", Some(length)))?;
        let mut bytes = Vec::new();
        download.read_to_end(&mut bytes).with_context(|| format!("cannot read {path}"))?;
        let size = download.header("fence-size").and_then(|size| size.parse().ok());
        Ok((bytes, size.context("the daemon gave no size")?))
    }

    fn read(&self, call: &ReadCall) -> Result<CallToolResult> {
        let offset = call.offset.unwrap_or(0);
        let (bytes, size) = self.fetch(&call.path, offset, self.max_answer as u64)?;
        let part_of = |length: usize| {
            let has_more = |part: &[u8]| offset.saturating_add(part.len() as u64) < size;
            let part = &bytes[..length];
            let part = if has_more(part) { whole_characters(part) } else { part };
            let text = str::from_utf8(part).ok().filter(|text| !text.contains('\0'));
            ReadAnswer {
                base64: text.is_none(),
                content: text.map_or_else(|| BASE64_STANDARD.encode(part), Into::into),
                next_offset: has_more(part).then(|| offset + part.len() as u64),
                size,
            }
        };
        let lengths = std::iter::successors(Some(bytes.len()), |length| Some(length * 9 / 10));
        let part = lengths.map(part_of).find(|part| answer::size(part) <= self.max_answer);
        let part = part.context("no part of it fits an answer")?;
        let mut text = part.content.clone();
        text.extend(part.base64.then_some("\n[fence: this is not text, so it is shown as base64]"));
        text.extend(
            part.next_offset
                .map(|next| format!("\n[fence: of {size} bytes; go on at offset {next}]")),
        );
        Ok(answer::success(text, &part))
    }

    fn write(&self, path: &str, content: &[u8]) -> Result<CallToolResult> {
        const MAX_NOTICES: usize = 3;
        let route = Route::file(&self.session.id, path);
        let mut done = self.client.upload(&route, |out| Ok(out.write_all(content)?))?;
        done.notices.truncate(MAX_NOTICES);
        let mut text = format!("wrote {} bytes", done.bytes);
        text.extend(done.notices.iter().map(|notice| format!("\nfence: {notice}")));
        Ok(answer::success(text, &WriteAnswer { bytes: done.bytes, notices: done.notices }))
    }

    fn edit(&self, EditCall { path, old, new, all }: &EditCall) -> Result<CallToolResult> {
        ensure!(!old.is_empty(), "`old` is empty");
        let (bytes, size) = self.fetch(path, 0, MAX_EDITED_BYTES)?;
        ensure!(size <= MAX_EDITED_BYTES, "{path} is over {} MiB", MAX_EDITED_BYTES >> 20);
        let text = String::from_utf8(bytes).ok().with_context(|| format!("{path} is not UTF-8"))?;
        // A model writes its line ends as LF, whatever the file has.
        let is_dos = text.contains("\r\n")
            && !old.contains('\r')
            && !text.replace("\r\n", "").contains('\n');
        let [old, new] = [old, new].map(|part| match is_dos {
            true => part.replace("\r\n", "\n").replace('\n', "\r\n"),
            false => part.clone(),
        });
        let count = text.matches(&old).count();
        ensure!(count > 0, "{path} does not hold `old`");
        ensure!(
            count == 1 || *all == Some(true),
            "{path} holds `old` {count} times; give more of it, or set `all`"
        );
        self.write(path, text.replace(&old, &new).as_bytes())
    }
}
