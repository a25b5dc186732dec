export PATH := $(CURDIR)/.tools/bin:$(PATH)

LAB ?= light
LAB_TOOLS := etcd kube-apiserver kube-controller-manager kube-proxy kubectl ip nft nsenter prlimit unshare
CAPKV_LAB := $(or $(CARGO_TARGET_DIR),target)/debug/capkv-lab

.PHONY: bench build checksums demo download e2e faults full-lab fuzz generate image kubevirt-lab light-lab lint node-image release test

build: ## Build everything, for development
	cargo build --locked --workspace

test: light-lab ## Run the unit tests, then the real binaries against real API servers
	@hack/tools.sh prometheus promtool ssh-keygen sshd
	cargo test --locked --workspace

e2e: $(if $(filter kubevirt,$(LAB)),kubevirt,full)-lab ## Test with real Cluster API and real nodes, as root [LAB=kubevirt] [ONLY=part of a test's name]
	@$(if $(filter kubevirt,$(LAB)),,hack/e2e-tools.sh "$(ONLY)")
	cargo test --locked --workspace --test $(if $(filter kubevirt,$(LAB)),kubevirt,e2e) -- $(ONLY)

bench: ## Measure release builds [ONLY=parts, as docs/performance.md names them] [GO_PROVIDER=file] [GO_CCM=file] [GO_CSI=file]
	@hack/tools.sh $(LAB_TOOLS)
	@built=$$(hack/build-static.sh --workspace --bins) && "$$built/capkv-lab" bench $(if $(ONLY),--only "$(ONLY)") \
		$(if $(GO_PROVIDER),--go-provider "$(GO_PROVIDER)") $(if $(GO_CCM),--go-ccm "$(GO_CCM)") \
		$(if $(GO_CSI),--go-csi "$(GO_CSI)")

demo: $(LAB)-lab ## Make a cluster, expose a Service and call it [LAB=full|kubevirt] [MANIFEST=file] [KEEP=1]
	@$(CAPKV_LAB) demo --lab $(LAB) $(if $(MANIFEST),--manifest "$(MANIFEST)") $(if $(filter-out 0,$(KEEP)),--keep)

faults: light-lab ## Inject faults and check the invariants [SEED=number] [COUNT=faults] [FLEET=1 or VOLUMES=1]
	@$(CAPKV_LAB) faults $(if $(SEED),--seed $(SEED)) $(if $(COUNT),--count $(COUNT)) $(if $(filter-out 0,$(FLEET)),--fleet) \
		$(if $(filter-out 0,$(VOLUMES)),--volumes)

fuzz: ## Fuzz the parsers, guided by coverage [TIME=seconds for each] [ONLY=name], or at random [CASES=n] [SEED=n]
ifeq ($(CASES)$(SEED),)
	@hack/fuzz.sh $(or $(TIME),60) $(ONLY)
else
	CAPKV_FUZZ_CASES=$(or $(CASES),50000) CAPKV_FUZZ_SEED=$(or $(SEED),$$$$) cargo test --locked --workspace --lib --bins fuzz
endif

lint: ## Check formatting, lints, dependencies and generated files
	@hack/tools.sh actionlint cargo-deny kustomize shellcheck
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	cargo clippy --locked --workspace --test e2e --test kubevirt -- -D warnings
	cargo deny --locked --log-level error check bans licenses sources
	shellcheck -x .ci/run $$(find hack test -name '*.sh') $$(grep -rlE '^#!.*sh$$' test/node test/kubevirt)
	actionlint
	hack/generate.sh --check

generate: ## Write the CRDs, the references and the flavors
	@hack/tools.sh kustomize
	hack/generate.sh

image: ## Build the container images [IMAGE=name] [CSI_IMAGE=name] [ENGINE=docker|podman|buildah]
	@hack/image.sh

node-image: ## Make a bootable node image under dist/, as root [KUBERNETES_VERSION=version]
	@hack/node-image.sh "$(KUBERNETES_VERSION)" "dist/node-$(KUBERNETES_VERSION)"

release: ## Write what clusterctl, kubectl, Helm and the Operator install, under dist/ [IMAGE=name] [CSI_IMAGE=name]
	@hack/tools.sh kubectl
	@hack/release.sh

download: ## Add the capkv command for this architecture to the release
	@hack/download.sh

checksums: ## Add a bill of materials and checksums to the release
	@hack/tools.sh syft
	@hack/checksums.sh

kubevirt-lab:
	@hack/kubevirt-lab.sh --check
	@$(MAKE) --no-print-directory full-lab
	@hack/kubevirt-lab.sh

full-lab: light-lab
	@hack/tools.sh kube-scheduler kubeadm kubelet kustomize blkid losetup mkfs.ext4 mkfs.xfs resize2fs xfs_growfs \
		$(if $(FLANNEL_BIN),coredns)
	@hack/full-lab.sh

# The tests turn this feature on. With it here too, they need no second build of everything that uses tokio.
light-lab:
	@hack/tools.sh $(LAB_TOOLS)
	cargo build --locked --workspace --features tokio/test-util
