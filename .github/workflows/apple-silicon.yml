name: Apple silicon

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: macos-15
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make env
      - name: Measure what each snapshot policy changes on this device
        run: .venv/bin/cacheoracle doctor
      - run: make test
        if: ${{ !cancelled() }}
