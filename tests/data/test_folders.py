import unicodedata

import numpy as np
import pytest
from PIL import Image

import jgraph as jg
from jgraph.data import ImageFolder, Preprocessing, batches, images
from tests.data.models import taking

MODEL = taking(x=("N", 3, 8, 12))
RAW = Preprocessing(scale=1)
PIXELS = np.random.default_rng(0).integers(0, 256, (8, 12, 3), np.uint8)
GREY = np.repeat(PIXELS[..., :1], 3, axis=2)


def folder_of(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(PIXELS).save(root / name)
    return root


def only_batch(folder, preprocessing=RAW, model=MODEL, **options):
    (batch,) = batches(model, ImageFolder(folder, preprocessing, **options))
    return batch


def rotated_exif():
    exif = Image.Exif()
    exif[0x0112] = 6
    return exif


@pytest.mark.parametrize(
    ("name", "image", "options", "expected"),
    [
        ("a b é.PNG", Image.fromarray(PIXELS), {}, PIXELS),
        ("a.webp", Image.fromarray(PIXELS), {"lossless": True}, PIXELS),
        ("alpha.png", Image.fromarray(PIXELS).convert("RGBA"), {}, PIXELS),
        ("grey.png", Image.fromarray(GREY[..., 0]), {}, GREY),
        ("grey alpha.png", Image.fromarray(GREY[..., 0]).convert("LA"), {}, GREY),
        ("palette.png", Image.fromarray(GREY[..., 0]).convert("P"), {"transparency": b"\x80" * 9}, GREY),
        ("16.png", Image.fromarray(GREY[..., 0].astype(np.uint16) * 257), {}, GREY),
        ("cmyk.JPG", Image.fromarray(PIXELS).convert("CMYK"), {"quality": 100}, PIXELS),
        ("turned.png", Image.fromarray(np.rot90(PIXELS)), {"exif": rotated_exif()}, PIXELS),
        ("turned.jpeg", Image.fromarray(np.rot90(GREY)), {"exif": rotated_exif(), "quality": 100}, GREY),
    ],
)
def test_every_kind_of_image_gives_its_pixels(name, image, options, expected, tmp_path):
    image.save(tmp_path / name, **options)
    for stray in (".DS_Store", "._a.jpg", "Thumbs.db", "notes.txt"):
        (tmp_path / stray).write_text("stray")
    batch = only_batch(tmp_path)
    np.testing.assert_allclose(batch.inputs["x"], [expected.transpose(2, 0, 1)], atol=2 * ("quality" in options))
    assert batch.labels is None


def test_resize_crop_and_normalize():
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (375, 500, 3), np.uint8))
    crop = np.asarray(image.resize((341, 256), Image.Resampling.BICUBIC))[16:240, 58:282]
    expected = (crop / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    found = Preprocessing.imagenet(size=224, resize=256)(image)
    np.testing.assert_allclose(found, expected.transpose(2, 0, 1), atol=1e-6)
    stretched = Preprocessing(size=(4, 9), stretch=True, color="bgr", interpolation="bilinear").crop(image)
    np.testing.assert_array_equal(stretched[..., ::-1], image.resize((9, 4), Image.Resampling.BILINEAR))


def test_the_model_gives_size_layout_and_colour(tmp_path):
    folder_of(tmp_path, "a.png")
    model = taking(RAW.to_metadata(), x=((1, 8, 8, 1), "uint8"))
    (batch,) = batches(model, tmp_path)
    np.testing.assert_array_equal(
        batch.inputs["x"][0, ..., 0], np.asarray(Image.fromarray(PIXELS).convert("L"))[:, 2:10]
    )
    with pytest.raises(jg.Error, match="how its images are normalized"):
        batches(MODEL, tmp_path)
    with pytest.raises(jg.Error, match="size="):
        only_batch(tmp_path, model=taking(x=("N", 3, "H", "W")))


def test_each_image_is_decoded_once(tmp_path, monkeypatch):
    data = batches(MODEL, ImageFolder(folder_of(tmp_path, "a.png", "b.png", "c.png"), RAW))
    (first,) = data
    monkeypatch.setattr(images, "_decode", None)
    np.testing.assert_array_equal(np.concatenate([batch.inputs["x"] for batch in data.resized(2)]), first.inputs["x"])


def test_a_damaged_image_is_named(tmp_path):
    path = folder_of(tmp_path, "a.png", "b.png") / "b.png"
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(jg.Error, match=r"b\.png"):
        only_batch(tmp_path)


def test_class_subfolders(tmp_path):
    named = folder_of(tmp_path / "named", "dog/1.png", "cat/1.png", "dog/more/2.png", ".ipynb_checkpoints/1.png")
    assert only_batch(named).labels.tolist() == [0, 1, 1]
    assert batches(MODEL, ImageFolder(named, RAW)).classes == ("cat", "dog")
    assert only_batch(named, classes=["dog", "bird", "cat"]).labels.tolist() == [2, 0, 0]
    assert only_batch(named, labels=False).labels is None
    assert only_batch(folder_of(tmp_path / "numbered", "10/a.png", "2/a.png")).labels.tolist() == [10, 2]


@pytest.mark.parametrize(
    "text",
    [
        "file,label\né 1.png,7\nb.png,2\n",
        "\ufeffFile;Label\r\n\r\nb.png;2\r\né 1.png;7\r\n;\r\n",
        "Photos, March\n\nid\tclass\tfile\n0\t2.0\tb.png\n1\t7.0\té 1.png\n",
        '"é 1.png" 7\nb.png 2\nelsewhere.png 5\n',
        "é 1, 7\nB, 2",
        "é\xa01.png,7.000e+00\nb.png,2.00E+00",
        "file,label\nC:\\photos\\é 1.png,7\n./b.png,2\nb.png,2\n",
        unicodedata.normalize("NFD", "file,label\né 1.png,7\nb.png,2\n"),
    ],
)
def test_labels_csv_as_people_save_it(text, tmp_path):
    (folder_of(tmp_path, "é 1.png", "b.png") / "labels.csv").write_bytes(text.encode())
    assert only_batch(tmp_path).labels.tolist() == [2, 7]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"file,label\na.png,1\n", "no label for 'b.png'"),
        (b"file,label\na.png,1\nc.png,1\n", "Line 3 names 'c.png'"),
        (b"file,label\na.png,1\nb.png,1.21E+03\n", "line 3"),
        (b"file,label\na.png,1\nb.png,\n", "line 3"),
        (b"file,label\na.png,1\nb.png,1.5\n", "line 3: '1.5'"),
        (b"file,label\na.png,1\nb.png,cat\n", "mix numbers"),
        (b"a.png,1\nb.png,2\na.png,3\n", "line 3: 'a.png' is '3'"),
        (b"a.png,1,4\nb.png,2,5\n", "which column"),
        (b"", "names none"),
        ("a.png,1".encode("utf-16"), "UTF-8"),
    ],
)
def test_an_unclear_labels_csv_is_refused(text, message, tmp_path):
    (folder_of(tmp_path, "a.png", "b.png") / "labels.csv").write_bytes(text)
    with pytest.raises(jg.Error, match=message):
        only_batch(tmp_path)
