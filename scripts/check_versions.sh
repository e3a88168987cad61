#!/usr/bin/env bash
# Install the oldest and the newest versions that pyproject.toml allows, as a user would: each in a
# new environment, with no pin. Run the demo and a quick part of the tests in each.
#
#     scripts/check_versions.sh [oldest] [newest]
#
# They stay in .venv-oldest and .venv-newest, about 6 GB each on Linux, for check_cuda.sh.
# OLDEST_PYTHON and NEWEST_PYTHON name other interpreters than those that uv finds or downloads.
set -euo pipefail
cd "$(dirname "$0")/.."
checkout=$PWD

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
python3 -m venv "$work/tools"
"$work/tools/bin/pip" install --quiet --disable-pip-version-check uv
uv=$work/tools/bin/uv

# Between them, these use every dependency.
quick_tests=(
    tests/config tests/io tests/model tests/metrics tests/report tests/inference
    tests/step/test_engine.py tests/commands/test_cli.py tests/test_files.py tests/test_stored_formats.py
)

check() {
    local venv=$checkout/.venv-$1 python=$2 resolution=$3
    echo "== The $1 versions"
    "$uv" venv --quiet --clear --python "$python" "$venv"
    "$uv" pip install --quiet --python "$venv" --resolution "$resolution" --only-binary :all: \
        --requirements pyproject.toml
    "$uv" pip install --quiet --python "$venv" --reinstall-package segtrain --no-deps .
    "$venv/bin/python" --version
    "$uv" pip tree --python "$venv" --package segtrain --depth 1
    (cd "$work" && "$venv/bin/segtrain" demo "demo-$1")
    "$uv" pip install --quiet --python "$venv" pytest pytest-xdist hypothesis
    "$venv/bin/pytest" --quiet --numprocesses auto --maxprocesses 4 "${quick_tests[@]}"
}

[ $# -gt 0 ] || set -- oldest newest
for end in "$@"; do
    case $end in
        oldest) check oldest "${OLDEST_PYTHON:-3.11}" lowest-direct ;;
        newest) check newest "${NEWEST_PYTHON:-3.13}" highest ;;
        *) echo "error: $end is neither oldest nor newest." >&2; exit 2 ;;
    esac
done
