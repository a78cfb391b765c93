"""OpenVINO for encoders, and CTranslate2 for generation. A model is converted once, into its folder."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    GenerationConfig,
)

from benchmarks.features.calls.generation import Complete

_BATCH = 16  # texts of like length
_INPUT_NAMES = ("input_ids", "attention_mask", "token_type_ids")


class _FirstOutput(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Any, attention_mask: Any, token_type_ids: Any) -> Any:
        return self.model(input_ids=input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids)[
            0
        ]


class OpenVinoEncoder:
    """A classifier's scores, or else the normalized mean of the hidden states."""

    def __init__(self, model: str, folder: Path) -> None:
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # OpenVINO then uses a stub
        import openvino

        self._tokenizer: Any = AutoTokenizer.from_pretrained(model)
        self._classifies = "Classification" in str(AutoConfig.from_pretrained(model).architectures)
        if not (path := folder / "openvino-float32.xml").exists():
            loader = AutoModelForSequenceClassification if self._classifies else AutoModel
            # The example has padding, or transformers would leave the mask out of the trace.
            example = self._tokenizer(["A", "A longer text"], padding=True, return_tensors="pt")
            traced = openvino.convert_model(
                _FirstOutput(loader.from_pretrained(model)).eval(),
                example_input=tuple(example[name] for name in _INPUT_NAMES),
            )
            openvino.save_model(traced, path, compress_to_fp16=False)
        # MiniLM's tokenizer.json pads every text to 128 tokens.
        self._tokenizer.backend_tokenizer.no_padding()
        self._tokenizer.backend_tokenizer.no_truncation()
        settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
        self._request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()

    def __call__(self, calls: Sequence[Any]) -> Any:
        inputs = [each for call in calls for each in call.inputs]
        encoded = self._tokenizer.backend_tokenizer.encode_batch_fast(inputs)
        order = np.argsort([len(each) for each in encoded])
        batches = (order[start : start + _BATCH] for start in range(0, len(order), _BATCH))
        results = np.concatenate([self._run([encoded[index] for index in batch]) for batch in batches])
        return np.split(results[np.argsort(order)], len(calls))

    def _run(self, encodings: list[Any]) -> Any:
        arrays = np.zeros((3, len(encodings), len(encodings[-1])), np.int64)
        for row, each in enumerate(encodings):
            arrays[:, row, : len(each)] = each.ids, each.attention_mask, each.type_ids
        output = self._request.infer(list(arrays))[0]
        if self._classifies:
            return output
        sums = (arrays[1, :, None].astype(np.float32) @ output)[:, 0]
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)


class CTranslate2:
    """Gets the prompts of all callers at once, as one batch."""

    def __init__(self, model: str, folder: Path) -> None:
        import ctranslate2

        if not (path := folder / "ctranslate2-float32").joinpath("model.bin").exists():
            folder.mkdir(parents=True, exist_ok=True)
            ctranslate2.converters.TransformersConverter(model).convert(str(path), force=True)
        self._tokenizer: Any = AutoTokenizer.from_pretrained(model)
        self._settings = GenerationConfig.from_pretrained(model)
        self._has_encoder = AutoConfig.from_pretrained(model).is_encoder_decoder
        engine = ctranslate2.Translator if self._has_encoder else ctranslate2.Generator
        self._engine = engine(str(path), compute_type="float32", intra_threads=torch.get_num_threads())

    def __call__(self, calls: Sequence[Complete]) -> list[str]:
        tokenizer, length = self._tokenizer, calls[0].new_tokens
        prompts = [each.tokens for each in tokenizer([call.prompt for call in calls]).encodings]
        if self._has_encoder:
            replies = [*map(tokenizer.convert_tokens_to_ids, self._translate(prompts, length))]
        else:
            results = self._engine.generate_batch(
                prompts, min_length=length, max_length=length, include_prompt_in_result=False
            )
            replies = [result.sequences_ids[0] for result in results]
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return [tokenizer.decode(ids, **options).strip() for ids in replies]

    def _translate(self, prompts: list[list[str]], length: int) -> list[list[str]]:
        settings = self._settings
        first = settings.forced_bos_token_id
        prefix = None if first is None else [self._tokenizer.convert_ids_to_tokens([first])] * len(prompts)
        if settings.forced_eos_token_id is not None:  # it takes the last of our tokens
            length -= 1
        results = self._engine.translate_batch(
            prompts,
            prefix,
            min_decoding_length=length,
            max_decoding_length=length,
            beam_size=settings.num_beams or 1,
            no_repeat_ngram_size=settings.no_repeat_ngram_size or 0,
        )
        return [result.hypotheses[0] for result in results]
