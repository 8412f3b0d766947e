#!/bin/sh
# Plays NVIDIA's device plugin: it prints its config at start and at each SIGHUP, and exits if there is none.
# The agent knows the plugin by its executable's name, so this moves to a copy of busybox that has that name.
[ $# = 1 ] || exec -a sh /opt/nvidia-device-plugin "$0" named

load() {
    [ -e /mps/.ready ] || echo "there is no marker"
    while read -r line; do echo "$line"; done <"$CONFIG_FILE" || exit 1
}
trap load HUP
trap exit TERM
load
while :; do
    sleep 1 &
    wait
done
