#!/usr/bin/env bash
# Runs the recipe in this folder: run.sh [verb] [flags]. With no arguments it runs the demo.
set -euo pipefail

recipe="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd -P)"
checkout="$(dirname "$(dirname "$recipe")")"

if [[ -z "${PYTHON:-}" ]]; then
    if python3 -Pc 'import tunebook.core' 2> /dev/null; then
        PYTHON=python3
    elif [[ -f "$checkout/scripts/venv.sh" ]]; then
        bash "$checkout/scripts/venv.sh"
        PYTHON="$checkout/.venv/bin/python"
    else
        echo "error: tunebook is not installed here. Activate its environment, or set PYTHON" >&2
        exit 2
    fi
fi
exec "$PYTHON" -P -m tunebook "$recipe" "$@"
