# Explains a pretrained ResNet-50, as it is, on three Imagenette classes:
#   fedcore run examples/concepts.yaml --data imagenette --sites 3 --out runs/concepts
# The class folders are named as below. For folders named by WordNet id, list those ids instead.
apiVersion: fedcore.dev/v1alpha1
kind: Experiment
metadata:
  name: concepts
spec:
  dataset: imagenette
  classes: [church, english_springer, garbage_truck]
  model:
    name: resnet50
  participation:
    sites: 3
  concepts:
    filter: class
    imagesPerClass: 100
