#!/bin/sh
# Builds a minimal Debian 12 with systemd and Python in DIR, for the tests marked `real`. Needs root.
# Several tests start from it, so they lay an overlay on it or copy it, and never write to it.
set -eu

fail() {
    echo "error: $1" >&2
    exit 1
}

[ $# -eq 1 ] || { echo "usage: [DEBIAN_MIRROR=URL] $0 DIR" >&2; exit 2; }
mkdir -p -- "$(dirname -- "$1")"
target=$(realpath -m -- "$1")

configured_mirror() {
    # shellcheck disable=SC2016  # apt expands the field itself
    apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -m 1 '/debian/$'
}

# A second caller waits here, and then finds the work done. DIR appears only once it is complete.
exec 9>"$target.lock"
flock 9
[ -x "$target/lib/systemd/systemd" ] && exit 0
[ ! -e "$target" ] || rmdir -- "$target" || fail "$target holds something else; name an empty or new directory"
[ "$(id -u)" = 0 ] || fail "debootstrap needs root"
command -v apt-get >/dev/null || fail "apt-get is needed to find a Debian mirror; run this on Debian"

if ! command -v debootstrap >/dev/null; then
    configured_mirror >/dev/null || apt-get -qq update
    DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 install --no-install-recommends \
        debootstrap >/dev/null
fi
mirror=${DEBIAN_MIRROR:-$(configured_mirror)} || fail "apt knows no Debian mirror; set DEBIAN_MIRROR"

work=$target.partial
rm -rf -- "$work"
# dpkg syncs after every file, which is most of the time taken, and a torn build is thrown away anyway.
mkdir -p -- "$work/etc/dpkg/dpkg.cfg.d"
echo force-unsafe-io >"$work/etc/dpkg/dpkg.cfg.d/unsafe-io"
# debootstrap mounts /proc and /sys in the tree; in a namespace of its own they cannot outlive it.
if ! unshare --mount --propagation private debootstrap --variant=minbase \
    --include=systemd,systemd-sysv,dbus,python3,python3-venv,ca-certificates \
    bookworm "$work" "$mirror" >"$target.log" 2>&1 9>&-; then
    tail -n 20 "$target.log" >&2
    fail "debootstrap failed; its log is $target.log"
fi
rm -f -- "$work"/etc/dpkg/dpkg.cfg.d/unsafe-io "$work"/var/cache/apt/archives/*.deb "$target.log"
mv -T -- "$work" "$target"
echo "built Debian $(cat "$target/etc/debian_version") in $target"
