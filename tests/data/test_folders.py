import struct
import unicodedata

import numpy as np
import pytest
from PIL import Image, ImageOps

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
        ("palette.png", Image.fromarray(GREY[..., 0]).convert("P"), {"transparency": b"\xff" * 9}, GREY),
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


@pytest.mark.parametrize(
    "text",
    [
        ",file,label\n0,2.png,1\n1,0.png,2\n2,1.png,0\n",
        ",file,label\n0,2,1\n1,0,2\n2,1,0\n",
        ",name,kind\n0,2,1\n1,0,2\n2,1,0\n",
        "id,image_id,label\n0,1,0\n1,2,1\n2,0,2\n",
        "id,label,width\n0,2,8\n1,0,8\n2,1,8\n",
        "label,id\n1,2\n2,0\n0,1\n",
        "1,2.png\n2,0.png\n0,1.png\n",
        "id,file,label\n,(png),(class)\n0,2.png,1\n1,0.png,2\n2,1.png,0\n",
        "0,2\n1,0\n2,1\n",
    ],
)
def test_row_numbers_and_labels_are_not_taken_for_numbered_images(text, tmp_path):
    (folder_of(tmp_path, "0.png", "1.png", "2.png") / "labels.csv").write_text(text)
    assert only_batch(tmp_path).labels.tolist() == [2, 0, 1]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("train/0.png,0 train/1.png,1 val/0.png,2 val/1.png,3", [2, 3]),
        ("/old/val/0.png,2 /old/val/1.png,3 /old/more/0.png,0", [2, 3]),
        ("images/0.png,2 images/1.png,3", [2, 3]),
        ("0.png,2 1.png,3 extra/1.png,0", [2, 3]),
        ("train/0.png,0 train/1.png,1", None),
        ("other/0.png,0 other/1.png,1", None),
        ("val/0.png,0 more/1.png,1", None),
        ("0,7.png,0 1,8.png,1", None),
    ],
)
def test_rows_for_another_folder_label_nothing(rows, expected, tmp_path):
    folder_of(tmp_path, "val/0.png", "val/1.png", "other/0.png", "other/1.png")
    (tmp_path / "all.csv").write_text(rows.replace(" ", "\n"))
    if expected:
        assert only_batch(tmp_path / "val", labels=tmp_path / "all.csv").labels.tolist() == expected
    else:
        with pytest.raises(jg.Error, match=r"no label for|names none"):
            only_batch(tmp_path / "val", labels=tmp_path / "all.csv")


def test_capitals_do_not_split_a_class(tmp_path):
    table = folder_of(tmp_path, "a.png", "b.png", "c.png") / "labels.csv"
    table.write_text("a.png,Dog\nb.png,cat\nc.png,Cat\n")
    assert only_batch(tmp_path).labels.tolist() == [1, 0, 0]
    assert only_batch(tmp_path, classes=["DOG", "CAT"]).labels.tolist() == [0, 1, 1]
    assert only_batch(tmp_path, classes=["dog", "Cat", "cat"]).labels.tolist() == [0, 2, 1]
    with pytest.raises(jg.Error, match="'Dog' more than once"):
        only_batch(tmp_path, classes=["Dog", "cat", "Dog"])
    table.write_text("a.png,a\nb.png,A\nc.png,b\n")
    assert only_batch(tmp_path).labels.tolist() == [1, 0, 2]


def test_a_list_of_classes_must_be_as_long_as_the_models(tmp_path):
    model = (jg.Stream((None, 8, 12, 3)) << jg.layers.GlobalAveragePool()).build()
    photos = ImageFolder(folder_of(tmp_path, "r/1.png", "g/1.png"), RAW, classes=["name", "r", "g", "b"])
    result = jg.evaluate(model, batches(model, photos).resized(1))
    assert result.top1 is None
    assert "4 classes" in result.remarks[0]


def test_ink_on_transparency_and_deep_images(tmp_path):
    read = Preprocessing(size=(1, 2), color="grey").crop
    assert read(Image.fromarray(np.uint8([[[0, 255], [0, 0]]]))).ravel().tolist() == [0, 255]
    assert read(Image.fromarray(np.uint8([[[255, 255], [255, 0]]]))).ravel().tolist() == [255, 0]
    assert read(Image.fromarray(np.int32([[3, 250]]))).ravel().tolist() == [3, 250]
    Image.fromarray(np.uint16([[257, 65535]])).save(tmp_path / "deep.pgm")
    assert read(tmp_path / "deep.pgm").ravel().tolist() == [1, 255]
    for values in (np.int32([[0, 2**20]]), np.uint16([[0, 200]]), np.float32([[0, 1]])):
        Image.fromarray(values).save(tmp_path / "unknown.tif")
        with pytest.raises(jg.Error, match=r"unknown\.tif"):
            read(tmp_path / "unknown.tif")


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_equals_pillows(orientation, suffix, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(PIXELS[:, :8]).save(path := tmp_path / f"a.{suffix}", exif=exif, lossless=True)
    with Image.open(path) as image:
        np.testing.assert_array_equal(Preprocessing(size=8).crop(path), ImageOps.exif_transpose(image))


def test_exif_that_pillow_cannot_write_back_is_still_read(tmp_path):
    entries = struct.pack("<HHIHH", 0x112, 3, 1, 3, 0) + struct.pack("<HHI4s", 0x11B, 2, 3, b"96\0\0")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    Image.fromarray(np.rot90(GREY, 2)).save(tmp_path / "a.jpg", exif=exif, quality=100)
    np.testing.assert_allclose(Preprocessing(size=(8, 12)).crop(tmp_path / "a.jpg"), GREY, atol=2)


def test_a_thin_image_is_not_enlarged_whole(monkeypatch):
    image = Image.fromarray(np.tile(PIXELS[:2], (1, 20, 1)))
    expected = np.asarray(image.resize((960, 8), Image.Resampling.BICUBIC))[:, 476:484]
    sizes, resize = [], Image.Image.resize
    monkeypatch.setattr(Image.Image, "resize", lambda *given, **box: sizes.append(given[1]) or resize(*given, **box))
    np.testing.assert_allclose(Preprocessing(size=8).crop(image), expected, atol=1)
    assert sizes == [(8, 8)]


@pytest.mark.parametrize(("top_left", "top"), [(False, 2), (True, 0)])
def test_letterboxing_keeps_the_whole_image(top_left, top):
    expected = np.full((12, 12, 3), 114)
    expected[top : top + 8] = PIXELS
    doubled = Image.fromarray(PIXELS.repeat(2, 0).repeat(2, 1))
    found = Preprocessing(size=12, letterbox=True, top_left=top_left, interpolation="nearest").crop(doubled)
    np.testing.assert_array_equal(found, expected)


def test_a_selection_decodes_only_its_own_images(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (folder_of(tmp_path / "photos", "0/a.png", "1/b.png", "2/c.png") / "0/a.png").write_text("damaged")
    (batch,) = batches(MODEL, ImageFolder("~/photos", RAW)).select([1, 2])
    assert batch.labels.tolist() == [1, 2]
