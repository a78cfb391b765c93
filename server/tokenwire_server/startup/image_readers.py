"""Decides whether a deployment takes images, and makes the reader of each of its models."""

from collections.abc import Sequence
from typing import Any

from tokenwire_server.api.errors import LoadError, StartupError
from tokenwire_server.api.image_inputs import ImageReader, NoImages
from tokenwire_server.config.settings import Config
from tokenwire_server.hf.vision.adapters import TowerAdapter
from tokenwire_server.hf.vision.cache import ImageCache
from tokenwire_server.hf.vision.families import BATCHED
from tokenwire_server.hf.vision.tower import Tower
from tokenwire_server.models.files.source import Source
from tokenwire_server.models.lora.files import AdapterFiles
from tokenwire_server.startup.selection import StartedBackend


class ImageReaders:
    """The readers of one base, which share its tower and one cache."""

    def __init__(self, started: StartedBackend, config: Config) -> None:
        self._metadata, self._config = started.metadata, config
        self._is_batched = started.execution.backend == "batching"
        self._tower, self._cache = Tower(started.metadata, config, started.execution), ImageCache()
        self._refusal = self._why_none()
        if self._refusal and config.images == "on":
            raise StartupError(f"--images on: {self._refusal}")

    @property
    def takes_images(self) -> bool:
        return not self._refusal

    def read_adapter(self, files: AdapterFiles) -> TowerAdapter | None:
        return TowerAdapter.read(files, self._metadata.tree) if self.takes_images else None

    def check_tower_only(self, files: AdapterFiles) -> None:
        """Refuse an adapter that leaves text alone, unless an image can pass through it."""
        if self._refusal or all("audio" in name for name in files.shapes):
            raise LoadError(
                f"the adapter is only on modules that text does not pass through, such as "
                f"{min(files.shapes)}, and {self._refusal or 'no audio is served'}"
            )

    def reader(self, sources: Sequence[Source], tokenizer: Any, adapter: TowerAdapter | None) -> ImageReader:
        if self._refusal:
            return NoImages(self._refusal)
        from tokenwire_server.hf.vision.reader import TowerReader  # only this needs Pillow

        reader = TowerReader(
            self._tower,
            self._cache,
            sources,
            tokenizer,
            adapter,
            self._is_batched,
            self._metadata.bidirectional_tokens,
        )
        if self._config.images == "on":
            reader.load()
        return reader

    def _why_none(self) -> str:
        metadata = self._metadata
        saved = metadata.sources.weights.json("config.json")
        if metadata.pooling or metadata.decoder_start_id is not None or not saved.get("vision_config"):
            return "this model takes only text here"
        if self._config.images == "off":
            return "the server runs with --images off"
        if self._is_batched and metadata.model_type not in BATCHED:
            return f"this {metadata.model_type} model takes images only on a server with --backend generate"
        return ""
