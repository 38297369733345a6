PYTHON ?= python3
BIN := .venv/bin
NAME ?= training_speed

.PHONY: run test test-docs test-slow test-cluster gpu-check benchmark performance published

run: .venv/installed
	$(BIN)/python -m orchestrator submit specs/quickstart.yaml

test: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	tests/loopback-only --if-possible $(BIN)/python -m pytest --numprocesses 2 --dist loadgroup --ignore tests/cluster -m "not online and not slow"
	$(BIN)/python -m pytest tests/models -m online

# The weights come first, because the pages run without a network.
test-docs: .venv/installed
	for name in mobilenetv3_large_100.ra_in1k vit_small_patch14_dinov2.lvd142m convnext_tiny.in12k_ft_in1k; do \
	  $(BIN)/hf download timm/$$name model.safetensors || exit; \
	done
	tests/loopback-only --if-possible $(BIN)/python -m pytest tests/docs/test_examples.py
	$(BIN)/python -m pytest --numprocesses 2 tests/docs/test_install.py

test-slow: .venv/installed
	tests/loopback-only --if-possible $(BIN)/python -m pytest --ignore tests/cluster -m slow

test-cluster: .venv/installed
	tests/cluster/isolated $(BIN)/python -m pytest tests/cluster

# It uses the environment of make run if there is one, and otherwise that of $(PYTHON).
gpu-check:
	PYTHONPATH=.:$$PYTHONPATH $(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/gpu_check.py $(ARGS)

benchmark: .venv/installed .rivals/installed
	$(BIN)/python benchmarks/$(NAME).py $(ARGS)

performance: .venv/installed .rivals/installed
	$(BIN)/python benchmarks/performance.py $(ARGS)

published: .venv/installed
	$(BIN)/python benchmarks/published.py $(ARGS)

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11, 4) or sys.exit("Python 3.11.4 or later is needed; name one with make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

# The rivals get the same PyTorch and Ray.
.rivals/installed: benchmarks/rivals/requirements.txt
	$(PYTHON) -m venv .rivals
	.rivals/bin/python -m pip install --requirement $< $$(grep -E '^(torch|torchvision|ray)==' constraints.txt)
	touch $@
