#!/usr/bin/env bash
# Runs nox in the checkout's .venv, or with $PYTHON. Arguments go to nox: -s glm4v_moe picks a session.
set -euo pipefail

cd "$(dirname "${BASH_SOURCE[0]}")/.."
source core/ascend.sh
if [[ -z "${PYTHON:-}" ]]; then
    bash scripts/venv.sh dev
    PYTHON="$PWD/.venv/bin/python"
fi
[[ $# -gt 0 ]] || set -- -s lint typecheck tests
exec "$PYTHON" -m nox "$@"
