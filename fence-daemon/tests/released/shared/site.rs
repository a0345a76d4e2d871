//! The folders that fixtures name. Each test has its own, at the same path.

use super::release::Release;
use crate::service::isolate_mounts;
use crate::support::{Fence, Mock, Resolver, User, finish};
use rustix::mount::{UnmountFlags, mount_bind, unmount};
use std::ops::Deref;
use tempfile::{Builder, TempDir};

/// A [`Fence`] in `/var/tmp/fence-fixture`, with a copy of a release's fixtures in `files` there.
pub struct Site {
    fence: Fence,
    pub resolver: Resolver,
    /// The policies let sessions reach the first, as `api.example.test`, and not the second.
    pub servers: [Mock; 2],
    _folder: PrivateVarTmp,
}

impl Site {
    pub fn new(release: &Release) -> Self {
        let folder = PrivateVarTmp::mount();
        let root = Builder::new().prefix("fence-fixture").rand_bytes(0).tempdir_in("/var/tmp");
        let mut fence = Fence::in_folder(root.unwrap());
        // A test knows its own processes by their state folder, so that path must differ.
        fence.state = fence.mkdir(&format!("{}/{}", fence.root, folder.name()));
        fence.work = fence.mkdir(&format!("{}/project", fence.root));
        fence.set_user(User::Nobody);
        let site = Self {
            fence,
            resolver: Resolver::start_at("127.0.0.1:5353", &[("api.example.test", "127.0.0.1")]),
            servers: ["127.0.0.1:8001", "127.0.0.1:8002"].map(Mock::tcp),
            _folder: folder,
        };
        site.tool(&["cp", "-r", &release.path("."), &site.file("")]);
        site.tool(&["chmod", "-R", "a+rX", &site.file("")]);
        site.write("~/.bash_history", "a made-up secret\n");
        site.write("~/plans/launch", "a made-up plan\n");
        site
    }

    /// The path of a fixture's copy.
    pub fn file(&self, name: &str) -> String {
        format!("{}/files/{name}", self.root)
    }

    /// Starts the daemon with these further settings. The fixtures only get older, so it keeps all.
    #[track_caller]
    pub fn serve(&self, settings: &str) {
        let config = format!("{settings}\nstore.max_age = '200y'");
        let config = self.write(&self.fresh("config", "toml"), config);
        self.start_daemon(&["--config", &config, "--resolver", &self.resolver.address]);
    }

    /// Runs a program that must succeed.
    #[track_caller]
    pub fn tool(&self, argv: &[&str]) {
        finish(self.command(argv[0]).args(&argv[1..])).assert_status(0);
    }
}

impl Deref for Site {
    type Target = Fence;

    fn deref(&self) -> &Fence {
        &self.fence
    }
}

/// A scratch folder that this thread, and all that it starts, sees as `/var/tmp`.
struct PrivateVarTmp(TempDir);

impl PrivateVarTmp {
    fn mount() -> Self {
        let folder = Builder::new().prefix("state-").tempdir_in("/var/tmp").unwrap();
        let open_to_all = std::os::unix::fs::PermissionsExt::from_mode(0o1777);
        std::fs::set_permissions(&folder, open_to_all).unwrap();
        isolate_mounts();
        mount_bind(folder.path(), "/var/tmp").unwrap();
        Self(folder)
    }

    fn name(&self) -> &str {
        self.0.path().file_name().unwrap().to_str().unwrap()
    }
}

impl Drop for PrivateVarTmp {
    fn drop(&mut self) {
        let _ = unmount("/var/tmp", UnmountFlags::DETACH);
    }
}
