# "fedcore site add" writes these two into a values file.
site: ""
hub:
  url: "" # tls://HOST:PORT, or wss://HOST
  user: ""
  password: ""
  authority: "" # PEM. Without one, the system's authorities are trusted.

proxy: "" # for a wss:// address: http://HOST:PORT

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
#    classes: {katarakt: cataract} # and any other field of a dataset file: see docs/data.md

groups: [] # ids that may read the data, if user 10001 may not

# The site holds to it whatever the hub asks. docs/site.md has every field.
policy:
  approval: false # must each run wait for "fedcore site approve"?
  thumbnails: false # may pixels and file names leave?
  leastGroup: 3 # the fewest examples behind any figure that leaves
  secureAggregation: false # is it required?
#  epsilon: 8 # a privacy budget for each dataset, over all runs
#  tasks: [train, evaluate]
#  models: ["resnet*"]

# Without a claim, pretrained models are downloaded over port 443 into the cache.
models:
  claim: ""
  path: "" # the folder in it that FEDCORE_MODELS is to name

# Segments, embeddings, decoded images, results, the audit log and the spent budget. It outlasts the release.
cache:
  claim: "" # by default the chart makes one
  gigabytes: 20
  storageClass: ""
  accessMode: ReadWriteOnce # with ReadWriteMany, the pool's replicas may be on any node

worker:
  resources: # it uses as many cores as its limit, or else all of the node's
    requests: {cpu: 250m, memory: 2Gi}
  nodeSelector: {}
  tolerations: []

# Replicas that do the worker's segmentation and embedding. While none runs, the worker does it.
pool:
  enabled: false
  replicas: 1
  precision: bfloat16 # or float32, for GPUs without it
  resources:
    requests: {cpu: 250m, memory: 2Gi}
    limits: {nvidia.com/gpu: 1}
  nodeSelector: {nvidia.com/gpu.present: "true"}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

networkPolicy:
  enabled: true
  metricsFrom: [] # peers that may read port 8080, such as Prometheus' namespace
  hub: [] # peers, such as an ipBlock, to which the worker's link is limited
  egress: [] # more rules
