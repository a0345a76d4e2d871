#!/bin/bash
# Runs in the guest, as root: the package's life from install to purge, then the enforcement tests.
# Each check starts from the state that the one before it left.
# shellcheck disable=SC2016,SC2317
set -uo pipefail
shopt -s inherit_errexit
test=/opt/test
config=/etc/fence/fence.toml
home=/home/member
work=$home/work
# The emulator is slow, and may get little of a busy host.
export FENCE_TIMEOUT=10m FENCE_TEST_SECONDS=600

fail() {
    echo "$*" >&2
    return 1
}
same() { [ "$1" = "$2" ] || fail "got '$1', expected '$2'"; }
has() { [[ $1 == *"$2"* ]] || fail "'$2' is not in '$1'"; }
unit() { systemctl show --value -p "$1" fence; }
as() { setpriv --reuid "$1" --regid "$1" --init-groups env HOME="/home/$1" "${@:2}"; }
logged() { journalctl --quiet --output=cat "${@:2}" | grep -F "$1" >/dev/null; }
session() { fencectl show --json "$1" | jq -r "$2"; }
is_ready() { curl -sf -o /dev/null http://127.0.0.1:9477/readyz; }
has_bpf_lsm() { grep -qw bpf /sys/kernel/security/lsm; }
files() { find /etc /usr /var/lib /run/fence* -xdev -not -path '/var/lib/dpkg/*' 2>/dev/null | sort; }

exits() {
    local status=0
    "${@:2}" || status=$?
    same "$status" "$1"
}

eventually() {
    local deadline=$((SECONDS + 180))
    until "$@"; do
        [ $SECONDS -lt $deadline ] || fail "gave up waiting for: $*"
        sleep 1
    done
}

# The rules that a session broke, in order.
broken_rules() { fencectl events "$1" --violations --json | jq -rs 'map(.rule) | join(" ")'; }

the_package_installs_and_the_service_is_ready() {
    dpkg -i $test/fence.deb
    same "$(unit ActiveState) $(unit UnitFileState)" "active enabled"
    is_ready
    same "$(stat -c '%G %a' /run/fence/fence.sock)" "fence 660"
    ls /usr/share/man/man8/fence-daemon.8.gz /usr/share/bash-completion/completions/fencectl
}

doctor_proves_each_mechanism() {
    fencectl doctor | tee $test/doctor >&3
    grep -q '^ok  *limits' $test/doctor
}

a_member_runs_a_session_and_an_outsider_cannot() {
    usermod -aG fence member
    has "$(as outsider fencectl sessions 2>&1 || true)" fence.sock
    # The daemon's unit forbids writable code and hides devices; an agent must not inherit that.
    same "$(as member fencectl run --name first -- sh -c '
        id -un >made; python3 -c "import mmap; mmap.mmap(-1, 4096, prot=7); print(1)"
        echo changed >~/outside; cat ~/.bash_history; true')" 1
    same "$(stat -c '%U %a' made) $(cat made)" "member 644 member"
    [ ! -e $home/outside ]
    same "$(broken_rules first)" "default-write shell-history"
}

# The median of fifteen, in milliseconds.
start_time() {
    local began
    for _ in $(seq 15); do
        began=${EPOCHREALTIME/./}
        fencectl run --quiet "$@" -- true
        echo $(((${EPOCHREALTIME/./} - began) / 1000))
    done | sort -n | sed -n 8p
}

a_start_waits_for_no_unit() {
    local before served plain
    units() { journalctl --quiet --output=cat _PID=1 | grep -c '^Start.* fence'; }
    cd /root
    before=$(units)
    served=$(start_time)
    same "$(units)" "$before"
    echo 'version = 1' >$test/plain.toml
    env -i /usr/bin/fence-daemon --config $test/plain.toml --socket $test/plain.sock --state-dir $test/plain &
    eventually curl -sf -o /dev/null --unix-socket $test/plain.sock http://fence/readyz
    plain=$(start_time --socket $test/plain.sock)
    kill $!
    wait $!
    echo "a start takes $served ms under systemd, and $plain ms with a daemon of no service" >&3
}

a_throwaway_machine_has_a_root_of_its_own() {
    same "$(fencectl run --quiet --policy machine --user member -- sudo sh -c '
        useradd guest && id -un guest; cat /home/member/.bash_history; true')" guest
    exits 1 id guest
}

an_agent_is_told_why_it_was_refused() {
    has "$(ps -L -o class=,comm= -p "$(unit MainPID)" | grep stderr-capture)" FF
    as member fencectl run --quiet -- sh -c 'sh -c "cat ~/.aws/credentials" 2>refusal; true'
    has "$(cat refusal)" "[credentials]"
}

a_violation_reaches_the_journal_and_the_metrics() {
    eventually logged .bash_history FENCE_RULE=shell-history FENCE_POLICY=default FENCE_SESSION_NAME=first
    curl -sf http://127.0.0.1:9477/metrics | grep -x 'fence_violations_total.*shell-history.* 1'
}

an_ephemeral_session_is_applied_as_its_user() {
    as member fencectl run --ephemeral --name draft -- sh -c 'echo draft >new'
    [ ! -e new ]
    as member fencectl apply draft
    same "$(stat -c '%U %a' new) $(cat new)" "member 644 draft"
}

a_reload_adds_a_rule_that_attaches_a_scope() {
    printf '[[attach]]\ncgroup = "system.slice/agent-{agent}.scope"\nhome = "%s"\n' $home >>$config
    systemctl reload fence
    eventually is_stopped_in_scope probe
    is_stopped_in_scope alpha
    same "$(systemd-run --quiet --scope --unit=other cat $home/.bash_history)" decoy
    eventually is_recorded alpha
}

is_stopped_in_scope() {
    local status=137
    ! has_bpf_lsm || status=1
    exits $status systemd-run --quiet --collect --scope --unit="agent-$1" cat $home/.bash_history
}

is_recorded() {
    local id
    id=$(fencectl sessions --json --label "agent=$1" | jq -er '.[0].id') &&
        same "$(broken_rules "$id")" shell-history
}

a_bad_reload_keeps_the_old_settings() {
    local daemon
    daemon=$(unit MainPID)
    cp $config $test/good.toml
    echo 'polcy = "strict"' >>$config
    systemctl reload fence
    eventually logged "fence.toml:$(wc -l <$config):" --unit=fence
    same "$(unit MainPID)" "$daemon"
    is_stopped_in_scope beta
}

a_bad_config_stops_the_start_with_no_restart_loop() {
    exits 1 systemctl restart fence
    same "$(unit ActiveState) $(unit ExecMainStatus) $(unit NRestarts)" "failed 78 0"
    has "$(fence-daemon --config $config 2>&1 || true)" "fence.toml:$(wc -l <$config):"
    cp $test/good.toml $config
    systemctl start fence
}

limits_stop_a_fork_bomb_and_a_memory_hog() {
    printf 'version = 1\nextends = "default"\n[limits]\npids = 16\nmemory = "64MiB"\ncpus = 1\n' \
        >/etc/fence/policies/small.toml
    # It stops by itself at 64 processes, so that it can run without fence too.
    local bomb='
import os, time
for _ in range(6):
    try: os.fork()
    except BlockingIOError: os.write(1, b"refused\n")
time.sleep(2)'
    local hog='b"x" * (200 << 20)'
    same "$(python3 -c "$bomb")" ""
    python3 -c "$hog"
    as member fencectl start --policy small --name small
    # systemd must not take the controllers away when it next looks at the cgroup tree.
    systemctl daemon-reload
    has "$(as member fencectl exec small -- python3 -c "$bomb")" refused
    exits 137 as member fencectl exec small -- python3 -c "$hog"
    as member fencectl stop small
}

# Runs the first shell block below a heading of the manual's page.
recipe() {
    sudo() { "$@"; }
    eval "$(awk -v heading="$1" '$0 == heading { found = 1 } inside && /^```/ { exit }
        inside { print } found && /^```sh/ { inside = 1 }' $test/containers.md)"
}

reloaded() { [ "$(journalctl --quiet --unit=fence | grep -c 'reloaded the settings')" -gt "$1" ]; }

# Runs a command that reloads the daemon, and waits until that is done.
reloading() {
    local before
    before=$(journalctl --quiet --unit=fence | grep -c 'reloaded the settings' || true)
    "$@"
    eventually reloaded "$before"
}

newest() { fencectl sessions --json --label "$1" | jq -er '.[0].id'; }

the_sessions_are_in_a_delegated_unit_or_below_the_callers_slice() {
    local own
    cd /root
    own=$(fencectl run --quiet -- cut -d/ -f3 /proc/self/cgroup)
    same "$(systemctl show --value -p Delegate "$own")" yes
    recipe '## A session in your own slice'
    systemctl set-property --runtime agents.slice TasksMax=12
    has "$(fencectl run --cgroup-parent /sys/fs/cgroup/agents.slice -- \
        sh -c 'for _ in $(seq 20); do sleep 2 & done' 2>&1 || true)" fork
    systemctl stop agents.slice
}

the_recipe_for_a_scope_works() {
    reloading recipe '## A systemd scope'
    exits 7 systemd-run --quiet --scope --unit=job-7 curl -s 192.0.2.1
    same "$(broken_rules "$(newest job=7)")" default-connect
    cp $test/good.toml $config
}

the_recipes_for_docker_work_on_its_own_bridge() {
    local id
    mkdir -p $test/image/{bin,app} $test/keys
    echo decoy | tee $test/keys/credentials >$test/image/app/index.html
    cp /bin/busybox $test/image/bin
    chroot $test/image /bin/busybox --install -s /bin
    recipe '## The runtime shim'
    same "$(docker info --format '{{.CgroupDriver}}')" systemd
    tar -c -C $test/image . | docker import - box
    reloading recipe '## Docker'
    exits 1 docker run --rm --name reader -v $test/keys:/root/.aws box cat /root/.aws/credentials
    same "$(broken_rules "$(newest container_name=reader)")" credentials
    exits 1 docker run --rm --name walled --runtime fence box chroot / true
    same "$(broken_rules "$(newest container_name=walled)")" dangerous-syscalls

    # Docker's embedded DNS knows both servers, and the policy one.
    printf 'version = 1\nextends = "container"\nallow.connect = "web:80"\n' >/etc/fence/policies/web.toml
    sed -i 's/^policy = "container"/policy = "web"/' $config
    reloading systemctl reload fence
    docker network create team
    docker run -d --network team --name web --network-alias other box httpd -f -h /app
    same "$(docker run --rm --network team --name client box sh -c \
        'wget -qO- http://web; wget -qO- http://other; true')" decoy
    id=$(newest container_name=client)
    same "$(broken_rules "$id") $(session "$id" '.lost + .unresolved')" "default-connect 0"
    docker exec web true
    id=$(newest container_name=web)
    docker rm -f web
    same "$(session "$id" .conclusion)" clean
    systemctl stop docker.socket docker containerd
    rm -r /etc/fence/policies/web.toml /etc/docker/daemon.json
    cp $test/good.toml $config
    reloading systemctl reload fence
}

# The agent runs each line that it is sent, and answers with its process id and the status.
ask() {
    local answer
    echo "$1" >&4
    read -rt 120 -u 5 answer
    echo "$answer"
}

# One act for each mechanism that the daemon loads or sets up.
agent_is_alive_and_confined() {
    same "$(ask 'date >>alive')" "$1 0"
    same "$(ask 'date >~/outside')" "$1 1"
    same "$(ask ': <>/dev/tcp/127.0.0.1/8169')" "$1 1"
    same "$(ask './mkfs.harmless')" "$1 137"
}

a_restart_a_crash_and_an_upgrade_leave_an_agent_alive_and_confined() {
    local pid daemon round="default-write default-connect destructive-commands"
    cp /bin/true mkfs.harmless
    systemd-run --unit=mock python3 -m http.server --bind 127.0.0.1 --directory $work 8169
    eventually curl -sf -o /dev/null http://127.0.0.1:8169/
    mkfifo $test/acts $test/answers
    as member fencectl run --name long -- bash -c 'while read -r act; do eval "$act"; echo $$ $?; done' \
        <$test/acts >$test/answers &
    exec 4>$test/acts 5<$test/answers
    pid=$(ask true | cut -d' ' -f1)

    systemctl restart fence
    agent_is_alive_and_confined "$pid"

    daemon=$(unit MainPID)
    systemctl kill --signal=KILL fence
    agent_is_alive_and_confined "$pid"
    eventually is_ready
    [ "$(unit MainPID)" != "$daemon" ]

    daemon=$(unit MainPID)
    dpkg -i $test/fence-next.deb
    [ "$(unit MainPID)" != "$daemon" ]
    cmp $config $test/good.toml
    agent_is_alive_and_confined "$pid"

    same "$(broken_rules long)" "$round $round $round"
    same "$(session long .state)" running
    echo 'exit 7' >&4
    exits 7 wait $!
    systemctl stop mock
}

the_daemon_feeds_the_watchdog() {
    local first
    first=$(unit WatchdogTimestampMonotonic)
    is_fed() { [ "$(unit WatchdogTimestampMonotonic)" != "$first" ]; }
    eventually is_fed
}

a_purge_leaves_nothing() {
    as member fencectl start --name left-running
    rm /etc/fence/policies/small.toml
    dpkg --purge fence
    same "$(files | diff $test/files-before - | grep -i fence)" ""
    same "$(find /sys/fs/bpf /sys/fs/cgroup /run/systemd -name '*fence*' ! -name 'invocation:*')" ""
    same "$(systemctl list-units --all --no-legend '*fence*')" ""
    exits 1 grep fence /etc/group /proc/self/mountinfo
    exits 1 pgrep -a fence
}

the_enforcement_tests_pass() {
    local filters variables program programs=(enforce calls grants secrets)
    mapfile -t filters <$test/filters
    mapfile -t variables <$test/variables
    ! has_bpf_lsm || programs=(lsm enforce calls grants secrets)
    for program in "${programs[@]}"; do
        env FENCE_BIN_DIR=$test/bin "${variables[@]}" "$test/$program" --test-threads=1 --nocapture \
            --skip python:: --skip recipes:: --skip clients:: --skip traced:: --skip a_websocket \
            --skip large_bodies "${filters[@]}" || echo "$program: FAILED"
    done 2>&1 | tee $test/results >&3
    exits 1 grep -q ': FAILED' $test/results
    grep -q '^test result: ok. [1-9]' $test/results
}

# Nothing lifts a lockdown, so this comes last.
a_kernel_in_lockdown_is_named_as_the_cause() {
    echo confidentiality >/sys/kernel/security/lockdown
    dpkg -i $test/fence.deb
    same "$(unit ActiveState) $(unit ExecMainStatus)" "failed 78"
    logged lockdown=integrity --unit=fence
    exits 1 fencectl doctor >$test/doctor
    grep '^FAILED  *kernel .*lockdown=integrity' $test/doctor
    has "$(fencectl run -- touch ran 2>&1 || true)" 'journalctl -u fence'
    [ ! -e ran ]
}

# The arm64 image is only unpacked, which is too little for Docker.
with_docker=()
[ "$(uname -m)" != x86_64 ] || with_docker=(the_recipes_for_docker_work_on_its_own_bridge)
checks=(
    the_package_installs_and_the_service_is_ready
    doctor_proves_each_mechanism
    a_member_runs_a_session_and_an_outsider_cannot
    a_start_waits_for_no_unit
    a_throwaway_machine_has_a_root_of_its_own
    an_agent_is_told_why_it_was_refused
    a_violation_reaches_the_journal_and_the_metrics
    an_ephemeral_session_is_applied_as_its_user
    a_reload_adds_a_rule_that_attaches_a_scope
    a_bad_reload_keeps_the_old_settings
    a_bad_config_stops_the_start_with_no_restart_loop
    limits_stop_a_fork_bomb_and_a_memory_hog
    the_sessions_are_in_a_delegated_unit_or_below_the_callers_slice
    the_recipe_for_a_scope_works
    "${with_docker[@]}"
    a_restart_a_crash_and_an_upgrade_leave_an_agent_alive_and_confined
    the_daemon_feeds_the_watchdog
    a_purge_leaves_nothing
    the_enforcement_tests_pass
    a_kernel_in_lockdown_is_named_as_the_cause
)
[ -e $test/fence.deb ] || checks=(the_enforcement_tests_pass)

exec 3>&1
echo "Linux $(uname -r), $(nproc) CPUs, $(systemctl --version | head -n 1)"
echo "$(dmesg --notime | grep Preempt: | tail -n 1); LSMs: $(cat /sys/kernel/security/lsm)"
as member sh -c 'mkdir ~/work; echo decoy >~/.bash_history'
cd $work || exit
files >$test/files-before
verdict=passed
for check in "${checks[@]}"; do
    began=$SECONDS since=$(date +@%s)
    # Not the condition of an `if`, inside which bash would ignore -e.
    (
        set -eE
        trap 'echo "line $LINENO: $BASH_COMMAND" >&2' ERR
        "$check"
    ) >$test/output 2>&1
    status=$?
    if [ $status = 0 ]; then
        echo "ok     $check ($((SECONDS - began)) s)"
        continue
    fi
    verdict=failed
    echo "FAILED $check"
    cat $test/output
    journalctl --quiet --no-pager --no-hostname --since="$since" --lines=40 | cut -c -300
    [ "$check" != "${checks[0]}" ] || break
done
echo "guest: $verdict"
# The machine powers off as soon as this ends; this waits until the serial port has sent it all.
stty sane <&3
