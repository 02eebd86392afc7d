# Publishes a tag. NOT RUN: the repository has no hosted CI yet, so only actionlint has checked this file.
#
# It needs the variables REGISTRY (a host) and IMAGE (host/owner/rankplane), the secrets REGISTRY_USER and
# REGISTRY_PASSWORD, and an environment named "release" that the package index trusts.
name: release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+"]

permissions:
  contents: read

jobs:
  publish:
    runs-on: ubuntu-24.04
    environment: release
    permissions:
      contents: write
      id-token: write
    env:
      REGISTRY: ${{ vars.REGISTRY }}
      IMAGE: ${{ vars.IMAGE }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Build the wheel, the chart and the manifest
        run: |
          make dist IMAGE="$IMAGE"
          test -f "dist/rankplane-${GITHUB_REF_NAME#v}.tgz" || { echo "The tag is not the project's version."; exit 1; }
      - name: Build and push the images and the chart
        env:
          REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          version=${GITHUB_REF_NAME#v}
          docker build --tag "$IMAGE:$version" .
          docker build --tag "$IMAGE:$version-cuda" --build-arg DEVICE=cuda .
          docker login "$REGISTRY" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
          docker push --all-tags "$IMAGE"
          helm push "dist/rankplane-$version.tgz" "oci://${IMAGE%/*}/charts"
      - name: Publish the wheel
        run: .venv/bin/uv publish --trusted-publishing always dist/*.whl
      - name: Attach everything to the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --generate-notes
