name: Images

on:
  push:
    branches: [main]
  pull_request:
    paths: [Dockerfile, .dockerignore, "constraints*.txt", pyproject.toml, scripts/install_in_image.sh]
  workflow_call:
    inputs:
      version:
        description: Push the images with this tag
        type: string
        required: true

jobs:
  image:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      matrix:
        include:
          - { variant: cuda, suffix: "", cuda: "13.0" }
          - { variant: cu126, suffix: -cu126, cuda: "12.6" }
          - { variant: cpu, suffix: -cpu, cuda: None }
    steps:
      - uses: actions/checkout@v6
      - name: Make room for the CUDA libraries
        if: matrix.variant != 'cpu'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: docker build --build-arg VARIANT=${{ matrix.variant }} -t bids-connharm .
      - name: Check that torch is the build that was asked for
        run: |
          cuda=$(docker run --rm --entrypoint python bids-connharm -c 'import torch; print(torch.version.cuda)')
          test "$cuda" = ${{ matrix.cuda }}
      - name: Run the demo with a read-only root, no home and no network
        run: |
          mkdir demo
          docker run --rm --user "$(id -u):$(id -g)" --read-only --network none -v "$PWD/demo:/demo" \
            bids-connharm demo /demo --classifier mixer gcn --cv 2
      - name: Push
        if: inputs.version
        env:
          TAG: ${{ inputs.version }}${{ matrix.suffix }}
          TOKEN: ${{ github.token }}
        run: |
          image="ghcr.io/${GITHUB_REPOSITORY,,}:$TAG"
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          docker tag bids-connharm "$image"
          docker push "$image"
