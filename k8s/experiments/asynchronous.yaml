# The model moves on with each update that arrives, and waits for no site.
apiVersion: fedcore.dev/v1alpha1
kind: Experiment
metadata:
  name: asynchronous
spec:
  dataset: pets
  model: {name: small_cnn}
  participation: {sites: 2, quorum: 1, deadline: 5s}
  train: {strategy: fedbuff, bufferSize: 1, rounds: 60}
