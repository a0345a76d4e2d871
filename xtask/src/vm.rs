//! Boots Debian guests under QEMU's emulator, with no network, and runs guest/run.sh in each.

use crate::arch::Arch;
use crate::cargo::{self, Build};
use crate::package::{BINARIES, Tree, VERSION};
use crate::setup;
use crate::shell::{self, Run, as_root, both, copy, fresh_folder, root, unless_made};
use anyhow::{Context, Result, ensure};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

const KERNELS: [&str; 3] = ["6.1", "6.12", "7"];
/// run.sh's last line when all went well. A guest that hangs or crashes never prints it.
const PASSED: &str = "guest: passed";
/// These variables are passed on to the guest's tests.
const TEST_SIZES: [&str; 4] =
    ["FENCE_CHANGES", "FENCE_MODEL_SEQUENCES", "FENCE_PREEMPTION_TRIES", "FENCE_PREEMPTION_PAUSE"];
/// The emulator translates a program anew at each new address, hence `norandmaps`.
const BOOT: &str = "root=/dev/nvme0n1 rw panic=-1 mitigations=off norandmaps init_on_alloc=0 \
                    systemd.unit=guest-test.service";

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, value_parser = KERNELS, default_values = KERNELS)]
    kernel: Vec<String>,
    #[command(flatten)]
    build: Build,
    /// Give up on a guest after this many minutes
    #[arg(long, default_value_t = 240)]
    minutes: u32,
    #[arg(long, default_value_t = 1)]
    cpus: u32,
    /// Add to the kernel's command line, as in `preempt=full` or `lsm=landlock,yama`
    #[arg(long, value_name = "OPTION")]
    boot: Vec<String>,
    /// Leave out the checks of the package and the service
    #[arg(long)]
    tests_only: bool,
    /// Only make the guest image
    #[arg(long)]
    prepare: bool,
    /// Run only the enforcement tests whose names contain one of these
    filters: Vec<String>,
}

pub fn run(args: Args) -> Result<()> {
    let arch = args.build.arch;
    let folder = cargo::target()?.join(arch.cross_target().unwrap_or_default()).join("guest");
    if args.prepare {
        return make_image(&folder, arch);
    }
    // Several guests may run at once, each with a disk of its own.
    let scratch = fresh_folder(folder.join(format!("run-{}", std::process::id())))?;
    let booted =
        both(|| make_image(&folder, arch), || make_test_disk(&scratch, &args)).and_then(|disk| {
            args.kernel.iter().try_for_each(|kernel| boot(&folder, &disk, kernel, &args))
        });
    fs::remove_dir_all(scratch)?;
    booted
}

fn make_image(folder: &Path, arch: Arch) -> Result<()> {
    let script = root().join("xtask/guest/image.sh");
    unless_made(&folder.join("made"), &shell::read(&script)?, || {
        let system = shell::read(Path::new("/etc/os-release"))?;
        ensure!(
            system.contains("VERSION_CODENAME=bookworm") && Arch::HOST == Arch::Amd64,
            "vm-test needs Debian 12 on x86-64: the guests take its kernels, and its C library"
        );
        setup::debian_packages(&["e2fsprogs", "kmod", "mmdebstrap", "python3", "systemd"])?;
        eprintln!("xtask: making the guest image");
        as_root(&script)?.arg(folder).arg(arch.debian_name()).run()
    })
}

