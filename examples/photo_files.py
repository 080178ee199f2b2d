"""Finding, reading and writing photos, for the examples. Nothing here is about chankit."""

import errno
import math
import os
import sys
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.resources import files
from itertools import chain, takewhile
from pathlib import Path
from typing import NoReturn

import numpy as np


@contextmanager
def _needing_the_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        error.add_note("It comes with chankit[examples]. In a clone: pip install '.[examples]'")
        raise


with _needing_the_extra():
    from PIL import Image, ImageDraw, ImageOps, UnidentifiedImageError

SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".tif", ".tiff", ".gif", ".webp", ".avif", ".bmp"}
SUFFIXES |= {".jpe", ".jp2", ".pgm", ".ppm"}
SUFFIXES |= {".heic", ".heif"}  # Pillow cannot read these, but they are named, not passed over.
# Thumbnails, deleted files and the like, which Windows, Linux and network drives keep out of sight.
SYSTEM_FOLDERS = {"$RECYCLE.BIN", "System Volume Information", "lost+found", "@eaDir", "#recycle"}
RESULT_SUFFIX = ".edges.png"
SHEET_NAME = "contact-sheet.png"
SHEET_PHOTOS, SHEET_COLUMNS, TILE, GAP, CAPTION = 56, 7, 128, 6, 16

Image.MAX_IMAGE_PIXELS = 250_000_000  # Phones take 200 megapixels. Pillow refuses twice this.


@dataclass
class Photo:
    source: Path
    target: Path
    height: int = 0
    width: int = 0


def find(folder: Path | None) -> dict[Path, Path]:
    """Each photo in `folder` and below, by its relative path. `None` gives scikit-image's."""
    if folder is None:
        with _needing_the_extra():
            folder = Path(str(files("skimage") / "data"))
        noise = "multipage_rgb.tif"  # Random float64 numbers, in a layout that Pillow cannot read.
        paths = sorted(path for path in folder.iterdir() if _is_photo(path) and path.name != noise)
        return {Path(path.name): path for path in paths}
    folder = folder.expanduser()
    if not folder.is_dir():
        raise NotADirectoryError(f"there is no folder {str(folder)!r}")
    paths, unreadable = _walk(folder)
    photos = [path for path in paths if _is_photo(path)]
    others = Counter(path.suffix.lower() for path in set(paths).difference(photos))
    left_out = ", ".join(f"{count} {suffix!r}" for suffix, count in sorted(others.items()))
    if not photos and not unreadable:
        only = f", only files of other kinds: {left_out}" if others else ""
        raise FileNotFoundError(f"there are no photos in {str(folder)!r}{only}")
    if others:
        print(f"Files of other kinds, left out: {others.total()} ({left_out}).", file=sys.stderr)
    # An entry that cannot be read fails as a photo would, so that it is named.
    return {path.relative_to(folder): path for path in sorted(photos + unreadable)}


def plan(folder: Path | None, results: Path) -> list[Photo]:
    """A result keeps its photo's whole path, so that cat.jpg and cat.png do not collide."""
    photos = [
        Photo(path, results / f"{name}{RESULT_SUFFIX}") for name, path in find(folder).items()
    ]
    results.mkdir(parents=True, exist_ok=True)
    return photos


def read(path: Path, mode: str, size: int) -> Image.Image:
    """The first frame, upright and opaque, with 8 bits. A JPEG may come shrunk towards `size`."""
    with path.open("rb") as file:  # Given a path, Pillow scrambles a TIFF that lies on its side.
        try:
            image = Image.open(file)
        except UnidentifiedImageError:
            raise ValueError("it is damaged, or in a format that Pillow does not know") from None
        image.draft(mode, (size, size))
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # `convert` would clip these, not scale them.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):  # These have no fixed range.
        values = np.nan_to_num(np.asarray(image, float), posinf=0, neginf=0)
        values = (values - values.min()) * 255 / (np.ptp(values) or 1)
        image = Image.fromarray(values.round().astype(np.uint8))
    elif image.has_transparency_data or image.mode == "LAB":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "gray"), image.convert("RGBA"))
    return image.convert(mode)


