"""The benchmarks behind docs/benchmarks.md."""

import os

# The runtimes and peers read these when they are imported.
os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1", HF_HUB_DISABLE_TELEMETRY="1")
