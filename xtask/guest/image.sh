#!/bin/bash
# Makes what `cargo xtask vm-test` boots, in the folder $1: a Debian 12 root image with systemd,
# Debian's 6.1, 6.12 and newest 7.x cloud kernels, and a QEMU. Needs root on Debian 12 for x86-64.
# $2 is the guest's processor as Debian names it.
set -euo pipefail
out=$(realpath "$1") arch=$2
work=$(mktemp -d)
trap 'rm -rf --one-file-system "$work"' EXIT
chmod 755 "$work"
cd "$work"
root=$work/root
packages=systemd,systemd-sysv,dbus,kmod,procps,iproute2,curl,jq,openssl,ca-certificates,python3,git
case $arch in
amd64) qemu=qemu-system-x86 port=ttyS1 packages+=,apparmor,docker.io,busybox-static ;;
arm64) qemu=qemu-system-arm port=ttyS0 ;;
esac

# With lists of our own, so that the machine's stay as they are.
own_apt() {
    "$1" -qq -o Dir::Etc::sourcelist="$work/sources.list" -o Dir::Etc::sourceparts=- \
        -o Dir::State::lists="$work/lists" -o Dir::Cache="$work/cache" -o APT::Sandbox::User=root "${@:2}"
}

guest_apt() {
    own_apt "$1" -o APT::Architecture="$arch" -o APT::Architectures="$arch" -o Dir::State::status=/dev/null "${@:2}"
}

# The machine's own mirror for the suite $1, as a source of the suite $2 or of that one.
source_line() {
    local mirror
    # shellcheck disable=SC2016
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' "Codename: $1" | head -n 1)
    [ -z "$mirror" ] || echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror ${2:-$1} main"
}

# The backport runs the tests in half the time. It is only unpacked, so that it replaces nothing.
unpack_qemu() {
    { source_line bookworm && source_line bookworm bookworm-backports; } >sources.list
    mkdir -p lists/partial qemu/partial
    own_apt apt-get update
    own_apt apt-get -y install --download-only --reinstall --no-install-recommends -t bookworm-backports \
        -o Debug::NoLocking=1 -o Dir::Cache::archives="$work/qemu" "$qemu" qemu-system-{common,data} seabios
    rm -rf "$out/qemu"
    for package in qemu/*.deb; do
        dpkg-deb -x "$package" "$out/qemu"
    done
}

# The cloud kernels have NVMe and ext4 built in, so they boot without an initramfs.
unpack_kernel() {
    mkdir "$1"
    (cd "$1" && guest_apt apt-get download "${@:2}")
    for package in "$1"/*.deb; do
        dpkg-deb -x "$package" "$1"
    done
    cp "$(find "$1" -type f -name 'vmlinuz*')" "$out/vmlinuz-$1"
}

newest() { guest_apt apt-cache pkgnames "$1" | grep -E "^$1[0-9.]*[-+a-z0-9]*-cloud-$arch\$" | sort -V | tail -n 1; }

unpack_kernels() {
    local release
    { source_line bookworm && source_line bookworm-security; } >sources.list
    guest_apt apt-get update
    unpack_kernel 6.1 "$(newest linux-image-6.1.0-)"
    unpack_kernel 6.12 "$(newest linux-image-6.12.)"
    source_line bookworm trixie-backports >sources.list
    guest_apt apt-get update
    release=$(newest linux-binary-7.)
    unpack_kernel 7 "linux-"{base,binary,modules}"-${release#linux-binary-}"
}

bootstrap() {
    mmdebstrap --quiet --architectures="$arch" --include="$packages" "$@" \
        --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
        bookworm "$root"
}

# Running another processor's programs would change the machine's binfmt settings. So the packages
# are only unpacked, and this does the little of their scripts' work that the guest needs.
bootstrap_foreign() {
    mkdir debs
    mkdir -p "$root"/usr/{bin,sbin,lib}
    ln -s usr/{bin,sbin,lib} "$root"
    packages+=",?essential,mawk,ca-certificates"
    bootstrap --variant=extract --skip=check/empty --extract-hook="cp \"\$1\"/var/cache/apt/archives/*.deb $work/debs"
    mkdir -p "$root"/var/lib/dpkg/{info,updates}
    for package in debs/*.deb; do
        dpkg-deb --field "$package"
        printf 'Status: install ok installed\n\n'
        touch "$root/var/lib/dpkg/info/$(dpkg-deb --field "$package" Package).list"
    done >"$root/var/lib/dpkg/status"
    cp "$root/usr/share/base-passwd/passwd.master" "$root/etc/passwd"
    cp "$root/usr/share/base-passwd/group.master" "$root/etc/group"
    cp "$root/usr/share/libc-bin/nsswitch.conf" "$root/etc"
    cat "$root"/usr/share/ca-certificates/mozilla/*.crt >"$root/etc/ssl/certs/ca-certificates.crt"
    ln -s mawk "$root/usr/bin/awk"
    ln -sfn /run "$root/var/run"
    systemd-sysusers --root="$root"
    /usr/bin/python3 -m compileall -q -s "$root" "$root/usr/lib/python3.11"
}

{
    unpack_qemu
    unpack_kernels
} &
unpacking=$!
if [ "$arch" = amd64 ]; then bootstrap --variant=essential; else bootstrap_foreign; fi
wait "$unpacking"

mkdir -p "$root/usr/lib/modules"
find 6.1 6.12 7 -path '*/lib/modules/*' -prune -exec mv -t "$root/usr/lib/modules" {} +
for modules in "$root"/usr/lib/modules/*; do
    rm -rf "$modules/kernel/drivers/"{infiniband,scsi,net/ethernet}
    depmod --basedir "$root" "${modules##*/}"
done

echo guest >"$root/etc/hostname"
printf '127.0.0.1 localhost guest\n::1 localhost\n' >"$root/etc/hosts"
echo 'nameserver 127.0.0.1' >"$root/etc/resolv.conf"
useradd --prefix "$root" --create-home member
useradd --prefix "$root" --create-home outsider
systemd-machine-id-setup --root="$root"

# The second disk is a tar archive of the test. The second serial port takes its output.
cat >"$root/etc/systemd/system/guest-test.service" <<UNIT
[Unit]
Wants=dbus.service
After=dbus.service
SuccessAction=poweroff-immediate
FailureAction=poweroff-immediate

[Service]
Type=exec
Environment=HOME=/root
ExecStartPre=modprobe -a virtio_pci virtio_blk
ExecStartPre=tar -xf /dev/vda -C /
ExecStart=/opt/test/run.sh
StandardOutput=file:/dev/$port
TasksMax=infinity
OOMPolicy=continue
UNIT

: >"$out/root.img"
mke2fs -q -t ext4 -O ^has_journal -d "$root" "$out/root.img" 4G
chown -R --reference="$out" "$out"
