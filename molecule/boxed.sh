#!/bin/bash
# Runs COMMAND in private namespaces, with no network, where podman can boot systemd. Needs root.
# Every process and mount ends with it. systemd must make cgroups, so it gets one new leaf and sees no other.
set -euo pipefail
[ $# -gt 0 ] || { echo "usage: $0 COMMAND..." >&2; exit 2; }

if [ "$1" != --inside ]; then
  [ "$(id -u)" = 0 ] || { echo "error: booting containers needs root" >&2; exit 1; }
  project=$(cd "$(dirname "$0")/.." && pwd)
  export PATH=$project/.cache/ansible/venv/bin:$PATH
  scratch=$(mktemp -d /var/tmp/molecule.XXXXXX)
  leaf=$(mktemp -d "$(findmnt -nt cgroup2 -o TARGET | head -n 1)$(sed -n 's/^0:://p' /proc/self/cgroup)/molecule.XXXXXX")
  # shellcheck disable=SC2329  # the trap calls it
  clean() {
    kill -KILL "$box" 2>/dev/null || true
    for _ in $(seq 600); do grep -q 'populated 1' "$leaf/cgroup.events" || break; sleep 0.1; done
    find "$leaf" -depth -type d -delete
    rm -rf "$scratch"
  }
  trap clean EXIT
  (
    echo $BASHPID >"$leaf/cgroup.procs"
    exec unshare --mount --propagation private --net --pid --uts --ipc --cgroup --mount-proc --kill-child \
      bash "$0" --inside "$scratch" "$@"
  ) <&0 &
  box=$!
  wait $box
  exit
fi

[ $$ = 1 ] || { echo "error: --inside is for this script's own use" >&2; exit 2; }
ip link set lo up
mount --bind "$2" /var/lib
shift 2
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /dev/shm
umount --recursive /sys/fs/cgroup
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount -o remount,bind,ro /sys
mount --bind -o ro /proc/sys /proc/sys
export ANSIBLE_HOME=/var/lib/ansible MOLECULE_BOXED=1
"$@" <&0 &
wait $!
