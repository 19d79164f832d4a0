#!/bin/sh
# Creates .venv on $PYTHON, or else on the first Python 3.14+ on PATH.
# .python-version's comes first: onnxruntime, which embeddings need, has no build for 3.15 yet.
set -eu

for python in ${PYTHON:-"python$(cat .python-version)" python3 python}; do
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 14))' 2>/dev/null || continue
    # Debian and Ubuntu ship Python without the part that puts pip into an environment.
    if ! "$python" -c 'import ensurepip' 2>/dev/null; then
        sh ops/dev/install.sh "$("$python" -c 'import sys; print("python3.%d-venv" % sys.version_info[1])')"
    fi
    "$python" -m venv .venv
    exit
done

echo "acmi-bus needs Python 3.14 or newer. Install one, or name it: make PYTHON=/path/to/python3" >&2
exit 1
