#!/usr/bin/env bash
# Fails if the schema breaks that of the released commit, which DEVELOPERS.md names.
set -euo pipefail
cd "$(dirname "$0")/.."

released=$(grep -osE 'Released commit: `?[0-9a-f]{7,40}' DEVELOPERS.md | grep -oE '[0-9a-f]{7,40}$' || true)
if [[ -z "$released" ]]; then
  echo "No released commit yet, so there is no schema to break."
else
  buf breaking --against ".git#ref=$released"
fi
