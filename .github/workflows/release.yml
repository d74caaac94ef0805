name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  tests:
    uses: ./.github/workflows/tests.yml

  version:
    runs-on: ubuntu-latest
    outputs:
      version: ${{ steps.version.outputs.version }}
    steps:
      - uses: actions/checkout@v6
      - name: Check that the tag is the package's version
        id: version
        run: |
          version=$(python3 -c 'import bids_connharm; print(bids_connharm.__version__)')
          test "v$version" = "$GITHUB_REF_NAME"
          echo "version=$version" >>"$GITHUB_OUTPUT"

  images:
    needs: [tests, version]
    permissions:
      contents: read
      packages: write
    uses: ./.github/workflows/images.yml
    with:
      version: ${{ needs.version.outputs.version }}

  release:
    needs: images
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v6
      - run: pipx run build
      - name: Publish, with the changelog's first section as the notes
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          awk '/^## / { sections++; next } sections == 1' CHANGELOG.md |
            gh release create "$GITHUB_REF_NAME" --notes-file - dist/* constraints*.txt boutiques.json
