#!/bin/sh
# The lab's cgroups are read-only, which runc accepts only when it is told that it is rootless.
exec runc --rootless=true "$@"
