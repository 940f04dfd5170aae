"""Federated training and explanation. The public surface is fedcore.api, the commands and their files."""

import os

# torch reads this as it is imported. Without it, some products on a GPU go to Triton, which needs a C compiler.
os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")
