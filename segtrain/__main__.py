import sys
from pathlib import Path

# `python -m` puts the working directory on the path, where a data folder could shadow a module.
if not sys.flags.safe_path and Path(sys.path[0]) == Path.cwd():
    del sys.path[0]

from segtrain.commands.main import main

main()
