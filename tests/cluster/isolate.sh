# Read by the first process of new namespaces. After it, nothing that a node does to "its machine" reaches the host.
# shellcheck shell=bash disable=SC2154
[ $$ = 1 ] || { echo "Start this through private.sh." >&2 && exit 2; }

mount -t proc proc /proc
for folder in /run /dev/shm; do mount -t tmpfs tmpfs $folder; done
rm -rf "$kept"/{logs,scratch,var-lib/kubelet,var-lib/cni}
mkdir -p "$kept"/{logs,scratch,var-lib}
mount --bind "$kept/var-lib" /var/lib # images stay there for the next time
mount --bind "$kept/logs" /var/log
mount --bind "$kept/scratch" /var/tmp
for folder in usr etc opt; do
  mkdir -p /run/overlay/$folder/{upper,work} "$kept/debian/$folder"
  layers="lowerdir=/$folder:$kept/debian/$folder,upperdir=/run/overlay/$folder/upper,workdir=/run/overlay/$folder/work"
  mount -t overlay overlay -o "$layers" /$folder
done

# A new /sys, or the host's cgroups would stay among the mounts.
umount -l /sys
mount -t sysfs -o ro sysfs /sys
mount -t tmpfs tmpfs /sys/fs/cgroup
while IFS=: read -r _ controllers _; do
  hierarchy=${controllers#name=}
  mkdir "/sys/fs/cgroup/${hierarchy:-unified}"
  case $controllers in
    "") mount -t cgroup2 cgroup2 "/sys/fs/cgroup/unified" ;;
    name=*) mount -t cgroup -o "none,$controllers" cgroup "/sys/fs/cgroup/$hierarchy" ;;
    *) mount -t cgroup -o "$controllers" cgroup "/sys/fs/cgroup/$hierarchy" ;;
  esac
done </proc/self/cgroup

# Only the network's settings are this namespace's own. The kubelet insists on six others, so it is shown files.
mount --bind /proc/sys /proc/sys
mount --bind /proc/sys/net /proc/sys/net
mount -o remount,bind,ro /proc/sys
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
  kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
  echo "${setting#*=}" >"/run/${setting//\//-}"
  mount --bind -o ro "/run/${setting//\//-}" "/proc/sys/${setting%=*}"
done
if [ -w /proc/sys/kernel/panic ] || [ -w /proc/sys/vm/swappiness ] || grep -qv ':/$' /proc/self/cgroup; then
  echo "The cluster is not cut off from this machine, so it is not started." >&2 && exit 1
fi

mount --make-rshared /
hostname node1
rm -f /etc/hosts /etc/resolv.conf
printf '127.0.0.1 localhost\n10.200.0.1 node1\n' >/etc/hosts
touch /etc/resolv.conf
ip link set lo up
ip link add node type veth peer name nowhere
ip address add 10.200.0.1/24 dev node
for end in node nowhere; do ip link set $end up; done
ip route add default via 10.200.0.2
echo 1 >/proc/sys/net/ipv4/ip_forward
