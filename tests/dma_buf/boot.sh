#!/bin/bash
# Runs inside.py in an emulated machine, whose kernel has the vgem driver to make real dma-bufs.
# The guest has no network, and sees this machine's files read-only.
set -euo pipefail
repository=$(cd "$(dirname "$0")/../.." && pwd)
kernel=$repository/.venv/dma-buf-kernel
PATH=$PATH:/usr/sbin:/sbin
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

install_tools() {
    local missing=()
    for package in qemu-system-x86 busybox-static cpio kmod; do
        dpkg-query -Wf '${Status}' $package 2>/dev/null | grep -q 'ok installed' || missing+=($package)
    done
    if ((${#missing[@]})) || [[ ! -d $kernel ]]; then
        $(((EUID)) && echo sudo) apt-get update -qq
        $(((EUID)) && echo sudo) env DEBIAN_FRONTEND=noninteractive \
            apt-get install -qq --no-install-recommends "${missing[@]}" >/dev/null
    fi
}

# Unpacks Debian's kernel without installing it, and keeps the modules that the guest needs.
fetch_kernel() (
    cd "$scratch"
    apt-get download -qq -o APT::Sandbox::User="$(id -un)" \
        "$(apt-cache depends linux-image-amd64 | awk '/Depends:/ {print $2; exit}')"
    dpkg-deb --extract linux-image-*.deb package
    [[ -d package/lib ]] || ln -s usr/lib package/lib
    version=$(basename package/lib/modules/*)
    depmod --basedir package "$version"
    mkdir -p kernel/modules
    cp package/boot/vmlinuz-* kernel/vmlinuz
    number=10 # so that they sort in the order to load them
    for module in $(modprobe --dirname package --set-version "$version" --show-depends \
        --all virtio_pci 9pnet_virtio 9p vgem | awk '$1 == "insmod" && !seen[$2]++ {print $2}'); do
        cp "$module" "kernel/modules/$((number++))-${module##*/}"
    done
    mv kernel "$kernel"
)

make_initramfs() (
    mkdir -p "$scratch/root/host"
    cd "$scratch/root"
    cp -r "$kernel/modules" "$(command -v busybox)" .
    cat >init <<INIT
#!/busybox sh
for module in /modules/*; do /busybox insmod \$module; done
/busybox mount -t 9p -o trans=virtio,version=9p2000.L,ro,cache=loose,msize=512000 host /host
/busybox mount -t proc proc /host/proc
/busybox mount -t sysfs sysfs /host/sys
/busybox mount -t devtmpfs devtmpfs /host/dev
/busybox mkdir /host/dev/shm
/busybox mount -t tmpfs tmpfs /host/dev/shm
export HOME=/dev/shm TMPDIR=/dev/shm PATH=/usr/bin:/bin PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
/busybox chroot /host /bin/sh -c 'cd "$repository" && .venv/bin/pytest -q --color=no --noconftest \
    -p no:cacheprovider -p pytest_trio.plugin -p pytest_timeout tests/dma_buf/inside.py'
echo "the guest's tests ended with status \$?"
/busybox poweroff -f
INIT
    chmod +x init
    find . | cpio --quiet --create --format=newc >../initramfs
)

install_tools
[[ -d $kernel ]] || fetch_kernel
make_initramfs
timeout 300 qemu-system-x86_64 -accel tcg -cpu Haswell -smp 2 -m 2G -nic none -no-reboot \
    -display none -monitor none -serial stdio -kernel "$kernel/vmlinuz" -initrd "$scratch/initramfs" \
    -append 'console=ttyS0 quiet panic=-1 mitigations=off' \
    -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
    </dev/null 2> >(grep -v "TCG doesn't support" >&2) | tee "$scratch/console"
grep -q "the guest's tests ended with status 0" "$scratch/console"
