"""Compressed DICOM and TIFF: exact pixels from sound files, and a reason and silence from damaged ones."""

import io
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pydicom
import pytest
from PIL import Image
from pydicom import uid
from pydicom.data import get_testdata_file

from fedcore.data.readers.decoder_process import DECODER_PROCESS
from fedcore.data.readers.images import UnreadableImageError, decode, decoded
from tests.pictures import dicom

STREAMS = Path(__file__).with_name("codestreams")
END_OF_IMAGE = b"\xff\xd9"
ROW, COLUMN = np.indices((48, 40))
PATTERN = ((3 * ROW**2 + 61 * COLUMN + 9 * (ROW * COLUMN % 17)) % 4096).astype(np.uint16)
LOSSLESS = {
    "lossless-sv1.jpg": uid.JPEGLosslessSV1,
    "lossless-predictor-6.jpg": uid.JPEGLossless,
    "lossless.jls": uid.JPEGLSLossless,
    "lossless.j2k": uid.JPEG2000Lossless,
    "lossless.jhc": uid.HTJ2KLossless,
}
SYNTAXES = LOSSLESS | {"extended-12-bit.jpg": uid.JPEGExtended12Bit}


def compressed(stream, syntax):
    file = pydicom.dcmread(io.BytesIO(dicom(PATTERN, BitsStored=12, HighBit=11)))
    file.file_meta.TransferSyntaxUID, file.PixelData = syntax, pydicom.encaps.encapsulate([stream])
    file["PixelData"].VR = "OB"
    file.save_as(content := io.BytesIO())
    return content.getvalue()


def sample(name):
    return Path(get_testdata_file(name, download=False)).read_bytes()


@pytest.mark.parametrize("name", SYNTAXES)
def test_each_compression_gives_the_values_that_were_encoded(name):
    values = decoded(compressed((STREAMS / name).read_bytes(), SYNTAXES[name])).image.values
    assert np.abs(values.astype(int) - PATTERN).max() <= (0 if name in LOSSLESS else 2)


@pytest.mark.parametrize("name", ["RLE", "jp2klossless", "jpeg_ls_lossless", "bigendian", "implicit"])
def test_a_real_slice_is_the_same_in_each_transfer_syntax(name):
    assert np.array_equal(decode(sample(f"MR_small_{name}.dcm")), decode(sample("MR_small.dcm")))


@pytest.mark.parametrize("name", ["SC_rgb_jpeg_gdcm", "SC_rgb_rle_16bit", "SC_rgb_rle_32bit", "SC_rgb_jpeg_dcmtk"])
def test_colour_bars_are_the_same_in_each_compression_and_depth(name):
    bars = pydicom.pixels.pixel_array(io.BytesIO(sample("SC_rgb_rle.dcm")))
    is_lossy = "dcmtk" in name
    assert np.abs(decode(sample(f"{name}.dcm")).astype(int) - bars).max() <= 8 * is_lossy


def test_lzw_keeps_all_the_bits_of_colour_and_the_sign_of_32():
    colour = np.stack([PATTERN, PATTERN[::-1], 4095 - PATTERN], axis=2)[:12, :10]
    assert np.array_equal(decoded((STREAMS / "colour-lzw.tif").read_bytes()).image.values, colour)
    wide = PATTERN[:12, :10].astype(np.uint32) * np.uint32(4_000_000)
    assert wide.max() > 2**31
    assert np.array_equal(decoded((STREAMS / "uint32-lzw.tif").read_bytes()).image.values, wide)


def test_a_compression_for_video_is_named():
    with pytest.raises(UnreadableImageError, match=r"MPEG2 .* export it uncompressed"):
        decode(compressed(b"\0\0", uid.MPEG2MPML))


def test_damaged_files_are_refused_in_silence(capfd):
    Image.fromarray(PATTERN.astype(np.uint8)).save(tiff := io.BytesIO(), "TIFF", compression="tiff_lzw")
    files = [tiff.getvalue()[:100] + b"\xff" * 500 + tiff.getvalue()[600:]]
    for name, syntax in SYNTAXES.items():
        half = (stream := (STREAMS / name).read_bytes())[: len(stream) // 2]
        files += [compressed(half, syntax), compressed(half + END_OF_IMAGE, syntax)]
    DECODER_PROCESS.stop()  # so that the next one has this test's stderr
    for content in files:
        with pytest.raises(UnreadableImageError, match="damaged"):
            decode(content)
    assert capfd.readouterr() == ("", "")


def test_a_crash_costs_only_its_own_file():
    with pytest.raises(UnreadableImageError, match="its decoder crashed"):
        DECODER_PROCESS.run(os.abort)
    assert np.array_equal(decoded(dicom(PATTERN)).image.values, PATTERN)
    with pytest.raises(UnreadableImageError, match="ran out of time"):
        DECODER_PROCESS.run(partial(signal.raise_signal, signal.SIGPROF))


def test_a_sound_file_is_not_blamed_for_a_decoder_that_was_killed_earlier():
    decode(dicom(PATTERN))
    DECODER_PROCESS._child.kill()
    assert np.array_equal(decoded(dicom(PATTERN)).image.values, PATTERN)


def test_each_thread_gets_its_own_image():
    with ThreadPoolExecutor(4) as threads:
        found = threads.map(decoded, [dicom(PATTERN + np.uint16(step)) for step in range(20)])
    assert [one.image.values[0, 0] for one in found] == list(range(20))


def test_the_decoder_ends_when_its_parent_is_killed():
    program = "import sys; from fedcore.data.readers.images import decode\n"
    program += "decode(open(sys.argv[1], 'rb').read()); print(flush=True); input()"
    command = [sys.executable, "-c", program, STREAMS / "colour-lzw.tif"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        (child,) = psutil.Process(parent.pid).children()
        parent.kill()
    _, alive = psutil.wait_procs([child], timeout=5)
    assert all(one.status() == psutil.STATUS_ZOMBIE for one in alive)
