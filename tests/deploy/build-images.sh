#!/bin/bash
# Build deploy/Containerfile on the Debian in ROOTFS as ./agent.tar, and a stand-in for NVIDIA's image as ./stock.tar.
# Run it in a private mount namespace.
set -euo pipefail
rootfs=${1:?usage: build-images.sh ROOTFS}
repository=$(realpath "$(dirname "$0")/../..")

# In memory, where an overlay works whatever the disk's file system, and gone with the namespace.
mkdir storage
mount -t tmpfs tmpfs storage
buildah=(buildah --root "$PWD/storage/root" --runroot "$PWD/storage/run" --storage-driver overlay)

base=$("${buildah[@]}" from scratch)
cp -a "$rootfs/." "$("${buildah[@]}" mount "$base")"
"${buildah[@]}" commit --quiet --rm "$base" localhost/debian

# pip has to trust whatever this machine trusts.
"${buildah[@]}" build --isolation chroot --pull-never --build-arg BASE=localhost/debian \
  --volume /etc/ssl/certs:/etc/ssl/certs:ro --file "$repository/deploy/Containerfile" \
  --tag "docker-archive:$PWD/agent.tar:localhost/gpu-sharing-agent:old" "$repository"

stock=$("${buildah[@]}" from scratch)
"${buildah[@]}" copy --quiet "$stock" "$(command -v busybox)" /opt/nvidia-device-plugin
"${buildah[@]}" copy --quiet "$stock" "$(command -v busybox)" /bin/sh
"${buildah[@]}" copy --quiet --chmod 755 "$stock" "$repository/tests/deploy/stock-plugin.sh" /bin/nvidia-device-plugin
"${buildah[@]}" commit --quiet "$stock" docker-archive:stock.tar:localhost/stock:lab
