#!/usr/bin/env bash
# Gathers into a folder all that the private cluster needs from the network, and keeps it. It installs nothing.
set -euo pipefail
kept=$1 repository=$(cd "$(dirname "$0")/../.." && pwd)
mkdir -p "$kept" && cd "$kept"

[ -x kubernetes/bin/kubelet ] || micromamba create -q -y -p "$kept/kubernetes" -c conda-forge --override-channels \
  etcd coredns kubernetes-helm kubernetes-{server,client,node}=1.34

if [ ! -e debian/whole ]; then
  mkdir -p debs/partial debian/usr/{bin,sbin,lib} debian/etc
  for merged in bin sbin lib; do ln -sfn usr/$merged debian/$merged; done
  apt-get -qq -o "Dir::Cache::archives=$kept/debs" install --download-only --reinstall --no-install-recommends -y \
    buildah busybox-static containerd containernetworking-plugins debootstrap iproute2 iptables runc
  for deb in debs/*.deb; do dpkg --fsys-tarfile "$deb" | tar -x --keep-directory-symlink -C debian; done
  for name in ip{,6}tables{,-save,-restore}; do ln -sf xtables-nft-multi "debian/usr/sbin/$name"; done
  touch debian/whole
fi

if [ ! -e system.whole ]; then
  rm -rf system
  # shellcheck disable=SC2016
  mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | sed -n 1p)
  DEBOOTSTRAP_DIR=$kept/debian/usr/share/debootstrap unshare --mount debian/usr/sbin/debootstrap \
    --variant=minbase --include=python3 bookworm system "$mirror" >debootstrap.log
  chroot system python3 -m venv --without-pip /opt/venv
  rm -r system/var/cache/apt/archives/*.deb system/var/lib/apt/lists
  touch system.whole
fi

# Each base's packages, so that the real Dockerfiles find all that they ask for, and need no network.
python -c "import sys, tomllib; project = tomllib.load(sys.stdin.buffer)['project']
print(*project['dependencies'], *project['optional-dependencies']['volumes'], sep='\n')" \
  <"$repository/pyproject.toml" >versions.txt
packages() {
  cat versions.txt "$2" | sha256sum | cut -c1-12 >"$1.wanted"
  cmp -s "$1.wanted" "$1.tag" && return
  rm -rf "$1"
  TMPDIR=$kept python -m pip install --quiet --no-cache-dir --no-warn-conflicts --target "$1" --python-version 3.11 \
    --only-binary :all: pip setuptools -r "$2" -c versions.txt
  mv "$1.wanted" "$1.tag"
}
packages light "$repository/services/operator/requirements.txt"
packages torch versions.txt
python -c "import shutil; from fedcore.local.nats_server import find_server
shutil.copy(find_server(print, faces_network=True), 'nats-server')"
