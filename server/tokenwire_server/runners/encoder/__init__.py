"""The runners of an Encoder: OpenVINO on a CPU, and torch on a GPU."""
