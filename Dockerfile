ARG BUILDER=docker.io/library/rust:1.95

FROM ${BUILDER} AS build
WORKDIR /src
COPY . .
# Naming the target keeps the static linking away from build scripts and macros.
RUN RUSTFLAGS='-C target-feature=+crt-static' cargo build --release --locked --target host-tuple --bin capkv-provider --bin capkv-ccm
# The links are the commands of the Go programs' images, so that their Deployments need only a new image.
RUN mkdir -p /out/bin /out/etc/ssl/certs \
 && cp target/*/release/capkv-provider target/*/release/capkv-ccm /out/bin \
 && cp /etc/ssl/certs/ca-certificates.crt /out/etc/ssl/certs \
 && cp LICENSE /out \
 && ln -s bin/capkv-provider /out/manager \
 && ln -s capkv-ccm /out/bin/kubevirt-cloud-controller-manager

FROM scratch
COPY --from=build /out /
# A number, so that runAsNonRoot can check it. Any other user works too.
USER 65532:65532
ENTRYPOINT ["/bin/capkv-provider"]