def read_grey(path: Path, size: int) -> np.ndarray:
    """The photo in grey, shrunk if need be to fit in a square of `size`."""
    image = read(path, "L", size)
    image.thumbnail((size, size))
    return np.asarray(image)


def write_png(pixels: np.ndarray, path: Path) -> None:
    """Whatever stops it, `path` is whole or as it was."""
    _make_folder(path.parent)
    draft = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        Image.fromarray(pixels).save(draft, "PNG", compress_level=1)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_contact_sheet(photos: list[Photo], results: Path) -> None:
    """The results of the first `SHEET_PHOTOS`, side by side with their names."""
    photos = photos[:SHEET_PHOTOS]
    columns, rows = min(len(photos), SHEET_COLUMNS), math.ceil(len(photos) / SHEET_COLUMNS)
    across, down = TILE + GAP, TILE + CAPTION + GAP
    sheet = Image.new("L", (GAP + columns * across, GAP + rows * down), 40)
    for number, photo in enumerate(photos):
        tile = Image.new("L", (TILE, TILE + CAPTION), 40)
        with Image.open(photo.target) as edges:
            edges.thumbnail((TILE, TILE))
            tile.paste(edges, ((TILE - edges.width) // 2, (TILE - edges.height) // 2))
        name = photo.source.name.encode("ascii", "replace").decode()  # The font has little else.
        ImageDraw.Draw(tile).text((0, TILE + 2), name, fill=220)
        row, column = divmod(number, SHEET_COLUMNS)
        sheet.paste(tile, (GAP + column * across, GAP + row * down))
    write_png(np.asarray(sheet), results / SHEET_NAME)


def reason(error: BaseException) -> str:
    """Why a photo failed. Some errors have no message: Pillow's `MemoryError`, for one."""
    if isinstance(error, MemoryError):
        return "there is not enough memory for it"
    return str(error) or type(error).__name__


def exit_with(main: Callable[[], int]) -> NoReturn:
    """Run an example. A bad folder or Ctrl-C ends it without a traceback."""
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
    except OSError as error:
        sys.exit(f"error: {error}")


def _make_folder(folder: Path) -> None:
    """`mkdir(parents=True)` recurses, and so fails for a very deep folder."""
    missing = takewhile(lambda each: not each.is_dir(), chain([folder], folder.parents))
    for each in reversed(list(missing)):
        each.mkdir(exist_ok=True)


def _walk(top: Path) -> tuple[list[Path], list[Path]]:
    """The files below `top`, less hidden ones and our results, and the unreadable entries.

    Before Python 3.12 `os.walk` recurses, and so fails for a very deep folder.
    """
    paths: list[Path] = []
    unreadable: list[Path] = []
    # Links are followed, but not upwards or in circles.
    seen = set(map(str, top.resolve().parents))
    waiting = [(str(top), str(top.resolve()))]
    while waiting:
        folder, real = waiting.pop()
        if real in seen:
            continue
        seen.add(real)
        try:
            with os.scandir(folder) as listing:
                entries = [entry for entry in listing if not _is_hidden(entry.name)]
        except OSError:
            unreadable.append(Path(folder))
            continue
        for entry in sorted(entries, key=lambda entry: entry.name, reverse=True):
            try:
                if _is_folder(entry):
                    place = os.path.join(real, entry.name)
                    place = os.path.realpath(place) if entry.is_symlink() else place
                    waiting.append((entry.path, place))
                elif not (entry.name.endswith(RESULT_SUFFIX) or entry.name == SHEET_NAME):
                    paths.append(Path(entry))
            except OSError:
                unreadable.append(Path(entry))
    return paths, unreadable


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError as error:
        if error.errno in (errno.ELOOP, errno.ENOTDIR):  # A link that leads nowhere.
            return False
        raise


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in SYSTEM_FOLDERS


def _is_photo(path: Path) -> bool:
    # A dangling link counts, so that it is named. A pipe does not, since reading it could hang.
    return path.suffix.lower() in SUFFIXES and (os.path.isfile(path) or not os.path.exists(path))
