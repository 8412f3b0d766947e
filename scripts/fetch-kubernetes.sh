#!/bin/bash
# Install what the Kubernetes tests run: Kubernetes, Helm and promtool in DIR/bin, the container tools from Debian.
set -euo pipefail

dir=$(realpath -m "${1:?usage: fetch-kubernetes.sh DIR}")
kubernetes=1.34.3
conda_packages=(
  "kubernetes-server=$kubernetes" "kubernetes-node=$kubernetes" "kubernetes-client=$kubernetes"
  etcd=3.4.16 kubernetes-helm=4.2.0
)
debian_packages=(buildah busybox-static containerd iproute2 openssl procps runc)

fail() { echo "error: $*" >&2; exit 1; }

if [ "$(cat "$dir/installed" 2>/dev/null)" != "${conda_packages[*]}" ]; then
  command -v micromamba >/dev/null ||
    fail "micromamba is not on PATH. Install it, then run this again: it fetches Kubernetes from conda-forge."
  action=create
  [ ! -d "$dir/conda-meta" ] || action=install
  micromamba "$action" --yes --quiet --prefix "$dir" --override-channels --channel conda-forge "${conda_packages[@]}"
  echo "${conda_packages[*]}" >"$dir/installed"
fi

missing=()
for package in "${debian_packages[@]}"; do
  [ "$(dpkg-query --show --showformat '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
done
if [ ${#missing[@]} -gt 0 ]; then
  [ "$(id -u)" = 0 ] || fail "these Debian packages are missing: ${missing[*]}. Run this again as root."
  apt-get -qq update
  DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 install --no-install-recommends "${missing[@]}"
fi

# Unpacked, since installing Debian's package would start a Prometheus server.
if [ ! -x "$dir/bin/promtool" ]; then
  work=$(mktemp -d "$dir/.fetch.XXXXXX")
  trap 'rm -rf "$work"' EXIT
  download() { (cd "$work" && apt-get -qq -o APT::Sandbox::User="$(id -un)" download prometheus); }
  download 2>/dev/null || { apt-get -qq update && download; }
  dpkg-deb --fsys-tarfile "$work"/prometheus_*.deb | tar --extract --directory "$work" ./usr/bin/promtool
  mv "$work/usr/bin/promtool" "$dir/bin/"
fi
