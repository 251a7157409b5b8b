# Everything but `lint` makes loop devices and mounts, and so needs root.
export PATH := $(CURDIR)/target/tools/bin:$(PATH):$(HOME)/.cargo/bin:/usr/local/go/bin:/usr/sbin:/sbin
SECONDS := 1200
SETUP := tests/tools/setup.sh

CARGO_TEST := cargo test --locked --features failpoints

.PHONY: demo test test-node test-cluster programs go-tools image images soak bench lint root

demo: root
	$(SETUP) driver
	cargo build --locked --release --bin bowline --example demo
	BOWLINE_UNDER_TEST=target/release/bowline target/release/examples/demo

# The cluster mostly waits and the rest mostly computes, so they run side by side.
test: root
	$(SETUP) driver tests cluster
	$(MAKE) --jobs=3 --output-sync test-cluster test-node

test-node: programs go-tools
	$(CARGO_TEST) --lib --test protocol --test driver
	tests/tools/install-check.sh

test-cluster: images programs
	$(CARGO_TEST) --test cluster

programs:
	$(CARGO_TEST) --no-run

go-tools:
	$(SETUP) go

image:
	tests/tools/images.sh bowline

images: image go-tools
	tests/tools/images.sh sidecars

bench: root
	$(SETUP) driver tests bench cluster
	$(MAKE) images
	cargo bench --locked --bench bench -- $(ONLY)

soak: root
	$(SETUP) driver
	BOWLINE_SOAK_SECONDS=$(SECONDS) $(CARGO_TEST) --test driver -- \
		--nocapture --exact model::random_calls_agree_with_the_model

lint:
	$(SETUP) lint
	cargo fmt --check
	cargo clippy --locked --all-targets -- -D warnings
	cargo clippy --locked --all-targets --features failpoints -- -D warnings
	shellcheck .ci/run tests/tools/*.sh
	helm lint --strict helm/bowline
	actionlint

root:
	@[ "$$(id -u)" = 0 ] || { echo "This makes loop devices and mounts, so it needs root: run it with sudo." >&2; exit 1; }
