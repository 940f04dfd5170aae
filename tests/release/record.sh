#!/bin/bash
# Makes 0.1.0.tar.xz. As root: record.sh PYTHON NATS_SERVER, with the Python of fedcore 0.1.0 and nats-server 2.9.10.
# It works in private namespaces, so the data holds a neutral path and host name, and no packet leaves loopback.
set -euo pipefail
[ "${1:-}" = --inside ] || exec unshare --mount --uts --net bash "$0" --inside "$@"
python=$(realpath --no-symlinks "$2") server=$(realpath "$3") here=$(dirname "$(realpath "$0")")

hostname example
ip link set lo up
mount -t tmpfs tmpfs /srv
mkdir /srv/fedcore /srv/tools
cp -r "$here"/{record.py,interface.py,plugins} "$server" /srv/tools
cd /srv/fedcore

env -i PATH=/usr/bin:/bin HOME=/srv/tools USER=keeper LANG=C.UTF-8 OMP_NUM_THREADS=1 PYTHONPATH=/srv/tools/plugins \
    FEDCORE_CACHE=/srv/tools/cache FEDCORE_NATS_SERVER="/srv/tools/$(basename "$server")" FEDCORE_PRECISION=float32 \
    "$python" /srv/tools/record.py

if grep -rlaF -e "$here" -e "${python%/*/*}" -e "$HOME/" -e site-packages .; then
    echo "Those files name a path of this machine." >&2
    exit 1
fi
tar --create --sort=name --format=posix --pax-option=delete=atime,delete=ctime --owner=0 --group=0 --numeric-owner -- * |
    xz -9e > "$here/0.1.0.tar.xz"
