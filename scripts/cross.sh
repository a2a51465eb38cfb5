# shellcheck shell=bash
# The set-up for other platforms than this one. Source it in place of setup.sh.

# shellcheck source=scripts/setup.sh
. "$(dirname "${BASH_SOURCE[0]}")/setup.sh"

# The newest release for which conda-forge has the standard library of all our targets.
CROSS_RUST_VERSION=1.94

# conda_install FOLDER ARGUMENT... installs packages from conda-forge into a folder of .deps.
conda_install() {
    local verb=create
    [ ! -d "$1/conda-meta" ] || verb=install
    micromamba $verb -q -y -c conda-forge -p "$@" >&2 || fail "cannot install into $1"
}

# has_targets SYSROOT TARGET...
has_targets() {
    local target
    for target in "${@:2}"; do [ -d "$1/lib/rustlib/$target" ] || return 1; done
}

# Puts on the path a Rust that has these targets: the user's, or else conda-forge's.
need_rust_for() {
    need cargo "get Rust from https://rustup.rs"
    has_targets "$(rustc --print sysroot)" "$@" && return
    local toolchain=$ROOT/.deps/rust-cross
    if ! has_targets "$toolchain" "$@"; then
        need micromamba "install it, or run \`rustup target add $*\`"
        say "Installing Rust $CROSS_RUST_VERSION for $* from conda-forge into .deps" \
            "(up to 400 MB to download)"
        conda_install "$toolchain" "rust=$CROSS_RUST_VERSION" "${@/#/rust-std-}"
    fi
    export PATH=$toolchain/bin:$PATH
}

# need_debian_packages COMMAND PACKAGE... installs the packages, unless the command is there.
need_debian_packages() {
    command -v "$1" >/dev/null && return
    if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
        fail "$1 is not installed; on Debian, run \`apt-get install ${*:2}\`"
    fi
    say "Installing ${*:2} from Debian"
    apt-get update -qq
    apt-get install -qq -y --no-install-recommends "${@:2}" >/dev/null
}
