# shellcheck shell=bash
# For the scripts that run tests: runs tests side by side, and counts their outcomes.

# A test that exits with this is skipped, for the reason on its last line.
SKIP=77
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
names=()

skip() {
    echo "$*"
    return $SKIP
}

# within SECONDS COMMAND...: as timeout does, but first shows where the command's threads are stuck.
within() {
    local seconds=$1 command watchdog status=0
    shift
    "$@" <&0 &
    command=$!
    (
        # This ends early if the command does.
        timeout "$seconds" tail --pid=$command --sleep-interval=0.05 -f /dev/null && exit
        echo "out of time after $seconds s" >&2
        "$(dirname "${BASH_SOURCE[0]}")/stacks" $command >&2
        kill -KILL $command
    ) >/dev/null &
    watchdog=$!
    wait $command || status=$?
    wait $watchdog
    return $status
}

# start NAME COMMAND...: runs a test in the background, once fewer than $at_once are running.
start() {
    local log=$scratch/${#names[@]}
    names+=("$1")
    shift
    while [ "$(jobs -pr | wc -l)" -ge "${at_once:?}" ]; do wait -n || true; done
    { "$@" && echo 0 >"$log.status" || echo $? >"$log.status"; } </dev/null >"$log" 2>&1 &
}

# Waits for the tests, shows the output of those that failed, and fails if any did.
finish() {
    local passed=0 failed=0 skipped=0 index status
    wait
    for index in "${!names[@]}"; do
        status=$(cat "$scratch/$index.status")
        if [ "$status" = 0 ]; then
            passed=$((passed + 1))
            [ -z "${VERBOSE-}" ] || { echo "ok ${names[index]}" && sed 's/^/    /' "$scratch/$index"; }
        elif [ "$status" = $SKIP ]; then
            skipped=$((skipped + 1))
            echo "SKIPPED ${names[index]}: $(tail -n 1 "$scratch/$index")"
        else
            failed=$((failed + 1))
            echo "FAILED ${names[index]}, with exit status $status"
            tail -n 200 "$scratch/$index" | sed 's/^/    /'
        fi
    done
    echo "$passed passed, $failed failed$([ $skipped = 0 ] || echo ", $skipped skipped")"
    [ $failed = 0 ]
}
