# Everything but `lint` makes loop devices and mounts, and so needs root.
export PATH := $(CURDIR)/target/tools/bin:$(PATH):$(HOME)/.cargo/bin:/usr/local/go/bin:/usr/sbin:/sbin
SECONDS := 1200
SETUP := tests/tools/setup.sh

.PHONY: demo test soak bench lint root

demo: root
	$(SETUP) driver
	cargo build --locked --release --bin bowline --example demo
	BOWLINE_UNDER_TEST=target/release/bowline target/release/examples/demo

test: root
	$(SETUP) driver tests cluster
	cargo test --locked --features failpoints
	tests/tools/install-check.sh

bench: root
	$(SETUP) driver tests bench cluster
	cargo bench --locked --bench bench -- $(ONLY)

soak: root
	$(SETUP) driver
	BOWLINE_SOAK_SECONDS=$(SECONDS) cargo test --locked --features failpoints --test driver -- \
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
