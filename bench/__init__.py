"""Times nnopt beside onnxruntime and OpenVINO on real models; run `python -m bench --help`."""

import os

# onnxruntime reads this when it is imported, and every module here is imported after this one.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
