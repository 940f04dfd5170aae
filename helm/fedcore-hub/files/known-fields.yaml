# `make docs` writes this file from the schema.
matchConstraints:
  resourceRules:
  - apiGroups:
    - fedcore.dev
    apiVersions:
    - v1alpha1
    resources:
    - experiments
    operations:
    - CREATE
    - UPDATE
matchConditions:
- name: is-strict
  expression: has(request.options.fieldValidation) && request.options.fieldValidation == 'Strict'
- name: has-a-new-spec
  expression: oldObject == null || dyn(object).spec != dyn(oldObject).spec
variables:
- name: experiment
  expression: '[dyn(object)]'
- name: experiment_unknown
  expression: variables.experiment.map(one, one.filter(key, !(key in ['apiVersion', 'kind', 'metadata', 'spec', 'status'])).map(key,
    'unknown field "' + key + '". ').join()).join()
- name: experiment_spec
  expression: variables.experiment.map(one, 'spec' in one && one['spec'] != null, one['spec'])
- name: experiment_spec_unknown
  expression: variables.experiment_spec.map(one, one.filter(key, !(key in ['dataset', 'task', 'classes', 'seed', 'model',
    'participation', 'train', 'evaluation', 'monitor', 'shortcuts', 'labelErrors', 'concepts', 'provenance', 'analyses', 'drift',
    'privacy', 'goesOnFrom', 'suspend'])).map(key, 'unknown field "spec.' + key + '". ').join()).join()
- name: experiment_spec_model
  expression: variables.experiment_spec.map(one, 'model' in one && one['model'] != null, one['model'])
- name: experiment_spec_model_unknown
  expression: variables.experiment_spec_model.map(one, one.filter(key, !(key in ['name', 'pretrained', 'revision', 'imageSize',
    'inputShape', 'maxTokens', 'weights', 'weightsKey', 'head', 'outputs', 'preprocessing'])).map(key, 'unknown field "spec.model.'
    + key + '". ').join()).join()
- name: experiment_spec_model_preprocessing
  expression: variables.experiment_spec_model.map(one, 'preprocessing' in one && one['preprocessing'] != null, one['preprocessing'])
- name: experiment_spec_model_preprocessing_unknown
  expression: variables.experiment_spec_model_preprocessing.map(one, one.filter(key, !(key in ['resize', 'spacing', 'interpolation',
    'channels', 'mean', 'std', 'transformInput', 'intensityScale'])).map(key, 'unknown field "spec.model.preprocessing.' +
    key + '". ').join()).join()
- name: experiment_spec_participation
  expression: variables.experiment_spec.map(one, 'participation' in one && one['participation'] != null, one['participation'])
- name: experiment_spec_participation_unknown
  expression: variables.experiment_spec_participation.map(one, one.filter(key, !(key in ['sites', 'fraction', 'quorum', 'deadline',
    'validators', 'exclude'])).map(key, 'unknown field "spec.participation.' + key + '". ').join()).join()
- name: experiment_spec_train
  expression: variables.experiment_spec.map(one, 'train' in one && one['train'] != null, one['train'])
- name: experiment_spec_train_unknown
  expression: variables.experiment_spec_train.map(one, one.filter(key, !(key in ['rounds', 'localEpochs', 'batchSize', 'dropLast',
    'optimizer', 'learningRate', 'warmupSteps', 'weightDecay', 'momentum', 'loss', 'focalGamma', 'classWeights', 'logitAdjustment',
    'labelSmoothing', 'selectBy', 'augmentation', 'plateau', 'earlyStopping', 'overrides', 'freezeBackbone', 'lora', 'freezeBatchNorm',
    'mixedPrecision', 'compression', 'personalize', 'trainer', 'transform', 'criterion', 'strategy', 'strategySettings', 'proximalMu',
    'serverLearningRate', 'serverMomentum', 'faultySites', 'bufferSize', 'stalenessCap'])).map(key, 'unknown field "spec.train.'
    + key + '". ').join()).join()
- name: experiment_spec_train_augmentation
  expression: variables.experiment_spec_train.map(one, 'augmentation' in one && one['augmentation'] != null, one['augmentation'])
- name: experiment_spec_train_augmentation_unknown
  expression: variables.experiment_spec_train_augmentation.map(one, one.filter(key, !(key in ['crop', 'flip', 'rotation',
    'shift', 'colour'])).map(key, 'unknown field "spec.train.augmentation.' + key + '". ').join()).join()
- name: experiment_spec_train_plateau
  expression: variables.experiment_spec_train.map(one, 'plateau' in one && one['plateau'] != null, one['plateau'])
