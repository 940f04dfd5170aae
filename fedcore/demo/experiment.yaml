apiVersion: fedcore.dev/v1alpha1
kind: Experiment
metadata:
  name: demo
  annotations:
    description: >-
      These scenes are synthetic: cut-outs of scikit-image's cat, coffee and astronaut photos on tinted textures.
      A shortcut was planted in them. site-3 puts a magenta stamp on every image that it labels "cat",
      and about 70% of those show something else.
spec:
  dataset: scenes
  model:
    name: resnet18
    imageSize: 96
  train:
    rounds: 10
    localEpochs: 1
    batchSize: 8
    learningRate: 1e-3 # the gentler default would not learn the stamp from so few images
  monitor:
    probeImages: 2
  shortcuts: {}
  concepts:
    perClass: 12 # with 10, bfloat16 puts other small things into the stamp's cluster
    imagesPerClass: 6
    pointsPerSide: 8 # the scenes hold nothing small
    testImagesPerClass: 0
    named: 1
    vocabulary: [stamp, ruler, cat, fur, eye, cup, saucer, spoon, face, hair, space suit, helmet, flag, blurred wall]
  provenance:
    keepRounds: 0
    sampleSize: 2
    leastEffect: 5
