"""Federated learning with explanations.

The public interface is fedcore.api, fedcore.plugin, fedcore.flower, the commands and their files.
"""

import os

# torch reads this as it is imported. Without it, some matrix products on a GPU go to Triton, which needs a C compiler.
os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")
