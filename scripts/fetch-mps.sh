#!/bin/sh
# Unpacks NVIDIA's MPS programs from Debian non-free into DIR/535 and DIR/550, for the tests marked `real`.
# Their licence keeps them out of the repository. apt works on private lists, so its own set-up is untouched.
set -eu

fail() {
    echo "error: $1" >&2
    exit 1
}

[ $# -eq 1 ] || { echo "usage: [DEBIAN_MIRROR=URL] $0 DIR" >&2; exit 2; }
mkdir -p -- "$1"
target=$(cd -- "$1" && pwd)

configured_mirror() {
    # shellcheck disable=SC2016  # apt expands the field itself
    apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -m 1 '/debian/$'
}

private_apt() {
    apt-get -qq -o Dir::Etc::sourcelist="$work/sources.list" -o Dir::Etc::sourceparts=- \
        -o Dir::State::lists="$work/lists" -o Dir::State::status=/dev/null -o Dir::Cache="$work" \
        -o Acquire::Languages=none -o Acquire::Retries=3 -o APT::Sandbox::User="$(id -un)" "$@"
}

fetch() {
    major=$1 suite=$2
    [ -x "$target/$major/usr/bin/nvidia-cuda-mps-control" ] && return
    command -v apt-get >/dev/null || fail "apt-get is needed to download nvidia-cuda-mps; run this on Debian"
    mirror=${DEBIAN_MIRROR:-$(configured_mirror)} || fail "apt knows no Debian mirror; set DEBIAN_MIRROR"

    work=$(mktemp -d "$target/.fetch.XXXXXX")
    trap 'rm -rf "$work"' EXIT
    mkdir -p "$work/lists/partial"
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite non-free" \
        >"$work/sources.list"
    private_apt update
    (cd "$work" && private_apt download nvidia-cuda-mps)

    version=$(dpkg-deb --field "$work"/*.deb Version)
    [ "${version%%.*}" = "$major" ] || fail "Debian $suite now has nvidia-cuda-mps $version, not $major"
    dpkg-deb --extract "$work"/*.deb "$work/root"
    rm -rf "${target:?}/$major"
    mv "$work/root" "$target/$major"
    rm -rf "$work"
    echo "fetched nvidia-cuda-mps $version"
}

fetch 535 bookworm
fetch 550 trixie
