#!/bin/bash
# Runs as root in a VM whose disk holds the essential packages, merely extracted, and every package in /debs.
set -euo pipefail
export DEBIAN_FRONTEND=noninteractive DEBCONF_NONINTERACTIVE_SEEN=true
mirror=$1

# The host extracted these files without privilege, so they belong to whoever ran the build.
find / -xdev -exec chown -h 0:0 {} +
mkdir -p /var/lib/dpkg /etc/dpkg/dpkg.cfg.d
touch /var/lib/dpkg/status
cat >/etc/dpkg/dpkg.cfg.d/ramet <<'END'
force-unsafe-io
path-exclude=/usr/share/doc/*
path-include=/usr/share/doc/*/copyright
path-exclude=/usr/share/info/*
path-exclude=/usr/share/locale/*
path-exclude=/usr/share/man/*
END
rm -rf /usr/share/{doc,info,locale,man}/*
# Nothing supervises services here, so packages must not start them.
printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d
chmod 755 /usr/sbin/policy-rc.d

# Every other package's scripts assume that these are set up, and they need an awk before its package has linked one.
ln -s mawk /usr/bin/awk
for package in base-passwd base-files dpkg libc6 perl-base; do
    dpkg --force-depends --install /debs/"$package"_*.deb
    rm /debs/"$package"_*.deb
done
rm /usr/bin/awk
dpkg --force-depends --install /debs/mawk_*.deb /debs/debconf_*.deb
rm /debs/mawk_*.deb /debs/debconf_*.deb
dpkg --force-depends --unpack /debs/*.deb
dpkg --configure --pending
rm -r /debs

cat >/etc/apt/sources.list <<END
deb $mirror/debian bookworm main
deb $mirror/debian bookworm-updates main
deb $mirror/debian-security bookworm-security main
END
printf '127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n' >/etc/hosts
# A sandbox is thrown away, and people expect `pip install` to work in one.
printf '[global]\nbreak-system-packages = true\nroot-user-action = ignore\n' >/etc/pip.conf
# Every command starts a login shell. Debian's would run `id` and then replace the PATH that the caller asked for.
sed -i '/^if \[ "$(id -u)" -eq 0 \]/,/^fi/d' /etc/profile
echo 'PATH="$HOME/.local/bin:$PATH"' >/etc/profile.d/local-bin.sh

useradd --create-home --shell /bin/bash --groups sudo user
printf 'Defaults !fqdn\nuser ALL=(ALL:ALL) NOPASSWD: ALL\n' >/etc/sudoers.d/user
chmod 440 /etc/sudoers.d/user

test -z "$(dpkg --audit)"
sync
fstrim /
