# Every round waits for both sites, so no fault may change the model.
apiVersion: fedcore.dev/v1alpha1
kind: Experiment
metadata:
  name: long
spec:
  dataset: pets
  model: {name: small_cnn}
  participation: {sites: 2}
  train: {rounds: 40}
