# make            libcurail.so, libcurail.a and the simulator, in target/release
# make examples   the C and C++ programs, in target/c-examples
# make demo       the main job on generated frames, checked against the CPU
# make test       the whole suite, on the simulator
# make header     include/curail.h, afresh from src/capi; check-header only compares them
#
# PROFILE=dev builds without optimisation, in target/debug. CARGO_TARGET_DIR and
# CARGO_BUILD_TARGET mean what they do to cargo, and CROSS_COMPILE is the prefix of its binutils.

CARGO ?= cargo
PROFILE ?= release
CFLAGS ?= -O2 -g
CXXFLAGS ?= $(CFLAGS)
EXAMPLES_DIR ?= target/c-examples
TARGET_CPU := $(firstword $(subst -, ,$(CARGO_BUILD_TARGET)))
CROSS_COMPILE ?= $(addsuffix -linux-gnu-,$(filter-out $(shell uname -m),$(TARGET_CPU)))

TARGET_DIR := $(or $(CARGO_TARGET_DIR),target)
profile_dir = $(TARGET_DIR)/$(addsuffix /,$(CARGO_BUILD_TARGET))$(patsubst dev,debug,$1)
LIB_DIR := $(call profile_dir,$(PROFILE))
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
SONAME := libcurail.so.$(firstword $(subst ., ,$(VERSION)))
WARNINGS := -Wall -Wextra -Werror

.PHONY: all library simulator header check-header examples example-libraries demo test clean
.DELETE_ON_ERROR:

all: library simulator

# The library's threads outlive a dlclose, hence nodelete.
library:
	$(CARGO) rustc --profile $(PROFILE) --lib --features capi --crate-type cdylib,staticlib \
		-- -C link-arg=-Wl,-soname,$(SONAME),-z,nodelete
	@CROSS_COMPILE='$(CROSS_COMPILE)' packaging/localize-archive '$(LIB_DIR)/libcurail.a'
	@ln -sf libcurail.so '$(LIB_DIR)/$(SONAME)'

simulator:
	$(CARGO) build --profile $(PROFILE) -p curail-sim

GENERATE_HEADER = $(CARGO) check --lib --features header
# Only cargo knows the folder that build.rs wrote the header to.
GENERATED_HEADER = "$$($(GENERATE_HEADER) --quiet --message-format json | sed -n \
	'/"package_id":"path[^"]*\(curail@\|curail\#\)/s/.*"out_dir":"\([^"]*\)".*/\1/p')/curail.h"

header:
	$(GENERATE_HEADER)
	@cp $(GENERATED_HEADER) include/curail.h

check-header:
	$(GENERATE_HEADER)
	@diff -u include/curail.h $(GENERATED_HEADER) || \
		{ echo 'include/curail.h does not match src/capi: run `make header`' >&2; exit 1; }

EXAMPLES := $(patsubst c-examples/%.c,$(EXAMPLES_DIR)/%,$(wildcard c-examples/*.c))
PTX_DIR := $(TARGET_DIR)/ptx
PTX_HEADERS := $(patsubst kernels/%.ptx,$(PTX_DIR)/%_ptx.h,$(wildcard kernels/*.ptx))
.SECONDARY: $(PTX_HEADERS)

# The C programs need no C++ compiler.
HAS_CXX := $(shell command -v $(firstword $(CXX)))
EXAMPLES += $(if $(HAS_CXX),$(patsubst c-examples/%.cpp,$(EXAMPLES_DIR)/%,$(wildcard c-examples/*.cpp)))
BUILD_CXX = $(CXX) -std=c++17 $(WARNINGS) $(CPPFLAGS) $(CXXFLAGS) -Iinclude -I$(PTX_DIR) $< -o $@ \
	$(LDFLAGS) $(EXAMPLES_DIR)/$(SONAME) -Wl,-rpath,'$$ORIGIN' -pthread

examples: $(EXAMPLES)

# With the libraries beside the programs, the folder can be moved.
example-libraries: all
	@mkdir -p '$(EXAMPLES_DIR)'
	@install '$(LIB_DIR)/libcurail.so' '$(EXAMPLES_DIR)/$(SONAME)'
	@install '$(LIB_DIR)/libcurail_sim.so' '$(EXAMPLES_DIR)'

# kernels/NAME.ptx becomes the string NAME_ptx, in NAME_ptx.h. Another make may be reading that.
$(PTX_DIR)/%_ptx.h: kernels/%.ptx
	@mkdir -p '$(@D)'
	@{ echo 'static const char $*_ptx[] ='; \
		sed 's/\r$$//; s/[\\"]/\\&/g; s/.*/"&\\n"/' $<; echo ';'; } > '$@'.$$$$ && mv '$@'.$$$$ '$@'

$(EXAMPLES_DIR)/%: c-examples/%.c $(wildcard c-examples/*.h include/*.h) $(PTX_HEADERS) \
		| example-libraries
	$(CC) $(WARNINGS) $(CPPFLAGS) $(CFLAGS) -Iinclude -I$(PTX_DIR) $< -o $@ $(LDFLAGS) \
		$(EXAMPLES_DIR)/$(SONAME) -Wl,-rpath,'$$ORIGIN' -pthread -ldl -lm

$(EXAMPLES_DIR)/%: c-examples/%.cpp $(wildcard include/*) $(PTX_HEADERS) | example-libraries
	$(BUILD_CXX)

demo: $(addprefix $(EXAMPLES_DIR)/,devices frames frames_reference)
	@c-examples/demo '$(EXAMPLES_DIR)'

TEST_BIN_DIR := $(call profile_dir,dev)/c-examples

# The tests load the simulator and the interposer, which `cargo test` alone would not build.
TESTED := --workspace --exclude curail-bench --features capi,cuda-driver-sys

test:
	$(CARGO) build $(TESTED) --lib --tests
	CURAIL_DRIVER=sim $(CARGO) test $(TESTED)
	CURAIL_DRIVER=sim '$(call profile_dir,dev)/examples/tour'
	CURAIL_DRIVER=sim '$(call profile_dir,dev)/examples/graph_service'
	$(MAKE) examples PROFILE=dev EXAMPLES_DIR='$(TEST_BIN_DIR)'
	$(if $(wildcard tests/c/run),CURAIL_DRIVER=sim tests/c/run '$(TEST_BIN_DIR)')
	CURAIL_DRIVER=sim tests/c/frames.sh '$(TEST_BIN_DIR)' '$(call profile_dir,dev)/examples/frames'

clean:
	$(CARGO) clean
	rm -rf target/c-examples

-include tests/c/rules.mk packaging/*.mk
