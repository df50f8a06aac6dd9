#!/usr/bin/env bash
# Installs marey in each of the three ways, into an empty environment outside the checkout, and uses it there.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH VIRTUAL_ENV PYO3_PYTHON
# The two builds from source share their dependencies.
export CARGO_TARGET_DIR=$scratch/target
PYTHONPATH=$checkout/tests "$checkout/.venv/bin/python" -c \
    "from clusters import *; Cluster(4, 8, slow=2).write(Path('trace'))"

for source in "$checkout"/dist/marey-*-abi3-*.whl "$checkout"/dist/marey-*.tar.gz "git+file://$checkout"; do
    rm -rf environment
    "${PYTHON:-python3}" -m venv environment
    environment/bin/pip install --quiet --no-cache-dir "$source"
    if environment/bin/python -c "import torch" 2>/dev/null; then exit 1; fi
    environment/bin/marey analyze trace >analysis
    grep -q "^Straggler: rank 2" analysis
    environment/bin/marey report trace -o report.html >/dev/null
    MAREY_RECORD=recorded environment/bin/python -c "import marey; marey.step(); marey.step()"
    environment/bin/marey check recorded >/dev/null
    cc -I"$(environment/bin/python -c "import marey; print(marey.get_include())")" -o program -xc - -ldl \
        <<<$'#include <marey.h>\nint main(void) { marey_step(); marey_step(); }'
    environment/bin/marey record -o injected -- ./program
    environment/bin/marey check injected >/dev/null
    "$checkout/.venv/bin/uv" pip install --quiet --python environment/bin/python torch numpy
    environment/bin/marey demo -o demo >analysis
    grep -q "^Straggler: rank 1" analysis
    rm -r demo recorded injected report.html
    echo "works: $source"
done
