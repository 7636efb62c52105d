"""The domain `ai.onnx.ml`, which scikit-learn, LightGBM and XGBoost pipelines are written in.

Where the specification is silent, as on most two-class models, these converters do what
onnxruntime does, because the exporters are tested against it.
"""
