name: Test

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  pinned:
    if: github.event_name != 'schedule'
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, python: "3.10" }
          - { os: ubuntu-latest, python: "3.13" }
          - { os: windows-latest, python: "3.12" }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python dev.py test
      - run: python dev.py test --slow
        env:
          PYTHONUTF8: "1"

  newest-comfyui:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v4
        with:
          path: blockstride
      - uses: actions/checkout@v4
        with:
          repository: Comfy-Org/ComfyUI
          path: ComfyUI
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: python dev.py templates --check
        working-directory: blockstride
        env:
          COMFYUI_PATH: ${{ github.workspace }}/ComfyUI
      - run: python dev.py test --newest-frontend
        if: ${{ !cancelled() }}
        working-directory: blockstride
      - run: python dev.py test --all
        if: ${{ !cancelled() }}
        working-directory: blockstride
        env:
          COMFYUI_PATH: ${{ github.workspace }}/ComfyUI
