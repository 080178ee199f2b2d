import errno
import os
import re
import signal
import subprocess
import sys

import numpy as np
import photo_edges
import photo_files
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image
from scipy import ndimage

from chankit import Channel
from chankit.gpu import get_device
from chankit.testing import checked_device
from tests.support import PATIENCE, ROOT, until

COMMAND = [sys.executable, ROOT / "examples" / "photo_edges.py"]

SCENE = np.full((48, 64), 40, "uint8")
SCENE[8:24, 16:56] = 120
SCENE[32:40, 8:24] = 200


def scipy_edges(grey):
    smooth = np.pad(grey, 2, "edge").astype(float)
    smooth = ndimage.correlate(smooth, np.outer([1, 2, 1], [1, 2, 1]) / 16)
    return np.hypot(ndimage.sobel(smooth, 0), ndimage.sobel(smooth, 1))[2:-2, 2:-2].clip(0, 255)


def pixels(path):
    with Image.open(path) as image:
        return np.asarray(image)


def scene(path, mode="L", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(SCENE).convert("RGB").convert(mode).save(path, **options)


def names(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def run(*args, cwd):
    return subprocess.run([*COMMAND, *args], cwd=cwd, capture_output=True, text=True)


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos").mkdir()
    return tmp_path / "photos"


@pytest.fixture
def results(tmp_path):
    return tmp_path / "results"


@pytest.fixture
def demo(photos, results, monkeypatch):
    """Run `main` in this process, which compiles once for all tests, and return its status."""

    def demo(results=results):
        monkeypatch.setattr(sys, "argv", ["demo", f"--photos={photos}", f"--results={results}"])
        return photo_edges.main()

    handler = signal.getsignal(signal.SIGINT)
    yield demo
    signal.signal(signal.SIGINT, handler)


def test_the_default_run_gives_scipys_edges_for_scikit_images_photos(tmp_path, results):
    finished = run(cwd=tmp_path)
    assert (finished.returncode, finished.stderr) == (0, "")
    assert re.search(rf"Device: {get_device()}\. [\d.]+ photos per second", finished.stdout)
    assert all(f"\n{stage} " in finished.stdout for stage in ("load", "blur", "sobel", "save"))
    found, kinds = photo_files.find(None), set()
    assert names(results) == {f"{name}.edges.png" for name in found} | {"contact-sheet.png"}
    for name, path in found.items():
        with Image.open(path) as image:
            kinds |= {image.mode, image.format}
            as_it_is = max(image.size) <= 512 and not image.has_transparency_data
            grey = np.asarray(image.convert("L")) if as_it_is else photo_files.read_grey(path, 512)
            assert grey.shape[1] / grey.shape[0] == pytest.approx(image.width / image.height, 0.01)
        assert_allclose(pixels(results / f"{name}.edges.png"), scipy_edges(grey), atol=1.001)
    assert kinds == {"L", "RGB", "RGBA", "P", "PNG", "JPEG", "TIFF", "GIF"}
    assert pixels(results / "contact-sheet.png").max() == 255


def test_the_kernels_build_for_sm_90_and_are_right_in_the_cuda_simulator():
    pytest.importorskip("numba_cuda")
    from tests.gpu.without_gpu import last_ptx, run_as_cuda

    greys = np.random.default_rng(0).integers(0, 120, (2, 5, 6), "uint8")
    frames = np.pad(greys, [(0, 0), (2, 2), (2, 2)], "edge")
    edges = run_as_cuda(photo_edges.sobel, run_as_cuda(photo_edges.blur, frames))
    assert_allclose(edges, list(map(scipy_edges, greys)), atol=1.001)
    assert "st.global" in last_ptx(photo_edges.blur)
    assert "sqrt" in last_ptx(photo_edges.sobel)


def test_the_checked_device_finds_no_race_and_no_bad_index(photos, results):
    for number in range(20):
        scene(photos / f"{number}.png")
    todo = photo_files.plan(photos, results)
    assert photo_edges.find_edges(todo, checked_device(), Channel())[0] == todo
    assert_allclose(pixels(todo[-1].target), scipy_edges(SCENE), atol=1.001)


def test_every_kind_of_file_gives_the_same_edges(photos, results, demo):
    scene(photos / "IMG_0001.JPG", "RGB", quality=100)
    scene(photos / "print.jpeg", "CMYK", quality=100)
    scene(photos / "progressive.jpg", quality=100, progressive=True)
    scene(photos / "print.TIF", "CMYK", compression="tiff_lzw")
    scene(photos / "lab.tiff", "LAB")
    scene(photos / "web.webp", "RGB", lossless=True)
    scene(photos / "really a png.jpg", format="PNG")
    scene(photos / "été à Zürich/写真 [1].png", "LA")
    scene(photos / "one stem.png", "RGBA")
    scene(photos / "one stem.bmp")
    scene(photos / "folder.jpg/one stem.png")
    Image.fromarray(SCENE).save(photos / "one stem.gif")
    deep = SCENE.astype("uint16") * 257
    Image.fromarray(deep).save(photos / "16-bit.png")
    Image.fromarray(deep.astype(">u2")).save(photos / "16-bit big-endian.tif")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for name in ("sideways.jpg", "sideways.png", "sideways.tif"):
        Image.fromarray(np.rot90(SCENE)).save(photos / name, exif=exif, quality=100)

    assert demo() == 0
    assert len(names(results)) == len(names(photos)) + 1 == 18
    for name in names(photos):
        edges = pixels(results / f"{name}.edges.png")
        assert_allclose(edges, scipy_edges(SCENE), atol=6, err_msg=name)


def test_pixels_with_no_fixed_range_are_stretched_and_hidden_ones_ignored(photos):
    Image.fromarray(np.array([[0, 0.2, 1, np.nan]], "float32")).save(photos / "float.tif")
    assert photo_files.read_grey(photos / "float.tif", 9).tolist() == [[0, 51, 255, 0]]
    Image.fromarray(np.array([[[9, 255], [9, 0], [200, 0]]], "uint8")).save(photos / "clear.png")
    assert photo_files.read_grey(photos / "clear.png", 9).tolist() == [[9, 128, 128]]


def test_any_size_is_shrunk_to_fit_and_keeps_its_shape(photos, results, demo):
    shapes = {(1, 1): (1, 1), (1, 5000): (1, 512), (4000, 3000): (512, 384)}
    for height, width in shapes:
        Image.new("L", (width, height), 77).save(photos / f"{height}x{width}.jpg")
    assert demo() == 0
    for (height, width), shape in shapes.items():
        edges = pixels(results / f"{height}x{width}.jpg.edges.png")
        assert_array_equal(edges, np.zeros(shape, "uint8"), strict=True)


def test_stray_files_are_counted_and_are_no_failure(photos, results, demo, capsys):
    scene(photos / "good.png")
    (photos / ".thumbnails").mkdir()
    for name in ("notes.txt", "Thumbs.db", "clip.mp4", "._good.png", ".thumbnails/good.png"):
        (photos / name).write_text("not a photo")
    os.mkfifo(photos / "pipe.jpg")
    assert demo() == 0
    assert names(results) == {"good.png.edges.png", "contact-sheet.png"}
    assert "left out: 4 (1 '.db', 1 '.jpg', 1 '.mp4', 1 '.txt')" in capsys.readouterr().err


def test_linked_folders_are_read_once_and_system_folders_never(tmp_path, photos):
    for name in ("a.jpe", "@eaDir/a.jpe/thumbnail.jpg", "$RECYCLE.BIN/old.jpg", "../album/b.jpg"):
        scene(photos / name)
    scene(tmp_path / "outside.jpg")
    for name, target in {"album": "../album", "twice": "album", "here": ".", "up": ".."}.items():
        (photos / name).symlink_to(target)
    assert [name.as_posix() for name in photo_files.find(photos)] == ["a.jpe", "album/b.jpg"]


def test_a_folder_that_cannot_be_read_is_named(photos, results, demo, monkeypatch, capsys):
    def scandir(path, allowed=os.scandir):  # The tests may run as root, whom nothing is denied.
        if path == str(photos / "private"):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return allowed(path)

    scene(photos / "a.png")
    scene(photos / "private/b.png")
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scandir)
        assert demo() == 1
    assert names(results) == {"a.png.edges.png", "contact-sheet.png"}
    assert f"Cannot read {str(photos / 'private')!r}" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["long.jpg", "album"])
