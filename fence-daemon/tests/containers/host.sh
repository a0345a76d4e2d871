#!/bin/sh
# Runs in new mount and cgroup namespaces, and makes them a host for containers that cannot change
# this machine. $1 has the runtimes, and $2 is a scratch folder. It stays until its input ends.
set -eu
umount --lazy /sys/fs/cgroup
mount -t cgroup2 none /sys/fs/cgroup
mkdir /sys/fs/cgroup/engine
echo $$ >/sys/fs/cgroup/engine/cgroup.procs
mount --bind /proc/sys/net /proc/sys/net
mount --rbind /proc/sys /proc/sys
mount -o remount,bind,ro /proc/sys
mount -t tmpfs none /run
# A user namespace may mount /proc only if one is wholly visible.
mkdir /run/proc && mount -t proc none /run/proc
mkdir "$2/lib" "$2/tmp"
mount --bind "$2/lib" /var/lib
for top in etc opt usr; do
    mkdir -p "/run/layers/$top/upper" "/run/layers/$top/work" "$1/$top"
    mount -t overlay none "/$top" \
        -o "lowerdir=$1/$top:/$top,upperdir=/run/layers/$top/upper,workdir=/run/layers/$top/work"
done
# crun raises a limit in order to restrict devices, which not every root may do.
cat >/usr/local/bin/crun <<'SCRIPT'
#!/bin/sh
for argument; do
    config=$argument/config.json
    [ ! -f "$config" ] || printf '%s' "$(/usr/bin/jq 'del(.linux.resources)' "$config")" >"$config"
done
exec /usr/bin/crun "$@"
SCRIPT
chmod +x /usr/local/bin/crun
cat >/etc/containers/containers.conf <<CONF
[containers]
pids_limit = 0
default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]
default_sysctls = []
netns = "none"
[engine]
cgroup_manager = "cgroupfs"
events_logger = "none"
image_copy_tmp_dir = "$2/tmp"
lock_type = "file"
runtimes = { crun = ["/usr/local/bin/crun"] }
CONF
printf '[storage]\ndriver = "vfs"\nrunroot = "/run/storage"\ngraphroot = "/var/lib/storage"\n' \
    >/etc/containers/storage.conf
echo ready
read -r _
