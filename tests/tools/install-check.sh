#!/usr/bin/env bash
# Installs the program from the packaged crate and from a git URL, and takes volumes through their life on each.
set -euo pipefail
cd "$(dirname "$0")/../.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

cargo package --locked --allow-dirty --no-verify --quiet --target-dir "$scratch"
mkdir "$scratch/crate" "$scratch/git"
tar -xzf "$scratch"/package/*.crate -C "$scratch/crate" --strip-components=1

# The work tree as it is now, committed or not.
tar -c --exclude=./target --exclude=./.git . | tar -x -C "$scratch/git" --no-same-owner
git -C "$scratch/git" init --quiet
git -C "$scratch/git" add --all
git -C "$scratch/git" -c user.name=test -c user.email=test@localhost commit --quiet --message=test

check() {
  # The image has this code optimised. Here only its packaging is in question.
  CARGO_TARGET_DIR=$PWD/target cargo install --locked --debug --quiet --force --root "$scratch" "$@" \
    --config profile.dev.package.bowline-csi.opt-level=0
  # A build without the feature has no fail points.
  if grep -q BOWLINE_FAILPOINT_FILE "$scratch/bin/bowline"; then exit 1; fi
  BOWLINE_UNDER_TEST=$scratch/bin/bowline cargo test --locked --features failpoints --test driver whole_life
}
check --path "$scratch/crate"
check --git "file://$scratch/git" bowline-csi
