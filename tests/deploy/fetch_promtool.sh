#!/usr/bin/env bash
# Unpacks Debian's promtool to the path given. It installs nothing, and needs no root.
# conda-forge's build of Prometheus has no promtool.
set -euo pipefail
target=$(realpath "$1")
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
cd "$work"
mkdir -p lists/partial cache
apt=(apt-get -qq -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work/cache" -o "APT::Sandbox::User=$(id -un)")
"${apt[@]}" update
# Later releases give it a package of its own.
"${apt[@]}" download promtool 2>/dev/null || "${apt[@]}" download prometheus
dpkg-deb --extract ./*.deb files
install files/usr/bin/promtool "$target"
