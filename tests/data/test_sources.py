import os
import shutil
import tarfile

import numpy as np
import pytest
from PIL import Image

from uota_fast.data.decode import Resize, Unreadable
from uota_fast.data.labelled import open_labelled
from uota_fast.data.pixel_cache import PixelCache
from uota_fast.data.pixels import Pixels, in_parallel
from uota_fast.data.sources import Images, open_images
from uota_fast.errors import UotaError


def draw(folder, *names, colour=(200, 0, 0)):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), colour).save(folder / name, "PNG")


def test_a_messy_folder_gives_each_picture_once(tmp_path):
    root = tmp_path / "photos"
    pictures = ["A.JPG", "deep/er/b.png", "misnamed.txt", "no extension", "写真.webp", os.fsdecode(b"caf\xe9.png")]
    draw(root, *pictures, ".hidden.png", "._A.JPG", ".git/c.png", "__MACOSX/d.png", "Thumbs.db", "sorted/e.png")
    draw(tmp_path, "sibling/f.png", "elsewhere/g.png")
    (root / "sorted/.uota-ignore").touch()
    (root / "notes.txt").write_text("not a picture")
    os.mkfifo(root / "pipe")
    for link, target in {"deep/loop": root, "alias": root / "deep", "up": tmp_path, "more": "../elsewhere"}.items():
        (root / link).symlink_to(target)
    assert sorted(open_images(root).paths) == sorted([*pictures, "more/g.png"])


def test_what_is_named_like_an_image_is_listed_with_a_reason(tmp_path):
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "text.jpg").write_text("<html>")
    (tmp_path / "dangling.jpg").symlink_to("gone")
    (tmp_path / "broken.tar").write_text("no tar")
    os.mkfifo(tmp_path / "pipe.jpg")
    pixels = Pixels(open_images(tmp_path), Resize(8))
    reasons = {path: str(pixels.read(path)) for path in pixels.images.paths}
    assert reasons.pop("broken.tar").startswith("not an uncompressed tar shard")
    assert reasons == {
        "dangling.jpg": "no such file or directory",
        "empty.jpg": "empty file",
        "pipe.jpg": "not a regular file",
        "text.jpg": "not an image, or its header is damaged",
    }


@pytest.mark.parametrize(
    "text",
    [
        "cat/a b.png\ndog/c,d.png\n",
        '\ufeff.\\cat\\a b.png\r\n\r\n"dog\\c,d.png"\r\n',
        'id,Filename\n1,cat/a b.png\n2,"dog/c,d.png"\n',
        "path;label\ncat/a b.png;cat\ndog/c,d.png;dog\ncat/a b.png;cat\n",
        "cat/a b.png 0\ndog/c,d.png 1\n",
        "cat/a b.png\tcat\ndog/c,d.png\tdog\n",
    ],
)
def test_lists_of_paths(tmp_path, text):
    draw(tmp_path, "cat/a b.png", "dog/c,d.png")
    (tmp_path / "list.txt").write_text(text, newline="")
    images = open_images(tmp_path / "list.txt")
    assert images.paths == ["cat/a b.png", "dog/c,d.png"]
    assert images.open(images.paths[1]).size == (8, 8)


def test_shards_whole_or_cut_short(tmp_path):
    draw(tmp_path / "loose", "0.png", "1.png", "._0.png")
    (tmp_path / "loose/0.json").write_text("{}")
    (tmp_path / "shards").mkdir()
    with tarfile.open(tmp_path / "shards/a.tar", "w", format=tarfile.USTAR_FORMAT) as shard:
        for name in ("0.png", "1.png", "0.json", "._0.png"):
            shard.add(tmp_path / "loose" / name, name)
    (tmp_path / "shards/cut.tar").write_bytes((tmp_path / "shards/a.tar").read_bytes()[: 3 * 512 + 20])
    assert open_images(tmp_path / "shards/a.tar").paths == ["a.tar/0.png", "a.tar/1.png"]
    images = open_images(tmp_path / "shards")
    assert images.paths == ["a.tar/0.png", "a.tar/1.png", "cut.tar/0.png", "cut.tar/1.png"]
    assert images.open("cut.tar/0.png").getpixel((0, 0)) == (200, 0, 0)
    with pytest.raises(Unreadable):
        images.open("cut.tar/1.png")