def test_a_link_with_an_overlong_target_is_named(photos, results, demo, capsys, name):
    scene(photos / "a.png")
    (photos / name).symlink_to("x" * 300)
    assert demo() == 1
    assert names(results) == {"a.png.edges.png", "contact-sheet.png"}
    (line,) = capsys.readouterr().err.splitlines()
    assert name in line and os.strerror(errno.ENAMETOOLONG) in line


@pytest.mark.heavy
def test_a_very_deep_photo_is_done_and_a_folder_too_deep_is_named(photos, results, demo, capsys):
    deep = "/".join("d" * 1100)
    try:
        subprocess.run(["mkdir", "-p", deep, "/".join(["e" * 200] * 25)], cwd=photos, check=True)
        scene(photos / deep / "a.png")
        assert demo() == 1
        assert (results / deep / "a.png.edges.png").is_file()
        (line,) = capsys.readouterr().err.splitlines()
        assert "e" * 200 in line and os.strerror(errno.ENAMETOOLONG) in line
    finally:
        subprocess.run(["rm", "-rf", photos, results], check=True)  # `shutil.rmtree` recurses.


def test_a_photo_that_exhausts_memory_is_named(photos, results, demo, monkeypatch, capsys):
    def read(path, *args, allowed=photo_files.read):
        if path.name == "huge.png":
            raise MemoryError
        return allowed(path, *args)

    scene(photos / "a.png")
    scene(photos / "huge.png")
    monkeypatch.setattr(photo_files, "read", read)
    assert demo() == 1
    assert names(results) == {"a.png.edges.png", "contact-sheet.png"}
    assert "huge.png': there is not enough memory" in capsys.readouterr().err


