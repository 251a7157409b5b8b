name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read
  packages: write

env:
  REGISTRY_TOKEN: ${{ secrets.GITHUB_TOKEN }}

jobs:
  image:
    strategy:
      matrix:
        include:
          - { arch: amd64, runner: ubuntu-24.04 }
          - { arch: arm64, runner: ubuntu-24.04-arm }
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v5
      - name: Check that the tag is the crate's and the chart's version
        run: |
          grep -qxF "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
          grep -qxF "version: ${GITHUB_REF_NAME#v}" helm/bowline/Chart.yaml
      - name: Build and push
        run: |
          image="ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}-${{ matrix.arch }}"
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$REGISTRY_TOKEN"
          docker build --tag "$image" .
          docker push "$image"

  publish:
    needs: image
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - name: Join the images under one tag
        run: |
          image="ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}"
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$REGISTRY_TOKEN"
          docker buildx imagetools create --tag "$image" "$image-amd64" "$image-arm64"
      - name: Push the chart, pointing at that image
        run: |
          sed -i "s|^  repository: localhost/bowline$|  repository: ghcr.io/${GITHUB_REPOSITORY,,}|" helm/bowline/values.yaml
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$REGISTRY_TOKEN"
          helm package helm/bowline --app-version "${GITHUB_REF_NAME#v}"
          helm push bowline-*.tgz "oci://ghcr.io/${GITHUB_REPOSITORY_OWNER,,}/charts"
