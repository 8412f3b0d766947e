#!/bin/sh
# Generates the message classes of agent/plugin/wire/*.proto. Usage: stubs.sh [OUTPUT_ROOT]
# The generated code refuses a protobuf older than the one in its header: keep pyproject.toml's floor at that.
set -eu
cd "$(dirname "$0")/.."
out=${1:-.}
exec "${PYTHON:-.venv/bin/python}" -m grpc_tools.protoc -I. --python_out="$out" --pyi_out="$out" \
    agent/plugin/wire/*.proto
