"""Writing output files: atomically, with a provenance tag, and never over a person's edits."""

from segtrain.outputs.replacing import ResultFolder, choose_path, deliver, must_keep, numbered
from segtrain.outputs.staging import (
    check_folder,
    move_all,
    rename,
    staged,
    staging_folder,
    write_table,
    write_text,
)
from segtrain.outputs.tags import (
    Kind,
    Origin,
    Tag,
    is_own,
    origin_of_folders,
    read_tag,
    write_table_to_tag,
    write_tag,
)
