ARG BUILD_IMAGE=rust:1.95-bookworm
ARG RUNTIME_IMAGE=debian:bookworm-slim

FROM ${BUILD_IMAGE} AS build
WORKDIR /bowline
COPY Cargo.toml Cargo.lock build.rs ./
COPY benches benches
COPY proto proto
COPY src src
RUN cargo install --locked --quiet --path . --root /installed

FROM ${RUNTIME_IMAGE}
RUN apt-get update \
 && apt-get install -y --no-install-recommends xfsprogs e2fsprogs btrfs-progs cryptsetup-bin \
 && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb
COPY --from=build /installed/bin/bowline /usr/local/bin/bowline
ENTRYPOINT ["bowline"]