- name: experiment_spec_train_plateau_unknown
  expression: variables.experiment_spec_train_plateau.map(one, one.filter(key, !(key in ['patience', 'factor'])).map(key,
    'unknown field "spec.train.plateau.' + key + '". ').join()).join()
- name: experiment_spec_train_earlyStopping
  expression: variables.experiment_spec_train.map(one, 'earlyStopping' in one && one['earlyStopping'] != null, one['earlyStopping'])
- name: experiment_spec_train_earlyStopping_unknown
  expression: variables.experiment_spec_train_earlyStopping.map(one, one.filter(key, !(key in ['patience'])).map(key, 'unknown
    field "spec.train.earlyStopping.' + key + '". ').join()).join()
- name: experiment_spec_train_overrides
  expression: variables.experiment_spec_train.map(one, 'overrides' in one && one['overrides'] != null, one['overrides'])[?0].orValue([])
- name: experiment_spec_train_overrides_unknown
  expression: variables.experiment_spec_train_overrides.map(one, one.filter(key, !(key in ['fromRound', 'toRound', 'learningRate',
    'localEpochs', 'loss'])).map(key, 'unknown field "spec.train.overrides[].' + key + '". ').join()).join()
- name: experiment_spec_train_lora
  expression: variables.experiment_spec_train.map(one, 'lora' in one && one['lora'] != null, one['lora'])
- name: experiment_spec_train_lora_unknown
  expression: variables.experiment_spec_train_lora.map(one, one.filter(key, !(key in ['rank'])).map(key, 'unknown field "spec.train.lora.'
    + key + '". ').join()).join()
- name: experiment_spec_evaluation
  expression: variables.experiment_spec.map(one, 'evaluation' in one && one['evaluation'] != null, one['evaluation'])
- name: experiment_spec_evaluation_unknown
  expression: variables.experiment_spec_evaluation.map(one, one.filter(key, !(key in ['heldOutSites', 'baselines', 'positive',
    'groups', 'metrics', 'operatingPoint', 'recalibrate', 'predictionSets', 'folds', 'leaveOneSiteOut', 'driftReference'])).map(key,
    'unknown field "spec.evaluation.' + key + '". ').join()).join()
- name: experiment_spec_evaluation_operatingPoint
  expression: variables.experiment_spec_evaluation.map(one, 'operatingPoint' in one && one['operatingPoint'] != null, one['operatingPoint'])
- name: experiment_spec_evaluation_operatingPoint_unknown
  expression: variables.experiment_spec_evaluation_operatingPoint.map(one, one.filter(key, !(key in ['sensitivity', 'specificity'])).map(key,
    'unknown field "spec.evaluation.operatingPoint.' + key + '". ').join()).join()
- name: experiment_spec_evaluation_predictionSets
  expression: variables.experiment_spec_evaluation.map(one, 'predictionSets' in one && one['predictionSets'] != null, one['predictionSets'])
- name: experiment_spec_evaluation_predictionSets_unknown
  expression: variables.experiment_spec_evaluation_predictionSets.map(one, one.filter(key, !(key in ['coverage'])).map(key,
    'unknown field "spec.evaluation.predictionSets.' + key + '". ').join()).join()
- name: experiment_spec_monitor
  expression: variables.experiment_spec.map(one, 'monitor' in one && one['monitor'] != null, one['monitor'])
- name: experiment_spec_monitor_unknown
  expression: variables.experiment_spec_monitor.map(one, one.filter(key, !(key in ['probeImages', 'deletionSteps', 'method',
    'layer', 'checkpointWeight', 'siteWeight'])).map(key, 'unknown field "spec.monitor.' + key + '". ').join()).join()
- name: experiment_spec_shortcuts
  expression: variables.experiment_spec.map(one, 'shortcuts' in one && one['shortcuts'] != null, one['shortcuts'])
- name: experiment_spec_shortcuts_unknown
  expression: variables.experiment_spec_shortcuts.map(one, one.filter(key, !(key in ['regions', 'images', 'testImages', 'maxCandidates'])).map(key,
    'unknown field "spec.shortcuts.' + key + '". ').join()).join()
- name: experiment_spec_labelErrors
  expression: variables.experiment_spec.map(one, 'labelErrors' in one && one['labelErrors'] != null, one['labelErrors'])
- name: experiment_spec_labelErrors_unknown
  expression: variables.experiment_spec_labelErrors.map(one, one.filter(key, !(key in ['embedSize'])).map(key, 'unknown field
    "spec.labelErrors.' + key + '". ').join()).join()
- name: experiment_spec_concepts
  expression: variables.experiment_spec.map(one, 'concepts' in one && one['concepts'] != null, one['concepts'])
- name: experiment_spec_concepts_unknown
  expression: variables.experiment_spec_concepts.map(one, one.filter(key, !(key in ['perClass', 'segmenter', 'quality', 'pointsPerSide',
    'filter', 'imagesPerClass', 'testImagesPerClass', 'isolate', 'embedSize', 'restarts', 'mostPerSite', 'leastSites', 'leastImages',
    'curated', 'layer', 'moreLayers', 'cav', 'followEvery', 'named', 'vocabulary', 'own', 'dictionary', 'models'])).map(key,
    'unknown field "spec.concepts.' + key + '". ').join()).join()
- name: experiment_spec_concepts_own
  expression: variables.experiment_spec_concepts.map(one, 'own' in one && one['own'] != null, one['own'])[?0].orValue([])
- name: experiment_spec_concepts_own_unknown
  expression: variables.experiment_spec_concepts_own.map(one, one.filter(key, !(key in ['name', 'prompt', 'against', 'classes'])).map(key,
    'unknown field "spec.concepts.own[].' + key + '". ').join()).join()
- name: experiment_spec_concepts_models
  expression: variables.experiment_spec_concepts.map(one, 'models' in one && one['models'] != null, one['models'])
- name: experiment_spec_concepts_models_unknown
  expression: variables.experiment_spec_concepts_models.map(one, one.filter(key, !(key in ['segmenter', 'imageText', 'embedder'])).map(key,
    'unknown field "spec.concepts.models.' + key + '". ').join()).join()
- name: experiment_spec_provenance
  expression: variables.experiment_spec.map(one, 'provenance' in one && one['provenance'] != null, one['provenance'])
- name: experiment_spec_provenance_unknown
  expression: variables.experiment_spec_provenance.map(one, one.filter(key, !(key in ['keepRounds', 'maxGigabytes', 'sampleSize',
    'leastEffect'])).map(key, 'unknown field "spec.provenance.' + key + '". ').join()).join()
- name: experiment_spec_drift
  expression: variables.experiment_spec.map(one, 'drift' in one && one['drift'] != null, one['drift'])
- name: experiment_spec_drift_unknown
  expression: variables.experiment_spec_drift.map(one, one.filter(key, !(key in ['every', 'checks'])).map(key, 'unknown field
    "spec.drift.' + key + '". ').join()).join()
- name: experiment_spec_privacy
  expression: variables.experiment_spec.map(one, 'privacy' in one && one['privacy'] != null, one['privacy'])
- name: experiment_spec_privacy_unknown
  expression: variables.experiment_spec_privacy.map(one, one.filter(key, !(key in ['secureAggregation', 'threshold', 'level',
    'noiseMultiplier', 'clip', 'delta', 'clusterNoiseMultiplier', 'segmentsPerImage'])).map(key, 'unknown field "spec.privacy.'
    + key + '". ').join()).join()
- name: experiment_spec_goesOnFrom
  expression: variables.experiment_spec.map(one, 'goesOnFrom' in one && one['goesOnFrom'] != null, one['goesOnFrom'])
- name: experiment_spec_goesOnFrom_unknown
  expression: variables.experiment_spec_goesOnFrom.map(one, one.filter(key, !(key in ['run', 'trained'])).map(key, 'unknown
    field "spec.goesOnFrom.' + key + '". ').join()).join()
- name: faults
  expression: variables.experiment_unknown + variables.experiment_spec_unknown + variables.experiment_spec_model_unknown +
    variables.experiment_spec_model_preprocessing_unknown + variables.experiment_spec_participation_unknown + variables.experiment_spec_train_unknown
    + variables.experiment_spec_train_augmentation_unknown + variables.experiment_spec_train_plateau_unknown + variables.experiment_spec_train_earlyStopping_unknown
    + variables.experiment_spec_train_overrides_unknown + variables.experiment_spec_train_lora_unknown + variables.experiment_spec_evaluation_unknown
    + variables.experiment_spec_evaluation_operatingPoint_unknown + variables.experiment_spec_evaluation_predictionSets_unknown
    + variables.experiment_spec_monitor_unknown + variables.experiment_spec_shortcuts_unknown + variables.experiment_spec_labelErrors_unknown
    + variables.experiment_spec_concepts_unknown + variables.experiment_spec_concepts_own_unknown + variables.experiment_spec_concepts_models_unknown
    + variables.experiment_spec_provenance_unknown + variables.experiment_spec_drift_unknown + variables.experiment_spec_privacy_unknown
    + variables.experiment_spec_goesOnFrom_unknown
validations:
- expression: variables.faults == ''
  messageExpression: variables.faults
