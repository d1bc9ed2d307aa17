#!/usr/bin/env bash
# Makes the checkout's .venv ready. Usage: venv.sh [extra]
set -euo pipefail

root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)"
venv="$root/.venv"
extra="${1:-}"
stamp="$venv/.installed-${extra:-base}"
unfinished="$venv/.installing"
wanted="$root $(cksum < "$root/pyproject.toml")"

is_ready() {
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
echo "tunebook: the first install fetches torch and transformers, about 6 GB" >&2
"$venv/bin/python" -m pip install --editable "$root${extra:+[$extra]}" >&2

echo "$wanted" > "$stamp"
echo "$wanted" > "$venv/.installed-base"
rm "$unfinished"
