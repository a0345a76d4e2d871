//! The report and the live page, in headless Chromium.

#[path = "../support/mod.rs"]
mod support;

#[allow(dead_code)]
#[path = "../agents/pty.rs"]
mod pty;

mod access;
mod browser;
mod grants;
mod hostile;
mod in_place;
mod large;
mod live;
mod report;
