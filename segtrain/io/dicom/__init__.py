"""DICOM series, SEG and RTSTRUCT. `sniffing` and `source` import without pydicom."""
