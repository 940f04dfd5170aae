# The models and settings of FedCAPE (Karamalla, University of Tartu, 2025). It wants a GPU.
#   fedcore run examples/fedcape.yaml --data imagenet-classes --sites 3 --out runs/fedcape
# `quality: exact` is its 32 x 32 points, predicted IoU 0.88 and stability 0.8.
# docs/explanation/concept-explanations.md says where fedcore differs from the publication.
apiVersion: fedcore.dev/v1alpha1
kind: Experiment
metadata:
  name: fedcape
spec:
  dataset: imagenet
  model:
    name: inception_v3
    pretrained: true
    imageSize: 299
  concepts:
    models:
      segmenter: facebook/sam2.1-hiera-large
      imageText: timm/vit_base_patch32_clip_224.openai
      embedder: facebook/dinov2-small
    segmenter: sam2
    quality: exact
    isolate: black
    filter: class
    embedSize: 224
    perClass: 15
    curated: 40
    layer: Mixed_7a # mixed_8 in Keras
    cav: averaged
