# shellcheck shell=bash
# The oldest C library that the wheel and the RPM run on: that of RHEL 8.

oldest_glibc=2.28

is_too_new() { [[ $(printf '%s\n' "$oldest_glibc" "$1" | sort -V | tail -n 1) != "$oldest_glibc" ]]; }

# Prints the root of that C library's files, which come from conda-forge.
old_sysroot() {
    local prefix=${XDG_CACHE_HOME:-$HOME/.cache}/ripstop/glibc-$oldest_glibc machine
    machine=$(uname -m)
    if ! compgen -G "$prefix/*/sysroot/lib64/libc.so.6" >/dev/null; then
        command -v micromamba >/dev/null || { echo "$0: install micromamba, which brings glibc $oldest_glibc" >&2 && return 1; }
        micromamba create -qy -p "$prefix" -c conda-forge "sysroot_linux-${machine#x86_}=$oldest_glibc" >&2 || return
    fi
    echo "$prefix"/*/sysroot
}

# audit FILE [LIBRARY]...
# Fails if the file needs anything but that C library and the other libraries that are named.
audit() {
    local headers symbols name faults=()
    headers=$(objdump -p "$1") && symbols=$(nm -D --undefined-only --with-symbol-versions "$1") || return
    while read -r name; do
        [[ $name == @(lib@(c|dl|m|pthread|rt|util).so.*|ld-linux*|ld64.so.*) || " ${*:2} " == *" $name "* ]] || faults+=("$name")
    done < <(awk '$1 ~ /^(NEEDED|RPATH|RUNPATH)$/ { print $2 }' <<<"$headers")
    while read -r name; do
        [[ $name == GLIBC_[0-9]* ]] && ! is_too_new "${name#GLIBC_}" || faults+=("$name")
    done < <(grep -o 'GLIBC_[A-Z0-9._]*' <<<"$headers" | sort -u)
    # A shared library links though a function is missing from the old C library, and then has no version for it.
    mapfile -t -O "${#faults[@]}" faults < <(awk '$1 == "U" && $2 !~ /@/ { print $2 }' <<<"$symbols")
    ((${#faults[@]} == 0)) || { echo "$0: $1 needs more than glibc $oldest_glibc: ${faults[*]}" >&2 && return 1; }
}