def test_nothing_to_read(tmp_path):
    (tmp_path / "list.txt").write_text("nowhere/a.png\n")
    for source, cause in {"": "holds no images", "gone": "does not exist", "list.txt": "lead to no file"}.items():
        with pytest.raises(UotaError, match=cause):
            open_images(tmp_path / source)


def test_labels_from_folders_tables_and_lists(tmp_path):
    draw(tmp_path, "images/cat/a.png", "images/dog/puppies/b.png")
    assert list(open_labelled(tmp_path)[1].values()) == ["cat", "dog"]
    (tmp_path / "a.csv").write_text("path,label\nimages/cat/a.png,tabby\nimages/dog/puppies/b.png,\n")
    assert open_labelled(tmp_path / "a.csv")[1] == {"images/cat/a.png": "tabby"}
    (tmp_path / "a.txt").write_text("images/cat/a.png 4\n")
    assert open_labelled(tmp_path / "a.txt")[1] == {"images/cat/a.png": "cat"}


def test_a_path_is_matched_loosely_but_never_guessed(tmp_path):
    images = Images(tmp_path, ["a/cafe\u0301.jpg", "B.jpg", "b.jpg"])
    assert images.match("A\\café.JPG") == images.match(f"{tmp_path}/a/café.jpg") == "a/cafe\u0301.jpg"
    assert (images.match("b.jpg"), images.match("b.JPG")) == ("b.jpg", None)


def test_parallel_work_keeps_its_order_and_a_bounded_lead():
    taken = []
    results = in_parallel(str, (taken.append(number) or number for number in range(100)), ahead=5)
    assert next(results) == (0, "0")
    assert len(taken) == 6
    assert [made for _, made in results] == [str(number) for number in range(1, 100)]


class TestPixelCache:
    RECORD = 8 * 8 * 3 + 16

    @pytest.fixture
    def decoded(self, tmp_path, monkeypatch):
        monkeypatch.setenv("UOTA_CACHE", str(tmp_path / "cache"))
        for number in range(4):
            draw(tmp_path / "photos", f"{number}.png", colour=(number, 0, 0))
        calls, original = [], Images.open
        monkeypatch.setattr(Images, "open", lambda self, path, size: calls.append(path) or original(self, path, size))
        return calls

    @staticmethod
    def reds(folder, cap=2**20):
        images = open_images(folder)
        cache = PixelCache(images, Resize(8), cap)
        reds = [int(np.max(Pixels(images, Resize(8), cache).read(path))) for path in images.paths]
        cache.close()
        return reds, cache.path

    def test_a_second_run_decodes_only_what_changed(self, tmp_path, decoded):
        self.reds(tmp_path / "photos")
        draw(tmp_path / "photos", "2.png", colour=(99, 0, 0))
        decoded.clear()
        assert self.reds(tmp_path / "photos")[0] == [0, 1, 99, 3]
        assert decoded == ["2.png"]

    def test_images_past_the_cap_stream(self, tmp_path, decoded):
        reds, file = self.reds(tmp_path / "photos", cap=2 * self.RECORD)
        assert (reds, file.stat().st_size) == ([0, 1, 2, 3], 2 * self.RECORD)

    def test_the_cap_covers_every_folder(self, tmp_path, decoded):
        _, first = self.reds(tmp_path / "photos", cap=5 * self.RECORD)
        self.reds(shutil.copytree(tmp_path / "photos", tmp_path / "copy"), cap=5 * self.RECORD)
        assert not first.exists()

    def test_a_record_cut_short_is_written_again(self, tmp_path, decoded):
        _, file = self.reds(tmp_path / "photos")
        os.truncate(file, 4 * self.RECORD - 1)
        decoded.clear()
        assert self.reds(tmp_path / "photos")[0] == self.reds(tmp_path / "photos")[0] == [0, 1, 2, 3]
        assert decoded == ["3.png"]

    def test_two_open_caches_share_the_file(self, tmp_path, decoded):
        images = open_images(tmp_path / "photos")
        caches = [PixelCache(images, Resize(8), 2**20) for _ in range(2)]
        for turn, path in enumerate(images.paths + images.paths[::-1]):
            assert Pixels(images, Resize(8), caches[turn % 2]).read(path).max() == int(path[0])
        assert caches[0].path.stat().st_size == 4 * self.RECORD
