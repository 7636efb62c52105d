"""Generating text with a decoder: the model, its tokenizer, its chat template, and sampling."""
