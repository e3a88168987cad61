#!/usr/bin/env bash
# Install what is needed and run the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/venv.sh
exec .venv/bin/pytest --numprocesses auto --maxprocesses 4 --dist worksteal "$@"
