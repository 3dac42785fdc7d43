"""GGUF files, on disk, on the Hub or in Ollama's store.

A file's header is translated once into a cached folder with the config.json and tokenizer files of
an ordinary checkpoint, and an index of its tensors. The weights are read where they lie.
"""
