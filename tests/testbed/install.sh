#!/bin/bash
# Runs as init in a VM whose disk holds either the essential packages, merely extracted, or a whole Debian.
# /additions.tar has the packages to install, the kernel's modules and the SSH keys.
set -euo pipefail
export PATH=/usr/sbin:/usr/bin DEBIAN_FRONTEND=noninteractive DEBCONF_NONINTERACTIVE_SEEN=true
suite=$1

is_whole() { test -s /var/lib/dpkg/status; }

tar --extract --no-same-owner --keep-directory-symlink --file /additions.tar -C /
mkdir -p /proc /sys /dev /var/lib/dpkg /etc/dpkg/dpkg.cfg.d
if ! is_whole; then
    # The host may have extracted these files without privilege.
    find / -xdev ! -uid 0 -exec chown -h 0:0 {} +
fi
# `mount` is not among the essential packages.
command -v mount || dpkg-deb --fsys-tarfile /debs/mount_*.deb | tar --extract --keep-directory-symlink -C /
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
ln -s /proc/self/fd /dev/fd

touch /var/lib/dpkg/status
cat >/etc/dpkg/dpkg.cfg.d/testbed <<'END'
force-unsafe-io
path-exclude=/usr/share/doc/*
path-exclude=/usr/share/info/*
path-exclude=/usr/share/locale/*
path-exclude=/usr/share/man/*
END
printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d
chmod 755 /usr/sbin/policy-rc.d
# With a host key in place and no other kind configured, the server's package makes none.
install -D -m 600 /keys/host-key /etc/ssh/ssh_host_ed25519_key
install -m 644 /keys/host-key.pub /etc/ssh/ssh_host_ed25519_key.pub
cat >/etc/ssh/sshd_config <<'END'
HostKey /etc/ssh/ssh_host_ed25519_key
KexAlgorithms curve25519-sha256
PasswordAuthentication no
KbdInteractiveAuthentication no
UsePAM yes
LoginGraceTime 600
Subsystem sftp internal-sftp
END

if ! is_whole; then
    # All other packages' scripts assume that these are set up, and need an awk before its package has linked one.
    ln -s mawk /usr/bin/awk
    for package in base-passwd base-files dpkg libc6 perl-base; do
        dpkg --force-depends --install /debs/"$package"_*.deb
        rm /debs/"$package"_*.deb
    done
    rm /usr/bin/awk
    dpkg --force-depends --install /debs/mawk_*.deb /debs/debconf_*.deb
    rm /debs/mawk_*.deb /debs/debconf_*.deb
fi
dpkg --force-depends --unpack /debs/*.deb
UCF_FORCE_CONFFOLD=1 dpkg --configure --pending
test -z "$(dpkg --audit)"
depmod

# 10.0.2.100 is mirror.py, the one thing that a testbed VM can reach.
cat >/etc/apt/sources.list <<END
deb http://10.0.2.100/debian $suite main
deb http://10.0.2.100/debian-security $suite-security main
END
printf 'Acquire::Languages "none";\nAcquire::Retries "3";\n' >/etc/apt/apt.conf.d/testbed
echo testbed >/etc/hostname
printf '127.0.0.1 localhost testbed\n::1 localhost\n' >/etc/hosts
echo 'nameserver 10.0.2.3' >/etc/resolv.conf
echo '/dev/nvme0n1 / ext4 defaults,noinit_itable 0 0' >/etc/fstab
printf '[Match]\nName=eth0\n[Network]\nAddress=10.0.2.15/24\nGateway=10.0.2.2\n' >/etc/systemd/network/eth0.network
# A busy emulator can miss systemd's usual deadlines.
mkdir -p /etc/systemd/system.conf.d
printf '[Manager]\nDefaultTimeoutStartSec=600\nDefaultDeviceTimeoutSec=600\n' >/etc/systemd/system.conf.d/testbed.conf
# Emulated, OpenSSL's plain SHA-256 is over twice as fast as those for AVX and SSSE3, which this mask hides from it.
echo 'OPENSSL_ia32cap=~0x1000020000000000:0' >>/etc/environment
echo "DefaultEnvironment=$(tail -n 1 /etc/environment)" >>/etc/systemd/system.conf.d/testbed.conf
systemctl enable systemd-networkd
systemctl mask apt-daily.timer apt-daily-upgrade.timer dpkg-db-backup.timer e2scrub_all.timer e2scrub_reap.service \
    fstrim.timer getty-static.service getty@tty1.service serial-getty@ttyS0.service

useradd --create-home --shell /bin/bash --password '*' admin
echo 'admin ALL=(ALL:ALL) NOPASSWD: ALL' >/etc/sudoers.d/admin
chmod 440 /etc/sudoers.d/admin
install -D -m 644 /keys/login-key.pub /home/admin/.ssh/authorized_keys
install -D -m 644 /keys/login-key.pub /root/.ssh/authorized_keys

rm -r /additions.tar /debs /keys /usr/sbin/policy-rc.d /install.sh
sync
fstrim /
# The shell still has its deleted script open, so only the kernel's emergency remount can leave the disk clean.
echo u >/proc/sysrq-trigger
sync
echo "testbed: installed"
sleep 1
