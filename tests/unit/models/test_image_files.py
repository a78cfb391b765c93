"""An image file becomes the picture that a viewer shows, in no more memory than is counted for it."""

import os
import sys
from functools import partial
from io import BytesIO

import numpy as np
import PIL.Image
import pytest
from transformers.models.clip.image_processing_pil_clip import CLIPImageProcessorPil
from transformers.models.llava.image_processing_pil_llava import LlavaImageProcessorPil

from tests.support.processes import run
from tokenwire_server.api.image_inputs import Image
from tokenwire_server.hf.vision import files
from tokenwire_server.hf.vision.processor import largest_copy


def saved(picture, kind="PNG", **options):
    file = BytesIO()
    picture.save(file, kind, **options)
    return Image(file.getvalue(), "image")


def greys(image):
    picture = files.decode(image)
    assert picture.mode == "RGB"
    return np.asarray(picture)[0, :, 0].tolist()


@pytest.mark.parametrize(("mode", "kind"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "WEBP")])
def test_black_on_transparent_is_black_on_white(mode, kind):
    picture = PIL.Image.new(mode, (3, 1))
    picture.putalpha(PIL.Image.fromarray(np.array([[255, 128, 0]], np.uint8)))
    assert greys(saved(picture, kind, lossless=True)) == [0, 127, 255]


@pytest.mark.parametrize(("mode", "kind"), [("L", "PNG"), ("P", "PNG"), ("P", "GIF")])
def test_a_transparent_colour_is_white(mode, kind):
    picture = PIL.Image.fromarray(np.array([[0, 9]], np.uint8)).convert(mode)
    assert greys(saved(picture, kind, transparency=0)) == [255, 9]


def test_16_bit_grey_is_scaled():
    picture = PIL.Image.fromarray(np.array([[0, 1000, 1001, 0x8000, 0xFFFF]], np.uint16))
    assert greys(saved(picture)) == [0, 3, 3, 128, 255]
    assert greys(saved(picture, transparency=1000)) == [0, 255, 3, 128, 255]


def test_pictures_that_are_processed_together_all_count():
    headers = files.read_headers([saved(PIL.Image.new("RGB", (100, 100)))] * 3)
    alone, together = (files.decoding_bytes(headers, int.__mul__, each) for each in (False, True))
    assert together - alone >= 2 * 100 * 100 * (4 + 3)


# Each case runs in a fork, whose peak starts at its present size.
MEASURE = """
import os, re, sys
from pathlib import Path
from tests.unit.models.test_image_files import PROCESSORS, Image, files

def size(name):
    return 1024 * int(re.search(name + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

for path in map(Path, sys.argv[1:]):
    if not os.fork():
        image, before = Image(path.read_bytes(), ""), size("VmRSS")
        PROCESSORS[path.suffix[1:]](images=[files.decode(image)])
        print(size("VmHWM") - before, flush=True)
        os._exit(0)
    os.wait()
"""
PROCESSORS = {"clip": CLIPImageProcessorPil(), "llava": LlavaImageProcessorPil(do_pad=True)}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_count_is_near_the_measured_peak_and_not_below_it(tmp_path):
    square = (3000, 3000)
    cases = {
        "plain.clip": saved(PIL.Image.new("1", square)),
        "transparent.clip": saved(PIL.Image.new("LA", square)),
        "webp.clip": saved(PIL.Image.new("RGBA", square), "WEBP", lossless=True, method=0),
        "narrow.clip": saved(PIL.Image.new("L", (16, 3000))),
        "narrow.llava": saved(PIL.Image.new("L", (16, 3000))),
    }
    for name, image in cases.items():
        (tmp_path / name).write_bytes(image.data)
    # Without this, malloc would reuse memory that the imports have freed, and the peak would hide it.
    env = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    peaks = run(sys.executable, "-c", MEASURE, *(tmp_path / name for name in cases), env=env).stdout.split()
    for (name, image), peak in zip(cases.items(), map(int, peaks), strict=True):
        copy = partial(largest_copy, PROCESSORS[name.partition(".")[2]])
        assert peak <= files.decoding_bytes(files.read_headers([image]), copy, False) <= 2 * peak, name
