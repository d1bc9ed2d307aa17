#!/usr/bin/env bash
# Makes the checkout's .venv ready. Usage: venv.sh [extra]
set -euo pipefail

root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)"
venv="$root/.venv"
extra="${1:-}"
stamp="$venv/.installed-${extra:-base}"
unfinished="$venv/.installing"
wanted="$root $(cksum < "$root/pyproject.toml")"

# torch_npu needs CANN, and the CPU build of exactly its own torch version. These are the vendor's recommendation.
ascend_torch=(torch==2.12.0 torchvision==0.27.0)
ascend_plugin="torch-npu==2.12.0.*"
cpu_builds="${TORCH_CPU_INDEX:-https://download.pytorch.org/whl/cpu}"
ascend_stamp="$venv/.installed-ascend"

is_ready() {
    [[ -z "${ASCEND_HOME_PATH:-}" || -e "$ascend_stamp" ]] || return 1
    [[ -x "$venv/bin/python" && ! -e "$unfinished" && "$(cat "$stamp" 2> /dev/null)" == "$wanted" ]]
}

is_ready && exit 0

# Several launches may start at once on a shared file system.
if command -v flock > /dev/null; then
    exec 9> "$root/.venv.lock"
    flock 9
    is_ready && exit 0
fi

if ! python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "error: tunebook needs Python 3.11 or newer as python3" >&2
    exit 2
fi

if [[ -e /dev/davinci_manager && -z "${ASCEND_HOME_PATH:-}" ]]; then
    echo "error: this host has Ascend NPUs, but no CANN in its environment. Install CANN 9.1 and source its set_env.sh" >&2
    exit 2
fi

if [[ -n "${ASCEND_HOME_PATH:-}" && -x "$venv/bin/python" && ! -e "$ascend_stamp" && ! -e "$unfinished" ]]; then
    echo "error: $venv was made without CANN, so its torch cannot use NPUs. Remove it and run this again" >&2
    exit 2
fi

if [[ -e "$unfinished" ]]; then
    # pip takes a half-written package for an installed one, so only a new environment is safe.
    echo "tunebook: the last install into $venv did not finish; starting it again" >&2
    find "$venv" -mindepth 1 -maxdepth 1 ! -name .installing -exec rm -rf {} +
fi
mkdir -p "$venv"
touch "$unfinished"
if [[ ! -x "$venv/bin/python" || ! -x "$venv/bin/pip" ]]; then
    echo "tunebook: creating $venv" >&2
    python3 -m venv "$venv"
fi

echo "tunebook: installing tunebook${extra:+[$extra]} and its dependencies into $venv" >&2
pip_install=("$venv/bin/python" -m pip install)
if [[ -n "${ASCEND_HOME_PATH:-}" ]]; then
    echo "tunebook: for Ascend, that is $ascend_plugin and the CPU builds of ${ascend_torch[*]}" >&2
    if ! "${pip_install[@]}" --no-deps --index-url "$cpu_builds" "${ascend_torch[@]}" >&2 ||
        ! "${pip_install[@]}" "${ascend_torch[@]}" "$ascend_plugin" --editable "$root${extra:+[$extra]}" >&2; then
        echo "error: that failed. Set TORCH_CPU_INDEX to a mirror of $cpu_builds, or set PYTHON to an environment" \
            "that has $ascend_plugin, the CPU builds of ${ascend_torch[*]}, and \`pip install $root\`" >&2
        exit 2
    fi
    touch "$ascend_stamp"
else
    echo "tunebook: the first install fetches torch and transformers, about 6 GB" >&2
    "${pip_install[@]}" --editable "$root${extra:+[$extra]}" >&2
fi

echo "$wanted" > "$stamp"
echo "$wanted" > "$venv/.installed-base"
rm "$unfinished"
