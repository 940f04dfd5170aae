# "fedcore site add" writes these two into a values file.
site: ""
hub:
  url: "" # tls://HOST:PORT, or wss://HOST
  user: ""
  password: ""
  authority: "" # PEM. Without one, the system's authorities are trusted.

proxy: "" # http://HOST:PORT, for a wss:// address and for downloading models

# For the worker and the pool.
env: [] # as in a container, such as {name: HF_TOKEN, valueFrom: {secretKeyRef: {name: hugging-face, key: token}}}
envFrom: []

# A Secret with the site's login.json, in place of hub.user, .password and .authority.
loginSecret: ""

image: fedcore:0.2.0
imagePullPolicy: IfNotPresent
imagePullSecrets: [] # names

# By the name that an Experiment's spec.dataset gives. They are mounted read-only.
datasets: {}
#  fundus:
#    claim: photographs # a PersistentVolumeClaim
#    path: 2025/retina # the folder or file in it; by default the whole volume
#    accessMode: ReadOnlyMany # by default the claim's own, or ReadWriteOnce if Helm cannot see it
#    classes: {katarakt: cataract} # and any other field of a dataset file: see docs/reference/data-formats.md
#    corrections: /data/photographs/decided.csv # in those fields, a path starts with /data/CLAIM

groups: [] # ids that may read the data, if user 10001 may not

# The site enforces this whatever the hub asks. docs/reference/site-configuration.md has every field.
policy:
  approval: true # must each run wait for "fedcore site approve"?
  consent: [] # standing consent for every run: updates, gradients
  thumbnails: false # may pixels and file names leave?
  leastGroup: 3 # the fewest patients in a class, sample or group that a figure rests on
  secureAggregation: false # is it required?
#  epsilon: 8 # a privacy budget for each dataset, over all runs
#  tasks: [train, evaluate]
#  models: ["resnet*"]

# Without a claim, pretrained models are downloaded over port 443 into the cache.
models:
  claim: ""
  path: "" # the folder in it that FEDCORE_MODELS is to name
  accessMode: "" # as for a dataset

# Segments, embeddings, decoded images, results, the audit log and the spent budget. It outlasts the release.
cache:
  claim: "" # by default the chart makes one
  gigabytes: 20
  storageClass: ""
  accessMode: ReadWriteOnce # or ReadWriteMany

worker:
  resources: # it uses as many cores as its limit, or else all of the node's
    requests: {cpu: 250m, memory: 2Gi}
  nodeSelector: {}
  tolerations: []

# Replicas that do the worker's segmentation and embedding. While none runs, the worker does it.
# They share the worker's node if any volume that they mount is ReadWriteOnce: the cache, the models or a dataset.
pool:
  enabled: false
  datasets: [] # those that it mounts and works on. By default, all that the policy allows.
  replicas: 1
  precision: bfloat16 # or float32, for GPUs without it
  resources:
    requests: {cpu: 250m, memory: 2Gi}
    limits: {nvidia.com/gpu: 1}
  nodeSelector: {nvidia.com/gpu.present: "true"}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

# The web page of "fedcore site console". It listens on its pod's loopback, and "kubectl port-forward" reaches it.
console:
  enabled: false
  resources:
    requests: {cpu: 50m, memory: 512Mi}
  # With a host, an Ingress leads to a proxy of yours beside it, which signs people in and names them in a header.
  signIn:
    host: ""
    proxy: {} # a container, such as oauth2-proxy, that passes requests on to http://127.0.0.1:8700
    port: 4180 # on which that listens
    userHeader: X-Forwarded-User # which it must overwrite in every request
    administrators: [] # who may decide on runs and release pictures
    egress: [] # NetworkPolicy rules by which it reaches the identity provider
    className: ""
    tlsSecret: ""
    annotations: {}

networkPolicy:
  enabled: true
  metricsFrom: [] # peers that may read port 8080, such as Prometheus' namespace
  hub: [] # peers, such as an ipBlock, to which the worker's link is limited
  egress: [] # more rules, as for a proxy that only a Secret names
