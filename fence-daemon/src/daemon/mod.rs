//! `fence-daemon`: putting the stages together, in the order in which each needs the last.

mod claim;
mod options;
mod running;
mod systemd;

pub use options::Options;

use crate::api::{self, Remote, Server};
use crate::export::Otlp;
use crate::journal::Journal;
use crate::kernel::{Kernel, Tracepoints};
use crate::memory;
use crate::metrics::Metrics;
use crate::pipeline::{Pipeline, RingReader};
use crate::sessions::{Cgroup, Registry, Site};
use anyhow::{Context, Result, ensure};
use claim::{SocketFile, StateFolder, Taken};
use clap::Parser;
use fence_model::socket_owner::SocketOwner;
use fence_model::text::printable;
use fence_policy::Shipped;
use fence_policy::host;
use running::{Running, Signals};
use rustix::process::{Resource, Rlimit};
use std::path::Path;
use std::sync::Arc;

/// For a bad config or a machine that lacks something. The unit does not restart on it.
const CANNOT_START: i32 = 78;
const FAILED: i32 = 1;
const MAX_LOG_BYTES: u64 = 1 << 20;

/// Runs the daemon and returns its exit status.
pub fn main() -> i32 {
    let options = Options::parse();
    let levels = env_logger::Env::default().default_filter_or("warn,fence_daemon=info");
    env_logger::Builder::from_env(levels).format_target(false).init();
    memory::limit_arenas();
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
    let runtime = match runtime {
        Ok(runtime) => runtime,
        Err(error) => return fail(&error.into(), FAILED),
    };
    let started = runtime
        .block_on(async { Signals::catch() })
        .and_then(|signals| Ok((start(options)?, signals)));
    let status = match started {
        Ok(((running, server, _state), signals)) => runtime
            .block_on(running.serve(server, signals))
            .map_or_else(|error| fail(&error, FAILED), |()| 0),
        Err(error) if error.is::<Taken>() => {
            fail(&error, fence_model::exit_status::ALREADY_RUNNING)
        }
        Err(error) => fail(&error, CANNOT_START),
    };
    // Commands that callers started may still be running, and are not waited for.
    runtime.shutdown_background();
    status
}

fn fail(error: &anyhow::Error, status: i32) -> i32 {
    let message = format!("{error:#}");
    eprintln!("fence-daemon: {}", message.lines().map(printable).collect::<Vec<_>>().join("\n"));
    status
}

