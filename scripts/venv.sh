#!/usr/bin/env bash
# Makes the checkout's .venv ready. Usage: venv.sh [extra]
set -euo pipefail

root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)"
venv="$root/.venv"
extra="${1:-}"
stamp="$venv/.installed-${extra:-base}"
unfinished="$venv/.installing"
ascend_stamp="$venv/.installed-ascend"
log="$venv/install.log"
cpu_builds="${TORCH_CPU_INDEX:-https://download.pytorch.org/whl/cpu}"

source "$root/core/ascend.sh"

# TUNEBOOK_CONSTRAINTS names a file of your own, or is `none` for the newest versions. torch-npu keeps its torch.
case "${TUNEBOOK_CONSTRAINTS:-}" in
    "") files=("$root/constraints/libraries.txt") ;;
    none) files=(/dev/null) ;;
    *) files=("$TUNEBOOK_CONSTRAINTS") ;;
esac
if [[ -n "${ASCEND_HOME_PATH:-}" ]]; then
    files+=("$root/constraints/ascend.txt")
elif [[ -z "${TUNEBOOK_CONSTRAINTS:-}" ]]; then
    files+=("$root/constraints/torch.txt")
fi
wanted="$root $(cat "$root/pyproject.toml" "${files[@]}" | cksum)"

# pip's output goes to the log. Of it, only the large downloads and the last stage are shown.
pip_install() {
    local large='^Downloading ([A-Za-z0-9_]+).*[(]([0-9]{3}[.][0-9] MB|[0-9.]+ GB)[)]$'
    "$venv/bin/python" -u -m pip install "${files[@]/#/--constraint=}" "$@" 2>&1 | tee -a "$log" |
        while read -r line; do
            if [[ "$line" =~ $large ]]; then
                echo "tunebook: downloading ${BASH_REMATCH[1]} (${BASH_REMATCH[2]})" >&2
            elif [[ "$line" == "Installing collected"* ]]; then
                echo "tunebook: unpacking $(($(wc -w <<< "$line") - 3)) packages" >&2
            fi
        done
}

fail() {
    tail -n 8 "$log" >&2
    echo "error: the install failed; see $log. $1" >&2
    exit 2
}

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

echo "tunebook: installing tunebook${extra:+[$extra]} into $venv; pip's output goes to $log" >&2
if [[ -n "${ASCEND_HOME_PATH:-}" ]]; then
    echo "tunebook: for Ascend, with torch-npu and the CPU build of torch" >&2
    pip_install --no-deps --index-url "$cpu_builds" torch torchvision ||
        fail "Set TORCH_CPU_INDEX to a mirror of $cpu_builds, or set PYTHON to an environment of your own"
    pip_install --editable "${root}[npu${extra:+,$extra}]" || fail "$root/constraints has the versions that it asked for"
    touch "$ascend_stamp"
else
    echo "tunebook: the first install fetches torch and transformers, about 6 GB" >&2
    pip_install --editable "$root${extra:+[$extra]}" || fail "TUNEBOOK_CONSTRAINTS=none lets pip choose the versions"
fi

echo "$wanted" > "$stamp"
echo "$wanted" > "$venv/.installed-base"
rm "$unfinished"
