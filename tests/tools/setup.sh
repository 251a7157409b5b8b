#!/usr/bin/env bash
# Installs what is missing for each purpose named: driver, lint, tests, bench, cluster or go. Needs Debian or a relative.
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
  # Some are servers, which Debian would start. The tests run their own.
  if [[ ! -e /usr/sbin/policy-rc.d ]]; then
    install <(echo -e '#!/bin/sh\nexit 101') /usr/sbin/policy-rc.d
    trap 'rm -f /usr/sbin/policy-rc.d' EXIT
  fi
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends --no-remove "${missing[@]}"
}

rust() {
  packages gcc libc6-dev ca-certificates curl
  command -v cargo >/dev/null || curl --proto '=https' -sSf https://sh.rustup.rs | sh -s -- -y --no-modify-path
}

# Builds the programs that a folder's go.mod pins, into a folder of target/tools.
go_tools() {
  # Without inlining and debug data, and with fewer collections, they build much sooner.
  CGO_ENABLED=0 GOGC=400 go -C "tests/tools/$1" build -gcflags='all=-l -dwarf=false' -ldflags='-s -w' -o "$tools/$2/" tool ||
    { echo "Building $1 takes Go 1.21 or later, which fetches the version that it needs." >&2; exit 1; }
}

# Programs that Debian lacks. Takes a program to look for, and conda-forge's packages.
conda_tools() {
  [[ -e $tools/bin/$1 ]] && return
  command -v micromamba >/dev/null || { echo "Install micromamba, which fetches ${*:2}." >&2; exit 1; }
  micromamba create --quiet --yes --prefix "$tools/conda/$1" --override-channels --channel conda-forge "${@:2}"
  mkdir -p "$tools/bin"
  find "$tools/conda/$1/bin" \( -name 'kube*' -o -name helm -o -name actionlint \) -exec ln -sf -t "$tools/bin" {} +
}

# Debian 12's kernel, unpacked and not installed.
guest_kernel() {
  [[ -e $tools/kernel/done ]] && return
  apt-get update -qq
  local image
  image=$(apt-cache depends linux-image-amd64 | grep -om1 'linux-image-6[.]1[.].*') ||
    { echo "The guest needs Debian 12's kernel, which apt does not offer here." >&2; exit 1; }
  rm -rf "$tools/kernel" && mkdir -p "$tools/kernel"
  (cd "$tools/kernel" && apt-get download -qq "$image" && dpkg -x ./*.deb . && rm ./*.deb)
  busybox depmod -b "$tools/kernel" "${image#linux-image-}"
  touch "$tools/kernel/done"
}

for purpose; do
  case $purpose in
    driver) rust; packages xfsprogs e2fsprogs btrfs-progs util-linux mount ;;
    lint) rust; packages shellcheck; conda_tools helm kubernetes-helm actionlint ;;
    tests)
      packages attr bindfs busybox-static ceph-{fuse,mds,mgr,mon,osd} cryptsetup-bin fio git glusterfs-server iproute2 nfs-kernel-server postgresql procps prometheus qemu-system-x86 qemu-utils strace xz-utils
      command -v go >/dev/null || packages golang-go
      guest_kernel
      ;;
    bench) packages openssh-client openssh-server rsync sqlite3 ;;
    cluster)
      packages etcd-server containerd runc containernetworking-plugins iptables busybox-static buildah mmdebstrap
      conda_tools helm kubernetes-helm actionlint
      conda_tools kubelet kubernetes-{server,node,client}=1.34
      ;;
    go) go_tools csi-sanity bin; go_tools sidecars sidecars ;;
    *) echo "unknown purpose: $purpose" >&2; exit 2 ;;
  esac
done
