#!/bin/sh
# Puts this suite's tools in the current folder. Needs micromamba, npm, and Debian 12's package lists.
set -eu
rm -rf bun conda debian pnpm10 pnpm12 yarn

micromamba create -q -y -p "$PWD/conda" -c conda-forge \
    bun=1.3.11 deno=2.8.0 dotnet-sdk=10.0.401 gnupg=2.5.18 gradle=9.3.1 maven=3.9.16 micromamba=2.9.0 \
    openjdk=25.0.1 postgresql=18.1 pre-commit=4.7.0 redis-server=8.8.0 terraform=1.15.5

from_npm() {
    npm install --silent --no-audit --no-fund --global --prefix "$PWD/$1" "$2"
}
from_npm bun bun@1.5.0
from_npm pnpm10 pnpm@10.34.10
from_npm pnpm12 pnpm@12.31.0
from_npm yarn yarn@1.22.22

# The release pins these. An exact version would leave the archive with the next security update.
mkdir debian
cd debian
apt-get -qq download rbenv bind9-dnsutils bind9-libs \
    libfstrm0 libjemalloc2 libjson-c5 liblmdb0 libmaxminddb0 libprotobuf-c1 libuv1 libxml2
for package in *.deb; do
    dpkg -x "$package" .
    rm "$package"
done
