#!/bin/sh
# Makes the environment RELEASE with PYTHON, from the archive RELEASE.tar. `.complete` comes last, so that an
# install that was cut short is made again.
set -eu
umask 022 # `agent exec` is for every user.

unpacked=${RELEASE:?}/unpacked
trap 'rm -rf "$RELEASE.tar" "$unpacked"; [ -e "$RELEASE/.complete" ] || rm -rf "$RELEASE"' EXIT
rm -rf "$RELEASE"
"${PYTHON:?}" -m venv "$RELEASE"
"$PYTHON" -m tarfile --extract "$RELEASE.tar" "$unpacked"
cd "$unpacked"

if [ -d wheels ]; then set -- --no-index --find-links "$unpacked/wheels"; else set --; fi
set -- install --quiet --no-input --no-cache-dir --no-compile --disable-pip-version-check "$@"
if [ -d source ]; then
    "$RELEASE/bin/python" -m pip "$@" --require-hashes --no-deps --requirement source/requirements.lock
    "$RELEASE/bin/python" -m pip "$@" --no-deps ./source
else
    "$RELEASE/bin/python" -m pip "$@" ./*.whl
fi

cd /
# Users cannot write bytecode here. The Kubernetes client is most of the code, and is never loaded on bare metal.
"$RELEASE/bin/python" -m compileall -qq -j 0 -x /site-packages/kubernetes/ "$RELEASE/lib" || true
"$RELEASE/bin/agent" --version
sync --file-system "$RELEASE"
touch "$RELEASE/.complete"
