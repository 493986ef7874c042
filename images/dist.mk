# Included by the Makefile. docs/images.md describes the result.
ARCH ?= $(shell uname -m)
KERNEL ?= ramet
DIST ?= dist

KERNEL_PACKAGES = make gcc libc6-dev bc bison flex libelf-dev lz4 perl xz-utils
ifneq ($(ARCH),$(shell uname -m))
KERNEL_PACKAGES += gcc-$(subst _,-,$(ARCH))-linux-gnu
endif

.PHONY: dist

dist: install ## What onboarding installs: wheels, the guest kernel and the base template. KERNEL=debian compiles none.
ifeq ($(ARCH),aarch64)
	@scripts/install-system-packages qemu-system-arm
endif
ifeq ($(KERNEL),ramet)
	@scripts/install-system-packages $(KERNEL_PACKAGES)
endif
	@.venv/bin/python -m images.dist --arch $(ARCH) --kernel $(KERNEL) --output $(DIST)
