"""A DICOM file's first frame as a viewer would show it."""

import io
from typing import Any

import numpy as np

FIRST_GROUPS = (b"\x02\x00", b"\x08\x00")  # of a file that was saved without its preamble


def is_dicom(content: bytes) -> bool:
    return content[128:132] == b"DICM" or (content[:2] in FIRST_GROUPS and content[3:4] == b"\x00")


class Dicom:
    def __init__(self, content: bytes) -> None:
        import pydicom

        self._file = file = pydicom.dcmread(io.BytesIO(content), force=True)
        if "TransferSyntaxUID" not in file.file_meta:
            is_implicit, _ = file.original_encoding
            uid = pydicom.uid
            file.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if is_implicit else uid.ExplicitVRLittleEndian
        self.patient = str(file.get("PatientID") or "") or None
        self.size = int(file.get("Columns") or 0), int(file.get("Rows") or 0)

    def fault(self) -> str | None:
        from pydicom.pixels import get_decoder

        if not (all(self.size) and any(f"{kind}PixelData" in self._file for kind in ("", "Float", "DoubleFloat"))):
            return "it is a DICOM file with no image"
        syntax = self._file.file_meta.TransferSyntaxUID
        try:
            is_readable = get_decoder(syntax).is_available
        except NotImplementedError:
            return f"its compression, {syntax.name}, cannot be read; export it uncompressed"
        return None if is_readable else f"its compression, {syntax.name}, needs a decoder: pip install python-gdcm"

    def shades(self) -> np.ndarray:
        """The displayed intensities from 0 to 1: (height, width), or (height, width, 3) in colour."""
        from pydicom import pixels

        file = self._file
        frame, kind = pixels.pixel_array(file, index=0), file.get("PhotometricInterpretation")
        if kind == "PALETTE COLOR":
            colours = pixels.apply_color_lut(frame, file)[..., :3]
            return colours / np.iinfo(colours.dtype).max
        if frame.ndim == 3:
            return frame / (2**file.BitsStored - 1)
        values = pixels.apply_modality_lut(frame, file)
        if (window := self._window()) is not None:
            centre, width = window
            if file.get("VOILUTFunction") == "SIGMOID":
                grey = 0.5 + 0.5 * np.tanh(2 * (values - centre) / width)
            else:  # the standard's linear window. pydicom's has a range that depends on the stored bits.
                grey = ((values - (centre - 0.5)) / max(width - 1, 1e-9) + 0.5).clip(0, 1)
        elif tables := file.get("VOILUTSequence"):
            grey = pixels.apply_voi(np.rint(values).astype(np.int64), file) / (2 ** tables[0].LUTDescriptor[2] - 1)
        else:
            values = np.nan_to_num(values.astype(float), posinf=0, neginf=0)
            grey = (values - values.min()) / (np.ptp(values) or 1)
        return 1 - grey if kind == "MONOCHROME1" else grey

    def _window(self) -> tuple[float, float] | None:
        centre, width = (_first(self._file.get(name)) for name in ("WindowCenter", "WindowWidth"))
        return (centre, width) if centre is not None and width else None


def _first(given: Any) -> float | None:
    return None if given in (None, "") else float(np.ravel(given)[0])
