#!/usr/bin/env bash
# Install what is needed, then train, validate and predict on phantom scans.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)

"$checkout/scripts/venv.sh"
exec "$checkout/.venv/bin/segtrain" demo "$@"
