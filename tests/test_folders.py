"""Image folders as people really save them."""

import os
import re
import struct
import unicodedata
import zlib
from collections import Counter

import numpy as np
import pytest
import tifffile
from PIL import Image

import folders
from folders import dataset
from support import figures, options
from support.errors import Refusal

GREY = (np.arange(16 * 16).reshape(16, 16)).astype(np.uint8)
PLAIN = Image.fromarray(GREY)


def put(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        PLAIN.save(root / name, "PNG")


def read(*paths, **more):
    return folders.read_images(paths, 16, **more)[0].astype(int)


def layout(root):
    found = {}
    for entry in dataset.read_entries(root):
        found.setdefault(entry.split or "train", Counter())[entry.name] += 1
    return found


def load(root):
    return dataset.load_files(root, root, 16, 3, None, False)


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


RAMP = np.linspace(0, 4095, 256).reshape(16, 16).astype("u2")


def png_16(path, values):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 16, 16, 16, 2, 0, 0, 0))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", rows) + chunk(b"IEND", b""))


def lzw(path, values, tags):
    Image.fromarray(values).save(path, "TIFF", compression="tiff_lzw", tiffinfo=tags)


@pytest.mark.parametrize(
    "save",
    [
        lambda p: tifffile.imwrite(p, 65535 - RAMP * 16, photometric="miniswhite"),
        lambda p: tifffile.imwrite(p, np.dstack([RAMP] * 3), photometric="rgb"),
        lambda p: tifffile.imwrite(p, np.stack([RAMP] * 3), photometric="rgb", planarconfig=2),
        lambda p: tifffile.imwrite(p, np.dstack([RAMP / 4095] * 3).astype("f4"), photometric="rgb"),
        lambda p: tifffile.imwrite(p, np.where(RAMP, RAMP / 4095, np.nan)),
        lambda p: tifffile.imwrite(p, RAMP.astype("i2") - 1024),
        lambda p: tifffile.imwrite(p, np.where(RAMP == 4095, 65535, RAMP)),
        lambda p: tifffile.imwrite(p, np.rot90(RAMP), extratags=[(274, 3, 1, 6)]),
        lambda p: tifffile.imwrite(p, (GREY.astype("i2") - 128).astype("i1")),
        lambda p: tifffile.imwrite(p, RAMP, compression="zstd"),
        lambda p: tifffile.imwrite(p, np.dstack([RAMP] * 3), photometric="rgb", compression="lzw"),
        lambda p: lzw(p, RAMP, {}),
        lambda p: lzw(p, np.rot90(RAMP), {274: 6}),
        lambda p: png_16(p, np.dstack([RAMP] * 3)),
        lambda p: PLAIN.save(p, "PNG", icc_profile=bytes(2**21)),
    ],
)
def test_deep_images_run_from_black_to_white(tmp_path, save):
    save(tmp_path / "a.tif")
    assert abs(read(tmp_path / "a.tif")[0] - GREY[..., None]).max() <= 2


@pytest.mark.parametrize("kind", ["u1", "u2"])
def test_a_second_channel_is_kept_and_a_fourth_is_refused(tmp_path, kind):
    def save(*channels):
        values = np.dstack(channels).astype(kind)
        tifffile.imwrite(
            tmp_path / "a.tif", values, photometric="minisblack", planarconfig="contig"
        )
        return tmp_path / "a.tif"

    expected = np.dstack([GREY, GREY.T, 0 * GREY])
    assert abs(read(save(GREY, GREY.T))[0] - expected).max() <= 2
    with pytest.raises(OSError, match="4 channels"):
        read(save(*[GREY] * 4))


def test_masks_and_unlabelled_images_are_no_examples(tmp_path, capsys):
    put(tmp_path, "a/Images/1.png", "a/masks/1.png", "mask/images/1.png", "mask/masks/1.png")
    put(tmp_path, "no_label/1.png")
    assert layout(tmp_path) == {"train": {"a": 1, "mask": 1}}
    assert re.search("2 file.* masks.*\n.*no_label", capsys.readouterr().out)


def test_odd_exif_tags_do_not_matter(tmp_path):
    tags = [(274, 3, 1, b"\6"), (282, 2, 3, b"72")]
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2)
    exif += b"".join(struct.pack("<HHI4s", *tag) for tag in tags) + bytes(4)
    Image.fromarray(np.rot90(GREY)).save(tmp_path / "a.jpg", exif=exif, quality=100)
    assert abs(read(tmp_path / "a.jpg")[0] - GREY[..., None]).max() <= 2


