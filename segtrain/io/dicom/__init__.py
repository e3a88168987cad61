"""DICOM series, SEG and RTSTRUCT. `files` and `source` import without pydicom."""
