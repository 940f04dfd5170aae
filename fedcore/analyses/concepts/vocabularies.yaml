# The names for each kind of medical image. An image-text model recognises the kind by its `images`.
#
# That model knows little anatomy, so a term is given only to a concept whose Appearance lies within the term's `bounds`.
# Where no measurement can identify a term, its cosine must also exceed the vocabulary's median by `lead`.

fundus:
  images: [retinal fundus]
  terms:
    optic disc: {bounds: {area: [0.004, 0.13], contrast: [0.07, 1], spread: [0, 1.35], corner: [0, 0.25], rim: [0, 0.7]}}
    macula: {bounds: {area: [0.01, 0.12], contrast: [-1, 0.01], spread: [0, 1.15], rim: [0, 0.3]}}
    retina: {bounds: {area: [0.4, 1], lightness: [0.15, 1], spread: [0, 1.15]}}
    edge of the retina: {bounds: {rim: [0.7, 0.9], corner: [0, 0.45], spread: [2.4, 9], lightness: [0.12, 1]}}
    blood vessels: {lead: 0.035, bounds: {area: [0.1, 0.4], lightness: [0.12, 1]}}
    exudates: {lead: 0.045, bounds: {area: [0, 0.1], contrast: [0.05, 1]}}
    haemorrhage: {lead: 0.045, bounds: {area: [0, 0.1], contrast: [-1, -0.03], lightness: [0.12, 1]}}
    laser scars: {lead: 0.045, bounds: {lightness: [0.12, 1]}}
    eyelashes: {lead: 0.045, bounds: {rim: [0.6, 1], lightness: [0.12, 1]}}
    dust: {lead: 0.06, bounds: {area: [0, 0.03], lightness: [0.12, 1]}}
    black background: &black {bounds: {lightness: [0, 0.12], rim: [0.7, 1]}}
    printed text: &mark {lead: 0.05, bounds: {area: [0, 0.1], lightness: [0.12, 1], rim: [0.6, 1]}}
    stamp: *mark

skin:
  images: [skin lesion under a dermatoscope]
  terms:
    skin lesion: {bounds: {area: [0.015, 1], contrast: [-1, -0.045], spread: [0, 1.5], rim: [0, 0.5]}}
    surrounding skin: {bounds: {area: [0.05, 1], contrast: [-0.03, 0.08], rim: [0.55, 1], strands: [0, 0.035]}}
    dark corner: {bounds: {corner: [0.58, 1], contrast: [-1, -0.12]}}
    hair: {bounds: {strands: [0.035, 1], spread: [1.7, 99], rim: [0.62, 1], corner: [0, 0.58], contrast: [-0.06, 1]}}
    ruler: {lead: 0.055, bounds: {rim: [0.55, 1], lightness: [0.3, 1]}}
    ink mark: {lead: 0.045, bounds: {contrast: [-1, 0], rim: [0.5, 1]}}
    air bubble: {lead: 0.045, bounds: {area: [0, 0.15], contrast: [-0.05, 1]}}
    blood vessels: {lead: 0.045, bounds: {lightness: [0.3, 1]}}
    plaster: {lead: 0.045, bounds: {rim: [0.55, 1]}}
    printed text: *mark
    stamp: *mark

chest:
  images: [chest x-ray]
  terms:
    lung: {lead: 0.02, bounds: {area: [0.04, 0.4], contrast: [-1, -0.1], rim: [0.3, 0.65], down: [-0.5, 0.15]}}
    spine: {lead: 0.02, bounds: {area: [0.03, 0.3], contrast: [0, 1], side: [0, 0.2]}}
    heart: {lead: 0.02, bounds: {area: [0.03, 0.2], contrast: [0, 1], spread: [0, 1.2], side: [0, 0.35], down: [0, 0.5]}}
    shoulder: {lead: 0.015, bounds: {down: [-1, -0.45], side: [0.45, 1], lightness: [0.3, 1]}}
    neck: {lead: 0.02, bounds: {down: [-1, -0.6], side: [0, 0.3], lightness: [0.3, 1]}}
    diaphragm and abdomen: {bounds: {area: [0.03, 1], down: [0.5, 1], contrast: [0.05, 1], side: [0, 0.55]}}
    side of the chest: {bounds: {side: [0.72, 1], corner: [0, 0.45], down: [-0.3, 0.4], lightness: [0.4, 1]}}
    cable: {lead: 0.04, bounds: {spread: [1.5, 99], lightness: [0.3, 1]}}
    pacemaker: {lead: 0.045, bounds: {area: [0, 0.08], contrast: [0.05, 1]}}
    arrow: {lead: 0.045, bounds: {area: [0, 0.05], lightness: [0.12, 1]}}
    dark background: {bounds: {rim: [0.85, 1], contrast: [-1, -0.25]}}
    printed text: *mark
    stamp: *mark

# Everyday words would be wrong here too, and nothing is known of these images' parts.
other:
  images: [histology slide, CT scan, MRI scan, ultrasound scan, bone x-ray, mammogram, endoscopy image, OCT scan]
  terms:
    black background: *black
    printed text: *mark
    stamp: *mark
    ruler: *mark
    arrow: *mark
    glare: {lead: 0.05, bounds: {lightness: [0.85, 1]}}
