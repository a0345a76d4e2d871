#!/bin/bash
# Makes what the container tests use, in the folder $1, and installs none of it: Debian's runtimes and
# engines in `root`, for the tests to lay over /usr and /etc, and two images. Needs root on Debian 12.
set -euo pipefail
mkdir -p "$1"
out=$(realpath "$1")
work=$(mktemp -d)
trap 'rm -rf --one-file-system "$work"' EXIT
chmod 755 "$work"
cd "$work"

mmdebstrap --quiet --variant=apt --include=git,gcc,libc6-dev,curl \
    --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
    --customize-hook="rm -f \"\$1\"/etc/apt/sources.list" bookworm "$out/debian.tar" &
bootstrap=$!

# With lists of our own, so that the machine's stay as they are.
own_apt() {
    apt-get -qq -y -o Dir::State::lists="$work/lists" -o Dir::Cache="$work/cache" \
        -o Debug::NoLocking=1 -o APT::Sandbox::User=root "$@"
}
mkdir -p lists/partial cache/archives/partial root/usr/{bin,sbin,lib}
ln -s usr/{bin,sbin,lib} root
own_apt update
own_apt install --download-only --reinstall --no-install-recommends \
    runc crun conmon podman containerd docker.io tini iptables ksh93u+m
own_apt download busybox-static
for package in cache/archives/*.deb; do
    dpkg-deb --fsys-tarfile "$package" | tar -x --keep-directory-symlink -C root
done
rm -rf "$out/root"
mv root "$out"

dpkg-deb -x busybox-static*.deb package
mkdir -p busybox/{bin,etc,root,app,proc,sys,dev,run,var/log,home/agent} && mkdir -m 1777 busybox/tmp
cp package/bin/busybox busybox/bin
for applet in $(busybox/bin/busybox --list); do
    [ "$applet" = busybox ] || ln -s busybox "busybox/bin/$applet"
done
printf 'root:x:0:0::/root:/bin/sh\nagent:x:1000:1000::/home/agent:/bin/sh\n' >busybox/etc/passwd
printf 'root:x:0:\nagent:x:1000:\n' >busybox/etc/group
tar -cf "$out/busybox.tar" -C busybox .
wait "$bootstrap"
chown -R --reference="$out" "$out"
