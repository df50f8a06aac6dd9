#!/bin/sh
# Regenerates src/bindings.rs from NVIDIA's wheels. Run it as `make bindings`; it needs libclang.
set -eu
here=$(dirname "$0")
headers=target/nvidia/newest
[ -x target/tools/bin/bindgen ] || cargo install --debug --locked --root target/tools bindgen-cli --version 0.73.2
[ -d $headers ] || .venv/bin/pip install --no-deps --target $headers \
    nvidia-cuda-cupti==13.5.76 nvidia-cuda-runtime==13.5.76 nvidia-cuda-crt==13.5.79
include=$headers/nvidia/cu13/include

records='Kernel13|Memcpy7|MemcpyPtoP5|Memset5|API|Synchronization2|CudaEvent3|Marker2|Overhead3'
target/tools/bin/bindgen $include/cupti.h --no-doc-comments --no-layout-tests --no-derive-debug --use-core \
    --default-enum-style consts --no-prepend-enum-name --formatter none --generate types,vars \
    --allowlist-type "CUpti_Activity($records)" --allowlist-type 'CUptiResult|CUpti_ActivityThreadIdType' \
    --opaque-type CUaccessPolicyWindow_st --output "$here/src/bindings.rs" -- -I$include
rustfmt --edition 2024 "$here/src/bindings.rs"
