"""Loading CLIP, and the modules that turn pixels into verdicts."""

import os

# onnxruntime's official builds report usage to Microsoft unless this is set before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
