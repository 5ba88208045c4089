BIN := .venv/bin
# Ray starts many processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test cluster-test minio lint schema bench

demo: .venv/.installed
	$(BIN)/cl-runtime demo

test: .tools/kafka/.installed .venv/.dev
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pytest -q

cluster-test: minio .tools/kafka/.installed .venv/.dev
	$(BIN)/pytest -q --capture=no --disable-warnings tests/cluster/end_to_end.py

minio:
	scripts/install_minio.sh

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

bench: .tools/kafka/.installed .venv/.dev .venv/.bench
	set -e; export PATH="$(CURDIR)/$(BIN):$$PATH"; \
	for run in freshness "loading --stock" backlog predict recovery backtest cliffs idle_requests soak; do \
	  python -m benchmarks.$$run; done

schema: .venv/.installed
	$(BIN)/cl-runtime schema > docs/config.schema.json

.venv/.installed: pyproject.toml constraints.txt .python-version
	scripts/install.sh
	touch $@

.tools/kafka/.installed: tests/support/kafka-pom.xml
	scripts/install_kafka.sh

# One stamp for each extra of pyproject.toml.
.venv/.%: pyproject.toml constraints.txt .python-version
	scripts/install.sh $*
	touch $@
