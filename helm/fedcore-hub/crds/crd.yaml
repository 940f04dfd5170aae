# `make docs` writes this file from the schema.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: experiments.fedcore.dev
spec:
  group: fedcore.dev
  scope: Namespaced
  names:
    kind: Experiment
    plural: experiments
    singular: experiment
    shortNames:
    - exp
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Phase
      type: string
      jsonPath: .status.phase
    - name: Round
      type: integer
      jsonPath: .status.round
    - name: Sites
      type: integer
      jsonPath: .status.sites
    - name: Macro-F1
      type: number
      jsonPath: .status.macroF1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Stage
      type: string
      jsonPath: .status.stage
      priority: 1
    - name: Message
      type: string
      jsonPath: .status.message
      priority: 1
    schema:
      openAPIV3Schema:
        description: 'One federated run: what to train across the sites, and what to ask of the model.'
        type: object
        required:
        - spec
        x-kubernetes-preserve-unknown-fields: true
        properties:
          metadata:
            type: object
            properties:
              name:
                type: string
                pattern: ^[a-z0-9]([a-z0-9.-]{0,61}[a-z0-9])?$
          spec:
            type: object
            required:
            - dataset
            properties:
              dataset:
                description: A name that each site maps to its own files.
                type: string
                pattern: ^[^/\\]{1,200}$
              task:
                description: '[What the model predicts](../explanation/problems.md): `multiclass`, `multilabel`, `ordinal`,
                  `regression` or

                  `segmentation`. By default, what the data''s labels are.'
                type: string
                enum:
                - multiclass
                - multilabel
                - ordinal
                - regression
                - segmentation
              classes:
                description: The classes to use. By default, every class that any site has. For `ordinal`, list them from
                  the lowest up.
                type: array
                minItems: 2
                items:
                  x-kubernetes-int-or-string: true
              seed:
                description: Decides the initial weights, the order of images, the sampling of sites and the k-means starts.
                type: integer
                minimum: 0
              model:
                type: object
                properties:
                  name:
                    description: 'A [built-in model](models.md), `timm:NAME`, `torchvision:NAME`, `hf:OWNER/NAME`, `plugin:NAME`
                      or

                      `FILE.py:NAME`. For segmentation, one from a library is the encoder of a U-Net.'
                    type: string
                  pretrained:
                    description: Start from pretrained weights. The default is false for a model that has none, and with `weights`.
                    type: boolean
                  revision:
                    description: 'Which version to download: a commit or tag on the Hugging Face hub, or a name such as `IMAGENET1K_V1`.'
                    type: string
                    pattern: ^\w[\w.-]{0,99}$
                  imageSize:
                    description: The side of the model's input in pixels. The default is 224, or [the model's own](models.md#image-size).
                    type: integer
                    maximum: 4096
                  inputShape:
                    description: 'In place of `imageSize`: `[height, width]`, or a volume''s `[x, y, z]` in voxels. For volumes,
                      the default

                      [follows from the data](volumes-and-masks.md#what-the-model-sees).'
                    type: array
                    minItems: 2
                    maxItems: 3
                    items:
                      type: integer
                      minimum: 8
                      maximum: 4096
                  maxTokens:
                    description: 'For an `hf:` text model: the number of tokens to which each text is truncated.'
                    type: integer
                    minimum: 4
                    maximum: 65536
                  weights:
                    description: 'A model trained elsewhere: a safetensors file or a state dict, relative to the Experiment''s
                      file.'
                    type: string
                    minLength: 1
                    x-kubernetes-validations: &id001
                    - rule: 'false'
                      message: names a file, which only "fedcore submit" can upload.
                  weightsKey:
                    description: 'With `weights`: which of a checkpoint''s several sets to use, by its key or its prefix,
                      such as `model_ema`.'
                    type: string
                    minLength: 1
                  head:
                    description: 'With `weights`: the layers that replaced the classifier, such as `[linear, relu, dropout,
                      linear]`.'
                    type: array
                    minItems: 1
                    items:
                      type: string
                      enum:
                      - linear
                      - batchnorm
                      - dropout
                      - relu
                      - gelu
                      - silu
                      - hardswish
                      - tanh
                  outputs:
                    description: 'For a model with its own head: a class''s output index, as in `{church: 497}`.'
                    type: object
                    additionalProperties:
                      type: integer
                      minimum: 0
                      maximum: 1000000
                  preprocessing:
                    type: object
                    properties:
                      resize:
                        description: 'As torchvision''s `Resize`: the shorter side, or `[height, width]`. A centre crop to
                          `imageSize` follows.

                          A segmenter slides a window of that size over all of it.'
                        x-kubernetes-preserve-unknown-fields: true
                      spacing:
                        description: 'For volumes: the `[x, y, z]` in millimetres to which they are resampled. By default
                          the sites'' usual one.'
                        type: array
                        minItems: 3
                        maxItems: 3
                        items:
                          type: number
                          minimum: 0
                          exclusiveMinimum: true
                      interpolation:
                        description: '`bilinear` or `bicubic`.'
                        type: string
                        enum:
                        - bilinear
                        - bicubic
                      channels:
                        description: 3, or 1 for a model with `weights` that takes grey images.
                        type: integer
                        minimum: 1
                        maximum: 3
                      mean:
                        description: 'Subtracted from values between 0 and 1: one number, or one for each channel. By default
                          ImageNet''s.'
                        x-kubernetes-preserve-unknown-fields: true
                      std:
                        description: 'The standard deviation by which they are then divided: one number, or one for each channel.'
                        x-kubernetes-preserve-unknown-fields: true
                      transformInput:
                        description: 'Required with `weights` of Inception v3 or GoogLeNet: whether torchvision built it with
                          `transform_input`.'
                        type: boolean
                      intensityScale:
                        description: 'For deep images: the values of black and white, as in `[-160, 240]`, or `perImage`.
                          By default sites agree.'
                        x-kubernetes-preserve-unknown-fields: true
                    x-kubernetes-preserve-unknown-fields: true
                x-kubernetes-preserve-unknown-fields: true
              participation:
                type: object
                properties:
                  sites:
                    description: How many sites to wait for before starting. Others may join later. `fedcore run` sets it.
                    type: integer
                    minimum: 1
                    maximum: 1000000
                  fraction:
                    description: The share of sites that is sampled for each training round.
                    type: number
                    minimum: 0
                    exclusiveMinimum: true
                    maximum: 1
                  quorum:
                    description: The replies that a round needs in order to close at its deadline. By default, all that were
                      asked for.
                    type: integer
                    minimum: 1
                    maximum: 1000000
                  deadline:
                    description: How long a round waits for every site. After that it closes as soon as it has a quorum.
                    type: string
                    pattern: ^(\d{1,9}(\.\d+)?[smhd])+$
                  validators:
                    description: The most sites that validate and monitor a round. They are drawn once, from the seed.
                    type: integer
                    minimum: 1
                    maximum: 1000000
                  exclude:
                    description: Sites that are asked nothing, even if they have the dataset.
                    type: array
                    items:
                      x-kubernetes-int-or-string: true
                x-kubernetes-preserve-unknown-fields: true
              train:
                type: object
                properties:
                  rounds:
                    description: How many times the sites train and their updates are combined.
                    type: integer
                    minimum: 1
                    maximum: 1000000
                  localEpochs:
                    description: Passes over a site's training images in each round.
                    type: integer
                    minimum: 1
                    maximum: 1000000
                  batchSize:
                    description: Images in each optimiser step. With record-level noise, it is patients.
                    type: integer
                    minimum: 1
                    maximum: 1000000
                  dropLast:
                    description: Leave out an epoch's last, partial batch, unless it is the only one.
                    type: boolean
                  optimizer:
                    description: '`adamw` or `sgd`. It starts afresh in each round.'
                    type: string
                    enum:
                    - adamw
                    - sgd
                  learningRate:
                    description: 'The sites'' learning rate. To fine-tune with AdamW, the default is 3e-4, or 1e-4 without
                      a warm-up, or 5e-5 for a

                      vision transformer or an `hf:` model, or 3e-3 for `lora` with a warm-up.'
                    type: number
                    minimum: 0
                    exclusiveMinimum: true
                  warmupSteps:
                    description: 'In each round, the rate rises evenly from zero over this many steps, or over all of them
                      if there are fewer.

                      It is 20 where BatchNorm is frozen by default and with `lora`, unless there is a `trainer`.'
                    type: integer
                    minimum: 0
                    maximum: 1000000
                  weightDecay:
                    description: The optimiser's weight decay.
                    type: number
                    minimum: 0
                  momentum:
                    description: For `sgd`.
                    type: number
                    minimum: 0
                    maximum: 1
                    exclusiveMaximum: true
                  loss:
                    description: '`cross-entropy` or `focal`.'
                    type: string
                    enum:
                    - cross-entropy
                    - focal
                  focalGamma:
                    description: 'For `focal`: how strongly easy images are played down.'
                    type: number
                    minimum: 0
                    maximum: 100
                  classWeights:
                    description: Weigh each image by the inverse of its class's frequency at the site.
                    type: boolean
                  logitAdjustment:
                    description: 'Each site trains with its own log class shares added to the logits, and its update is weighted
                      by how mixed its

                      classes are. By default it is on

                      [where the sites'' classes differ](../explanation/federated-training.md#non-iid-data).'
                    type: boolean
                  labelSmoothing:
                    description: The share of the target that is spread over all classes.
                    type: number
                    minimum: 0
                    maximum: 1
                    exclusiveMaximum: true
                  selectBy:
                    description: 'The validation metric that chooses the best round: `macroF1`, `weightedF1`, `accuracy`,
                      `auroc`, `kappa`, `mae`,

                      `rmse`, `dice` or `loss`. [The default depends on the task](../explanation/evaluation.md#the-best-round).'
                    type: string
                    enum:
                    - macroF1
                    - weightedF1
                    - accuracy
                    - auroc
                    - kappa
                    - mae
                    - rmse
                    - dice
                    - loss
                  augmentation:
                    type: object
                    properties:
                      crop:
                        description: A random crop keeps at least this share of the area.
                        type: number
                        minimum: 0
                        exclusiveMinimum: true
                        maximum: 1
                      flip:
                        description: Mirror half of the images. By default yes, unless a class is named as a digit, a letter,
                          "left" or "right".
                        type: boolean
                      rotation:
                        description: Up to this many degrees either way.
                        type: number
                        minimum: 0
                        maximum: 180
                      shift:
                        description: Up to this share of the side either way.
                        type: number
                        minimum: 0
                        maximum: 0.5
                      colour:
                        description: Brightness, contrast and saturation each change by up to this share.
                        type: number
                        minimum: 0
                        maximum: 1
                    nullable: true
                    x-kubernetes-preserve-unknown-fields: true
                  plateau:
                    type: object
                    properties:
                      patience:
                        description: The rate falls after more rounds than this with no new lowest validation loss.
                        type: integer
                        minimum: 0
                        maximum: 1000000
                      factor:
                        description: What the rate is then multiplied by.
                        type: number
                        minimum: 0
                        exclusiveMinimum: true
                        maximum: 1
                        exclusiveMaximum: true
                    nullable: true
                    x-kubernetes-preserve-unknown-fields: true
                  earlyStopping:
                    type: object
                    properties:
                      patience:
                        description: Training ends after this many rounds with no new best.
                        type: integer
                        minimum: 1
                        maximum: 1000000
                    nullable: true
                    x-kubernetes-preserve-unknown-fields: true
                  overrides:
                    type: array
                    items:
                      type: object
                      required:
                      - fromRound
                      properties:
                        fromRound:
                          description: The first round that it holds for. Where entries overlap, the later one wins.
                          type: integer
                          minimum: 1
                          maximum: 1000000
                        toRound:
                          description: The last. By default, the end of training.
                          type: integer
                          minimum: 1
                          maximum: 1000000
                        learningRate:
                          description: In place of `train.learningRate`. A plateau's cuts still apply.
                          type: number
                          minimum: 0
                          exclusiveMinimum: true
                        localEpochs:
                          description: In place of `train.localEpochs`.
                          type: integer
                          minimum: 1
                          maximum: 1000000
                        loss:
                          description: In place of `train.loss`.
                          type: string
                          enum:
                          - cross-entropy
                          - focal
                      x-kubernetes-preserve-unknown-fields: true
                  freezeBackbone:
                    description: Train only what follows the backbone. Without `augmentation`, each image's features are computed
                      once.
                    type: boolean
                  lora:
                    description: Train only the head and [low-rank adapters](models.md#low-rank-adapters-lora) on a transformer's
                      attention.
                    type: object
                    properties:
                      rank:
                        description: The rank of each adapter. The size of an update grows in proportion.
                        type: integer
                        minimum: 1
                        maximum: 256
                    nullable: true
                    x-kubernetes-preserve-unknown-fields: true
                  freezeBatchNorm:
                    description: 'Keep BatchNorm''s statistics as they are in the starting model, and use them in training
                      too. It is the default

                      for fine-tuning with AdamW at the default learning rate.'
                    type: boolean
                  mixedPrecision:
                    description: 'Train in 16 bits on CUDA, and on processors that have bfloat16. Weights and evaluation stay
                      float32, and so

                      do volumes on a processor.'
                    type: boolean
                  compression:
                    description: 'Send each update as `float16`, or as `int8` with error feedback. With either, the hub sends
                      each round''s model as

                      `float16`. By default both are float32.'
                    type: string
                    enum:
                    - float16
                    - int8
                  personalize:
                    description: 'Personalised training: each site keeps its own `batchnorm` layers, or its own `head`.'
                    type: string
                    enum:
                    - none
                    - batchnorm
                    - head
                  trainer:
                    description: '[Your own training loop](../how-to/bring-your-own-code.md), or a Flower client: an installed
                      trainer''s name, or

                      `FILE.py:NAME`.'
                    type: string
                  transform:
                    description: '[Your own augmentation](../how-to/bring-your-own-code.md#transforms), after fedcore''s.'
                    type: string
                    pattern: ^(([^:]{1,500}\.py):(\w{1,200})(?:@([0-9a-f]{64}))?|plugin:\w[\w.-]{0,200})$
                  criterion:
                    description: '[Your own loss](../how-to/bring-your-own-code.md#a-loss), in place of `loss`.'
                    type: string
                    pattern: ^(([^:]{1,500}\.py):(\w{1,200})(?:@([0-9a-f]{64}))?|plugin:\w[\w.-]{0,200})$
                  strategy:
                    description: '`fedavg`, `fedprox`, `fedavgm`, `fedadam`, `fedbuff`, `scaffold`, `median`, `trimmed-mean`,
                      `krum`, or

                      `plugin:NAME` for [your own](../how-to/add-a-strategy.md).'
                    type: string
                  strategySettings:
                    description: 'For a strategy of your own: the values of its fields.'
                    x-kubernetes-preserve-unknown-fields: true
                  proximalMu:
                    description: 'For `fedprox`: how strongly a site is pulled back to the global model.'
                    type: number
                    minimum: 0
                  serverLearningRate:
                    description: 'For `fedavgm`, `fedbuff` and `fedadam`, whose default is 0.01: the size of the hub''s step.'
                    type: number
                    minimum: 0
                    exclusiveMinimum: true
                  serverMomentum:
                    description: For `fedavgm`, and β₁ for `fedadam`.
                    type: number
                    minimum: 0
                    maximum: 1
                    exclusiveMaximum: true
                  faultySites:
                    description: 'For `median`, `trimmed-mean` and `krum`: how many sites may be Byzantine, and send any update
                      at all.'
                    type: integer
                    minimum: 1
                    maximum: 1000000
                  bufferSize:
                    description: 'For `fedbuff`: the updates in a flush. By default, half of the sampled sites.'
                    type: integer
                    minimum: 1
                    maximum: 1000000
                  stalenessCap:
                    description: 'For `fedbuff`: how many flushes an update may lag behind and still count.'
                    type: integer
                    minimum: 0
                    maximum: 1000
                nullable: true
                x-kubernetes-preserve-unknown-fields: true
              evaluation:
                type: object
                properties:
                  heldOutSites:
                    description: Sites that neither train nor validate. All their examples form an external test set.
                    type: array
                    items:
                      x-kubernetes-int-or-string: true
                  baselines:
                    description: Also train on the pooled images (`fedcore run` only), or at each site alone, with the same
                      recipe.
                    type: array
                    items:
                      type: string
                      enum:
                      - centralised
                      - alone
                  positive:
                    description: 'Of two classes, the positive one, for which sensitivity is given. By default it is

                      [chosen by the names](../explanation/evaluation.md#two-classes), or else the second.'
                    type: string
                  groups:
                    description: The columns to give figures by, such as `[sex, age]`. By default, all that the sites' dataset
                      files list.
                    type: array
                    items:
                      x-kubernetes-int-or-string: true
                  metrics:
                    description: '[Your own metrics](../how-to/bring-your-own-code.md#metrics) on the test examples.'
                    type: array
                    maxItems: 20
                    items:
                      type: string
                      pattern: ^(([^:]{1,500}\.py):(\w{1,200})(?:@([0-9a-f]{64}))?|plugin:\w[\w.-]{0,200})$
                  operatingPoint:
                    type: object
                    properties:
                      sensitivity:
                        description: 'For two classes, or each label: the highest threshold that finds this share of the validation
                          positives.'
                        type: number
                        minimum: 0
                        exclusiveMinimum: true
                        maximum: 1
                      specificity:
                        description: Or the lowest that clears this share of the negative ones.
                        type: number
                        minimum: 0
                        exclusiveMinimum: true
                        maximum: 1
                    nullable: true
                    x-kubernetes-preserve-unknown-fields: true
                  recalibrate:
                    description: Scale the model's probabilities by a temperature that is fitted on validation data.
                    type: boolean
                  predictionSets:
                    type: object
                    properties:
                      coverage:
                        description: How often a new patient's conformal prediction set is to hold the true class, or their
                          interval the value.
                        type: number
                        minimum: 0
                        exclusiveMinimum: true
                        maximum: 1
                        exclusiveMaximum: true
                    nullable: true
                    x-kubernetes-preserve-unknown-fields: true
                  folds:
                    description: 'Also [cross-validate](../explanation/evaluation.md#cross-validation) the recipe in so many
                      folds, by patient.

                      Each fold trains anew.'
                    type: integer
                    minimum: 2
                    maximum: 20
                  leaveOneSiteOut:
                    description: 'Also train without each site in turn, and test on all of that site''s examples. It also
                      measures how much each

                      site''s data adds.'
                    type: boolean
                  driftReference:
                    description: 'Whether to store reference statistics of the data, with which `fedcore drift` and `predict`
                      [detect unfamiliar

                      inputs](../explanation/drift.md). By default they are stored, unless the run has differential privacy.'
                    type: boolean
                x-kubernetes-preserve-unknown-fields: true
              monitor:
                type: object
                properties:
                  probeImages:
                    description: How many of its validation images each site explains in every round.
                    type: integer
                    minimum: 1
                    maximum: 10000
                  deletionSteps:
                    description: The number of steps in the deletion test of faithfulness. The monitor's time grows in proportion.
                    type: integer
                    minimum: 2
                    maximum: 1024
                  method:
                    description: 'The attribution method: `grad-cam` by default, `integrated-gradients`, `occlusion`, or an
                      installed package''s.'
                    type: string
                  layer:
                    description: Where Grad-CAM looks. By default the last feature map, or in a ViT the last block's first
                      norm.
                    type: string
                  checkpointWeight:
                    description: The best round is the one with the highest `train.selectBy` + this × faithfulness.
                    type: number
                    minimum: 0
                  siteWeight:
                    description: 'With `participation.fraction` below 1: a site is sampled in proportion to exp(this × its
                      faithfulness).'
                    type: number
                    minimum: 0
                    maximum: 1000
                nullable: true
                x-kubernetes-preserve-unknown-fields: true
              shortcuts:
                type: object
                properties:
                  regions:
                    description: Also look for cues in a part of the image, such as stamps, rulers and hair. That takes DINOv2,
                      of 88 MB.
                    type: boolean
                  images:
                    description: In how many patients' images each site looks for regions. Each takes 200 kB of its disk during
                      the run.
                    type: integer
                    minimum: 1
                    maximum: 100000
                  testImages:
                    description: On how many of its validation and test images each site tests a candidate. Each takes three
                      forward passes.
                    type: integer
                    minimum: 1
                    maximum: 100000
                  maxCandidates:
                    description: 'The most candidate shortcuts that are tested of each kind: cameras'' looks, and regions.'
                    type: integer
                    minimum: 1
                    maximum: 1000
                nullable: true
                x-kubernetes-preserve-unknown-fields: true
              labelErrors:
                type: object
                properties:
                  embedSize:
                    description: 'The side in pixels at which DINOv2, of 88 MB, sees each image. The time grows with its square,
                      and below about

                      168 the lists get much worse.'
                    type: integer
                    multipleOf: 14
                    minimum: 28
                    maximum: 518
                nullable: true
                x-kubernetes-preserve-unknown-fields: true
              concepts:
                type: object
                properties:
                  perClass:
                    description: How many concepts to look for in each class. `auto` takes the number with the best silhouette.
                    pattern: ^auto$
                    x-kubernetes-int-or-string: true
                    minimum: 1
                    maximum: 256
                  segmenter:
                    description: '`sam2`, our generator; `sam2-meta`, Meta''s (slow; needs the `sam2` package); `patches`,
                      the embedder''s

                      patches that look alike (quick, and suited to medical images); `slic`; or `plugin:NAME`.'
                    type: string
                    pattern: ^(sam2|sam2-meta|patches|slic|plugin:\w[\w.-]*)$
                  quality:
                    description: 'For `sam2`: speed against recall. `exact` gives the masks of Meta''s generator.'
                    type: string
                    enum:
                    - fast
                    - fine
                    - exact
                  pointsPerSide:
                    description: 'For `sam2`: prompt on all of this grid, not at the quality''s own points. A coarse one misses
                      small things.'
                    type: integer
                    minimum: 1
                    maximum: 128
                  filter:
                    description: '`class` keeps only segments that look like their class, and so drops stamps and backgrounds.
                      Or `plugin:NAME`.'
                    type: string
                    pattern: ^(none|class|plugin:\w[\w.-]*)$
                  imagesPerClass:
                    description: The maximum number of training images per class that a site segments.
                    type: integer
                    minimum: 1
                    maximum: 1000000
                  testImagesPerClass:
                    description: 'The maximum number of test images per class, for completeness. By default a quarter of `imagesPerClass`;
                      0 leaves

                      completeness out.'
                    type: integer
                    minimum: 0
                    maximum: 1000000
                  isolate:
                    description: Show a segment on the mean colour and cropped to its box, or on black and uncropped.
                    type: string
                    enum:
                    - crop
                    - black
                  embedSize:
                    description: The side of the embedder's input in pixels.
                    type: integer
                    multipleOf: 14
                    minimum: 28
                    maximum: 518
                  restarts:
                    description: The number of k-means initialisations to run in parallel. Each class keeps the one with the
                      lowest inertia.
                    type: integer
                    minimum: 1
                    maximum: 32
                  mostPerSite:
                    description: The maximum weight of one site in a concept, in segments.
                    type: integer
                    minimum: 1
                    maximum: 1000000
                  leastSites:
                    description: A concept that is found at fewer sites is flagged.
                    type: integer
                    minimum: 1
                    maximum: 1000000
                  leastImages:
                    description: A concept that is found in fewer images is flagged.
                    type: integer
                    minimum: 1
                    maximum: 1000000
                  curated:
                    description: 'How many segments nearest a centroid stand for the concept: in all, or with `cav: averaged`
                      at each site.'
                    type: integer
                    minimum: 2
                    maximum: 10000
                  layer:
                    description: 'The layer at which CAVs are fitted. By default the stage before the last: `layer3` in a
                      ResNet, `Mixed_7a` in

                      Inception.'
                    type: string
                  moreLayers:
                    description: Further layers at which to fit, score and test every concept.
                    type: array
                    maxItems: 32
                    items:
                      type: string
                      pattern: ^.{1,200}$
                  cav:
                    description: "`exact` is one federated fit that equals the pooled one. `averaged` is the weighted mean\
                      \ of the sites' own CAVs.\n    "
                    type: string
                    enum:
                    - exact
                    - averaged
                  followEvery:
                    description: Also score the concepts every this many training rounds. The hub keeps each such model until
                      the run ends.
                    type: integer
                    minimum: 1
                    maximum: 1000000
                  named:
                    description: How many of a concept's segments each site shows to the image-text model. With 0, concepts
                      get no names.
                    type: integer
                    minimum: 0
                    maximum: 1000
                  vocabulary:
                    description: 'The names to choose from. By default a built-in list for the kind of images: fundus, skin,
                      chest or everyday.'
                    type: array
                    minItems: 2
                    maxItems: 10000
                    items:
                      type: string
                      pattern: ^.{1,200}$
                  own:
                    description: Your own concepts, to score and test beside those that are found.
                    type: array
                    maxItems: 256
                    items:
                      type: object
                      required:
                      - name
                      properties:
                        name:
                          description: Without a `prompt`, its examples are the images in `_concepts/NAME/` of the sites'
                            data.
                          type: string
                          pattern: ^[^/\\]{1,100}$
                        prompt:
                          description: Its examples are the segments that best fit these words, such as "a ruler".
                          type: string
                          pattern: ^.{1,200}$
                        against:
                          description: A folder of counter-examples in `_concepts/`. By default the sites' training images
                            serve.
                          type: string
                          pattern: ^[^/\\]{1,100}$
                        classes:
                          description: The classes to score it for. By default, all.
                          type: array
                          minItems: 1
                          maxItems: 1000
                          items:
                            x-kubernetes-int-or-string: true
                      x-kubernetes-preserve-unknown-fields: true
                  dictionary:
                    description: An earlier run's folder, or its `dictionary.safetensors`, whose concepts keep their ids.
                    type: string
                    x-kubernetes-validations: *id001
                  models:
                    type: object
                    properties:
                      segmenter:
                        description: A SAM 2.1 model in transformers' format.
                        type: string
                        pattern: ^\w[\w.-]*/\w[\w.-]*$
                      imageText:
                        description: 'For names, prompts and `filter: class`: SigLIP in transformers'' format, or CLIP in
                          open_clip''s.'
                        type: string
                        pattern: ^\w[\w.-]*/\w[\w.-]*$
                      embedder:
                        description: A DINOv2 model in transformers' format, or `plugin:NAME`.
                        type: string
                        pattern: ^(\w[\w.-]*/\w[\w.-]*|plugin:\w[\w.-]*)$
                    x-kubernetes-preserve-unknown-fields: true
                nullable: true
                x-kubernetes-preserve-unknown-fields: true
              provenance:
                type: object
                properties:
                  keepRounds:
                    description: 'For `fedcore trace --round`: how many of the last rounds keep each site''s own update. Above
                      0, the best round

                      does too.'
                    type: integer
                    minimum: 0
                    maximum: 1000000
                  maxGigabytes:
                    description: The run does not start if provenance could keep more than this.
                    type: number
                    minimum: 0
                    exclusiveMinimum: true
                  sampleSize:
                    description: The most examples that a site takes for one concept, or for one kind of mistake. The time
                      grows with it.
                    type: integer
                    minimum: 1
                    maximum: 10000
                  leastEffect:
                    description: To save time, a concept with a smaller effect than this, either way, is traced only if it
                      could be a shortcut.
                    type: number
                    minimum: 0
                nullable: true
                x-kubernetes-preserve-unknown-fields: true
              analyses:
                description: 'Installed [plug-ins](../how-to/add-an-analysis.md) by name, each with its settings, as in

                  `{brightness: {bands: 4}}`.'
                type: object
                additionalProperties:
                  description: Its settings.
                  x-kubernetes-preserve-unknown-fields: true
                  type: object
                  nullable: true
              drift:
                type: object
                properties:
                  every:
                    description: The time from one [check for drift](../how-to/watch-for-drift.md#on-a-schedule) to the next.
                    type: string
                    pattern: ^(\d{1,9}(\.\d+)?[smhd])+$
                  checks:
                    description: The number of checks after which the run ends. By default it goes on until it is cancelled.
                    type: integer
                    minimum: 1
                    maximum: 1000000
                nullable: true
                x-kubernetes-preserve-unknown-fields: true
              privacy:
                type: object
                properties:
                  secureAggregation:
                    description: 'By default a hub gets updates and other totals by secure aggregation, and per-site metrics
                      in the clear. `true`

                      hides those metrics too. `false`, the default of `fedcore run`, hides nothing, and needs each site''s
                      consent.'
                    type: boolean
                  threshold:
                    description: The fewest sites whose sum may be revealed. It is never less than a majority of those asked,
                      the default.
                    type: integer
                    minimum: 2
                    maximum: 256
                  level:
                    description: 'The unit of differential privacy: a `record`, which is a patient with all their examples,
                      or a whole `site`.'
                    type: string
                    enum:
                    - record
                    - site
                  noiseMultiplier:
                    description: The noise's standard deviation, as a multiple of `clip`. Clipping and noise apply only above
                      0.
                    type: number
                    minimum: 0
                    maximum: 1000
                  clip:
                    description: 'The L2 norm to which each patient''s gradient is clipped, or with `level: site`, each site''s
                      update.'
                    type: number
                    minimum: 1.0e-06
                    maximum: 1000000.0
                  delta:
                    description: The δ for which ε is stated. Keep it well below 1 / the number of patients, or of sites.
                    type: number
                    minimum: 1.0e-30
                    maximum: 1
                    exclusiveMaximum: true
                  clusterNoiseMultiplier:
                    description: 'The noise multiplier for concept discovery, which has no subsampling and so needs more.
                      By default

                      `noiseMultiplier`.'
                    type: number
                    minimum: 0
                    exclusiveMinimum: true
                    maximum: 1000
                  segmentsPerImage:
                    description: 'With noise: how many of an image''s segments count in concept discovery.'
                    type: integer
                    minimum: 1
                    maximum: 1000
                x-kubernetes-preserve-unknown-fields: true
              goesOnFrom:
                type: object
                properties:
                  run:
                    description: The id of the run that this one [goes on from](../how-to/extend-and-compare-runs.md). `--from`
                      sets it.
                    type: string
                    pattern: ^[0-9a-f]{1,64}$
                  trained:
                    description: How many of `train.rounds` that run has trained. `--from` sets it too.
                    type: integer
                    minimum: 0
                    maximum: 1000000
                nullable: true
                x-kubernetes-preserve-unknown-fields: true
              suspend:
                description: Pauses the run. It is the only field that may change.
                type: boolean
            x-kubernetes-preserve-unknown-fields: true
            x-kubernetes-validations:
            - rule: 'has(self.dataset) ? has(oldSelf.dataset) && self.dataset == oldSelf.dataset : !has(oldSelf.dataset)'
              fieldPath: .dataset
              message: cannot change. Give the Experiment another name, or delete it first.
            - rule: 'has(self.task) ? has(oldSelf.task) && self.task == oldSelf.task : !has(oldSelf.task)'
              fieldPath: .task
              message: cannot change. Give the Experiment another name, or delete it first.
            - rule: 'has(self.classes) ? has(oldSelf.classes) && self.classes == oldSelf.classes : !has(oldSelf.classes)'
              fieldPath: .classes
              message: cannot change. Give the Experiment another name, or delete it first.
            - rule: 'has(self.seed) ? has(oldSelf.seed) && self.seed == oldSelf.seed : !has(oldSelf.seed)'
              fieldPath: .seed
              message: cannot change. Give the Experiment another name, or delete it first.
            - rule: 'has(self.model) ? has(oldSelf.model) && self.model == oldSelf.model : !has(oldSelf.model)'
              fieldPath: .model
              message: cannot change. Give the Experiment another name, or delete it first.
            - rule: 'has(self.participation) ? has(oldSelf.participation) && self.participation == oldSelf.participation :
                !has(oldSelf.participation)'
              fieldPath: .participation
              message: cannot change. Give the Experiment another name, or delete it first.
            - rule: 'has(self.train) ? has(oldSelf.train) && self.train == oldSelf.train : !has(oldSelf.train)'
              fieldPath: .train
              message: cannot change. Give the Experiment another name, or delete it first.
            - rule: 'has(self.evaluation) ? has(oldSelf.evaluation) && self.evaluation == oldSelf.evaluation : !has(oldSelf.evaluation)'
              fieldPath: .evaluation
              message: cannot change. Give the Experiment another name, or delete it first.
            - rule: 'has(self.monitor) ? has(oldSelf.monitor) && self.monitor == oldSelf.monitor : !has(oldSelf.monitor)'
              fieldPath: .monitor
              message: cannot change. Give the Experiment another name, or delete it first.
            - rule: 'has(self.shortcuts) ? has(oldSelf.shortcuts) && self.shortcuts == oldSelf.shortcuts : !has(oldSelf.shortcuts)'
              fieldPath: .shortcuts
              message: cannot change. Give the Experiment another name, or delete it first.
            - rule: 'has(self.labelErrors) ? has(oldSelf.labelErrors) && self.labelErrors == oldSelf.labelErrors : !has(oldSelf.labelErrors)'
              fieldPath: .labelErrors
              message: cannot change. Give the Experiment another name, or delete it first.
            - rule: 'has(self.concepts) ? has(oldSelf.concepts) && self.concepts == oldSelf.concepts : !has(oldSelf.concepts)'
              fieldPath: .concepts
              message: cannot change. Give the Experiment another name, or delete it first.
            - rule: 'has(self.provenance) ? has(oldSelf.provenance) && self.provenance == oldSelf.provenance : !has(oldSelf.provenance)'
              fieldPath: .provenance
              message: cannot change. Give the Experiment another name, or delete it first.
            - rule: 'has(self.analyses) ? has(oldSelf.analyses) && self.analyses == oldSelf.analyses : !has(oldSelf.analyses)'
              fieldPath: .analyses
              message: cannot change. Give the Experiment another name, or delete it first.
            - rule: 'has(self.drift) ? has(oldSelf.drift) && self.drift == oldSelf.drift : !has(oldSelf.drift)'
              fieldPath: .drift
              message: cannot change. Give the Experiment another name, or delete it first.
            - rule: 'has(self.privacy) ? has(oldSelf.privacy) && self.privacy == oldSelf.privacy : !has(oldSelf.privacy)'
              fieldPath: .privacy
              message: cannot change. Give the Experiment another name, or delete it first.
            - rule: 'has(self.goesOnFrom) ? has(oldSelf.goesOnFrom) && self.goesOnFrom == oldSelf.goesOnFrom : !has(oldSelf.goesOnFrom)'
              fieldPath: .goesOnFrom
              message: cannot change. Give the Experiment another name, or delete it first.
            - rule: 'dyn(self).size() - (has(self.suspend) ? 1 : 0) == dyn(oldSelf).size() - (has(oldSelf.suspend) ? 1 : 0)'
              message: only "suspend" can be added or removed. Is a field misspelt?
          status:
            type: object
            properties:
              phase:
                description: The run's state, as `fedcore status` gives it.
                type: string
              reason:
                description: 'The phase, or what is in the way: Invalid, NameTaken, HubUnavailable or Removed.'
                type: string
              message:
                description: What the run waits for, or why it failed.
                type: string
              run:
                description: Its id on the hub, once the hub has it.
                type: string
              stage:
                description: What it is doing.
                type: string
              percent:
                description: Of that stage.
                type: integer
              round:
                description: The latest training round that has ended.
                type: integer
              macroF1:
                description: That round's, on the validation examples.
                type: number
              news:
                description: That round's figures, in words.
                type: string
              sites:
                description: How many take part, counted up to 100.
                type: integer
              troubles:
                description: The sites that are away or failing, and why.
                type: array
                items:
                  x-kubernetes-int-or-string: true
              observedGeneration:
                description: The generation of the spec that the hub has been told of.
                type: integer
              conditions:
                description: Accepted, Succeeded, Failed and Suspended.
                type: array
                items:
                  type: object
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - observedGeneration
                  - lastTransitionTime
                  properties:
                    type:
                      type: string
                    status:
                      type: string
                    reason:
                      type: string
                    message:
                      type: string
                    observedGeneration:
                      type: integer
                    lastTransitionTime:
                      type: string
