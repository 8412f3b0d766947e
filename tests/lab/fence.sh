#!/bin/bash
# PID 1 of the lab's namespaces: fence the host off, then live until stdin closes. Every process and mount of
# the lab ends with it. A privileged pod still gets the real kernel's /proc and cgroups: run only our own code.
set -euo pipefail
address=${1:?usage: fence.sh SERVICE_ADDRESS}
[ $$ = 1 ] || { echo "error: run this only as PID 1 of private namespaces, as tests/support/lab.py does" >&2; exit 1; }

hostname lab
ip link set lo up
ip address add "$address/32" dev lo

mkdir log sysctl
mount -t tmpfs -o mode=755 tmpfs /var/lib
mount --bind log /var/log
mount -t tmpfs tmpfs /run

# A /dev without the host's disks, since pods mount it, and tests add device nodes to it.
mkdir dev
mount -t tmpfs -o mode=755 tmpfs dev
cp -a /dev/{null,zero,full,random,urandom,tty,kmsg,fd,stdin,stdout,stderr} dev/
mkdir dev/pts dev/shm
ln -s pts/ptmx dev/ptmx
mount --move dev /dev
mount -t devpts -o newinstance,ptmxmode=666 devpts /dev/pts
mount -t tmpfs tmpfs /dev/shm

for target in $(findmnt --submounts --noheadings --list --output TARGET /sys); do
  mount -o remount,bind,ro "$target"
done
mount --bind -o ro /proc/sys /proc/sys

# The kubelet insists on these values, so it is shown private files that hold them.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
  kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
  name=${setting%=*}
  echo "${setting#*=}" >"sysctl/${name##*/}"
  mount --bind "sysctl/${name##*/}" "/proc/sys/$name"
done

# For pods' mountPropagation. The mounts were made private first, so none of this reaches the host.
mount --make-rshared /

echo fenced
read -r || true
