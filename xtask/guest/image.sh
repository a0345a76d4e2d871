#!/bin/bash
# Makes what `cargo xtask vm-test` boots, in the folder $1: a Debian 12 root image with systemd,
# Debian's 6.1, 6.12 and newest 7.x cloud kernels, and a QEMU. Needs root on Debian 12.
set -euo pipefail
out=$(realpath "$1")
work=$(mktemp -d)
trap 'rm -rf --one-file-system "$work"' EXIT
chmod 755 "$work"
cd "$work"
root=$work/root

# Unpacked and not installed: Debian's package would replace a newer qemu-utils.
unpack_qemu() {
    command -v qemu-system-x86_64 >/dev/null && return
    mkdir -p qemu/partial
    apt-get -qq -y install --download-only --no-install-recommends \
        -o Debug::NoLocking=1 -o Dir::Cache::archives="$work/qemu" qemu-system-x86
    for package in qemu/*.deb; do
        dpkg-deb -x "$package" "$out/qemu"
    done
}

# The cloud kernels have NVMe and ext4 built in, so they boot without an initramfs.
unpack_kernel() {
    local series=$1 package
    package=$(apt-cache depends "$2" | awk '/Depends: linux-image/ { print $2; exit }')
    apt-get -qq -o APT::Sandbox::User=root download "$package"
    dpkg-deb -x "$package"_*.deb "$series"
    mv "$series"/boot/vmlinuz-* "$out/vmlinuz-$series"
}

# From Debian 13's backports, by lists of our own, so that the machine's stay as they are.
unpack_kernel_7() {
    local mirror release apt
    # shellcheck disable=SC2016
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Codename: bookworm' | head -n 1)
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie-backports main" >backports.list
    mkdir -p lists/partial
    apt=(-qq -o Dir::Etc::sourcelist="$work/backports.list" -o Dir::Etc::sourceparts=-
        -o Dir::State::lists="$work/lists" -o Dir::Cache="$work/cache" -o APT::Sandbox::User=root)
    apt-get "${apt[@]}" update
    release=$(apt-cache "${apt[@]}" pkgnames linux-binary-7. | grep -- '-cloud-amd64$' | sort -V | tail -n 1)
    release=${release#linux-binary-}
    apt-get "${apt[@]}" download "linux-"{base,binary,modules}"-$release"
    for package in linux-*-"$release"_*.deb; do
        dpkg-deb -x "$package" 7
    done
    cp "$(find 7 -type f -name 'vmlinuz*')" "$out/vmlinuz-7"
}

{
    unpack_qemu
    unpack_kernel 6.1 linux-image-cloud-amd64
    unpack_kernel 6.12 linux-image-6.12-cloud-amd64
    unpack_kernel_7
} &
unpacking=$!

mmdebstrap --quiet --variant=essential \
    --include=systemd,systemd-sysv,dbus,kmod,procps,iproute2,curl,jq,python3,git \
    --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
    bookworm "$root"
wait "$unpacking"

mkdir -p "$root/usr/lib/modules"
find 6.1 6.12 7 -path '*/lib/modules/*' -prune -exec mv -t "$root/usr/lib/modules" {} +
for modules in "$root"/usr/lib/modules/*; do
    rm -rf "$modules/kernel/drivers/"{infiniband,scsi,net/ethernet}
    chroot "$root" depmod "${modules##*/}"
done

echo guest >"$root/etc/hostname"
printf '127.0.0.1 localhost guest\n::1 localhost\n' >"$root/etc/hosts"
echo 'nameserver 127.0.0.1' >"$root/etc/resolv.conf"
chroot "$root" useradd --create-home member
chroot "$root" useradd --create-home outsider
chroot "$root" systemd-machine-id-setup

# The second disk is a tar archive of the test. The second serial port takes its output.
cat >"$root/etc/systemd/system/guest-test.service" <<'UNIT'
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
StandardOutput=file:/dev/ttyS1
TasksMax=infinity
OOMPolicy=continue
UNIT

: >"$out/root.img"
mke2fs -q -t ext4 -O ^has_journal -d "$root" "$out/root.img" 4G
chown -R --reference="$out" "$out"
