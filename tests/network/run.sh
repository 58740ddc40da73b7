#!/usr/bin/env bash
# Runs the scenario in network, mount and process namespaces of its own. Every link, mount and
# process that it makes ends with them, however it ends.
set -euo pipefail
python=$1
PATH=$PATH:/usr/sbin:/sbin

if [[ $EUID != 0 ]]; then
    echo "make test-network needs root, to make network namespaces." >&2
    exit 1
fi
for program in haproxy dnsmasq ip bridge unshare; do
    if ! command -v "$program" >/dev/null; then
        echo "make test-network needs $program: apt-get install haproxy dnsmasq-base iproute2 util-linux" >&2
        exit 1
    fi
done

unshare --net --mount --pid --mount-proc --kill-child \
    env KVRELAY_TEST_SANDBOX=1 "$python" -m pytest --capture=no tests/network/scenario.py &
# unshare ignores gentler signals. Once it has ended by itself, there is no job to kill.
trap 'jobs -pr | xargs --no-run-if-empty kill -KILL' EXIT
wait $!
