//! Asking container engines about a container, through Docker's API, which podman serves too.

use anyhow::{Context, Result, anyhow, ensure};
use fence_model::{Labels, escape};
use http_body_util::{BodyExt, Empty, Limited};
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use std::path::{Path, PathBuf};
use std::time::Duration;

const PATIENCE: Duration = Duration::from_secs(10);
const MAX_ANSWER_BYTES: usize = 16 << 20;

#[derive(Clone, Debug, Default)]
pub struct Container {
    pub id: String,
    pub name: String,
    pub image: String,
    pub labels: Labels,
}

pub struct Inspected {
    pub container: Container,
    /// Of its first process; 0 unless it runs.
    pub pid: u32,
    pub workdir: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Listed {
    id: String,
    names: Vec<String>,
    image: String,
    labels: Option<Labels>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Details {
    id: String,
    name: String,
    config: Settings,
    state: State,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Settings {
    image: String,
    labels: Option<Labels>,
    #[serde(default)]
    working_dir: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct State {
    pid: u32,
}

/// By the list, since Docker answers no inspection of a container while it starts that.
pub fn find(engines: &[PathBuf], id: &str) -> Result<Option<Container>> {
    let filter = escape(&serde_json::json!({"id": [id]}).to_string());
    ask_each(engines, |engine| {
        let listed: Option<Vec<Listed>> = get(engine, &format!("json?all=1&filters={filter}"))?;
        let listed = listed.context("it has no list of containers")?;
        Ok(listed.into_iter().find(|it| it.id == id).map(|Listed { id, names, image, labels }| {
            // The other names are those of links.
            let mut names = names.iter().map(|name| name.trim_start_matches('/'));
            let name = names.find(|name| !name.contains('/')).unwrap_or_default().into();
            Container { id, name, image, labels: labels.unwrap_or_default() }
        }))
    })
}

pub fn inspect(engines: &[PathBuf], name_or_id: &str) -> Result<Option<Inspected>> {
    let found = ask_each(engines, |engine| get(engine, &format!("{}/json", escape(name_or_id))))?;
    Ok(found.map(|Details { id, name, config, state }| {
        let (name, labels) =
            (name.trim_start_matches('/').into(), config.labels.unwrap_or_default());
        let container = Container { id, name, image: config.image, labels };
        Inspected { container, pid: state.pid, workdir: config.working_dir }
    }))
}

/// `None` only if every engine has said that it has no such container.
fn ask_each<T>(engines: &[PathBuf], ask: impl Fn(&Path) -> Result<Option<T>>) -> Result<Option<T>> {
    let mut outcome = Ok(None);
    for engine in engines {
        match ask(engine).with_context(|| format!("cannot ask the engine at {}", engine.display()))
        {
            Ok(None) => {}
            Ok(found) => return Ok(found),
            failed => outcome = outcome.and(failed),
        }
    }
    outcome
}

fn get<T: DeserializeOwned>(engine: &Path, below_containers: &str) -> Result<Option<T>> {
    let exchange = async {
        let stream = TokioIo::new(tokio::net::UnixStream::connect(engine).await?);
        let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
        tokio::spawn(connection);
        let request =
            Request::get(format!("/containers/{below_containers}")).header("host", "engine");
        let answer = sender.send_request(request.body(Empty::<bytes::Bytes>::new())?).await?;
        let status = answer.status();
        let body = Limited::new(answer.into_body(), MAX_ANSWER_BYTES).collect().await;
        let body = body.map_err(|error| anyhow!(error))?.to_bytes();
        if status == StatusCode::NOT_FOUND {
            return Ok(None);
        }
        ensure!(status.is_success(), "{status}: {:.300}", String::from_utf8_lossy(&body).trim());
        serde_json::from_slice(&body).map(Some).context("its answer is not that of Docker's API")
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let answer = runtime.block_on(async { tokio::time::timeout(PATIENCE, exchange).await });
    answer.map_err(|_| anyhow!("it has not answered for {} s", PATIENCE.as_secs()))?
}
