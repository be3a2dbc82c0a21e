# From the repository's root: docker build -f deploy/container/Dockerfile -t cellblock .

ARG RUST_IMAGE=docker.io/library/rust:1.100-slim-trixie
# Debian or Ubuntu, with a python3 package of 3.11 or later and a C library as new as RUST_IMAGE's.
ARG BASE_IMAGE=docker.io/library/debian:trixie-slim
# To skip the compiler, name an image that holds /cellblock.
ARG BINARY_IMAGE=build

FROM ${RUST_IMAGE} AS build
WORKDIR /source
COPY Cargo.toml Cargo.lock ./
COPY fonts fonts
COPY python-env python-env
COPY crates crates
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/source/target \
    cargo build --release --locked --bin cellblock && cp target/release/cellblock /cellblock

FROM ${BINARY_IMAGE} AS binary

FROM ${BASE_IMAGE}
# Sessions see the image's programs and libraries: add a compiler, git or R here.
ARG DEBIAN_PACKAGES=""
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates curl procps python3 tzdata ${DEBIAN_PACKAGES} \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 8700 --user-group --home-dir /var/lib/cellblock cellblock \
    && install -d -o cellblock -g cellblock -m 700 /var/lib/cellblock /var/cache/cellblock

COPY --from=binary /cellblock /usr/local/bin/cellblock
COPY deploy/container/cellblock.toml /etc/cellblock/cellblock.toml
# The directories are set here so that they also apply with a mounted configuration file.
ENV CELLBLOCK_CONFIG=/etc/cellblock/cellblock.toml XDG_DATA_HOME=/var/lib XDG_CACHE_HOME=/var/cache
# Numeric, so that Kubernetes can verify runAsNonRoot.
USER 8700:8700
RUN UV_NO_CACHE=1 cellblock prepare

VOLUME /var/lib/cellblock
EXPOSE 8700
ENTRYPOINT ["cellblock"]
CMD ["serve"]
