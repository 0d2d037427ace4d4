# Builds the Windows installer and the zip for a tag, and attaches them to a draft release. It has never run.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: windows-2025
    timeout-minutes: 45
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Build, and sign if the repository has a command for that
        shell: bash
        env:
          SIGN: ${{ secrets.SIGN_COMMAND }}
        run: python packaging/build.py --out dist ${SIGN:+--sign "$SIGN"}
      - uses: actions/upload-artifact@v4
        with:
          name: windows
          path: dist/
      - if: github.ref_type == 'tag'
        shell: bash
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" dist/* --draft --repo "$GITHUB_REPOSITORY" --generate-notes
