"""Pictures of masks over their scans."""

from segtrain.evaluation.figures.pages import ContactSheets, write_preview
from segtrain.evaluation.figures.views import Views, cut_views
