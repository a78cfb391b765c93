"""The private attributes of bitsandbytes that the server sets."""

import pytest

from tests.support.runners import loaded_by_transformers
from tokenwire_server.api.errors import LoadError
from tokenwire_server.models.weights.bnb import bitsandbytes


@pytest.mark.parametrize("name", ["compute_dtype", "compute_type_is_set", "support_avx512bf16_for_cpu"])
def test_a_renamed_attribute_stops_the_start(fine_tunes, monkeypatch, name):
    folder = fine_tunes["nf4"].folder
    layer = bitsandbytes().nn.Linear4bit
    stock = layer.__init__

    def renaming(self, *args, **kwargs):
        stock(self, *args, **kwargs)
        vars(self)[f"_{name}"] = vars(self).pop(name)

    monkeypatch.setattr(layer, "__init__", renaming)
    with pytest.raises(LoadError, match=f"has no Linear4bit.{name}, .* install bitsandbytes=="):
        loaded_by_transformers(folder)
