"""Times the 4-bit kernel's variants at Llama 3.1 8B's shapes, beside bitsandbytes and a bfloat16 product.

With `--device cpu` it compiles them instead, and counts their instructions. Adding `--tiny` rehearses the
timing in Triton's interpreter, which says nothing of speed.
"""

import argparse
import os

import torch


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.four_bit_sweep", description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tiny", action="store_true", help="time small matrices at few rows")
    parser.add_argument("--seconds", type=float, default=30, help="start no other variant after this long")
    parser.add_argument("--capability", type=int, default=90, help="the card to count instructions for")
    options = parser.parse_args()
    counts = options.device.type == "cpu" and not options.tiny
    # Triton reads it as it is imported.
    os.environ["TRITON_INTERPRET"] = "1" if options.device.type == "cpu" and options.tiny else "0"
    from benchmarks.gpu import four_bit_variants

    if counts:
        four_bit_variants.print_counts(options.capability)
    else:
        four_bit_variants.print_times(options.device, options.tiny, options.seconds)


if __name__ == "__main__":
    main()
