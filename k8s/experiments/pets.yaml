# A first Experiment, which needs no pretrained model. Any Experiment in examples/ can be applied too.
apiVersion: fedcore.dev/v1alpha1
kind: Experiment
metadata:
  name: pets
spec:
  dataset: pets
  model: {name: small_cnn}
  participation: {sites: 2}
  train: {rounds: 5}
  monitor: {}
  provenance: {}
