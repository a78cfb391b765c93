"""The table of families in docs/models.md, which tells the tests what path to expect of each."""

import re
from pathlib import Path
from typing import NamedTuple

# The table's rows, each with its configs in family_configs.py.
TITLES = {
    "Llama 2 and 3, SmolLM2": ["llama3"],
    "Mistral": ["mistral"],
    "Mistral Small 3, Ministral 3": ["mistral3", "ministral3", "ministral3_text"],
    "Qwen2, Qwen2.5, Qwen2.5-VL": ["qwen2", "qwen2_5_vl"],
    "Qwen3, Qwen3-VL": ["qwen3", "qwen3_vl"],
    "Gemma 2": ["gemma2"],
    "Gemma 3": ["gemma3", "gemma3_text"],
    "Gemma 4": ["gemma4_e", "gemma4", "gemma4_moe", "gemma4_unified"],
    "Muse Glimmer": ["muse_glimmer"],
    "Phi-3.5, Phi-4, Phi-4-mini": ["phi3", "phi4", "phi4_mini"],
    "SmolLM3": ["smollm3"],
    "SmolVLM": ["idefics3", "smolvlm"],
    "OLMo 3": ["olmo3"],
    "Granite 3 and 4": ["granite", "granite4_dense", "granite4_mamba", "granite4_hybrid"],
    "GLM-4": ["glm4"],
    "GLM-4.5": ["glm4_moe"],
    "Qwen3 and Qwen3-VL with experts": ["qwen3_moe", "qwen3_vl_moe"],
    "Qwen3-Next": ["qwen3_next"],
    "Qwen3.5": ["qwen3_5", "qwen3_5_text", "qwen3_5_moe"],
    "LFM2, LFM3": ["lfm2", "lfm3"],
    "Nemotron-H": ["nemotron_h", "nemotron_h_dense"],
    "gpt-oss": ["gpt_oss"],
    "Gemma 3n, text only": ["gemma3n_text"],
    "DeepSeek V3, GLM-4.7-Flash": ["deepseek_v3", "glm4_moe_lite"],
    "Qwen4": ["qwen4", "qwen4_exp"],
    "Falcon-H1": ["falcon_h1"],
}


class Row(NamedTuple):
    model_types: set
    path: str  # of the model itself
    lora_path: str  # of an all-linear LoRA on it


def _read():
    manual = (Path(__file__).parents[3] / "docs" / "models.md").read_text()
    table = re.search(r"^\| family \|.*?\n\n", manual, re.MULTILINE | re.DOTALL)[0]
    lines = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.strip().splitlines()[2:]]
    return {title: Row(set(re.findall("`(.*?)`", types)), *paths) for title, types, *paths in lines}


ROWS = _read()
ROW_OF = {name: ROWS[title] for title, names in TITLES.items() for name in names}
NATIVE = [name for name, row in ROW_OF.items() if row.path == "native"]
