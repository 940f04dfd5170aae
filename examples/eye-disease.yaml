# The protocol of "Explainable AI Model Using Federated Learning for Eye Disease Diagnostics" (Farid, Daffodil
# International University), for a folder of fundus photographs with one folder for each diagnosis:
#   fedcore run examples/eye-disease.yaml --data fundus --sites 4 --out runs/eyes
# It wants a GPU. On a processor, use resnet18 with imageSize 128 and resize 146:
# docs/reference/performance.md has the figures.
# Images are split 70/15/15 by fedcore.
# docs/explanation/federated-training.md says where fedcore differs from the publication.
apiVersion: fedcore.dev/v1alpha1
kind: Experiment
metadata:
  name: eye-disease
spec:
  dataset: fundus
  model:
    name: efficientnet_b3
    pretrained: true
    imageSize: 224
    preprocessing:
      resize: 256
  participation:
    sites: 4
    deadline: 2h
  train:
    rounds: 20
    localEpochs: 2
    batchSize: 8
    dropLast: true
    optimizer: adamw
    learningRate: 1e-3
    weightDecay: 1e-4
    loss: cross-entropy # or focal; labelSmoothing: 0.1 is its other option
    classWeights: true
    plateau:
      patience: 10
    augmentation:
      crop: 0.8
      flip: true
      rotation: 10
      shift: 0.05
      colour: 0.2
  monitor:
    probeImages: 16
