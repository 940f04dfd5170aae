import json
import shutil

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK
import tifffile
from hypothesis import given
from hypothesis import strategies as st

from fedcore.core.errors import InputError
from fedcore.data.dataset import Dataset, freeze
from fedcore.data.raster import Raster
from fedcore.data.readers.decoding import UnreadableImageError
from fedcore.data.readers.volumes import read_volume
from fedcore.data.scanning import scan
from tests.volumes.scans import save

LPS_TO_RAS = np.diag([-1, -1, 1])
VALUES = np.arange(2 * 3 * 4, dtype=np.float32).reshape(2, 3, 4)


def assert_equal_to_itks(volume, image):
    """Both are turned to RAS, each by its own library."""
    image, upright = SimpleITK.DICOMOrient(image, "RAS"), volume.upright()
    np.testing.assert_allclose(upright.values[..., 0], SimpleITK.GetArrayFromImage(image).T, rtol=1e-6)
    axes = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    np.testing.assert_allclose(upright.affine[:3], LPS_TO_RAS @ np.c_[axes, image.GetOrigin()], atol=1e-3)


@pytest.fixture
def series(real_data, tmp_path):
    """The files of a copy, from the lowest slice up."""
    folder = shutil.copytree(real_data / "volumes/dicom-ct-phantom", tmp_path / "series", copy_function=shutil.copyfile)
    return sorted(folder.iterdir(), key=lambda file: pydicom.dcmread(file).ImagePositionPatient[2])


def edit(file, **tags):
    (header := pydicom.dcmread(file)).update(tags)
    header.save_as(file)


@pytest.mark.parametrize("name", ["dicom-ct-phantom", "dicom-mr"])
def test_a_series_is_the_volume_that_simpleitk_gives(real_data, name):
    files = SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder := real_data / "volumes" / name))
    assert_equal_to_itks(volume := read_volume(folder)[1].image, SimpleITK.ReadImage(files))
    assert volume.has_absolute_values == ("ct" in name)


def test_a_nifti_file_is_the_volume_that_simpleitk_gives(real_data):
    file = min((real_data / "volumes/images").iterdir())
    assert_equal_to_itks(read_volume(file)[1].image, SimpleITK.ReadImage(file))


def test_names_and_numbers_of_slices_make_no_difference(series):
    expected = read_volume(series[0].parent)[1].image
    for file, number in zip(series, np.random.default_rng(0).permutation(len(series)).tolist(), strict=True):
        edit(file, InstanceNumber=number)
        file.rename(file.with_name(f"{number}.dcm"))
    (series[0].parent / "notes.txt").write_text("Exported on Monday")
    np.testing.assert_equal(read_volume(series[0].parent)[1].image, expected)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda files: files[5].unlink(), "1 of its slices is missing: they are 5 mm apart, but 10 mm from"),
        (lambda files: [file.unlink() for file in files[3:6]], "3 of its slices are missing"),
        (lambda files: shutil.copy(files[2], f"{files[2]} copy"), "several of its slices lie at"),
        (lambda files: edit(files[0], SeriesInstanceUID="1.2.3"), "it holds 2 DICOM series"),
        (lambda files: edit(files[0], ImageOrientationPatient=[0, 1, 0, 0, 0, -1]), "take out any localiser"),
        (lambda files: files[4].write_bytes(files[4].read_bytes()[:9000]), "its file .* cannot be used"),
    ],
    ids=["one missing", "three missing", "twice", "two series", "localiser", "cut short"],
)
def test_a_faulty_series_is_refused_with_its_cause(series, spoil, words):
    spoil(series)
    with pytest.raises(UnreadableImageError, match=words):
        read_volume(series[0].parent)


def test_series_in_class_folders_are_a_question_until_they_are_stacked(series, tmp_path):
    for label, files in [("low", series[:4]), ("high", series[4:8]), ("high", series[8:10] + series[11:])]:
        (folder := tmp_path / "scans" / label / files[0].name).mkdir(parents=True)
        for file in files:
            file.rename(folder / file.name)
    with pytest.raises(InputError, match="stacked"):
        scan(tmp_path / "scans")
    (file := tmp_path / "scans.yaml").write_text(json.dumps({"path": "scans", "slices": "stacked"}))
    manifest = scan(file)
    assert sorted((one.label, one.geometry.shape[2]) for one in manifest.examples) == [("high", 4), ("low", 4)]
    assert ["1 of its slices is missing" in one.reason for one in manifest.skipped] == [True]


@given(st.permutations(range(3)), st.lists(st.sampled_from([1, -1]), min_size=3, max_size=3))
def test_any_order_of_the_axes_gives_the_same_upright_volume_and_back(order, signs):
    affine = np.diag([0.5, 1, 3, 1])
    stored = nibabel.Nifti1Image(VALUES, affine).as_reoriented(np.c_[order, signs])
    volume = Raster(stored.get_fdata()[..., None], stored.affine)
    np.testing.assert_equal(volume.upright(), (VALUES[..., None], affine))
    assert volume.geometry == ((2, 3, 4), (0.5, 1, 3), 1)
    np.testing.assert_equal(volume.as_stored(VALUES), stored.get_fdata())


def test_a_nifti_files_units_and_scaling_are_applied(tmp_path):
    image = nibabel.Nifti1Image(VALUES.astype(np.int16), np.diag([0.002, 0.002, 0.004, 1]))
    image.header.set_xyzt_units("meter")
    image.header.set_slope_inter(2, -1000)
    nibabel.save(image, file := tmp_path / "scan.nii")
    volume = read_volume(file)[1].image
    assert volume.geometry.spacing == (2, 2, 4)
    np.testing.assert_equal(volume.values[..., 0], 2 * VALUES - 1000)


def test_a_nifti_file_that_is_cut_short_is_refused(tmp_path):
    file = save(tmp_path / "scan.nii.gz", np.random.default_rng(0).random((9, 9, 9), np.float32))
    file.write_bytes(file.read_bytes()[:1500])
    with pytest.raises(UnreadableImageError, match="damaged"):
        read_volume(file)


def test_the_padding_around_a_cts_field_of_view_counts_in_no_scale(tmp_path):
    values = np.random.default_rng(0).uniform(-1000, 400, (16, 16, 16)).astype(np.float32)
    values[:3] = -3024
    save(tmp_path / "data/ill/0.nii", values)
    freeze(manifest := scan(tmp_path / "data"), tmp_path)
    assert Dataset(tmp_path).deep_image(manifest.examples[0]).robust_range() == (-1024, pytest.approx(400, abs=20))


def test_a_tiff_keeps_its_five_channels(tmp_path):
    for seed, label in enumerate(("cat", "dog")):
        (tmp_path / "data" / label).mkdir(parents=True)
        values = np.random.default_rng(seed).integers(0, 4096, (5, 12, 20), np.uint16)
        tifffile.imwrite(tmp_path / "data" / label / "0.tif", values, imagej=True, metadata={"axes": "CYX"})
    freeze(scan(tmp_path / "data"), tmp_path)
    data = Dataset(tmp_path)
    (dog,) = [one for one in data.examples("train", "val", "test") if one.label == "dog"]
    np.testing.assert_equal(data.content(dog).values, np.moveaxis(values, 0, -1))
