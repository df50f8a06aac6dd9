#!/usr/bin/env bash
# Cross-builds the wheel for 64-bit Arm, and runs the recording tests on it with PyTorch's Arm build under qemu-user.
# It needs rustup, and Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross, qemu-user and mmdebstrap. Arguments go
# to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
arm=$PWD/target/arm
target=aarch64-unknown-linux-gnu
# Later releases for Arm bring several gigabytes of CUDA's libraries.
torch=${ARM_TORCH:-torch==2.10.0}
mkdir -p "$arm"

install() {
    .venv/bin/uv pip install --quiet --python-platform aarch64-manylinux_2_36 --python-version 3.11 --only-binary :all: \
        --target "$arm/root/usr/local/lib/python3.11/dist-packages" "$@"
}

if [ ! -e "$arm/is-set-up" ]; then
    rm -rf "$arm/root"
    rustup target add $target
    mmdebstrap --quiet --variant=extract --arch=arm64 --include=python3,libstdc++6 bookworm "$arm/root"
    install "$torch" numpy duckdb pytest pytest-timeout pytest-xdist
    # Under emulation this would take minutes.
    .venv/bin/python -m compileall -qq -j0 "$arm/root/usr" || true
    touch "$arm/is-set-up"
fi

rm -rf "$arm/wheels"
CARGO_TARGET_DIR=$arm/build CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc \
    .venv/bin/maturin build --quiet --profile "${PROFILE:-release}" --target $target --out "$arm/wheels"
install --reinstall-package marey "$arm"/wheels/*.whl

# Python takes this script for its own program, so the processes that the tests start are emulated too.
cat >"$arm/root/usr/bin/python" <<END
#!/bin/sh
exec qemu-aarch64 -L "$arm/root" -0 "$arm/root/usr/bin/python" "$arm/root/usr/bin/python3.11" "\$@"
END
chmod +x "$arm/root/usr/bin/python"
"$arm/root/usr/bin/python" -m pytest "$@"
