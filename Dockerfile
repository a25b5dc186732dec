ARG BUILDER=docker.io/library/rust:1.95
# A newer mkfs.xfs makes filesystems that kernels before 5.19 cannot mount.
ARG CSI_BASE=docker.io/library/debian:bookworm-slim

FROM ${BUILDER} AS build
WORKDIR /src
COPY . .
RUN hack/image-root.sh /out

# The CSI driver, with the programs that its node part runs. The Go driver's manifests give no command.
FROM ${CSI_BASE} AS csi
RUN apt-get update && apt-get install --yes --no-install-recommends e2fsprogs mount util-linux xfsprogs && rm -r /var/lib/apt/lists
COPY --from=build /out/bin/capkv-csi /bin/
COPY --from=build /out/etc/ssl /etc/ssl
COPY --from=build /out/LICENSE /
ENTRYPOINT ["/bin/capkv-csi"]

FROM scratch
COPY --from=build /out /
# A number, so that runAsNonRoot can check it. Any other user works too.
USER 65532:65532
ENTRYPOINT ["/bin/capkv-provider"]
