#!/bin/sh
# Sets up what the role's tests need, for the tests marked `real`: podman from Debian, a pinned ansible-core,
# molecule and ansible-lint in DIR/venv, and in DIR/wheels what a host with no network installs from.
set -eu

[ $# -eq 1 ] || { echo "usage: $0 DIR" >&2; exit 2; }
mkdir -p -- "$1"
target=$(cd -- "$1" && pwd)
cd "$(dirname "$0")/.."
exec 9>"$target/lock"
flock 9

if ! { command -v podman && command -v crun && command -v ip; } >/dev/null; then
    apt-get -qq update
    DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 install --no-install-recommends \
        podman crun iproute2 >/dev/null
fi

backend=$(grep '^hatchling==' requirements-dev.lock)
wanted=$({ echo "$target $backend"; cat molecule/requirements.lock requirements.lock; } | sha256sum)
[ "$(cat "$target/ready" 2>/dev/null)" = "$wanted" ] && exit 0

rm -rf "$target/ready" "$target/venv" "$target/wheels"
"${PYTHON:-python3}" -m venv "$target/venv"
"$target/venv/bin/pip" install -q --no-deps -r molecule/requirements.lock
download() {
    # The hosts run Debian 12's Python, whichever runs here.
    "$target/venv/bin/pip" download -q --python-version 3.11 --only-binary :all: -d "$target/wheels" "$@"
}
download --no-deps -r requirements.lock
download -c requirements-dev.lock "$backend"
echo "$wanted" >"$target/ready"
echo "installed $("$target/venv/bin/pip" freeze | grep '^ansible-core==') in $target"
