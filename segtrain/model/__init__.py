"""The U-Net, its losses and the model file."""

import torch

from segtrain.errors import InputError

# These bounds match pyproject.toml. They are checked here, before any network imports MONAI,
# because that import fails with a traceback under a newer torch.
OLDEST_TORCH, NEWEST_TORCH = (2, 11), (2, 15)


def require_supported_torch(version: str) -> None:
    major, minor = map(int, version.split(".")[:2])
    if not OLDEST_TORCH <= (major, minor) <= NEWEST_TORCH:
        oldest, newest = ("{}.{}".format(*bound) for bound in (OLDEST_TORCH, NEWEST_TORCH))
        raise InputError(
            f"torch {version} is installed, and segtrain works with {oldest} to {newest}. "
            f'Run: pip install "torch=={newest}.*"'
        )


require_supported_torch(torch.__version__)
