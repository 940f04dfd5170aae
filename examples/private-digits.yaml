# Digits with a secure sum and DP-SGD:
#   fedcore run examples/private-digits.yaml --data mnist.npz --sites 4 --out runs/private-digits
apiVersion: fedcore.dev/v1alpha1
kind: Experiment
metadata:
  name: private-digits
spec:
  dataset: mnist
  model: {name: small_cnn, imageSize: 28}
  train:
    rounds: 13
    localEpochs: 2
    batchSize: 256
    learningRate: 5e-3
    overrides: [{fromRound: 9, learningRate: 2e-3}] # smaller steps carry less noise into the last model
  privacy:
    secureAggregation: true
    noiseMultiplier: 1.12
