# A small network on MNIST, or any .npz file of small images:
#   fedcore run examples/digits.yaml --data mnist.npz --sites 4 --out runs/digits
apiVersion: fedcore.dev/v1alpha1
kind: Experiment
metadata:
  name: digits
spec:
  dataset: mnist
  model:
    name: small_cnn
    imageSize: 28
  train:
    rounds: 8
    localEpochs: 1
    batchSize: 32
    learningRate: 2e-3
    mixedPrecision: false # it is for larger networks
