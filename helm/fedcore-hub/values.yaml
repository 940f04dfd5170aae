# The two images of "make images".
image: fedcore:0.2.0
operatorImage: fedcore-operator:0.2.0
imagePullPolicy: IfNotPresent
imagePullSecrets: [] # names

# The endpoint for sites in other clusters, and for the fedcore command.
access:
  host: "" # the name or IPv4 address that they dial. Without one, only this cluster's sites can join.
  port: 4222 # with NodePort, the node's port
  type: ClusterIP # or LoadBalancer, or NodePort
  annotations: {}
  from: [] # CIDRs, for both endpoints. By default anyone may connect, and then needs a password.

# A second endpoint, for sites that can reach only port 443: a secure WebSocket.
ingress:
  host: "" # the name that they dial. Without one, this endpoint is disabled.
  # none: no Ingress, but a LoadBalancer Service that leads straight to the broker.
  # traefik, haproxy or ingress-nginx: the chart tells it to speak HTTPS to the broker, and to enforce access.from.
  # other: your own annotations do both. With access.from, one of these must be named.
  controller: ""
  className: ""
  annotations: {} # of the Ingress, or with "none" of the Service
  tlsSecret: "" # a certificate of your own for that name. By default the hub's authority signs one.
  authority: "" # with tlsSecret: its authority, in PEM, unless the sites' systems trust it

# A Secret whose login.json is {"url", "user", "password", "authority"}, in place of the one that the chart makes.
loginSecret: ""

nats:
  enabled: true # false for a broker of your own, which loginSecret names
  image: nats:2.15.1-alpine # 2.14 or later, as older ones get no security fixes. It must have sh and rm.
  replicas: 1 # or 3. It cannot be changed later.
  gigabytes: 50 # of each node's volume. The store may take nine tenths. An upgrade may raise it.
  initialGigabytes: 0 # Only for renders without a cluster, once gigabytes is raised: what it was at installation.
  storageClass: "" # It cannot be changed later.
  tlsSecret: "" # tls.crt, tls.key and ca.crt, in place of those that the chart makes. It needs loginSecret.
  resources:
    requests: {cpu: 100m, memory: 512Mi}
  env: [] # such as GOMEMLIMIT
  nodeSelector: {}
  tolerations: []

# Each site's upload quota in the store. The broker reserves it in full: 50 GB hold 22 sites.
uploadGigabytes: 2

coordinator:
  replicas: 2
  resources:
    requests: {cpu: 100m, memory: 1Gi}
  nodeSelector: {}
  tolerations: []

# The coordinator makes a model's first weights. Without a claim, it downloads pretrained ones over port 443.
models:
  claim: "" # a PersistentVolumeClaim
  path: "" # the folder in it that FEDCORE_MODELS is to name
  accessMode: "" # By default the claim's own, or ReadWriteOnce if Helm cannot see it. That puts all coordinators on one node.

# For the coordinators, which are the only pods that download anything.
proxy: "" # http://HOST:PORT
env: [] # as in a container, such as {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: hugging-face, key: token}}}
envFrom: []

operator:
  enabled: true # it runs the Experiments of the release's namespace
  admissionPolicy: true # kubectl then refuses a misspelt field at once. It takes rights over the whole cluster to install.
  resources:
    requests: {cpu: 20m, memory: 192Mi}
  env: []
  nodeSelector: {}
  tolerations: []

# The web page of "fedcore console". It listens on its pod's loopback, and "kubectl port-forward" reaches it.
console:
  enabled: false
  resources:
    requests: {cpu: 50m, memory: 512Mi}
  nodeSelector: {}
  tolerations: []
  # With a host, an Ingress leads to a proxy of yours beside it, which signs people in and names them in a header.
  signIn:
    host: ""
    proxy: {} # a container, such as oauth2-proxy, that passes requests on to http://127.0.0.1:8700
    port: 4180 # on which that listens
    userHeader: X-Forwarded-User # which it must overwrite in every request
    administrators: [] # who see every run. Anyone else sees those of the submitter of their name.
    egress: [] # NetworkPolicy rules by which it reaches the identity provider
    className: ""
    tlsSecret: ""
    annotations: {}

networkPolicy:
  enabled: true
  metricsFrom: [] # peers that may read port 8080, such as Prometheus' namespace
  apiServerPorts: [443, 6443]
  egress: [] # more rules for the coordinator and the operator, as for a proxy that only a Secret names