@pytest.mark.parametrize("white", [4095, 0])
def test_an_image_never_depends_on_those_beside_it(tmp_path, white, capsys):
    tifffile.imwrite(plain := tmp_path / "plain.tif", RAMP)
    tifffile.imwrite(bright := tmp_path / "bright.tif", np.stack([16 * RAMP] * 2))
    assert np.array_equal(read(plain, bright, white=white)[0], read(plain, white=white)[0])
    notes = capsys.readouterr().out
    assert "bright.tif, which has 2 pages" in notes and ("clipped" if white else "alone") in notes


def test_all_that_cannot_be_read_is_named_at_once(tmp_path):
    put(tmp_path, "cut.png", "good.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "cut.png").read_bytes()[:50])
    Image.new("1", (10_001, 10_000)).save(tmp_path / "huge.png")
    (tmp_path / "empty.png").touch()
    (tmp_path / "link.png").symlink_to("gone")
    (tmp_path / "text.png").write_text("<html>")
    causes = r"cut.png \(.*truncated.*empty.png \(empty.*huge.png \(over 100,000,000"
    with pytest.raises(OSError, match=causes + r".*link.png \(No such.*text.png \(not PNG"):
        read(*folders.find_images(tmp_path))


@pytest.mark.parametrize(
    "names",
    [
        "training_set/cats training_set/dogs test_set/cats",
        "TrainData/cats TrainData/dogs seg_test/CATS_",
        "cats/train dogs/train cats/test",
    ],
)
def test_splits_under_their_usual_names(tmp_path, names):
    put(tmp_path, *(f"{name}/1.png".replace("_/", " /") for name in names.split()))
    assert layout(tmp_path) == {"train": {"cats": 1, "dogs": 1}, "test": {"cats": 1}}


def test_captions_tell_classes_apart():
    names = [
        "细胞",
        "细菌",
        "a very long name, left eye, of a class",
        "a very long name, right eye, of a class",
    ]
    shown = {figures.caption(*pair).encode("ascii", "replace") for pair in enumerate(names)}
    assert len(shown) == 4 and max(map(len, shown)) < 30


def test_clutter_nesting_accents_and_split_names(tmp_path, capsys):
    decomposed = unicodedata.normalize("NFD", "é b")
    put(tmp_path, "Train/a/1.png", "Train/a/day 2/1.png", f"Train/{decomposed}/1.png")
    put(tmp_path, "validation/é b/1.png", "Train/a/._1.png", "Train/.DS_Store", "Train/a/Thumbs.db")
    put(tmp_path, "__MACOSX/Train/a/1.png", "Train/.ipynb_checkpoints/1.png")
    put(tmp_path, "runs/x/memory.png")
    (tmp_path / "runs/x/run.json").write_text('{"program": "dscnl"}')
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
        (["x/a/1.png", "x/b/1.png", "y/a/1.png", "y/B/1.png"], "either level could be"),
        (["train/a/1.png", "val/images/1.png"], "not sorted into classes"),
        (["train/a/1.png", "test/b/1.png"], "'b' has no training image"),
    ],
)
def test_unusable_layouts(tmp_path, names, cause):
    put(tmp_path / "march", *names)
    with pytest.raises((OSError, Refusal), match=cause):
        load(tmp_path / "march")


def test_copies_stay_together_and_one_file_does_not_redraw_the_split(tmp_path, capsys):
    def save(name, seed):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(np.random.default_rng(seed).integers(256, size=(16, 16), dtype="u1")).save(
            tmp_path / name
        )

    def held_out():
        return {os.path.basename(path) for path in load(tmp_path).files["test"]}

    for n in range(200):
        save(f"{'ab'[n % 2]}/{n}.png", n)
        save(f"{'ab'[n % 2]}/copy of {n}.png", n)
    before = held_out()
    assert 20 < len(before) < 60 and before == {
        f"{c}{n.split()[-1]}" for n in before for c in ["", "copy of "]
    }
    save("a/000.png", 1000)
    (tmp_path / "a/0.png").rename(tmp_path / "b/0.png")
    assert held_out() - {"000.png"} == before
    assert re.search("1 image.* two classes: .*copy of 0.png = .*b/0.png", capsys.readouterr().out)


def test_folders_that_differ_after_a_dot_have_runs_of_their_own(tmp_path):
    put(tmp_path, "scans.jan/1.png", "scans.feb/1.png")
    works = [
        options.parse({}, 1, None, [str(path), "0"]).work.name
        for path in sorted(tmp_path.iterdir())
    ]
    assert works == ["scans.feb-0", "scans.jan-0"]
