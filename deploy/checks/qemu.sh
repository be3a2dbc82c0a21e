#!/usr/bin/env bash
# Boots Debian's kernel and systemd under emulation, and runs the tests in guest/ there.
# usage: qemu.sh BINARY WORK [PYTEST_ARGUMENT...]
# It needs root, debootstrap, podman and qemu-system-x86, and writes all its files in WORK.
set -euo pipefail
source "$(dirname "$0")/image.sh"
guest=$work/guest

run_in_chroot() {
    unshare --mount --pid --fork --mount-proc="$1/proc" chroot "$@"
}

build_guest() {
    [[ -d $guest ]] && return
    cp -a "$work/base" "$guest.partial"
    printf '#!/bin/sh\nexit 101\n' | install /dev/stdin "$guest.partial/usr/sbin/policy-rc.d"
    run_in_chroot "$guest.partial" apt-get update
    DEBIAN_FRONTEND=noninteractive run_in_chroot "$guest.partial" apt-get install --yes \
        --no-install-recommends -o Dpkg::Options::=--force-unsafe-io \
        linux-image-cloud-amd64 systemd-sysv udev dbus-user-session libpam-systemd apparmor \
        podman runc procps curl tzdata python3-pytest python3-httpx python3-psutil \
        docker.io docker-cli docker-compose
    mv "$guest.partial" "$guest"
}

# Follows docs/deployment.md, except that the unit's environment is copied from the image.
install_cellblock() {
    local deploy=$repository/deploy image
    install "$binary" "$guest/usr/local/bin/cellblock"
    install -Dm644 "$deploy/systemd/cellblock.toml" "$guest/etc/cellblock/cellblock.toml"
    install -Dm644 "$deploy/systemd/sysusers.conf" "$guest/etc/sysusers.d/cellblock.conf"
    install -Dm644 "$deploy/systemd/cellblock.service" "$guest/etc/systemd/system/cellblock.service"
    run_in_chroot "$guest" systemd-sysusers

    image=$(podman image mount localhost/cellblock)
    rm -rf "$guest/var/cache/cellblock"
    cp -a "$image/var/cache/cellblock" "$guest/var/cache/"
    podman image unmount localhost/cellblock
    run_in_chroot "$guest" chown -Rh cellblock: /var/cache/cellblock
    # A server that runs as root has an environment of its own.
    run_in_chroot "$guest" env -i HOME=/root PATH=/usr/local/bin:/usr/bin UV_NO_CACHE=1 \
        SSL_CERT_FILE=/etc/host-authorities.pem cellblock prepare

    # The guest's podman reads the image from the store in which it was built.
    podman image prune --force
    rm -rf "$guest/srv/store"
    mkdir "$guest/srv/store"
    cp -al "$work"/store/overlay{,-images,-layers} "$guest/srv/store"
    printf '[storage]\ndriver = "overlay"\nrunroot = "%s"\ngraphroot = "%s"\n%s\n' \
        /run/containers/storage /var/lib/containers/storage \
        'options.additionalimagestores = ["/srv/store"]' > "$guest/etc/containers/storage.conf"
    rm -f "$guest/srv/image.tar"
    podman save --quiet --output "$guest/srv/image.tar" localhost/cellblock
}

# The guest has no network. It runs the tests from its second disk, and powers off.
boot_guest() {
    local tests=$work/tests
    rm -rf "$tests" "$work/tests.img"
    mkdir -p "$tests/tests"
    cp -r "$repository"/{deploy,examples} "$tests"
    cp "$repository/tests/harness.py" "$tests/tests"
    printf 'PYTHONPATH=tests python3 -m pytest -v -s --tb=short -p no:anyio --color=no %s deploy/checks/guest\n' \
        "${*@Q}" > "$tests/run"
    mkfs.ext4 -q -d "$tests" "$work/tests.img" 64M
    local options=(root=/dev/vda rw console=ttyS0 quiet panic=-1 systemd.unit=checks.service)
    # These take minutes under emulation.
    options+=(mitigations=off systemd.mask={apparmor,ldconfig}.service)
    options+=(systemd.mask=systemd-{hwdb-update,journal-catalog-update,udev-trigger}.service)
    timeout 1800 qemu-system-x86_64 -accel tcg -cpu Nehalem -smp 2 -m 4G -nic none \
        -nographic -monitor none -no-reboot -kernel "$guest"/boot/vmlinuz-* -initrd "$guest"/boot/initrd.img-* \
        -drive "file=$work/guest.img,format=raw,if=virtio,snapshot=on" \
        -drive "file=$work/tests.img,format=raw,if=virtio,snapshot=on" \
        -append "${options[*]}" \
        < /dev/null | tee "$work/guest.log"
    grep --quiet 'checks passed' "$work/guest.log"
}

build_image
build_guest
# Rebuild the disk image only when the container image or the units have changed.
installed=$(podman image inspect --format '{{.Id}}' localhost/cellblock; cat "$repository"/deploy/{systemd/*,checks/guest/*.service})
if [[ ! -f $work/installed || $(< "$work/installed") != "$installed" ]]; then
    install_cellblock
    cp "$repository/deploy/checks/guest/checks.service" "$guest/etc/systemd/system/"
    rm -f "$work/guest.img"
    mkfs.ext4 -q -d "$guest" "$work/guest.img" 12G
    echo "$installed" > "$work/installed"
fi
boot_guest "${@:3}"
