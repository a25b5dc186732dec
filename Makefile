export PATH := $(CURDIR)/.tools/bin:$(PATH)

LAB_TOOLS := etcd kube-apiserver kube-controller-manager kube-proxy kubectl ip nft nsenter unshare
CAPKV_LAB := $(or $(CARGO_TARGET_DIR),target)/debug/capkv-lab

.PHONY: build demo generate lab lint test

build: ## Build everything, for development
	cargo build --locked --workspace

test: lab ## Run the unit tests, then the real binaries against real API servers
	cargo test --locked --workspace

demo: lab ## Make a cluster, expose a Service and call it [MANIFEST=file] [KEEP=1]
	@$(CAPKV_LAB) demo $(if $(MANIFEST),--manifest "$(MANIFEST)") $(if $(filter-out 0,$(KEEP)),--keep)

lint: ## Check formatting, lints and generated files
	@hack/tools.sh kustomize shellcheck
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	shellcheck -x .ci/run $$(find hack test -name '*.sh')
	hack/generate.sh --check

generate: ## Write the CRDs and the flavors
	@hack/tools.sh kustomize
	hack/generate.sh

lab:
	@hack/tools.sh $(LAB_TOOLS)
	cargo build --locked --workspace
