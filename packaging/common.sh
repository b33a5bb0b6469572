# shellcheck shell=bash disable=SC2034
# What the scripts that build packages share. Each prints the path of what it made.

(($# == 0)) || { echo "usage: $0" >&2 && exit 2; }
cd "$(dirname "$0")/.." || exit

version=$(sed -n 's/^version = "\(.*\)"$/\1/p' Cargo.toml)
summary="A libfabric in which every operation ends exactly once"
out=$(realpath -m "${CARGO_TARGET_DIR:-target}/packages")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
umask 022
mkdir -p "$out"
