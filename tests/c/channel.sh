#!/usr/bin/env bash
# Checks frames_publish and frames_subscribe against the CPU reference, on whichever driver CURAIL_DRIVER
# chooses. Usage: channel.sh BIN_DIR
set -euo pipefail

bin=${1:?usage: channel.sh BIN_DIR}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export LC_ALL=C

fail() { echo "FAILED: channel: $*" >&2 && exit 1; }
publish() { timeout 100 "$bin/frames_publish" --channel "$work/channel" "$@"; }
subscribe() { timeout 100 "$bin/frames_subscribe" --channel "$work/channel"; }

# refuses MESSAGE COMMAND...: must exit with 1, so not by a signal, and say so.
refuses() {
    local status=0
    "${@:2}" 2>"$work/error" || status=$?
    [ $status = 1 ] || fail "'${*:2}' exits with $status, not 1"
    grep -q -e "$1" "$work/error" || fail "'${*:2}' does not say '$1', but: $(cat "$work/error")"
}

for clip in 1x1:10 8x8:0 1281x721:9 33x17:60; do
    size=${clip%:*}
    "$bin/frames_reference" --size "$size" --generate "${clip#*:}" >"$work/video"
    "$bin/frames_reference" --size "$size" <"$work/video" >"$work/expected"
    subscribe >"$work/early" &
    early=$!
    publish --subscribers 2 --size "$size" <"$work/video" &
    publisher=$!
    subscribe >"$work/late" || fail "a subscriber fails on $clip"
    wait $early || fail "a subscriber fails on $clip"
    wait $publisher || fail "the publisher fails on $clip"
    for output in early late; do cmp "$work/expected" "$work/$output" || fail "$clip differs"; done
    [ ! -e "$work/channel" ] || fail "the socket is left behind"
done

subscribe >"$work/early" &
early=$!
head -c $((5 * 33 * 17 * 3 + 9)) "$work/video" | refuses "inside a frame" publish --size 33x17 --subscribers 1
wait $early || fail "the subscriber fails on an input that is cut"
head -c $((5 * 33 * 17)) "$work/expected" | cmp - "$work/early" || fail "whole frames are lost"

exec </dev/null
refuses usage publish --size 4x4
refuses usage "$bin/frames_subscribe"
refuses "bad --size" publish --size 4x0 --subscribers 1
refuses "bad --subscribers" publish --size 4x4 --subscribers -1
echo precious >"$work/channel"
refuses "is not a socket" publish --size 4x4 --subscribers 0
[ "$(cat "$work/channel")" = precious ] || fail "a file is lost"

echo "ok: channel"