/// A tar archive that the guest unpacks to /opt/test.
fn make_test_disk(folder: &Path, args: &Args) -> Result<PathBuf> {
    let test = fresh_folder(folder.join("opt/test"))?;
    let built = setup::binaries(args.build)?;
    for binary in BINARIES {
        copy(&built.join(binary), &test.join("bin").join(binary))?;
    }
    if !args.tests_only {
        let tree = Tree::new(args.build, folder.join("package"))?;
        copy(&root().join("docs/containers.md"), &test.join("containers.md"))?;
        fs::rename(tree.deb(VERSION)?, test.join("fence.deb"))?;
        fs::rename(tree.deb(&format!("{VERSION}+next"))?, test.join("fence-next.deb"))?;
    }
    for name in ["enforce", "lsm", "calls", "grants", "secrets"] {
        copy(&cargo::build_test(name, args.build.arch)?, &test.join(name))?;
    }
    copy(&root().join("xtask/guest/run.sh"), &test.join("run.sh"))?;
    shell::write(&test.join("filters"), args.filters.join("\n"))?;
    let sizes =
        TEST_SIZES.iter().filter_map(|name| Some(format!("{name}={}", env::var(name).ok()?)));
    shell::write(&test.join("variables"), sizes.collect::<Vec<_>>().join("\n"))?;
    Command::new("tar")
        .args(["--owner=root:0", "--group=root:0", "--mode=go=rX", "-cf", "test.tar", "opt"])
        .current_dir(folder)
        .run()?;
    Ok(folder.join("test.tar"))
}

fn boot(folder: &Path, disk: &Path, kernel: &str, args: &Args) -> Result<()> {
    eprintln!("xtask: booting Linux {kernel}");
    let console = format!("console-{kernel}-{}.log", std::process::id());
    let mut qemu = Command::new("timeout");
    qemu.args(["--foreground", &format!("{}m", args.minutes)]).current_dir(folder);
    add_qemu(&mut qemu, &folder.join("qemu"), args.build.arch);
    // image.sh has the test write to the second of these serial ports.
    let (machine, console_port) = match args.build.arch {
        Arch::Amd64 => ("-serial chardev:test", "ttyS0"),
        Arch::Arm64 => {
            ("-machine virt -cpu neoverse-n1 -device pci-serial,chardev=test", "ttyAMA0")
        }
    };
    qemu.args(["-accel", "tcg", "-smp", &args.cpus.to_string(), "-m", "2G", "-nic", "none"])
        .args(["-nodefaults", "-display", "none", "-no-reboot"])
        .args(["-kernel", &format!("vmlinuz-{kernel}"), "-append"])
        .arg(format!("{BOOT} console={console_port} {}", args.boot.join(" ")))
        .args(["-serial", &format!("file:{console}"), "-chardev", "stdio,id=test"])
        .args(machine.split(' '))
        // On two buses, since Linux 6.12 numbers the disks of one NVMe controller in any order.
        .args(["-device", "nvme,serial=guest,drive=root", "-device", "virtio-blk-pci,drive=test"]);
    for (id, file) in [("root", Path::new("root.img")), ("test", disk.strip_prefix(folder)?)] {
        let file = file.display();
        qemu.args(["-drive", &format!("id={id},file={file},format=raw,if=none,snapshot=on")]);
    }

    let mut guest =
        qemu.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().context("cannot run QEMU")?;
    let mut passed = false;
    for line in BufReader::new(guest.stdout.take().context("QEMU has no output")?).split(b'\n') {
        let line = line?;
        let line = String::from_utf8_lossy(line.trim_ascii_end());
        println!("[{kernel}] {line}");
        passed |= line == PASSED;
    }
    let status = guest.wait()?;
    let console = folder.join(console);
    ensure!(passed, "Linux {kernel} failed (QEMU: {status}); its console is {}", console.display());
    Ok(())
}

/// Adds the QEMU that image.sh unpacked.
fn add_qemu(command: &mut Command, unpacked: &Path, arch: Arch) {
    let at = |path| -> PathBuf { unpacked.join(path) };
    let mut libraries = at("usr/lib/x86_64-linux-gnu").into_os_string();
    libraries.extend([":".as_ref(), at("lib/x86_64-linux-gnu").as_os_str()]);
    command.env("LD_LIBRARY_PATH", libraries);
    command.env("QEMU_MODULE_DIR", at("usr/lib/x86_64-linux-gnu/qemu"));
    command.arg(at("usr/bin").join(format!("qemu-system-{}", arch.machine())));
    command.arg("-L").arg(at("usr/share/qemu")).arg("-L").arg(at("usr/share/seabios"));
}
