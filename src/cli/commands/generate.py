"""Continue a text, or answer a message, with a language model."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from nnopt.language.model import TEMPERATURE, TOP_K, TOP_P, LanguageModel


def grammar(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a .gguf file, or a folder with an ONNX decoder")
    add("prompt", help="the start of the text")
    add("--chat", action="store_true", help="answer the prompt as a user's message")
    add("--max-tokens", type=int, metavar="N", help="default: until the model ends the text")
    add("--temperature", type=float, default=TEMPERATURE, metavar="T", help="0 takes the likeliest")
    add(
        "--top-k", type=int, default=TOP_K, metavar="K", help="draw from the K likeliest; 0 for all"
    )
    add("--top-p", type=float, default=TOP_P, metavar="P", help="draw from this share of the mass")
    add("--seed", type=int, metavar="S", help="repeat the same draws")
    add("--context", type=int, default=4096, metavar="N", help="the most tokens in the text")
    add("--threads", type=int, metavar="N", help="default: the cores that this process may use")
    add("--target", default="cpu", help="cpu (the default), cuda or opencl")


def main(arguments: Namespace) -> None:
    model = LanguageModel(arguments.model, arguments.threads, arguments.context, arguments.target)
    settings = [
        getattr(arguments, x) for x in ("max_tokens", "temperature", "top_k", "top_p", "seed")
    ]
    if arguments.chat:
        pieces = model.chat([{"role": "user", "content": arguments.prompt}], *settings)
    else:
        pieces = model.generate(arguments.prompt, *settings)
    try:
        for piece in pieces:
            print(piece, end="", flush=True)
    finally:
        print()
