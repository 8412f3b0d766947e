#!/usr/bin/env bash
# A tour on a simulated node. It needs no GPU and no root, and leaves no file or process behind.
set -euo pipefail
cd "$(dirname "$0")/.."

TMPDIR=$(mktemp -d "${TMPDIR:-/tmp}/demo.XXX")
export TMPDIR GPU_SHARING_SIM=4xrtx5080
trap 'agent sim destroy >/dev/null; rm -rf "$TMPDIR"' EXIT

# show EXIT_CODE CAPTION WORDS...
show() {
    local expected=$1 caption=$2 code=0
    shift 2
    printf '\n# %s\n$ agent %s\n' "$caption" "$*"
    agent "$@" || code=$?
    [ "$code" = 0 ] || echo "(exit $code)"
    [ "$code" = "$expected" ] || { echo "error: the demo expected exit $expected" >&2; exit 1; }
}

show 0 "What would change? Nothing is touched yet." plan -f profiles
show 0 "Take those steps, and read the limits back." apply -f profiles
show 0 "A second apply has nothing to do." apply -f profiles
show 0 "Somebody edits a limit behind the agent's back." sim drift
show 3 "The plan shows the drift..." plan -f profiles --check
show 0 "...and apply repairs just that." apply -f profiles
show 5 "A profile that has not arrived yet leaves the last good one in force." apply -f profiles --profile late
show 0 "A job starts." sim add-client --name train
show 4 "A change that would disturb it is refused." apply -f profiles --profile time-slicing
show 0 "The job ends." sim end-clients
show 0 "The node goes back to how it was found." reset
