# The checks of `make lint`, with the tools of the project's environment. Activate it, then run `pre-commit install`.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: mypy
        language: system
        files: ^(sppcls/.*\.py|train\.py|pyproject\.toml)$
        pass_filenames: false  # pyproject.toml lists the files
