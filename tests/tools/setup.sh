#!/usr/bin/env bash
# Installs what is missing for each purpose named: driver, lint or tests. Needs Debian or a relative.
set -euo pipefail
cd "$(dirname "$0")/../.."
tools=$PWD/target/tools

packages() {
  local missing=() package
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

rust() {
  packages gcc libc6-dev ca-certificates curl
  command -v cargo >/dev/null || curl --proto '=https' -sSf https://sh.rustup.rs | sh -s -- -y --no-modify-path
}

# Builds the programs that a folder's go.mod pins.
go_tools() {
  command -v go >/dev/null || packages golang-go
  CGO_ENABLED=0 go -C "tests/tools/$1" build -o "$tools/bin/" tool ||
    { echo "Building $1 takes Go 1.21 or later, which fetches the version that it needs." >&2; exit 1; }
}

for purpose; do
  case $purpose in
    driver) rust; packages xfsprogs e2fsprogs btrfs-progs util-linux mount ;;
    lint) rust; packages shellcheck ;;
    tests) packages attr git iproute2 procps; go_tools csi-sanity ;;
    *) echo "unknown purpose: $purpose" >&2; exit 2 ;;
  esac
done
