# A round closes with one site of the two.
apiVersion: fedcore.dev/v1alpha1
kind: Experiment
metadata:
  name: quorum
spec:
  dataset: pets
  model: {name: small_cnn}
  participation: {sites: 2, quorum: 1, deadline: 5s}
  train: {rounds: 60}
