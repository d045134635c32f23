#!/usr/bin/env bash
# Cross-compiles the portable kernels for aarch64, and runs their tests on an emulated Python.
# Needs micromamba, and Debian's g++-aarch64-linux-gnu and qemu-user. The argument is a Python that has pip.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$1 work=$PWD/build/aarch64

if [ ! -e "$work/ready" ]; then
  micromamba create --yes --quiet --platform linux-aarch64 --prefix "$work/env" --channel conda-forge python=3.11
  install() {
    "$python" -m pip install --quiet --target "$work/packages" --python-version 3.11 --only-binary :all: \
      --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 "$@"
  }
  # PyTorch is only the oracle here. This release is a small CPU build on ARM, but pip would add this host's CUDA.
  install --no-deps torch==2.9.1
  install transformers gguf nanobind psutil pydantic pytest hypothesis jinja2 networkx sympy
  touch "$work/ready"
fi

rm -rf "$work/lamina" "$work/objects" && mkdir "$work/objects" && cp -r src/lamina "$work" && rm -f "$work"/lamina/*.so
nanobind=$work/packages/nanobind
for source in csrc/*.cpp csrc/*/*.cpp "$nanobind/src/nb_combined.cpp"; do
  printf '%s\0' "$source" "-o$work/objects/${source//\//-}.o"
done | xargs -0 -n 2 -P "$(nproc)" aarch64-linux-gnu-g++ -c -O3 -std=c++17 -fPIC -pthread -fvisibility=hidden \
  -ffp-contract=fast -fno-math-errno -fno-strict-aliasing -Wno-psabi -DLAMINA_ISA=portable -Icsrc \
  -I"$work/env/include/python3.11" -I"$nanobind/include" -I"$nanobind/ext/robin_map/include"
aarch64-linux-gnu-g++ -shared -pthread -o "$work/lamina/_native.so" "$work"/objects/*.o

run_tests() {
  PYTHONPATH=$work:$work/packages qemu-aarch64 -cpu "$1" -L /usr/aarch64-linux-gnu "$work/env/bin/python3.11" \
    -m pytest -q -p no:cacheprovider "${@:2}" -k "not avx and not forked"  # An emulated Python cannot start another.
}
run_tests neoverse-n1 tests/backends/cpu  # It has sdot.
run_tests max,sve=off,sme=off,pauth=off tests/backends/cpu/test_{quantized,grouped}_linear.py  # It has smmla too.
