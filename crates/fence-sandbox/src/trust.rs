//! Having a session's programs trust its gateway's CA, besides all that they trusted before.

use crate::confine::user::as_user;
use crate::spec::Spec;
use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::fs::OFlags;
use sha1::{Digest, Sha1};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

/// Debian's, Red Hat's, SUSE's and Alpine's.
pub const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
/// Each names a file of roots for programs that do not read the system's, or not where it is.
const VARIABLES: [&str; 6] = [
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
    "AWS_CA_BUNDLE",
    "DENO_CERT",
];
/// These would beat the ones above, so they are replaced too if they are set.
const IF_SET: [&str; 7] = [
    "GIT_SSL_CAINFO",
    "CARGO_HTTP_CAINFO",
    "PIP_CERT",
    "npm_config_cafile",
    "NPM_CONFIG_CAFILE",
    "CODEX_CA_CERTIFICATE",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
];
const MAX_BUNDLE_BYTES: u64 = 8 << 20;
const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
const END: &str = "-----END CERTIFICATE-----";
const JAVAS: &str = "roots.jks";

fn folder(spec: &Spec) -> PathBuf {
    Path::new(spec.bound.own_temp()).join(".fence-trust")
}

/// Each variable, with the name of its file. One that the caller has set gets a file of its own.
fn files(spec: &Spec) -> impl Iterator<Item = (&'static str, String)> {
    let own = |name: &str| spec.env.contains_key(name).then(|| format!("{name}.pem"));
    let always =
        VARIABLES.into_iter().map(move |name| (name, own(name).unwrap_or("roots.pem".into())));
    always.chain(IF_SET.into_iter().filter_map(move |name| Some((name, own(name)?))))
}

/// The Base64 of each. Nothing else of the file is copied, and one that cannot be read has none.
fn certificates(path: &str) -> Vec<String> {
    let mut text = Vec::new();
    let file =
        std::fs::File::options().read(true).custom_flags(OFlags::NONBLOCK.bits() as i32).open(path);
    let _ = file.and_then(|file| file.take(MAX_BUNDLE_BYTES).read_to_end(&mut text));
    blocks(&String::from_utf8_lossy(&text))
}

fn blocks(text: &str) -> Vec<String> {
    text.split(BEGIN)
        .skip(1)
        .filter_map(|rest| Some(rest.split_once(END)?.0.trim().into()))
        .collect()
}

fn pem(certificates: &[String]) -> String {
    certificates.iter().flat_map(|it| [BEGIN, "\n", it, "\n", END, "\n"]).collect()
}

/// A JKS key store, with the password that a JDK's own has.
fn java_store(certificates: &[String]) -> Vec<u8> {
    const TRUSTED: u32 = 2;
    let der = |it: &String| BASE64_STANDARD.decode(String::from_iter(it.split_whitespace())).ok();
    let all = Vec::from_iter(certificates.iter().filter_map(der));
    let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
    let mut store = [0xfeed_feed, 2, all.len() as u32].map(u32::to_be_bytes).concat();
    for (number, der) in all.iter().enumerate() {
        let (alias, length) = (text(&number.to_string()), (der.len() as u32).to_be_bytes());
        store.extend(
            [&TRUSTED.to_be_bytes()[..], &alias, &[0; 8], &text("X.509"), &length, der].concat(),
        );
    }
    let password = Vec::from_iter("changeit".encode_utf16().flat_map(u16::to_be_bytes));
    store.extend(Sha1::digest([&password, &b"Mighty Aphrodite"[..], &store].concat()));
    store
}

/// In the session's mounts, where the system's bundle has the CA already.
pub fn install(spec: &Spec) -> Result<()> {
    let Some(own) = &spec.gateway_ca else { return Ok(()) };
    let write = || {
        let (folder, own) = (folder(spec), blocks(own));
        let with_own = |mut all: Vec<String>| {
            all.retain(|it| !own.contains(it));
            [own.clone(), all].concat()
        };
        let system = SYSTEM_BUNDLES.into_iter().map(certificates).find(|it| !it.is_empty());
        let system = with_own(system.unwrap_or_default());
        std::fs::create_dir_all(&folder)?;
        std::fs::write(folder.join(JAVAS), java_store(&system))?;
        std::fs::write(folder.join("roots.pem"), pem(&system))?;
        for (name, file) in files(spec) {
            if let Some(path) = spec.env.get(name) {
                let theirs = Some(certificates(path)).filter(|it| !it.is_empty());
                std::fs::write(folder.join(file), pem(&theirs.map_or(system.clone(), with_own)))?;
            }
        }
        Ok(())
    };
    as_user(&spec.account, write).context("cannot give the session its gateway's certificate")
}

pub fn add_variables(spec: &Spec, env: &mut BTreeMap<OsString, OsString>) {
    if spec.gateway_ca.is_none() {
        return;
    }
    let folder = folder(spec);
    env.extend(files(spec).map(|(name, file)| (name.into(), folder.join(file).into())));
    // The last of two counts, so a store that the caller has named stays.
    let mut options = OsString::from("-Djavax.net.ssl.trustStore=");
    options.push(folder.join(JAVAS));
    let theirs = env.entry("JAVA_TOOL_OPTIONS".into()).or_default();
    options.extend([" ".as_ref(), theirs.as_os_str()]);
    *theirs = options;
}
