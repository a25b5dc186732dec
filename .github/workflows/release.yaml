# Builds, signs and publishes a release from a tag. The repository's settings say where the images go:
# the variable IMAGE_REPOSITORY, and the secrets REGISTRY_USER and REGISTRY_PASSWORD.
name: release
on:
  push:
    tags: ["v*"]

permissions:
  contents: read

env:
  IMAGE: ${{ vars.IMAGE_REPOSITORY }}/capkv:${{ github.ref_name }}

jobs:
  # Each architecture builds on its own kind of machine, since the build is far too slow under emulation.
  build:
    strategy:
      matrix:
        include:
        - {architecture: amd64, runner: ubuntu-24.04}
        - {architecture: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    steps:
    - uses: actions/checkout@v4
    - name: Check the tag and the settings
      run: |
        source hack/lib.sh
        [[ $GITHUB_REF_NAME == "v$(capkv_version)" ]] || fail "The tag is not the version of Cargo.toml."
        [[ $IMAGE != /* ]] || fail "Set the variable IMAGE_REPOSITORY."
    - name: Log in to the registry
      env: &registry
        REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
        REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
      run: &log-in docker login "${IMAGE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
    - name: Build and push the images
      env:
        ARCHITECTURE: ${{ matrix.architecture }}
      run: |
        make image IMAGE="$IMAGE-$ARCHITECTURE" CSI_IMAGE="$IMAGE-csi-$ARCHITECTURE" ENGINE=docker
        docker push "$IMAGE-$ARCHITECTURE"
        docker push "$IMAGE-csi-$ARCHITECTURE"
    - run: make download
    - uses: actions/upload-artifact@v4
      with:
        name: command-${{ matrix.architecture }}
        path: dist/infrastructure-kubevirt/${{ github.ref_name }}/*.tar.gz
        if-no-files-found: error

  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      # cosign signs as this workflow, with no key to keep.
      id-token: write
    env:
      RELEASE: dist/infrastructure-kubevirt/${{ github.ref_name }}
    steps:
    - uses: actions/checkout@v4
    - uses: mamba-org/setup-micromamba@v2
    - name: Get the tools
      run: |
        hack/tools.sh cosign syft
        echo "$PWD/.tools/bin" >>"$GITHUB_PATH"
    - run: make release
    - uses: actions/download-artifact@v4
      with:
        pattern: command-*
        merge-multiple: true
        path: ${{ env.RELEASE }}
    - name: Log in to the registry
      env: *registry
      run: *log-in
    - name: Join the architectures, and sign the images
      run: |
        for image in "$IMAGE" "$IMAGE-csi"; do
          docker buildx imagetools create --tag "$image" "$image-amd64" "$image-arm64"
          digest=$(docker buildx imagetools inspect "$image" --format '{{ .Manifest.Digest }}')
          cosign sign --yes --recursive "$image@$digest"
        done
        syft scan "$IMAGE-csi" --output "spdx-json=$RELEASE/capkv-csi-image.spdx.json"
    - name: Sign the files
      run: |
        make checksums
        cosign sign-blob --yes --bundle "$RELEASE/SHA256SUMS.sigstore.json" "$RELEASE/SHA256SUMS"
    - name: Publish
      env:
        GH_TOKEN: ${{ github.token }}
      run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes "$RELEASE"/*
