# It has not been run: see docs/testing.md.
name: e2e-kind

on:
  workflow_dispatch:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: e2e-kind-${{ github.ref }}
  cancel-in-progress: true

jobs:
  e2e:
    # The runner's image has Docker and kind.
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Make room for Triton's image
        run: sudo rm -rf /opt/ghc /opt/hostedtoolcache/CodeQL /usr/local/lib/android /usr/share/dotnet
      - run: make e2e-kind
        env:
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
      - if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: e2e-logs
          path: .e2e/
          include-hidden-files: true
