#!/usr/bin/env bash
# Unpacks Debian's arm64 Python and kvrelay's aarch64 wheels into a folder (5 GB), without root.
# It leaves a command there for each emulated core, such as FOLDER/neoverse-n1/python.
# Usage: set_up.sh FOLDER PIP. It needs Debian 12 and its package qemu-user.
set -euo pipefail
command -v qemu-aarch64 >/dev/null || { echo "First install Debian's qemu-user." >&2; exit 1; }
project=$(cd "$(dirname "$0")/../.." && pwd)
folder=$(mkdir -p "$1" && cd "$1" && pwd)
pip=$2

if [ ! -e "$folder/root" ]; then
    mkdir -p "$folder"/apt/{lists,cache/archives}/partial
    touch "$folder/apt/status"
    apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64
        -o "Dir::State::Lists=$folder/apt/lists" -o "Dir::State::Status=$folder/apt/status"
        -o "Dir::Cache=$folder/apt/cache" -o "APT::Sandbox::User=$(id -un)")
    "${apt[@]}" update
    "${apt[@]}" install -y --download-only --no-install-recommends python3.11 libstdc++6 libgomp1
    for package in "$folder"/apt/cache/archives/*.deb; do
        dpkg-deb -x "$package" "$folder/unpacked"
    done
    mv "$folder/unpacked" "$folder/root"
fi

if [ ! -e "$folder/site" ]; then
    # These have no aarch64 wheel. On a real host pip builds them from their source, as here.
    "$pip" wheel -q --no-deps --no-binary coremltools -w "$folder/wheels" \
        coremltools==9.0 antlr4-python3-runtime==4.9.3
    platforms=(--platform manylinux2014_aarch64)
    for glibc in $(seq 17 36); do platforms+=(--platform "manylinux_2_${glibc}_aarch64"); done
    "$pip" install -q --upgrade --only-binary :all: --python-version 3.11 "${platforms[@]}" \
        --find-links "$folder/wheels" --target "$folder/installed" "$project[heic]"
    rm -r "$folder/installed/kvrelay"  # the checkout's is used
    mv "$folder/installed" "$folder/site"
fi

# qemu shows the host's /proc and /sys, by which LLVM, torch and XNNPACK would judge the CPU. So
# each core has a root of its own, with the files that Linux would give on it.
core() {
    local root=$folder/$1 model=$2 part=$3 features=$4
    local registers=$root/sys/devices/system/cpu/cpu0/regs/identification
    mkdir -p "$root/proc" "$registers"
    ln -sfn ../root/usr "$root/usr"
    ln -sfn ../root/lib "$root/lib"
    echo "0x00000000410f${part}0" > "$registers/midr_el1"
    for number in $(seq 0 $(($(nproc --all) - 1))); do
        printf '%s\t: %s\n' processor "$number" Features "$features" "CPU implementer" 0x41 \
            "CPU architecture" 8 "CPU variant" 0x0 "CPU part" "0x$part" "CPU revision" 0
        echo
    done > "$root/proc/cpuinfo"
    # With -0, sys.executable is this script, so that child processes are emulated too.
    cat > "$root/python" <<END
#!/bin/sh
export PYTHONHOME="$folder/root/usr" PYTHONPATH="$project/services:$project/client:$folder/site"
exec qemu-aarch64 -cpu $model -L "$root" -0 "\$0" "$folder/root/usr/bin/python3.11" "\$@"
END
    chmod +x "$root/python"
}
dotprod="fp asimd aes pmull sha1 sha2 crc32 cpuid atomics fphp asimdhp asimdrdm lrcpc dcpop asimddp"
core neoverse-n1 neoverse-n1 d0c "$dotprod"
core neoverse-v1 max,sve256=on,sme=off,pauth=off d40 "$dotprod jscvt fcma asimdfhm sve i8mm bf16"
