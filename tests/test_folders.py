"""Image folders as people really save them."""

import unicodedata

import numpy as np
import pytest
import sources
from PIL import Image
from storage import Refusal

import folders

GREY = (np.arange(16 * 16).reshape(16, 16)).astype(np.uint8)
PLAIN = Image.fromarray(GREY)


def put(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        PLAIN.save(root / name, "PNG")


def read(*paths, **more):
    return folders.read_images(paths, 16, **more)[0].astype(int)


def layout(root):
    found = folders.find_classes(root)
    return {split: {name: len(files) for name, files in found[split].items()} for split in found}


@pytest.mark.parametrize(
    ("name", "image", "how"),
    [
        ("a.PNG", PLAIN.convert("RGB"), {}),
        ("a.JPeG", PLAIN, {"quality": 100}),
        ("a.jpg", PLAIN.convert("CMYK"), {"quality": 100}),
        ("a.bmp", PLAIN.convert("P"), {}),
        ("a.webp", PLAIN.convert("RGBA"), {"lossless": True}),
        ("a.png", PLAIN.convert("LA"), {}),
        ("a.tif", PLAIN, {"compression": "tiff_lzw"}),
        ("png in disguise.jpg", PLAIN, {"format": "PNG"}),
        ("16 bits.png", Image.fromarray(GREY.astype(np.uint16) * 257), {}),
        ("16 bits.tiff", Image.fromarray((GREY.astype(np.uint16) * 257).astype(">u2")), {}),
        ("12 bits.tiff", Image.fromarray(GREY.astype(np.uint16) * 16), {}),
        ("wide.png", Image.fromarray(GREY.repeat(3, axis=1)), {}),
    ],
)
def test_each_way_of_saving_an_image_reads_alike(tmp_path, name, image, how):
    image.save(tmp_path / name, **how)
    assert abs(read(*folders.find_images(tmp_path))[0] - GREY[..., None]).max() <= 1


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_exif_rotation_is_applied_once(tmp_path, suffix):
    exif, path = Image.Exif(), tmp_path / f"a.{suffix}"
    exif[0x0112] = 6  # to be shown turned clockwise
    how = {"jpg": {"quality": 100}, "webp": {"lossless": True}}.get(suffix, {})
    Image.fromarray(np.rot90(GREY.repeat(2, axis=1))).save(path, exif=exif, **how)
    assert abs(read(path, channels=1)[0, ..., 0] - GREY).max() <= 2


def test_what_is_transparent_is_white(tmp_path):
    Image.new("RGBA", (4, 4), (9, 9, 9, 0)).save(tmp_path / "a.png")
    assert (read(tmp_path / "a.png") == 255).all()


def test_a_dark_16_bit_image_stays_dark_beside_bright_ones_and_later(tmp_path):
    dark, bright = tmp_path / "dark.png", tmp_path / "bright.png"
    for path, value in (dark, 10), (bright, 200):
        Image.fromarray(np.full((4, 4), 257 * value, np.uint16)).save(path)
    images, white = folders.read_images([dark, bright], 16)
    assert images[:, 0, 0, 0].tolist() == [10, 200] and (read(dark, white=white) == 10).all()


def test_what_cannot_be_read_is_named(tmp_path):
    put(tmp_path, "cut.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "cut.png").read_bytes()[:50])
    Image.fromarray(GREY.astype(np.float32)).save(tmp_path / "float.tif")
    Image.new("1", (10_001, 10_000)).save(tmp_path / "huge.png")
    for name, cause in ("cut.png", "truncated"), ("float.tif", "16"), ("huge.png", "100,000,000"):
        with pytest.raises(OSError, match=rf"{name} \(.*{cause}"):
            read(tmp_path / name)


def test_clutter_nesting_accents_and_split_names(tmp_path, capsys):
    decomposed = unicodedata.normalize("NFD", "é b")
    put(tmp_path, "Train/a/1.png", "Train/a/day 2/1.png", f"Train/{decomposed}/1.png")
    put(tmp_path, "validation/é b/1.png", "Train/a/._1.png", "Train/.DS_Store", "Train/a/Thumbs.db")
    put(tmp_path, "__MACOSX/Train/a/1.png", "Train/.ipynb_checkpoints/1.png")
    put(tmp_path, "runs/x/run.json", "runs/x/task1/model.pt", "runs/x/memory.png")
    (tmp_path / "Train/a/loop").symlink_to(tmp_path / "Train/a")
    assert layout(tmp_path) == {"train": {"a": 2, "é b": 1}, "val": {"é b": 1}}
    assert not capsys.readouterr().out
    put(tmp_path, "Train/a/2.heic", "overview.png")
    assert layout(tmp_path)["train"]["a"] == 2
    notes = capsys.readouterr().out
    assert "2.heic" in notes and "overview.png" in notes


def test_train_can_be_a_class(tmp_path):
    put(tmp_path, "train/steam/1.png", "ship/1.png")
    assert layout(tmp_path) == {"train": {"train": 1, "ship": 1}}


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["notes.txt"], "holds no image"),
        (["1.png"], "no class folders"),
        (["train/1.png", "test/1.png"], "no class folders"),
        (["march/a/1.png", "march/b/1.png"], "only wraps"),
        (["train/a/1.png", "train/b/1.png", "unsorted/1.png"], "a split or a class"),
        (["a/1.png", "b/1.png", "test/a/1.png", "test/b/1.png"], "a split or a class"),
        (["train/a/1.png", "test/b/1.png"], "'b' has no training image"),
    ],
)
def test_unusable_layouts(tmp_path, names, cause):
    put(tmp_path / "march", *names)
    with pytest.raises((OSError, Refusal), match=cause):
        sources.load(str(tmp_path / "march"), None, 16)


def test_a_tenth_of_each_class_is_held_out(tmp_path, capsys):
    put(tmp_path, *(f"a/{n}.png" for n in range(30)), *(f"b/{n}.png" for n in range(12)), "c/1.png")
    data = sources.load(str(tmp_path), None, 16)
    assert np.bincount(data.labels["train"]).tolist() == [27, 11, 1] and len(set(data.paths)) == 39
    assert np.bincount(data.labels["test"]).tolist() == [3, 1]
    assert "only as good as" in capsys.readouterr().out
