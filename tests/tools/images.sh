#!/usr/bin/env bash
# Builds the images that the cluster tests load, into target/images: `bowline`, or the `sidecars`.
# None is pulled: the base is bootstrapped.
set -euo pipefail
cd "$(dirname "$0")/../.."
images=$PWD/target/images
mkdir -p "$images" target/installed
# buildah's mounts stay in a namespace of their own.
[[ ${2-} == inside ]] || exec unshare --mount "$0" "$1" inside

buildah() { command buildah --root "$images/store" --runroot "$images/run" --storage-driver overlay "$@"; }
export BUILDAH_ISOLATION=chroot MAKEFLAGS=
has() { buildah inspect --type image "$1" >/dev/null 2>&1; }
save() { rm -f "$images/$1.tar" && buildah push --quiet "localhost/$1" "docker-archive:$images/$1.tar:localhost/$1:test"; }

# An image of one static program. Takes its name, the program, and options for `buildah config`.
single() {
  local name=$1 program=$2 container
  [[ $images/$name.tar -nt $program ]] && return
  container=$(buildah from scratch)
  buildah copy --quiet "$container" "$program" "/bin/${program##*/}"
  [[ $program != */busybox ]] || buildah run "$container" /bin/busybox --install -s /bin
  buildah config --entrypoint "[\"/bin/${program##*/}\"]" "${@:3}" "$container"
  buildah commit --quiet --rm "$container" "localhost/$name" >/dev/null
  save "$name"
}

if [[ $1 == sidecars ]]; then
  single busybox /bin/busybox --cmd "sleep infinity"
  for program in target/tools/sidecars/csi-*; do single "${program##*/}" "$program"; done
  exit
fi

if ! has localhost/builder; then
  mmdebstrap --quiet --variant=apt --mode=root bookworm "$images/base.rootfs.tar"
  container=$(buildah from scratch)
  buildah add --quiet "$container" "$images/base.rootfs.tar" /
  rm "$images/base.rootfs.tar"
  buildah commit --quiet "$container" localhost/base >/dev/null
  buildah run "$container" sh -c 'apt-get update -qq && apt-get install -y -qq --no-install-recommends gcc libc6-dev' >/dev/null
  # The builder borrows this machine's toolchain, crates and compiled dependencies.
  buildah config --env "PATH=$(rustc --print sysroot)/bin:/usr/bin:/bin" --env "CARGO_HOME=${CARGO_HOME:-$HOME/.cargo}" \
    --env CARGO_NET_OFFLINE=true --env "CARGO_TARGET_DIR=$PWD/target/installed" "$container"
  buildah commit --quiet --rm "$container" localhost/builder >/dev/null
fi

cargo fetch --locked --quiet
borrowed=()
for folder in "$(rustc --print sysroot)" "${CARGO_HOME:-$HOME/.cargo}" "$PWD/target/installed"; do
  borrowed+=(--volume "$folder:$folder")
done
buildah build --quiet --layers --pull-never "${borrowed[@]}" --tag localhost/bowline \
  --build-arg BUILD_IMAGE=localhost/builder --build-arg RUNTIME_IMAGE=localhost/base . >/dev/null
save bowline
