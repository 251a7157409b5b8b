# Everything but `lint` makes loop devices and mounts, and so needs root.
export PATH := $(CURDIR)/target/tools/bin:$(PATH):$(HOME)/.cargo/bin:/usr/local/go/bin:/usr/sbin:/sbin
SETUP := tests/tools/setup.sh

.PHONY: demo test bench lint root

demo: root
	$(SETUP) driver
	cargo build --locked --release --bin bowline --example demo
	BOWLINE_UNDER_TEST=target/release/bowline target/release/examples/demo

test: root
	$(SETUP) driver tests cluster
	cargo test --locked --features failpoints
	tests/tools/install-check.sh

bench: root
	$(SETUP) driver bench cluster
	cargo bench --locked --bench bench -- $(ONLY)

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
