# The programs of tests/c/run and tests/interop/run. They go beside the examples.

C_TESTS := $(patsubst tests/c/%.c,$(EXAMPLES_DIR)/test_%,$(wildcard tests/c/*.c))
C_TEST_NEEDS := $(wildcard tests/c/*.h c-examples/*.h include/*.h) $(PTX_HEADERS)
BUILD_C_TEST = $(CC) $(WARNINGS) $(CPPFLAGS) $(CFLAGS) -Iinclude -Ic-examples -I$(PTX_DIR) \
	$(filter %.c,$^) -o $@ $(LDFLAGS) -Wl,-rpath,'$$ORIGIN' -pthread -ldl

examples: $(C_TESTS) $(EXAMPLES_DIR)/interop_nvdec

$(EXAMPLES_DIR)/test_%: tests/c/%.c $(C_TEST_NEEDS) | example-libraries
	$(BUILD_C_TEST) $(EXAMPLES_DIR)/$(SONAME)

$(EXAMPLES_DIR)/interop_nvdec: tests/interop/nvdec.c tests/interop/nvdec.h $(C_TEST_NEEDS) \
		| example-libraries
	$(BUILD_C_TEST) $(EXAMPLES_DIR)/$(SONAME)
