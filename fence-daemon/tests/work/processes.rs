//! Threads, pools, pipelines and debuggers.

use crate::support::{Fence, Mock};
use crate::{as_each_user, build};

#[test]
fn python_pools_and_asyncio() {
    let program = "
import asyncio, multiprocessing, time
from multiprocessing import shared_memory
if __name__ == '__main__':
    for method in ('fork', 'spawn', 'forkserver'):
        with multiprocessing.get_context(method).Pool(2) as pool:
            print(method, pool.map(abs, [-1, -2]))
    with multiprocessing.Manager() as manager:
        print(manager.list([3]))
    memory = shared_memory.SharedMemory(create=True, size=8)
    memory.close(); memory.unlink()
    print(asyncio.run(asyncio.to_thread(time.sleep, 0.1)))
";
    as_each_user(|fence| {
        fence.write("pools.py", program);
        let expected = "fork [1, 2]\nspawn [1, 2]\nforkserver [1, 2]\n[3]\nNone\n";
        fence.run(&[], &["python3", "pools.py"]).assert_clean().assert_stdout(expected);
    });
}

#[test]
fn headless_chromium_renders_a_page() {
    let fence = Fence::start();
    fence.write("page.html", "<script>document.write(6 * 7 + '!')</script>");
    let run = fence.sh("chromium --headless --no-sandbox --dump-dom \"file://$PWD/page.html\"");
    run.assert_clean().assert_stdout_has("42!");
}

#[test]
fn glibc_falls_back_from_clone3_and_io_uring_is_absent() {
    let source = r#"
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>
static void *child(void *unused) { system("echo child"); return unused; }
int main(void) {
    pthread_t thread;
    if (pthread_create(&thread, 0, child, 0) || pthread_join(thread, 0)) return 1;
    syscall(SYS_clone3, 0, 0); puts(strerrorname_np(errno));
    syscall(SYS_io_uring_setup, 0, 0); puts(strerrorname_np(errno));
}"#;
    let fence = Fence::start();
    build(&fence, "threads", "", source);
    fence.run(&[], &["./threads"]).assert_clean().assert_stdout("child\nENOSYS\nENOSYS\n");
    fence.unfenced("./threads").assert_stdout_has("child\nEINVAL\n");
}

#[test]
fn node_runs_workers_children_and_async_files() {
    let fence = Fence::start();
    let program = "const {Worker} = require('worker_threads'), fs = require('fs/promises');
        new Worker(`console.log(require('child_process').execSync('echo 1') + '')`, {eval: true})
          .on('exit', () => fs.writeFile('f', '2').then(() => fs.readFile('f', 'utf8')).then(console.log))";
    let run = fence.run(&["--env", "UV_USE_IO_URING=1"], &["node", "-e", program]);
    run.assert_clean().assert_stdout("1\n\n2\n");
}

#[test]
fn a_thousand_pipelines() {
    let script = "i=0; while [ $i -lt 1000 ]; do i=$(echo $((i + 1)) | cat) || exit; done; echo $i";
    Fence::start().run(&[], &["dash", "-c", script]).assert_clean().assert_stdout("1000\n");
}

#[test]
fn twenty_thousand_execs_under_a_signal_each_millisecond() {
    let source = r#"
#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>
static volatile int ticks;
static void tick(int unused) { ticks++; }
int main(int count, char **argv) {
    if (count > 1) return 0;
    setpgid(0, 0);
    sigaction(SIGURG, &(struct sigaction){.sa_handler = tick}, 0);
    pid_t ticker = fork();
    while (!ticker) { usleep(1000); kill(0, SIGURG); }
    int failed = 0;
    for (int round = 0; round < 20000; round++) {
        int status = 1;
        pid_t child = vfork();
        if (!child) { execl(argv[0], argv[0], "child", (char *)0); _exit(1); }
        while (child > 0 && waitpid(child, &status, 0) < 0) {}
        failed += status != 0;
    }
    kill(ticker, SIGKILL);
    printf("%d failed, signalled: %d\n", failed, ticks > 100);
}"#;
    let fence = Fence::start();
    build(&fence, "storm", "-static", source);
    let run = fence.fencectl(&["run", "--fail-on-violation", "--", "./storm"]);
    run.assert_status(0).assert_stdout("0 failed, signalled: 1\n");
}

#[test]
fn a_double_forked_job_connects() {
    let fence = Fence::start();
    let server = Mock::http("127.0.0.1:0");
    let job = format!("read go <start; curl -s {} >result", server.target);
    let script = format!("mkfifo start result; (setsid sh -c '{job}' &); echo >start; cat result");
    fence
        .sh_with(&["--allow-connect", &server.target], &script)
        .assert_clean()
        .assert_stdout("hello\n");
}

#[test]
fn users_and_processes_have_their_names() {
    as_each_user(|fence| {
        let script = "whoami; id -gn; touch f; ls -l f | cut -d' ' -f3,4; node -p 'os.userInfo().username'
                      ps aux | awk '$11 == \"ps\" { print $1 }' | head -1 >/tmp/user; grep -cx $(whoami) /tmp/user";
        let plain = fence.unfenced(&script.replace("ps aux", "ps ux").replace("/tmp/", "./"));
        fence.sh(script).assert_clean().assert_stdout(&plain.assert_status(0).stdout);
    });
}

#[test]
fn gdb_and_leak_sanitizer_trace_the_sessions_own_processes() {
    as_each_user(|fence| {
        let source = "#include <stdlib.h>\nint n = 42;\nint main() { for (int i = 0; i < 9; i++) if (!malloc(7)) return 1; }";
        build(fence, "plain", "-g", source);
        build(fence, "leaky", "-fsanitize=leak", source);
        let run =
            fence.sh("gdb -batch -ex 'break main' -ex run -ex 'print n' -ex continue ./plain");
        run.assert_clean().assert_stdout_has("$1 = 42").assert_stdout_has("exited normally");
        fence
            .run(&[], &["./leaky"])
            .assert_violations(&[])
            .assert_stderr_has("detected memory leaks");
    });
}

#[test]
fn sudo_and_bubblewrap_fail_and_fence_says_what_to_change() {
    as_each_user(|fence| {
        let sudo = fence.sh("sudo -n echo ran");
        sudo.assert_stdout("")
            .assert_stderr_has("sudo cannot work")
            .assert_stderr_has("machine policy");
        let nested = fence.sh("bwrap --ro-bind / / echo ran");
        nested.assert_stdout("").assert_stderr_has("own sandbox off");
    });
}

#[test]
fn a_call_finds_and_reaches_an_earlier_calls_servers() {
    crate::as_each_user(|fence| {
        let id = fence.session(&[]);
        let server = "import socket, os, time
port, name = socket.create_server(('127.0.0.1', 8000)), socket.create_server('\\0own', family=socket.AF_UNIX)
open('pid', 'w').write(f'{os.getpid()}\\n'); time.sleep(600)";
        fence.write("server.py", server);
        fence.exec(&id, "python3 server.py >&- 2>&- & until [ -s pid ]; do sleep 0.05; done");
        let script = "python3 -c 'import socket; socket.socket(socket.AF_UNIX).connect(\"\\0own\")' && lsof -t -i :8000";
        fence.exec(&id, script).assert_clean().assert_stdout(&fence.read("pid"));
        fence.exec(&id, "ls /proc/1/task/*/root/ /proc/$PPID/root/ | grep etc").assert_stdout("");
        fence.fencectl(&["kill", &id]);
    });
}
