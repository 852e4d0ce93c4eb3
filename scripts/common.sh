# shellcheck shell=bash disable=SC2034
# What scripts/fuzz, scripts/prepare, scripts/test and scripts/test-packages start with.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
command -v cargo >/dev/null || PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
tools=$target/python-tools
# Other packages or features would build everything again.
everything=(--workspace --all-features --locked)

die() {
    echo "scripts/${0##*/}: $*" >&2
    exit 1
}

step() {
    printf '==> %d:%02d %s\n' $((SECONDS / 60)) $((SECONDS % 60)) "$*" >&2
    "$@"
}

passed() {
    echo "$1 in $((SECONDS / 60)) min $((SECONDS % 60)) s."
}