fn start(options: Options) -> Result<(Running, Server, StateFolder)> {
    let config = options.settings()?;
    let is_root = rustix::process::geteuid().is_root();
    ensure!(is_root, "it must run as root, to load eBPF programs and make mounts; use sudo");
    let cgroup_root = Cgroup::root()?;
    fence_sandbox::confine::check_kernel()?;
    prepare_process();

    let state = StateFolder::claim(&config.state_dir)?;
    host::set_state_folder(&state.path);
    let (socket, unix) = SocketFile::claim(&config.socket, config.socket_group.as_deref())?;
    let config_file = options.config_file();
    socket.set_owner(
        (!options.on_demand).then(|| SocketOwner::new(config_file.as_deref(), &state.path)),
    );
    let bind = |address| {
        std::net::TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))
    };
    let tcp = config.listen.map(bind).transpose().with_context(|| config.places.of("listen"))?;
    let token = match api::load_or_create_token(config.token_path()) {
        // Nothing will ask for it, and the disk may be full.
        Err(_) if tcp.is_none() && config.token_file.is_none() => String::new(),
        token => token?,
    };
    let remote = Remote::open(&config, &token)?;
    let otlp = config
        .otlp
        .clone()
        .map(Otlp::new)
        .transpose()
        .with_context(|| config.places.of("otlp.ca_file"))?;
    let upstream_ca = config.upstream_ca.as_deref().map(std::path::absolute).transpose()?;
    let authorities = upstream_ca.as_deref().map(crate::gateway::read_authorities).transpose();
    authorities.with_context(|| config.places.of("upstream_ca"))?;
    let site = Site {
        upstream_ca,
        state_dir: state.path.clone(),
        instance: state.instance.clone(),
        socket: socket.0.clone(),
        secret_files: config.secret_files(options.config_file()),
        later_secrets: Default::default(),
        config_file,
        policy_dir: config.policy_dir.clone().into(),
        resolver: config.resolver,
        through_systemd: systemd::runs_us(),
    };

    let kernel = Arc::new(Kernel::open_with(
        &state.path,
        &state.instance,
        &cgroup_root.0,
        config.ring_size,
        config.bpf_lsm,
    )?);
    let metrics = Metrics::with_config(&config.metrics, config.page_url());
    metrics.describe_kernel(Tracepoints::of_this_kernel().as_str(), kernel.lsm().as_str());
    expect_known_rules(&metrics, &config.policy_dir);
    let journal = Journal::open(&state.path, config.store, metrics.clone());
    let first_seq = journal.last_seq();
    let (pipeline, reader) = Pipeline::new(kernel.clone(), journal.clone(), metrics.clone())?;
    let registry = Registry::new(
        site,
        cgroup_root,
        kernel.clone(),
        pipeline,
        journal.clone(),
        metrics.clone(),
    )?;
    registry.set_engines(&config);
    registry.recover();
    let rules = registry
        .prepare_rules(&config.attach, &config.policy_dir)
        .and_then(|it| registry.set_rules(it));
    if let Err(error) = rules {
        registry.leave_unstarted();
        journal.close();
        return Err(error);
    }
    read_rings(reader, registry.clone())?;
    kernel.attachments.answer_waiters()?;
    registry.remove_strays();
    registry.ask_about_untagged();
    registry.attach_matches();
    registry.thaw_left_frozen();
    memory::give_back();

    if options.on_demand {
        log_to(&state.path.join("daemon.log"))?;
        // What was logged until now went to a `fencectl` that has no use for it.
        journal.trouble().inspect(|why| log::warn!("{why}"));
    }
    log::info!("ready at {}", socket.0.display());
    if let Some(tcp) = &tcp {
        log::info!("listening on {}", tcp.local_addr()?);
        if config.tls.is_none() && !tcp.local_addr()?.ip().is_loopback() {
            log::warn!(
                "without [tls], a token that is sent to that address can be read on its way"
            );
        }
    }
    let sessions = Arc::new(registry.clone());
    let server = Server { journal, metrics, sessions, unix, tcp, token, activity: Arc::default() };
    Ok((
        Running {
            logger: kernel.logger()?,
            remote,
            otlp,
            options,
            config,
            kernel,
            registry,
            socket,
            first_seq,
        },
        server,
        state,
    ))
}

fn prepare_process() {
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o077));
    let most = rustix::process::getrlimit(Resource::Nofile).maximum;
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
}

/// So that even the first session's first violation shows in `increase()`.
fn expect_known_rules(metrics: &Metrics, policy_dir: &Path) {
    let shipped = [Shipped::DEFAULT.name, "strict"]
        .map(|name| Some((name.into(), fence_policy::shipped(name)?)));
    let files = std::fs::read_dir(policy_dir).into_iter().flatten().flatten().map(|it| it.path());
    let own = files.filter(|file| file.extension() == Some("toml".as_ref()) && file.is_file());
    let own = own.map(|file| host::load_policy(file.to_str()?).ok().map(|it| (it.name, it.policy)));
    for (name, policy) in shipped.into_iter().chain(own).flatten() {
        let ids = policy.denies.iter().map(|rule| &*rule.id);
        metrics.expect_rules(&name, fence_policy::builtin::DEFAULT_RULES.into_iter().chain(ids));
    }
}

/// A daemon that cannot read its rings is of no use, and the next one can take over.
fn read_rings(reader: RingReader, registry: Arc<Registry>) -> Result<()> {
    let read = move || match std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        reader.run(&registry)
    })) {
        Ok(Ok(())) => {}
        Ok(Err(error)) => std::process::exit(fail(&error, FAILED)),
        Err(_) => std::process::exit(FAILED),
    };
    std::thread::Builder::new().name("pipeline".into()).spawn(read)?;
    Ok(())
}

/// This also tells the `fencectl` that is reading our stderr that we are ready.
fn log_to(file: &Path) -> Result<()> {
    if file.metadata().is_ok_and(|found| found.len() > MAX_LOG_BYTES) {
        let _ = std::fs::remove_file(file);
    }
    let open = |path| std::fs::File::options().create(true).append(true).open(path);
    Ok(rustix::stdio::dup2_stderr(open(file).or_else(|_| open("/dev/null".as_ref()))?)?)
}
