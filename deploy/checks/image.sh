# Sourced by qemu.sh. Builds the image with podman, on a base from debootstrap, and pulls nothing.

binary=$(realpath "${1:?usage: $0 BINARY WORK}")
work=$(realpath --canonicalize-missing "${2:?usage: $0 BINARY WORK}")
repository=$(realpath "$(dirname "$0")/../..")
mkdir -p "$work"

# Uses a private store. It only builds, in a chroot, so it creates no cgroup and no bridge.
podman() {
    command podman --root "$work/store" --runroot "$work/run" --tmpdir "$work/run/podman" \
        --network-config-dir "$work/run/networks" --storage-driver overlay \
        --cgroup-manager cgroupfs --events-backend none "$@"
}

build_base() {
    [[ -d $work/base ]] && return
    debootstrap --variant=minbase --include=ca-certificates trixie "$work/base.partial"
    rm "$work"/base.partial/var/cache/apt/archives/*.deb
    mv "$work/base.partial" "$work/base"
}

# Builds localhost/cellblock from the Dockerfile, with BINARY in place of its build stage.
build_image() {
    build_base
    if ! podman image exists localhost/base; then
        # The host's CA certificates, for a package index that uses a private CA.
        cp /etc/ssl/certs/ca-certificates.crt "$work/base/etc/host-authorities.pem"
        tar -C "$work/base" -c . | podman import --quiet \
            --change ENV=SSL_CERT_FILE=/etc/host-authorities.pem \
            --change ENV=PATH=/usr/local/bin:/usr/sbin:/usr/bin - localhost/base
    fi
    tar -C "${binary%/*}" -c --transform 's/.*/cellblock/' "${binary##*/}" > "$work/binary.tar"
    if ! cmp --silent "$work/binary.tar" "$work/imported.tar"; then
        podman import --quiet "$work/binary.tar" localhost/binary
        mv "$work/binary.tar" "$work/imported.tar"
    fi
    podman build --isolation chroot --network host --pull-never --layers --tag localhost/cellblock \
        --build-arg BASE_IMAGE=localhost/base --build-arg BINARY_IMAGE=localhost/binary \
        --file "$repository/deploy/container/Dockerfile" "$repository"
}
