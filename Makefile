PYTHON ?= python3
PACKAGES = python3-venv qemu-system-x86 qemu-utils slirp4netns nftables e2fsprogs util-linux debian-archive-keyring \
	ca-certificates
TEST_PACKAGES = gcc libc6-dev git iproute2 mount openssh-client rsync docker-registry busybox-static musl-tools \
	chromium postgresql shellcheck vagrant vagrant-libvirt
TEST_SERVERS = openssh-server libwrap0 prometheus prometheus-node-exporter
TEST_PROGRAMS = seaweedfs=4.18 kubernetes-client=1.34.3 docker-compose=5.5.1
SEEDS = $(shell seq 20)
# A file's tests share VMs, so they stay on one worker. The testbed's file takes longest, and starts first.
IN_PARALLEL = -n 2 --dist loadfile --no-loadscope-reorder
SUITES = tests/testbed/ $(filter-out tests/testbed/,$(sort $(dir $(wildcard tests/*/test_*.py))))

.PHONY: setup install demo test test-slow test-faults test-host test-two-hosts test-provisioning lint bench \
	lock packages test-packages test-programs
.NOTPARALLEL:

setup: install ## System packages, .venv and the base template
	@.venv/bin/ramet prepare

install: packages .venv/installed

demo: setup ## Fork a sandbox into 16 with the official SDK
	@PATH="$(CURDIR)/.venv/bin:$$PATH" scripts/with-ramet python examples/fork_rollouts.py

test: install ## Every check that CI runs
	@# Building the base template leaves a core free.
	@.venv/bin/ramet prepare & $(MAKE) --no-print-directory test-programs lint; status=$$?; wait $$! && exit $$status
	.venv/bin/pytest $(IN_PARALLEL) -m "not slow" --durations 30 $(SUITES)

test-slow: test-programs setup ## The tests that take too long for CI
	.venv/bin/pytest -n 2 -m slow

test-faults: test-programs setup ## A cluster under faults, once for each of SEEDS; see docs/cluster.md
	RAMET_TEST_SEEDS="$(SEEDS)" .venv/bin/pytest tests/cluster/test_cluster_faults.py -v $(ARGS)

test-host: test-packages dist ## Onboard an emulated server and test it; see docs/onboarding.md
	RAMET_TEST_DIST=$(DIST) .venv/bin/pytest tests/testbed/test_onboarded_host.py tests/testbed/test_roles.py \
		-v -rasP $(ARGS)

test-provisioning: test-programs dist ## Provision and operate a cluster of three emulated servers; see docs/bare-metal.md
	RAMET_TEST_DIST=$(DIST) .venv/bin/pytest tests/provisioning tests/testbed/test_provisioned_cluster.py -v -rasP $(ARGS)

test-two-hosts: test-programs dist ## Resume a sandbox on another Firecracker host, over S3 and over NFS
	RAMET_TEST_DIST=$(DIST) .venv/bin/pytest tests/testbed/test_two_hosts.py -v -rasP $(ARGS)

lint: install
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-cache
	cd ansible && PATH="$(CURDIR)/.venv/bin:$$PATH" ansible-lint -q </dev/null

bench: setup
	@.venv/bin/ramet bench

lock: ## Needs uv
	uv pip compile -q --universal --python-version 3.11 --all-extras --no-header --no-annotate pyproject.toml -o requirements.lock

packages:
	@scripts/install-system-packages $(PACKAGES)

test-packages:
	@scripts/install-system-packages $(PACKAGES) $(TEST_PACKAGES)

test-programs: test-packages install
	@scripts/install-test-programs $(TEST_PROGRAMS)
	@scripts/unpack-test-packages $(TEST_SERVERS)
	@# Tests start Ramet hundreds of times, and PYTHONDONTWRITEBYTECODE may be set.
	@.venv/bin/python -m compileall -q ramet controlplane hostagent

.venv/dependencies: requirements.lock | packages
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Ramet needs Python 3.11 or later. Name one with PYTHON=.")'
	@echo "Installing Python packages into .venv"
	@test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	@.venv/bin/pip install -q --disable-pip-version-check --no-compile -r requirements.lock
	@# pip would compile on one core, and would include two large packages of which little is ever imported.
	@.venv/bin/python -m compileall -qq -j0 -x '/(ansible_collections|pulumi_aws)/' .venv/lib || true
	@touch $@

.venv/installed: .venv/dependencies pyproject.toml images/build_hook.py $(wildcard images/guestd/* images/unpacker/* images/base/*)
	@echo "Compiling the guest daemon and installing Ramet into .venv"
	@.venv/bin/pip install -q --disable-pip-version-check --no-deps --no-build-isolation -e .
	@touch $@

include images/dist.mk
