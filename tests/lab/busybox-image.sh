#!/bin/bash
# Build an image of Debian's static busybox that sleeps, as ./busybox.tar. It is the pods' sandbox image too.
set -euo pipefail
name=${1:?usage: busybox-image.sh NAME}
buildah=(buildah --root "$PWD/buildah" --storage-driver vfs)

mkdir -p busybox/bin
cp "$(command -v busybox)" busybox/bin/
chroot busybox /bin/busybox --install -s /bin
container=$("${buildah[@]}" from scratch)
"${buildah[@]}" copy --quiet "$container" busybox /
"${buildah[@]}" config --env PATH=/bin --cmd '/bin/sleep 2147483647' "$container"
"${buildah[@]}" commit --quiet "$container" "docker-archive:busybox.tar:$name"
