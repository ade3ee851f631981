PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/.installed  ## Train the video model on procedural sprites, and write its report.
	$(BIN)/python examples/train_cnf_video.py

test: lint  ## Run the linters and the tests.
	$(BIN)/pytest -q -n 2 --dist worksteal

lint: .venv/.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[examples,dev,docs]"
	touch $@
