ARG BUILDER=docker.io/library/rust:1.95

FROM ${BUILDER} AS build
WORKDIR /src
COPY . .
RUN hack/image-root.sh /out

FROM scratch
COPY --from=build /out /
# A number, so that runAsNonRoot can check it. Any other user works too.
USER 65532:65532
ENTRYPOINT ["/bin/capkv-provider"]
