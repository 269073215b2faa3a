.PHONY: gpu-bundle
gpu-bundle:
	PROFILE=$(PROFILE) packaging/gpu-bundle
