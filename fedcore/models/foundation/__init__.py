"""Pretrained foundation models that segment, embed and name concepts: SAM2, DINOv2 and CLIP."""