def test_broken_photos_are_named_and_the_rest_are_finished(photos, results, demo, capsys):
    for name in ("a.png", "cut.jpg", "unwritable.png", "z.png"):
        scene(photos / name)
    (photos / "cut.jpg").write_bytes((photos / "cut.jpg").read_bytes()[:-40])
    (photos / "empty.png").touch()
    (photos / "phone.HEIC").write_text("not for Pillow")
    (photos / "\x1b[2Jtext.jpg").write_text("not a photo")
    (photos / "link.jpg").symlink_to("gone.jpg")
    (results / "unwritable.png.edges.png").mkdir(parents=True)
    assert demo() == 1
    assert names(results) == {"a.png.edges.png", "z.png.edges.png", "contact-sheet.png"}
    out, err = capsys.readouterr()
    assert "Saved 2 of 8" in out
    assert len(err.splitlines()) == 6
    assert "\x1b" not in err
    for name in ("cut.jpg", "empty.png", "phone.HEIC", "text.jpg", "link.jpg", "unwritable.png"):
        assert name in err


def test_a_folder_of_only_broken_photos_fails_without_a_sheet(photos, results, demo):
    (photos / "empty.png").touch()
    assert (demo(), names(results)) == (1, set())


def test_a_fault_of_the_device_is_not_blamed_on_a_photo(photos, results):
    scene(photos / "a.png")
    with pytest.raises(MemoryError):
        photo_edges.find_edges(
            photo_files.plan(photos, results), checked_device(memory=1), Channel()
        )


@pytest.mark.parametrize("inside", ["results", "."])
def test_results_among_the_photos_are_not_taken_for_photos(photos, demo, inside):
    scene(photos / "a.png")
    assert demo(photos / inside) == demo(photos / inside) == 0
    assert len(names(photos)) == 3
    assert_array_equal(pixels(photos / "a.png"), SCENE)


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["--photos", "missing"], "there is no folder 'missing'"),
        (["--photos", "photos"], "no photos in 'photos', only files of other kinds: 1 '.txt'"),
        (["--results", "photos/notes.txt"], "photos/notes.txt"),
    ],
)
def test_a_bad_folder_gets_one_clear_line(tmp_path, photos, results, args, words):
    (photos / "notes.txt").touch()
    finished = run(*args, cwd=tmp_path)
    assert (finished.returncode, finished.stdout, results.exists()) == (1, "", False)
    (line,) = finished.stderr.splitlines()
    assert words in line


def test_the_default_photos_name_the_extra_that_they_come_with(monkeypatch):
    monkeypatch.setitem(sys.modules, "skimage", None)
    with pytest.raises(ModuleNotFoundError, match=r"chankit\[examples\]"):
        photo_files.find(None)


def test_an_interrupted_write_leaves_the_old_file(results, monkeypatch):
    def write_half(image, path, *args, **options):
        path.write_bytes(b"\x89PNG")
        raise KeyboardInterrupt

    photo_files.write_png(SCENE, results / "a.png")
    monkeypatch.setattr(Image.Image, "save", write_half)
    with pytest.raises(KeyboardInterrupt):
        photo_files.write_png(SCENE.T, results / "a.png")
    assert names(results) == {"a.png"}
    assert_array_equal(pixels(results / "a.png"), SCENE)


def test_ctrl_c_stops_early_and_leaves_only_whole_files(photos, results):
    (photo,) = (path for path in photo_files.find(None).values() if path.name == "astronaut.png")
    for number in range(3000):
        (photos / f"{number}.png").symlink_to(photo)
    command = [*COMMAND, "--photos", photos, "--results", results]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            until((results / "10.png.edges.png").exists)
            process.send_signal(signal.SIGINT)
            out, err = process.communicate(timeout=PATIENCE)
        finally:
            process.kill()
    assert (process.returncode, err) == (130, b"")
    assert b"of 3000 photos" in out
    assert len(names(results)) < 1000
    for name in names(results):
        assert name.endswith(".edges.png")
        assert pixels(results / name).shape == (512, 512)
