# Read after isolate.sh. Starts a whole one-node Kubernetes, whose programs log to /var/log.
# shellcheck shell=bash disable=SC2154
export PATH=$kept/kubernetes/bin:$PATH KUBECONFIG=/run/cluster/admin.conf KUBECACHEDIR=/run/cluster/cache
mkdir /run/cluster && pushd /run/cluster >/dev/null

start() { "$@" >>"/var/log/$1.log" 2>&1 & }
until_it_works() {
  for _ in $(seq 600); do "$@" >/dev/null 2>&1 && return || sleep 0.3; done
  echo "\"$*\" never worked. See $kept/logs." >&2 && exit 1
}

key=(req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes)
openssl "${key[@]}" -subj /CN=test -keyout ca.key -out ca.crt 2>/dev/null
identity() {
  openssl "${key[@]}" -CA ca.crt -CAkey ca.key -subj "$2" -keyout "$1.key" -out "$1.crt" \
    -addext basicConstraints=CA:FALSE "${@:3}" 2>/dev/null
  cat >"$1.conf" <<EOF
clusters: [{name: test, cluster: {server: "https://10.200.0.1:6443", certificate-authority: $PWD/ca.crt}}]
users: [{name: test, user: {client-certificate: $PWD/$1.crt, client-key: $PWD/$1.key}}]
contexts: [{name: test, context: {cluster: test, user: test}}]
current-context: test
EOF
}
identity api /CN=api -addext subjectAltName=IP:10.200.0.1,IP:10.96.0.1,DNS:kubernetes.default.svc
identity admin /O=system:masters/CN=admin
identity node /O=system:nodes/CN=system:node:node1
for program in controller-manager scheduler proxy; do identity $program /CN=system:kube-$program; done

start etcd --data-dir=etcd
start kube-apiserver --etcd-servers=http://localhost:2379 --advertise-address=10.200.0.1 \
  --service-cluster-ip-range=10.96.0.0/16 --tls-cert-file=api.crt --tls-private-key-file=api.key --client-ca-file=ca.crt \
  --authorization-mode=Node,RBAC --service-account-issuer=test --service-account-key-file=api.crt \
  --service-account-signing-key-file=api.key --kubelet-client-certificate=admin.crt --kubelet-client-key=admin.key \
  --kubelet-preferred-address-types=InternalIP --enable-admission-plugins=NodeRestriction

mkdir -p /etc/cni/net.d
cat >/etc/cni/net.d/10-pods.conflist <<EOF
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "bridge", "isDefaultGateway": true, "hairpinMode": true,
  "ipam": {"type": "host-local", "subnet": "10.244.0.0/24"}}]}
EOF
cat >containerd.toml <<EOF
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:1"
disable_apparmor = true
restrict_oom_score_adj = true # root may lack CAP_SYS_RESOURCE
cni.bin_dir = "/usr/lib/cni"
EOF
# The last cluster's containers go before the CRI plugin can load them.
printf 'version = 2\ndisabled_plugins = ["io.containerd.grpc.v1.cri"]\n' >plain.toml
start containerd --config plain.toml
until_it_works ctr version
ctr -n k8s.io containers list -q | xargs -r ctr -n k8s.io containers delete
kill $! && wait $!
start containerd --config containerd.toml
until_it_works ctr version

mkdir pause && cp "$kept/debian/bin/busybox" pause/sleep
printf 'FROM scratch\nCOPY sleep /\nENTRYPOINT ["/sleep", "inf"]\n' >pause/Dockerfile
buildah build --quiet --layers --tag localhost/pause:1 pause >/dev/null
buildah push --quiet localhost/pause:1 docker-archive:pause.tar:localhost/pause:1
ctr -n k8s.io images import pause.tar >/dev/null

until_it_works kubectl get --raw=/readyz
alone=(--leader-elect=false --secure-port=0)
start kube-controller-manager --kubeconfig=controller-manager.conf "${alone[@]}" --use-service-account-credentials \
  --service-account-private-key-file=api.key --root-ca-file=ca.crt
start kube-scheduler --kubeconfig=scheduler.conf "${alone[@]}"
cat >kubelet.yaml <<EOF
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
featureGates: {KubeletInUserNamespace: true}
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
authentication: {x509: {clientCAFile: $PWD/ca.crt}}
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
evictionHard: {memory.available: 0%, nodefs.available: 0%, nodefs.inodesFree: 0%, imagefs.available: 0%}
imageGCHighThresholdPercent: 100
resolvConf: ""
clusterDNS: [10.200.0.1]
clusterDomain: cluster.local
EOF
start kubelet --config=kubelet.yaml --kubeconfig=node.conf --node-ip=10.200.0.1
cat >proxy.yaml <<EOF
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
clientConnection: {kubeconfig: $PWD/proxy.conf}
clusterCIDR: 10.244.0.0/24
oomScoreAdj: 0
conntrack: {maxPerCore: 0, min: 0, tcpEstablishedTimeout: 0s, tcpCloseWaitTimeout: 0s}
EOF
start kube-proxy --config=proxy.yaml
cat >Corefile <<EOF
cluster.local:53 {
  bind 10.200.0.1
  kubernetes cluster.local {
    kubeconfig $PWD/admin.conf test
  }
}
EOF
start coredns

{
  echo '{apiVersion: storage.k8s.io/v1, kind: StorageClass, provisioner: kubernetes.io/no-provisioner,
    volumeBindingMode: WaitForFirstConsumer, allowVolumeExpansion: true,
    metadata: {name: folders, annotations: {storageclass.kubernetes.io/is-default-class: "true"}}}'
  for number in $(seq 20); do
    mkdir "/var/tmp/volume-$number"
    echo "---
{apiVersion: v1, kind: PersistentVolume, metadata: {name: volume-$number}, spec: {storageClassName: folders,
  capacity: {storage: 100G}, accessModes: [ReadWriteOnce], local: {path: /var/tmp/volume-$number},
  nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/os, operator: Exists}]}]}}}}"
  done
} | sed '1i ---' | kubectl create -f- >/dev/null
until_it_works kubectl get serviceaccount default
until_it_works kubectl wait --for=condition=Ready node/node1 --timeout=0
popd >/dev/null
