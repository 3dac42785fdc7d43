# shellcheck shell=bash
# Sourced by the checks that build the kernels in another way than `pip install` does.
# Each works in build/NAME, which it keeps so that the next run compiles only what changed.

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
work=$checkout/build/$(basename "$0")
python=$checkout/.venv/bin/python
mkdir -p "$work"

# need PACKAGES PROGRAM...: stops unless every program is installed.
need() {
  local program
  for program in cmake ninja "${@:2}"; do
    command -v "$program" >/dev/null && continue
    echo "$program is missing. On Debian, run: apt-get install cmake ninja-build $1" >&2
    exit 2
  done
}

# build_package CMAKE_OPTION...: leaves in $work/package a copy of rowmill with these kernels.
build_package() {
  local nanobind built
  nanobind=$("$python" -m nanobind --cmake_dir)
  cmake -S "$checkout" -B "$work/objects" -G Ninja --log-level=WARNING \
    -DPython_EXECUTABLE="$python" -Dnanobind_DIR="$nanobind" "$@"
  cmake --build "$work/objects" --parallel "$(nproc)"
  rm -rf "$work/package"
  mkdir "$work/package"
  tar -C "$checkout/src" --exclude '_kernels*' -c rowmill | tar -C "$work/package" -x
  built=$(find "$work/objects" -name '_kernels*.so' -o -name '_kernels*.pyd')
  cp "$built" "$work/package/rowmill/_kernels.${built##*.}"
}

# install_wheels PLATFORMS PACKAGE...: puts another system's packages in $work/wheels.
install_wheels() {
  test -d "$work/wheels" && return
  local platforms
  read -ra platforms <<<"$1"
  "$python" -m pip install --quiet --target "$work/wheels" --only-binary :all: \
    --no-compile --python-version 3.11 "${platforms[@]/#/--platform=}" "${@:2}"
}

# Arguments for pytest. They leave out the suite's own conftest.py, which needs far more packages.
# shellcheck disable=SC2034
kernel_tests=(
  -q -p no:cacheprovider -p pytest_timeout --confcutdir tests/backends/cpu
  tests/backends/cpu/test_{kernels,sampler,identical,features,bytes,blocks}.py
)
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 OPENBLAS_NUM_THREADS=1
cd "$checkout" || exit
