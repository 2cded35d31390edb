# shellcheck shell=bash
# What scripts/run, scripts/test and scripts/lint share. Everything here prints to stderr, since
# stdout belongs to the program that follows.

root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")

# Only names that every Debian and Ubuntu release shares: -dev packages, not versioned libraries.
build_packages=(
  gcc libc6-dev cmake ninja-build pkg-config
  libluajit-5.1-dev lua-argparse lua-lpeg libopenmpi-dev openmpi-bin
  libsleef-dev librandom123-dev libxxhash-dev libjansson-dev libcurl4-openssl-dev
  libpcre2-dev libutf8proc-dev libdlpack-dev libedit-dev zlib1g-dev libzstd-dev libcsv-dev
)

die() {
  echo "$0: $*" >&2
  exit 1
}

# Runs a command and shows its output only if it fails.
quietly() {
  local output
  output=$("$@" 2>&1 </dev/null) || {
    echo "$output" >&2
    return 1
  }
}

has_apt() {
  command -v apt-get >/dev/null && command -v dpkg-query >/dev/null
}

# Installs those of the given Debian packages that are missing. A package that provides the name
# will do, as pkgconf does for pkg-config.
install_packages() {
  has_apt || return 0
  local installed package missing=() as_root=(env DEBIAN_FRONTEND=noninteractive)
  installed=$(dpkg-query -W -f '${db:Status-Status} ${Package} ${Provides} \n' |
    sed -n 's/^installed//p' | tr , ' ')
  for package in "$@"; do
    [[ $installed == *" $package "* ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0

  local advice="as root, run: apt-get install ${missing[*]}"
  echo "Installing ${missing[*]}" >&2
  if ((EUID != 0)); then
    command -v sudo >/dev/null || die "there is no sudo; $advice"
    as_root=(sudo "${as_root[@]}")
  fi
  # One unreachable source fails the update, though the others may have all that we need.
  quietly "${as_root[@]}" apt-get update || true
  quietly "${as_root[@]}" apt-get install -y --no-install-recommends "${missing[@]}" ||
    die "the installation failed; $advice"
}

# configure FOLDER [CMAKE_OPTIONS]: sets up a build folder, unless that has been done.
configure() {
  local folder=$1
  shift
  [[ -f $folder/compile_commands.json && $# == 0 ]] && return
  local generator=(-G Ninja)
  [[ -f $folder/CMakeCache.txt ]] && generator=()
  quietly cmake -S "$root" -B "$folder" "${generator[@]}" "$@" && return
  has_apt || echo "zlua needs what Debian calls: ${build_packages[*]}" >&2
  die "CMake could not configure the build"
}

targets=(all)

# build FOLDER [CMAKE_OPTIONS]: brings the targets up to date, FOLDER/zlua among them.
build() {
  local folder=$1
  [[ -x $folder/zlua ]] || echo "Building zlua in $folder" >&2
  mkdir -p "$folder"
  (
    flock 9 # commands started together, as by mpirun, take turns
    configure "$@"
    quietly cmake --build "$folder" --parallel "$(nproc)" --target "${targets[@]}" ||
      die "the build failed"
  ) 9>"$folder/.lock"
}

# fetch_duckdb FOLDER: installs DuckDB's library, which reads Parquet, in a build folder. Nothing else
# needs it, so a failure stops nothing, and is not tried again for a day.
fetch_duckdb() {
  local package=libduckdb=1.5.1 prefix=$1/duckdb log=$1/duckdb.log
  [[ -f $prefix/$package ]] && return
  command -v micromamba >/dev/null || return 0
  (
    flock 9
    [[ -f $prefix/$package || -n $(find "$log" -mtime 0 2>/dev/null) ]] && exit
    echo "Installing $package in $prefix" >&2
    rm -rf "$prefix"
    timeout 180 micromamba create -y -p "$prefix" --override-channels -c conda-forge "$package" \
      &>"$log" </dev/null && touch "$prefix/$package" && rm "$log"
  ) 9>"$1/.lock" || echo "Going on without Parquet; $log says why" >&2
}
