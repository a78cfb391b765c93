"""Full checkpoints of one shape, laid out as TRL's trainers save them."""

import shutil

import torch
from safetensors.torch import load_file, save_file


def save_step(base, folder, step):
    """A copy of a checkpoint in which training has moved every weight."""
    shutil.copytree(base, folder)
    generator = torch.Generator().manual_seed(step)
    for path in folder.glob("*.safetensors"):
        moved = {
            name: tensor + 0.05 * torch.randn(tensor.shape, generator=generator).to(tensor.dtype)
            for name, tensor in sorted(load_file(path).items())
        }
        save_file(moved, path, {"format": "pt"})
    (folder / "trainer_state.json").write_text(f'{{"global_step": {step}}}')
    return folder


def save_run(base, folder, steps=(10, 20)):
    return [save_step(base, folder / f"checkpoint-{step}", step) for step in steps]


def reload_flags(root, key="admin-secret"):
    """The flags of a server that may reload from `root`. Its key file is `root / "admin.keys"`."""
    root.mkdir(exist_ok=True)
    (root / "admin.keys").write_text(f"{key}\n")
    return ["--admin-key-file", root / "admin.keys", "--adapter-root", root]
