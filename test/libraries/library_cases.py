"""Each library, used as its own documentation shows. Nothing here knows of nnopt.

A case loads its library's model, and returns a function that calls the library and gives its
answers by name. The models are inside the packages or on the Hugging Face Hub.
"""

import os
import shutil
from functools import partial
from pathlib import Path

import numpy as np

EXPORTS = Path(os.environ.get("NNOPT_MODEL_CACHE") or "~/.cache/nnopt/models").expanduser()
SPEECH = "The quick brown fox jumps over the lazy dog. Then it goes home and sleeps until noon."
SENTENCES = [
    "A compiler turns a program into machine code.",
    "Short.",
    "The harbour was quiet that morning, apart from the gulls and one engine that would not start.",
    "How many threads should a small model use?",
] * 4


def exported(name, write):
    """Return the folder of an export, which `write` fills the first time."""
    if not (folder := EXPORTS / name).exists():
        shutil.rmtree(unfinished := EXPORTS / f"{name}.unfinished", ignore_errors=True)
        unfinished.mkdir(parents=True)
        write(unfinished)
        unfinished.rename(folder)
    return folder


def optimum_export(name, repository, task):
    from optimum.exporters.onnx import main_export

    return exported(name, partial(main_export, repository, task=task, do_validation=False))


def spoken():
    """Return `SPEECH` at 16 kHz, with a second of silence on each side."""

    def write(folder):
        audio = piper()()["audio"]
        times = np.arange(0, len(audio), 22050 / 16000)
        np.save(folder / "audio.npy", np.interp(times, np.arange(len(audio)), audio))

    return np.pad(np.load(exported("speech", write) / "audio.npy"), 16000).astype(np.float32)


def sentence_transformers():
    from sentence_transformers import SentenceTransformer

    def write(folder):
        model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", backend="onnx")
        model.save_pretrained(str(folder))

    model = SentenceTransformer(str(exported("sentence-minilm", write)), backend="onnx")
    return lambda: {"embeddings": model.encode(SENTENCES)}


def generating(model, inputs, tokens):
    def call():
        found = model.generate(
            **inputs,
            max_new_tokens=tokens,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        logits = np.stack([step.numpy() for step in found.logits])
        return {"tokens": found.sequences.numpy(), "logits": logits}

    return call


def optimum_t5(**options):
    from optimum.onnxruntime import ORTModelForSeq2SeqLM
    from transformers import AutoTokenizer

    folder = optimum_export("optimum-t5", "google-t5/t5-small", "text2text-generation-with-past")
    model = ORTModelForSeq2SeqLM.from_pretrained(folder, **options)
    assert model.decoder.path.name == "decoder_model_merged.onnx"
    texts = [f"translate English to German: {text}" for text in SENTENCES[2:4]]
    inputs = AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="pt")
    return generating(model, inputs, 32)


def optimum_whisper():
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
    from transformers import AutoProcessor

    task = "automatic-speech-recognition-with-past"
    folder = optimum_export("optimum-whisper", "openai/whisper-tiny", task)
    model = ORTModelForSpeechSeq2Seq.from_pretrained(folder)
    assert model.decoder.path.name == "decoder_model_merged.onnx"
    processor = AutoProcessor.from_pretrained(folder)
    return generating(model, processor(spoken(), sampling_rate=16000, return_tensors="pt"), 32)


def optimum_smollm2():
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import AutoTokenizer

    repository = "HuggingFaceTB/SmolLM2-135M-Instruct"
    folder = optimum_export("optimum-smollm2", repository, "text-generation-with-past")
    inputs = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        [{"role": "user", "content": "Why is the sky blue?"}],
        add_generation_prompt=True,
        return_dict=True,
        return_tensors="pt",
    )
    return generating(ORTModelForCausalLM.from_pretrained(folder), inputs, 32)


def fastembed():
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType
    from huggingface_hub import snapshot_download

    name = "Xenova/all-MiniLM-L6-v2"
    if name not in [known["model"] for known in TextEmbedding.list_supported_models()]:
        TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), dim=384)
    folder = snapshot_download(name, allow_patterns=["*.json", "onnx/model.onnx"])
    model = TextEmbedding(name, specific_model_path=folder)
    return lambda: {"embeddings": np.stack(list(model.embed(SENTENCES)))}


def magika():
    import magika

    model = magika.Magika()
    texts = [Path(__file__).read_bytes(), SPEECH.encode() * 9, b'{"a": [1, 2], "b": null}\n' * 9]

    def call():
        results = [model.identify_bytes(text) for text in texts]
        return {"labels": [str(x.dl.label) for x in results], "scores": [x.score for x in results]}

    return call


def silero_vad():
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model, audio = load_silero_vad(onnx=True), torch.from_numpy(spoken())

    def call():
        spans = [list(span.values()) for span in get_speech_timestamps(audio, model)]
        return {"spans": spans, "probabilities": model.audio_forward(audio[::2], 8000).numpy()}

    return call


def rapidocr():
    import cv2
    import rapidocr

    models = Path(rapidocr.__file__).parent / "models"  # Given no paths, it might download.
    stages = {
        f"{x}.model_path": next(models.glob(f"*_{x.lower()}_*")) for x in ("Det", "Cls", "Rec")
    }
    engine = rapidocr.RapidOCR(params={"Global.log_level": "error", **stages})
    image = np.full((300, 900, 3), 255, np.uint8)
    for row, text in enumerate(["Invoice 20417", "Three boxes of pencils", "Total: 18.50"], 1):
        cv2.putText(image, text, (30, 80 * row), cv2.FONT_HERSHEY_SIMPLEX, 1.6, (0, 0, 0), 3)

    def call():
        found = engine(image)
        return {"texts": found.txts, "boxes": found.boxes, "scores": found.scores}

    return call


def piper():
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    files = (hf_hub_download("rhasspy/piper-voices", x) for x in (name, f"{name}.json"))
    voice = PiperVoice.load(*files)
    noiseless = SynthesisConfig(noise_scale=0, noise_w_scale=0)  # Each runtime draws its own.

    def call():
        chunks = [chunk.audio_float_array for chunk in voice.synthesize(SPEECH, noiseless)]
        return {"audio": np.concatenate(chunks)}

    return call


CASES = {
    "sentence-transformers": sentence_transformers,
    "optimum-t5": optimum_t5,
    "optimum-t5-binding": partial(optimum_t5, use_io_binding=True),
    "optimum-whisper": optimum_whisper,
    "optimum-smollm2": optimum_smollm2,
    "fastembed": fastembed,
    "magika": magika,
    "silero-vad": silero_vad,
    "rapidocr": rapidocr,
    "piper-tts": piper,
}
