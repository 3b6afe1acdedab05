# A tag such as lstm-ops-v0.1.0 builds that package. The files are kept as artifacts of the run.
name: release

on:
  push:
    tags: ["*-v[0-9]*"]

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/test.yml

  sdist:
    runs-on: ubuntu-24.04
    outputs:
      package: ${{ steps.tag.outputs.package }}
      native: ${{ steps.tag.outputs.native }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: astral-sh/setup-uv@v7
      - id: tag
        run: python3 scripts/check_tag.py "$GITHUB_REF_NAME" >> "$GITHUB_OUTPUT"
      - name: Build the sdist, and the wheel of a package that has no native code
        env:
          PACKAGE: ${{ steps.tag.outputs.package }}
          NATIVE: ${{ steps.tag.outputs.native }}
        run: |
          uv build --sdist --out-dir dist "$PACKAGE"
          if [ "$NATIVE" = false ]; then uv build --wheel --out-dir dist dist/*.tar.gz; fi
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/*
          if-no-files-found: error

  wheels:
    needs: sdist
    if: needs.sdist.outputs.native == 'true'
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: astral-sh/setup-uv@v7
      - env:
          PACKAGE: ${{ needs.sdist.outputs.package }}
        run: uvx --from 'cibuildwheel>=4.4,<5' cibuildwheel "$PACKAGE"
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.os }}
          path: wheelhouse/*.whl
          if-no-files-found: error
